"""What `dino train` shows before, during and after a run."""

import math
from collections import deque
from pathlib import Path
from statistics import fmean, harmonic_mean

from rich.console import RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from dinocli.cli.console import VERDICT_COLOURS, Throttle, command, err, facts_table, mode, out, printable
from dinocli.errors import counted, duration_in_words, log, millions, shown
from dinocli.evaluation.intervals import interval_in_words
from dinocli.training.augment import ViewSpec
from dinocli.training.folder import RunFolder
from dinocli.training.listeners import Listener, Row, read_metrics
from dinocli.training.methods import policy_of
from dinocli.training.plan import Plan
from dinocli.training.recipe.keys import flatten
from dinocli.training.recipe.recipe_files import load_recipe
from dinocli.training.recipe.schema import Recipe
from dinocli.training.verdict import (
    SCORES,
    Summary,
    overall_result,
    score_name,
    start_in_words,
    verdict_sentences,
)
from dinocli.weights.native import LAST


def _crops_in_words(view: ViewSpec) -> str:
    usual = view.at(0).size
    larger = f", and {view.size} px at one step in {view.full_size_every}" if usual < view.size else ""
    return f"{view.count} × {usual} px{larger}"


def plan_table(plan: Plan, folder: Path) -> Table:
    facts = plan.describe()
    recipe = plan.recipe
    counts = facts["parameters"]
    scored = f"; {facts['eval_images']:,} labelled for k-NN" if facts["eval_images"] else ""
    used = f", of which {facts['images_used']:,} are used" if facts["images_used"] < facts["images"] else ""
    examples = f"; {facts['examples']:,} are examples" if facts["examples"] else ""
    about = f"{duration_in_words(60 * plan.minutes)}: about " if plan.minutes else ""
    several = f"{facts['ranks']} ranks ({recipe.train.parallel}), each like " if facts["ranks"] > 1 else ""
    rows: dict[str, object] = {
        "Run": folder,
        "Images": f"{facts['images']:,}{used}{examples}{scored}",
        "Length": f"{about}{counted(plan.steps, 'step')} of {facts['batch_size']:,} images, "
        f"{facts['passes']:,.1f} passes",
        "Model": f"{plan.model.arch.describe()}; from {start_in_words(flatten(recipe))}",
        "Parameters": f"{millions(counts['backbone'])} in the backbone"
        + (f", {millions(counts['heads'])} in the head" if counts["heads"] else ""),
        "Crops": " and ".join(map(_crops_in_words, plan.batches.views.values())),
        "Hardware": f"{several}{plan.hardware.name}, {plan.hardware.precision}, "
        f"{counted(facts['workers'], 'worker')}",
        "Derived": "  ".join(
            f"{key}={shown(value).replace(' ', '')}" for key, value in facts["derived"].items()
        ),
    }
    return facts_table(rows)


def _score_table(summary: Summary) -> Table:
    table = Table("", box=None, pad_edge=False)
    for heading in ("Step", score_name(summary), "From start", "95% interval"):
        table.add_column(heading, justify="right")
    table.add_column("")
    if (versus := summary.get("versus_start")) and versus["size"] != versus["start_size"]:
        table.add_row(f"start, at {versus['start_size']} px", "", f"{versus['knn']['before']:.1f}")
    if versus := summary.get("versus_teacher"):
        table.add_row("teacher", "", f"{versus['knn']['before']:.1f}")
    if versus := summary.get("versus_pixels"):
        table.add_row("raw pixels", "", f"{versus['before']:.1f}")
    table.add_row("start", "0", f"{summary['knn']['start']:.1f}")
    for name, step in (("shrunk", 0), ("best", summary["best_step"]), ("last", summary["steps"])):
        if name not in summary["knn"]:
            continue
        change = summary["verdict"]["table" if name == "shrunk" else name]
        interval = interval_in_words(change)
        result = change["result"]
        judged = (f"{change['points']:+.1f}", interval, Text(result, VERDICT_COLOURS[result]))
        label = "table shrunk" if name == "shrunk" else name
        is_start = name == "best" and not step
        table.add_row(label, f"{step:,}", f"{summary['knn'][name]:.1f}", *(() if is_start else judged))
    return table


def _as_argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def _command_to_train_further(recipe: Recipe, run: RunFolder) -> str:
    folder = _as_argument(run.path)
    data = recipe.data
    settings = [
        f"model.init={folder}/{LAST}",
        *(["head.reuse=true"] if policy_of(recipe).has_prototypes else []),
    ]
    if recipe.model.init or not policy_of(recipe).has_prototypes:  # its settings already suit trained weights
        words = [f"{folder}/{run.recipe.name}", "--set", "optimizer.head_warmup=0"]
    else:
        words = ["adapt", *(word for source in data.train for word in ("--data", source))]
        words += ["--eval-data", data.eval] if data.eval else []
        words += ["--fps", f"{data.fps:g}"] if data.fps else []
        settings.append(f"crops.global.size={recipe.crops.global_.size}")
    words += [word for setting in settings for word in ("--set", setting)]
    return command("dino", "train", *words, "--out", f"{folder}-further")


def _is_worth_using(summary: Summary) -> bool:
    """A student that is worse than its teacher may still be wanted, for its speed."""
    own_gain = {key: value for key, value in summary.items() if key != "versus_teacher"}
    return overall_result(own_gain) != "worse" and summary.get("best_step") != 0


