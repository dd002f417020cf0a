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
    check_on: Annotated[
        str | None,
        typer.Option(
            metavar="IMAGES",
            help="Compare the raw-input graph with embed on these.",
            show_default="the demo's",
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Write into a folder that is not empty.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Write a model for transformers, timm, Meta's code or ONNX."""
    if raw_input and form != "onnx":
        raise UserError("--raw-input is for --format onnx.")
    if check_on and not raw_input:
        raise UserError("--check-on would apply to --raw-input. Give that too, or leave it out.")

    from dinocli.data.sources.finding import find_images
    from dinocli.features.agreement import agreement
    from dinocli.features.embedder import check_side
    from dinocli.recipe.loading import load_recipe
    from dinocli.weights.export import FORMATS, export_model
    from dinocli.weights.loading import load_model

    loaded = load_model(model)
    size = loaded.size if size is None else size
    check_side(size, loaded)
    judge = None
    if raw_input:
        if not check_on and loaded.preprocessing.channels not in (1, 3):
            raise UserError(f"The demo's images lack the bands of {model}. Give some with --check-on IMAGES.")
        images = find_images([check_on] if check_on else load_recipe("demo").data.train, for_labels=False)
        judge = partial(agreement, loaded, images, size)
    result = export_model(loaded, form.value, output, size, overwrite, judge)
    library, difference = FORMATS[form.value].library, result["max_difference"]
    log.info(f"Wrote {output}.")
    if difference is None:
        log.warning(f"Not checked, because {library} is not installed in a usable version.")
    else:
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
