"""How fast a run goes and how long it has left; and, for a length in minutes, how many steps will fit."""

import math
from bisect import bisect_right
from collections import deque
from statistics import fmean

from dinocli import ranks, units
from dinocli.engine.learner import Learner
from dinocli.errors import log
from dinocli.plan.length import MOST_STEPS
from dinocli.run.progress import Progress

# The first steps of a kind pay for compiling and for first touching the memory.
_WARM_STEPS, _STEPS_TO_JUDGE_BY = 2, 3
# The length is corrected each time this share of the remaining steps has gone: about a hundred times at most.
_SHARE_BETWEEN_CORRECTIONS = 0.1
_ALLOWED_OVERRUN = 1.05


class Pace:
    def __init__(self, learner: Learner, progress: Progress) -> None:
        self._plan, self._teacher, self._progress = learner.plan, learner.teacher, progress
        work = self._plan.workload
        self._step_flops = work.step_flops()
        self._frozen_cost = work.step_flops(trains_backbone=False) / self._step_flops
        self._recent: deque[float] = deque(maxlen=50)
        self._steps_of_this_kind = 0
        self._was_frozen = False
        self._next_correction = 0
        self._has_warned = False

    def record(self, seconds: float) -> None:
        """Call after `progress.step` has moved on."""
        progress = self._progress
        frozen = not self._plan.schedule.trains_backbone(progress.step - 1)
        self._steps_of_this_kind = self._steps_of_this_kind + 1 if frozen == self._was_frozen else 1
        self._was_frozen = frozen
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

    def seconds_left(self, total: int | None = None) -> float:
        """If the run has `total` steps."""
        plan, step, spent = self._plan, self._progress.step, self._progress.durations
        total = total or plan.steps
        frozen = max(plan.schedule.warmups(total)[0] - step, 0)
        work = (
            total - step - frozen * (1 - self._frozen_cost) + self._teacher.flops_to_come() / self._step_flops
        )
        evaluations = (
            max(math.floor(total / plan.cadence.evaluate - 0.5) - step // plan.cadence.evaluate, 0) + 1
        )
        saves = evaluations + (total - step) // plan.cadence.checkpoint
        others = (
            evaluations * spent.get("evaluation", 0) + saves * spent.get("save", 0) + spent.get("probe", 0)
        )
        return work * fmean(self._recent) + others

    def follow_the_clock(self, elapsed: float) -> None:
        """Correct the course, so that the schedules end when the minutes do."""
        step, course, minutes = self._progress.step, self._plan.schedule.course, self._plan.minutes
        is_last_chance = step >= course.steps - 1 and self._steps_of_this_kind > 0
        is_due = step >= self._next_correction and self._steps_of_this_kind > _WARM_STEPS
        if minutes is None or step == course.steps or not (is_due or is_last_chance):
            return
        # One more step at least, so that the last is at the schedules' end, and trains the backbone.
        head_warmup = self._plan.schedule.head_warmup
        totals = range(max(step, head_warmup if isinstance(head_warmup, int) else 0) + 1, MOST_STEPS)
        fitting = bisect_right(totals, 60 * minutes - elapsed, key=self.seconds_left)
        total = ranks.broadcast(totals[max(fitting - 1, 0)])
        if total != course.steps:
            course.entries.append((step, total))
        self._next_correction = step + min(step, int(_SHARE_BETWEEN_CORRECTIONS * (total - step)))
        if elapsed + self.seconds_left() > _ALLOWED_OVERRUN * 60 * minutes and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"The run will overrun train.minutes: it has taken {units.duration(elapsed)}, and needs "
                f"{units.duration(self.seconds_left())} to finish. Allow more, or set eval.max_images."
            )

    def images_per_second(self) -> float:
        progress, batch = self._progress, self._plan.batches.size
        if progress.steady_steps:
            return batch * progress.steady_steps / progress.steady_seconds
        return batch / fmean(self._recent) if self._recent else batch * progress.step / progress.seconds
