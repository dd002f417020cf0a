"""Putting the shapes of any format into an image's pixels, naming their classes, and drawing them."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from dinocli.data.annotations.marks_file import REGION
from dinocli.data.annotations.mask_files import MaskFile, blocks_of
from dinocli.data.annotations.mask_values import BACKGROUND, UNMARKED
from dinocli.data.annotations.records import (
    Annotation,
    BoundingBox,
    LabelRaster,
    Marks,
    Point,
    Points,
    Polygon,
    RunLengths,
    Stroke,
    Units,
    Vector,
    corners,
    ellipse,
)
from dinocli.data.annotations.schemas import parsing
from dinocli.data.decode.raster import Values
from dinocli.data.image_set import Box, Georeference
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.options import DecodeOptions, plain_name

Geometry = dict[str, Any]  # as in GeoJSON
# As `plain_name` spells them. QuPath trains on Ignore* as what is not wanted, and LabelMe skips __ignore__.
_SPECIAL_NAMES = {BACKGROUND: 0, "ignore*": 0, "ignore": UNMARKED}
_REGION = plain_name(REGION)
_FURTHEST_POINT = 2**30  # the rasteriser counts in 32 bits
_POINT_RADIUS = 5  # as LabelMe's own export draws it


def names_no_object(label: str | None) -> bool:
    return plain_name(label or "") in (*_SPECIAL_NAMES, _REGION)


class Photo(NamedTuple):
    """What an image's header says."""

    name: str
    size: tuple[int, int] | None  # width and height when upright; None if it cannot be read
    orientation: int = 1
    place: Georeference | None = None
    origin: tuple[int, int] = (0, 0)  # of a slide's scanned part
    resolution: tuple[float, float] = (1, 1)  # pixels in one of ImageJ's units

    def fits_only_as_stored(self, size: tuple[int, int]) -> bool:
        return bool(self.size and self.orientation > 4 and size == self.size[::-1] != self.size)

    def check_size(self, size: tuple[int, int], file: object, may_be_turned: bool = False) -> None:
        if self.size and size not in (self.size, self.size[::-1] if may_be_turned else None):
            raise UserError(
                f"The mask in {file} is {size[0]:,} × {size[1]:,} pixels, and {self.name} is "
                f"{self.size[0]:,} × {self.size[1]:,}. They must be the same."
            )


class Outline(NamedTuple):
    label: str
    geometry: Geometry
    z_order: int = 0
    record: int = 0  # its place among the image's annotations

    def area(self) -> float:
        """With its holes. A line has none."""
        if self.geometry["type"] != "Polygon":
            return 0
        ring = np.array(self.geometry["coordinates"][0], float)
        return abs(float(ring[:-1, 0] @ ring[1:, 1] - ring[1:, 0] @ ring[:-1, 1])) / 2


@dataclass
class Drawing:
    """One image's outlines. Within a layer they are drawn from the largest down, so that all show."""

    width: int
    height: int
    outlines: list[Outline] = field(default_factory=list)
    regions: list[Geometry] = field(default_factory=list)  # frames around the places that were worked in

    @cached_property
    def bounds(self) -> Values:
        from rasterio.features import bounds

        return np.array([bounds(each.geometry) for each in self.outlines], float).reshape(-1, 4)

    def unmark_all_but_regions(self) -> None:
        self.outlines += [Outline(BACKGROUND, each, -2) for each in self.regions]
        self.outlines.append(Outline("ignore", as_polygon(corners(0, 0, self.width, self.height)), -3))

    def read(self, box: Box, classes: Mapping[str, int]) -> Values:
        from rasterio import Affine, features

        values = np.zeros((box[3] - box[1], box[2] - box[0]), np.uint8)
        inside = [self.outlines[at] for at in np.flatnonzero(_touch(self.bounds, box))]
        inside.sort(key=lambda each: (each.z_order, -each.area()))
        if shapes := [(each.geometry, classes[each.label]) for each in inside]:
            features.rasterize(shapes, out=values, transform=Affine.translation(*box[:2]))
        return values


def _touch(bounds: Values, box: Sequence[float]) -> Values:
    return np.asarray(((bounds[:, :2] < box[2:]) & (bounds[:, 2:] >= box[:2])).all(1))


def as_polygon(*rings: Points) -> Geometry:
    return {"type": "Polygon", "coordinates": [[*ring.tolist(), ring[0].tolist()] for ring in rings]}


def _traced(bitmap: Values, left: int, top: int) -> Iterator[Geometry]:
    from rasterio import Affine, features

    rows, columns = (np.flatnonzero(bitmap.any(axis)) for axis in (1, 0))
    if len(rows):
        part = np.ascontiguousarray(bitmap[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1])
        corner = Affine.translation(left + int(columns[0]), top + int(rows[0]))
        yield from (
            geometry for geometry, _ in features.shapes(part.astype(np.uint8), part, transform=corner)
        )


