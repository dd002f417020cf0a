"""What the loop reports to: the file of metrics, TensorBoard and the display."""

import json
import math
from pathlib import Path
from typing import Any

from dinocli.errors import DinoError, optional_module
from dinocli.files import write_text
from dinocli.training.monitor import Evaluation
from dinocli.training.plan import Plan
from dinocli.training.verdict import Progress

Row = dict[str, Any]


class Listener:
    def previewed(self, plan: Plan) -> None:
        """Called by a dry run, in place of all the rest."""

    def started(self, plan: Plan, step: int) -> None:
        """Training is about to go on from `step` finished steps."""

    def stepped(self, row: Row, seconds_left: float) -> None:
        """Called after every step. The row has the loss and the other figures only if they were read."""

    def logged(self, row: Row) -> None:
        """A row for the record: a training step's, or an evaluation's."""

    def preparing(self, done: int, total: int) -> None:
        """Images seen so far in a pass that the teacher makes."""

    def evaluating(self, done: int, total: int) -> None:
        """Images embedded so far in one evaluation."""

    def evaluated(self, evaluation: Evaluation, progress: Progress) -> None:
        """Called after an evaluation has been logged."""

    def finished(self) -> None:
        """The run's folder is complete."""


def read_metrics(path: Path) -> list[Row]:
    """The whole rows. A kill can leave a torn one at the end."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return rows


class MetricsFile(Listener):
    def __init__(self, path: Path, step_is_evaluated: bool) -> None:
        self._path = path
        self._step_is_evaluated = step_is_evaluated

    def started(self, plan: Plan, step: int) -> None:
        # Rows written after the checkpoint are about to be written again.
        kept = [
            row
            for row in read_metrics(self._path)
            if row["step"] < step or (row["step"] == step and ("loss" in row or self._step_is_evaluated))
        ]
        write_text(self._path, "".join(json.dumps(row) + "\n" for row in kept))

    def logged(self, row: Row) -> None:
        valid = {key: value if math.isfinite(value) else None for key, value in row.items()}
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(valid) + "\n")
        except OSError as error:
            raise DinoError(f"Cannot write {self._path}: {error.strerror}.") from error


class TensorBoard(Listener):
    def __init__(self, run: Path) -> None:
        optional_module("tensorboard", "--tensorboard")
        self._folder = run / "tensorboard"

    def started(self, plan: Plan, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Steps after the checkpoint are about to be logged again.
        self._writer = SummaryWriter(self._folder, purge_step=step + 1 if step else 0)

    def logged(self, row: Row) -> None:
        for name, value in row.items():
            if name != "step":
                self._writer.add_scalar(name, value, row["step"])
        self._writer.flush()

    def finished(self) -> None:
        self._writer.close()
