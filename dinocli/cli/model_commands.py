"""The commands that make and describe models: train, report, recipes, info and export."""

import sys
import time
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import dinocli
from dinocli.cli import flags
from dinocli.cli.console import facts_table, out, print_json, printable
from dinocli.errors import counted, log, millions
from dinocli.launching import own_rank
from dinocli.options import Options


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
    examples: Annotated[
        str | None, typer.Option(metavar="IMAGES", help="For refine: labelled images to learn classes from.")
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
    track: Annotated[
        list[str] | None,
        typer.Option(metavar="TRACKER", help="Also log to mlflow or wandb. May be repeated."),
    ] = None,
    ranks: flags.Ranks = None,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Train a backbone on a folder of images. The same command again resumes."""
    began = time.monotonic()
    from dinocli.training.recipe.recipe_files import default_folder, load_recipe

    # Loaded here too, so that a mistake in it shows before torch is imported or ranks are started.
    sources = {
        "data.train": data,
        "data.eval": eval_data,
        "data.examples": examples,
        "distill.teacher": teacher,
    }
    sources = {key: value for key, value in sources.items() if value is not None}
    requested = load_recipe(recipe, overrides or (), sources | Options(**options).recipe_keys())
    flags.hand_over_to_ranks(
        ranks, reads_input="-" in (*requested.data.train, requested.data.eval, requested.data.examples)
    )

    from dinocli.cli.train_display import Display, show_summary

    folder = folder or default_folder(recipe)
    options |= {
        "overrides": overrides or (),
        "overwrite": overwrite,
        "dry_run": dry_run,
        "tensorboard": tensorboard,
        "track": track or (),
    }
    with closing(Display(folder, shows_preview=not as_json and not own_rank())) as display:
        summary = dinocli.train(
            recipe,
            data,
            eval_data=eval_data,
            examples=examples,
            teacher=teacher,
            out=folder,
            listeners=[display],
            began=began,
            **options,
        )
    if as_json and not own_rank():
        print_json(summary)
    if not dry_run and not own_rank():
        show_summary(summary, folder, requested, was_finished=not display.has_started, to_stdout=not as_json)


def report(
    runs: Annotated[
        list[Path],
        typer.Argument(
            metavar="RUN...", help="A run's folder: finished, running or killed. Several are compared."
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="FILE",
            help="Where to write it.",
            show_default="RUN/report.html, or comparison.html",
        ),
    ] = None,
    overwrite: flags.Overwrite = False,
) -> None:
    """Write a run's verdict, curves and pictures as one HTML file."""
    out.print(printable(dinocli.report(runs, output, overwrite=overwrite)), soft_wrap=True)


def recipes(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Print this recipe, to save and edit.")
    ] = None,
    resolved: Annotated[
        bool, typer.Option("--full", help="Print every key, with inherited values and defaults.")
    ] = False,
) -> None:
    """List the built-in recipes, or print one."""
    found = dinocli.recipes(name, full=resolved)
    if isinstance(found, dict):
        out.print(facts_table(dict(found)))
        return
    if not sys.stdout.isatty():  # a saved recipe is UTF-8, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    sys.stdout.write(found)


