"""Worker processes, and the random streams that make their work repeatable."""

import copy
import ctypes
import gc
import math
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch

from dinocli.data.shards import GROUP_WINDOW
from dinocli.errors import DinoError
from dinocli.launching import stop_signals


class Stream(IntEnum):
    ORDER = 1
    GEOMETRY = 2
    COLOUR = 3
    MASKS = 4
    DROPS = 5
    SAMPLES = 6
    PASSES = 7
    STAND_INS = 8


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
        self._seed = seed
        self._images = images
        self._batch_size = batch_size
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


Task = TypeVar("Task")
Result = TypeVar("Result")
_job: Callable[[Any], Any]


class WorkerDied(DinoError):
    pass


class SharedPixels:
    """A ring of uint8 buffers that workers fill in place, so that no pixels cross a pipe.

    Python keeps it in shared memory, or in a temporary file where that is small, as in Docker.
    """

    def __init__(self, slots: int, shape: tuple[int, ...], shared: bool) -> None:
        self._shape = (slots, *shape)
        size = max(1, math.prod(self._shape))
        self._memory = multiprocessing.RawArray(ctypes.c_uint8, size) if shared else bytearray(size)

    def slot(self, number: int) -> torch.Tensor:
        ring = torch.frombuffer(self._memory, dtype=torch.uint8)[: math.prod(self._shape)].view(self._shape)
        return ring[number % len(ring)]


class _Worker(multiprocessing.Process):
    terminate = multiprocessing.Process.kill  # it ignores SIGTERM, by which a broken pool ends its workers


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _start(job: Callable[[Any], Any]) -> None:
    global _job
    _job = job
    gc.freeze()  # collecting the parent's CUDA tensors here would crash
    # Terminals and schedulers signal every process, and the parent needs its workers until it has saved.
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)
    torch.set_num_threads(1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _run(task: Any) -> Any:
    return _job(task)


@contextmanager
def worker_pool(
    job: Callable[[Task], Result], workers: int
) -> Iterator[Callable[[Task], Callable[[], Result]]]:
    """Gives a function that starts a task, and returns another that waits for its result.

    With no workers, the caller does the work when it asks for the result.
    """
    if workers == 0:
        yield lambda task: partial(job, task)
        return
    context: Any = copy.copy(multiprocessing.get_context())
    context.Process = _Worker
    pool = ProcessPoolExecutor(workers, context, initializer=_start, initargs=(job,))
    try:
        yield lambda task: pool.submit(_run, task).result
    except BrokenProcessPool as error:
        raise WorkerDied(
            "A data worker died, perhaps killed for lack of memory. Try fewer with --workers, or --workers 0."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_order(
    job: Callable[[Task], Result], tasks: Iterable[Task], workers: int, ahead: int
) -> Generator[Result, None, None]:
    """At most `ahead` tasks are beyond the last result."""
    tasks = iter(tasks)
    with worker_pool(job, workers) as submit:
        pending = deque(map(submit, islice(tasks, max(ahead, 1))))
        while pending:
            result = pending.popleft()()
            pending.extend(map(submit, islice(tasks, 1)))
            yield result
