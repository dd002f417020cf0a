"""Writing one row of answers for each image, as the rows are made."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any

from dinocli.errors import UserError, optional_module
from dinocli.features.files.parquet import arrow_columns, arrow_fields
from dinocli.features.files.text import as_cell, open_text
from dinocli.files import whole_file

Row = dict[str, Any]
Schema = Mapping[str, Any]  # each column's Python type
_SUFFIXES, _ROWS_IN_A_GROUP, _BYTES_AT_EACH_END = (".csv", ".parquet", ".jsonl"), 2**14, 2**13


def _looks_like_ours(path: Path, schema: Schema) -> bool:
    """Each format names its columns near its start or its end."""
    with path.open("rb") as file:
        start = file.read(_BYTES_AT_EACH_END)
        file.seek(-len(start), 2)
        ends = start + file.read()
    return not ends or all(name.encode() in ends for name in schema)


def check_rows_path(path: Path, schema: Schema, inputs: Sequence[str]) -> None:
    """Only an earlier output of the same kind may be replaced."""
    if path.suffix.lower() not in _SUFFIXES:
        raise UserError(f"{path} is in no format for rows. End its name with one of {', '.join(_SUFFIXES)}.")
    if path.suffix.lower() == ".parquet":
        optional_module("pyarrow", "Parquet")
    is_input = path.resolve() in {Path(name).resolve() for name in inputs}
    if is_input or (path.is_file() and not _looks_like_ours(path, schema)):
        raise UserError(
            f"{path} is an input or holds something else, so it is left alone. Choose another name."
        )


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


def write_rows(path: Path, schema: Schema, rows: Iterable[Row]) -> None:
    with whole_file(path) as staged:
        if path.suffix.lower() == ".parquet":
            _write_parquet(staged, schema, rows)
            return
        with open_text(staged, "w") as file:
            if path.suffix.lower() == ".jsonl":
                stream_rows(file, rows)
                return
            writer = csv.writer(file)
            writer.writerow(schema)
            writer.writerows([as_cell(row[name]) for name in schema] for row in rows)
