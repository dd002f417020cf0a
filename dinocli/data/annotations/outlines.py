"""Outlines in COCO, LabelMe, YOLO and GeoJSON files, as geometries in an image's pixels."""

import base64
import io
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from PIL import Image

from dinocli.data.decode.raster import Values
from dinocli.data.image_set import Box, Georeference
from dinocli.errors import UserError, abbreviate
from dinocli.files import file_stamp, parse_json, read_text
from dinocli.options import plain_name

Geometry = dict[str, Any]  # as in GeoJSON
COCO = "COCO"
LABELME = "LabelMe"
GEOJSON = "GeoJSON"
_CLASS_KEYS = ("classification", "classname", "class", "label", "category", "classid")
_LARGEST_UNCHECKED = 2**13
_FURTHEST_POINT = 2**30  # the rasteriser counts in 32 bits
_STROKE = 10  # LabelMe's own export draws lines and points so wide


def _check_stated_size(stated: tuple[int, int], actual: tuple[int, int]) -> None:
    """Other differences are named later. Drawing on so large a canvas would run for hours first."""
    if min(stated) < 1 or max(stated) > max(*actual, _LARGEST_UNCHECKED):
        raise ValueError(
            f"it states {stated[0]:,} × {stated[1]:,} pixels, and the image has {actual[0]:,} × {actual[1]:,}"
        )


def _area(geometry: Geometry) -> float:
    """With its holes. Lines and points have none."""
    parts = {"Polygon": [geometry["coordinates"]], "MultiPolygon": geometry["coordinates"]}.get(
        geometry["type"], []
    )
    rings = (np.array(part[0], float) for part in parts)
    return sum(abs(float(ring[:-1, 0] @ ring[1:, 1] - ring[1:, 0] @ ring[:-1, 1])) / 2 for ring in rings)


@dataclass
class Drawing:
    """One image's outlines. They are drawn from the largest down, so that one within another shows."""

    width: int
    height: int
    shapes: list[tuple[str, Geometry]] = field(default_factory=list)
    numbers: Mapping[str, int] = field(default_factory=dict)  # where the file numbers its classes

    @cached_property
    def bounds(self) -> Values:
        from rasterio.features import bounds

        return np.array([bounds(geometry) for _, geometry in self.shapes], float).reshape(-1, 4)

    def read(self, box: Box, classes: Mapping[str, int]) -> Values:
        from rasterio import Affine, features

        values = np.zeros((box[3] - box[1], box[2] - box[0]), np.uint8)
        bounds = self.bounds
        inside = np.flatnonzero(((bounds[:, :2] < box[2:]) & (bounds[:, 2:] >= box[:2])).all(1))
        order = sorted(inside, key=lambda at: -_area(self.shapes[at][1]))
        if shapes := [(self.shapes[at][1], classes[self.shapes[at][0]]) for at in order]:
            features.rasterize(shapes, out=values, transform=Affine.translation(*box[:2]))
        return values


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        LookupError,
        TypeError,
        ValueError,
        OverflowError,
        AttributeError,
        RecursionError,
        OSError,
        yaml.YAMLError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"Cannot read the outlines in {path}: {cause}.") from error


@lru_cache(4)
def _cached_json(path: Path, stamp: object) -> Any:
    return parse_json(read_text(path))


def _json(path: Path) -> Any:
    return _cached_json(path, file_stamp(path))


def kind_of(path: Path) -> str | None:
    """The format of a JSON file, if it is one with outlines."""
    with _parsing(path):
        content = _json(path)
    first = content[0] if isinstance(content, list) and content else content  # QuPath can write a bare list
    if not isinstance(first, dict):
        return None
    if first.get("type") in ("FeatureCollection", "Feature") and "stac_version" not in first:
        return GEOJSON

    def has_records(key: str) -> bool:
        return isinstance(first.get(key), list) and all(isinstance(each, dict) for each in first[key])

    return (
        LABELME
        if has_records("shapes")
        else COCO
        if has_records("images") and has_records("categories")
        else None
    )


def _polygon(points: Any) -> list[Geometry]:
    """None if it has no area."""
    ring = np.array(points, float).reshape(-1, 2)
    if not np.isfinite(ring).all():
        raise ValueError("a point is not a number")
    return [{"type": "Polygon", "coordinates": [[*ring.tolist(), ring[0].tolist()]]}] if len(ring) > 2 else []


def _traced(bitmap: Values, left: int = 0, top: int = 0) -> list[Geometry]:
    from rasterio import Affine, features

    bitmap = np.ascontiguousarray(bitmap, bool)
    found = features.shapes(bitmap.astype(np.uint8), bitmap, transform=Affine.translation(left, top))
    return [geometry for geometry, _ in found]


def _run_lengths(text: str) -> list[int]:
    """COCO packs each as groups of five bits, and from the fourth on as the change from two before."""
    runs: list[int] = []
    number = shift = 0
    for group in (ord(letter) - 48 for letter in text):
        number = number | (group & 31) << shift
        shift = shift + 5
        if not group & 32:
            runs.append(number - (bool(group & 16) << shift) + (runs[-2] if len(runs) > 2 else 0))
            number = shift = 0
    return runs


