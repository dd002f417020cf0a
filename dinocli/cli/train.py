import time
from pathlib import Path
from typing import Annotated, Any

import typer

from dinocli.cli import options
from dinocli.cli.console import out, print_json
from dinocli.data.reading import DEFAULT_MAX_BAD_SHARE, DEFAULT_MAX_PIXELS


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
    folder: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="DIR", help="The run's folder.", show_default="runs/RECIPE"),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a recipe key. May be repeated."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and write nothing.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start again, rather than resume.")] = False,
    device: options.Device = "auto",
    precision: options.Precision = options.Precisions.auto,
    workers: options.Workers = None,
    strict: options.Strict = False,
    scale: options.Range = None,
    full_decode: options.FullDecode = False,
    max_pixels: options.MaxPixels = DEFAULT_MAX_PIXELS,
    max_bad_share: options.MaxBadShare = DEFAULT_MAX_BAD_SHARE,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
    debug: options.Debug = False,
) -> None:
    """Train a backbone on a folder of images. The same command again resumes."""
    began = time.monotonic()
    from dinocli.recipe.loading import load_recipe

    reading = options.reading_from(workers, strict, scale, full_decode, max_pixels, max_bad_share)
    given: dict[str, Any] = {
        "data.train": data,
        "data.eval": eval_data,
        "data.range": scale,
        "data.full_decode": full_decode,
        "train.precision": precision != "auto" and precision.value,
    }
    requested = load_recipe(
        recipe, overrides or (), {key: value for key, value in given.items() if value not in (None, False)}
    )

    from dinocli.cli.train_display import watching
    from dinocli.cli.train_summary import plan_table, show_summary
    from dinocli.training.run import Run, default_folder

    run = Run(requested, folder or default_folder(recipe), device, reading, overwrite, began)
    if dry_run:
        plan = run.preview()
        if as_json:
            print_json({"run": str(run.path), **plan.describe()})
        else:
            out.print(plan_table(plan, run.path))
        return
    with watching(run.path) as display:
        summary = run.train([display])
    if as_json:
        print_json(summary)
    show_summary(summary, run, was_finished=not display.has_started, to_stdout=not as_json)
