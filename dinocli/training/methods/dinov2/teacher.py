"""The teacher, a moving average of the student, and the distributions that it asks for."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from dinocli import distributed
from dinocli.model.backbone import Backbone
from dinocli.training.methods.base import Network, StepContext, Targets, Teacher, move_towards
from dinocli.training.methods.dinov2.losses import (
    Distribution,
    Head,
    PrototypeLoss,
    centered,
    moved_center,
    sinkhorn,
)
from dinocli.training.recipe.schedules import Ramp

CLS = "cls"
PATCH = "patch"
GLOBAL = "global"
LOCAL = "local"


@dataclass(frozen=True)
class TeacherSpec:
    temperature: Ramp
    momentum: Ramp
    balance: str
    center_momentum: float
    student_temperature: float


def head_for(network: Network, kind: str) -> Head:
    """Patches share the CLS head unless they have their own."""
    head = network.heads[kind if kind in network.heads else CLS]
    assert isinstance(head, Head)
    return head


class DinoTargets(Targets):
    def __init__(self, step: StepContext, student: Network, student_temperature: float) -> None:
        self.step = step
        self._student = student
        self._temperature = student_temperature
        # Each by CLS and PATCH. The teacher's bottleneck vectors are [2 · images, …] and [masked patches, …].
        self.rows: dict[str, Tensor] = {}
        self.distributions: dict[str, Distribution] = {}
        self.centers: dict[str, Tensor] = {}  # as they should be after the step

    @cached_property
    def _losses(self) -> dict[Head, PrototypeLoss]:
        execution = self.step.execution
        scale = self.step.loss_scale
        return {
            head: PrototypeLoss(
                head.scaled_prototypes(),
                self._temperature,
                execution.hardware.dtype,
                scale,
                execution.compiled,
            )
            for head in dict.fromkeys(head_for(self._student, kind) for kind in (CLS, PATCH))
        }

    def cross_entropy(
        self, kind: str, tokens: Tensor, teacher: Tensor, shares: Tensor, weight: float
    ) -> Tensor:
        """`tokens` are the student's. Both they and `teacher` are [rows, crops, …]."""
        head = head_for(self._student, kind)
        with self.step.execution.hardware.autocast():
            student = head(tokens.flatten(0, 1)).unflatten(0, tokens.shape[:2])
        return self._losses[head](student, teacher, self.distributions[kind], shares, weight)

    def after_backward(self) -> None:
        for loss in self._losses.values():
            loss.backward_to_prototypes()
        del self._losses

    def health(self) -> dict[str, Tensor]:
        rows = self.rows[CLS]
        distribution = self.distributions[CLS]
        entropy = rows.new_zeros(())
        total = torch.zeros_like(distribution.offset)
        winners = torch.zeros_like(total)
        for tile in distribution.probabilities(rows):
            entropy = entropy + torch.special.entr(tile).sum()
            total = total + tile.sum(0)
            winners = winners.scatter(0, tile.argmax(-1), 1.0)
        count = len(rows) * distributed.world_size()
        entropy, total, winners = map(distributed.all_reduce, (entropy, total, winners))
        return {
            "teacher_entropy": entropy / count,
            "mean_entropy": torch.special.entr(total / count).sum(),
            "prototypes_used": (winners > 0).sum(),
        }


class MovingAverage(Teacher[DinoTargets]):
    def __init__(self, spec: TeacherSpec, student: Network, network: Network) -> None:
        super().__init__(student)
        self._spec = spec
        self.network = network
        self.centers = {
            kind: torch.zeros_like(head_for(network, kind).prototypes[:, 0]) for kind in (CLS, PATCH)
        }

    def targets(self, step: StepContext) -> DinoTargets:
        spec = self._spec
        hardware = step.execution.hardware
        heads = {kind: head_for(self.network, kind) for kind in (CLS, PATCH)}
        rows: dict[str, list[Tensor]] = {CLS: [], PATCH: []}
        with hardware.autocast():
            for cls, patches in step.encode(self.network.backbone, GLOBAL):
                rows[CLS].append(heads[CLS](cls))
                rows[PATCH].append(heads[PATCH](patches))
        scaled = {head: head.scaled_prototypes() for head in set(heads.values())}
        working = {head: prototypes.to(hardware.dtype) for head, prototypes in scaled.items()}
        targets = DinoTargets(step, self.student, spec.student_temperature)
        temperature = step.scheduled["teacher_temperature"]
        weights = step.patch_weights.get(GLOBAL)
        is_real = {CLS: None, PATCH: torch.cat(list(weights)) > 0 if weights else None}  # and not padding
        for kind, head in heads.items():
            targets.rows[kind] = vectors = torch.cat(rows[kind])
            center = self.centers[kind]
            if spec.balance == "sinkhorn":
                targets.distributions[kind] = sinkhorn(working[head], temperature, vectors, is_real[kind])
            elif spec.balance == "none":
                targets.distributions[kind] = centered(working[head], temperature, torch.zeros_like(center))
            else:
                targets.distributions[kind] = centered(working[head], temperature, center)
                targets.centers[kind] = moved_center(
                    center, scaled[head], vectors, spec.center_momentum, is_real[kind]
                )
        return targets

    def update(self, targets: DinoTargets, finite: Tensor) -> None:
        share = finite * (1 - targets.step.scheduled["momentum"])
        move_towards(self.network.parameters(), self.student.parameters(), share)
        for kind, moved in targets.centers.items():
            self.centers[kind].copy_(torch.where(finite, moved, self.centers[kind]))

    def state(self) -> dict[str, Tensor]:
        centers = {f"center.{kind}": center for kind, center in self.centers.items()}
        return self.network.state_dict(prefix="teacher.") | centers

    def reuse(self, checkpoint: Mapping[str, Tensor]) -> None:
        for kind, center in self.centers.items():
            if center.shape == checkpoint[f"center.{kind}"].shape:
                center.copy_(checkpoint[f"center.{kind}"])

    def result(self) -> Backbone:
        return self.network.backbone