def _coco_geometries(segmentation: Any) -> list[Geometry]:
    if not isinstance(segmentation, dict):
        parts = segmentation if isinstance(segmentation[0], list) else [segmentation]
        return [each for part in parts for each in _polygon(part)]
    counts = segmentation["counts"]
    (height, width) = segmentation["size"]
    runs = _run_lengths(counts) if isinstance(counts, str) else counts
    if sum(runs) != height * width:
        raise ValueError(f"the runs of a mask do not add up to its {width} × {height} pixels")
    return _traced(np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T)


@dataclass(frozen=True)
class Coco:
    images: dict[Path, Any]  # by their places on disk
    missing: list[str]
    annotations: dict[Any, list[Any]]  # by their image's id
    names: dict[Any, str]

    @property
    def has_outlines(self) -> bool:
        return any(each.get("segmentation") for own in self.annotations.values() for each in own)

    def drawing(self, image: Path, size: tuple[int, int]) -> Drawing:
        record = self.images[Path(os.path.abspath(image))]
        numbers = {name: number for number, name in self.names.items() if isinstance(number, int)}
        drawing = Drawing(int(record["width"]), int(record["height"]), numbers=numbers)
        _check_stated_size((drawing.width, drawing.height), size)
        for each in self.annotations.get(record["id"], ()):
            if (segmentation := each.get("segmentation")) in (None, [], [[]]):
                raise ValueError(f"{image.name} has a box without an outline, and masks need outlines")
            if isinstance(segmentation, dict) and segmentation["size"] != [drawing.height, drawing.width]:
                raise ValueError(f"a mask of {image.name} has another size than that image")
            name = self.names[each["category_id"]]
            drawing.shapes += [(name, geometry) for geometry in _coco_geometries(segmentation)]
        return drawing


@lru_cache(4)
def _cached_coco(path: Path, stamp: object) -> Coco:
    content = _json(path)
    here = Path(os.path.abspath(path)).parent
    part = path.stem.rpartition("_")[2]
    roots = [here, here.parent] if here.name.lower() == "annotations" else [here]
    folders = [root / each for root in roots for each in ("", f"images/{part}", part, "images", "data")]
    coco = Coco({}, [], defaultdict(list), {each["id"]: str(each["name"]) for each in content["categories"]})
    for record in content["images"]:
        name = Path(record["file_name"].replace("\\", "/"))
        places = (folder / each for each in (name, name.name) for folder in folders)
        if (place := next(filter(Path.is_file, places), None)) is None:
            coco.missing.append(str(name))
        elif coco.images.setdefault(Path(os.path.abspath(place)), record) is not record:
            raise ValueError(f"it lists {name} twice")
    for each in content.get("annotations", ()):
        coco.annotations[each["image_id"]].append(each)
    return coco


def read_coco(path: Path) -> Coco:
    with _parsing(path):
        return _cached_coco(path, file_stamp(path))


def _disc(centre: Values, radius: float) -> list[Geometry]:
    angles = np.linspace(0, math.tau, 64, endpoint=False)
    return _polygon(centre + radius * np.stack([np.cos(angles), np.sin(angles)], 1))


def _labelme_geometries(shape: Any) -> list[Geometry]:
    kind = shape.get("shape_type") or "polygon"
    points = np.array(shape["points"], float)
    if kind == "mask":
        with Image.open(io.BytesIO(base64.b64decode(shape["mask"]))) as bitmap:
            return _traced(np.asarray(bitmap.convert("L")), *points.min(0).astype(int).tolist())
    if kind == "circle":
        return _disc(points[0], math.dist(*points))
    if kind == "rectangle":
        (left, top) = points.min(0)
        (right, bottom) = points.max(0)
        return _polygon([left, top, right, top, right, bottom, left, bottom])
    if kind not in ("line", "linestrip", "point", "points"):
        return _polygon(points)
    found = [each for point in points for each in _disc(point, _STROKE / 2)]
    for start, end in pairwise(points if kind.startswith("line") else ()):
        side = (end - start)[::-1] * [1, -1] * _STROKE / 2 / (math.dist(start, end) or 1)
        found += _polygon([start + side, end + side, end - side, start - side])
    return found


def _yolo_names(labels: Path) -> dict[int, str]:
    for folder in labels.absolute().parents[:3]:
        for path in sorted(
            [*folder.glob("*.yaml"), *folder.glob("*.yml")], key=lambda path: (path.stem != "data", path)
        ):
            with _parsing(path):
                content = yaml.safe_load(read_text(path))
            if names := isinstance(content, dict) and content.get("names"):
                if "kpt_shape" in content:
                    raise ValueError("they are key points, and masks need outlines")
                pairs = names.items() if isinstance(names, dict) else enumerate(names)
                return {int(number): str(name) for number, name in pairs}
        if (listed := folder / "classes.txt").is_file():
            return dict(enumerate(map(str.strip, read_text(listed).splitlines())))
    return {}


