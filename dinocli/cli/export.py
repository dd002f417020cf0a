import sys
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from dinocli.cli import options
from dinocli.cli.console import print_json
from dinocli.errors import UserError, counted, log

Formats = StrEnum("Formats", ["hf", "timm", "dinov2", "onnx"])


def export(
    model: options.ModelArgument,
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
            help="Compare a raw-input or int8 graph with embed on these.",
            show_default="those of --calibrate, or the demo's",
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Write into a folder that is not empty.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Write a model for transformers, timm, Meta's code or ONNX."""
    if (raw_input or int8) and form != "onnx":
        raise UserError(f"{'--int8' if int8 else '--raw-input'} is for --format onnx.")
    if int8 != bool(calibrate):
        raise UserError("--int8 and --calibrate IMAGES go together. Give both, or neither.")
    if check_on and not (raw_input or int8):
        raise UserError("--check-on would apply to --raw-input or --int8. Give one too, or leave it out.")

    from dinocli.data.sources.finding import find_images
    from dinocli.features.agreement import agreement, calibration_pixels
    from dinocli.features.embedder import check_side
    from dinocli.recipe.loading import load_recipe
    from dinocli.weights.export import FORMATS, Deployment, export_model
    from dinocli.weights.loading import load_model

    loaded = load_model(model)
    size = loaded.size if size is None else size
    check_side(size, loaded)
    deployment, check_on = None, check_on or calibrate
    if raw_input or int8:
        if not check_on and loaded.preprocessing.channels not in (1, 3):
            raise UserError(f"The demo's images lack the bands of {model}. Give some with --check-on IMAGES.")
        images = find_images([check_on] if check_on else load_recipe("demo").data.train, for_labels=False)
        pixels = None
        if calibrate:
            pixels = calibration_pixels(loaded, find_images([calibrate], for_labels=False), size)
        deployment = Deployment(raw_input, pixels, partial(agreement, loaded, images, size, int8))
    result = export_model(loaded, form.value, output, size, overwrite, deployment)
    library, difference = FORMATS[form.value].library, result["max_difference"]
    log.info(f"Wrote {output}.")
    if result["checked_with"] is None:
        log.warning(f"Not checked, because {library} is not installed in a usable version.")
    elif difference is not None:
        log.info(f"Checked with {library}: the largest difference from our model is {difference:.1e}.")
    if found := result["agreement"]:
        source = check_on or "the demo (--check-on takes yours)"
        log.info(
            f"On {counted(found['images'], 'image')} of {source}, its cosine with embed is "
            f"{found['mean_cosine']:.5f} on average, and {found['lowest_cosine']:.5f} at least."
        )
    if as_json:
        print_json(result)
    else:
        log.info("Load it like this:")
        sys.stdout.write(result["snippet"])