def _next_commands(recipe: Recipe, run: RunFolder, summary: Summary) -> list[str]:
    folder = _as_argument(run.path)
    data = recipe.data
    architecture = (run.record() or {}).get("architecture", {})
    form = "timm" if "timm" in architecture else "onnx" if "stem" in architecture else "hf"
    exported = "model.onnx" if form == "onnx" else form
    start: list[object] = []
    # The starting model is compared as it is, where options can give it the same pixels.
    if is_student := "versus_teacher" in summary:
        start = ["--model", recipe.distill.teacher]
    elif (
        recipe.model.init
        and (data.channels, data.bands) == (3, None)
        and not (data.range and isinstance(data.range[0], tuple))
    ):
        start = [
            *(["--range", *data.range] if data.range and not data.deep_only else []),
            "--model",
            recipe.model.init,
        ]
    if not _is_worth_using(summary):
        has_start = start and not is_student
        return [command("dino", "embed", *data.train, *start)] if has_start else []
    return [
        *(
            [command("dino", "knn-eval", data.eval or "LABELLED", *start, "--model", folder)]
            if data.eval or start
            else []
        ),
        *(
            [command("dino", "predict", *data.train, "--examples", data.examples, "--model", folder)]
            if data.examples
            else []
        ),
        command("dino", "embed", *data.train, "--model", folder, "-o", f"{folder}/embeddings.npz"),
        command("dino", "export", folder, "--format", form, "-o", f"{folder}/{exported}"),
    ]


def show_summary(
    summary: Summary, path: Path, requested: Recipe, was_finished: bool, to_stdout: bool
) -> None:
    if mode.quiet and not to_stdout:
        return
    run = RunFolder(path)
    console = out if to_stdout else err
    steps = counted(summary["steps"], "step")
    speed = f"{summary['images_per_second']:,.1f} images/s"
    if was_finished:
        console.print(
            printable(f"{run.path} has already finished its {steps}. --overwrite starts it again."),
            soft_wrap=True,
        )
    else:
        console.print(
            f"\nFinished {steps} in {duration_in_words(summary['seconds'])}, at {speed}.", soft_wrap=True
        )
    if summary["skipped_steps"]:
        console.print(
            f"{counted(summary['skipped_steps'], 'step')} changed nothing, as the loss or gradient was "
            "not finite."
        )
    if "knn" in summary:
        console.print("", _score_table(summary), "")
    verdict, *remarks = verdict_sentences(summary)
    console.print(printable(verdict), style="bold", soft_wrap=True)
    for remark in remarks:
        console.print(printable(remark), soft_wrap=True)
    if mode.quiet:
        return
    if run.report.exists():
        err.print(f"\nCurves and pictures: {printable(run.report)}", soft_wrap=True)
    recipe = load_recipe(str(run.recipe)) if run.recipe.exists() else requested
    heading = "Next:"
    lines = _next_commands(recipe, run, summary)
    if was_finished:
        heading = "To train further, start a new run from this one:"
        lines = [_command_to_train_further(recipe, run)]
    elif not _is_worth_using(summary):
        heading = "Training did not help." + (" Keep to the starting model:" if lines else "")
    err.print("\n" + heading)
    for line in lines:
        err.print("  " + line, style="cyan", soft_wrap=True)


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
    low = min(means, default=0)
    high = max(means, default=0)
    bars = _ASCII_BARS if err.options.ascii_only else _BARS
    return "".join(bars[round((mean - low) / ((high - low) or 1) * (len(bars) - 1))] for mean in means)


def _figures(*pairs: tuple[str, str]) -> Text:
    return Text("   ").join(
        Text.assemble((name + " ", "dim"), value) if name else Text(value) for name, value in pairs
    )


class Display(Listener):
    def __init__(self, folder: Path, shows_preview: bool = False) -> None:
        self.has_started = False
        self._shows_preview = shows_preview
        self._folder = folder
        self._latest: Row = {}
        self._recent: deque[tuple[float, float]] = deque(maxlen=20)
        self._losses: list[float] = []
        self._scores: list[float] = []
        self._waiting_for: str | None = None
        self._seconds_left: float | None = None
        self._is_due = Throttle()
        self._live: Live | None = None

    def previewed(self, plan: Plan) -> None:
        if self._shows_preview:
            out.print(plan_table(plan, self._folder))

    def started(self, plan: Plan, step: int) -> None:
        self.has_started = True
        self._plan = plan
        self._latest = {"step": step}
        earlier = read_metrics(RunFolder(self._folder).metrics)  # a resumed run's history
        self._losses = [row["loss"] for row in earlier if row.get("loss") is not None]
        self._score = plan.score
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
        self._latest = self._latest | row
        self._seconds_left = seconds_left
        self._waiting_for = None
        self._recent.append((row["images_per_second"], row["data_wait"]))
        if self._live is None and "loss" in row and self._is_due():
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
        self._latest = self._latest | row
        self._waiting_for = None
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
        step = self._latest["step"]
        plan = self._plan
        if self._waiting_for:
            return self._waiting_for
        if step == plan.steps:
            return "done"
        if self._seconds_left is None:
            return "compiling" if plan.execution.compiled else "starting"
        warming = not plan.schedule.trains_backbone(step)
        return f"{duration_in_words(self._seconds_left)} left" + (", head warm-up" if warming else "")

    def panel(self) -> RenderableType:
        row = self._latest
        plan = self._plan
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