def _yolo(path: Path, width: int, height: int) -> Drawing:
    """Its first class is 0, which here is the background, so each number is one higher."""
    names = _yolo_names(path)
    numbers = dict[str, int]()
    drawing = Drawing(width, height, numbers=numbers)
    for number, *words in filter(None, map(str.split, read_text(path).splitlines())):
        if len(words) < 6:
            raise ValueError("it has a box without an outline, and masks need outlines")
        points = np.array(words[: len(words) // 2 * 2], float).reshape(-1, 2)  # a confidence may follow
        if points.max() > 2:
            raise ValueError("its points must be shares of the image's sides, from 0 to 1")
        numbers[name := names.get(int(number), str(int(number) + 1))] = int(number) + 1
        drawing.shapes += [(name, each) for each in _polygon(points * (width, height))]
    return drawing


def _class_names(features: list[Any]) -> list[str]:
    """From the property that is named like a class, or else the only one that is text."""
    rows = [
        {plain_name(key): value for key, value in (each.get("properties") or {}).items()} for each in features
    ]
    keys = {key for row in rows for key, value in row.items() if value not in (None, "")}
    texts = {key for row in rows for key, value in row.items() if isinstance(value, str)} & keys - {
        "objecttype"
    }
    whole = {key for key in keys - {"id", "fid"} if all(type(row.get(key)) is int for row in rows)}
    found = [key for key in _CLASS_KEYS if key in keys][:1] or sorted(texts or whole)
    if len(found) > 1:
        raise ValueError(f"any of {abbreviate(found, 6)} may be the class. Name that property `class`")
    values = [row.get(found[0]) if found else None for row in rows]
    # QuPath's is an object, with a list of names for a derived class.
    values = [
        each.get("name") or ": ".join(each["names"]) if isinstance(each, dict) else each for each in values
    ]
    return ["" if each is None else str(each) for each in values]


def _in_pixels(geometries: list[Geometry], stated: Any, place: Georeference) -> list[Geometry]:
    from rasterio import warp

    crs = place.profile.get("crs")

    def moved(points: Any) -> Any:
        is_nested = isinstance(points[0], list | tuple) and isinstance(points[0][0], list | tuple)
        return list(map(moved, points)) if is_nested else place.on_map(points, backwards=True).tolist()

    # Without a `crs`, GeoJSON is in degrees. Larger numbers can only be the raster's own.
    is_own = not stated and np.abs(Drawing(0, 0, [("", each) for each in geometries]).bounds).max() > 360
    if crs and not is_own:
        source = stated["properties"]["name"] if stated else "OGC:CRS84"
        try:
            geometries = warp.transform_geom(source, crs, geometries)
        except Exception as error:  # GDAL's kinds are private to rasterio
            raise ValueError(
                f"as coordinates of {source}, they cannot be put on the image's map ({error})"
            ) from error
    return [{"type": each["type"], "coordinates": moved(each["coordinates"])} for each in geometries]


def _geojson(content: Any, width: int, height: int, place: Georeference | None) -> Drawing:
    stated = content.get("crs") if isinstance(content, dict) else None
    features = content.get("features", [content]) if isinstance(content, dict) else content
    features = [each for each in features if each["geometry"]]
    shapes = [
        (name, part)
        for name, each in zip(_class_names(features), features, strict=True)
        for part in each["geometry"].get("geometries", [each["geometry"]])
        if part["coordinates"]
    ]
    is_qupaths = any("objectType" in (each.get("properties") or {}) for each in features)
    if shapes and place and place.matrix is not None and not is_qupaths:
        names, geometries = zip(*shapes, strict=True)
        shapes = list(zip(names, _in_pixels(list(geometries), stated, place), strict=True))
    elif stated:
        raise ValueError("they are on a map, and their image has no place on one")
    return Drawing(width, height, shapes, {name: int(name) for name, _ in shapes if name.isdecimal()})


def read_drawing(path: Path, image: Path, width: int, height: int, place: Georeference | None) -> Drawing:
    """`width` and `height` are the image's when upright. The drawing's are those that its file states."""
    with _parsing(path):
        if path.suffix.lower() == ".txt":
            drawing = _yolo(path, width, height)
        elif (kind := kind_of(path)) == COCO:
            drawing = read_coco(path).drawing(image, (width, height))
        elif kind == GEOJSON:
            drawing = _geojson(_json(path), width, height, place)
        else:
            content = _json(path)
            shapes = [
                (str(each["label"]), part) for each in content["shapes"] for part in _labelme_geometries(each)
            ]
            drawing = Drawing(
                content.get("imageWidth") or width, content.get("imageHeight") or height, shapes
            )
            _check_stated_size((drawing.width, drawing.height), (width, height))
        if not np.isfinite(drawing.bounds).all():
            raise ValueError("a point is not a number")
        if (np.abs(drawing.bounds) > _FURTHEST_POINT).any():
            raise ValueError("a point lies over a billion pixels from the image")
    return drawing
