"""All that changes from one step to the next, as arrays that the host fills and sends in one copy.

A CUDA graph repeats any Python number that it was captured with, so the step may read none but those of its
`StepKind` and the shapes of these arrays.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from dinocli.data.loader import Stream, generator
from dinocli.hardware import Execution
from dinocli.model.backbone import GROUP, KeptRows, Readout, draw_scales, find_kept_rows, masked_readout
from dinocli.training.augment import Crops, ViewSpec
from dinocli.training.batches import Batch
from dinocli.training.masking import most_masked
from dinocli.training.methods.base import LossTerm
from dinocli.training.optimizer import Rates
from dinocli.training.plan import Plan, StepKind


class MicroBatch(NamedTuple):
    """Some images of one view."""

    crops: Crops
    masks: Tensor | None  # [crops, patches]
    readout: Readout | None  # of the masked patches
    patch_weights: Tensor | None  # for each of those: one over its crop's number of them, or 0 for padding
    kept_rows: list[KeptRows | None] | None  # stochastic depth, for each branch that trains


class StepInputs(NamedTuple):
    ids: Tensor
    views: dict[str, list[list[MicroBatch]]]  # for each span
    rates: Rates
    scheduled: dict[str, Tensor]  # the method's own


def active_terms(plan: Plan, kind: StepKind) -> list[LossTerm[Any]]:
    terms = plan.method.terms
    return [term for term in terms if term.weight and (kind.trains_backbone or not term.backbone_only)]


def _slices(whole: slice, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, whole.stop)) for first in range(whole.start, whole.stop, size))


def spans_of(plan: Plan, kind: StepKind, execution: Execution, images: int) -> list[slice]:
    """A span is what one loss covers: a micro-batch, or more where a term needs a whole group."""
    group = math.lcm(*(term.group for term in active_terms(plan, kind)))
    return list(_slices(slice(0, images), max(group, execution.micro_batch // group * group)))


def _micro_batch(
    plan: Plan, batch: Batch, name: str, rows: slice, scales: np.ndarray | None, fixed_shapes: bool
) -> MicroBatch:
    view = batch.views[name]
    in_batch = slice(batch.first + rows.start, batch.first + rows.stop)
    kept_rows = None
    if scales is not None:
        # Whole groups always drop the same number of branches.
        cuts_a_group = in_batch.start % GROUP or (in_batch.stop % GROUP and in_batch.stop < plan.batches.size)
        kept_rows = find_kept_rows(scales[in_batch], lists_all=fixed_shapes and bool(cuts_a_group))
    if view.masks is None:
        return MicroBatch(batch.crops(name, rows), None, None, None, kept_rows)

    masks = view.masks[rows].reshape(-1, view.masks.shape[2])
    counts = masks.sum(axis=1)
    most = _most_masked(plan, view.spec, in_batch) if fixed_shapes else counts
    weights = np.zeros(most.sum(), np.float32)
    weights[: counts.sum()] = 1 / counts.repeat(counts)
    prefix = plan.model.arch.tokens(view.spec.size) - masks.shape[1]
    readout = masked_readout(masks, prefix, most)
    return MicroBatch(
        batch.crops(name, rows), torch.from_numpy(masks), readout, torch.from_numpy(weights), kept_rows
    )


def _most_masked(plan: Plan, view: ViewSpec, rows: slice) -> np.ndarray:
    assert view.masks is not None
    patches = (view.size // plan.batches.patch_size) ** 2
    return most_masked(view.masks, plan.batches.size, view.count, patches, rows)


def step_inputs(plan: Plan, execution: Execution, batch: Batch, rates: Rates) -> StepInputs:
    """They are on the host."""
    spec = plan.batches
    drop_rates = plan.model.drop_rates[plan.model.frozen_blocks :]
    rng = generator(spec.seed, Stream.DROPS, batch.step) if any(drop_rates) else None
    spans = spans_of(plan, plan.kind_of(batch.step), execution, len(batch))
    views = {}
    for name, view in batch.views.items():
        scales = None
        if rng:
            scales = draw_scales(rng, plan.model.drop_rates, spec.size, view.spec.count)
            scales = scales[..., 2 * plan.model.frozen_blocks :]
        # So many small crops take the room of one at the full size.
        size = execution.micro_batch * (spec.views[name].size // view.spec.size) ** 2
        views[name] = [
            [
                _micro_batch(plan, batch, name, rows, scales, execution.fixed_shapes)
                for rows in _slices(span, size)
            ]
            for span in spans
        ]
    scheduled = {name: torch.tensor(float(each)) for name, each in plan.method.scheduled(batch.step).items()}
    return StepInputs(torch.from_numpy(batch.ids), views, rates, scheduled)


_ALIGNMENT = 16  # compiled kernels copy any input that does not start on such a boundary


@dataclass(frozen=True)
class PackedInputs:
    """`StepInputs` end to end in one buffer."""

    buffer: Tensor  # uint8, on the host
    layout: tuple[tuple[int, torch.dtype, torch.Size] | None, ...]  # where each tensor starts, and its type
    structure: pytree.TreeSpec

    @classmethod
    def of(cls, inputs: StepInputs) -> "PackedInputs":
        leaves, structure = pytree.tree_flatten(inputs)
        lengths = [0 if leaf is None else -(-leaf.nbytes // _ALIGNMENT) * _ALIGNMENT for leaf in leaves]
        starts = list(accumulate(lengths, initial=0))
        buffer = np.empty(starts.pop(), np.uint8)
        layout = []
        for leaf, start in zip(leaves, starts, strict=True):
            layout.append(None if leaf is None else (start, leaf.dtype, leaf.shape))
            if leaf is not None:
                buffer[start : start + leaf.nbytes] = leaf.numpy().ravel().view(np.uint8)
        return cls(torch.from_numpy(buffer), tuple(layout), structure)

    def views_of(self, buffer: Tensor) -> StepInputs:
        """The inputs, as parts of a copy of the buffer on any device."""

        def part(start: int, dtype: torch.dtype, shape: torch.Size) -> Tensor:
            return buffer[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)

        inputs: StepInputs = self.structure.unflatten([entry and part(*entry) for entry in self.layout])
        return inputs
