"""A set of images: its paths, labels, splits, groups and tiles, in flat arrays that workers share."""

import math
import os
import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageOps

from dinocli.data.annotations.records import Marks
from dinocli.data.shards import ROW_BITS, holds_files, read_member
from dinocli.errors import UserError, log
from dinocli.files import parse_json
from dinocli.options import Columns

Box = tuple[int, int, int, int]  # left, top, right, bottom, in a file's full-resolution pixels
PLACE_KEYS = ("box", "map_box", "crs")
_NAMED_TILE = re.compile(r"(.+)#([0-9]{1,9})_([0-9]{1,9})_([0-9]{1,9})_([0-9]{1,9})", re.DOTALL)


@dataclass(frozen=True)
class Georeference:
    """Where a raster's pixels lie on its map."""

    profile: dict[str, Any]  # as rasterio writes it

    @classmethod
    def of(cls, dataset: Any) -> "Georeference | None":
        points, their_crs = dataset.gcps
        found = {"crs": dataset.crs or their_crs, "gcps": points, "rpcs": dataset.rpcs}
        found["transform"] = not dataset.transform.is_identity and dataset.transform
        return cls({key: value for key, value in found.items() if value}) if any(found.values()) else None

    @property
    def matrix(self) -> npt.NDArray[np.float64] | None:
        """[3, 3]: from (column, row, 1) to (x, y, 1). None if it is placed only by control points."""
        return np.reshape(self.profile["transform"], (3, 3)) if "transform" in self.profile else None

    def on_map(self, points: npt.ArrayLike, backwards: bool = False) -> npt.NDArray[np.float64]:
        assert self.matrix is not None
        matrix = np.linalg.inv(self.matrix) if backwards else self.matrix
        return np.asarray(np.asarray(points)[..., :2] @ matrix[:2, :2].T + matrix[:2, 2])

    def places(self, boxes: npt.NDArray[np.int64]) -> "Places":
        """Each map box is around the four corners, since a map may be turned."""
        if self.matrix is None:
            return Places(boxes)
        corners = self.on_map(boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]])
        crs = self.profile.get("crs")
        name = f"EPSG:{code}" if crs and (code := crs.to_epsg()) else ""
        return Places(
            boxes, np.concatenate([corners.min(1), corners.max(1)], axis=1), np.full(len(boxes), name)
        )


@dataclass(frozen=True)
class Places:
    boxes: npt.NDArray[np.int64]  # [tiles, 4]
    map_boxes: npt.NDArray[np.float64] | None = None  # least x and y, then greatest; NaN off any map
    crs: npt.NDArray[np.str_] | None = None  # given with `map_boxes`; empty where it is not known

    @classmethod
    def of(cls, records: Iterable[Mapping[str, Any]]) -> "Places | None":
        """Parses what `record` wrote, as lists or as JSON text. None if `box` holds no tiles' boxes."""

        def listed(value: Any) -> Any:
            return parse_json(value) if value and isinstance(value, str) else value

        try:
            rows = [(listed(each["box"]), listed(each.get("map_box")), each.get("crs")) for each in records]
            boxes, on_map, crs = zip(*rows, strict=True)
            found = np.array(boxes, np.int64).reshape(len(rows), 4)
            map_boxes = np.array([each or [math.nan] * 4 for each in on_map], np.float64).reshape(
                len(rows), 4
            )
        except (KeyError, TypeError, ValueError, OverflowError):
            return None
        return cls(found, map_boxes, np.array([each or "" for each in crs])) if any(on_map) else cls(found)

    @classmethod
    def of_columns(cls, table: Mapping[str, Iterable[Any]]) -> "Places | None":
        keys = [key for key in PLACE_KEYS if key in table]
        rows = zip(*(table[key] for key in keys), strict=True)
        return cls.of(dict(zip(keys, row, strict=True)) for row in rows)

    @property
    def schema(self) -> dict[str, Any]:
        return {"box": list[int]} | ({} if self.map_boxes is None else {"map_box": list[float], "crs": str})

    def box(self, row: int) -> Box:
        left, top, right, bottom = self.boxes[row].tolist()
        return left, top, right, bottom

    def record(self, row: int) -> dict[str, Any]:
        record = {"box": self.boxes[row].tolist()}
        if self.map_boxes is None or self.crs is None:
            return record
        on_map = None if np.isnan(self.map_boxes[row, 0]) else self.map_boxes[row].tolist()
        return record | {"map_box": on_map, "crs": str(self.crs[row]) or None}

    def take(self, rows: npt.NDArray[np.int64]) -> "Places":
        if self.map_boxes is None or self.crs is None:
            return Places(self.boxes[rows])
        return Places(self.boxes[rows], self.map_boxes[rows], self.crs[rows])


