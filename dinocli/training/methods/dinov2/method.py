"""DINOv2 as a `Method`: its views, its heads and its three loss terms."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from dinocli.model.backbone import ModelSpec, Tokens
from dinocli.training.augment import Augmentation, ViewSpec
from dinocli.training.methods.base import Collapse, LossTerm, Method, MethodContext, Network
from dinocli.training.methods.dinov2.losses import Gain, Head, koleo_sum
from dinocli.training.methods.dinov2.teacher import (
    CLS,
    GLOBAL,
    LOCAL,
    PATCH,
    DinoTargets,
    MovingAverage,
    TeacherSpec,
)
from dinocli.training.recipe.keys import Resolver, significant
from dinocli.training.recipe.schedules import Duration, Ramp, StepBudget


class Dino(LossTerm[DinoTargets]):
    """Each crop's CLS token learns from the teacher's view of the other global crops."""

    def __call__(self, tokens: Tokens, targets: DinoTargets, view: str, rows: slice) -> Tensor:
        images = rows.stop - rows.start
        teacher = targets.rows[CLS].unflatten(0, (-1, 2))[rows]
        pairs = 2 * sum(each.count for each in targets.step.views.values()) - 2
        if view == GLOBAL:
            student = tokens.cls[:, None]
            teacher = teacher.flip(1).flatten(0, 1)[:, None]
            pairs_each = 1
        else:
            student = tokens.cls.unflatten(0, (images, -1))
            pairs_each = 2
        shares = teacher.new_full((len(student),), pairs_each / (targets.step.images * pairs))
        return targets.cross_entropy(CLS, student, teacher, shares, self.weight)


class Ibot(LossTerm[DinoTargets]):
    """Each masked patch learns from the teacher's view of that patch. Every crop counts the same."""

    def __call__(self, tokens: Tokens, targets: DinoTargets, view: str, rows: slice) -> Tensor:
        step = targets.step
        span = step.spans.index(rows)
        weights = step.patch_weights[view]
        teacher = targets.rows[PATCH].split([len(each) for each in weights])[span]
        shares = weights[span] / (2 * step.images)
        # Even with no patch the head is run, so that all ranks give gradients to the same parameters.
        return targets.cross_entropy(PATCH, tokens.patches[:, None], teacher[:, None], shares, self.weight)


class KoLeo(LossTerm[DinoTargets]):
    def __call__(self, tokens: Tokens, targets: DinoTargets, view: str, rows: slice) -> Tensor:
        return koleo_sum(tokens.cls.unflatten(0, (-1, 2)), self.group) / targets.step.images


# In nats. A guess, far below what a healthy teacher's output tells about which image it saw.
_LEAST_INFORMATION = 0.02


@dataclass(frozen=True)
class DinoV2(Method[DinoTargets]):
    views: Mapping[str, ViewSpec]
    terms: Sequence[LossTerm[DinoTargets]]
    teacher_spec: TeacherSpec
    prototypes: Mapping[str, int]  # of each head
    head_width: int
    bottleneck: int
    gain: Gain
    freeze_prototypes: Duration
    starts_slowly: bool  # from scratch, with a small LayerScale

    def heads(self, width: int) -> dict[str, nn.Module]:
        return {
            kind: Head(width, self.head_width, self.bottleneck, count, self.gain)
            for kind, count in self.prototypes.items()
        }

    def teacher(self, student: Network, copy_student: Callable[[], Network]) -> MovingAverage:
        return MovingAverage(self.teacher_spec, student, copy_student())

    def flops(self, model: ModelSpec) -> float:
        view = self.views[GLOBAL]
        wanted = 1 + view.patches_read(model.arch.patch_size)
        shared = 0 if view.masks else model.frozen_flops(view.size)
        hidden = self.head_width * (model.arch.width + self.head_width + self.bottleneck)
        row = 2 * (hidden + self.bottleneck * self.prototypes[CLS])
        # A student's row costs three passes, and a global one has a teacher's row beside it.
        rows = 4 * 2 * wanted + 3 * (self.views[LOCAL].count if LOCAL in self.views else 0)
        return 2 * (model.arch.forward_flops(view.size, wanted) - shared) + row * rows

    def scheduled(self, step: int) -> dict[str, float]:
        spec = self.teacher_spec
        return {"momentum": spec.momentum.at(step), "teacher_temperature": spec.temperature.at(step)}

    def held_for(self, head_parameter: str) -> Duration:
        return self.freeze_prototypes if head_parameter.endswith((".prototypes", ".gain")) else 0

    def bounds(self) -> dict[str, float]:
        return {"mean_entropy": math.log(self.prototypes[CLS]), "prototypes_used": self.prototypes[CLS]}

    def collapse(self, health: Mapping[str, float]) -> Collapse | None:
        """A collapsed teacher says the same of every image: either one prototype, or all alike."""
        if health["mean_entropy"] - health["teacher_entropy"] >= _LEAST_INFORMATION:
            return None
        if health["mean_entropy"] > math.log(self.prototypes[CLS]) / 2:
            remedy = (
                "In a short run raise model.layerscale to 1; or lower teacher.temperature."
                if self.starts_slowly
                else "Lower teacher.temperature, or lower optimizer.lr."
            )
            return Collapse("uniform", f"If that lasts, nothing is learned. {remedy}")
        remedy = (
            "Raise teacher.temperature, or lower optimizer.lr."
            if self.teacher_spec.balance == "sinkhorn"
            else "Set teacher.balance=sinkhorn, or raise teacher.temperature."
        )
        return Collapse("one prototype", f"This is a collapse. {remedy}")


