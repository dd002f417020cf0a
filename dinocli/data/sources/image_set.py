"""A list of images, held in a few flat arrays so that workers share it without copying."""

import os
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
import numpy.typing as npt

from dinocli.data.sources.columns import Columns
from dinocli.data.sources.places import Places, file_and_box, tile_name
from dinocli.data.sources.shards import ROW_BITS, holds_files, read_member
from dinocli.errors import UserError, log

Indices = npt.NDArray[np.int64]
Annotation = str | None
COLUMNS = ("label", "split", "group")
LOOSE = -1
_REPORT_EVERY = 200_000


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

    def counts(self) -> dict[str, int]:
        """Rows of each name that occurs, in the names' sorted order."""
        totals = np.bincount(self.codes[self.codes >= 0], minlength=len(self.names)).tolist()
        return {name: total for name, total in sorted(zip(self.names, totals, strict=True)) if total}

    def take(self, rows: Indices) -> "Column":
        return Column(self.codes[rows], self.names)

    def recoded(self, names: Sequence[str]) -> Indices:
        """Each row's place in another list of names, or -1."""
        places = {name: place for place, name in enumerate(names)}
        return np.array([places.get(name, -1) for name in self.names] + [-1])[self.codes]


class ColumnBuilder:
    def __init__(self) -> None:
        self._codes = array("i")
        self._names: list[str] = []
        self._known: dict[str, int] = {}

    def add(self, value: Annotation) -> None:
        if value and value not in self._known:
            # macOS writes é as two characters, and it is still the same name.
            code = self._known.setdefault(unicodedata.normalize("NFC", value), len(self._names))
            self._names += [value] * (code == len(self._names))
            self._known[value] = code
        self._codes.append(self._known[value] if value else -1)

    def build(self) -> Column:
        return Column(np.frombuffer(self._codes, np.int32), tuple(self._names))


@dataclass(frozen=True, eq=False)
class Cut:
    """What all the tiles that were cut from one set share."""

    whole: "ImageSet"
    scales: npt.NDArray[np.float64]  # [files]: the share of its resolution at which each is cut
    sizes: Indices  # [files, 2]: width and height
    is_slow: npt.NDArray[np.bool_]  # [files]: much more than a tile must be decoded to get one
    unreadable: dict[str, str] = field(default_factory=dict)  # the files that gave no tiles, with the reasons


@dataclass(frozen=True)
class Tiles:
    cut: Cut
    files: Indices  # each tile's row in the whole set
    places: Places

    def take(self, rows: Indices) -> "Tiles":
        return Tiles(self.cut, self.files[rows], self.places.take(rows))