def info(model: flags.ModelArgument, as_json: flags.Json = False) -> None:
    """Show a model's architecture, preprocessing and verdict."""
    from dinocli.data.seen_examples import TAUGHT, seen_in_training_by
    from dinocli.errors import counted, shown
    from dinocli.model.vit.transformer import Architecture
    from dinocli.weights.loading import load_model

    described = dinocli.info(loaded := load_model(model))
    if as_json:
        print_json(described | {"model": model})
        return
    head = loaded.saved_head
    arch = loaded.arch
    inputs = loaded.preprocessing
    details = ""
    if isinstance(arch, Architecture):
        details = f"{'with' if arch.layerscale else 'no'} LayerScale, ε {arch.norm_eps:g}"
        details += "" if arch.rotary_base else f", position table {arch.grid} × {arch.grid}"
    of_the_predictor = {}
    if head:
        from dinocli.api.answering import task_of
        from dinocli.tasks.task import refusing_damage

        with refusing_damage(loaded):
            of_the_predictor = task_of(loaded).describe(head)
    facts: dict[str, object] = {
        "File": loaded.source,
        **of_the_predictor,
        "Step": loaded.step is not None and f"{loaded.step:,}",
        "Verdict": loaded.verdict and loaded.verdict["text"],
        "Backbone": arch.describe(),
        "Details": details,
        "Parameters": millions(described["parameters"]),
        "Input": ("" if head else f"{loaded.size} px, ")
        + f"mean {shown(loaded.mean)}, std {shown(loaded.std)}",
        "Resizing": not head
        and f"{inputs.fit}, {inputs.resample}, from {inputs.resized_side(loaded.size)} px",
        "Origin": ", ".join(f"{key} {value}" for key, value in loaded.origin.items() if key != TAUGHT),
        "Labels": (seen_in_training := seen_in_training_by(loaded.origin))
        and f"trained on those of {counted(len(seen_in_training), 'example')}",
        "Trained on": loaded.preprocessing.tiles_in_words(),
        "Before that": loaded.preprocessing.steps_before_normalising(),
        "Fingerprint": described["weights"],
    }
    out.print(facts_table(facts))


Formats = StrEnum("Formats", ["hf", "timm", "dinov2", "onnx"])


def export(
    model: flags.ModelArgument,
    form: Annotated[
        Formats,
        typer.Option(
            "--format", "-f", metavar="FORMAT", help="hf or timm (a folder); dinov2 or onnx (a file)."
        ),
    ],
    output: Annotated[Path, typer.Option("--out", "-o", metavar="PATH", help="The folder or file to write.")],
    size: Annotated[
        int | None,
        typer.Option(metavar="N", help="The input's side in pixels.", show_default="the model's own"),
    ] = None,
    raw_input: Annotated[
        bool, typer.Option("--raw-input", help="For onnx: take uint8 images of any size, and prepare them.")
    ] = False,
    int8: Annotated[
        bool, typer.Option("--int8", help="For onnx: 8-bit blocks, for a CPU. Needs --calibrate.")
    ] = False,
    calibrate: Annotated[
        str | None, typer.Option(metavar="IMAGES", help="For --int8: images like those that it will see.")
    ] = None,
    check_on: Annotated[
        str | None,
        typer.Option(
            metavar="IMAGES",
            help="Check a predictor, or a raw-input or int8 graph, on these.",
            show_default="those of --calibrate, or the demo's",
        ),
    ] = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Write a model for transformers, timm or Meta's code, or a model or a predictor as ONNX."""
    from dinocli.weights.export import FORMATS

    result = dinocli.export(
        model,
        form.value,
        output,
        size=size,
        raw_input=raw_input,
        int8=int8,
        calibrate=calibrate,
        check_on=check_on,
        overwrite=overwrite,
    )
    library = FORMATS[form.value].library
    difference = result["max_difference"]
    log.info(f"Wrote {output}.")
    if result["checked_with"] is None:
        log.warning(f"Not checked, because {library} is not installed in a usable version.")
    elif difference is not None:
        log.info(f"Checked with {library}: the largest difference from our model is {difference:.1e}.")
    if found := result["agreement"]:
        source = check_on or calibrate or "the demo (--check-on takes yours)"
        images = f"{counted(found['images'], 'image')} of {source}"
        if "same_pixels" in found:
            log.info(f"On {images}, {found['same_pixels']:.2%} of the pixels get the command's class.")
        elif "same_objects" in found:
            log.info(f"On {images}, {found['same_objects']:.1%} of the objects are the command's.")
        elif "same_decisions" in found:
            log.info(f"On {images}, {found['same_decisions']} of its decisions are the command's.")
        else:
            log.info(
                f"On {images}, its cosine with embed is {found['mean_cosine']:.5f} on average, and "
                f"{found['lowest_cosine']:.5f} at least."
            )
    if as_json:
        print_json(result)
    else:
        log.info("Load it like this:")
        sys.stdout.write(result["snippet"])
