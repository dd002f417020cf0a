"""How fast a run goes, and how long it has left."""

import math
from collections import deque
from statistics import median

from dinocli import units
from dinocli.errors import log
from dinocli.plan.plan import Plan
from dinocli.run.progress import Progress

# The first steps of a kind pay for compiling and for first touching the memory.
_WARM_STEPS, _STEPS_TO_JUDGE_BY = 2, 3


class Pace:
    def __init__(self, plan: Plan, progress: Progress) -> None:
        self._plan, self._progress = plan, progress
        self._frozen_until, work = plan.schedule.head_warmup, plan.workload
        self._frozen_cost = work.step_flops(trains_backbone=False) / work.step_flops()
        self._recent: deque[float] = deque(maxlen=50)
        self._steps_of_this_kind = 0
        self.evaluation_seconds = 0.0

    def record(self, seconds: float) -> None:
        """Call after `progress.step` has moved on."""
        progress = self._progress
        frozen = progress.step <= self._frozen_until
        self._steps_of_this_kind = (
            1 if progress.step == self._frozen_until + 1 else self._steps_of_this_kind + 1
        )
        if self._steps_of_this_kind <= _WARM_STEPS + 1:
            self._recent.clear()
        self._recent.append(seconds / self._frozen_cost if frozen else seconds)
        if self._steps_of_this_kind > _WARM_STEPS and not frozen:
            progress.steady_steps += 1
            progress.steady_seconds += seconds
        if self._steps_of_this_kind == _WARM_STEPS + _STEPS_TO_JUDGE_BY:
            memory = units.size(self._plan.hardware.memory_in_use())
            later = ", and more once the backbone trains" if frozen else ""
            log.info(
                f"Expect about {units.duration(self.seconds_left())} more. Peak memory is {memory}{later}."
            )

    def seconds_left(self) -> float:
        step, steps = self._progress.step, self._plan.steps
        frozen = max(self._frozen_until - step, 0)
        every = self._plan.cadence.evaluate
        evaluations = max(math.ceil(steps / every) - step // every, 1)
        work = steps - step - frozen * (1 - self._frozen_cost)
        return work * median(self._recent) + evaluations * self.evaluation_seconds

    def images_per_second(self) -> float:
        progress, batch = self._progress, self._plan.batches.size
        if progress.steady_steps:
            return batch * progress.steady_steps / progress.steady_seconds
        return batch / median(self._recent) if self._recent else batch * progress.step / progress.seconds
