"""The batches that training sees."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.decode.options import DecodeOptions
from dinocli.data.sources.image_set import ImageSet, Indices
from dinocli.data.views.augment_params import AugmentParams, bands_without_colour, draw_params
from dinocli.data.views.crops import DRAWS, cut_crops, smallest_useful_side
from dinocli.data.views.masks import draw_mask, draw_mask_sizes
from dinocli.data.views.randomness import ImageOrder, Stream, generator
from dinocli.data.views.workers import SharedPixels, map_in_order
from dinocli.hardware import upload
from dinocli.recipe.checks import used_bands
from dinocli.recipe.schedules import resolved
from dinocli.recipe.schema import Recipe

_BATCHES_AHEAD = 2
_STAND_IN_TRIES = 1000


@dataclass(frozen=True)
class Batch:
    """Its pixels may be overwritten once the next batch is asked for."""

    step: int
    global_pixels: Tensor  # uint8 [images, 2, size, size, channels]
    local_pixels: Tensor  # uint8 [images, local crops, size, size, channels]
    global_looks: AugmentParams
    local_looks: AugmentParams
    masks: npt.NDArray[np.bool_]  # [images, 2, patches]
    issues: list[DecodeIssues]
    first: int = 0  # where this rank's share starts in the step's whole batch

    def __len__(self) -> int:
        return len(self.masks)


@dataclass(frozen=True)
class _Task:
    step: int
    first: int  # position in the batch
    rows: Indices
    mask_sizes: npt.NDArray[np.int64]


class _Cropper:
    """A worker's share: decode, cut and resize into the shared buffers, and draw the masks."""

    def __init__(
        self, images: ImageSet, recipe: Recipe, decoding: DecodeOptions, share: slice, shared: bool
    ) -> None:
        self.first = share.start
        self.images, self.recipe, self.decoding = images, recipe, decoding
        crops, slots = recipe.crops, 1 + _BATCHES_AHEAD * shared
        local_size: int = resolved(crops.local.size)
        self.side = smallest_useful_side(crops, local_size)
        self.grid = crops.global_.size // recipe.model.patch_size
        self.global_pixels, self.local_pixels = (
            SharedPixels(
                slots, (share.stop - share.start, number, size, size, len(used_bands(recipe.data))), shared
            )
            for number, size in ((2, crops.global_.size), (crops.local.count, local_size))
        )

    def __call__(self, task: _Task) -> tuple[npt.NDArray[np.uint8], DecodeIssues]:
        crops, issues = self.recipe.crops, DecodeIssues()
        global_out, local_out = self.global_pixels.slot(task.step), self.local_pixels.slot(task.step)
        masks = np.zeros((len(task.rows), 2, self.grid**2), bool)
        for index, row in enumerate(task.rows.tolist()):
            position = task.first + index
            rng = generator(self.recipe.train.seed, Stream.GEOMETRY, task.step, position)
            draws = rng.random((2 + crops.local.count, DRAWS))
            for crop in np.flatnonzero(task.mask_sizes[index]):
                masks[index, crop] = draw_mask(rng, self.grid, int(task.mask_sizes[index, crop]))
            image = self._decode_or_replace(row, rng, issues)
            cut_crops(image, draws[:2], crops.global_.scale, crops.aspect, global_out[position - self.first])
            cut_crops(image, draws[2:], crops.local.scale, crops.aspect, local_out[position - self.first])
        return np.packbits(masks, axis=-1), issues

    def _decode_or_replace(self, row: int, rng: np.random.Generator, issues: DecodeIssues) -> Tensor:
        """A bad file's place goes to an image that the seed picks, so the run stays repeatable."""
        for _ in range(_STAND_IN_TRIES):
            if self.images.path(row) not in issues.unreadable:
                image = decode(self.images, row, self.decoding, self.side, issues)
                if image is not None:
                    return image
            row = int(rng.integers(len(self.images)))
        return torch.zeros(1, 1, 1, dtype=torch.uint8)  # so many findings stop the run before it is used


def training_batches(
    images: ImageSet, recipe: Recipe, decoding: DecodeOptions, first_step: int = 0, share: slice | None = None
) -> Generator[Batch, None, None]:
    """The batches of a resolved recipe from one step on, without end; or one share of each."""
    workers, size, seed, crops = (
        decoding.workers or 0,
        recipe.train.batch_size,
        recipe.train.seed,
        recipe.crops,
    )
    share = share or slice(0, size)
    cropper = _Cropper(images, recipe, decoding, share, shared=workers > 0)
    each = -(-(share.stop - share.start) // max(workers, 1))
    firsts = range(share.start, share.stop, each)
    order = ImageOrder(seed, len(images), size, images.blocks())

    bands = bands_without_colour(recipe.data)

    def tasks() -> Iterator[_Task]:
        for step in count(first_step):
            rows = order.batch(step)[: share.stop]
            sizes = draw_mask_sizes(
                generator(seed, Stream.MASK_SIZES, step), recipe.masks, size, cropper.grid**2
            )
            sizes *= recipe.loss.ibot > 0
            yield from (_Task(step, at, rows[at : at + each], sizes[at : at + each]) for at in firsts)

    with closing(map_in_order(cropper, tasks(), workers, _BATCHES_AHEAD * len(firsts))) as results:
        for step in count(first_step):
            masks, issues = zip(*(next(results) for _ in firsts), strict=True)
            rng = generator(seed, Stream.COLOUR, step)
            large, local = crops.global_, crops.local
            yield Batch(
                step,
                cropper.global_pixels.slot(step),
                cropper.local_pixels.slot(step),
                draw_params(rng, crops, large.size, size, large.blur, large.solarize, bands)[share],
                draw_params(
                    rng,
                    crops,
                    resolved(local.size),
                    size,
                    [local.blur] * local.count,
                    [0] * local.count,
                    bands,
                )[share],
                np.unpackbits(np.concatenate(masks), axis=-1, count=cropper.grid**2).astype(bool),
                list(issues),
                share.start,
            )


def prefetch_to_device(
    batches: Generator[Batch, None, None], device: torch.device
) -> Generator[Batch, None, None]:
    """On CUDA, send each batch over on a stream of its own while the one before is in use."""
    if device.type != "cuda":
        yield from batches
        return
    stream = torch.cuda.Stream(device)

    def send() -> tuple[Batch, torch.cuda.Event]:
        batch = next(batches)
        with torch.cuda.stream(stream):
            large, local = upload(batch.global_pixels, device), upload(batch.local_pixels, device)
        return replace(batch, global_pixels=large, local_pixels=local), stream.record_event()

    with closing(batches), ThreadPoolExecutor(1) as thread:
        batch, arrived = send()
        while True:
            following = thread.submit(send)
            working = torch.cuda.current_stream(device)
            working.wait_event(arrived)
            batch.global_pixels.record_stream(working)
            batch.local_pixels.record_stream(working)
            yield batch
            batch, arrived = following.result()
