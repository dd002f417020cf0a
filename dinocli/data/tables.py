"""Reading lists and tables of images, and telling which column is which."""

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from dinocli.data.image_set import (
    COLUMNS,
    Annotation,
    Findings,
    ImageSetBuilder,
    Places,
    file_and_box,
    tile_name,
)
from dinocli.data.label_values import NO_TAG, TAG_SEPARATOR
from dinocli.data.names import (
    TEST,
    TRAIN,
    VALIDATION,
    is_clutter,
    is_image,
    may_hold_masks,
    original_of,
    role_of,
    truth_of,
    words_of,
)
from dinocli.data.shards import archive_in
from dinocli.data.stacks import file_in
from dinocli.errors import UserError, abbreviate
from dinocli.files import read_text
from dinocli.options import Columns, is_subject, plain_name

LEAVE_OUT = "leave_out"  # a column of yes and no, which a page writes
_DELIMITERS = ",;\t|"
_LINES_ABOVE_A_HEADER = 30
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_NUMBER = re.compile(r"[-+]?[0-9.]+")


def guard_cell(text: str) -> str:
    """Keep a spreadsheet from running text as a formula. `unguard_cell` undoes it."""
    return "'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unguard_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:  # the wrong delimiter can make one cell of a long line
        return []


class Table:
    """The header is the early line with the most `known` names, so a title above it does no harm."""

    def __init__(self, lines: Iterable[str], name: str, known: Callable[[Sequence[str]], int]) -> None:
        lines = iter(lines)
        early = list(islice(lines, _LINES_ABOVE_A_HEADER)) or [""]

        def fitness(choice: tuple[int, str]) -> tuple[int, bool, int, int]:
            cells = _cells(early[choice[0]], choice[1])
            return known(cells), sum(map(bool, cells)) > 1, -choice[0], len(cells)

        at, self.delimiter = max(
            ((at, mark) for at in range(len(early)) for mark in _DELIMITERS), key=fitness
        )
        self.name = name
        self.line = at + 1
        self.header = _cells(early[at], self.delimiter)
        self.above = [_cells(line, self.delimiter) for line in early[:at]]
        self._rest = chain(early[at + 1 :], lines)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row that holds something, with its line number, as long as the header."""
        reader = csv.reader(self._rest, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        width = max((at + 1 for at, heading in enumerate(self.header) if heading), default=0)
        header = [heading.lower() for heading in self.header[:width]]
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells[width:]):
                    raise UserError(
                        f"{self.name}, line {self.line + reader.line_num}: there are more cells than "
                        f"columns. Put quotes round any text that holds {self.delimiter!r}."
                    )
                if any(cells) and [cell.lower() for cell in cells[:width]] != header:
                    padding = [""] * (width - len(row))
                    yield self.line + reader.line_num, [*map(unguard_cell, cells), *padding]
        except csv.Error as error:
            line = self.line + reader.line_num
            raise UserError(f"{self.name}, line {line}: this is not a valid table ({error}).") from error


_MOST_SPLITS = 10
_FLAG_WORDS = {"is", "in", "for", "image", "set", "split"}
Rows = Callable[[], Iterable[Sequence[str]]]


@dataclass(frozen=True)
class ColumnRoles:
    places: dict[str, int]  # of the columns that hold a label, a split or a group as text
    one_hot: dict[int, str]  # each column's class or tag
    flags: dict[int, str]  # each column's split
    has_tags: bool  # some rows tick several of `one_hot`

    def read(self, cells: Sequence[str]) -> tuple[Annotation, Annotation, Annotation]:
        """A row's label, split and group."""
        found = {role: cells[at] for role, at in self.places.items()}
        label = self._ticked(cells) if self.one_hot else found.get("label")
        split = self._flagged(cells) if self.flags else found.get("split", "").lower()
        return label, split, found.get("group")

    def _ticked(self, cells: Sequence[str]) -> Annotation:
        """Among tags, a row of zeros has no tag, and a row of empty cells has no label."""
        if ticked := [name for at, name in self.one_hot.items() if truth_of(cells[at])]:
            return TAG_SEPARATOR.join(ticked)
        return NO_TAG if self.has_tags and any(cells[at] for at in self.one_hot) else None

    def _flagged(self, cells: Sequence[str]) -> str:
        """The split that a row's flags give. With none set, it is the split that has no column."""
        ticked = {role for at, role in self.flags.items() if truth_of(cells[at])}
        if ticked:
            return next(role for role in (TEST, VALIDATION, TRAIN) if role in ticked)
        if TRAIN not in self.flags.values():
            return TRAIN
        return TEST if len(self.flags) == 1 else "unused"


def _values(rows: Rows, places: Iterable[int]) -> dict[int, Counter[str]]:
    """Count the values of the columns that have only a few."""
    values = {at: Counter[str]() for at in places}
    for cells in rows():
        for at in list(values):
            values[at][cells[at] if at < len(cells) else ""] += 1
            if len(values[at]) >= _MOST_SPLITS:
                del values[at]
        if not values:
            break
    return values


def _flag_role(heading: str, values: Counter[str]) -> str | None:
    words = [word for word in words_of(re.sub(r"(?i)^is", "is ", heading)) if word not in _FLAG_WORDS]
    ticked = sum(count for value, count in values.items() if truth_of(value))
    if words == ["valid"] and 2 * ticked >= values.total():  # so it says which rows are sound
        return None
    return role_of(words[0]) if len(words) == 1 else None


def _holds_splits(values: Counter[str]) -> bool:
    roles = {role_of(value) for value in values if value}
    return TRAIN in roles or (bool(roles) and None not in roles)


