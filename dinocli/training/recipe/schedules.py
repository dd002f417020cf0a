"""Scheduled values, each a function of the step and of the run's step budget."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from dinocli.training.recipe.schema import Shape

Duration = int | str  # steps, or a share of the run such as "10%"


def in_steps(duration: Duration, total: int) -> int:
    return duration if isinstance(duration, int) else round(float(duration[:-1]) / 100 * total)


@dataclass
class StepBudget:
    """How many steps the run is expected to have, as seen from each step on.

    A length in steps has one entry. A length in minutes gains entries as the run goes, and never for a step
    that has been taken. With them, the run can be repeated without the clock.
    """

    entries: list[tuple[int, int]]  # (from this step on, so many in all)
    is_timed: bool = False  # now, or when it was recorded

    @property
    def steps(self) -> int:
        return self.entries[-1][1]

    def total(self, step: int) -> int:
        return self.entries[bisect_right(self.entries, (step, math.inf)) - 1][1]

    def steps_in(self, duration: Duration, step: int) -> int:
        return in_steps(duration, self.total(step))


def _between(start: float, end: float, step: int, length: int, shape: Shape) -> float:
    """`start` at step 0, and `end` from the last of `length` steps on."""
    if step >= length:
        return end
    progress = step / max(length - 1, 1)
    if shape == "cosine":
        progress = (1 - math.cos(math.pi * progress)) / 2
    return start + (end - start) * progress


@dataclass(frozen=True)
class Ramp:
    start: float
    end: float
    over: Duration
    shape: Shape
    step_budget: StepBudget

    def at(self, step: int) -> float:
        return _between(self.start, self.end, step, self.step_budget.steps_in(self.over, step), self.shape)


@dataclass(frozen=True)
class Schedule:
    """The heads train alone at first. Then the rate rises to its peak, and falls until the run ends."""

    step_budget: StepBudget
    head_warmup: Duration
    head_lr: float
    rates: tuple[float, float, float]  # first, peak, last
    warmup: Duration
    shape: Shape
    weight_decay: Ramp

    def warmups(self, total: int) -> tuple[int, int]:
        """The steps of the heads' warm-up, and of the rate's after it."""
        frozen = in_steps(self.head_warmup, total)
        return frozen, in_steps(self.warmup, total - frozen)

    def trains_backbone(self, step: int) -> bool:
        return step >= self.step_budget.steps_in(self.head_warmup, step)

    def lr(self, step: int) -> float:
        """The rate of the optimiser step that follows `step` finished ones."""
        total = self.step_budget.total(step)
        (first, peak, last) = self.rates
        frozen, warmup = self.warmups(total)
        if step < frozen:
            return self.head_lr
        if step < frozen + warmup:
            return first + (peak - first) * (step - frozen) / warmup
        return _between(peak, last, step - frozen - warmup, total - frozen - warmup, self.shape)
