"""What `dino train` prints before and after a run."""

from pathlib import Path

from rich.table import Table
from rich.text import Text

from dinocli.cli.console import VERDICT_COLOURS, command, err, facts_table, mode, out, printable
from dinocli.errors import counted, duration_in_words, millions, shown
from dinocli.evaluation.intervals import interval_in_words
from dinocli.training.plan import Plan
from dinocli.training.recipe.keys import flatten
from dinocli.training.recipe.recipe_files import load_recipe
from dinocli.training.recipe.schema import Recipe
from dinocli.training.run import Run
from dinocli.training.verdict import Summary, overall_result, score_name, start_in_words, verdict_sentences
from dinocli.weights.native import LAST


def plan_table(plan: Plan, folder: Path) -> Table:
    facts, recipe = plan.describe(), plan.recipe
    counts = facts["parameters"]
    scored = f"; {facts['eval_images']:,} labelled for k-NN" if facts["eval_images"] else ""
    used = f", of which {facts['images_used']:,} are used" if facts["images_used"] < facts["images"] else ""
    about = f"{duration_in_words(60 * plan.minutes)}: about " if plan.minutes else ""
    several = f"{facts['ranks']} ranks ({recipe.train.parallel}), each like " if facts["ranks"] > 1 else ""
    rows: dict[str, object] = {
        "Run": folder,
        "Images": f"{facts['images']:,}{used}{scored}",
        "Length": f"{about}{counted(plan.steps, 'step')} of {facts['batch_size']:,} images, "
        f"{facts['passes']:,.1f} passes",
        "Model": f"{plan.model.arch.describe()}; from {start_in_words(flatten(recipe))}",
        "Parameters": f"{millions(counts['backbone'])} in the backbone"
        + (f", {millions(counts['heads'])} in the head" if counts["heads"] else ""),
        "Crops": " and ".join(f"{view.count} × {view.size} px" for view in plan.batches.views.values()),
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
        interval, result = interval_in_words(change), change["result"]
        judged = (f"{change['points']:+.1f}", interval, Text(result, VERDICT_COLOURS[result]))
        label, is_start = "table shrunk" if name == "shrunk" else name, name == "best" and not step
        table.add_row(label, f"{step:,}", f"{summary['knn'][name]:.1f}", *(() if is_start else judged))
    return table


def _as_argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def _command_to_train_further(recipe: Recipe, run: Run) -> str:
    folder, data = _as_argument(run.path), recipe.data
    settings = [f"model.init={folder}/{LAST}", *(["head.reuse=true"] if recipe.method == "dinov2" else [])]
    if recipe.model.init or recipe.method != "dinov2":  # its settings already suit trained weights
        words = [f"{folder}/{run.folder.recipe.name}", "--set", "optimizer.head_warmup=0"]
    else:
        words = ["adapt", *(word for source in data.train for word in ("--data", source))]
        words += ["--eval-data", data.eval] if data.eval else []
        settings.append(f"crops.global.size={recipe.crops.global_.size}")
    words += [word for setting in settings for word in ("--set", setting)]
    return command("dino", "train", *words, "--out", f"{folder}-further")


def _is_worth_using(summary: Summary) -> bool:
    """A student that is worse than its teacher may still be wanted, for its speed."""
    own_gain = {key: value for key, value in summary.items() if key != "versus_teacher"}
    return overall_result(own_gain) != "worse" and summary.get("best_step") != 0


def _next_commands(recipe: Recipe, run: Run, summary: Summary) -> list[str]:
    folder, data = _as_argument(run.path), recipe.data
    architecture = (run.folder.record() or {}).get("architecture", {})
    form = "timm" if "timm" in architecture else "onnx" if "stem" in architecture else "hf"
    exported = "model.onnx" if form == "onnx" else form
    start: list[object] = []
    # The starting model is compared as it is, where options can give it the same pixels.
    if recipe.method == "distill":
        start = ["--model", recipe.distill.teacher]
    elif (
        recipe.model.init
        and (data.channels, data.bands) == (3, None)
        and not (data.range and isinstance(data.range[0], tuple))
    ):
        start = [*(["--range", *data.range] if data.range else []), "--model", recipe.model.init]
    if not _is_worth_using(summary):
        has_start = start and recipe.method != "distill"
        return [command("dino", "embed", *data.train, *start)] if has_start else []
    return [
        *(
            [command("dino", "knn-eval", data.eval or "LABELLED", *start, "--model", folder)]
            if data.eval or start
            else []
        ),
        command("dino", "embed", *data.train, "--model", folder, "-o", f"{folder}/embeddings.npz"),
        command("dino", "export", folder, "--format", form, "-o", f"{folder}/{exported}"),
    ]


def show_summary(summary: Summary, run: Run, was_finished: bool, to_stdout: bool) -> None:
    if mode.quiet and not to_stdout:
        return
    console = out if to_stdout else err
    steps, speed = counted(summary["steps"], "step"), f"{summary['images_per_second']:,.1f} images/s"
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
    if run.folder.report.exists():
        err.print(f"\nCurves and pictures: {printable(run.folder.report)}", soft_wrap=True)
    recipe = load_recipe(str(run.folder.recipe)) if run.folder.recipe.exists() else run.requested
    heading, lines = "Next:", _next_commands(recipe, run, summary)
    if was_finished:
        heading, lines = (
            "To train further, start a new run from this one:",
            [_command_to_train_further(recipe, run)],
        )
    elif not _is_worth_using(summary):
        heading = "Training did not help." + (" Keep to the starting model:" if lines else "")
    err.print("\n" + heading)
    for line in lines:
        err.print("  " + line, style="cyan", soft_wrap=True)