def _stroke(path: Points, width: float) -> Iterator[Geometry]:
    if width <= 1 and len(path) > 1:
        yield {"type": "LineString", "coordinates": path.tolist()}
        return
    yield from (as_polygon(ellipse(point, width / 2)) for point in path)
    for start, end in pairwise(path):
        side = (end - start)[::-1] * [1, -1] * width / 2 / (math.dist(start, end) or 1)
        yield as_polygon(np.array([start + side, end + side, end - side, start - side]))


def _of_vector(shape: Vector) -> Iterator[Geometry]:
    """A ring of under three points covers no pixel."""
    if any(not (np.abs(path) < _FURTHEST_POINT).all() for path in shape.paths):
        raise ValueError("a point lies over a billion pixels from the image")
    if isinstance(shape, Stroke):
        yield from (each for path in shape.paths for each in _stroke(path, shape.width))
    elif isinstance(shape, Point):
        yield from (as_polygon(ellipse(point, _POINT_RADIUS)) for path in shape.paths for point in path)
    elif isinstance(shape, Polygon | BoundingBox):
        holes = shape.holes if isinstance(shape, Polygon) else frozenset()
        starts = [at for at in range(len(shape.paths)) if at not in holes]
        for start, end in pairwise([*starts, len(shape.paths)]):
            if len(shape.paths[start]) > 2:
                yield as_polygon(*(ring for ring in shape.paths[start:end] if len(ring) > 2))


def _of_raster(raster: LabelRaster, photo: Photo, decoding: DecodeOptions) -> Iterator[Geometry]:
    file = MaskFile(raster.path, decoding)
    photo.check_size((file.width, file.height), raster.path)
    for box in blocks_of(file.width, file.height):
        values = file.read(box)
        yield from _traced(file.painted(values) if raster.value is None else values == raster.value, *box[:2])


def _on_the_map(annotations: Sequence[Annotation], crs: Any) -> list[Vector]:
    """A layer's shapes in a scene's coordinate system."""
    from rasterio import CRS, warp

    shapes = [each.shape for each in annotations if isinstance(each.shape, Vector)]
    # Without a `crs`, GeoJSON is in degrees. Larger numbers can only be the raster's own.
    are_degrees = crs and all(np.abs(path).max() <= 360 for shape in shapes for path in shape.paths)
    usual = CRS.from_string("OGC:CRS84") if are_degrees and (crs.is_projected or crs.is_geographic) else crs

    def moved(shape: Vector, source: Any) -> Vector:
        if not crs or source == crs:
            return shape
        try:
            return shape.moved(lambda path: np.transpose(warp.transform(source, crs, *path.T)))
        except Exception as error:  # GDAL's kinds are private to rasterio
            raise ValueError(
                f"as coordinates of {source}, they cannot be put on the image's map ({error})"
            ) from error

    return [moved(shape, each.image.crs or usual) for shape, each in zip(shapes, annotations, strict=True)]


