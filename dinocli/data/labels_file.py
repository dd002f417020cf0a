"""The file that a page saves: its newest download, and the images that a person left out or kept."""

import glob
import os
import re
from pathlib import Path

from dinocli.data.annotations.marks_file import MarksFile, is_marks_file
from dinocli.data.image_set import COLUMNS, ImageSetBuilder
from dinocli.data.names import extension
from dinocli.data.tables import LEAVE_OUT, add_table, table_in
from dinocli.errors import UserError, log
from dinocli.options import Columns


def is_table(source: str) -> bool:
    return extension(source) in ("csv", "tsv") and os.path.isfile(source)


def listed_in(source: str, columns: Columns) -> ImageSetBuilder:
    add_table(images := ImageSetBuilder(columns), source)
    return images


def left_out_in(source: str, columns: Columns) -> dict[str, bool]:
    """By name: True for an image that a person left out, and False for one that they kept."""
    choices = listed_in(source, columns).findings.left_out if is_table(source) else {}
    return {name: is_out for name, (is_out, _) in choices.items()}


def has_no_labels(source: str, columns: Columns) -> bool:
    """As a page saves it before the first label. A table with no column of labels is a mistake."""
    if not is_table(source) or not columns.candidates("label", table_in(source, columns).header):
        return False
    return not listed_in(source, columns).build().labels.used


def holds_only_a_pages_columns(source: str) -> bool:
    table = table_in(source, Columns())
    return not table.above and {*table.header} <= {"path", *COLUMNS, LEAVE_OUT}


def _paths_in(source: str) -> set[str]:
    if is_marks_file(source):
        return {each.path for each in MarksFile.read(Path(source)).images}
    table = table_in(source, Columns())
    at = Columns().place("path", table.header, source) or 0
    return {cells[at] for _, cells in table.rows()}


def newest_download(source: str) -> str:
    """A browser does not replace `labels.csv`. It calls the next one `labels (1).csv`."""
    path = Path(source)
    if not (is_table(source) or is_marks_file(source)):
        return source
    numbered = re.compile(rf"{re.escape(path.stem)} ?\([0-9]+\)")
    alike = path.parent.glob(f"{glob.escape(path.stem)}*){path.suffix}")
    newest = max([path, *(each for each in alike if numbered.fullmatch(each.stem))], key=os.path.getmtime)
    if newest == path or newest.read_bytes() == path.read_bytes():
        return source
    is_a_pages = is_marks_file(source) or holds_only_a_pages_columns(source)
    if not (is_a_pages and _paths_in(source) <= _paths_in(str(newest))):
        raise UserError(
            f"{newest} was saved after {source}, and lacks some of what that holds. Join them, or move away "
            "the one that you do not want."
        )
    log.info(f"Using {newest}, which was saved after {source} and has all of its images.")
    return str(newest)