def _views(resolver: Resolver, context: MethodContext) -> dict[str, ViewSpec]:
    recipe = resolver.recipe
    large = recipe.crops.global_
    local = recipe.crops.local
    patch = context.model.arch.patch_size
    augmentation = Augmentation.resolve(resolver, context.size, context.quarter_turns)
    masks = recipe.masks if recipe.loss.ibot else None
    views = {GLOBAL: ViewSpec(context.size, large.scale, augmentation, large.blur, large.solarize, masks)}
    # The paper's 96 px beside 224, rounded up to whole patches.
    size = resolver.auto("crops.local.size", local.size, -(-3 * context.size // (7 * patch)) * patch)
    if local.count:
        views[LOCAL] = ViewSpec(
            size, local.scale, augmentation, (local.blur,) * local.count, (0,) * local.count
        )
    return views


def _teacher(resolver: Resolver, step_budget: StepBudget) -> TeacherSpec:
    teacher = resolver.recipe.teacher
    temperature = teacher.temperature
    momentum = teacher.momentum
    # An average over a fifteenth of the run, which did best in short runs, up to DINO's 0.996.
    automatic = significant(1 - min(max(15 / step_budget.steps, 0.004), 0.15))
    start = resolver.auto("teacher.momentum.start", momentum.start, automatic)
    end = resolver.auto("teacher.momentum.end", momentum.end, start)
    return TeacherSpec(
        Ramp(temperature.start, temperature.end, temperature.over, temperature.shape, step_budget),
        Ramp(start, end, momentum.over, momentum.shape, step_budget),
        teacher.balance,
        teacher.center_momentum,
        resolver.recipe.student.temperature,
    )


def plan_dinov2(resolver: Resolver, context: MethodContext) -> DinoV2:
    recipe = resolver.recipe
    views = _views(resolver, context)
    head = recipe.head
    loss = recipe.loss
    # A guess of eight images to a prototype, up to the paper's 65,536.
    automatic = 2 ** min(max(round(math.log2(context.images / 8)), 10), 16)
    prototypes = {CLS: resolver.auto("head.prototypes", head.prototypes, automatic)}
    if head.patch_prototypes and loss.ibot:
        prototypes[PATCH] = head.patch_prototypes
    terms = (
        Dino("dino", loss.dino, tuple(views)),
        Ibot("ibot", loss.ibot, (GLOBAL,)),
        KoLeo("koleo", loss.koleo, (GLOBAL,), loss.koleo_group, backbone_only=True),
    )
    return DinoV2(
        views,
        terms,
        _teacher(resolver, context.step_budget),
        prototypes,
        head.width,
        head.bottleneck,
        head.gain,
        recipe.optimizer.freeze_prototypes,
        starts_slowly=recipe.model.init is None and (recipe.model.layerscale or 1) < 0.01,
    )
