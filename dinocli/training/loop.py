"""The outer loop: step, record, evaluate if due, save if due."""

import copy
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from dinocli import distributed
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.loader import WorkerDied
from dinocli.errors import Stopped, UserError
from dinocli.launching import stop_signals
from dinocli.training.budget import MOST_STEPS_UNLOGGED
from dinocli.training.folder import RunFolder, save_checkpoint
from dinocli.training.graphs import Figures
from dinocli.training.learner import Learner
from dinocli.training.listeners import Listener, Row
from dinocli.training.monitor import HealthWatch, Monitor, evaluate
from dinocli.training.pace import Pace
from dinocli.training.passes import ImagePasses
from dinocli.training.verdict import Progress, stored_verdict
from dinocli.weights.model import Model
from dinocli.weights.native import save_weights


class _Interrupted(Exception):
    """Raised only between steps, where the state is whole."""


class _Queued(NamedTuple):
    """A step whose figures are still on the device."""

    number: int
    figures: Figures
    seconds: float
    waited: float  # for its batch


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
        self._plan = plan
        self._learner = learner
        self._progress = progress
        self._folder = folder
        self._listeners = listeners
        self._bad_files = BadFiles(len(plan.used_images), plan.decoding)
        self._monitor = Monitor(plan, self._bad_files, progress)
        self._health = HealthWatch(plan, progress)
        self._clock_zero = began - progress.seconds
        self._saved_step = progress.step
        self._unread: list[_Queued] = []
        self.pace = Pace(learner, progress)

    def run(self) -> None:
        plan = self._plan
        progress = self._progress
        first_step = self._progress.step
        for listener in self._listeners:
            listener.started(plan, progress.step)
        if (rounds := self._learner.teacher.rounds_done) > 1:
            plan.turn_to_round(rounds - 1)
        with deferred_stop() as self._stop, ExitStack() as self._reading:
            self._restart_batches()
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
                    self._step()
            except (_Interrupted, WorkerDied, UserError) as error:
                self._save_before_leaving(error)
                raise
            if progress.step == first_step:  # the kill may have come between the checkpoint and this file
                self._write_last()
        self._bad_files.report()
        self._health.check_trained()

    def _restart_batches(self) -> None:
        """Drops the batches that were read ahead. The new ones are not read until a step asks."""
        self._reading.close()
        self._batches = self._reading.enter_context(closing(self._plan.training_batches(self._progress.step)))

    def _is_due(self, every: int) -> bool:
        step = self._progress.step
        step_budget = self._plan.schedule.step_budget
        # A timed run skips a periodic save or evaluation that falls just before the final one.
        is_near_the_end = step_budget.is_timed and step > 0 and step_budget.total(step) - step < every / 2
        return step == step_budget.steps or (step % every == 0 and not is_near_the_end)

    def _reporter(self, event: Callable[[Listener, int, int], None]) -> Callable[[int, int], None]:
        def report(done: int, total: int) -> None:
            self._check_for_stop()
            for listener in self._listeners:
                event(listener, done, total)

        return report

    def _prepare_if_due(self) -> None:
        step = self._progress.step
        teacher = self._learner.teacher
        report = self._reporter(lambda listener, done, total: listener.preparing(done, total))
        passes = ImagePasses(self._learner, self._bad_files, report)
        if step < self._plan.steps and not teacher.is_ready(step):
            if teacher.rounds_done and self._plan.draws_anew:
                self._plan.turn_to_round(teacher.rounds_done)
                self._restart_batches()
            teacher.prepare(passes)
        elif step == self._plan.steps and not self._progress.is_evaluated:
            teacher.finish(self._learner.student.backbone, passes)

    def _check_for_stop(self) -> None:
        # A signal reaches each rank at another moment, or only some. They must stop at the same place.
        if number := distributed.largest(self._stop.signal or 0):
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

    def _step(self) -> None:
        plan = self._plan
        number = self._progress.step + 1
        start = time.monotonic()
        batch = next(self._batches)
        waited = time.monotonic() - start
        self._bad_files.add_from_all_ranks(batch.issues)
        is_logged = (
            number in (1, plan.schedule.step_budget.total(batch.step)) or number % plan.cadence.log == 0
        )
        queued = self._learner.start_step(batch, with_health=is_logged or self._health.is_due(number))
        is_read = is_logged or len(self._unread) + 1 >= MOST_STEPS_UNLOGGED
        figures = queued.read() if is_read else {}
        self._unread.append(latest := _Queued(number, queued, time.monotonic() - start, waited))
        self._progress.step = number
        self.pace.record(latest.seconds, self._learner.was_warm(batch.step))
        self.pace.follow_the_clock(time.monotonic() - self._clock_zero)

        # A read waits for the steps that are queued, so only their time together is that of real steps.
        timed = self._unread if is_read else [latest]
        seconds = sum(each.seconds for each in timed)
        row: Row = {
            "step": number,
            "epoch": number * plan.batches.size / len(plan.used_images),
            **{name: value for name, value in figures.items() if name not in ("finite", "loss_scale")},
            "lr": plan.schedule.lr(batch.step),
            "weight_decay": plan.schedule.weight_decay.at(batch.step),
            **plan.method.scheduled(batch.step),
            "images_per_second": len(timed) * plan.batches.size / seconds,
            "data_wait": sum(each.waited for each in timed) / seconds,
            "seconds": time.monotonic() - self._clock_zero,
        }
        seconds_left = self.pace.seconds_left()
        for listener in self._listeners:
            listener.stepped(row, seconds_left)
        if is_logged:
            self._log(row)
        if is_read:
            self._check_health()
        if plan.cadence.snapshot and number % plan.cadence.snapshot == 0:
            self._write(self._model(), self._folder.snapshot(number))

    def _check_health(self) -> None:
        unread = self._unread
        self._unread = []
        for each in unread:
            self._health.record(each.number, each.figures.read(), self._saved_step)

    def _log(self, row: Row) -> None:
        for listener in self._listeners:
            listener.logged(row)

    def _evaluate(self) -> None:
        self._check_health()
        progress = self._progress
        report = self._reporter(lambda listener, done, total: listener.evaluating(done, total))
        model = self._model()
        began = time.monotonic()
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
        self._check_health()
        plan = self._plan
        progress = self._progress
        began = time.monotonic()
        progress.seconds = began - self._clock_zero
        progress.unreadable |= self._bad_files.reasons
        progress.course = list(plan.schedule.step_budget.entries) if plan.minutes else []
        save_checkpoint(self._folder.checkpoints, self._learner, progress)
        self._write_last()
        if plan.minutes and distributed.is_main():
            self._folder.write_record(plan)
        self._saved_step = progress.step
        progress.durations["save"] = time.monotonic() - began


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
