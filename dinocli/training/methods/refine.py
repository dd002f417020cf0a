"""Refine: compute a target vector for each image from the model's layers, and learn their similarities."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinocli.errors import UserError, counted
from dinocli.model.backbone import BackboneSpec, ModelSpec, Tokens
from dinocli.training.augment import Augmentation, ViewSpec
from dinocli.training.examples import examples_among, rounds_to_use_all
from dinocli.training.methods.bank import Bank, BankTargets, bank_images, neighbours_term
from dinocli.training.methods.base import (
    LossTerm,
    Method,
    MethodContext,
    Network,
    Passes,
    StepContext,
    read_cls,
)
from dinocli.training.methods.readout import READOUTS, Readout
from dinocli.training.methods.self_training import Classes, ClassGuesses, ClassTargets
from dinocli.training.recipe.keys import Resolver
from dinocli.training.recipe.schedules import StepBudget
from dinocli.training.recipe.schema import Jitter


@dataclass(frozen=True)
class BankSpec:
    images: int  # in one round
    draws_anew: bool  # whether each round has other images
    rounds: int
    readout: Readout
    first_views: tuple[ViewSpec, ...]  # that the readout is solved from in the first round
    later_views: tuple[ViewSpec, ...]
    whole_view: bool  # in the first round, each whole image is one more view
    size: int  # the model's
    classes: int  # of the examples, or 0
    components: int
    directions: int
    ridge: float
    keep: float
    anchors: bool
    temperature: float
    step_budget: StepBudget
    centre_on: int | None  # the images that estimate the mean CLS token, which `finish` subtracts

    @property
    def small_size(self) -> int:
        return self.first_views[0].size

    @property
    def renews_kept(self) -> bool:
        """Whether later rounds need the starting model's CLS tokens of new images."""
        return self.draws_anew and self.keep > 0

    def round_flops(self, arch: BackboneSpec, is_first: bool = False) -> float:
        """The cost of a round, without the first one's pass of the starting model at its own size."""
        crops = sum(view.count for view in (self.first_views if is_first else self.later_views))
        whole = bool(self.classes) + (self.renews_kept and not is_first)
        return (
            self.images * (crops + whole) * arch.forward_flops(self.small_size, arch.tokens(self.small_size))
        )

    def centring_flops(self, arch: BackboneSpec) -> float:
        return min(self.images, self.centre_on or 0) * arch.forward_flops(self.size)


class ReadoutBank(Bank):
    """One target for each image: its readout, and the starting model's CLS token if `keep` is above 0."""

    def __init__(self, spec: BankSpec, student: Network, frozen: Network | None) -> None:
        width = student.backbone.arch.width
        numbers = spec.directions + (width if spec.keep else 0)
        super().__init__(student, (spec.images, numbers), spec.temperature, spec.centre_on)
        self.spec = spec
        self._frozen = frozen
        device = self.vectors.device
        self._guesses = ClassGuesses(spec.images, width, spec.classes, device) if spec.classes else None

    def is_ready(self, step: int) -> bool:
        rounds = self.spec.rounds
        return (
            self.rounds_done == rounds or step < self.rounds_done * self.spec.step_budget.total(step) / rounds
        )

    def flops_to_come(self) -> float:
        spec = self.spec
        arch = self.student.backbone.arch
        return (spec.rounds - self.rounds_done) * spec.round_flops(arch) + spec.centring_flops(arch)

    def prepare(self, passes: Passes) -> None:
        spec = self.spec
        done = self.rounds_done
        width = len(self.rotation)
        views = [
            passes.over_views(view, done + place * spec.rounds, spec.readout.read)
            for place, view in enumerate(spec.later_views if done else spec.first_views)
        ]
        whole = None
        if spec.classes or (not done and (spec.keep or spec.whole_view)):
            whole = passes.over_whole_images(spec.readout.read, spec.small_size if done else None)

        vectors = self.vectors.to("cpu", copy=True)
        if whole is not None and not done:
            if spec.keep:
                vectors[:, spec.directions :] = self._kept_part(whole[:, -width:])
            if spec.whole_view:
                views.append(torch.where(whole.any(1, keepdim=True), whole, views[0][:, 0])[:, None])
        elif spec.renews_kept and self._frozen:
            starting = passes.over_whole_images(read_cls, spec.small_size, self._frozen.backbone)
            vectors[:, spec.directions :] = self._kept_part(starting)

        features = torch.cat(views, dim=1)
        views.clear()
        cls = features[..., -width:].mean(1)
        # A card solves it in a moment. Apple's GPU has no float64.
        features = features.to(self.vectors.device) if self.vectors.is_cuda else features
        readout = spec.readout.solve(features, spec.components, spec.directions, spec.ridge).cpu()
        vectors[:, : readout.shape[1]] = (1 - spec.keep) ** 0.5 * readout
        if self._guesses and whole is not None:
            self._guesses.renew(whole, passes.classes(), done / max(spec.rounds - 1, 1))
        self._fill(vectors, cls)

    def _kept_part(self, cls: Tensor) -> Tensor:
        """The starting model's share of each target. A bad file's row of `cls` is 0."""
        return math.sqrt(self.spec.keep) * F.normalize(cls - cls[cls.any(1)].mean(0), dim=1)

    def targets(self, step: StepContext) -> BankTargets:
        ids = step.ids
        patches = None
        if self._frozen and self.spec.anchors:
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
        theirs = targets.patches[rows].float()
        ours = tokens.patches.float().view_as(theirs)
        width = tokens.cls.shape[1]
        drift = 1 - F.cosine_similarity(ours[..., :width], theirs[..., :width], dim=2)
        if theirs.shape[2] > width:
            # The middle tokens of an image share a large mean, which would hide a change in the rest.
            mean = theirs[..., width:].mean(1, keepdim=True)
            drift = (
                drift + 1 - F.cosine_similarity(ours[..., width:] - mean, theirs[..., width:] - mean, dim=2)
            )
        return drift.mean(1).sum() / targets.images


