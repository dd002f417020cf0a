"""Examples for objects: each image's points, boxes or outlines, and the parts of it that were marked."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from dinocli.data.annotations.marks_file import is_marks_file
from dinocli.data.annotations.mask_files import MaskFile, MaskHistogram, blocks_of
from dinocli.data.annotations.mask_pairs import paired_masks
from dinocli.data.annotations.mask_set import photo_of
from dinocli.data.annotations.mask_values import (
    UNMARKED,
    as_classes,
    coding_of,
    is_background,
    numbers_objects,
)
from dinocli.data.annotations.matching import Tree
from dinocli.data.annotations.outlines import Drawing, Geometry, Photo, drawings_of, names_no_object
from dinocli.data.annotations.records import (
    Annotation,
    BoundingBox,
    LabelRaster,
    Marks,
    Point,
    Points,
    Polygon,
    RunLengths,
    Units,
    as_points,
)
from dinocli.data.image_set import ImageSet
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.options import DecodeOptions

UNNAMED = "object"
# Outlines are taken for objects if the marked images have so many of one class, on average and in all.
_MANY_IN_AN_IMAGE = 10
_MANY_IN_ALL = 30
_MASKS_LOOKED_AT = 16
Rings = list[Points]  # a polygon's outline, and then its holes


class Detail(IntEnum):
    """How much a mark tells of its object."""

    POINT = 0
    BOX = 1
    OUTLINE = 2


_DETAILS: dict[type, Detail] = {Point: Detail.POINT, BoundingBox: Detail.BOX}


class MarkedObject(NamedTuple):
    label: str
    detail: Detail
    polygons: list[Rings]  # a point's is a small circle


def bounds_of(polygons: Sequence[Rings]) -> Points:
    """Left, top, right and bottom."""
    points = np.concatenate([rings[0] for rings in polygons])
    return np.concatenate([points.min(0), points.max(0)])


@dataclass
class MarkedImage:
    size: tuple[int, int]
    objects: list[MarkedObject] = field(default_factory=list)
    ignored: list[Rings] = field(default_factory=list)  # places that are neither object nor background
    regions: list[Rings] = field(default_factory=list)  # if there are any, only they were marked
    is_from_a_viewer: bool = False  # QuPath or QGIS, where people mark a part of a huge image

    def boxes(self) -> Points:
        """[objects, 4], within the image. A point's has no size."""
        found = np.array([bounds_of(each.polygons) for each in self.objects]).reshape(-1, 2, 2)
        is_point = np.array([each.detail == Detail.POINT for each in self.objects], bool)
        found[is_point] = found[is_point].mean(1, keepdims=True)
        return np.asarray(found.clip(0, self.size).reshape(-1, 4))

    def upright(self, orientation: int) -> "MarkedImage":
        """As `raster.upright` turns pixels."""
        order = slice(None, None, -1 if orientation > 4 else 1)
        width, height = self.size[::-1] if orientation > 4 else self.size
        flips = np.array([orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)])

        def turned(polygons: list[Rings]) -> list[Rings]:
            return [
                [np.where(flips, (width, height) - ring[:, order], ring[:, order]) for ring in rings]
                for rings in polygons
            ]

        objects = [each._replace(polygons=turned(each.polygons)) for each in self.objects]
        return replace(
            self,
            size=(width, height),
            objects=objects,
            ignored=turned(self.ignored),
            regions=turned(self.regions),
        )


def _rings(geometry: Geometry) -> Rings:
    coordinates = geometry["coordinates"]
    return list(map(as_points, coordinates if geometry["type"] == "Polygon" else [coordinates]))


def _from_drawing(drawing: Drawing, marks: Marks, numbers: dict[str, int]) -> MarkedImage:
    image = MarkedImage((drawing.width, drawing.height), regions=list(map(_rings, drawing.regions)))
    found: dict[object, MarkedObject] = {}
    on_image = ((drawing.bounds[:, :2] < image.size) & (drawing.bounds[:, 2:] > 0)).all(1)
    for place in np.flatnonzero(on_image).tolist():
        outline = drawing.outlines[place]
        record = marks.annotations[outline.record]
        is_a_layer = record.image.units in (Units.MAP, Units.QUPATH)
        image.is_from_a_viewer |= is_a_layer
        if record.is_crowd or numbers[outline.label] == UNMARKED:
            image.ignored.append(_rings(outline.geometry))
        elif numbers[outline.label]:
            detail = _DETAILS.get(type(record.shape), Detail.OUTLINE)
            # In COCO, the parts of a shape are one object. A viewer merges many objects into one shape.
            is_apart = is_a_layer or isinstance(record.shape, Point | LabelRaster)
            key = (outline.record, place if is_apart else None)
            own = found.setdefault(key, MarkedObject(outline.label, detail, []))
            own.polygons.append(_rings(outline.geometry))
    image.objects = list(found.values())
    return image


def _traced(file: MaskFile, table: dict[int, int] | None) -> Iterator[tuple[int, Rings]]:
    """Each connected area's value, or with a `table` its class."""
    from rasterio import Affine, features

    for box in blocks_of(file.width, file.height):
        values = file.read(box)
        values = values.astype(np.int32) if table is None else as_classes(values, table)
        for geometry, value in features.shapes(values, values != 0, 8, Affine.translation(*box[:2])):
            yield int(value), _rings(geometry)


