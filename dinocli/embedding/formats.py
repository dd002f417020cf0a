"""The formats of embedding files, each with its writer and its reader."""

import csv
import io
import json
import math
import os
import re
import zipfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO, Any, get_args

import numpy as np
import numpy.typing as npt
from numpy.lib import format as npy

from dinocli.data.image_set import (
    COLUMNS,
    PLACE_KEYS,
    Column,
    ColumnBuilder,
    ImageSet,
    Indices,
    Places,
    located,
    row_schema,
)
from dinocli.data.tables import Table, guard_cell, unguard_cell
from dinocli.embedding.embedder import Vectors
from dinocli.embedding.embeddings import Embedded, differences
from dinocli.errors import UserError, optional_module
from dinocli.files import check_version, parse_json, read_text
from dinocli.options import Columns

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
        """The fields of a record."""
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
    header = dict(parse_json(text))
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


_FIRST_VALUE = "e0"


def open_text(path: Path, mode: str) -> IO[str]:
    """Bytes in a name that are not UTF-8 pass through unchanged."""
    return path.open(
        mode, encoding="utf-8-sig" if mode == "r" else "utf-8", errors="surrogateescape", newline=""
    )


def _as_cell(value: object) -> str:
    """Write a value for a CSV. A box is written as its JSON."""
    return "" if value is None else guard_cell(value) if isinstance(value, str) else json.dumps(value)


def _numbers(vector: Vectors) -> Any:
    """Nested lists of the shortest decimals that give the same float32 back."""
    return vector.astype(str).astype(np.float64).tolist()


def stream_jsonl(file: IO[str], content: Content) -> None:
    """The header is in the first row, so that it goes through a pipe too."""
    header = {"metadata": content.header()}
    for record, vector in content.records():
        row = {**record, "embedding": _numbers(vector), **header}
        file.write(json.dumps(row, separators=(",", ":")) + "\n")
        file.flush()
        header = {}


def write_jsonl(path: Path, content: Content) -> None:
    with open_text(path, "w") as file:
        stream_jsonl(file, content)


@contextmanager
def csv_writer(path: Path, header: Iterable[str]) -> Iterator[Callable[[Iterable[object]], None]]:
    """Yields a function that writes a row. Every table is written here."""
    with open_text(path, "w") as file:
        (writer := csv.writer(file)).writerow(header)
        yield lambda values: writer.writerow(
            each if type(each) is float else _as_cell(each) for each in values
        )


def write_csv(path: Path, content: Content) -> None:
    write_sidecar(path, content)
    with csv_writer(
        path, [*content.schema, *(f"e{index}" for index in range(math.prod(content.shape)))]
    ) as write:
        for record, vector in content.records():
            write([*record.values(), *_numbers(vector)])


def _collect(records: Iterable[tuple[int, Mapping[str, Any]]], name: str) -> Embedded:
    values = array("f")
    paths = list[str]()
    shape = (0,)
    columns = {column: ColumnBuilder() for column in COLUMNS}
    tiles = []
    header: dict[str, Any] = {}
    for line, record in records:
        try:
            vector = np.array(record["embedding"], np.float32)
        except (KeyError, TypeError, ValueError) as error:
            cause = f" ({error})" if isinstance(error, ValueError) else ""
            raise UserError(f"{name}, line {line}: there is no embedding made of numbers{cause}.") from error
        if paths and vector.shape != shape:
            raise UserError(
                f"{name}, line {line}: the embedding's shape is {vector.shape}, and the first was {shape}."
            )
        if isinstance(stored := record.get("metadata"), dict) and "format_version" in stored:
            own = read_header(json.dumps(stored), name)  # files that were joined have one each
            if found := differences(header.get("made_with", {}), own["made_with"]):
                raise UserError(
                    f"{name}, line {line}: these rows are not embedded like those above: {found[0]}."
                )
            header = own | {"skipped_files": own["skipped_files"] + header.get("skipped_files", 0)}
        shape = vector.shape
        values.frombytes(vector.tobytes())
        paths.append(str(record.get("path") or f"{name}#{line}"))
        if "box" in record:
            tiles.append({key: record.get(key) for key in PLACE_KEYS})
        for column, builder in columns.items():
            builder.add(None if record.get(column) is None else str(record[column]))
    labels, splits, groups = (builder.build() for builder in columns.values())
    if 0 < len(tiles) < len(paths):
        raise UserError(f"{name}: only some of the rows have a box. Keep tiles and whole images apart.")
    vectors = np.frombuffer(values, np.float32).reshape(len(paths), *shape)
    return Embedded(vectors, paths, labels, splits, groups, places=Places.of(tiles), **header)


def parse_jsonl(lines: Iterable[str], name: str) -> Embedded:
    def records() -> Iterator[tuple[int, Mapping[str, Any]]]:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    yield number, dict(parse_json(line))
            except (ValueError, TypeError) as error:
                raise UserError(
                    f"{name}, line {number}: this is not a JSON object, as dino embed writes them."
                ) from error

    return _collect(records(), name)


def read_jsonl(path: Path) -> Embedded:
    with open_text(path, "r") as file:
        return parse_jsonl(file, str(path))


