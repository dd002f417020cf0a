"""Refine: compute a target vector for each image from the model's layers, and learn their similarities."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinocli.errors import UserError
from dinocli.hardware import Hardware
from dinocli.model.backbone import Backbone, BackboneSpec, ModelSpec
from dinocli.training.augment import Augmentation, ViewSpec
from dinocli.training.methods.bank import (
    Bank,
    BankTargets,
    bank_images,
    neighbours_term,
    principal_components,
)
from dinocli.training.methods.base import LossTerm, Method, MethodContext, Network, Passes
from dinocli.training.recipe.keys import Resolver
from dinocli.training.recipe.schedules import StepBudget

_TINY = 1e-6  # keeps features that never vary from dividing by zero


def solve_readout(features: Tensor, components: int, directions: int, ridge: float) -> Tensor:
    """Turn [images, views, features], which is overwritten, into unit targets [images, directions].

    This is linear discriminant analysis with each image as a class of its own.
    """
    images, views, _ = features.shape
    rows = features.flatten(0, 1)
    rows.sub_(rows.mean(0)).div_(rows.std(0) + _TINY)
    scores = principal_components(rows, min(components, images - 1)).unflatten(0, (images, views)).double()
    means = scores.mean(1)
    noise = (scores - means[:, None]).flatten(0, 1)
    within = noise.T @ noise / len(noise)
    within.diagonal().add_(ridge * within.diagonal().mean() + _TINY)
    whitened = torch.linalg.solve_triangular(torch.linalg.cholesky(within).T, means, upper=True, left=False)
    axes = torch.linalg.eigh(whitened.T @ whitened)[1].flip(1)
    return F.normalize(whitened @ axes[:, :directions], dim=1).float()


_DEPTHS_READ = 4  # evenly spaced: blocks 3, 6, 9 and 12 of twelve


@dataclass(frozen=True)
class BankSpec:
    images: int
    rounds: int
    strong_views: ViewSpec  # the strong views that the readout is solved from
    components: int
    directions: int
    ridge: float
    keep: float
    temperature: float
    course: StepBudget
    centre_on: int | None  # the images that estimate the mean CLS token, which `finish` subtracts

    def strong_views_flops(self, arch: BackboneSpec) -> float:
        return (
            self.images
            * self.strong_views.count
            * arch.forward_flops(self.strong_views.size, arch.tokens(self.strong_views.size))
        )

    def centring_flops(self, arch: BackboneSpec) -> float:
        return min(self.images, self.centre_on or 0) * arch.forward_flops(self.strong_views.size)


def read_layers(backbone: Backbone, pixels: Tensor, hardware: Hardware) -> Tensor:
    """The patches' mean and the CLS token at several depths. The last numbers are the model's own output."""
    depth = backbone.arch.depth
    depths = sorted({-(-depth * part // _DEPTHS_READ) for part in range(1, _DEPTHS_READ + 1)})
    layers = backbone.tokens_after(pixels, depths, hardware)
    return torch.cat([part for cls, patches in layers for part in (patches.mean(1), cls)], dim=1)


class ReadoutBank(Bank):
    """One target for each image: its readout, and the starting model's CLS token if `keep` is above 0."""

    def __init__(self, spec: BankSpec, student: Network) -> None:
        numbers = spec.directions + (student.backbone.arch.width if spec.keep else 0)
        super().__init__(student, (spec.images, numbers), spec.temperature, spec.centre_on)
        self.spec = spec

    def is_ready(self, step: int) -> bool:
        done, spec = int(self._rounds_done), self.spec
        return done == spec.rounds or step < done * spec.course.total(step) / spec.rounds

    def flops_to_come(self) -> float:
        spec, arch = self.spec, self.student.backbone.arch
        return (spec.rounds - int(self._rounds_done)) * spec.strong_views_flops(arch) + spec.centring_flops(
            arch
        )

    def prepare(self, passes: Passes) -> None:
        spec, done, vectors = self.spec, int(self._rounds_done), self.vectors.to("cpu", copy=True)
        if spec.keep and not done:
            kept = passes.embed_with_start_model()
            mean = kept[kept.any(1)].mean(0)  # a bad file's row is 0
            vectors[:, spec.directions :] = spec.keep**0.5 * F.normalize(kept - mean, dim=1)
        features = passes.over_views(spec.strong_views, done, read_layers)
        cls = features[..., -len(self.rotation) :].mean(1)
        readout = solve_readout(features, spec.components, spec.directions, spec.ridge)
        vectors[:, : readout.shape[1]] = (1 - spec.keep) ** 0.5 * readout
        self._fill(vectors, cls)


STUDENT = "student"
# Computing an image's target costs about as much as training on it once, so plan for this many epochs.
_PASSES = 6
# Untuned: computing the bank again may add this share to the training's FLOPs.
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
        """Lowers the rate as `keep` rises, since the targets are then nearer the starting model."""
        return max(1 - self.bank.keep, 0.1)

    def preparation_flops(self, model: ModelSpec) -> float:
        kept = self.bank.images * self.start_flops if self.bank.keep else 0
        return (
            kept
            + self.bank.rounds * self.bank.strong_views_flops(model.arch)
            + self.bank.centring_flops(model.arch)
        )


def plan_refine(resolver: Resolver, context: MethodContext) -> Refine:
    recipe, steps = resolver.recipe, context.course.steps
    settings, crops = recipe.refine, recipe.crops.global_
    strong = Augmentation.resolve(resolver, context.size, context.quarter_turns)
    strengths = strong.jitter.model_dump(exclude={"probability"})
    jitter = strong.jitter.model_copy(
        update={name: strength * settings.student_jitter for name, strength in strengths.items()}
    )
    images = bank_images(resolver, settings.images, steps * context.batch_size // _PASSES, context)
    bank = BankSpec(
        images,
        1,
        ViewSpec(context.size, crops.scale, strong, crops.blur, crops.solarize),
        settings.components,
        settings.directions,
        settings.ridge,
        resolver.auto("refine.keep", settings.keep, round(context.feature_spread, 2)),
        settings.temperature,
        context.course,
        settings.centre_on,
    )
    work = steps * context.batch_size * context.model.student_flops(context.size, 1, trains=True)
    later = int(_SHARE_FOR_LATER_LOOKS * work / bank.strong_views_flops(context.model.arch))
    rounds = resolver.auto("refine.rounds", settings.rounds, min(1 + later, _MOST_ROUNDS))
    if rounds > steps and not context.course.is_timed:
        raise UserError(f"refine.rounds is {rounds:,}, more than the run's {steps:,} steps. Lower it.")
    return Refine(
        {
            STUDENT: ViewSpec(
                context.size, settings.student_scale, replace(strong, jitter=jitter, greyscale=0)
            )
        },
        (neighbours_term(recipe.method, STUDENT, context.batch_size),),
        replace(bank, rounds=rounds),
        context.start_flops,
    )
