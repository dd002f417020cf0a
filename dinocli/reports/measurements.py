"""The areas of a mask's classes, and the place and size of each object, in physical units where known."""

import math
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dinocli.data.annotations.outlines import Geometry
from dinocli.data.annotations.records import SIDES, Points
from dinocli.data.decode import tiff
from dinocli.data.decode.decoding import DecodeIssues, open_scene, reading
from dinocli.data.decode.dicom import pixel_spacing, slide_series, starts_as_dicom
from dinocli.data.decode.raster import BYTES_OF_TILES, Values
from dinocli.data.image_set import Box, Georeference, ImageSet
from dinocli.data.names import SLIDE_EXTENSIONS, extension
from dinocli.data.stacks import open_tiff, path_of
from dinocli.embedding.rows import Row
from dinocli.errors import UserError, log
from dinocli.options import DecodeOptions

AREA_COLUMNS = ("path", "class", "pixels", "percent", "area", "unit", "unfamiliar")
OBJECT_COLUMNS = (
    "path",
    "class",
    "pixels",
    "area",
    "unit",
    "left",
    "top",
    "right",
    "bottom",
    "x",
    "y",
    "map_x",
    "map_y",
)
SHAPE_COLUMNS = ("pixels", "area", "unit", "length", "breadth", "eccentricity", "solidity")
_MICRONS = {"pm": 1e-6, "Å": 1e-4, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}
_MICRONS |= dict.fromkeys(("um", "µm", "\u03bcm", "micron", "microns", "\\u00B5m"), 1)  # the last is ImageJ's
_LENGTH = r"([0-9]*\.?[0-9]+(?:e-?[0-9]{1,2})?)"
_SQUARE_MICRONS = "um2"
_EVEN_ENOUGH = 1.05


@dataclass(frozen=True)
class Scale:
    """What a file says of its pixels' size and place."""

    area: float | None = None  # of one pixel
    unit: str | None = None
    place: Georeference | None = None
    slide_mpp: float | None = None  # only for a whole slide
    origin: tuple[int, int] = (0, 0)  # of a slide's scanned part
    aspect: float = 1  # a pixel's height over its width

    @property
    def microns(self) -> float | None:
        """A pixel's mean side."""
        return math.sqrt(self.area) * _MICRONS[self.unit[:-1]] if self.area and self.unit else None

    def on_map(self, x: float, y: float) -> Row:
        if self.place is None or self.place.matrix is None:
            return {}
        return dict(zip(("map_x", "map_y"), self.place.on_map((x, y)).tolist(), strict=True))

    @classmethod
    def of_pixel_size(cls, text: str) -> "Scale":
        """From `0.25um`, or `0.5x2um` for oblong pixels."""
        match = re.fullmatch(rf"{_LENGTH}(?:\s*[x×]\s*{_LENGTH})?\s*(\S+)", str(text).strip())
        if not (match and match[3] in _MICRONS and (area := float(match[1]) * float(match[2] or match[1]))):
            raise UserError(
                f"--pixel-size takes a length and its unit, such as 0.25um, 0.1mm or 10m, not {text}."
            )
        unit = {"mm": "mm", "cm": "mm", "m": "m"}.get(match[3], "um")
        return cls(
            area * (_MICRONS[match[3]] / _MICRONS[unit]) ** 2, f"{unit}2", aspect=area / float(match[1]) ** 2
        )

    def or_else(self, given: "Scale | None") -> "Scale":
        if self.area or not given:
            return self
        return replace(self, area=given.area, unit=given.unit, aspect=given.aspect)

    def of(self, pixels: int) -> Row:
        return {"pixels": pixels, "area": self.area and float(f"{pixels * self.area:.8g}"), "unit": self.unit}


