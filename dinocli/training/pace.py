"""How fast a run goes, and the corrections that make it end when its minutes do."""

import math
from bisect import bisect_right
from collections import deque

from dinocli import distributed
from dinocli.errors import bytes_in_words, duration_in_words, log
from dinocli.training.budget import MOST_STEPS
from dinocli.training.learner import Learner
from dinocli.training.plan import StepKind
from dinocli.training.verdict import Progress

_STEPS_TO_JUDGE_BY = 3
# The length is corrected each time this share of the remaining steps has gone: about a hundred times at most.
_SHARE_BETWEEN_CORRECTIONS = 0.1
_ALLOWED_OVERRUN = 1.05


class Pace:
    def __init__(self, learner: Learner, progress: Progress) -> None:
        self._plan = learner.plan
        self._teacher = learner.teacher
        self._progress = progress
        work = self._plan.workload
        self._step_flops = work.step_flops()
        self._frozen_cost = work.step_flops(trains_backbone=False) / self._step_flops
        self._recent: deque[tuple[float, float]] = deque(maxlen=48)  # seconds, and work in average steps
        self._costs: dict[StepKind, float] = {}  # in average steps
        self._warm_steps = 0  # since the backbone began to train, or else since the start
        self._was_frozen = False
        self._next_correction = 0
        self._has_warned = False

    def record(self, seconds: float, is_warm: bool) -> None:
        """Call after `progress.step` has moved on. A step that was not warm counts only until one was."""
        progress = self._progress
        kind = self._plan.kind_of(progress.step - 1)
        if kind not in self._costs:
            flops = self._plan.workload.step_flops(kind.trains_backbone, kind.example_step)
            self._costs[kind] = flops / self._step_flops
        cost = self._costs[kind]
        frozen = not kind.trains_backbone
        if frozen != self._was_frozen:
            self._warm_steps = 0
        self._was_frozen = frozen
        if not is_warm and self._recent and (self._warm_steps or seconds / cost > self._step_seconds()):
            return
        if not self._warm_steps:
            self._recent.clear()
        self._recent.append((seconds, cost))
        self._warm_steps += is_warm
        if is_warm and not frozen:
            progress.steady_steps += 1
            progress.steady_seconds += seconds
        if self._warm_steps == _STEPS_TO_JUDGE_BY:
            memory = bytes_in_words(self._plan.hardware.memory_in_use())
            later = ", and more once the backbone trains" if frozen else ""
            log.info(
                f"Expect about {duration_in_words(self.seconds_left())} more. Peak memory is {memory}{later}."
            )

    def _step_seconds(self) -> float:
        seconds, work = map(math.fsum, zip(*self._recent, strict=True))
        return seconds / work

    def seconds_left(self, total: int | None = None) -> float:
        """If the run has `total` steps."""
        plan = self._plan
        step = self._progress.step
        spent = self._progress.durations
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
        return work * self._step_seconds() + others

    def follow_the_clock(self, elapsed: float) -> None:
        """Correct the step budget, so that the schedules end when the minutes do."""
        step = self._progress.step
        step_budget = self._plan.schedule.step_budget
        minutes = self._plan.minutes
        is_last_chance = step >= step_budget.steps - 1
        is_due = step >= self._next_correction and self._warm_steps > 0
        if minutes is None or step == step_budget.steps or not (is_due or is_last_chance):
            return
        # One more step at least, so that the last is at the schedules' end, and trains the backbone.
        head_warmup = self._plan.schedule.head_warmup
        totals = range(max(step, head_warmup if isinstance(head_warmup, int) else 0) + 1, MOST_STEPS)
        fitting = bisect_right(totals, 60 * minutes - elapsed, key=self.seconds_left)
        total = distributed.largest(totals[max(fitting - 1, 0)] if distributed.is_main() else 0)
        if total != step_budget.steps:
            step_budget.entries.append((step, total))
        self._next_correction = step + min(step, int(_SHARE_BETWEEN_CORRECTIONS * (total - step)))
        if elapsed + self.seconds_left() > _ALLOWED_OVERRUN * 60 * minutes and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"The run will overrun train.minutes: it has taken {duration_in_words(elapsed)}, and needs "
                f"{duration_in_words(self.seconds_left())} to finish. Allow more, or set eval.max_images."
            )

    def images_per_second(self) -> float:
        progress = self._progress
        batch = self._plan.batches.size
        if progress.steady_steps:
            return batch * progress.steady_steps / progress.steady_seconds
        return batch / self._step_seconds() if self._recent else batch * progress.step / progress.seconds
