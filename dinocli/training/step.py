"""One step's losses and gradients: the teacher over the whole batch, then the student in slices."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dinocli import distributed
from dinocli.data.loader import Stream, generator
from dinocli.distributed import is_sharded, own_part
from dinocli.hardware import Execution
from dinocli.model.backbone import Backbone, Runner, Scales, Tokens, draw_scales
from dinocli.training.augment import Crops, ViewSpec
from dinocli.training.batches import Batch
from dinocli.training.methods.base import LossTerm, Network, StepContext, Targets, Teacher
from dinocli.training.plan import Plan

Augment = Callable[[Tensor, ViewSpec, Crops], Tensor]
# An untuned cap on the crops, or frozen blocks' outputs, that the teacher's pass keeps for the student.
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
    sums = dict(zip(sums, distributed.all_reduce(torch.stack(list(sums.values()))), strict=True))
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
        size = max(view.at(self.batch.step).size for view in self._plan.batches.views.values())
        return backbone.runner(self.execution, self._plan.model.frozen_blocks, size)

    def for_teacher(self, backbone: Backbone, view: str) -> Iterator[Tokens]:
        """The backbone must have the student's frozen blocks, because their work is shared."""
        runner = self.runner(backbone)
        return (self._tokens(runner, view, rows, None) for rows in self.spans)

    def for_student(self, runner: Runner, view: str, rows: slice, scales: Scales) -> Tokens:
        with torch.set_grad_enabled(self._trains):
            return self._tokens(runner, view, rows, scales)

    def _tokens(self, runner: Runner, name: str, rows: slice, scales: Scales | None) -> Tokens:
        """`scales` are stochastic depth's factors. None means the teacher, whose input is not masked."""
        view, is_student, parts = self.batch.views[name], scales is not None, []
        spec = self._plan.batches.views[name]
        smaller_by = (spec.size // view.spec.size) ** 2  # so many small crops take one's room
        shares_lowest = self._plan.model.frozen_blocks > 0 and view.masks is None
        with self.execution.hardware.autocast():
            for part in _slices(rows, self.execution.micro_batch * smaller_by):
                masks = None if view.masks is None else view.masks[part].reshape(-1, view.masks.shape[2])
                x = self._shared.pop((name, part.start), None)
                if x is None:
                    x = self._augment(self.batch.pixels, view.spec, self.batch.crops(name, part))
                    x = runner.lowest(x, None) if shares_lowest else x
                if not is_student and (len(self._shared) + 1) * x.nbytes <= _SHARED_BYTES:
                    self._shared[name, part.start] = x
                x = x if shares_lowest else runner.lowest(x, masks if is_student else None)
                if spec.reads_patches:
                    masks = np.ones((len(x), (view.spec.size // self._plan.batches.patch_size) ** 2), bool)
                parts.append(runner.rest(x, masks, None if scales is None else scales[part]))
        return Tokens(*map(torch.cat, zip(*parts, strict=True)))


def place(network: Network, execution: Execution) -> Network:
    """Move a network to the device. Blocks are sharded on the way, so the device never holds them all."""
    device, is_empty = execution.hardware.device, next(network.parameters()).is_meta
    if execution.sharded:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device.type, (distributed.world_size(),))
        # The blocks hold nearly all of a large model. The rest stays whole on every rank.
        for block in network.backbone.blocks:
            fully_shard(block, mesh=mesh, reshard_after_forward=True)
    return network.to_empty(device=device) if is_empty else network.to(device)


def whole(tensor: Any) -> Tensor:
    """Gathers a sharded tensor. All ranks must call it, in the same order."""
    joined: Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()
    return joined


def fill(tensor: Tensor, values: Tensor) -> None:
    """Set a tensor, or this rank's part of it, from the whole."""
    if is_sharded(tensor):
        rows = -(-len(values) // distributed.world_size())
        values = values[rows * distributed.rank() : rows * (distributed.rank() + 1)]
    own_part(tensor).detach().copy_(values)


def sum_gradients(network: Network) -> None:
    """Each rank's loss is its part of the whole batch's, so the gradients add."""
    if distributed.world_size() == 1:
        return
    parameters = list(network.parameters())
    # A rank's share may have dropped a branch, or held no mask, where another's did not.
    users = distributed.all_reduce(
        torch.tensor([parameter.grad is not None for parameter in parameters]).int()
    )
    plain = []
    for parameter in (parameter for parameter, used in zip(parameters, users.tolist(), strict=True) if used):
        if is_sharded(parameter):
            own_part(parameter.grad).mul_(distributed.world_size())  # FSDP has taken the mean
            continue
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        plain.append(parameter.grad)
    distributed.sum_each(plain)