def _value_columns(header: Sequence[str]) -> list[tuple[int, int]]:
    """Each number's place in the embedding, and in the row."""
    matches = (re.fullmatch(r"e([0-9]{1,6})", heading.lower()) for heading in header)
    return sorted((int(match[1]), at) for at, match in enumerate(matches) if match)


def _table(file: IO[str], path: Path) -> Table:
    return Table(
        file, str(path), lambda cells: len(_value_columns(cells)) * (_FIRST_VALUE in map(str.lower, cells))
    )


def is_embedding_csv(path: Path) -> bool:
    with open_text(path, "r") as file:
        return _FIRST_VALUE in map(str.lower, _table(file, path).header)


def _records(table: Table) -> Iterator[tuple[int, dict[str, Any]]]:
    header = table.header
    where = f"{table.name}, line {table.line}"
    numbers = _value_columns(header)
    if not numbers or [number for number, _ in numbers] != list(range(len(numbers))):
        raise UserError(
            f"{where}: the embedding's columns must be e0, e1 and so on, each once, as UTF-8 text."
        )
    places = {role: Columns().place(role, header, where) for role in ("path", *COLUMNS)}
    places |= {key: header.index(key) for key in PLACE_KEYS if key in header}
    for line, cells in table.rows():
        # A spreadsheet that parts cells by semicolons writes a decimal comma.
        values = [cells[at].replace(",", ".").replace("\N{MINUS SIGN}", "-") for _, at in numbers]
        record = {role: cells[at] for role, at in places.items() if at is not None}
        yield line, {**record, "embedding": values}


def read_csv(path: Path) -> Embedded:
    with open_text(path, "r") as file:
        embedded = _collect(_records(_table(file, path)), str(path))
    return replace(embedded, **read_sidecar(path))


_TEXTS_AT_ONCE = 4096
_VECTORS = "embeddings.npy"


def _write_header(file: IO[bytes], dtype: str, shape: tuple[int, ...]) -> None:
    npy.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})


def npy_offset(shape: tuple[int, ...]) -> int:
    """Where the numbers start. NumPy pads a header so that it is as long for any number of rows."""
    _write_header(file := io.BytesIO(), "<f4", (0, *shape))
    return file.tell()


def npz_offset(shape: tuple[int, ...]) -> int:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive, archive.open(_VECTORS, "w", force_zip64=True):
        return file.tell() + npy_offset(shape)


def _write_texts(file: IO[bytes], text_of: Callable[[int], str | None], rows: Indices) -> None:
    dtype = f"<U{max(len(text_of(row) or ' ') for row in rows)}"
    _write_header(file, dtype, (len(rows),))
    for first in range(0, len(rows), _TEXTS_AT_ONCE):
        file.write(
            np.array([text_of(row) or "" for row in rows[first : first + _TEXTS_AT_ONCE]], dtype).tobytes()
        )


def write_npz(path: Path, content: Content) -> None:
    """The vectors are in place already. zipfile writes them over themselves, so a stop here loses nothing."""
    rows = content.rows
    assert rows is not None
    texts = {"paths": content.images.path} | {
        name + "s": column.__getitem__ for name, column in content.columns.items()
    }
    with path.open("rb+") as whole, zipfile.ZipFile(whole, "w") as archive:
        with archive.open(_VECTORS, "w", force_zip64=True) as file:
            _write_header(file, "<f4", (len(rows), *content.shape))
            for _, vectors in content.batches:
                file.write(vectors.tobytes())
        for name, text_of in texts.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                _write_texts(file, text_of, rows)
        places = vars(content.images.places.take(rows)) if content.images.places else {}
        for name, values in {**places, "metadata": np.array(json.dumps(content.header()))}.items():
            if values is not None:
                with archive.open(f"{name}.npy", "w", force_zip64=name != "metadata") as file:
                    np.save(file, values)


def read_npz(path: Path) -> Embedded:
    with np.load(path) as arrays:
        header = read_header(str(arrays["metadata"]) if "metadata" in arrays else None, path)
        vectors = arrays["embeddings"].astype(np.float32, copy=False)
        labels, splits, groups = (column_of(arrays.get(name + "s"), len(vectors)) for name in COLUMNS)
        paths = arrays["paths"] if "paths" in arrays else _numbered(path, len(vectors))
        has_boxes = header and "boxes" in arrays
        places = Places(arrays["boxes"], arrays.get("map_boxes"), arrays.get("crs")) if has_boxes else None
        return Embedded(vectors, paths, labels, splits, groups, places=places, **header)


def _numbered(path: Path, rows: int) -> list[str]:
    return [f"{path}#{row}" for row in range(rows)]


def companions(path: Path) -> tuple[Path, Path, Path]:
    return path.with_suffix(".paths.txt"), path.with_suffix(".labels.csv"), sidecar(path)


