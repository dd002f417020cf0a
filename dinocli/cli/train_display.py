"""The live view of a run: a panel on a terminal, and a plain line every so often otherwise."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, harmonic_mean

from rich.console import RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from dinocli.cli.console import Throttle, err, mode, printable
from dinocli.cli.train_summary import plan_table
from dinocli.errors import duration_in_words, log
from dinocli.training.folder import RunFolder
from dinocli.training.listeners import Listener, Row, read_metrics
from dinocli.training.plan import Plan
from dinocli.training.verdict import SCORES

_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.-=*#"
_WIDTH = 100
_SCHEDULES = {
    "lr": ("lr", ".2e"),
    "weight_decay": ("decay", ".3f"),
    "momentum": ("momentum", ".4f"),
    "teacher_temperature": ("teacher τ", ".3f"),
}


def sparkline(values: list[float], width: int) -> str:
    values = [value for value in values if math.isfinite(value)]
    size = max(1, math.ceil(len(values) / width))
    means = [fmean(values[first : first + size]) for first in range(0, len(values), size)]
    low, high = min(means, default=0), max(means, default=0)
    bars = _ASCII_BARS if err.options.ascii_only else _BARS
    return "".join(bars[round((mean - low) / ((high - low) or 1) * (len(bars) - 1))] for mean in means)


def _figures(*pairs: tuple[str, str]) -> Text:
    return Text("   ").join(
        Text.assemble((name + " ", "dim"), value) if name else Text(value) for name, value in pairs
    )


class Display(Listener):
    def __init__(self, folder: Path) -> None:
        self.has_started = False
        self._folder = folder
        self._latest: Row = {}
        self._recent: deque[tuple[float, float]] = deque(maxlen=20)
        self._losses: list[float] = []
        self._scores: list[float] = []
        self._waiting_for: str | None = None
        self._seconds_left: float | None = None
        self._is_due = Throttle()
        self._live: Live | None = None

    def started(self, plan: Plan, step: int) -> None:
        self.has_started, self._plan, self._latest = True, plan, {"step": step}
        earlier = read_metrics(RunFolder(self._folder).metrics)  # a resumed run's history
        self._losses = [row["loss"] for row in earlier if row.get("loss") is not None]
        self._score = "miou" if plan.scores_masks else "knn_top1"
        self._scores = [row[self._score] for row in earlier if self._score in row]
        if mode.quiet:
            return
        err.print(plan_table(plan, self._folder))
        if err.is_terminal:
            self._live = Live(
                console=err, get_renderable=self.panel, refresh_per_second=2, redirect_stdout=False
            )
            self._live.start()

    def close(self) -> None:
        if self._live:
            self._live.stop()

    def stepped(self, row: Row, seconds_left: float) -> None:
        self._latest, self._seconds_left, self._waiting_for = self._latest | row, seconds_left, None
        self._recent.append((row["images_per_second"], row["data_wait"]))
        if self._live is None and self._is_due():
            terms = "".join(f"  {name} {value}" for name, value in self._loss_terms())
            speed, wait = self._speed()
            log.info(
                f"step {row['step']:,}/{self._plan.steps:,}  loss {row['loss']:.3f}{terms}  lr "
                f"{row['lr']:.2e}  "
                f"{speed} images/s  data wait {wait}  {duration_in_words(seconds_left)} left"
            )

    def logged(self, row: Row) -> None:
        if "loss" in row:
            self._losses.append(row["loss"])
            return
        self._latest, self._waiting_for = self._latest | row, None
        if self._score in row:
            self._scores.append(row[self._score])
        if self._live is None:
            score = f"  {SCORES[self._score]} {row[self._score]:.1f}" if self._score in row else ""
            log.info(f"step {row['step']:,}{score}  effective rank {row['effective_rank']:.0f}")

    def preparing(self, done: int, total: int) -> None:
        self._busy("looking at the images", done, total)

    def evaluating(self, done: int, total: int) -> None:
        self._busy("evaluating", done, total)

    def _busy(self, work: str, done: int, total: int) -> None:
        self._waiting_for = f"{work}, {done / total:.0%}"
        if self._live is None and self._is_due():
            log.info(f"step {self._latest['step']:,}  {work}: {done:,} of {total:,}")

    def _speed(self) -> tuple[str, str]:
        speeds, waits = zip(*list(self._recent), strict=True)
        speed = harmonic_mean(speeds)
        return f"{speed:,.0f}" if speed >= 100 else f"{speed:.1f}", f"{fmean(waits):.0%}"

    def _loss_terms(self) -> list[tuple[str, str]]:
        terms = self._plan.method.terms
        return [
            (term.name, f"{self._latest[term.name]:.3f}") for term in terms if term.weight and len(terms) > 1
        ]

    def _status(self) -> str:
        step, plan = self._latest["step"], self._plan
        if self._waiting_for:
            return self._waiting_for
        if step == plan.steps:
            return "done"
        if self._seconds_left is None:
            return "compiling" if plan.execution.compiled else "starting"
        warming = not plan.schedule.trains_backbone(step)
        return f"{duration_in_words(self._seconds_left)} left" + (", head warm-up" if warming else "")

    def panel(self) -> RenderableType:
        row, plan = self._latest, self._plan
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="bold", no_wrap=True)
        bar = Table.grid(padding=(0, 2))
        bar.add_row(
            ProgressBar(plan.steps, row["step"], width=24), f"{row['step']:,}/{plan.steps:,}", self._status()
        )
        grid.add_row("Steps", bar)
        if "loss" in row:
            speed, wait = self._speed()
            grid.add_row(
                "Speed",
                _figures(
                    ("", f"{speed} images/s"), ("waiting for data", wait), ("pass", f"{row['epoch']:.2f}")
                ),
            )
            grid.add_row(
                "Loss",
                _figures(("", f"{row['loss']:.3f}"), *self._loss_terms(), ("", sparkline(self._losses, 14))),
            )
            schedules = (
                (name, f"{row[key]:{form}}") for key, (name, form) in _SCHEDULES.items() if key in row
            )
            grid.add_row("Schedules", _figures(*schedules))
        if "mean_entropy" in row:
            bounds = plan.method.bounds()
            entropies = (
                ("entropy per image", f"{row['teacher_entropy']:.2f}"),
                ("of the mean", f"{row['mean_entropy']:.2f}"),
            )
            grid.add_row("Teacher", _figures(*entropies, ("ln K", f"{bounds['mean_entropy']:.2f}")))
            most = min(bounds["prototypes_used"], 2 * plan.batches.size)
            rank = [("effective rank", f"{row['effective_rank']:.0f}")] if "effective_rank" in row else []
            grid.add_row(
                "",
                _figures(("prototypes in use", f"{row['prototypes_used']:.0f} of at most {most:,}"), *rank),
            )
        if self._scores:
            grid.add_row(
                SCORES[self._score],
                " → ".join(f"{score:.1f}" for score in self._scores[:1] + self._scores[1:][-7:]),
            )
        return Panel(
            grid, title=Text(printable(self._folder)), title_align="left", width=min(err.width, _WIDTH)
        )


@contextmanager
def watching(folder: Path) -> Iterator[Display]:
    display = Display(folder)
    try:
        yield display
    finally:
        display.close()
