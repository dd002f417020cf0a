"""Timing models side by side."""

import time
from collections.abc import Sequence

import torch

from dinocli.features.embedder import Embedder

_ROUNDS, _ENOUGH_SECONDS = 5, 3


def images_a_second(embedders: Sequence[Embedder]) -> list[float]:
    """Each one's best batch, without reading files. They take turns, so that slow spells fall on all."""
    best, began = [0.0] * len(embedders), time.monotonic()
    for number in range(_ROUNDS):
        if number > 1 and time.monotonic() - began > _ENOUGH_SECONDS:
            break
        for at, embedder in enumerate(embedders):
            shape = (
                embedder.batch_size,
                embedder.frame.height,
                embedder.frame.width,
                embedder.model.arch.channels,
            )
            pixels, start = torch.zeros(shape, dtype=torch.uint8), time.perf_counter()
            embedder(pixels)
            best[at] = max(best[at], len(pixels) / (time.perf_counter() - start))
    return best
