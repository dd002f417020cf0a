"""Reading lists of paths and label tables."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from dinocli.data.sources.columns import Columns, doubts_about
from dinocli.data.sources.file_names import is_image
from dinocli.data.sources.image_set import COLUMNS, ImageSetBuilder
from dinocli.data.sources.instruments import file_in
from dinocli.data.sources.places import file_and_box
from dinocli.data.sources.splits import TRAIN, role_of
from dinocli.data.sources.tables import Table
from dinocli.errors import UserError, log, some
from dinocli.files import read_text


def _locate(written: str, folder: str) -> str:
    """A listed path, which may have been written on Windows."""
    path = os.path.join(folder, os.path.expanduser(written))
    return path.replace("\\", "/") if "\\" in path and not os.path.exists(path) else path


def _names_an_image(written: str, folder: str) -> bool:
    return is_image(file_and_box(written)[0]) or os.path.isfile(file_in(_locate(written, folder)))


def _written_paths(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        path = line.strip()
        if len(path) > 1 and path[0] == path[-1] == '"':  # as Windows copies a path
            path = path[1:-1]
        if "\0" in path:
            raise UserError("The list of paths holds NUL bytes. Give UTF-8 text with one path on each line.")
        if path:
            yield path


def add_lines(images: ImageSetBuilder, lines: Iterable[str], folder: str = "") -> None:
    for path in _written_paths(lines):
        images.add(_locate(path, folder))


def add_list(images: ImageSetBuilder, path: str) -> None:
    lines, folder = read_text(Path(path)).split("\n"), os.path.dirname(path)
    add_lines(images, lines, folder)
    written = list(_written_paths(lines))
    if written and not any(_names_an_image(text, folder) for text in written):
        raise UserError(
            f"No line of {path} is the path of an image; the first is `{written[0][:80]}`. A list has one "
            "path on each line, from the list's folder, with its extension. Labels need a .csv table."
        )


def _table(path: str, text: str, columns: Columns) -> Table:
    def known(cells: Sequence[str]) -> int:
        if any(map(is_image, cells)) or not columns.candidates("path", cells):
            return 0
        return 1 + sum(bool(columns.candidates(role, cells)) for role in COLUMNS)

    return Table(io.StringIO(text), path, known)


def _column_of_splits(table: Table, taken: Iterable[int | None]) -> int | None:
    """Such a column goes by many names (subset, set, usage), and its values give it away."""
    values: dict[int, set[str]] = {at: set() for at in set(range(len(table.header))) - set(taken)}
    for _, cells in table.rows() if values else ():
        for at, seen in values.items():
            if len(seen) < 10 and at < len(cells):
                seen.add(cells[at])
    found = [at for at, seen in values.items() if TRAIN in map(role_of, seen) and len(seen) < 10]
    if len(found) > 1:
        names = some(table.header[at] for at in found)
        raise UserError(f"{table.name} has several columns of splits ({names}). Choose with --split-column.")
    return found[0] if found else None


def add_table(images: ImageSetBuilder, path: str) -> None:
    text, folder = read_text(Path(path)), os.path.dirname(path)
    table = _table(path, text, images.columns)
    header, where = table.header, f"{path}, line {table.line}"
    places = {role: images.columns.place(role, header, where) for role in ("path", *COLUMNS)}
    if places["path"] is None or any(is_image(cell) for cells in table.above for cell in cells):
        raise UserError(
            f"{where}: the header has no `path` column, only: {some(header, 6) or 'nothing'}. The first row "
            "must name the columns. Say which one holds the images' paths with --path-column."
        )
    if places["split"] is None:
        places["split"] = _column_of_splits(_table(path, text, images.columns), places.values())
    used = {role: at for role, at in places.items() if at is not None}
    if renamed := [
        f"`{header[at]}` is the {role}" for role, at in used.items() if header[at].lower() != role
    ]:
        log.info(f"In {path}, {', '.join(renamed)}.")
    unused = [heading for at, heading in enumerate(header) if at not in used.values()]
    images.doubts += doubts_about(path, unused, "group" in used)
    first = len(images)
    for line, cells in table.rows():
        record = {role: cells[at] for role, at in used.items()}
        if not record["path"] or "\0" in record["path"]:
            raise UserError(f"{path}, line {line}: the path is missing. Fill it in, or remove the row.")
        if len(images) == first and not _names_an_image(record["path"], folder):
            raise UserError(
                f"{path}, line {line}: `{record['path']}` is not the path of an image. If the column "
                "holds IDs, add one with each file's path from the table's folder, with its extension."
            )
        split = record.get("split", "").lower()
        images.add(_locate(record["path"], folder), record.get("label"), split, record.get("group"))
