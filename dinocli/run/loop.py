"""The outer loop: step, log, evaluate, save."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path

from dinocli import ranks
from dinocli.data.decode.bad_files import BadFiles
from dinocli.data.views.batches import Batch, prefetch_to_device, training_batches
from dinocli.data.views.workers import WorkerDied
from dinocli.engine.learner import Learner
from dinocli.errors import DinoError, Stopped, UserError
from dinocli.plan.plan import Plan
from dinocli.recipe.schedules import resolved, values_at
from dinocli.run.checkpoint import save_checkpoint
from dinocli.run.folder import RunFolder
from dinocli.run.health import CollapseWatch
from dinocli.run.listeners import Listener, Row
from dinocli.run.monitor import Monitor
from dinocli.run.pace import Pace
from dinocli.run.progress import Progress
from dinocli.run.signals import deferred_stop
from dinocli.weights.model import Model
from dinocli.weights.native import save_weights

BAD_STEPS_IN_A_ROW = 5


class _Interrupted(Exception):
    """Raised only between steps, where the state is whole."""


def _write(model: Model, path: Path) -> None:
    if ranks.is_first():
        save_weights(model, path)


class Loop:
    def __init__(
        self,
        plan: Plan,
        learner: Learner,
        progress: Progress,
        folder: RunFolder,
        listeners: Sequence[Listener],
        began: float,
    ) -> None:
        self._plan, self._learner, self._progress = plan, learner, progress
        self._folder, self._listeners = folder, listeners
        self._bad_files = BadFiles(len(plan.images), plan.decoding)
        self._monitor = Monitor(plan, self._bad_files)
        self._collapse = CollapseWatch(plan.recipe)
        self._clock_zero = began - progress.seconds
        self._saved_step = progress.step
        self._bad_steps = 0
        self.pace = Pace(plan, progress)

    def run(self) -> None:
        plan, progress, train = self._plan, self._progress, self._plan.recipe.train
        for listener in self._listeners:
            listener.started(plan, progress.step)
        batches = prefetch_to_device(
            training_batches(
                plan.images, plan.recipe, plan.decoding, progress.step, ranks.share_of(train.batch_size)
            ),
            plan.hardware.device,
        )
        with deferred_stop() as self._stop, closing(batches):
            try:
                while True:
                    if self._is_due(resolved(train.eval_every)) and not progress.is_evaluated:
                        self._evaluate()
                        self._save()
                    elif self._is_due(resolved(train.checkpoint_every)) and self._saved_step != progress.step:
                        self._save()
                    if progress.step == plan.steps:
                        break
                    self._check_for_stop()
                    self._step(batches)
            except (_Interrupted, WorkerDied, UserError) as error:
                if ranks.count() > 1 and not isinstance(error, _Interrupted):
                    raise  # the other ranks may not know, and a save needs them all
                if progress.evaluations:  # before that there is nothing to lose
                    self._save()
                if self._stop.signal is None:
                    raise
                message = f"Stopped and saved at step {progress.step:,}. The same command resumes."
                raise Stopped(
                    self._stop.signal, message if progress.evaluations else "Stopped before the first step."
                ) from error
            _write(self._teacher(), self._folder.last)
        self._bad_files.report()

    def _is_due(self, every: int) -> bool:
        return self._progress.step % every == 0 or self._progress.step == self._plan.steps

    def _check_for_stop(self) -> None:
        # A signal reaches each rank at another moment, or only some. They must stop at the same place.
        if number := next(filter(None, ranks.gathered(self._stop.signal)), None):
            self._stop.signal = number
            raise _Interrupted

    def _teacher(self) -> Model:
        return Model(self._learner.teacher_backbone(), self._plan.preprocessing, step=self._progress.step)

    def _step(self, batches: Iterator[Batch]) -> None:
        plan, progress = self._plan, self._progress
        start = time.monotonic()
        batch = next(batches)
        waited = time.monotonic() - start
        for issues in chain.from_iterable(ranks.gathered(batch.issues)):
            self._bad_files.add(issues)
        number = progress.step + 1
        is_logged = number in (1, plan.steps) or number % resolved(plan.recipe.train.log_every) == 0
        figures = self._learner.step(batch, with_health=is_logged)
        seconds = time.monotonic() - start
        progress.step = number
        self.pace.record(seconds)

        finite, values = figures.pop("finite"), values_at(plan.recipe, batch.step)
        row: Row = {
            "step": number,
            "epoch": number * plan.recipe.train.batch_size / len(plan.images),
            **figures,
            "lr": values.lr,
            "weight_decay": values.weight_decay,
            "momentum": values.momentum,
            "teacher_temperature": values.teacher_temperature,
            "images_per_second": plan.recipe.train.batch_size / seconds,
            "data_wait": waited / seconds,
            "seconds": time.monotonic() - self._clock_zero,
        }
        for listener in self._listeners:
            listener.stepped(row, self.pace.seconds_left())
        if is_logged:
            self._log(row)
        if is_logged and finite:
            progress.collapse = self._collapse.look(number, figures)
        self._count_bad_steps(bool(finite))

    def _count_bad_steps(self, finite: bool) -> None:
        self._progress.skipped_steps += not finite
        # In fp16, overflow is how the loss scale finds its level.
        self._bad_steps = 0 if finite or self._learner.execution.loss_scale > 1 else self._bad_steps + 1
        if self._bad_steps == BAD_STEPS_IN_A_ROW:
            raise DinoError(
                f"The loss or gradient was not finite for {BAD_STEPS_IN_A_ROW} steps in a row, up to step "
                f"{self._progress.step:,}. The files of step {self._saved_step:,} are untouched. "
                "Resume with --precision fp32, or start again with a lower optimizer.lr."
            )

    def _log(self, row: Row) -> None:
        for listener in self._listeners:
            listener.logged(row)

    def _evaluate(self) -> None:
        start, done, total = time.monotonic(), 0, self._plan.images_scored

        def advance(images: int) -> None:
            nonlocal done
            done += images
            self._check_for_stop()
            for listener in self._listeners:
                listener.evaluating(done, total)

        model = self._teacher()
        if self._progress.step == 0 and self._plan.start:
            model = Model(self._plan.start.baseline.backbone, model.preprocessing, step=0)
        evaluation = self._monitor.evaluate(model, advance)
        if self._progress.record(evaluation):
            _write(model, self._folder.best)
        self.pace.evaluation_seconds = time.monotonic() - start
        self._log({"step": self._progress.step, **evaluation.figures})
        self._progress.unreadable |= self._bad_files.reasons
        for listener in self._listeners:
            listener.evaluated(evaluation, self._progress)

    def _save(self) -> None:
        progress = self._progress
        progress.seconds = time.monotonic() - self._clock_zero
        progress.unreadable |= self._bad_files.reasons
        save_checkpoint(self._folder.checkpoints, self._learner, progress)
        _write(self._teacher(), self._folder.last)
        self._saved_step = progress.step
