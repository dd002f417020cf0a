"""What a writer is given: the list of images up front, and their embeddings a batch at a time."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy.typing as npt

from dinocli.data.sources.image_set import Column, ImageSet, Indices
from dinocli.data.sources.places import located, row_schema
from dinocli.features.embedder import Vectors
from dinocli.files import check_version, read_text

VERSION = 2


@dataclass
class Content:
    images: ImageSet
    shape: tuple[int, ...]
    made_with: dict[str, Any]
    batches: Iterable[tuple[Indices, Vectors]]
    rows: Indices | None = None  # of all the batches; None in a pipe, where they are not known up front

    @property
    def columns(self) -> dict[str, Column]:
        """Labels always; splits and groups where the images have them."""
        optional = {"split": self.images.splits, "group": self.images.groups}
        return {"label": self.images.labels} | {
            name: column for name, column in optional.items() if column.used
        }

    @property
    def schema(self) -> dict[str, Any]:
        """Of a record."""
        return row_schema(self.images.places, dict.fromkeys(self.columns, str))

    def records(self) -> Iterator[tuple[dict[str, Any], npt.NDArray[Any]]]:
        columns = self.columns
        for rows, vectors in self.batches:
            for row, vector in zip(rows.tolist(), vectors, strict=True):
                record = located(self.images.path(row), self.images.places, row)
                yield record | {name: column[row] for name, column in columns.items()}, vector

    def header(self) -> dict[str, Any]:
        header = {"format_version": VERSION, **self.made_with}
        if self.rows is not None:
            header["skipped_files"] = len(self.images) - len(self.rows) + len(self.images.uncut)
        return header


def read_header(text: str | bytes | None, name: object) -> dict[str, Any]:
    """Fields of `Embedded`."""
    if text is None:
        return {}
    header = dict(json.loads(text))
    check_version(str(name), header.pop("format_version"), VERSION)
    return {"skipped_files": header.pop("skipped_files", 0), "made_with": header}


def sidecar(path: Path) -> Path:
    """Where the header goes if the format has no room for it."""
    return path.with_name(path.name + ".json")


def write_sidecar(path: Path, content: Content) -> None:
    sidecar(path).write_text(json.dumps(content.header()) + "\n", encoding="utf-8")


def read_sidecar(path: Path) -> dict[str, Any]:
    """Version 1 wrote none, and nor do other programs."""
    return read_header(read_text(sidecar(path)), sidecar(path)) if sidecar(path).exists() else {}


def column_of(values: Iterable[Any] | None, rows: int) -> Column:
    """Other programs' labels may be numbers."""
    return Column.of(
        [None] * rows if values is None else (None if value is None else str(value) for value in values)
    )
