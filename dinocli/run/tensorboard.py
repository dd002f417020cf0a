"""The logged rows as TensorBoard scalars."""

from pathlib import Path

from dinocli.errors import optional_module
from dinocli.plan.plan import Plan
from dinocli.run.listeners import Listener, Row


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
