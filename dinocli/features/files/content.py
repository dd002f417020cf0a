"""What a writer is given: the list of images up front, and their embeddings as they are made."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy.typing as npt

from dinocli.data.sources.image_set import Column, ImageSet, Indices
from dinocli.data.sources.places import located, row_schema
from dinocli.features.embedder import Vectors
from dinocli.files import check_version

VERSION = 1


@dataclass
class Content:
    images: ImageSet
    shape: tuple[int, ...]
    made_with: dict[str, Any]
    batches: Iterable[tuple[Indices, Vectors]]
    written: int = 0

    def __iter__(self) -> Iterator[tuple[Indices, Vectors]]:
        for rows, vectors in self.batches:
            yield rows, vectors
            self.written += len(rows)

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
        for rows, vectors in self:
            for row, vector in zip(rows.tolist(), vectors, strict=True):
                record = located(self.images.path(row), self.images.places, row)
                yield record | {name: column[row] for name, column in columns.items()}, vector

    def header(self) -> str:
        return json.dumps({"format_version": VERSION, **self.made_with})


def read_header(text: str | bytes | None, name: object) -> dict[str, Any]:
    if text is None:
        return {}
    header = dict(json.loads(text))
    check_version(str(name), header.pop("format_version"), VERSION)
    return header


def column_of(values: Iterable[Any] | None, rows: int) -> Column:
    """Other programs' labels may be numbers."""
    return Column.of(
        [None] * rows if values is None else (None if value is None else str(value) for value in values)
    )