def column_roles(
    source: str, header: Sequence[str], rows: Rows, named: dict[str, int], findings: Findings
) -> ColumnRoles:
    """`named` has the columns that were found by their names, or given."""
    places = dict(named)
    unused = [
        at for at, name in enumerate(header) if name not in ("", LEAVE_OUT) and at not in named.values()
    ]
    values = _values(rows, [*unused, *(at for role, at in named.items() if role == "split")])
    binary = [
        at
        for at, seen in values.items()
        if any(seen) and all(truth_of(each) is not None for each in seen if each)
    ]
    flags = {at: role for at in binary if (role := _flag_role(header[at], values[at]))}

    # A bare `train` among other such columns is a class.
    one_hot = {at: header[at] for at in binary if at in unused and (at not in flags or role_of(header[at]))}
    if "label" in places or len(one_hot) < 2 or one_hot.keys() <= flags.keys():
        one_hot = {}
    has_tags = bool(one_hot) and any(sum(bool(truth_of(cells[at])) for at in one_hot) > 1 for cells in rows())
    flags = {at: role for at, role in flags.items() if at not in one_hot and places.get("split", at) == at}

    if flags:
        places.pop("split", None)
    elif "split" not in places:
        found = [at for at, seen in values.items() if _holds_splits(seen)]
        if len(found) > 1:
            names = abbreviate(header[at] for at in found)
            raise UserError(f"{source} has several columns of splits ({names}). Choose with --split-column.")
        if found:
            places["split"] = found[0]
        findings.warnings += [
            f"The column `{header[at]}` of {source} is not used. For splits, it must say train, val or test."
            for at in unused
            if not found and plain_name(header[at]) in ("subset", "partition")
        ]
    subjects = [header[at] for at in unused if is_subject(header[at])]
    if "group" not in places and subjects:
        findings.unclear_groups.append(
            f"Several columns of {source} could say which images belong together "
            f"({abbreviate(subjects, 6)}). Name "
            "the widest, such as the patient, with --group-column (data.group_column)."
        )

    said = [f"`{header[at]}` is the {role}" for role, at in places.items() if header[at].lower() != role]
    said += [f"`{header[at]}` marks the {role} split" for at, role in flags.items()]
    if one_hot:
        said.append(
            f"the columns {abbreviate(one_hot.values(), 8)} are the {'tags' if has_tags else 'classes'}"
        )
    findings.notices += [f"In {source}, {', '.join(said)}."] if said else []
    return ColumnRoles(places, one_hot, flags, has_tags)


_ROWS_TRIED = 100


def _locate(written: str, folder: str) -> str:
    """A listed path, which may have been written on Windows."""
    path = os.path.join(folder, os.path.expanduser(written))
    return path.replace("\\", "/") if "\\" in path and not os.path.exists(path) else path


def _holder_of(name: str) -> str:
    """The file on disk in which an image of this name would be."""
    archive = archive_in(name)
    return archive if archive and os.path.isfile(archive) else file_in(name)


def _names_an_image(written: str, folder: str) -> bool:
    return is_image(file_and_box(written)[0]) or os.path.isfile(_holder_of(_locate(written, folder)))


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
    lines = read_text(Path(path)).split("\n")
    folder = os.path.dirname(path)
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


def table_in(path: str, columns: Columns) -> Table:
    return _table(path, read_text(Path(path)), columns)


def _folder_of_images(path: str, written: list[str], notices: list[str]) -> str:
    """The table's folder. If its images are not there, the one subfolder or the working folder that has them.

    A browser saves a page's table among its downloads.
    """

    def hits(folder: str) -> int:
        return sum(os.path.isfile(_holder_of(_locate(each, folder))) for each in written)

    folder = os.path.dirname(path)
    if hits(folder) or not written:
        return folder
    names = (
        name
        for name in sorted(os.listdir(folder or "."))
        if not is_clutter(name) and not may_hold_masks(name)
    )
    below = {each: hits(each) for name in names if os.path.isdir(each := os.path.join(folder, name))}
    if not os.path.samefile(folder or ".", ".") and not any(os.path.samefile(each, ".") for each in below):
        below["."] = hits(".")
    found = [each for each, count in below.items() if count == max(below.values()) > 0]
    if len(found) > 1:
        raise UserError(
            f"The images of {path} could be in any of {abbreviate(found)}. Move the table into the right one."
        )
    notices += [
        f"The images of {path} are in {'the working folder' if each == '.' else each}." for each in found
    ]
    return folder if not found else "" if found == ["."] else found[0]


def add_table(images: ImageSetBuilder, path: str) -> None:
    text = read_text(Path(path))
    table = _table(path, text, images.columns)
    header = table.header
    where = f"{path}, line {table.line}"
    places = {role: images.columns.place(role, header, where) for role in ("path", *COLUMNS)}
    if (paths := places["path"]) is None or any(is_image(cell) for cells in table.above for cell in cells):
        raise UserError(
            f"{where}: the header has no `path` column, only: {abbreviate(header, 6) or 'nothing'}. The "
            "first row "
            "must name the columns. Say which one holds the images' paths with --path-column."
        )

    def rows() -> Iterator[list[str]]:
        return (cells for _, cells in _table(path, text, images.columns).rows())

    named = {role: at for role, at in places.items() if at is not None}
    roles = column_roles(path, header, rows, named, images.findings)
    first = len(images)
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
        if LEAVE_OUT in header and (cell := cells[header.index(LEAVE_OUT)]):
            if (is_left_out := truth_of(cell)) is None:
                raise UserError(f"{path}, line {line}: `{LEAVE_OUT}` is yes, no or empty, not `{cell}`.")
            images.findings.left_out[name] = is_left_out, (label, split, group)
            if is_left_out:
                continue
        images.add(name, label, split, group or original_of(written))
