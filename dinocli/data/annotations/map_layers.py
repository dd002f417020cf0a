"""Readers for the layers of QGIS and QuPath: GeoJSON, and through pyogrio GeoPackage and Shapefile."""

import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, TypeAdapter

from dinocli.data.annotations.records import (
    Annotation,
    Canvas,
    Point,
    Polygon,
    Shape,
    Stroke,
    Units,
    as_points,
)
from dinocli.data.annotations.schemas import Number, Schema, Text, Whole, as_text
from dinocli.errors import abbreviate, optional_module
from dinocli.files import parse_json, read_text
from dinocli.options import plain_name

# As `plain_name` spells them, the likeliest first.
_CLASS_KEYS = (
    "classification",
    "classname",
    "class",
    "label",
    "category",
    "classid",
    "labelid",
    "categoryid",
)
_ID = re.compile(r"(.*[_ ]|[fgou]|uu|gu|object|global|feature)?id|index|no|nr|number|cat", re.IGNORECASE)
_MOST_CLASSES_OF_ONE_SHAPE = 8  # if more shapes all have their own number, those are ids
_Position = Annotated[list[Number], Field(min_length=2), AfterValidator(lambda numbers: numbers[:2])]
_DEPTHS = {
    "Point": 0,
    "MultiPoint": 1,
    "LineString": 1,
    "MultiLineString": 2,
    "Polygon": 2,
    "MultiPolygon": 3,
}
_PARTS = TypeAdapter(list[list[list[_Position]]], config={"defer_build": True})


class _Plane(Schema):
    z: Whole = Field(0, ge=0)
    t: Whole = 0


class _Geometry(Schema):
    type: Literal[*_DEPTHS, "GeometryCollection"]  # type: ignore[valid-type]
    coordinates: list[Any] = Field([])
    geometries: "list[_Geometry]" = Field([])
    plane: _Plane = _Plane.model_construct()  # QuPath's


class _Feature(Schema):
    geometry: _Geometry | None
    properties: dict[str, Any] | None = None


class _CrsName(Schema):
    name: str


class _Crs(Schema):
    properties: _CrsName


class _Layer(Schema):
    features: list[_Feature]
    crs: _Crs | None = None


class _QuPathClass(Schema):
    name: Text | None = None
    names: list[Text] = Field([])  # of a derived class


def _shapes(geometry: _Geometry) -> Iterator[Shape]:
    for each in geometry.geometries:
        yield from _shapes(each)
    if not (nested := geometry.coordinates):
        return
    for _ in range(3 - _DEPTHS[geometry.type]):
        nested = [nested]
    rings = [(at, ring) for part in _PARTS.validate_python(nested) for at, ring in enumerate(part) if ring]
    paths = [as_points(ring) for _, ring in rings]
    if paths and geometry.type.endswith("Polygon"):
        yield Polygon(paths, frozenset(place for place, (at, _) in enumerate(rings) if at))
    elif paths:
        yield Point(paths) if geometry.type.endswith("Point") else Stroke(paths)


def _may_be_class(key: str, values: list[Any]) -> bool:
    """Text or whole numbers, unless each shape has its own: `id` is a class only where its values repeat."""
    are_texts = all(isinstance(each, str) for each in values)
    if plain_name(key) == "objecttype" or not (are_texts or all(type(each) is int for each in values)):
        return False
    if len(set(values)) < len(values):
        return True
    are_numbered = all(re.search(r"\d", str(each)) for each in values)
    most = 1 if are_texts else _MOST_CLASSES_OF_ONE_SHAPE
    return not _ID.fullmatch(key) and not (are_numbered and len(values) > most)


def _class_key(rows: list[dict[str, Any]]) -> str | None:
    """The property that is named like a class, or else the only one that may be one, with text first."""
    columns: dict[str, list[Any]] = {}
    for row in rows:
        for key, value in row.items():
            if value not in (None, ""):
                columns.setdefault(key, []).append(value)
    plain = {plain_name(key): key for key in columns}
    if named := [plain[key] for key in _CLASS_KEYS if key in plain]:
        return named[0]
    found = sorted(key for key, values in columns.items() if _may_be_class(key, values))
    found = [key for key in found if not _ID.fullmatch(key)] or found
    found = [key for key in found if isinstance(columns[key][0], str)] or found
    if len(found) > 1:
        raise ValueError(f"any of {abbreviate(found, 6)} may be the class. Name that property `class`")
    return found[0] if found else None


