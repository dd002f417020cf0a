"""Stochastic depth that skips the work of dropped branches.

An exact count is dropped within each fixed group of images. The choice is then the same for every
micro-batch size, and micro-batches of whole groups have static shapes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from dinocli.hardware import upload

GROUP = 16
Scales = npt.NDArray[np.float32]


class KeptRows(NamedTuple):
    """The crops for which one branch is computed."""

    rows: Tensor  # [kept crops]
    places: Tensor  # [crops]: where each crop is in `rows`; 0 for a dropped one
    scale: Tensor  # [crops]: one over the share kept; 0 for a dropped one


def draw_scales(rng: np.random.Generator, rates: Sequence[float], images: int, crops: int) -> Scales:
    """[images, crops, branches]: what multiplies each branch. `rates` has one entry for each block."""
    branch_rates = np.repeat(rates, 2)
    groups = []
    for first in range(0, images, GROUP):
        rows = min(GROUP, images - first) * crops
        kept = np.maximum(np.round(rows * (1 - branch_rates)), 1)
        ranks = rng.random((rows, len(branch_rates))).argsort(axis=0)
        groups.append((ranks < kept) * (rows / kept))
    return np.concatenate(groups).reshape(images, crops, len(branch_rates)).astype(np.float32)


def find_kept_rows(scales: Scales, device: torch.device) -> list[KeptRows | None]:
    """One entry for each branch of a micro-batch, None where the branch is plain."""
    by_branch = scales.reshape(-1, scales.shape[-1]).T
    if (by_branch == 1).all():
        return [None] * len(by_branch)
    alive = by_branch > 0
    crops = alive.shape[1]
    # Compiled kernels copy any input that does not start on a 16-byte boundary.
    padding = ((0, 0), (0, -crops % 4))
    rows, places, scale = (
        upload(np.pad(table, padding), device)
        for table in (
            np.ascontiguousarray(np.argsort(~alive, axis=1, kind="stable")),
            np.ascontiguousarray((alive.cumsum(axis=1) - 1) * alive),
            np.ascontiguousarray(by_branch),
        )
    )
    # One row at least, at scale 0, so that every rank's blocks get the same set of gradients.
    plain, counts = (by_branch == 1).all(axis=1), alive.sum(axis=1).clip(min=1).tolist()
    return [
        None if plain[at] else KeptRows(rows[at, :count], places[at, :crops], scale[at, :crops])
        for at, count in enumerate(counts)
    ]


class _Take(torch.autograd.Function):
    """Rows are distinct, so the gradient is a gather too, which fuses where a scatter would not."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, places: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(places, scale)
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        places, scale = ctx.saved_tensors
        return grad.index_select(0, places) * (scale > 0)[:, None, None], None, None, None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, branch: Tensor, rows: Tensor, places: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(rows, scale)
        return branch.index_select(0, places) * scale[:, None, None]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        rows, scale = ctx.saved_tensors
        return grad.index_select(0, rows) * scale[rows, None, None], None, None, None


def add_branch(x: Tensor, branch: Callable[[Tensor], Tensor], kept_rows: KeptRows | None) -> Tensor:
    if kept_rows is None:
        return x + branch(x)
    spread: Tensor = _Spread.apply(branch(_Take.apply(x, *kept_rows)), *kept_rows)
    return x + spread
