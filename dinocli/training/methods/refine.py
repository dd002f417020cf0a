"""Refine: compute a target vector for each image from the model's layers, and learn their similarities."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinocli.errors import UserError
from dinocli.hardware import Hardware
from dinocli.model.backbone import Backbone, BackboneSpec, ModelSpec, Tokens
from dinocli.training.augment import Augmentation, ViewSpec
from dinocli.training.methods.bank import (
    Bank,
    BankTargets,
    bank_images,
    neighbours_term,
    principal_components,
)
from dinocli.training.methods.base import LossTerm, Method, MethodContext, Network, Passes, StepContext
from dinocli.training.methods.self_training import Classes, ClassGuesses, ClassTargets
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
    whole_view: bool  # each whole image is one more view
    size: int  # the model's
    classes: int  # of the examples, or 0
    components: int
    directions: int
    ridge: float
    keep: float
    temperature: float
    course: StepBudget
    centre_on: int | None  # the images that estimate the mean CLS token, which `finish` subtracts

    def round_flops(self, arch: BackboneSpec) -> float:
        views = self.strong_views
        return (
            self.images
            * (views.count + bool(self.classes))
            * arch.forward_flops(views.size, arch.tokens(views.size))
        )

    def centring_flops(self, arch: BackboneSpec) -> float:
        return min(self.images, self.centre_on or 0) * arch.forward_flops(self.size)


def read_layers(backbone: Backbone, pixels: Tensor, hardware: Hardware) -> Tensor:
    """The patches' mean and the CLS token at several depths. The last numbers are the model's own output."""
    depth = backbone.arch.depth
    depths = sorted({-(-depth * part // _DEPTHS_READ) for part in range(1, _DEPTHS_READ + 1)})
    layers = backbone.tokens_after(pixels, depths, hardware)
    return torch.cat([part for cls, patches in layers for part in (patches.mean(1), cls)], dim=1)


class ReadoutBank(Bank):
    """One target for each image: its readout, and the starting model's CLS token if `keep` is above 0."""

    def __init__(self, spec: BankSpec, student: Network, frozen: Network | None) -> None:
        numbers = spec.directions + (student.backbone.arch.width if spec.keep else 0)
        super().__init__(student, (spec.images, numbers), spec.temperature, spec.centre_on)
        self.spec, self._frozen = spec, frozen
        width, device = student.backbone.arch.width, self.vectors.device
        self._guesses = ClassGuesses(spec.images, width, spec.classes, device) if spec.classes else None

    def is_ready(self, step: int) -> bool:
        done, spec = int(self._rounds_done), self.spec
        return done == spec.rounds or step < done * spec.course.total(step) / spec.rounds

    def flops_to_come(self) -> float:
        spec, arch = self.spec, self.student.backbone.arch
        return (spec.rounds - int(self._rounds_done)) * spec.round_flops(arch) + spec.centring_flops(arch)

    def prepare(self, passes: Passes) -> None:
        spec, done, vectors = self.spec, int(self._rounds_done), self.vectors.to("cpu", copy=True)
        features = passes.over_views(spec.strong_views, done, read_layers)
        whole, width = None, len(self.rotation)
        if spec.classes or (not done and (spec.keep or spec.whole_view)):
            whole = passes.over_whole_images(read_layers, spec.strong_views.size if done else None)
        if whole is not None and not done:
            was_read, kept = whole.any(1), whole[:, -width:]
            if spec.keep:
                vectors[:, spec.directions :] = spec.keep**0.5 * F.normalize(
                    kept - kept[was_read].mean(0), dim=1
                )
            if spec.whole_view:
                view = torch.where(was_read[:, None], whole, features[:, 0])
                features = torch.cat([features, view[:, None]], dim=1)
        cls = features[..., -width:].mean(1)
        readout = solve_readout(features, spec.components, spec.directions, spec.ridge)
        vectors[:, : readout.shape[1]] = (1 - spec.keep) ** 0.5 * readout
        if self._guesses and whole is not None:
            self._guesses.renew(whole, passes.classes(), done / max(spec.rounds - 1, 1))
        self._fill(vectors, cls)

    def targets(self, step: StepContext) -> BankTargets:
        ids = step.ids
        patches = None
        if self._frozen:
            patches = torch.cat([tokens.patches for tokens in step.encode(self._frozen.backbone, STUDENT)])
            patches = patches.unflatten(0, (len(ids), -1))
        if self._guesses:
            return ClassTargets(self, ids, step.images, patches, guesses=self._guesses)
        return BankTargets(self, ids, step.images, patches)

    def state(self) -> dict[str, Tensor]:
        frozen = self._frozen.state_dict(prefix="anchor.") if self._frozen else {}
        return super().state() | frozen | (self._guesses.state() if self._guesses else {})


class Anchor(LossTerm[BankTargets]):
    """The bank asks only for the CLS token. Left alone, the patches lose what masks and anomalies need."""

    def __call__(self, tokens: Tokens, targets: BankTargets, view: str, rows: slice) -> Tensor:
        assert targets.patches is not None
        theirs = targets.patches[rows]
        cosines = F.cosine_similarity(tokens.patches.float().view_as(theirs), theirs.float(), dim=2)
        return (1 - cosines).mean(1).sum() / targets.images


