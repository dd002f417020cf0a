"""All of a run's randomness, as a function of the seed and a place in the run.

Nothing is carried from one step to the next, so a resume, the workers and the micro-batch size
cannot change what an image gets.
"""

from enum import IntEnum

import numpy as np
import numpy.typing as npt

from dinocli.data.sources.shards import GROUP_WINDOW


class Stream(IntEnum):
    ORDER = 1
    GEOMETRY = 2
    COLOUR = 3
    MASK_SIZES = 4
    DROPS = 5
    SAMPLES = 6
    PASSES = 7


def generator(seed: int, stream: Stream, *place: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(stream), *place)))


def fixed_sample(count: int, most: int) -> npt.NDArray[np.int64]:
    """Sorted indices. The same for every seed, so that runs can be compared."""
    if count <= most:
        return np.arange(count)
    return np.sort(generator(0, Stream.SAMPLES).choice(count, most, replace=False))


class ImageOrder:
    """One shuffled pass after another. A batch may span two passes, so no image is ever dropped."""

    def __init__(
        self, seed: int, images: int, batch_size: int, blocks: npt.NDArray[np.int64] | None = None
    ) -> None:
        self._blocks = blocks
        self._seed, self._images, self._batch_size = seed, images, batch_size
        self._shuffled: tuple[int, npt.NDArray[np.int64]] | None = None

    def batch(self, step: int) -> npt.NDArray[np.int64]:
        passes, places = np.divmod(step * self._batch_size + np.arange(self._batch_size), self._images)
        return np.concatenate([self._pass(int(n))[places[passes == n]] for n in np.unique(passes)])

    def _pass(self, number: int) -> npt.NDArray[np.int64]:
        if self._shuffled is None or self._shuffled[0] != number:
            rng = generator(self._seed, Stream.ORDER, number)
            order = rng.permutation(self._images)
            if self._blocks is not None:  # shuffle the blocks, then the images within a window of them
                window = rng.permutation(self._blocks.max() + 1) // GROUP_WINDOW
                order = order[np.argsort(window[self._blocks[order]], kind="stable")]
            self._shuffled = number, order
        return self._shuffled[1]
