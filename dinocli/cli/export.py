import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from dinocli.cli import flags
from dinocli.cli.console import print_json
from dinocli.errors import counted, log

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
            help="Compare a raw-input or int8 graph with embed on these.",
            show_default="those of --calibrate, or the demo's",
        ),
    ] = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Write a model for transformers, timm, Meta's code or ONNX."""
    from dinocli.api.models import export
    from dinocli.weights.export import FORMATS

    result = export(model, form.value, output, size, raw_input, int8, calibrate, check_on, overwrite)
    library, difference = FORMATS[form.value].library, result["max_difference"]
    log.info(f"Wrote {output}.")
    if result["checked_with"] is None:
        log.warning(f"Not checked, because {library} is not installed in a usable version.")
    elif difference is not None:
        log.info(f"Checked with {library}: the largest difference from our model is {difference:.1e}.")
    if found := result["agreement"]:
        source = check_on or calibrate or "the demo (--check-on takes yours)"
        log.info(
            f"On {counted(found['images'], 'image')} of {source}, its cosine with embed is "
            f"{found['mean_cosine']:.5f} on average, and {found['lowest_cosine']:.5f} at least."
        )
    if as_json:
        print_json(result)
    else:
        log.info("Load it like this:")
        sys.stdout.write(result["snippet"])
