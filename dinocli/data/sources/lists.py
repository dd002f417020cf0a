"""Reading lists of paths and label tables."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from dinocli.data.sources.image_set import COLUMNS, ImageSetBuilder
from dinocli.errors import UserError, some
from dinocli.files import read_text

_DELIMITERS = ",;\t"
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_NUMBER = re.compile(r"[-+]?[0-9.]+")


def guard_cell(text: str) -> str:
    """Keep a spreadsheet from running text as a formula. `unguard_cell` undoes it."""
    return "'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unguard_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def _locate(written: str, folder: str) -> str:
    """A listed path, which may have been written on Windows."""
    path = os.path.join(folder, os.path.expanduser(written))
    return path.replace("\\", "/") if "\\" in path and not os.path.exists(path) else path


def add_lines(images: ImageSetBuilder, lines: Iterable[str], folder: str = "") -> None:
    for line in lines:
        path = line.strip()
        if len(path) > 1 and path[0] == path[-1] == '"':  # as Windows copies a path
            path = path[1:-1]
        if "\0" in path:
            raise UserError("The list of paths holds NUL bytes. Give UTF-8 text with one path on each line.")
        if path:
            images.add(_locate(path, folder))


def add_list(images: ImageSetBuilder, path: str) -> None:
    add_lines(images, read_text(Path(path)).split("\n"), os.path.dirname(path))


def _header(line: str, delimiter: str) -> list[str]:
    return [
        name.strip().lower() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    ]


def _records(path: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row with its line number, by lower-case column name."""
    text = io.StringIO(read_text(Path(path)))
    start, first = next(
        ((n, line) for n, line in enumerate(text, 1) if line.strip(' \n"' + _DELIMITERS)), (1, " ")
    )
    reader = None
    try:
        delimiter = max(
            _DELIMITERS, key=lambda mark: ("path" in _header(first, mark), len(_header(first, mark)))
        )
        header = _header(first, delimiter)
        if "path" not in header:
            raise UserError(
                f"{path}, line {start}: the header has no `path` column, only: "
                f"{some(header, 6) or 'nothing'}. "
                "The first row must name the columns: path, and any of label, split and group."
            )
        for name in ("path", *COLUMNS):
            if header.count(name) > 1:
                raise UserError(f"{path}, line {start}: there are two `{name}` columns. Remove one.")
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
        for row in reader:
            cells = [unguard_cell(cell.strip()) for cell in row]
            if any(cells[len(header) :]):
                raise UserError(
                    f"{path}, line {start + reader.line_num}: there are more cells than columns. "
                    f"Put quotes round any text that holds {delimiter!r}."
                )
            if any(cells) and [cell.lower() for cell in cells] != header:
                yield start + reader.line_num, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        line = start + (reader.line_num if reader else 0)
        raise UserError(f"{path}, line {line}: this is not a valid table ({error}).") from error


def add_table(images: ImageSetBuilder, path: str) -> None:
    folder = os.path.dirname(path)
    for line, record in _records(path):
        if not record.get("path") or "\0" in record["path"]:
            raise UserError(f"{path}, line {line}: the path is missing. Fill it in, or remove the row.")
        split = record.get("split", "").lower()
        images.add(_locate(record["path"], folder), record.get("label"), split, record.get("group"))
