"""Scheduled values, each a pure function of the step."""

import math
from dataclasses import dataclass

from dinocli.recipe.schema import Shape


def in_steps(duration: int | str, total: int) -> int:
    return duration if isinstance(duration, int) else round(float(duration[:-1]) / 100 * total)


@dataclass(frozen=True)
class Ramp:
    """`start` at step 0, and `end` from the last of `length` steps on."""

    start: float
    end: float
    length: int
    shape: Shape

    def at(self, step: int) -> float:
        if step >= self.length:
            return self.end
        progress = step / max(self.length - 1, 1)
        if self.shape == "cosine":
            progress = (1 - math.cos(math.pi * progress)) / 2
        return self.start + (self.end - self.start) * progress


@dataclass(frozen=True)
class Schedule:
    """The heads train alone at first. Then the rate rises for `warmup` steps, and follows `decay`."""

    steps: int
    head_warmup: int
    head_lr: float
    first_lr: float
    warmup: int
    decay: Ramp
    weight_decay: Ramp

    def trains_backbone(self, step: int) -> bool:
        return step >= self.head_warmup

    def lr(self, step: int) -> float:
        """The rate of the optimiser step that follows `step` finished ones."""
        step -= self.head_warmup
        if step < 0:
            return self.head_lr
        if step < self.warmup:
            return self.first_lr + (self.decay.start - self.first_lr) * step / self.warmup
        return self.decay.at(step - self.warmup)