def _on_the_ground(place: Georeference, width: int, height: int) -> Scale:
    """A pixel's square metres, unless they vary over the scene. A projection may stretch them many times."""
    from rasterio import warp

    matrix = place.matrix
    crs = place.profile.get("crs")
    if matrix is None or not crs:
        return Scale(place=place)
    if not (crs.is_projected or crs.is_geographic):  # a site's own grid
        across, down = np.linalg.norm(matrix[:2, :2], axis=0).tolist()
        area = float(abs(np.linalg.det(matrix)) * crs.units_factor[1] ** 2)
        return Scale(area, "m2", place, aspect=down / across)
    spots = np.array([(width / 2, height / 2), (0, 0), (width - 1, height - 1)])[:, None] + [
        (0, 0),
        (1, 0),
        (0, 1),
    ]
    xs, ys = place.on_map(spots.reshape(-1, 2)).T
    points = np.transpose(warp.transform(crs, "EPSG:4978", xs, ys, np.zeros(len(xs)))).reshape(3, 3, 3)
    areas = np.linalg.norm(np.cross(points[:, 1] - points[:, 0], points[:, 2] - points[:, 0]), axis=1)
    if not areas.max() <= _EVEN_ENOUGH * areas.min():
        log.warning("A pixel's area varies over a scene, so none is given. Project it to equal areas.")
        return Scale(place=place)
    stated = abs(np.linalg.det(matrix)) * crs.linear_units_factor[1] ** 2 if crs.is_projected else 0
    across, down = np.linalg.norm(points[0, 1:] - points[0, 0], axis=1).tolist()
    area = float(stated if abs(stated / areas[0] - 1) < 0.01 else areas[0])
    return Scale(area, "m2", place, aspect=down / across)


def _in_microns(across: float, down: float) -> Scale:
    return Scale(across * down, _SQUARE_MICRONS, aspect=down / across)


def _microscopes(opened: Any) -> Scale | None:
    """A pixel's size, from OME or ImageJ."""
    import tifffile

    if microns := _MICRONS.get((opened.imagej_metadata or {}).get("unit", "")):
        return _in_microns(*(microns / each for each in opened.pages[0].resolution))
    if not opened.ome_metadata:
        return None
    images = tifffile.xml2dict(opened.ome_metadata)["OME"]["Image"]
    pixels = (images[0] if isinstance(images, list) else images)["Pixels"]
    sides = [
        float(pixels[key]) * _MICRONS[pixels.get(f"{key}Unit", "µm")]
        for key in ("PhysicalSizeX", "PhysicalSizeY")
        if key in pixels
    ]
    return _in_microns(sides[0], sides[-1]) if sides and 0 < min(sides) <= max(sides) < math.inf else None


def scale_of(images: ImageSet, row: int, options: DecodeOptions) -> Scale:
    """Only headers are read. A photo's dots per inch say nothing of its subject."""
    with reading("", DecodeIssues()), images.open(row) as file:
        start = file.read(132)
        file.seek(0)
        if starts_as_dicom(start):
            if images.frame(row) is not None or not slide_series(path_of(file)):
                down, across = pixel_spacing(file, images.frame(row) or 0)
                return Scale(down * across, "mm2", aspect=down / across)
        elif start[:4] not in tiff.STARTS and extension(images.file(row)) not in SLIDE_EXTENSIONS:
            return Scale()
        scene = open_scene(images, row, options)
        if place := scene.georeference:
            with reading("", DecodeIssues()):
                return _on_the_ground(place, scene.width, scene.height)
            return Scale(place=place)  # it keeps its place, even if that is not on Earth
        if isinstance(scene, tiff.SlideScene):
            size = _in_microns(scene.mpp, scene.mpp_down or scene.mpp) if scene.mpp else Scale()
            return replace(size, slide_mpp=scene.mpp, origin=scene.origin)
        slide_mpp = scene.mpp if isinstance(scene, tiff.TiffScene) and scene.page.is_tiled else None
        with open_tiff(file) as opened:
            if stated := _microscopes(opened) or (slide_mpp and _in_microns(slide_mpp, slide_mpp)):
                return replace(stated, slide_mpp=slide_mpp)
    return Scale()


