"""Timing real steps, so that a run in minutes is planned by what this machine does."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from statistics import median

import numpy as np
import torch

from dinocli import distributed
from dinocli.data.decoded import DecodedBatch
from dinocli.errors import log
from dinocli.hardware import Hardware
from dinocli.training.batches import Batch, draw_batch
from dinocli.training.budget import memory_shortfall
from dinocli.training.learner import Learner
from dinocli.training.plan import Plan

_PROBE_SECONDS = 0.2
# A timed step may take this share of the run at the device's peak rate. A longer one gets fewer images.
_SHARE_OF_THE_RUN = 0.003


@cache
def matrix_rate(hardware: Hardware) -> float:
    """The FLOP/s of large matrix products on all ranks together, which no step can beat."""
    side = 768 if hardware.device.type == "cpu" else 4096
    square = torch.ones(side, side, device=hardware.device, dtype=hardware.dtype)
    times: list[float] = []
    deadline = time.monotonic() + _PROBE_SECONDS
    while len(times) < 2 or time.monotonic() < deadline:
        start = time.perf_counter()
        (square @ square)[0, 0].item()
        times.append(time.perf_counter() - start)
    return distributed.broadcast(2 * side**3 / min(times)) * distributed.world_size()


def step_rate(plan: Plan, seconds: float) -> float:
    """The FLOP/s of this plan's steps, on a model that is then thrown away. The run has so many seconds.

    They are not compiled, which would cost more than the choice is worth. The run corrects its length later.
    """
    if memory_shortfall(plan):  # the run is refused for that, in better words than a failed step's
        return matrix_rate(plan.hardware)
    ranks = distributed.world_size()
    affordable = _SHARE_OF_THE_RUN * seconds * matrix_rate(plan.hardware) / plan.workload.step_flops()
    images = min(max(int(affordable * plan.batches.size / ranks), 2) * ranks, plan.batches.size)
    plan = replace(
        plan,
        batches=replace(plan.batches, size=distributed.broadcast(images)),
        schedule=replace(plan.schedule, head_warmup=0),
        execution=replace(plan.execution, compiled=False),
    )
    with _no_notices():
        seconds_each = _seconds_a_step(Learner(plan), _batch_of_noise(plan))
    return distributed.broadcast(plan.workload.step_flops(step=0) / seconds_each)


def _batch_of_noise(plan: Plan) -> Batch:
    share = distributed.share_of(plan.batches.size)
    count = share.stop - share.start
    side = plan.preprocessing.size
    channels = len(plan.preprocessing.mean)
    noise = np.random.default_rng(0).integers(256, size=(count, side, side, channels), dtype=np.uint8)
    pixels = torch.from_numpy(noise).to(plan.hardware.device)
    sizes = np.full((count, 2), side)
    images = DecodedBatch(np.zeros(count, np.int64), pixels, np.arange(count), sizes, sizes, ())
    return draw_batch(plan.batches, 0, images, share)


def _seconds_a_step(learner: Learner, batch: Batch) -> float:
    times: list[float] = []
    while not distributed.largest(sum(times) > _PROBE_SECONDS):
        start = time.perf_counter()
        learner.step(batch)
        if learner.was_warm(batch.step):
            times.append(time.perf_counter() - start)
    return median(times)


@contextmanager
def _no_notices() -> Iterator[None]:
    """Whatever goes wrong in these steps, the run meets it too, and says so once."""

    def none(_: logging.LogRecord) -> bool:
        return False

    log.addFilter(none)
    try:
        yield
    finally:
        log.removeFilter(none)
