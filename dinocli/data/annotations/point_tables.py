"""Reading points from a table: `path,x,y,label`, or the results that ImageJ saves."""

import re
from collections.abc import Iterator
from pathlib import Path

from dinocli.data.annotations.records import (
    SIDES,
    Annotation,
    BoundingBox,
    Canvas,
    Point,
    Shape,
    Units,
    as_points,
    corners,
)
from dinocli.data.annotations.schemas import Number, Schema, Whole
from dinocli.data.tables import Table
from dinocli.files import read_text
from dinocli.options import Columns, plain_name

_IMAGEJ_CLASSES = ("type", "counter")  # of the Cell Counter, and of the multi-point tool
_IMAGE_IN_A_LABEL = re.compile(r"(.+?\.\w{2,4})(?::.*)?")  # ImageJ adds the name of the selection


class _Row(Schema):
    x: Number
    y: Number
    left: Number | None = None
    top: Number | None = None
    right: Number | None = None
    bottom: Number | None = None
    slice: Whole = 1

    def shape(self) -> Shape:
        sides = [value for side in SIDES if (value := getattr(self, side)) is not None]
        return BoundingBox([corners(*sides)]) if len(sides) == 4 else Point([as_points([self.x, self.y])])


def _parsed(cells: dict[str, str], line: int, has_decimal_commas: bool) -> _Row:
    numbers = {name: cells[name] for name in _Row.model_fields if cells.get(name)}
    try:
        return _Row.model_validate(
            {name: text.replace(",", ".") if has_decimal_commas else text for name, text in numbers.items()}
        )
    except ValueError as error:
        raise ValueError(f"line {line} lacks a number for x or y, or has text in place of one") from error


def read_points(path: Path) -> Iterator[Annotation]:
    """A row with no x and no y says that its image has no object.

    A table that lists each image once is passed over: its x and y say where whole images were taken.
    """
    lines = read_text(path).splitlines(keepends=True)
    table = Table(lines, str(path), lambda cells: len({"x", "y"} & {*map(plain_name, cells)}))
    names = list(map(plain_name, table.header))
    rows = list(table.rows())
    image_at, label_at = (Columns().place(role, table.header, str(path)) for role in ("path", "label"))
    is_imagejs = image_at is None and "X" in table.header
    if is_imagejs and "Label" in table.header:
        image_at = table.header.index("Label")
        label_at = None
    elif image_at is not None and len({cells[image_at] for _, cells in rows}) == len(rows):
        return
    if is_imagejs and label_at is None:
        label_at = next((names.index(name) for name in _IMAGEJ_CLASSES if name in names), None)
    # The Cell Counter writes pixels, and Measure the image's own units.
    image = Canvas(units=Units.IMAGEJ if is_imagejs and "type" not in names else Units.PIXELS)
    has_slices = (
        is_imagejs and "slice" in names and any(cells[names.index("slice")] > "1" for _, cells in rows)
    )
    if image_at is None and not has_slices:
        yield Annotation(image)
    for line, cells in rows:
        if image_at is not None:
            found = _IMAGE_IN_A_LABEL.fullmatch(cells[image_at]) if is_imagejs else None
            image = image._replace(names=(found[1] if found else cells[image_at],))
        named = dict(zip(names, cells, strict=False))
        if not (named.get("x") or named.get("y")):
            yield Annotation(image)
            continue
        row = _parsed(named, line, table.delimiter != ",")
        canvas = image._replace(frame=row.slice - 1) if has_slices else image
        yield Annotation(canvas, None if label_at is None else cells[label_at] or None, row.shape())
