"""One step's losses and gradients: the teacher over the whole batch, then the student in slices."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dinocli import ranks
from dinocli.data.views.augment_params import AugmentParams
from dinocli.data.views.batches import Batch
from dinocli.data.views.randomness import Stream, generator
from dinocli.engine.sharding import sum_gradients
from dinocli.execution import Execution
from dinocli.methods.base import LossTerm, Network, StepContext, Targets, Teacher
from dinocli.model.backbone import Backbone, Runner, Tokens
from dinocli.model.stochastic_depth import Scales, draw_scales
from dinocli.plan.plan import Plan

Augment = Callable[[Tensor, AugmentParams], Tensor]
# A guess: enough for all of a small batch, and little beside a large one's activations.
_SHARED_BYTES = 2**27


@dataclass(frozen=True)
class Gradients:
    """What is left of a step once the student's gradients are filled."""

    targets: Targets
    terms: dict[str, Tensor]
    total: Tensor


def compute_gradients(
    plan: Plan, student: Network, teacher: Teacher[Any], encoder: "Encoder", loss_scale: Tensor
) -> Gradients:
    """Adds the batch's gradients to the student's, and changes nothing else."""
    batch = encoder.batch
    context = StepContext(batch, plan.batches.size, encoder.execution, loss_scale, encoder.for_teacher)
    with torch.no_grad():
        targets = teacher.targets(context)

    sums = {term.name: torch.zeros_like(loss_scale) for term in plan.method.terms}
    runner, rng = encoder.runner(student.backbone), generator(plan.batches.seed, Stream.DROPS, batch.step)
    for view, spec in plan.batches.views.items():
        terms = [term for term in encoder.terms if view in term.views]
        scales = draw_scales(rng, plan.model.drop_rates, plan.batches.size, spec.count)[batch.first :]
        for rows in encoder.spans if terms else ():
            tokens = encoder.for_student(runner, view, rows, scales)
            objective = torch.zeros_like(loss_scale)
            for term in terms:
                loss = term(tokens, targets, view, rows)
                sums[term.name] += loss.detach()
                objective = objective + loss * term.weight * loss_scale
            if objective.requires_grad:
                objective.backward()
    runner.finish()
    targets.after_backward()

    sum_gradients(student)
    sums = dict(zip(sums, ranks.summed(torch.stack(list(sums.values()))), strict=True))
    total = torch.stack([sums[term.name] * term.weight for term in plan.method.terms]).sum()
    return Gradients(targets, sums, total)


def _slices(whole: slice, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, whole.stop)) for first in range(whole.start, whole.stop, size))


class Encoder:
    """Puts one batch's views through backbones, a micro-batch at a time."""

    def __init__(self, plan: Plan, execution: Execution, augment: Augment, batch: Batch) -> None:
        self.batch, self.execution = batch, execution
        self._plan, self._augment = plan, augment
        self._trains = plan.schedule.trains_backbone(batch.step)
        self.terms: Sequence[LossTerm[Any]] = [
            term for term in plan.method.terms if term.weight and (self._trains or not term.backbone_only)
        ]
        # A span is what one backward pass covers: a micro-batch, or more where a term needs a whole group.
        group = math.lcm(*(term.group for term in self.terms))
        self.spans = list(_slices(slice(0, len(batch)), max(group, execution.micro_batch // group * group)))
        self._shared: dict[tuple[str, int], Tensor] = {}  # by view and first image

    def runner(self, backbone: Backbone) -> Runner:
        size = max(view.size for view in self._plan.batches.views.values())
        return backbone.runner(self.execution, self._plan.model.frozen_blocks, size)

    def for_teacher(self, backbone: Backbone, view: str) -> Iterator[Tokens]:
        """The backbone must have the student's frozen blocks, because their work is shared."""
        runner = self.runner(backbone)
        return (self._tokens(runner, view, rows, None) for rows in self.spans)

    def for_student(self, runner: Runner, view: str, rows: slice, scales: Scales) -> Tokens:
        with torch.set_grad_enabled(self._trains):
            return self._tokens(runner, view, rows, scales)

    def _tokens(self, runner: Runner, name: str, rows: slice, scales: Scales | None) -> Tokens:
        """Only the student has `scales`. The teacher reads the masked patches, but sees them all."""
        view, is_student, parts = self.batch.views[name], scales is not None, []
        shares_lowest = self._plan.model.frozen_blocks > 0 and view.masks is None
        with self.execution.hardware.autocast():
            for part in _slices(rows, self.execution.micro_batch):
                masks = None if view.masks is None else view.masks[part].reshape(-1, view.masks.shape[2])
                x = self._shared.pop((name, part.start), None)
                if x is None:
                    x = self._augment(view.pixels[part], view.params[part])
                    x = runner.lowest(x, None) if shares_lowest else x
                if not is_student and (len(self._shared) + 1) * x.nbytes <= _SHARED_BYTES:
                    self._shared[name, part.start] = x
                x = x if shares_lowest else runner.lowest(x, masks if is_student else None)
                parts.append(runner.rest(x, masks, None if scales is None else scales[part]))
        return Tokens(*map(torch.cat, zip(*parts, strict=True)))
