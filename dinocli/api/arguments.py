"""Turning the arguments of the public functions into sets of images, models and outputs."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy.typing as npt
from PIL import Image

from dinocli.data.finding import find_images, has_table, refuse_unused_columns
from dinocli.data.image_set import ImageSet, InMemory
from dinocli.data.labels_file import newest_download
from dinocli.embedding.embeddings import Labelled
from dinocli.embedding.rows import (
    Row,
    Schema,
    holds_embeddings,
    read_embeddings,
    rows_output,
    stream_rows,
    with_companions,
    write_rows,
)
from dinocli.errors import UserError, log
from dinocli.files import STANDARD_OUTPUT, DefaultName, Output, output
from dinocli.options import Advance, Columns, Options
from dinocli.reports.geojson import is_geojson, write_tiles
from dinocli.weights.loading import Named
from dinocli.weights.model import Model

PathLike = str | os.PathLike[str]
Pixels = Image.Image | npt.NDArray[Any]
Images = PathLike | Pixels | Iterable[PathLike] | Iterable[Pixels]
Models = Model | PathLike | Sequence[Model | PathLike] | None


def path_names(paths: PathLike | Sequence[PathLike]) -> list[str]:
    return [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(path) for path in paths]


def examples_named(examples: PathLike | None) -> list[str]:
    if len(names := path_names(examples or [])) > 1:
        raise UserError("The examples are one folder, table or file. Join them in a table.")
    return list(map(newest_download, names))


def model_names(models: Models) -> list[Named]:
    listed = [models] if isinstance(models, Model | str | os.PathLike) else models or []
    return [each if isinstance(each, Model) else os.fspath(each) for each in listed]


class Given:
    """The IMAGES argument: paths, or pictures in memory. Paths are listed only when asked for."""

    def __init__(self, images: Any, options: dict[str, Any]) -> None:
        is_pixels = isinstance(images, Image.Image) or getattr(images, "ndim", 0) > 1
        items: Any = (
            [images] if isinstance(images, str | os.PathLike) else images if is_pixels else list(images)
        )
        are_paths = not is_pixels and all(isinstance(each, str | os.PathLike) for each in items)
        self.paths, self._in_memory = (
            path_names(items) if are_paths else [],
            None if are_paths else InMemory.of(items),
        )
        self.options = Options(**options)
        self.is_in_memory = not are_paths
        if self._in_memory:  # a row that is left out would shift the others unseen
            self.options = replace(self.options, strict=True)

    def images(self, for_labels: bool = False) -> ImageSet:
        refuse_unused_columns(self.paths, self.options.columns)
        return self._in_memory or find_images(self.paths, self.options.columns, for_labels)

    def listed(self, columns: Columns) -> ImageSet:
        return self._in_memory or find_images(self.paths, columns, for_labels=False)

    def unlabelled(self, examples: Sequence[str] = (), with_groups: bool = False) -> Labelled:
        """Images or an embedding file, without labels. Column options may be meant for `examples`."""
        columns, beside = self.options.columns, [name for name in examples if not holds_embeddings(name)]
        own = [name for name in self.paths if not holds_embeddings(name)]
        group = columns.group if with_groups and has_table(own) else None
        refuse_unused_columns(own + beside, Columns(columns.path))
        refuse_unused_columns(
            beside, replace(columns, path=None, group=None if group else columns.group), "as examples"
        )
        if len(self.paths) == 1 and holds_embeddings(self.paths[0]):
            return read_embeddings(Path(self.paths[0]))
        return self._in_memory or find_images(
            self.paths, Columns(columns.path, group=group), for_labels=False, uses_groups=with_groups
        )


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
