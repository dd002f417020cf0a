"""Every scheduled value, as a pure function of the step."""

import math
from dataclasses import dataclass
from typing import Literal, TypeVar

from dinocli.recipe.schema import Momentum, Rate, Recipe, Shape, Temperature, WeightDecay

T = TypeVar("T")


def resolved(value: T | Literal["auto"] | None) -> T:
    """Tell the type checker that planning has replaced this `auto` or null."""
    if value is None or value == "auto":
        raise AssertionError("the recipe has not been resolved")
    return value


@dataclass(frozen=True)
class StepValues:
    backbone_frozen: bool
    lr: float
    prototype_lr: float
    weight_decay: float
    momentum: float
    teacher_temperature: float


def in_steps(duration: int | str, total: int) -> int:
    return duration if isinstance(duration, int) else round(float(duration[:-1]) / 100 * total)


def _between(start: float, end: float, step: int, length: int, shape: Shape) -> float:
    """`start` at step 0, and `end` from the last of `length` steps on."""
    if step >= length:
        return end
    progress = step / max(length - 1, 1)
    if shape == "cosine":
        progress = (1 - math.cos(math.pi * progress)) / 2
    return start + (end - start) * progress


def ramp_at(ramp: Temperature | Momentum | WeightDecay, step: int, total: int) -> float:
    return _between(resolved(ramp.start), resolved(ramp.end), step, in_steps(ramp.over, total), ramp.shape)


def rate_at(rate: Rate, step: int, total: int) -> float:
    peak: float = resolved(rate.peak)
    warmup = in_steps(rate.warmup, total)
    if step < warmup:
        return rate.start + (peak - rate.start) * step / warmup
    return _between(peak, min(rate.end, peak), step - warmup, total - warmup, rate.shape)


def values_at(recipe: Recipe, step: int) -> StepValues:
    """The values used by the optimiser step that follows `step` finished ones."""
    total: int = resolved(recipe.train.steps)
    optimizer = recipe.optimizer
    frozen = in_steps(optimizer.head_warmup, total)
    lr = optimizer.head_lr if step < frozen else rate_at(optimizer.lr, step - frozen, total - frozen)
    return StepValues(
        backbone_frozen=step < frozen,
        lr=lr,
        prototype_lr=lr if step >= in_steps(optimizer.freeze_prototypes, total) else 0.0,
        weight_decay=ramp_at(optimizer.weight_decay, step, total),
        momentum=ramp_at(recipe.teacher.momentum, step, total),
        teacher_temperature=ramp_at(recipe.teacher.temperature, step, total),
    )