class _Placer:
    """A layer is projected once for all the scenes that share a coordinate system."""

    def __init__(self, decoding: DecodeOptions) -> None:
        self._decoding = decoding
        self._layers: dict[tuple[int, str], tuple[list[Vector], Values]] = {}
        self.is_placed: dict[int, Values] = {}  # by a file's annotations: which of them lie on some image

    def _from_map(self, marks: Marks, photo: Photo, place: Georeference) -> Iterator[tuple[int, Vector]]:
        assert photo.size
        crs = place.profile.get("crs")
        if (key := (id(marks.annotations), str(crs))) not in self._layers:
            shapes = _on_the_map(marks.annotations, crs)
            points = (np.concatenate(shape.paths) for shape in shapes)
            self._layers[key] = shapes, np.array([[*each.min(0), *each.max(0)] for each in points])
        shapes, bounds = self._layers[key]
        extent = place.places(np.array([(0, 0, *photo.size)])).map_boxes
        assert extent is not None
        for at in np.flatnonzero(_touch(bounds, extent[0])).tolist():
            yield at, shapes[at].moved(lambda path: place.on_map(path, backwards=True))

    def _geometries(
        self, marks: Marks, photo: Photo, size: tuple[int, int]
    ) -> Iterator[tuple[int, Geometry]]:
        first = marks.annotations[0].image
        if first.units is Units.MAP and photo.place and photo.place.matrix is not None:
            placed = self._from_map(marks, photo, photo.place)
            yield from ((at, each) for at, shape in placed for each in _of_vector(shape))
            return
        if first.crs:
            raise ValueError(f"they are on a map, and {photo.name} has no place on one")
        scale = np.array({Units.SHARES: size, Units.IMAGEJ: photo.resolution}.get(first.units, (1, 1)))
        shift = np.array(photo.origin if first.units is Units.QUPATH else (0, 0))
        for at, (_, _, shape, *_) in enumerate(marks.annotations):
            found: Iterator[Geometry] = iter(())
            if isinstance(shape, Vector):
                found = _of_vector(shape.moved(lambda path: path * scale + shift))
            elif isinstance(shape, LabelRaster):
                found = _of_raster(shape, photo, self._decoding)
            elif isinstance(shape, RunLengths):
                # CVAT's may reach a pixel beyond the image.
                is_whole = (shape.width, shape.height) == size
                if (
                    shape.width > size[0] + 1
                    or shape.height > size[1] + 1
                    or (shape.by_columns and not is_whole)
                ):
                    raise ValueError(f"a mask of {photo.name} has another size than that image")
                found = _traced(shape.bitmap(), shape.left, shape.top)
            yield from ((at, each) for each in found)

    def drawing(self, marks: Marks, photo: Photo) -> Drawing:
        if not photo.size or not marks.annotations:  # a bad image is named when it is used
            return Drawing(*photo.size or (1, 1))
        size = marks.annotations[0].image.size or photo.size
        photo.check_size(size, marks.file, may_be_turned=True)
        with parsing(marks.file):
            found = list(self._geometries(marks, photo, size))
        records = marks.annotations
        drawing = Drawing(
            *size, [Outline(records[at].label or "", each, records[at].z_order, at) for at, each in found]
        )
        is_placed = self.is_placed.setdefault(
            id(records), np.array([not isinstance(each.shape, Vector) for each in records])
        )
        is_placed[np.array([at for at, _ in found], int)[_touch(drawing.bounds, (0, 0, *size))]] = True
        return drawing


def _with_tidy_names(drawings: Sequence[Drawing]) -> list[Drawing]:
    """Spellings become the commonest. Outlines with no class are one, unless others have a class."""
    spellings = Counter(each.label for drawing in drawings for each in drawing.outlines)
    regions = {name for name in spellings if plain_name(name) == _REGION}
    usual = {name.strip().casefold(): name.strip() for name, _ in reversed(spellings.most_common())}
    has_classes = any(name and not names_no_object(name) for name in usual)
    if "" in usual and has_classes:
        log.info("Outlines without a class are left unmarked.")
    usual[""] = "ignore" if has_classes else "object"

    def tidied(drawing: Drawing) -> Drawing:
        kept = (each for each in drawing.outlines if each.label not in regions)
        outlines = [each._replace(label=usual[each.label.strip().casefold()]) for each in kept]
        frames = [each.geometry for each in drawing.outlines if each.label in regions]
        return Drawing(drawing.width, drawing.height, outlines, frames)

    return list(map(tidied, drawings))


def _numbers_for(drawings: Sequence[Drawing], stated: set[tuple[str, int]]) -> dict[str, int]:
    """The files' own numbers, if they agree and fit a mask. Otherwise the names are numbered in order."""
    names = sorted({each.label for drawing in drawings for each in drawing.outlines})
    special = {name: _SPECIAL_NAMES[plain_name(name)] for name in names if plain_name(name) in _SPECIAL_NAMES}
    names = [name for name in names if name not in special]
    if len(names) >= UNMARKED:
        raise UserError(f"The outlines have {len(names):,} classes, of at most 254 ({abbreviate(names)}).")
    stated = {pair for pair in stated if pair[0] in names}
    numbers = {number for _, number in stated if 0 < number < UNMARKED}
    fits = len(stated) == len(dict(stated)) == len(numbers) == len(names)
    return special | (dict(stated) if fits else {name: at for at, name in enumerate(names, 1)})


def drawings_of(
    marks: Sequence[Marks], photos: Sequence[Photo], decoding: DecodeOptions
) -> tuple[list[Drawing], dict[str, int]]:
    """Each image's outlines in its own pixels, and the number of each class."""
    placer = _Placer(decoding)
    drawings = list(map(placer.drawing, marks, photos))
    files = {id(each.annotations): each for each in marks}
    if astray := {
        files[key].file: int((~each).sum()) for key, each in placer.is_placed.items() if not each.all()
    }:
        log.warning(
            f"Left out {counted(sum(astray.values()), 'shape')} that no image has a pixel of, in "
            f"{abbreviate(astray)}."
        )
    drawings = _with_tidy_names(drawings)
    records = (each for own in files.values() for each in own.annotations)
    stated = {(each.label, each.number) for each in records if each.label and each.number is not None}
    return drawings, _numbers_for(drawings, stated)