@dataclass(frozen=True)
class ImageSet:
    text: bytes | bytearray  # every path, end to end
    spans: Indices  # [images, 2]: where each path starts and ends in `text`
    containers: Column  # the archive, or the file of several frames, that holds the image
    members: Indices  # the image's number within that
    labels: Column
    splits: Column
    groups: Column
    tiles: Tiles | None = field(default=None, kw_only=True)  # where each row is only a part of its file

    def __len__(self) -> int:
        return len(self.spans)

    def path(self, row: int) -> str:
        start, end = self.spans[row]
        return os.fsdecode(bytes(self.text[start:end]))

    def paths(self) -> Iterator[str]:
        return map(self.path, range(len(self)))

    @property
    def places(self) -> Places | None:
        return self.tiles.places if self.tiles else None

    def name(self, row: int) -> str:
        """The path, with the box of a tile."""
        return tile_name(self.path(row), self.places.box(row) if self.places else None)

    def file_of(self, row: int) -> int:
        """A number that a file's tiles share."""
        return int(self.tiles.files[row]) if self.tiles else row

    def take(self, rows: Indices) -> Self:
        return replace(
            self,
            spans=self.spans[rows],
            containers=self.containers.take(rows),
            members=self.members[rows],
            labels=self.labels.take(rows),
            splits=self.splits.take(rows),
            groups=self.groups.take(rows),
            tiles=self.tiles.take(rows) if self.tiles else None,
        )

    @classmethod
    def of_tiles(cls, tiles: Tiles) -> "ImageSet":
        """A file's tiles have its label and split, and are one group if it is in none."""
        whole, named = tiles.cut.whole, ImageSetBuilder()
        for row, name in enumerate(whole.paths()):
            path = file_and_box(name)[0]
            named.add(path, group=whole.groups[row] or path)
        files = named.build()
        renamed = replace(whole, text=files.text, spans=files.spans, groups=files.groups)
        return replace(renamed.take(tiles.files), tiles=tiles)

    @property
    def uncut(self) -> dict[str, str]:
        """The files that could not be cut into tiles, and so have no row, with the reasons."""
        return self.tiles.cut.unreadable if self.tiles else {}

    def file(self, row: int) -> str:
        """The file on disk that holds the image."""
        return self.containers[row] or file_and_box(self.path(row))[0]

    def files(self) -> Iterator[str]:
        return map(self.file, range(len(self)))

    def open(self, row: int) -> BinaryIO:
        container = self.containers[row]
        if container is None or not holds_files(container):
            return Path(self.file(row)).absolute().open("rb")  # an OME-TIFF finds its other files by this
        return BytesIO(read_member(container, int(self.members[row])))

    def frame(self, row: int) -> int | None:
        """Of the file that `open` gives. None if the row names the whole file."""
        container = self.containers[row]
        if container is None or container.lower().endswith(".parquet"):
            return None
        if not holds_files(container):
            return int(self.members[row])
        number = file_and_box(self.path(row))[0].rpartition("#")[2]
        return int(number) if number.isdecimal() else None

    def blocks(self) -> Indices | None:
        """For each image, the Parquet row group that it is read with, if any image is in one.

        For tiles, it is their file, if that is decoded for many at once.
        """
        if self.tiles:
            is_slow = self.tiles.cut.is_slow[self.tiles.files]
            keys = np.where(is_slow, self.tiles.files, -1 - np.arange(len(self)) // 256)
            return np.unique(keys, return_inverse=True)[1] if is_slow.any() else None
        in_groups = self.containers.recoded(
            [name for name in self.containers.names if name.lower().endswith(".parquet")]
        )
        if not (in_groups >= 0).any():
            return None
        keys = np.where(
            in_groups >= 0,
            (in_groups << ROW_BITS) + (self.members >> ROW_BITS),
            -1 - np.arange(len(self)) // 256,
        )
        return np.unique(keys, return_inverse=True)[1]


@dataclass
class Findings:
    """What listing a set brought up. Each kind matters only to some commands."""

    notices: list[str] = field(default_factory=list)  # how it was understood
    warnings: list[str] = field(default_factory=list)  # about the labels
    unclear_groups: list[str] = field(default_factory=list)  # refused where groups count
    unclear_splits: list[str] = field(default_factory=list)  # refused in training


@dataclass
class ImageSetBuilder:
    columns: Columns = field(default_factory=Columns)  # to take from tables
    findings: Findings = field(default_factory=Findings)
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
        try:
            self._text += os.fsencode(path)
        except UnicodeEncodeError as error:
            raise UserError(
                f"This locale cannot spell the path {path}. Use a UTF-8 one: LC_ALL=C.UTF-8"
            ) from error
        self._ends.append(len(self._text))
        self._members.append(member)
        if len(self) % _REPORT_EVERY == 0:
            log.info(f"Listing: {len(self):,} images so far.")
        for column, value in zip(self._columns, (container, label, split, group), strict=True):
            column.add(value)

    def build(self) -> ImageSet:
        ends = np.frombuffer(self._ends, np.int64)
        containers, labels, splits, groups = (column.build() for column in self._columns)
        spans = np.lib.stride_tricks.sliding_window_view(ends, 2)
        return ImageSet(
            self._text, spans, containers, np.frombuffer(self._members, np.int64), labels, splits, groups
        )