def write_npy(path: Path, content: Content) -> None:
    """The vectors are in place already."""
    rows = content.rows
    assert rows is not None
    with path.open("rb+") as whole:
        _write_header(whole, "<f4", (len(rows), *content.shape))
    write_sidecar(path, content)
    paths_file, labels_file, _ = companions(path)
    with open_text(paths_file, "w") as file:
        for name in map(content.images.path, rows):
            # One line for each row, whatever the name holds.
            file.write(
                (json.dumps(name) if name.splitlines() != [name] or name.startswith('"') else name) + "\n"
            )
    # Always written, so that an earlier file's labels never stand beside these rows.
    columns = content.columns
    places = content.images.places
    with csv_writer(labels_file, [*columns, *(places.schema if places else ())]) as write:
        for row in rows.tolist():
            write(
                [
                    *(column[row] for column in columns.values()),
                    *(places.record(row).values() if places else ()),
                ]
            )


def read_npy(path: Path) -> Embedded:
    vectors = np.load(path).astype(np.float32, copy=False)
    paths_file, labels_file, _ = companions(path)
    paths = _numbered(path, len(vectors))
    if paths_file.exists():
        with open_text(paths_file, "r") as file:
            paths = [parse_json(line) if line.startswith('"') else line for line in file.read().splitlines()]
    table: dict[str, Any] = {}
    if labels_file.exists():
        with open_text(labels_file, "r") as file:
            table = {name: map(unguard_cell, cells) for name, *cells in zip(*csv.reader(file), strict=True)}
    labels, splits, groups = (column_of(table.get(name), len(vectors)) for name in COLUMNS)
    return Embedded(
        vectors, paths, labels, splits, groups, places=Places.of_columns(table), **read_sidecar(path)
    )


_KEY = b"dinocli"
_NUMBERS_IN_A_GROUP = 2**21
_ROWS_IN_A_GROUP = 2**14


def write_parquet_rows(
    path: Path,
    schema: Mapping[str, Any],
    rows: Iterable[Mapping[str, Any]],
    metadata: dict[bytes, str] | None = None,
) -> None:
    """`schema` has each column's Python type, or the shape of its float32 arrays."""
    arrow = optional_module("pyarrow", "Parquet")
    parquet = optional_module("pyarrow.parquet", "Parquet")
    scalars = {str: arrow.string(), float: arrow.float64(), bool: arrow.bool_(), int: arrow.int64()}

    def arrow_type(kind: Any) -> Any:
        if isinstance(kind, tuple):
            return arrow.list_(arrow_type(kind[1:]), kind[0]) if kind else arrow.float32()
        return scalars[kind] if kind in scalars else arrow.list_(arrow_type(*get_args(kind)))

    def column(kind: Any, values: list[Any]) -> Any:
        if kind is str:  # Parquet takes only UTF-8, and a file's name may not be
            return [each and os.fsencode(each).decode("utf-8", "backslashreplace") for each in values]
        if not isinstance(kind, tuple):
            return values
        nested = arrow.array(np.stack(values).ravel())
        for size in reversed(kind):
            nested = arrow.FixedSizeListArray.from_arrays(nested, size)
        return nested

    fields = arrow.schema([(name, arrow_type(kind)) for name, kind in schema.items()], metadata)
    numbers = sum(math.prod(kind) for kind in schema.values() if isinstance(kind, tuple))
    in_a_group = min(max(_NUMBERS_IN_A_GROUP // max(numbers, 1), 1), _ROWS_IN_A_GROUP)
    texts = [name for name, kind in schema.items() if kind is str]
    left = iter(rows)
    with parquet.ParquetWriter(path, fields, use_dictionary=texts) as writer:
        while group := list(islice(left, in_a_group)):
            columns = [column(kind, [row[name] for row in group]) for name, kind in schema.items()]
            writer.write_table(arrow.table(columns, schema=fields))


def write_parquet(path: Path, content: Content) -> None:
    rows = (record | {"embedding": vector} for record, vector in content.records())
    schema = {**content.schema, "embedding": tuple(content.shape)}
    write_parquet_rows(path, schema, rows, {_KEY: json.dumps(content.header())})


def is_embedding_parquet(path: Path) -> bool:
    try:
        return "embedding" in optional_module("pyarrow.parquet", "Parquet").read_schema(path).names
    except ValueError:
        return False


def read_parquet(path: Path) -> Embedded:
    file = optional_module("pyarrow.parquet", "Parquet").ParquetFile(path)
    schema = file.schema_arrow
    rows = file.metadata.num_rows
    header = read_header((schema.metadata or {}).get(_KEY), path)
    vectors = np.empty((0, 0), np.float32)
    filled = 0
    for batch in file.iter_batches(4096, columns=["embedding"]):
        values = batch["embedding"]
        shape = []
        while hasattr(values, "flatten"):
            shape.append(len(values[0]))
            values = values.flatten()
        if not filled:
            vectors = np.empty((rows, *shape), np.float32)
        vectors[filled : filled + len(batch)] = values.to_numpy().reshape(len(batch), *shape)
        filled += len(batch)
    texts = file.read([name for name in ("path", *COLUMNS, *PLACE_KEYS) if name in schema.names]).to_pydict()
    labels, splits, groups = (column_of(texts.get(name), rows) for name in COLUMNS)
    return Embedded(vectors, texts["path"], labels, splits, groups, places=Places.of_columns(texts), **header)
