"""JSON Lines and CSV."""

import csv
import json
import math
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from dinocli.data.sources.columns import Columns
from dinocli.data.sources.image_set import COLUMNS, ColumnBuilder
from dinocli.data.sources.places import PLACE_KEYS, Places
from dinocli.data.sources.tables import Table, guard_cell
from dinocli.errors import UserError
from dinocli.features.embedded import Embedded, differences
from dinocli.features.embedder import Vectors
from dinocli.features.files.content import Content, read_header, read_sidecar, write_sidecar

_FIRST_VALUE = "e0"
_FEWEST_FOR_A_TOTAL = 3  # with fewer rows above it, a row may be their sum by chance


def open_text(path: Path, mode: str) -> IO[str]:
    """Bytes in a name that are not UTF-8 pass through unchanged."""
    return path.open(
        mode, encoding="utf-8-sig" if mode == "r" else "utf-8", errors="surrogateescape", newline=""
    )


def as_cell(value: object) -> str:
    """For a CSV. A box is written as its JSON."""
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


def write_csv(path: Path, content: Content) -> None:
    write_sidecar(path, content)
    with open_text(path, "w") as file:
        writer = csv.writer(file)
        writer.writerow([*content.schema, *(f"e{index}" for index in range(math.prod(content.shape)))])
        for record, vector in content.records():
            writer.writerow([*map(as_cell, record.values()), *_numbers(vector)])


def _collect(records: Iterable[tuple[int, Mapping[str, Any]]], name: str) -> Embedded:
    values, paths, shape = array("f"), list[str](), (0,)
    columns, tiles = {column: ColumnBuilder() for column in COLUMNS}, []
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
                    yield number, dict(json.loads(line))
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


def is_embedding_table(path: Path) -> bool:
    with open_text(path, "r") as file:
        return _FIRST_VALUE in map(str.lower, _table(file, path).header)


def _records(table: Table) -> Iterator[tuple[int, dict[str, Any]]]:
    header, where = table.header, f"{table.name}, line {table.line}"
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
    if len(embedded) > _FEWEST_FOR_A_TOTAL:
        rest, last = embedded.vectors[:-1], embedded.vectors[-1]
        if last.any() and np.allclose(rest.sum(0, np.float64), last, rtol=1e-4, atol=1e-4):
            raise UserError(
                f"{path}: the last row, {embedded.paths[-1]}, is the sum of the others. Delete it."
            )
    return replace(embedded, **read_sidecar(path))