def _from_masks(rasters: Sequence[LabelRaster], decoding: DecodeOptions) -> list[MarkedImage]:
    if any(raster.covers_a_map for raster in rasters):
        raise UserError(f"{rasters[0].path} is a map of classes. For objects, give a mask for each image.")
    histograms = [MaskHistogram.of(MaskFile(each.path, decoding, each.page)) for each in rasters]
    where = rasters[0].path.parent
    coding = None if numbers_objects(histograms, where, is_asked=True) else coding_of(histograms, where, None)
    images = []
    for row, raster in enumerate(rasters):
        file = MaskFile(raster.path, decoding, raster.page)
        image = MarkedImage((file.width, file.height))
        parts: dict[int, list[Rings]] = defaultdict(list)
        for value, rings in _traced(file, coding.tables[row] if coding else None):
            if value < 0 or (coding and value == UNMARKED):
                image.ignored.append(rings)
            elif coding:
                image.objects.append(
                    MarkedObject(coding.names.get(value, str(value)), Detail.OUTLINE, [rings])
                )
            else:
                parts[value].append(rings)
        image.objects += [MarkedObject(UNNAMED, Detail.OUTLINE, each) for each in parts.values()]
        images.append(image)
    return images


def _fitted(marked: list[MarkedImage], photos: list[Photo], marks: Sequence[Marks]) -> list[MarkedImage]:
    """Some tools ignore a photo's orientation. One image whose marks fit only so tells that of all."""
    pairs = list(zip(marked, photos, strict=True))
    if any(photo.fits_only_as_stored(each.size) for each, photo in pairs):
        log.info("The marks fit the photos as those are stored, so they are turned upright with them.")
        turned = (each.upright(photo.orientation) for each, photo in pairs)
        marked = [
            new if new.size == photo.size else old for new, (old, photo) in zip(turned, pairs, strict=True)
        ]
    for each, photo, own in zip(marked, photos, marks, strict=True):
        photo.check_size(each.size, own.file)
    return marked


@dataclass(frozen=True)
class ObjectSet:
    images: ImageSet
    marked: list[MarkedImage]
    names: list[str]  # of the classes
    detail: Detail  # the most that any mark has

    @classmethod
    def read(cls, images: ImageSet, decoding: DecodeOptions) -> "ObjectSet":
        marks = images.masks
        assert marks is not None
        photos = [photo_of(images, row, decoding) for row in range(len(images))]
        rasters = [each.mask for each in marks if each.mask]
        numbers: dict[str, int] = {}
        if len(rasters) == len(marks):
            marked = _from_masks(rasters, decoding)
        elif rasters:
            raise UserError(
                f"Some images have masks, such as {rasters[0].path}, and others shapes. Give one kind."
            )
        else:
            drawings, numbers = drawings_of(marks, photos, decoding)
            marked = [_from_drawing(*pair, numbers) for pair in zip(drawings, marks, strict=True)]
        marked = _fitted(marked, photos, marks)
        objects = [each for image in marked for each in image.objects]
        names = sorted({each.label for each in objects}, key=lambda name: (numbers.get(name, 0), name))
        return cls(images, marked, names, max((each.detail for each in objects), default=Detail.POINT))

    def in_words(self) -> str:
        counts = Counter(each.label for image in self.marked for each in image.objects)
        details = Counter(each.detail for image in self.marked for each in image.objects)
        kinds = ("point", "points"), ("box", "boxes"), ("outline", "outlines")
        marks = " and ".join(counted(details[each], *kinds[each]) for each in sorted(details))
        listed = abbreviate((f"{name} {counts[name]:,}" for name in self.names), 12)
        return f"Objects in the examples, from {marks}: {listed}."


def _are_separate(records: Sequence[tuple[object, Annotation]], are_from_a_page: bool) -> bool:
    """Whether outlines are many small things. A map's, and any beside `background`, sample their classes."""
    if any(each.image.units is Units.MAP or is_background(each.label or "") for _, each in records):
        return False
    outlines = [
        (image, each.label)
        for image, each in records
        if isinstance(each.shape, Polygon | RunLengths) and not names_no_object(each.label)
    ]
    most = max(Counter(label for _, label in outlines).values(), default=0)
    return (
        most >= 1
        if are_from_a_page
        else most >= max(_MANY_IN_ALL, _MANY_IN_AN_IMAGE * len({image for image, _ in outlines}))
    )


def marks_objects(source: str, decoding: DecodeOptions) -> bool:
    """Whether a set has points, boxes, numbered masks, or many separate outlines."""
    tree = Tree(source)
    if masks := paired_masks(tree).matched().marks:
        rasters = [each.mask for each in masks.values() if each.mask and not each.mask.covers_a_map]
        sample = rasters[:: 1 + len(rasters) // _MASKS_LOOKED_AT]
        histograms = [MaskHistogram.of(MaskFile(each.path, decoding, each.page)) for each in sample]
        return bool(sample) and numbers_objects(histograms, sample[0].path.parent)
    files = list(tree.annotation_files())
    records = [((file.path, each.image.names), each) for file in files for each in file.annotations()]
    if any(
        isinstance(each.shape, Point | BoundingBox) and not names_no_object(each.label) for _, each in records
    ):
        return True
    return _are_separate(records, any(is_marks_file(str(file.path)) for file in files))
