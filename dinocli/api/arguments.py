"""Turning the arguments of the public functions into sets of images, models and outputs."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

from dinocli.data.image_set import ImageSet, InMemory
from dinocli.data.labels_file import newest_download
from dinocli.embedding.embeddings import Labelled
from dinocli.embedding.rows import (
    Row,
    Schema,
    rows_output,
    stream_rows,
    with_companions,
    write_rows,
)
from dinocli.embedding.sources import PathLike, path_names
from dinocli.errors import UserError, log
from dinocli.files import STANDARD_OUTPUT, DefaultName, Output, output
from dinocli.options import Advance, Options
from dinocli.reports.geojson import is_geojson, write_tiles
from dinocli.weights.loading import Named
from dinocli.weights.model import Model

Models = Model | PathLike | Sequence[Model | PathLike] | None


def examples_named(examples: PathLike | None) -> list[str]:
    if len(names := path_names(examples or [])) > 1:
        raise UserError("The examples are one folder, table or file. Join them in a table.")
    return list(map(newest_download, names))


def model_names(models: Models) -> list[Named]:
    listed = [models] if isinstance(models, Model | str | os.PathLike) else models or []
    return [each if isinstance(each, Model) else os.fspath(each) for each in listed]


def protect(outputs: Iterable[Output | None], sets: Sequence[Labelled]) -> None:
    for out in filter(None, outputs):
        out.protect(chain.from_iterable(each.files() for each in sets if isinstance(each, ImageSet)))


def check_different(**outputs: PathLike | None) -> None:
    places = [os.path.realpath(path) for path in outputs.values() if path]
    if len({*places}) < len(places):
        raise UserError(f"{' and '.join(f'--{name}' for name in outputs)} name one file. Give each its own.")


def open_rows(
    command: str, out: PathLike | None, overwrite: bool, inputs: Sequence[str]
) -> AbstractContextManager[Output | None]:
    """Open the output. It is None where the rows go to standard output, or are returned."""
    if out is None or os.fspath(out) == STANDARD_OUTPUT:
        return nullcontext()
    if is_geojson(Path(out)):
        return output(command, Path(out), overwrite, with_companions(inputs))
    return rows_output(command, Path(out), overwrite, inputs, is_default=isinstance(out, DefaultName))


def deliver_rows(
    rows: Callable[[Advance], Iterator[Row]],
    schema: Schema,
    items: Labelled,
    out: PathLike | None,
    file: Output | None,
    options: Options,
) -> list[Row] | None:
    """Writes them to the file or to standard output. Without `out`, it returns them."""
    with options.progress("Answering", len(items)) as advance:
        if out is None:
            return list(rows(advance))
        if file is None:
            stream_rows(sys.stdout, rows(advance))
        elif is_geojson(file.path):
            write_tiles(file.staged, items, rows(advance))
        else:
            write_rows(file, schema, rows(advance), are_files=not isinstance(items, InMemory))
    return None


def written_to(file: Output | None, *more: Output | None) -> dict[str, Any]:
    """A default name may have got a number, so a summary says which file was written."""
    if paths := [str(each.path) for each in (file, *more) if each]:
        log.info(f"Wrote {', '.join(paths)}.")
    return {"file": str(file.path) if file else None}
