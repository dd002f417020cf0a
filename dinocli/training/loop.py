"""The outer loop: step, record, evaluate if due, save if due."""

import copy
import math
import signal
import threading
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from types import FrameType

from dinocli import distributed
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.loader import WorkerDied
from dinocli.errors import Stopped, UserError, bytes_in_words, duration_in_words, log
from dinocli.launching import stop_signals
from dinocli.training.batches import Batch
from dinocli.training.budget import MOST_STEPS
from dinocli.training.folder import RunFolder, save_checkpoint
from dinocli.training.learner import ImagePasses, Learner
from dinocli.training.listeners import Listener, Row
from dinocli.training.monitor import HealthWatch, Monitor, evaluate
from dinocli.training.verdict import Progress, stored_verdict
from dinocli.weights.model import Model
from dinocli.weights.native import save_weights


class _Interrupted(Exception):
    """Raised only between steps, where the state is whole."""


class Loop:
    def __init__(
        self,
        learner: Learner,
        progress: Progress,
        folder: RunFolder,
        listeners: Sequence[Listener],
        began: float,
    ) -> None:
        plan = learner.plan
        self._plan, self._learner, self._progress = plan, learner, progress
        self._folder, self._listeners = folder, listeners
        self._bad_files = BadFiles(len(plan.used_images), plan.decoding)
        self._monitor = Monitor(plan, self._bad_files, progress)
        self._health = HealthWatch(plan, progress)
        self._clock_zero = began - progress.seconds
        self._saved_step = progress.step
        self.pace = Pace(learner, progress)

    def run(self) -> None:
        plan, progress, first_step = self._plan, self._progress, self._progress.step
        for listener in self._listeners:
            listener.started(plan, progress.step)
        batches = plan.training_batches(progress.step)
        with deferred_stop() as self._stop, closing(batches):
            try:
                while True:
                    self._prepare_if_due()
                    if self._is_due(plan.cadence.evaluate) and not progress.is_evaluated:
                        self._evaluate()
                        self._save()
                    elif self._is_due(plan.cadence.checkpoint) and self._saved_step != progress.step:
                        self._save()
                    if progress.step == plan.steps:
                        break
                    self._check_for_stop()
                    self._step(batches)
            except (_Interrupted, WorkerDied, UserError) as error:
                self._save_before_leaving(error)
                raise
            if progress.step == first_step:  # the kill may have come between the checkpoint and this file
                self._write_last()
        self._bad_files.report()
        self._health.check_trained()

    def _is_due(self, every: int) -> bool:
        step, course = self._progress.step, self._plan.schedule.course
        # A timed run skips a periodic save or evaluation that falls just before the final one.
        is_near_the_end = course.is_timed and step > 0 and course.total(step) - step < every / 2
        return step == course.steps or (step % every == 0 and not is_near_the_end)

    def _reporter(self, event: Callable[[Listener, int, int], None]) -> Callable[[int, int], None]:
        def report(done: int, total: int) -> None:
            self._check_for_stop()
            for listener in self._listeners:
                event(listener, done, total)

        return report

    def _prepare_if_due(self) -> None:
        step, teacher = self._progress.step, self._learner.teacher
        report = self._reporter(lambda listener, done, total: listener.preparing(done, total))
        passes = ImagePasses(self._learner, self._bad_files, report)
        if step < self._plan.steps and not teacher.is_ready(step):
            teacher.prepare(passes)
        elif step == self._plan.steps and not self._progress.is_evaluated:
            teacher.finish(self._learner.student.backbone, passes)

    def _check_for_stop(self) -> None:
        # A signal reaches each rank at another moment, or only some. They must stop at the same place.
        if number := next(filter(None, distributed.all_gather(self._stop.signal)), None):
            self._stop.signal = number
            raise _Interrupted

    def _save_before_leaving(self, error: Exception) -> None:
        if distributed.world_size() > 1 and not isinstance(error, _Interrupted):
            return  # the other ranks may not know, and a save needs them all
        message = "Stopped before the first step."
        if self._progress.evaluations:  # before that there is nothing to lose
            self._save()
            distributed.all_gather(
                None
            )  # a launcher ends every rank once one has left, so all wait for the file
            message = f"Stopped and saved at step {self._progress.step:,}. The same command resumes."
        if self._stop.signal is not None:
            raise Stopped(self._stop.signal, message) from error

    def _write(self, model: Model, path: Path) -> None:
        if distributed.is_main():
            save_weights(model, path)

    def _model(self) -> Model:
        plan = self._plan
        return Model(self._learner.result(), plan.preprocessing, step=self._progress.step, origin=plan.origin)

    def _write_last(self) -> None:
        model = self._model()
        if self._progress.step == self._plan.steps and self._progress.is_evaluated:
            model.verdict = stored_verdict(self._plan, self._progress, "last")
        self._write(model, self._folder.last)

    def _step(self, batches: Iterator[Batch]) -> None:
        plan, number, start = self._plan, self._progress.step + 1, time.monotonic()
        batch = next(batches)
        waited = time.monotonic() - start
        self._bad_files.add_from_all_ranks(batch.issues)
        is_logged = number in (1, plan.schedule.course.total(batch.step)) or number % plan.cadence.log == 0
        figures = self._learner.step(batch, with_health=is_logged or self._health.is_due(number))
        finite, seconds = bool(figures.pop("finite")), time.monotonic() - start
        self._progress.step = number
        self.pace.record(seconds)
        self.pace.follow_the_clock(time.monotonic() - self._clock_zero)
        row: Row = {
            "step": number,
            "epoch": number * plan.batches.size / len(plan.used_images),
            **figures,
            "lr": plan.schedule.lr(batch.step),
            "weight_decay": plan.schedule.weight_decay.at(batch.step),
            **plan.method.scheduled(batch.step),
            "images_per_second": plan.batches.size / seconds,
            "data_wait": waited / seconds,
            "seconds": time.monotonic() - self._clock_zero,
        }
        for listener in self._listeners:
            listener.stepped(row, self.pace.seconds_left())
        if is_logged:
            self._log(row)
        self._health.record(figures, finite, self._learner.optimizer.scaler.get_scale(), self._saved_step)
        if plan.cadence.snapshot and number % plan.cadence.snapshot == 0:
            self._write(self._model(), self._folder.snapshot(number))

    def _log(self, row: Row) -> None:
        for listener in self._listeners:
            listener.logged(row)

    def _evaluate(self) -> None:
        progress = self._progress
        report = self._reporter(lambda listener, done, total: listener.evaluating(done, total))
        model, began = self._model(), time.monotonic()
        if 0 < progress.step < self._plan.steps:  # it may become `best`, so it is finished as `last` will be
            model.backbone = copy.deepcopy(model.backbone)
            passes = ImagePasses(self._learner, self._bad_files, lambda *_: self._check_for_stop())
            self._learner.teacher.finish(model.backbone, passes)
        finishing = time.monotonic() - began
        evaluation, best = evaluate(self._plan, self._monitor, progress, model, report)
        began = time.monotonic() - finishing
        if best:
            best.verdict = stored_verdict(self._plan, progress, "best")
            self._write(best, self._folder.best)
        self._log({"step": progress.step, **evaluation.figures})
        progress.unreadable |= self._bad_files.reasons | self._monitor.unreadable
        for listener in self._listeners:
            listener.evaluated(evaluation, progress)
        progress.durations["evaluation"] += time.monotonic() - began

    def _save(self) -> None:
        plan, progress, began = self._plan, self._progress, time.monotonic()
        progress.seconds = began - self._clock_zero
        progress.unreadable |= self._bad_files.reasons
        progress.course = list(plan.schedule.course.entries) if plan.minutes else []
        save_checkpoint(self._folder.checkpoints, self._learner, progress)
        self._write_last()
        if plan.minutes and distributed.is_main():
            self._folder.write_record(plan)
        self._saved_step, progress.durations["save"] = progress.step, time.monotonic() - began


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
        self._recent: deque[tuple[float, float]] = deque(maxlen=48)  # seconds, and work in average steps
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
        cost = self._plan.workload.step_flops(not frozen, progress.step - 1) / self._step_flops
        self._recent.append((seconds, cost))
        if self._steps_of_this_kind > _WARM_STEPS and not frozen:
            progress.steady_steps += 1
            progress.steady_seconds += seconds
        if self._steps_of_this_kind == _WARM_STEPS + _STEPS_TO_JUDGE_BY:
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
        return work * self._step_seconds() + others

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
        total = distributed.broadcast(totals[max(fitting - 1, 0)])
        if total != course.steps:
            course.entries.append((step, total))
        self._next_correction = step + min(step, int(_SHARE_BETWEEN_CORRECTIONS * (total - step)))
        if elapsed + self.seconds_left() > _ALLOWED_OVERRUN * 60 * minutes and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"The run will overrun train.minutes: it has taken {duration_in_words(elapsed)}, and needs "
                f"{duration_in_words(self.seconds_left())} to finish. Allow more, or set eval.max_images."
            )

    def images_per_second(self) -> float:
        progress, batch = self._progress, self._plan.batches.size
        if progress.steady_steps:
            return batch * progress.steady_steps / progress.steady_seconds
        return batch / self._step_seconds() if self._recent else batch * progress.step / progress.seconds


class StopRequest:
    def __init__(self) -> None:
        self.signal: int | None = None

    def receive(self, number: int, _: FrameType | None) -> None:
        # Schedulers repeat SIGTERM, so only a second Ctrl-C means "now".
        if self.signal == number == signal.SIGINT:
            raise Stopped(number, "Stopped at once. The same command resumes from the last checkpoint.")
        self.signal = number


@contextmanager
def deferred_stop() -> Iterator[StopRequest]:
    request = StopRequest()
    numbers = stop_signals() if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, request.receive) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
