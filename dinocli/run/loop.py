"""The outer loop: step, record, evaluate if due, save if due."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path

from dinocli import ranks
from dinocli.data.decode.bad_files import BadFiles
from dinocli.data.views.batches import Batch, prefetch_to_device
from dinocli.data.views.workers import WorkerDied
from dinocli.engine.learner import Learner
from dinocli.engine.passes import ImagePasses
from dinocli.errors import Stopped, UserError
from dinocli.run.checkpoint import save_checkpoint
from dinocli.run.evaluating import evaluate
from dinocli.run.folder import RunFolder
from dinocli.run.health import HealthWatch
from dinocli.run.listeners import Listener, Row
from dinocli.run.monitor import Monitor
from dinocli.run.pace import Pace
from dinocli.run.progress import Progress
from dinocli.run.signals import deferred_stop
from dinocli.run.verdict import stored_verdict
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
        batches = prefetch_to_device(plan.training_batches(progress.step), plan.hardware.device)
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
        # By the clock, the end may come just after a round number, and one of the two is enough.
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
        if number := next(filter(None, ranks.gathered(self._stop.signal)), None):
            self._stop.signal = number
            raise _Interrupted

    def _save_before_leaving(self, error: Exception) -> None:
        if ranks.count() > 1 and not isinstance(error, _Interrupted):
            return  # the other ranks may not know, and a save needs them all
        message = "Stopped before the first step."
        if self._progress.evaluations:  # before that there is nothing to lose
            self._save()
            ranks.gathered(None)  # a launcher ends every rank once one has left, so all wait for the file
            message = f"Stopped and saved at step {self._progress.step:,}. The same command resumes."
        if self._stop.signal is not None:
            raise Stopped(self._stop.signal, message) from error

    def _write(self, model: Model, path: Path) -> None:
        if ranks.is_first():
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
        for issues in chain.from_iterable(ranks.gathered(batch.issues)):
            self._bad_files.add(issues)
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
        if plan.minutes and ranks.is_first():
            self._folder.write_record(plan)
        self._saved_step, progress.durations["save"] = progress.step, time.monotonic() - began