STUDENT = "student"
_LEAST_KEPT = 0.3
_RATE_WITH_MUON = 2  # times the rate for AdamW
# Computing an image's target costs about as much as training on it once, so plan for this many epochs.
_PASSES = 6
# Solving the targets again is what makes a longer run better, so it may add this share to the steps' FLOPs.
_SHARE_FOR_RENEWING = 0.35
_FEWEST_STEPS_IN_A_ROUND = 50
_MOST_ROUNDS = 2**14
_FEWEST_ROUNDS_OF_GUESSES = 3


@dataclass(frozen=True)
class Refine(Method[BankTargets]):
    views: Mapping[str, ViewSpec]
    terms: Sequence[LossTerm[BankTargets]]
    bank: BankSpec
    images: int  # over all rounds
    start_flops: float
    example_share: float
    muon: bool
    share_for_evaluations: ClassVar[float] = 0.02  # its runs are short, and every step counts

    def heads(self, width: int) -> dict[str, nn.Module]:
        return {}

    def teacher(self, student: Network, copy_student: Callable[[], Network]) -> ReadoutBank:
        needs_start = self.bank.anchors or self.bank.renews_kept
        return ReadoutBank(self.bank, student, copy_student() if needs_start else None)

    def flops(self, model: ModelSpec) -> float:
        def of_frozen_copy(view: ViewSpec) -> float:
            whole = model.student_flops(view.size, model.arch.tokens(view.size), trains=False)
            return whole - model.frozen_flops(view.size)

        student = self.views[STUDENT]
        return student.mean_over_steps(of_frozen_copy) if student.reads_patches else 0

    def views_of_passes(self) -> Sequence[ViewSpec]:
        return self.bank.first_views

    def images_used(self, images: int) -> int:
        return self.images

    def images_in_a_round(self, used: int) -> int:
        return self.bank.images

    def rate_scale(self) -> float:
        """Lowers the rate as `keep` rises, since the targets are then nearer the starting model."""
        scale = min(max((1 - self.bank.keep) / (1 - _LEAST_KEPT), 0.1), 1)
        return _RATE_WITH_MUON * scale if self.muon else scale

    def preparation_flops(self, model: ModelSpec) -> float:
        bank = self.bank
        kept = bank.images * self.start_flops if bank.keep or bank.whole_view else 0
        later = (bank.rounds - 1) * bank.round_flops(model.arch)
        return kept + bank.round_flops(model.arch, is_first=True) + later + bank.centring_flops(model.arch)


def _scaled(jitter: Jitter, factor: float) -> Jitter:
    strengths = jitter.model_dump(exclude={"probability"})
    return jitter.model_copy(update={name: min(factor * each, 1) for name, each in strengths.items()})


def _views_to_solve_from(strong: ViewSpec, readout: Readout) -> tuple[tuple[ViewSpec, ...], ...]:
    """The views of the first round, and of later ones. The targets ignore whatever differs between them."""
    crops = strong.augmentation
    upright = replace(strong, augmentation=replace(crops, upright=1)) if crops.upright else strong
    if not readout.has_hard_view:
        return (upright,), (upright,)
    one = replace(upright, blur=strong.blur[:1], solarize=strong.solarize[:1])
    if crops.quarter_turns:
        # It is never mirrored, so the targets still tell a left-handed spiral from a right-handed one.
        hard = replace(one, augmentation=replace(crops, upright=0, horizontal_flip=0, vertical_flip=0))
    else:
        hard = replace(one, augmentation=replace(one.augmentation, jitter=_scaled(crops.jitter, 2)))
    return (upright, hard), (one, hard)


