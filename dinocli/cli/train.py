import time
from pathlib import Path
from typing import Annotated

import typer

from dinocli.cli import flags
from dinocli.cli.console import out, print_json
from dinocli.cli.shared import RuntimeOptions, hand_over_to_ranks


def train(
    recipe: Annotated[
        str, typer.Argument(metavar="RECIPE", help="A YAML file, or a name from `dino recipes`.")
    ],
    data: Annotated[
        list[str] | None, typer.Option(metavar="IMAGES", help="The images to train on. May be repeated.")
    ] = None,
    eval_data: Annotated[
        str | None, typer.Option(metavar="IMAGES", help="Labelled images, scored by k-NN through the run.")
    ] = None,
    teacher: Annotated[
        str | None, typer.Option(metavar="MODEL", help="For distill: the model to learn from.")
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="DIR", help="The run's folder.", show_default="runs/RECIPE"),
    ] = None,
    overrides: flags.Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and write nothing.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start again, rather than resume.")] = False,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Also log to DIR/tensorboard.")] = False,
    ranks: flags.Ranks = None,
    as_json: flags.Json = False,
    *,
    runtime: RuntimeOptions,
) -> None:
    """Train a backbone on a folder of images. The same command again resumes."""
    began = time.monotonic()
    from dinocli.training.recipe.recipe_files import load_recipe

    given = {"data.train": data, "data.eval": eval_data, "distill.teacher": teacher}
    given = {key: value for key, value in given.items() if value is not None}
    requested = load_recipe(recipe, overrides or (), given | runtime.recipe_keys())
    hand_over_to_ranks(ranks, reads_input="-" in (*requested.data.train, requested.data.eval))

    from dinocli.cli.train_display import watching
    from dinocli.cli.train_summary import plan_table, show_summary
    from dinocli.distributed import is_main, joined
    from dinocli.reports.page import ReportWriter
    from dinocli.training.listeners import TensorBoard
    from dinocli.training.run import Run, default_folder

    run = Run(
        requested, folder or default_folder(recipe), runtime.device, runtime.decoding(), overwrite, began
    )
    listeners = [ReportWriter(run.folder), *([TensorBoard(run.path)] if tensorboard else [])]
    with joined(runtime.hardware().device):
        if dry_run:
            plan = run.preview()
            if is_main() and as_json:
                print_json({"run": str(run.path), **plan.describe()})
            elif is_main():
                out.print(plan_table(plan, run.path))
            return
        with watching(run.path) as display:
            summary = run.train([display, *listeners])
        if not is_main():
            return
    if as_json:
        print_json(summary)
    show_summary(summary, run, was_finished=not display.has_started, to_stdout=not as_json)
