"""Writing one row of answers for each image, as the rows are made."""

import csv
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from dinocli.analysis.split import Labelled
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.sources.places import located, row_schema
from dinocli.errors import UserError, optional_module
from dinocli.features.files import with_companions
from dinocli.features.files.parquet import arrow_columns, arrow_fields
from dinocli.features.files.text import as_cell, open_text
from dinocli.outputs import Output, output

Row = dict[str, Any]
Schema = Mapping[str, Any]  # each column's Python type
_SUFFIXES, _ROWS_IN_A_GROUP = (".csv", ".parquet", ".jsonl"), 2**14
_PATH_COLUMNS = ("path", "nearest")


def rows_output(
    command: str, path: Path, overwrite: bool, sources: Sequence[str], is_default: bool = False
) -> AbstractContextManager[Output]:
    if path.suffix.lower() not in _SUFFIXES:
        raise UserError(f"{path} is in no format for rows. End its name with one of {', '.join(_SUFFIXES)}.")
    if path.suffix.lower() == ".parquet":
        optional_module("pyarrow", "Parquet")
    return output(command, path, overwrite, with_companions(sources), is_default=is_default)


def schema_of(items: Labelled, answers: Schema) -> Schema:
    return row_schema(items.places, {**answers, "error": str})


def every_row(
    items: Labelled, schema: Schema, answers: Iterable[tuple[int, Row]], unreadable: Mapping[str, str]
) -> Iterator[Row]:
    """A row for each image, in order. One without an answer has the reason, so that none passes as sound."""
    path_of = items.path if isinstance(items, ImageSet) else items.paths.__getitem__
    empty, done = dict.fromkeys(schema), 0

    def failures(end: int) -> Iterator[Row]:
        for row in range(done, end):
            yield empty | located(path_of(row), items.places, row) | {"error": unreadable[items.name(row)]}

    for row, answer in answers:
        yield from failures(row)
        yield empty | located(path_of(row), items.places, row) | answer
        done = row + 1
    yield from failures(len(items))
    for path, reason in items.uncut.items() if isinstance(items, ImageSet) else ():
        yield empty | {"path": path, "error": reason}


def _from_folder(folder: Path, rows: Iterable[Row]) -> Iterator[Row]:
    """Paths in a table start at its own folder, so those that start at the working folder are rewritten."""
    here, there = Path.cwd(), folder.resolve()
    start = os.path.relpath(here, there) if there.is_relative_to(here) else str(here)
    for row in rows:
        paths = {key: row[key] for key in _PATH_COLUMNS if row.get(key) and here != there}
        yield row | {key: os.path.join(start, path.removeprefix("./")) for key, path in paths.items()}


def stream_rows(file: IO[str], rows: Iterable[Row]) -> None:
    for row in rows:
        file.write(json.dumps(row) + "\n")
        file.flush()


def _write_parquet(path: Path, schema: Schema, rows: Iterable[Row]) -> None:
    arrow, parquet = (optional_module(name, "Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    left = iter(rows)
    with parquet.ParquetWriter(path, arrow.schema(arrow_fields(schema))) as writer:
        while group := list(islice(left, _ROWS_IN_A_GROUP)):
            writer.write_table(arrow.table(arrow_columns(schema, group), schema=writer.schema))


def write_rows(out: Output, schema: Schema, rows: Iterable[Row], are_files: bool = True) -> None:
    if out.path.suffix.lower() == ".parquet":
        _write_parquet(out.staged, schema, rows)
        return
    with open_text(out.staged, "w") as file:
        if out.path.suffix.lower() == ".jsonl":
            stream_rows(file, rows)
            return
        writer = csv.writer(file)
        writer.writerow(schema)
        rows = _from_folder(out.path.parent, rows) if are_files else rows
        writer.writerows([as_cell(row[name]) for name in schema] for row in rows)
