import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from dinocli.cli import options
from dinocli.cli.console import print_json
from dinocli.errors import log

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
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Write into a folder that is not empty.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Write a model for transformers, timm, Meta's code or ONNX."""
    from dinocli.features.embedder import check_side
    from dinocli.weights.export import FORMATS, export_model
    from dinocli.weights.loading import load_model

    loaded = load_model(model)
    size = loaded.size if size is None else size
    check_side(size, loaded)
    result = export_model(loaded, form.value, output, size, overwrite)
    library, difference = FORMATS[form.value].library, result["max_difference"]
    log.info(f"Wrote {output}.")
    if difference is None:
        log.warning(f"Not checked, because {library} is not installed in a usable version.")
    else:
        log.info(f"Checked with {library}: the largest difference from our model is {difference:.1e}.")
    if as_json:
        print_json(result)
    else:
        log.info("Load it like this:")
        sys.stdout.write(result["snippet"])
