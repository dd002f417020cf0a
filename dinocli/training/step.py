"""One step's losses and gradients: the teacher over the whole batch, then the student in slices.

It sees only tensors on the device, and reads none of them back.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dinocli import distributed
from dinocli.distributed import GradientSum
from dinocli.hardware import Execution
from dinocli.model.backbone import Backbone, Runner, Tokens, Wanted
from dinocli.training.augment import Crops, ViewSpec
from dinocli.training.inputs import StepInputs, active_terms, spans_of
from dinocli.training.methods.base import Network, StepContext, Targets, Teacher
from dinocli.training.optimizer import Rates
from dinocli.training.plan import Plan, StepKind

Augment = Callable[[ViewSpec, Crops], Tensor]
# Untuned caps on the crops, or frozen blocks' outputs, that the teacher's pass keeps for the student.
_SHARED_BYTES = 2**27
_SHARED_BYTES_ON_A_CARD = 2**29


@dataclass(frozen=True)
class Gradients:
    """What is left of a step once the student's gradients are filled."""

    targets: Targets
    terms: dict[str, Tensor]
    total: Tensor
    rates: Rates


def compute_gradients(
    plan: Plan, student: Network, teacher: Teacher[Any], encoder: "Encoder", loss_scale: Tensor
) -> Gradients:
    """Adds the batch's gradients to the student's, and changes nothing else."""
    inputs = encoder.inputs
    context = StepContext(
        inputs.ids,
        plan.batches.size,
        plan.batches.views,
        encoder.spans,
        encoder.patch_weights(),
        inputs.scheduled,
        encoder.execution,
        loss_scale,
        encoder.for_teacher,
    )
    with torch.no_grad():
        targets = teacher.targets(context)

    terms = active_terms(plan, encoder.kind)
    sums = {term.name: torch.zeros_like(loss_scale) for term in plan.method.terms}

    def objective(view: str, rows: slice, tokens: Tokens) -> Tensor:
        total = torch.zeros_like(loss_scale)
        for term in terms:
            if view in term.views:
                loss = term(tokens, targets, view, rows)
                sums[term.name] += loss.detach()
                total = total + loss * term.weight * loss_scale
        return total

    runner = encoder.runner(student.backbone)
    # Each rank's loss is its part of the whole batch's, so the gradients add.
    gradient_sum = GradientSum(student.backbone, student.heads)
    views = [view for view in inputs.views if any(view in term.views for term in terms)]
    for view in views:
        for span, rows in enumerate(encoder.spans):
            is_last = view == views[-1] and span == len(encoder.spans) - 1
            last_pass = gradient_sum.overlapping() if is_last else nullcontext()
            encoder.backward(runner, view, span, partial(objective, view, rows), last_pass)
    runner.finish()
    targets.after_backward()
    gradient_sum.finish()

    summed = dict(zip(sums, distributed.all_reduce(torch.stack(list(sums.values()))), strict=True))
    total = torch.stack([summed[term.name] * term.weight for term in plan.method.terms]).sum()
    return Gradients(targets, summed, total, inputs.rates)


def _joined(parts: Iterable[Tokens]) -> Tokens:
    return Tokens(*(torch.cat(each) if len(each) > 1 else each[0] for each in zip(*parts, strict=True)))


class Encoder:
    """Puts one batch's views through backbones, a micro-batch at a time."""

    def __init__(
        self, plan: Plan, execution: Execution, augment: Augment, kind: StepKind, inputs: StepInputs
    ) -> None:
        self.execution = execution
        self.kind = kind
        self.inputs = inputs
        self.spans = spans_of(plan, kind, execution, len(inputs.ids))
        self._plan = plan
        self._augment = augment
        self._shared: dict[tuple[str, int, int], Tensor] = {}  # by view, span and micro-batch

    def runner(self, backbone: Backbone) -> Runner:
        return backbone.runner(self.execution, self._plan.model.frozen_blocks, max(self.kind.sizes))

    def patch_weights(self) -> dict[str, list[Tensor]]:
        return {
            view: [
                torch.cat([part.patch_weights for part in span if part.patch_weights is not None])
                for span in spans
            ]
            for view, spans in self.inputs.views.items()
            if self._plan.batches.views[view].masks
        }

    def for_teacher(self, backbone: Backbone, view: str) -> Iterator[Tokens]:
        """The backbone must have the student's frozen blocks, because their work is shared."""
        runner = self.runner(backbone)
        for span, parts in enumerate(self.inputs.views[view]):
            yield _joined(self._tokens(runner, view, span, part, False) for part in range(len(parts)))

    def backward(
        self,
        runner: Runner,
        view: str,
        span: int,
        objective: Callable[[Tokens], Tensor],
        last_pass: AbstractContextManager[None],
    ) -> None:
        """Add the gradients of the objective on a span. The last backward pass runs within `last_pass`."""
        parts = range(len(self.inputs.views[view][span]))
        tokens_of = partial(self._tokens, runner, view, span, is_student=True)
        trains = self.kind.trains_backbone
        caches = trains and self.execution.caches_gradients and len(parts) > 1
        with torch.set_grad_enabled(trains and not caches):
            found = [tokens_of(part) for part in parts]
        if not caches:
            with last_pass:
                _backward(objective(_joined(found)))
            return

        # Gradient caching (Gao et al. 2021): the loss gives the gradients of the tokens alone. Each
        # micro-batch is then computed again, so that only one keeps its activations at a time.
        _backward(objective(_joined(Tokens(*(each.requires_grad_() for each in part)) for part in found)))
        for part, cached in enumerate(found):
            pairs = zip(tokens_of(part), cached, strict=True)
            outputs, gradients = zip(
                *((new, old.grad) for new, old in pairs if old.grad is not None), strict=True
            )
            with last_pass if part == parts[-1] else nullcontext():
                torch.autograd.backward(outputs, gradients)

    def _tokens(self, runner: Runner, name: str, span: int, part: int, is_student: bool) -> Tokens:
        """The teacher's input is not masked, and it drops no branches."""
        micro_batch = self.inputs.views[name][span][part]
        view = self._plan.batches.views[name].at(self.kind.example_step)
        shares_lowest = self._plan.model.frozen_blocks > 0 and micro_batch.masks is None
        with self.execution.hardware.autocast():
            x = self._shared.pop((name, span, part), None)
            if x is None:
                x = self._augment(view, micro_batch.crops)
                x = runner.forward_frozen(x, None) if shares_lowest else x
            room = _SHARED_BYTES_ON_A_CARD if x.is_cuda else _SHARED_BYTES
            if not is_student and (len(self._shared) + 1) * x.nbytes <= room:
                self._shared[name, span, part] = x
            if not shares_lowest:
                x = runner.forward_frozen(x, micro_batch.masks if is_student else None)
            wanted: Wanted = micro_batch.readout or "cls"
            if view.reads_patches:
                wanted = "two depths" if view.reads_two_depths else "all"
            return runner.forward_trainable(x, wanted, micro_batch.kept_rows if is_student else None)


def _backward(objective: Tensor) -> None:
    if objective.requires_grad:
        objective.backward()


def place(network: Network, execution: Execution) -> Network:
    """Move a network to the device. Blocks are sharded on the way, so the device never holds them all."""
    device = execution.hardware.device
    is_empty = next(network.parameters()).is_meta
    if execution.sharded:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device.type, (distributed.world_size(),))
        # The blocks hold nearly all of a large model. The rest stays whole on every rank.
        for block in network.backbone.blocks:
            fully_shard(block, mesh=mesh, reshard_after_forward=True)
    return network.to_empty(device=device) if is_empty else network.to(device)
