"""A list of images, held in a few flat arrays so that workers share it without copying."""

import os
import zipfile
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np
import numpy.typing as npt

Indices = npt.NDArray[np.int64]
Annotation = str | None
COLUMNS = ("label", "split", "group")
LOOSE = -1


@dataclass(frozen=True)
class Column:
    """A label, split or group for each row: a code into `names`, or -1 for none."""

    codes: npt.NDArray[np.int32]
    names: tuple[str, ...]

    @classmethod
    def of(cls, values: Iterable[Annotation]) -> "Column":
        builder = ColumnBuilder()
        for value in values:
            builder.add(value)
        return builder.build()

    @property
    def used(self) -> bool:
        return bool((self.codes >= 0).any())

    def __getitem__(self, row: int) -> Annotation:
        return self.names[self.codes[row]] if self.codes[row] >= 0 else None

    def take(self, rows: Indices) -> "Column":
        return Column(self.codes[rows], self.names)

    def recoded(self, names: Sequence[str]) -> Indices:
        """Each row's place in another list of names, or -1."""
        places = {name: place for place, name in enumerate(names)}
        return np.array([places.get(name, -1) for name in self.names] + [-1])[self.codes]


class ColumnBuilder:
    def __init__(self) -> None:
        self._codes = array("i")
        self._names: dict[str, int] = {}

    def add(self, value: Annotation) -> None:
        self._codes.append(self._names.setdefault(value, len(self._names)) if value else -1)

    def build(self) -> Column:
        return Column(np.array(self._codes, np.int32), tuple(self._names))


@lru_cache(maxsize=16)
def _open_zip(path: str, process: int, changed: int) -> zipfile.ZipFile:
    # Keyed by process, because a forked worker must not share its parent's file position.
    return zipfile.ZipFile(path)


@dataclass(frozen=True)
class ImageSet:
    text: bytes  # every path, end to end
    spans: Indices  # [images, 2]: where each path starts and ends in `text`
    containers: Column  # the archive that holds the image, if any
    members: Indices  # the image's number within that archive
    labels: Column
    splits: Column
    groups: Column

    def __len__(self) -> int:
        return len(self.spans)

    def path(self, row: int) -> str:
        start, end = self.spans[row]
        return os.fsdecode(self.text[start:end])

    def paths(self) -> Iterator[str]:
        return map(self.path, range(len(self)))

    def take(self, rows: Indices) -> "ImageSet":
        return ImageSet(
            self.text,
            self.spans[rows],
            self.containers.take(rows),
            self.members[rows],
            self.labels.take(rows),
            self.splits.take(rows),
            self.groups.take(rows),
        )

    def open(self, row: int) -> BinaryIO:
        container = self.containers[row]
        if container is None:
            return Path(self.path(row)).open("rb")
        archive = _open_zip(container, os.getpid(), Path(container).stat().st_mtime_ns)
        return BytesIO(archive.read(archive.infolist()[self.members[row]]))


@dataclass
class ImageSetBuilder:
    _text: bytearray = field(default_factory=bytearray)
    _ends: "array[int]" = field(default_factory=lambda: array("q", [0]))
    _members: "array[int]" = field(default_factory=lambda: array("q"))
    _columns: list[ColumnBuilder] = field(default_factory=lambda: [ColumnBuilder() for _ in range(4)])

    def __len__(self) -> int:
        return len(self._members)

    def add(
        self,
        path: str,
        label: Annotation = None,
        split: Annotation = None,
        group: Annotation = None,
        container: str | None = None,
        member: int = LOOSE,
    ) -> None:
        self._text += os.fsencode(path)
        self._ends.append(len(self._text))
        self._members.append(member)
        for column, value in zip(self._columns, (container, label, split, group), strict=True):
            column.add(value)

    def build(self) -> ImageSet:
        ends = np.array(self._ends, np.int64)
        containers, labels, splits, groups = (column.build() for column in self._columns)
        spans = np.stack([ends[:-1], ends[1:]], axis=1)
        return ImageSet(
            bytes(self._text), spans, containers, np.array(self._members, np.int64), labels, splits, groups
        )
