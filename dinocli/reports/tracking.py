"""Listeners that send a run's settings and figures to MLflow or to Weights & Biases."""

import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

from dinocli.errors import UserError, first_line, log, optional_module, shown
from dinocli.files import read_text, write_text
from dinocli.reports.page import without_folders
from dinocli.training.folder import RunFolder
from dinocli.training.listeners import Listener, Row
from dinocli.training.plan import Plan
from dinocli.training.recipe.keys import flatten

_PROJECT = "dino"


class Tracker(Listener, ABC):
    """Train inside it as a context, so that it learns how the run ended."""

    name: ClassVar[str]  # in --track, and of its module

    def __init__(self, folder: RunFolder) -> None:
        self._library: Any = optional_module(self.name, f"--track {self.name}")
        self._folder = folder.path
        self._id_file = folder.path / f"{self.name}-run.txt"
        self._is_open = False
        self._has_warned = False

    @abstractmethod
    def _open(self, known: str | None, name: str, settings: Mapping[str, Any]) -> str:
        """Go on with the `known` run, or begin one. Returns its id."""

    @abstractmethod
    def _send(self, step: int, figures: dict[str, float]) -> None: ...

    @abstractmethod
    def _close(self, error: BaseException | None) -> None: ...

    def started(self, plan: Plan, step: int) -> None:
        known = read_text(self._id_file).strip() if step and self._id_file.exists() else None
        try:
            opened = self._open(known, self._folder.resolve().name, without_folders(flatten(plan.recipe)))
        except Exception as error:  # each library has many kinds
            raise UserError(f"--track {self.name} could not start: {first_line(error)}") from error
        self._is_open = True
        write_text(self._id_file, opened + "\n")

    def logged(self, row: Row) -> None:
        figures = {name: value for name, value in row.items() if name != "step" and math.isfinite(value)}
        self._try(lambda: self._send(row["step"], figures))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._is_open:
            self._try(lambda: self._close(error))

    def _try(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # a server that is down must not end the run
            if not self._has_warned:
                log.warning(f"{self.name} missed some figures ({first_line(error)}). metrics.jsonl has all.")
            self._has_warned = True


class MLflow(Tracker):
    name = "mlflow"

    def _open(self, known: str | None, name: str, settings: Mapping[str, Any]) -> str:
        self._client = self._library.MlflowClient()
        if known:
            self._id = known
            self._client.update_run(known, status="RUNNING")
            return known
        title = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        found = self._client.get_experiment_by_name(title)
        experiment = found.experiment_id if found else self._client.create_experiment(title)
        self._id = str(self._client.create_run(experiment, run_name=name).info.run_id)
        params = [self._library.entities.Param(key, shown(value)) for key, value in settings.items()]
        self._client.log_batch(self._id, params=params)
        return self._id

    def _send(self, step: int, figures: dict[str, float]) -> None:
        now = round(1000 * time.time())
        metrics = [self._library.entities.Metric(name, value, now, step) for name, value in figures.items()]
        self._client.log_batch(self._id, metrics, synchronous=False)  # so that no step waits for the server

    def _close(self, error: BaseException | None) -> None:
        """This waits for the figures that are still on their way."""
        failure = "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
        self._client.set_terminated(self._id, failure if error else "FINISHED")


class WeightsAndBiases(Tracker):
    name = "wandb"

    def _open(self, known: str | None, name: str, settings: Mapping[str, Any]) -> str:
        # By default it would upload the terminal's text and the command line, which name the user's folders.
        private = self._library.Settings(console="off", disable_git=True, x_disable_meta=True, silent=True)
        self._run = self._library.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=name,
            id=known,
            resume="allow" if known else None,
            config=None if known else dict(settings),
            dir=self._folder,
            settings=private,
        )
        # Its own counter cannot go back, as a resumed run does.
        self._run.define_metric("*", step_metric="step")
        return str(self._run.id)

    def _send(self, step: int, figures: dict[str, float]) -> None:
        self._run.log(figures | {"step": step})

    def _close(self, error: BaseException | None) -> None:
        self._run.finish(exit_code=1 if error else 0)


def tracker_named(name: str, folder: RunFolder) -> Tracker:
    kinds: dict[str, Callable[[RunFolder], Tracker]] = {"mlflow": MLflow, "wandb": WeightsAndBiases}
    if name not in kinds:
        raise UserError(f"--track takes {' or '.join(kinds)}, not {name}.")
    return kinds[name](folder)
