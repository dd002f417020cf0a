"""Reading lists of paths and label tables."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from dinocli.data.sources.column_roles import column_roles
from dinocli.data.sources.columns import Columns
from dinocli.data.sources.file_names import is_clutter, is_image, original_of
from dinocli.data.sources.frames import file_in
from dinocli.data.sources.image_set import COLUMNS, ImageSetBuilder
from dinocli.data.sources.not_data import may_hold_masks
from dinocli.data.sources.places import Places, file_and_box, tile_name
from dinocli.data.sources.tables import Table
from dinocli.errors import UserError, some
from dinocli.files import read_text

_ROWS_TRIED = 100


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


def _folder_of_images(path: str, written: list[str], notices: list[str]) -> str:
    """The table's folder, or the one subfolder that holds its images if they are not there."""

    def hits(folder: str) -> int:
        return sum(os.path.isfile(file_in(_locate(each, folder))) for each in written)

    folder = os.path.dirname(path)
    if hits(folder):
        return folder
    names = (
        name
        for name in sorted(os.listdir(folder or "."))
        if not is_clutter(name) and not may_hold_masks(name)
    )
    below = {each: hits(each) for name in names if os.path.isdir(each := os.path.join(folder, name))}
    found = [each for each, count in below.items() if count == max(below.values()) > 0]
    if len(found) > 1:
        raise UserError(
            f"The images of {path} could be in any of {some(found)}. Move the table into the right one."
        )
    notices += [f"The images of {path} are in {each}." for each in found]
    return found[0] if found else folder


def add_table(images: ImageSetBuilder, path: str) -> None:
    text = read_text(Path(path))
    table = _table(path, text, images.columns)
    header, where = table.header, f"{path}, line {table.line}"
    places = {role: images.columns.place(role, header, where) for role in ("path", *COLUMNS)}
    if (paths := places["path"]) is None or any(is_image(cell) for cells in table.above for cell in cells):
        raise UserError(
            f"{where}: the header has no `path` column, only: {some(header, 6) or 'nothing'}. The first row "
            "must name the columns. Say which one holds the images' paths with --path-column."
        )

    def rows() -> Iterator[list[str]]:
        return (cells for _, cells in _table(path, text, images.columns).rows())

    named = {role: at for role, at in places.items() if at is not None}
    roles, first = column_roles(path, header, rows, named, images.findings), len(images)
    folder = _folder_of_images(
        path, [cells[paths] for cells in islice(rows(), _ROWS_TRIED)], images.findings.notices
    )
    for line, cells in table.rows():
        if not (written := cells[paths]) or "\0" in written:
            raise UserError(f"{path}, line {line}: the path is missing. Fill it in, or remove the row.")
        if len(images) == first and not _names_an_image(written, folder):
            raise UserError(
                f"{path}, line {line}: `{written}` is not the path of an image. If the column "
                "holds IDs, add one with each file's path from the table's folder, with its extension."
            )
        # Our own rows of tiles have a box, and these columns.
        tile = {"box", "error"} <= {*header} and Places.of([{"box": cells[header.index("box")]}])
        label, split, group = roles.read(cells)
        name = tile_name(_locate(written, folder), tile.box(0) if tile else None)
        images.add(name, label, split, group or original_of(written))