def _rounds_to_use(images: int, bank_size: int, context: MethodContext) -> int:
    examples = examples_among(images, context.examples, context.images - context.examples)
    return rounds_to_use_all(images, examples, min(bank_size, images))


def _images_used(resolver: Resolver, context: MethodContext) -> int:
    settings = resolver.recipe.refine
    affordable = context.step_budget.steps * context.batch_size // _PASSES
    if (size := settings.bank_size) and settings.rounds != "auto":
        counts = range(size, max(min(affordable, context.images), size) + 1)
        fitting = bisect_right(
            counts, settings.rounds, key=lambda count: _rounds_to_use(count, size, context)
        )
        affordable = min(affordable, counts[fitting - 1])
    return bank_images(resolver, settings.images, affordable, context, settings.bank_size)


def _rounds(
    resolver: Resolver, context: MethodContext, bank: BankSpec, images: int, student: ViewSpec
) -> int:
    steps = context.step_budget.steps
    each = student.mean_over_steps(lambda view: context.model.student_flops(view.size, 1, trains=True))
    later = int(
        _SHARE_FOR_RENEWING * steps * context.batch_size * each / bank.round_flops(context.model.arch)
    )
    affordable = min(1 + later, steps // _FEWEST_STEPS_IN_A_ROUND, _MOST_ROUNDS)
    needed = _rounds_to_use(images, bank.images, context)
    for_guesses = min(_FEWEST_ROUNDS_OF_GUESSES, steps) if context.classes else 1
    automatic = max(affordable, needed, for_guesses)
    rounds: int = resolver.auto("refine.rounds", resolver.recipe.refine.rounds, automatic)
    if needed > min(rounds, steps, _MOST_ROUNDS):
        raise UserError(
            f"{images:,} images take {counted(needed, 'round')} of {bank.images:,}, and the run has room for "
            f"{min(rounds, steps, _MOST_ROUNDS):,}. Lower refine.images, or raise refine.bank_size."
        )
    if rounds > steps and not context.step_budget.is_timed:
        raise UserError(f"refine.rounds is {rounds:,}, more than the run's {steps:,} steps. Lower it.")
    return rounds


def plan_refine(resolver: Resolver, context: MethodContext) -> Refine:
    recipe = resolver.recipe
    settings = recipe.refine
    crops = recipe.crops.global_
    strong = Augmentation.resolve(resolver, context.size, context.quarter_turns)
    small = resolver.auto("refine.small_size", settings.small_size, context.small_size) or context.size
    if small > context.size:
        raise UserError(f"refine.small_size is {small}, above crops.global.size, {context.size}. Lower it.")
    # With the rich readout, Muon and the middle anchor, examples taught less about small defects.
    has_examples = bool(context.classes)
    readout = READOUTS[resolver.auto("refine.readout", settings.readout, "plain" if has_examples else "rich")]
    anchor_middle = resolver.auto("refine.anchor_middle", settings.anchor_middle, not has_examples)
    student = ViewSpec(
        context.size,
        settings.student_scale,
        replace(strong, jitter=_scaled(strong.jitter, settings.student_jitter), greyscale=0),
        reads_patches=settings.anchor > 0,
        reads_two_depths=settings.anchor > 0 and anchor_middle,
        small_size=small,
        full_size_every=settings.full_size_every,
    )
    first_views, later_views = _views_to_solve_from(
        ViewSpec(small, crops.scale, strong, crops.blur, crops.solarize), readout
    )
    images = _images_used(resolver, context)
    in_a_round = min(settings.bank_size or images, images)
    bank = BankSpec(
        images=in_a_round,
        draws_anew=in_a_round < images,
        rounds=1,
        readout=readout,
        first_views=first_views,
        later_views=later_views,
        whole_view=settings.whole_view,
        size=context.size,
        classes=context.classes,
        components=settings.components,
        directions=settings.directions,
        ridge=settings.ridge,
        keep=resolver.auto("refine.keep", settings.keep, max(round(context.feature_spread, 2), _LEAST_KEPT)),
        anchors=settings.anchor > 0,
        temperature=settings.temperature,
        step_budget=context.step_budget,
        centre_on=settings.centre_on,
    )
    neighbours = neighbours_term(recipe.method, STUDENT, context.batch_size)
    terms: list[LossTerm[BankTargets]] = [
        replace(neighbours, weight=settings.bank_weight) if context.classes else neighbours
    ]
    if settings.anchor:
        terms.append(Anchor("anchor", settings.anchor, (STUDENT,)))
    if context.classes:
        terms.append(Classes("classes", settings.class_weight, (STUDENT,), neighbours.group))
    bank = replace(bank, rounds=_rounds(resolver, context, bank, images, student))
    return Refine(
        {STUDENT: student}, terms, bank, images, context.start_flops, settings.example_share, context.muon
    )