def located(path: object, places: Places | None, row: int) -> dict[str, Any]:
    """The path and the tile's box, with which a row of output begins."""
    return {"path": str(path)} | (places.record(row) if places else {})


def row_schema(places: Places | None, rest: Mapping[str, Any]) -> dict[str, Any]:
    return {"path": str, **(places.schema if places else {}), **rest}


def tile_name(path: object, box: Iterable[int] | None) -> str:
    """Name a tile where only a path fits. The name has no comma, so it needs no quotes in a CSV."""
    return str(path) if box is None else f"{path}#{'_'.join(map(str, box))}"


def file_and_box(name: str) -> tuple[str, Box | None]:
    match = _NAMED_TILE.fullmatch(name)
    if match is None or os.path.exists(name):
        return name, None
    left, top, right, bottom = map(int, match.groups()[1:])
    return match[1], (left, top, right, bottom)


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
            if code == len(self._names):
                self._names.append(value)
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
    is_to_scale: bool = False  # the model gets each tile at just that scale, and not at its own size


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
    masks: tuple[Marks, ...] | None = field(default=None, kw_only=True)  # each row's annotations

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
            masks=None if self.masks is None else tuple(self.masks[row] for row in rows),
        )

    @classmethod
    def of_tiles(cls, tiles: Tiles) -> "ImageSet":
        """A file's tiles have its label and split, and are one group if it is in none."""
        whole = tiles.cut.whole
        named = ImageSetBuilder()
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
        """The row's frame in the file that `open` gives, or None if the row names the whole file."""
        container = self.containers[row]
        if container is None or container.lower().endswith(".parquet"):
            return None
        if not holds_files(container):
            return int(self.members[row])
        number = file_and_box(self.path(row))[0].rpartition("#")[2]
        return int(number) if number.isdecimal() else None

    def blocks(self) -> Indices | None:
        """A number that rows share if they are cheap to read together, as a Parquet row group is; or None.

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
    # By name: whether a person left an image out or kept it, with its label, split and group.
    left_out: dict[str, tuple[bool, tuple[Annotation, ...]]] = field(default_factory=dict)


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
        spans = np.lib.stride_tricks.sliding_window_view(ends, 2) if len(self) else np.empty((0, 2), np.int64)
        return ImageSet(
            self._text, spans, containers, np.frombuffer(self._members, np.int64), labels, splits, groups
        )


@dataclass(frozen=True)
class InMemory(ImageSet):
    items: Sequence[Any]  # by the number that is each one's path

    @classmethod
    def of(cls, given: Any) -> "InMemory":
        """One image, a sequence of them, or an array of [images, height, width, channels]."""
        is_one = isinstance(given, Image.Image) or getattr(given, "ndim", 4) < 4
        items = [given] if is_one else list(given)
        names = ImageSetBuilder()
        for number, item in enumerate(items):
            if not isinstance(item, Image.Image) and getattr(item, "ndim", 0) not in (2, 3):
                raise UserError(
                    f"Item {number} is neither a PIL image nor an array of [height, width] or "
                    "[height, width, channels]. Paths cannot be mixed with those."
                )
            names.add(str(number))
        if not items:
            raise UserError("No images were given.")
        return cls(**vars(names.build()), items=items)

    def file(self, row: int) -> str:
        return ""

    def open(self, row: int) -> BinaryIO:
        import tifffile

        item = self.items[int(self.path(row))]
        file = BytesIO()
        if isinstance(item, Image.Image):
            is_plain = item.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
            upright = ImageOps.exif_transpose(item)
            upright.save(file, **({"format": "PNG", "compress_level": 0} if is_plain else {"format": "TIFF"}))
        else:
            values = np.atleast_3d(np.asarray(item))
            values, planes = (values, "contig") if values.shape[2] > 1 else (values[..., 0], None)
            kind = "rgb" if values.shape[2:] == (3,) else "minisblack"
            tifffile.imwrite(file, values, metadata=None, photometric=kind, planarconfig=planes)
        file.seek(0)
        return file
