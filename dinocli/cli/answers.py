"""`dino predict`, `dino anomalies` and `dino select`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dinocli.cli import flags
from dinocli.cli.console import print_json, printable, progress_bar
from dinocli.cli.shared import ImageOptions, RuntimeOptions
from dinocli.errors import UserError, abbreviate, counted, log

if TYPE_CHECKING:
    from dinocli.embedding.embedder import Advance
    from dinocli.embedding.rows import Row, Schema
    from dinocli.files import Output


def _rows_output(
    command: str, output: Path | None, usual: str, as_json: bool, overwrite: bool, inputs: list[str]
) -> AbstractContextManager["Output | None"]:
    """None is standard output."""
    from dinocli.embedding.rows import rows_output

    if output == Path("-") and as_json:
        raise UserError("--json and -o - would both write to standard output. Give -o a file.")
    if output == Path("-") or (output is None and not as_json and not sys.stdout.isatty()):
        return nullcontext()
    return rows_output(command, output or Path(usual), overwrite, inputs, is_default=output is None)


def _write(
    out: "Output | None", schema: "Schema", rows: Callable[["Advance"], Iterator["Row"]], count: int
) -> None:
    from dinocli.embedding.rows import stream_rows, write_rows

    with progress_bar("Answering", count, live=out is not None) as advance:
        if out is None:
            stream_rows(sys.stdout, rows(advance))
        else:
            write_rows(out, schema, rows(advance))


def _with_file(summary: dict[str, Any], out: "Output | None") -> dict[str, Any]:
    """A default name may have got a number, so the summary says which file was written."""
    if out:
        log.info(f"Wrote {out.path}.")
    return summary | {"file": str(out.path) if out else None}


def predict(
    images: flags.ImagesOrFile,
    examples: Annotated[
        str,
        typer.Option(
            metavar="LABELLED",
            help="Labelled images, a file from dino embed, or a folder with images/ and masks/.",
        ),
    ],
    model: flags.OneModel = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="PATH",
            help=".csv, .parquet or .jsonl; for masks, a folder.",
            show_default="JSON Lines in a pipe, else predictions.csv",
        ),
    ] = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
    *,
    image_options: ImageOptions,
    runtime: RuntimeOptions,
) -> None:
    """Label images, or outline what is in them, after a few examples."""
    from dinocli.api.predicting import SHEET, Prediction, open_images, predict_masks
    from dinocli.data.annotations import is_mask_set

    embedding = image_options.with_runtime(runtime)
    if is_mask_set(examples):
        found = open_images(images, runtime.columns, [examples])
        summary = predict_masks(found, examples, output, overwrite, model, embedding, progress_bar)
        shares = abbreviate((f"class {name} {share:.3g}%" for name, share in summary["pixels"].items()), 8)
        log.info(f"Wrote {counted(summary['images'], 'mask')} and {SHEET} to {output}. Pixels: {shares}.")
    else:
        with _rows_output(
            "predict", output, "predictions.csv", as_json, overwrite, [*images, examples]
        ) as out:
            found = open_images(images, runtime.columns, [examples])
            prediction = Prediction(found, examples, model, embedding, runtime.columns, progress_bar, out)
            log.info(prediction.expectation())
            _write(out, prediction.schema, prediction.rows, len(prediction.images))
        summary = _with_file(prediction.summary(), out)
        commonest = sorted(summary["labels"].items(), key=lambda item: -item[1])
        named = abbreviate((f"{name} {count:,}" for name, count in commonest), 6)
        log.info(f"Labels given: {named}. Images unlike every example: {summary['unfamiliar']:,}.")
    if as_json:
        print_json(summary)


def anomalies(
    images: Annotated[list[str], typer.Argument(metavar="IMAGES...", help="The images to check.")],
    normal: Annotated[str, typer.Option(metavar="IMAGES", help="Images with no defect.")],
    model: flags.OneModel = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="FILE",
            help=".csv, .parquet or .jsonl.",
            show_default="JSON Lines in a pipe, else anomalies.csv",
        ),
    ] = None,
    maps: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Draw a heat map of each image here.")
    ] = None,
    false_alarms: Annotated[
        float, typer.Option(metavar="SHARE", help="The share of normal images that may be flagged.")
    ] = 0.05,
    size: Annotated[
        str | None,
        typer.Option(metavar="N", help="Each image gets the area of this square.", show_default="448"),
    ] = None,
    layer: flags.Layer = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
    *,
    runtime: RuntimeOptions,
) -> None:
    """Find the images that differ somewhere from normal ones."""
    from dinocli import files
    from dinocli.api.inspecting import Inspection
    from dinocli.data.finding import find_images, find_normal_images, refuse_unused_columns
    from dinocli.options import Columns

    if not 0 < false_alarms <= 0.5:
        raise UserError("--false-alarms is a share above 0 and up to 0.5, such as 0.05.")
    refuse_unused_columns([*images, normal], runtime.columns)
    embedding = ImageOptions(size=size, layer=layer).with_runtime(runtime)
    with ExitStack() as stack:
        drawn = stack.enter_context(files.output("maps", maps, overwrite, is_folder=True)) if maps else None
        out = stack.enter_context(
            _rows_output("anomalies", output, "anomalies.csv", as_json, overwrite, [*images, normal])
        )
        found = find_images(images, Columns(runtime.path_column), for_labels=False)
        good = find_normal_images(normal, runtime.columns)
        targets = [each for each in (drawn, out) if each]
        for target in targets:
            target.protect(chain(found.files(), good.files()))
        work = targets[0].work if targets else None  # with the maps, which are kept only beside a journal
        inspection = Inspection(found, good, false_alarms, drawn, work, model, embedding, progress_bar)
        _write(out, inspection.schema, inspection.rows, len(inspection.images))
    summary, kind = _with_file(inspection.summary(), out), "tile" if inspection.images.tiles else "image"
    log.info(
        f"Flagged {summary['anomalous']:,} of {counted(summary['images'], kind)}. They score above "
        f"{summary['threshold']:.3g}, as about {summary['false_alarms']:.1%} of normal ones would."
        + (f" {summary['skipped_files']:,} more could not be checked." if summary["skipped_files"] else "")
        + (f" The heat maps are in {maps}." if maps else "")
    )
    if as_json:
        print_json(summary)


def select(
    images: flags.ImagesOrFile,
    count: Annotated[int, typer.Option("-n", min=1, metavar="N", help="How many to pick.")],
    model: flags.OneModel = None,
    *,
    image_options: ImageOptions,
    runtime: RuntimeOptions,
) -> None:
    """Print the images most worth labelling first: typical of the set, and spread over it."""
    from dinocli.api.predicting import paths_to_label

    embedding = image_options.with_runtime(runtime)
    for path in paths_to_label(images, count, model, embedding, runtime.columns, progress_bar):
        if "\n" in path or "\r" in path:
            log.warning(f"Left out {path}, because a line cannot hold its name.")
        else:
            sys.stdout.buffer.write(os.fsencode(printable(path) if sys.stdout.isatty() else path) + b"\n")