def _label(value: Any) -> str | None:
    if isinstance(value, dict):
        found = _QuPathClass.model_validate(value)
        return found.name or ": ".join(found.names)
    if isinstance(value, list):
        return ": ".join(map(str, value))
    return None if value is None else str(as_text(value))


def _crs(name: str) -> Any:
    """GDAL would take any other text for a file or an address, and open it."""
    import rasterio

    is_code = re.fullmatch(
        r"(urn:ogc:def:crs|EPSG|OGC|ESRI|http://www\.opengis\.net/def/crs)[:/][\w:./]+", name
    )
    with rasterio.Env():
        return rasterio.CRS.from_user_input(name) if is_code else rasterio.CRS.from_wkt(name)


def _is_tile(row: dict[str, Any]) -> bool:
    """Tiles are the answers of dino or of QuPath, and nobody drew them."""
    return row.get("objectType") == "tile" or {"path", "box"} <= row.keys()


def _annotations(features: list[_Feature], crs: Any, unnamed: str | None = None) -> Iterator[Annotation]:
    drawn = [(each.geometry, each.properties or {}) for each in features if each.geometry]
    if drawn and not (drawn := [(geometry, row) for geometry, row in drawn if not _is_tile(row)]):
        return
    rows = [row for _, row in drawn]
    key = _class_key(rows)
    is_qupaths = any(row.keys() & {"objectType", "object_type", "isLocked"} for row in rows)
    image = Canvas(units=Units.QUPATH if is_qupaths and not crs else Units.MAP, crs=crs)
    has_slices = any(geometry.plane.z for geometry, _ in drawn)
    if not has_slices:
        yield Annotation(image)
    for geometry, row in drawn:
        if geometry.plane.t:
            raise ValueError(
                "it marks a later time point. Save that as an image of its own, and mark it there"
            )
        label = _label(row.get(key)) if key else unnamed
        number = int(label) if label and label.isdecimal() and len(label) < 9 else None
        canvas = image._replace(frame=geometry.plane.z) if has_slices else image
        yield from (Annotation(canvas, label, shape, number) for shape in _shapes(geometry))


def read_geojson(path: Path) -> Iterator[Annotation]:
    """QuPath can also write one feature, or a bare list of them."""
    content = parse_json(read_text(path))
    if isinstance(content, dict) and "geometry" in content:
        content = {"features": [content], "crs": content.get("crs")}
    layer = _Layer.model_validate({"features": content} if isinstance(content, list) else content)
    yield from _annotations(layer.features, layer.crs and _crs(layer.crs.properties.name))


def read_with_pyogrio(path: Path) -> Iterator[Annotation]:
    """Of several layers, one without a class property gives its own name to its shapes."""
    pyogrio = optional_module("pyogrio", f"Reading {path.name}")
    with path.open("rb") as file:  # GDAL goes by the content, which could send it to any other file
        if not file.read(16).startswith((b"SQLite format 3", b"\0\0\x27\x0a")):
            raise ValueError("it is no GeoPackage or Shapefile")
    try:
        with warnings.catch_warnings(action="ignore"):
            names = [name for name, kind in pyogrio.list_layers(path.absolute()) if kind]
            layers = [pyogrio.raw.read(path.absolute(), layer=name, force_2d=True) for name in names]
            texts = [io.BytesIO() for _ in layers]
            for (meta, _, geometries, columns), text in zip(layers, texts, strict=True):
                pyogrio.raw.write(
                    text, geometries, columns, meta["fields"], driver="GeoJSON", geometry_type="Unknown"
                )
    except RuntimeError as error:  # the base of all its errors
        raise ValueError(str(error)) from error
    if path.suffix.lower() == ".shp" and not any(path.with_suffix(end).exists() for end in (".dbf", ".DBF")):
        raise ValueError(f"its classes are in {path.with_suffix('.dbf').name}, which is missing")
    for name, (meta, *_), text in zip(names, layers, texts, strict=True):
        features = _Layer.model_validate_json(text.getvalue()).features
        yield from _annotations(features, meta["crs"] and _crs(meta["crs"]), name if len(names) > 1 else None)
