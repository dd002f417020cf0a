"""Refine as a `Method`: its views and its bank, from a recipe."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from torch import nn

from dinocli.data.views.spec import Augmentation, ViewSpec
from dinocli.errors import UserError
from dinocli.methods.bank import BankTargets, bank_images, neighbours_term
from dinocli.methods.base import Basis, LossTerm, Method, Network
from dinocli.methods.refine.bank import BankSpec, ReadoutBank
from dinocli.model.backbone import ModelSpec
from dinocli.recipe.resolving import Resolver

STUDENT = "student"
# Looking at an image costs about as much as training on it once, so each should be trained on several times.
_PASSES = 6
# Guesses: later looks may add this share to the steps' work.
_SHARE_FOR_LATER_LOOKS, _MOST_ROUNDS = 0.2, 5


@dataclass(frozen=True)
class Refine(Method[BankTargets]):
    views: Mapping[str, ViewSpec]
    terms: Sequence[LossTerm[BankTargets]]
    bank: BankSpec
    start_flops: float
    share_for_evaluations: ClassVar[float] = 0.02  # its runs are short, and every step counts

    def heads(self, width: int) -> dict[str, nn.Module]:
        return {}

    def teacher(self, student: Network, copy_student: Callable[[], Network]) -> ReadoutBank:
        return ReadoutBank(self.bank, student)

    def images_used(self, images: int) -> int:
        return self.bank.images

    def rate_scale(self) -> float:
        """The more of the start is kept, the less there is to learn."""
        return max(1 - self.bank.keep, 0.1)

    def preparation_flops(self, model: ModelSpec) -> float:
        kept = self.bank.images * self.start_flops if self.bank.keep else 0
        return (
            kept + self.bank.rounds * self.bank.look_flops(model.arch) + self.bank.centring_flops(model.arch)
        )


def plan_refine(resolver: Resolver, basis: Basis) -> Refine:
    recipe, steps = resolver.recipe, basis.course.steps
    settings, crops = recipe.refine, recipe.crops.global_
    strong = Augmentation.resolve(resolver, basis.size, basis.quarter_turns)
    strengths = strong.jitter.model_dump(exclude={"probability"})
    jitter = strong.jitter.model_copy(
        update={name: strength * settings.student_jitter for name, strength in strengths.items()}
    )
    images = bank_images(resolver, settings.images, steps * basis.batch_size // _PASSES, basis)
    bank = BankSpec(
        images,
        1,
        ViewSpec(basis.size, crops.scale, strong, crops.blur, crops.solarize),
        settings.components,
        settings.directions,
        settings.ridge,
        resolver.auto("refine.keep", settings.keep, round(basis.at_home, 2)),
        settings.temperature,
        basis.course,
        settings.centre_on,
    )
    work = steps * basis.batch_size * basis.model.student_flops(basis.size, 1, trains=True)
    later = int(_SHARE_FOR_LATER_LOOKS * work / bank.look_flops(basis.model.arch))
    rounds = resolver.auto("refine.rounds", settings.rounds, min(1 + later, _MOST_ROUNDS))
    if rounds > steps and not basis.course.is_timed:
        raise UserError(f"refine.rounds is {rounds:,}, more than the run's {steps:,} steps. Lower it.")
    return Refine(
        {STUDENT: ViewSpec(basis.size, settings.student_scale, replace(strong, jitter=jitter, greyscale=0))},
        (neighbours_term(recipe.method, STUDENT, basis.batch_size),),
        replace(bank, rounds=rounds),
        basis.start_flops,
    )
