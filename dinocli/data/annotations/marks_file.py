"""The file that the marking page saves: points, boxes, outlines and strokes on images or tiles."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import Field

from dinocli.data.annotations.records import (
    Annotation,
    BoundingBox,
    Canvas,
    Point,
    Polygon,
    Shape,
    Stroke,
    as_points,
    corners,
)
from dinocli.data.annotations.schemas import Number, Schema, Side, Whole, parsing
from dinocli.data.stacks import file_and_frame, file_in
from dinocli.files import check_version, read_text
from dinocli.options import plain_name

VERSION = 1
REGION = "Region*"  # QuPath's name for a frame around a place to work in


class SavedMark(Schema):
    label: str
    kind: Literal["point", "box", "outline", "stroke"]
    points: list[tuple[Number, Number]] = Field(min_length=1)  # in the file's pixels; a box has two corners
    width: Number | None = None  # of a stroke

    def shape(self) -> Shape:
        points = as_points(self.points)
        if self.kind == "box":
            return BoundingBox([corners(*points.min(0), *points.max(0))])
        if self.kind == "stroke":
            return Stroke([points], self.width or 1)
        return Point([points]) if self.kind == "point" else Polygon([points])


class SavedImage(Schema):
    path: str  # from the file's own folder
    size: tuple[Side, Side]  # of the whole image
    box: tuple[Whole, Whole, Whole, Whole]  # the part that was shown
    marks: list[SavedMark] | None  # None if it is no longer an example

    def place(self, file: Path) -> str:
        """The path from the working folder. The file may still lie among the browser's downloads."""
        beside = os.path.normpath(file.parent / self.path)
        return (
            self.path
            if not os.path.exists(file_in(beside)) and os.path.exists(file_in(self.path))
            else beside
        )


class MarksFile(Schema):
    dino_marks: Whole
    images: list[SavedImage]

    @classmethod
    def read(cls, path: Path) -> "MarksFile":
        with parsing(path):
            content = cls.model_validate_json(read_text(path))
        check_version(path, content.dino_marks, VERSION)
        return content


def is_marks_file(source: str) -> bool:
    if not (source.lower().endswith(".json") and os.path.isfile(source)):
        return False
    with open(source, "rb") as file:
        return b'"dino_marks"' in file.read(64)


def read_marks(path: Path) -> Iterator[Annotation]:
    """Strokes alone, or with some of background, are samples of classes. The rest is then unmarked."""
    images = [each for each in MarksFile.read(path).images if each.marks is not None]
    marks = [mark for image in images for mark in image.marks or ()]
    strokes = [plain_name(each.label) for each in marks if each.kind == "stroke"]
    are_samples = bool(strokes) and (len(strokes) == len(marks) or "background" in strokes)
    if are_samples and any(each.kind in ("point", "box") for each in marks):
        raise ValueError(
            "strokes of background are for masks, and points and boxes for objects. Erase one kind"
        )
    for image in images:
        name, frame = file_and_frame(image.place(path))
        canvas = Canvas((os.path.relpath(name, path.parent),), image.size, frame=frame)
        yield Annotation(canvas)
        if image.box != (0, 0, *image.size):
            yield Annotation(canvas, REGION, Polygon([corners(*image.box)]))
        if are_samples:
            yield Annotation(canvas, "ignore", Polygon([corners(0, 0, *image.size)]), z_order=-1)
        for place, mark in enumerate(image.marks or ()):
            yield Annotation(canvas, mark.label, mark.shape(), z_order=place)
