"""The page on which people mark places in images, or correct guesses: one file, with no server."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dinocli.data.annotations.marks_file import REGION, VERSION, MarksFile, is_marks_file
from dinocli.data.annotations.object_set import Detail, MarkedImage, ObjectSet, Rings, bounds_of
from dinocli.data.annotations.records import SIDES
from dinocli.data.decode.decoding import DecodeIssues, as_pixels, open_scene, reading
from dinocli.data.image_set import Box, ImageSet, file_and_box
from dinocli.data.labels_file import newest_download
from dinocli.embedding.kept import digest
from dinocli.embedding.rows import Row
from dinocli.errors import UserError, abbreviate, log
from dinocli.files import Output
from dinocli.options import DecodeOptions, ProgressBar
from dinocli.reports.sheets import as_picture, data_uri, default_bands, scaled, template

MOST_GUESSED = 30
ANYWHERE = (0, 0, 2**31, 2**31)  # stands for the box of a whole image
_FILE = "marks.json"
_LONGEST_SIDE = 3072
_PIXELS_ON_A_PAGE = 80_000_000  # about 20 MB


class Field(NamedTuple):
    """An image to mark, or a part of one."""

    images: ImageSet
    row: int
    size: Sequence[int]  # of the whole image
    box: Box
    guesses: Sequence[Row] = ()


def fields_of(images: ImageSet, rows: Sequence[int], decoding: DecodeOptions) -> list[Field]:
    """Of whole images or of tiles."""
    fields = []
    for row in rows:
        if tiles := images.tiles:
            file = images.file_of(row)
            fields.append(Field(tiles.cut.whole, file, tiles.cut.sizes[file].tolist(), tiles.places.box(row)))
            continue
        with reading("", DecodeIssues()):  # it was named when it was embedded
            scene = open_scene(images, row, decoding)
            fields.append(Field(images, row, (scene.width, scene.height), (0, 0, scene.width, scene.height)))
    return fields


def picture_of(
    images: ImageSet, row: int, box: Box, decoding: DecodeOptions, longest: int
) -> Image.Image | None:
    """That part of an image, no larger than `longest`. None if it cannot be read."""
    with reading("", issues := DecodeIssues()):
        side = max(box[2] - box[0], box[3] - box[1])
        raster = open_scene(images, row, decoding).read(tuple(box), min(longest / side, 1))  # type: ignore[arg-type]
        pixels = as_pixels(raster, "", decoding, issues)
        return scaled(as_picture(pixels, default_bands(pixels.shape[2])), min(longest, side))
    return None


def as_mark(found: Row) -> Row:
    """A found object, as the page holds it."""
    mark = {"label": found["class"], "kind": "point", "points": [[found["x"], found["y"]]]}
    if "outline" in found:
        return mark | {"kind": "outline", "points": found["outline"][:-1]}
    if "left" in found:
        return mark | {"kind": "box", "points": np.reshape([found[side] for side in SIDES], (2, 2)).tolist()}
    return mark


def _outline(label: str, polygons: Sequence[Rings]) -> Row:
    """Of an object in several parts, the page keeps the largest."""
    rings = max(polygons, key=lambda rings: np.ptp(rings[0], axis=0).prod())
    return {"label": label, "kind": "outline", "points": rings[0].round(2).tolist()}


def _marks_of(image: MarkedImage) -> list[Row]:
    marks = []
    for each in image.objects:
        ends = bounds_of(each.polygons).reshape(2, 2)
        kind, points = (
            ("point", ends.mean(0, keepdims=True)) if each.detail == Detail.POINT else ("box", ends)
        )
        plain = {"label": each.label, "kind": kind, "points": points.round(2).tolist()}
        marks.append(_outline(each.label, each.polygons) if each.detail == Detail.OUTLINE else plain)
    marks += [_outline("ignore", [rings]) for rings in image.ignored]
    return marks + [_outline(REGION, [rings]) for rings in image.regions]


def saved_in(file: str) -> list[Row]:
    """The images of a file that the page saved, with paths from the working folder."""
    return [
        each.model_dump() | {"path": each.place(Path(file))} for each in MarksFile.read(Path(file)).images
    ]


def marked_in(examples: ObjectSet, source: str | None) -> list[Row]:
    """Examples of any format, as the page saves them. So one file holds the old marks and the new."""
    if source and is_marks_file(source):
        return saved_in(source)
    return [
        {
            "path": examples.images.path(row),
            "size": each.size,
            "box": (0, 0, *each.size),
            "marks": _marks_of(each),
        }
        for row, each in enumerate(examples.marked)
    ]


@dataclass
class MarkingPage:
    title: str
    lines: Sequence[str]
    classes: Sequence[str]
    earlier: list[Row]  # the examples, which Save writes again
    fields: list[Field] = field(default_factory=list)
    tool: str = "point"  # unless the marks so far are of another kind

    def __post_init__(self) -> None:
        self._taken: dict[str, list[Sequence[int]]] = defaultdict(list)
        for each in self.earlier:
            if each["marks"] is not None:
                self._boxes_in(each["path"]).append(each["box"])

    def _boxes_in(self, name: str) -> list[Sequence[int]]:
        return self._taken[os.path.realpath(file_and_box(name)[0])]

    def covers(self, name: str, box: Sequence[int]) -> bool:
        """Whether an example or a field has a part of that place already."""
        others = self._boxes_in(name)
        return any((np.minimum(box[2:], each[2:]) > np.maximum(box[:2], each[:2])).all() for each in others)

    def add(self, shown: Field) -> None:
        self.fields.append(shown)
        self._boxes_in(shown.images.path(shown.row)).append(shown.box)

    def write(self, out: Output, decoding: DecodeOptions, progress: ProgressBar) -> None:
        folder = out.path.parent.resolve()
        # Save's file is either new, or one whose marks it writes again in full.
        names = chain([_FILE], (f"{out.path.stem}-marks-{number}.json" for number in count(2)))
        name = next(
            each for each in names if not os.path.lexists(folder / each) or is_marks_file(str(folder / each))
        )
        beside = newest_download(str(folder / name)) if (folder / name).exists() else None

        def keyed(image: Row) -> Row:
            return image | {"path": Path(os.path.relpath(file_and_box(image["path"])[0], folder)).as_posix()}

        earlier = [*map(keyed, self.earlier), *map(keyed, saved_in(beside) if beside else ())]
        if not self.fields:
            raise UserError("Every image is an example already, so the page would be empty.")
        longest = min(_LONGEST_SIDE, math.isqrt(_PIXELS_ON_A_PAGE // max(len(self.fields), 1)))
        shown = []
        missing = []
        with progress("Drawing the page", len(self.fields)) as advance:
            for images, row, size, box, guesses in self.fields:
                path = images.path(row)
                if picture := picture_of(images, row, box, decoding, longest):
                    own = {"path": path, "size": size, "box": box, "marks": guesses}
                    shown.append(keyed(own) | {"picture": data_uri(picture)})
                else:
                    missing.append(path)
                advance(1)
        if missing and not shown:
            raise UserError(f"The page needs the images, and cannot read {abbreviate(missing)}.")
        if missing:
            log.warning(f"The page lacks {abbreviate(missing)}, which cannot be read.")
        data: dict[str, Any] = {
            "version": VERSION,
            "file": name,
            "id": digest([str(folder), name]),  # the browser keeps the work of all its pages under this
            # Work that was saved before this time is in `earlier`, or was deleted on purpose.
            "since": 1000 * (os.path.getmtime(beside) if beside else time.time()),
            "classes": self.classes,
            "tool": self.tool,
            "earlier": earlier,
            "fields": shown,
        }
        text = template("marking.html.jinja").render(title=self.title, lines=self.lines, data=data)
        out.staged.write_text(text, encoding="utf-8")
