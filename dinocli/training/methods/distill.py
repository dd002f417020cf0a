"""Distill as a `Method`. The teacher embeds each image once, so a step costs only the student."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import nn

from dinocli.model.backbone import BackboneSpec, ModelSpec
from dinocli.training.augment import Augmentation, ViewSpec
from dinocli.training.methods.bank import (
    Bank,
    BankTargets,
    bank_images,
    neighbours_term,
    principal_components,
)
from dinocli.training.methods.base import LossTerm, Method, MethodContext, Network, Passes, read_cls
from dinocli.training.recipe.keys import Resolver

STUDENT = "student"
_SHARE_FOR_THE_BANK = 0.25  # of the steps' work; a guess
# BatchNorm undoes the size of the weights before it, so they grow large, and a ViT's rate hardly turns them.
_RATE_UNDER_BATCH_NORM = 15


@dataclass(frozen=True)
class Distill(Method[BankTargets]):
    views: Mapping[str, ViewSpec]
    terms: Sequence[LossTerm[BankTargets]]
    images: int
    temperature: float
    centre_on: int | None
    teacher_flops: float  # for an image
    has_batch_norm: bool
    share_for_evaluations: ClassVar[float] = 0.02
    whole_size: ClassVar[int] = 224  # that of most teachers

    def heads(self, width: int) -> dict[str, nn.Module]:
        return {}

    def teacher(self, student: Network, copy_student: Callable[[], Network]) -> "TeacherBank":
        return TeacherBank(self, student)

    def rate_scale(self) -> float:
        return _RATE_UNDER_BATCH_NORM if self.has_batch_norm else 1

    def images_used(self, images: int) -> int:
        return self.images

    def centring_flops(self, arch: BackboneSpec) -> float:
        return min(self.images, self.centre_on or 0) * arch.forward_flops(self.views[STUDENT].size)

    def preparation_flops(self, model: ModelSpec) -> float:
        each = self.teacher_flops + model.arch.forward_flops(self.views[STUDENT].size)
        return self.images * each + self.centring_flops(model.arch)


class TeacherBank(Bank):
    """The teacher's centred features at the student's width. With them stored, a resume needs no teacher."""

    def __init__(self, method: Distill, student: Network) -> None:
        shape = method.images, student.backbone.arch.width
        super().__init__(student, shape, method.temperature, method.centre_on)
        self._method = method

    def is_ready(self, step: int) -> bool:
        return bool(self._rounds_done)

    def flops_to_come(self) -> float:
        return self._method.centring_flops(self.student.backbone.arch)

    def prepare(self, passes: Passes) -> None:
        theirs = passes.over_whole_images(read_cls)
        width = self.vectors.shape[1]
        was_read = theirs.any(1)
        theirs[was_read] -= theirs[was_read].mean(0)
        theirs = principal_components(theirs, width) if theirs.shape[1] > width else theirs
        ours = passes.over_views(self._method.views[STUDENT], 0, read_cls)
        self._fill(F.pad(F.normalize(theirs, dim=1), (0, width - theirs.shape[1])), ours[:, 0])


def plan_distill(resolver: Resolver, context: MethodContext) -> Distill:
    recipe = resolver.recipe
    model = context.model
    settings = recipe.distill
    crops = recipe.crops.global_
    augmentation = Augmentation.resolve(resolver, context.size, context.quarter_turns)
    work = context.step_budget.steps * context.batch_size * model.student_flops(context.size, 1, trains=True)
    affordable = int(
        _SHARE_FOR_THE_BANK * work / (context.start_flops + model.arch.forward_flops(context.size))
    )
    return Distill(
        {STUDENT: ViewSpec(context.size, crops.scale, augmentation, crops.blur[:1], crops.solarize[:1])},
        (neighbours_term(recipe.method, STUDENT, context.batch_size),),
        bank_images(resolver, settings.images, affordable, context),
        settings.temperature,
        settings.centre_on,
        context.start_flops,
        model.arch.mixes_images,
    )