STUDENT = "student"
_LEAST_KEPT = 0.3
# Computing an image's target costs about as much as training on it once, so plan for this many epochs.
_PASSES = 6
# Untuned: computing the bank again may add this share to the training's FLOPs.
_SHARE_FOR_RENEWING, _MOST_ROUNDS = 0.2, 5
_FEWEST_ROUNDS_OF_GUESSES = 3


@dataclass(frozen=True)
class Refine(Method[BankTargets]):
    views: Mapping[str, ViewSpec]
    terms: Sequence[LossTerm[BankTargets]]
    bank: BankSpec
    start_flops: float
    example_share: float
    share_for_evaluations: ClassVar[float] = 0.02  # its runs are short, and every step counts

    def heads(self, width: int) -> dict[str, nn.Module]:
        return {}

    def teacher(self, student: Network, copy_student: Callable[[], Network]) -> ReadoutBank:
        return ReadoutBank(self.bank, student, copy_student() if self.views[STUDENT].reads_patches else None)

    def flops(self, model: ModelSpec) -> float:
        def of_frozen_copy(view: ViewSpec) -> float:
            whole = model.student_flops(view.size, model.arch.tokens(view.size), trains=False)
            return whole - model.frozen_flops(view.size)

        student = self.views[STUDENT]
        return student.mean_over_steps(of_frozen_copy) if student.reads_patches else 0

    def views_of_passes(self) -> Sequence[ViewSpec]:
        return (self.bank.strong_views,)

    def images_used(self, images: int) -> int:
        return self.bank.images

    def rate_scale(self) -> float:
        """Lowers the rate as `keep` rises, since the targets are then nearer the starting model."""
        return min(max((1 - self.bank.keep) / (1 - _LEAST_KEPT), 0.1), 1)

    def preparation_flops(self, model: ModelSpec) -> float:
        kept = self.bank.images * self.start_flops if self.bank.keep or self.bank.whole_view else 0
        return (
            kept + self.bank.rounds * self.bank.round_flops(model.arch) + self.bank.centring_flops(model.arch)
        )


def plan_refine(resolver: Resolver, context: MethodContext) -> Refine:
    recipe, steps = resolver.recipe, context.course.steps
    settings, crops = recipe.refine, recipe.crops.global_
    strong = Augmentation.resolve(resolver, context.size, context.quarter_turns)
    strengths = strong.jitter.model_dump(exclude={"probability"})
    jitter = strong.jitter.model_copy(
        update={name: strength * settings.student_jitter for name, strength in strengths.items()}
    )
    small = resolver.auto("refine.small_size", settings.small_size, context.small_size) or context.size
    if small > context.size:
        raise UserError(f"refine.small_size is {small}, above crops.global.size, {context.size}. Lower it.")
    student = ViewSpec(
        context.size,
        settings.student_scale,
        replace(strong, jitter=jitter, greyscale=0),
        reads_patches=settings.anchor > 0,
        small_size=small,
        full_size_every=settings.full_size_every,
    )
    # Turns are left to the student. Where they change an image's meaning, its target still tells.
    strong = replace(strong, upright=1) if strong.upright else strong
    images = bank_images(resolver, settings.images, steps * context.batch_size // _PASSES, context)
    bank = BankSpec(
        images,
        1,
        ViewSpec(small, crops.scale, strong, crops.blur, crops.solarize),
        settings.whole_view,
        context.size,
        context.classes,
        settings.components,
        settings.directions,
        settings.ridge,
        resolver.auto("refine.keep", settings.keep, max(round(context.feature_spread, 2), _LEAST_KEPT)),
        settings.temperature,
        context.course,
        settings.centre_on,
    )
    each = student.mean_over_steps(lambda view: context.model.student_flops(view.size, 1, trains=True))
    work = steps * context.batch_size * each
    later = int(_SHARE_FOR_RENEWING * work / bank.round_flops(context.model.arch))
    fewest = min(_FEWEST_ROUNDS_OF_GUESSES, steps) if context.classes else 1
    rounds = resolver.auto("refine.rounds", settings.rounds, min(max(1 + later, fewest), _MOST_ROUNDS))
    neighbours = neighbours_term(recipe.method, STUDENT, context.batch_size)
    terms: list[LossTerm[BankTargets]] = [
        replace(neighbours, weight=settings.bank_weight) if context.classes else neighbours
    ]
    if settings.anchor:
        terms.append(Anchor("anchor", settings.anchor, (STUDENT,)))
    if context.classes:
        terms.append(Classes("classes", settings.class_weight, (STUDENT,), neighbours.group))
    if rounds > steps and not context.course.is_timed:
        raise UserError(f"refine.rounds is {rounds:,}, more than the run's {steps:,} steps. Lower it.")
    return Refine(
        {STUDENT: student},
        terms,
        replace(bank, rounds=rounds),
        context.start_flops,
        settings.example_share,
    )