def area_rows(pixels: Mapping[str, int], scale: Scale) -> Iterator[Row]:
    total = sum(pixels.values())
    for name, count in pixels.items():
        yield {"class": name, "percent": round(100 * count / total, 4) if total else None} | scale.of(count)


def _polygons(mask: Path) -> Iterator[tuple[Geometry, float]]:
    """GDAL traces a TIFF a row at a time. Pixels are joined by their sides, so each polygon is valid."""
    import rasterio
    from rasterio import features

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if mask.suffix == ".png":
            values = np.asarray(stack.enter_context(Image.open(mask)))
            yield from features.shapes(values, values % 255 > 0)
        else:
            stack.enter_context(rasterio.Env(GDAL_CACHEMAX=BYTES_OF_TILES))
            file = stack.enter_context(rasterio.open(mask.absolute(), GEOREF_SOURCES="NONE"))
            yield from features.shapes(rasterio.band(file, 1))


def objects_in(mask: Path, names: Mapping[int, str], scale: Scale) -> Iterator[tuple[int, list[Points], Row]]:
    """Each connected area of a class other than 0: that class, its rings in pixels, and its measures."""
    for geometry, number in _polygons(mask):
        if not number or number not in names:
            continue
        rings = [np.array(ring) for ring in geometry["coordinates"]]
        area = 0.0
        moment = np.zeros(2)
        for at, ring in enumerate(rings):  # the shoelace formula; all but the first are holes
            crossed = ring[:-1, 0] * ring[1:, 1] - ring[1:, 0] * ring[:-1, 1]
            crossed *= np.sign(crossed.sum()) * (-1 if at else 1)
            area = area + crossed.sum() / 2
            moment = moment + crossed @ (ring[:-1] + ring[1:]) / 6
        box = np.concatenate([rings[0].min(0), rings[0].max(0)]).astype(int).tolist()
        (x, y) = (moment / area).tolist()
        row = {"class": names[int(number)], **scale.of(round(area)), "x": round(x, 2), "y": round(y, 2)}
        row |= dict(zip(SIDES, box, strict=True))
        yield int(number), rings, row | scale.on_map(x, y)


def measures_of(bitmap: Values, box: Box, values: Values, scale: Scale) -> Row:
    """Of one connected area without holes, given the file's own `values` within its box.

    The length and the breadth are the axes of the ellipse with the same moments, as in scikit-image.
    """
    from rasterio import Affine, features
    from scipy.spatial import ConvexHull

    ((geometry, _),) = features.shapes(
        bitmap.astype(np.uint8), bitmap, transform=Affine.translation(*box[:2])
    )
    ring = np.array(geometry["coordinates"][0], int)
    points = np.argwhere(bitmap)[:, ::-1]
    x, y = (points.mean(0) + 0.5 + box[:2]).round(2).tolist()
    sides = math.sqrt(scale.area or 1) * scale.aspect ** np.array([-0.5, 0.5])
    offsets = (points - points.mean(0)) * sides
    breadth, length = (
        4 * np.sqrt(np.linalg.eigvalsh(offsets.T @ offsets / len(points)).clip(min=0))
    ).tolist()
    return {
        "x": x,
        "y": y,
        **dict(zip(SIDES, box, strict=True)),
        **scale.of(len(points)),
        "length": float(f"{length:.5g}"),
        "breadth": float(f"{breadth:.5g}"),
        "eccentricity": round(math.sqrt(1 - (breadth / length) ** 2), 4) if length else 0.0,
        "solidity": round(len(points) / ConvexHull(ring).volume, 4),
        "means": [
            float(f"{each:.6g}") if math.isfinite(each) else None for each in values[bitmap].mean(0, float)
        ],
        "outline": ring.tolist(),
    }
