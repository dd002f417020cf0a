"""A reader for each labelling tool's files. It parses and validates, and leaves all else to its callers."""

import base64
import io
import math
import re
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit
from xml.etree import ElementTree

import numpy as np
import yaml
from PIL import Image
from pydantic import BeforeValidator, Field, TypeAdapter

from dinocli.data.annotations.map_layers import read_geojson, read_with_pyogrio
from dinocli.data.annotations.marks_file import read_marks
from dinocli.data.annotations.point_tables import read_points
from dinocli.data.annotations.records import (
    Annotation,
    BoundingBox,
    Canvas,
    LabelRaster,
    Point,
    Polygon,
    RunLengths,
    Shape,
    Stroke,
    Tag,
    Units,
    as_points,
    corners,
    ellipse,
    turned,
)
from dinocli.data.annotations.schemas import Number, Schema, Side, Text, Whole, parsing
from dinocli.errors import counted, log
from dinocli.files import parse_json, read_text

_STROKE = 10  # LabelMe's own export draws lines so wide


def _size(width: int | None, height: int | None) -> tuple[int, int] | None:
    return (width, height) if width and height else None


# COCO


class _CocoImage(Schema):
    id: Text
    file_name: str
    width: Whole | None = None
    height: Whole | None = None


class _CocoCategory(Schema):
    id: Text
    name: Text | None


class _CocoRuns(Schema):
    counts: str | list[int]
    size: tuple[Side, Side]


class _CocoObject(Schema):
    image_id: Text
    category_id: Text
    segmentation: list[list[Number]] | list[Number] | _CocoRuns | None = None
    bbox: list[Number] | None = None
    iscrowd: bool | None = None


class _Coco(Schema):
    images: list[_CocoImage]
    categories: list[_CocoCategory]
    annotations: list[_CocoObject]


def _coco_runs(text: str) -> list[int]:
    """COCO packs each as groups of five bits, and from the fourth on as the change from two before."""
    runs: list[int] = []
    number = shift = 0
    for group in (ord(letter) - 48 for letter in text):
        number = number | (group & 31) << shift
        shift = shift + 5
        if not group & 32 or shift > 64:
            runs.append(number - (bool(group & 16) << shift) + (runs[-2] if len(runs) > 2 else 0))
            number = shift = 0
    return runs


def _coco_shape(found: _CocoObject) -> Shape:
    outline = found.segmentation
    if isinstance(outline, _CocoRuns):
        runs = _coco_runs(outline.counts) if isinstance(outline.counts, str) else outline.counts
        return RunLengths(runs, outline.size[1], outline.size[0], by_columns=True)
    if outline and any(outline):
        parts: list[Any] = outline if isinstance(outline[0], list) else [outline]
        return Polygon([as_points(part) for part in parts if part])
    if not found.bbox:
        if outline is not None:
            raise ValueError("an annotation has an empty outline, and no box")
        return Tag()
    left, top, width, height = found.bbox
    if not (width or height):
        return Point([as_points([left, top])])
    return BoundingBox([corners(left, top, left + width, top + height)])


def read_coco(path: Path) -> Iterator[Annotation]:
    content = _Coco.model_validate_json(read_text(path))
    names = {each.id: each.name for each in content.categories}
    images = {each.id: Canvas((each.file_name,), _size(each.width, each.height)) for each in content.images}
    if len({each.names for each in images.values()}) < len(content.images):
        raise ValueError("two of its images have one id or one file_name")
    yield from map(Annotation, images.values())
    for each in content.annotations:
        if each.image_id not in images:
            raise ValueError(f"an annotation has the image_id {each.image_id}, and no image has that id")
        if each.category_id not in names:
            raise ValueError(f"an annotation has the category_id {each.category_id}, which is not listed")
        number = int(each.category_id) if each.category_id.isdecimal() else None
        shape = _coco_shape(each)
        yield Annotation(images[each.image_id], names[each.category_id], shape, number, 0, bool(each.iscrowd))


# LabelMe


class _LabelMeShape(Schema):
    label: Text | None
    points: list[tuple[Number, Number]] = Field(min_length=1)
    shape_type: (
        Literal["polygon", "rectangle", "circle", "line", "linestrip", "point", "points", "mask"]
        | Literal["rotation", "oriented_rectangle"]
        | None
    ) = None
    mask: str | None = None


class _LabelMe(Schema):
    shapes: list[_LabelMeShape]
    flags: dict[str, Any] | None = None
    path: str | None = Field(None, alias="imagePath")
    width: Whole | None = Field(None, alias="imageWidth")
    height: Whole | None = Field(None, alias="imageHeight")


def _png_runs(encoded: str, left: int, top: int) -> RunLengths:
    with Image.open(io.BytesIO(base64.b64decode(encoded)), formats=["PNG"]) as picture:
        flat = np.asarray(picture.convert("L")).ravel() > 0
        edges = np.flatnonzero(np.diff(flat, prepend=False))
        return RunLengths(np.diff([0, *edges, flat.size]).tolist(), *picture.size, left, top)


def _labelme_shape(shape: _LabelMeShape) -> Shape:
    points = as_points(shape.points)
    match shape.shape_type:
        case "mask":
            return _png_runs(shape.mask or "", *points.min(0).astype(int).tolist())
        case "circle":
            return Polygon([ellipse(points[0], math.dist(points[0], points[-1]))])
        case "rectangle":
            return BoundingBox([corners(*points.min(0), *points.max(0))])
        case "rotation" | "oriented_rectangle":
            return BoundingBox([points])
        case "line" | "linestrip":
            return Stroke([points], _STROKE)
        case "point" | "points":
            return Point([points])
    return Polygon([points])


def read_labelme(path: Path) -> Iterator[Annotation]:
    content = _LabelMe.model_validate_json(read_text(path))
    image = Canvas((content.path,) if content.path else (), _size(content.width, content.height))
    yield Annotation(image)
    yield from (
        Annotation(image, name, Tag()) for name, flag in (content.flags or {}).items() if flag is True
    )
    yield from (Annotation(image, each.label, _labelme_shape(each)) for each in content.shapes)


def read_labelme_dataset(path: Path) -> Iterator[Annotation]:
    """`labelme_export_json` writes a folder for each image, and numbers the classes anew in each."""
    yield Annotation(image := Canvas(("img.png",)))
    for value, name in list(enumerate(read_text(path).splitlines()))[1:]:
        yield Annotation(image, name, LabelRaster(path.with_name("label.png"), value))


# YOLO


class _YoloLine(Schema):
    label: Whole = Field(ge=0)
    points: list[Number] = Field(min_length=4)


def read_yolo(path: Path) -> Iterator[Annotation]:
    """Its first class is 0, which here is the background, so each number is one higher."""
    yield Annotation(image := Canvas(units=Units.SHARES))
    for label, *words in filter(None, map(str.split, read_text(path).splitlines())):
        even = words[: len(words) // 2 * 2]  # a confidence may follow
        line = _YoloLine.model_validate({"label": label, "points": even})
        points = as_points(line.points)
        if points.max() > 2:
            raise ValueError("its points must be shares of the image's sides, from 0 to 1")
        shape: Shape = Polygon([points])
        if len(points) == 2:
            shape = BoundingBox([corners(*(points[0] - points[1] / 2), *(points[0] + points[1] / 2))])
        yield Annotation(image, None, shape, line.label + 1)


class YoloDataset(Schema):
    names: dict[int, str] | list[str]
    path: str = ""
    train: str | list[str] = ""
    val: str | list[str] = ""
    test: str | list[str] = ""
    kpt_shape: Any = None

    @classmethod
    def of(cls, path: Path) -> "YoloDataset | None":
        """Every value is read as text, or YAML would make False of the class `no`, and 8 of `010`."""
        with parsing(path):
            content = yaml.load(read_text(path), yaml.BaseLoader)
            return cls.model_validate(content) if isinstance(content, dict) and content.get("names") else None


def yaml_files(folder: Path) -> list[Path]:
    return sorted(
        [*folder.glob("*.yaml"), *folder.glob("*.yml")], key=lambda path: (path.stem != "data", path)
    )


def yolo_names(file: Path) -> dict[int, str] | None:
    """The names of the classes by their numbers, if the file lists them."""
    if file.suffix in (".yaml", ".yml"):
        if not (dataset := YoloDataset.of(file)):
            return None
        if dataset.kpt_shape:
            raise ValueError(f"{file.name} says that they are key points, which are not read")
        names = dataset.names
    elif file.name in ("classes.txt", "obj.names"):
        names = [line.strip() for line in read_text(file).splitlines()]
    else:
        return None
    return {
        number + 1: name for number, name in (names.items() if isinstance(names, dict) else enumerate(names))
    }


# CVAT and Pascal VOC

_split_numbers = BeforeValidator(lambda text: re.split(r"[,;]", text))


class _CvatImage(Schema):
    name: str
    width: Side
    height: Side


class _CvatShape(Schema):
    label: str
    z_order: Whole = 0
    rotation: Number = 0
    outside: bool = False
    frame: Whole = 0


class _CvatPath(Schema):
    points: Annotated[list[Number], _split_numbers]


class _CvatMask(Schema):
    rle: Annotated[list[int], _split_numbers]
    left: Whole
    top: Whole
    width: Side
    height: Side


_NUMBERS = TypeAdapter(dict[str, Number | None], config={"defer_build": True})


def _numbers(find: Callable[[str], str | None], *keys: str) -> list[float]:
    found = _NUMBERS.validate_python({key: find(key) for key in keys})
    if lacking := [key for key, value in found.items() if value is None]:
        raise KeyError(lacking[0])
    return [value or 0.0 for value in found.values()]


def _cvat_shape(element: ElementTree.Element, degrees: float) -> Shape:
    match element.tag:
        case "polygon" | "polyline" | "points":
            path = [as_points(_CvatPath.model_validate(element.attrib).points)]
            if element.tag == "polyline":
                return Stroke(path, _STROKE)
            return Polygon(path) if element.tag == "polygon" else Point(path)
        case "mask":
            mask = _CvatMask.model_validate(element.attrib)
            return RunLengths(mask.rle, mask.width, mask.height, mask.left, mask.top)
        case "ellipse":
            x, y, *radii = _numbers(element.get, "cx", "cy", "rx", "ry")
            return Polygon([ellipse((x, y), radii, degrees)])
        case "box":
            box = corners(*_numbers(element.get, "xtl", "ytl", "xbr", "ybr"))
            return BoundingBox([turned(box, box.mean(0), degrees)])
        case "tag":
            return Tag()
    raise ValueError(f"it has a {element.tag}, which is not read")


def read_cvat(path: Path) -> Iterator[Annotation]:
    """Both `CVAT for images` and `CVAT for video`, whose frames are exported as frame_000000 and so on."""
    root = ElementTree.parse(path).getroot()
    for parent in [*root.findall("image"), *root.findall("track")]:
        image = None
        if parent.tag == "image":
            stated = _CvatImage.model_validate(parent.attrib)
            yield Annotation(image := Canvas((stated.name,), (stated.width, stated.height)))
        for element in parent:
            common = _CvatShape.model_validate(parent.attrib | element.attrib)
            if not common.outside:
                canvas = image or Canvas((f"frame_{common.frame:06}",))
                yield Annotation(
                    canvas, common.label, _cvat_shape(element, common.rotation), None, common.z_order
                )


def read_voc(path: Path) -> Iterator[Annotation]:
    root = ElementTree.parse(path).getroot()
    yield Annotation(image := Canvas(tuple(filter(None, [root.findtext("filename")]))))
    for each in root.findall("object"):
        if (outline := each.find("polygon")) is not None:  # LabelMe's web tool, and CVAT's export for that
            points = [_numbers(point.findtext, "x", "y") for point in outline.findall("pt")]
            shape: Shape = Polygon([as_points(points)])
        else:
            sides = (f"bndbox/{side}" for side in ("xmin", "ymin", "xmax", "ymax"))
            shape = BoundingBox([corners(*_numbers(each.findtext, *sides))])
        yield Annotation(image, each.findtext("name"), shape)


# Label Studio


class _StudioRegion(Schema):
    """Its coordinates are percentages of the image's sides."""

    original_width: Side
    original_height: Side
    points: list[tuple[Number, Number]] | None = None
    rle: list[Annotated[int, Field(ge=0, lt=256)]] | None = None
    x: Number | None = None
    y: Number = 0
    width: Number = 0
    height: Number | None = None
    radius_x: Number | None = Field(None, alias="radiusX")
    radius_y: Number = Field(0, alias="radiusY")
    rotation: Number = 0


class _StudioAnswer(Schema):
    result: list[dict[str, Any]]
    was_cancelled: bool = False
    ground_truth: bool = False
    updated_at: str = ""


class _StudioTask(Schema):
    data: dict[str, Any]
    annotations: list[_StudioAnswer]


_OBJECTS = TypeAdapter(list[dict[str, Any]], config={"defer_build": True})
_LABELS = TypeAdapter(list[Text], config={"defer_build": True})


def _studio_runs(packed: list[int], width: int, height: int) -> RunLengths:
    """A stream of bits: a header, then runs of a picture's RGBA bytes, each of one value or spelled out."""
    bits = io.StringIO("".join(f"{byte:08b}" for byte in packed))

    def take(count: int) -> int:
        if len(word := bits.read(count)) < count:
            raise ValueError("a brush's mask is cut off")
        return int(word, 2)

    total = take(32)
    depth = take(5) + 1
    sizes = [take(4) + 1 for _ in range(4)]
    ends = [0]
    values = []
    while ends[-1] < total:
        is_repeated = take(1)
        length = take(sizes[take(2)]) + 1
        for each in [length] if is_repeated else [1] * length:
            ends.append(ends[-1] + each)
            values.append(take(depth))
    pixels = np.diff(np.array(ends) // 4)  # every fourth byte is a pixel's opacity
    is_set = (2 * np.array(values) > max(values, default=0))[pixels > 0]
    starts = np.cumsum([0, *pixels[pixels > 0]])
    edges = starts[np.flatnonzero(np.diff(is_set, prepend=False))]
    return RunLengths(np.diff([0, *edges, starts[-1]]).tolist(), width, height)


def _studio_shape(region: _StudioRegion) -> Shape:
    if region.rle is not None:
        return _studio_runs(region.rle, region.original_width, region.original_height)
    percent = np.array([region.original_width, region.original_height]) / 100
    if region.points is not None:
        return Polygon([as_points(region.points) * percent])
    if region.x is None:
        raise ValueError("it has a region that is no polygon, brush, ellipse, rectangle or key point")
    start = percent * (region.x, region.y)
    if region.radius_x is not None:
        return Polygon([ellipse(start, percent * (region.radius_x, region.radius_y), region.rotation)])
    if region.height is None:
        return Point([as_points(start)])
    box = corners(*start, *(start + percent * (region.width, region.height)))
    return BoundingBox([turned(box, start, region.rotation)])


def _studio_names(data: dict[str, Any]) -> tuple[str, ...]:
    """An upload gets eight hexadecimal digits before its name, and a local file is named in the query."""
    texts = [value for value in data.values() if isinstance(value, str) and re.search(r"/.*\.\w+", value)]
    address = urlsplit(str(data.get("image") or next(iter(texts), "")))
    name = parse_qs(address.query).get("d", [unquote(address.path)])[0]
    return name, re.sub(r"(^|/)[0-9a-f]{8}-([^/]+)$", r"\1\2", name)


def _studio_results(task: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each region or choice as one flat object, from the full JSON export or from JSON-MIN."""
    if "data" not in task:
        lists = (value for value in task.values() if isinstance(value, list))
        yield from (each for value in lists for each in value if isinstance(each, dict))
        yield {"choices": [task["choice"]] if isinstance(task.get("choice"), str) else []}
        return
    answers = [each for each in _StudioTask.model_validate(task).annotations if not each.was_cancelled]
    if not answers:
        return
    yield {}
    results = max(reversed(answers), key=lambda each: (each.ground_truth, each.updated_at)).result
    # A shape and its labels may be two results with one id.
    for _, parts in groupby(enumerate(results), lambda pair: pair[1].get("id", pair[0])):
        flat = _OBJECTS.validate_python([each for _, part in parts for each in (part, part.get("value", {}))])
        yield {key: value for each in flat for key, value in each.items()}


def read_label_studio(path: Path) -> Iterator[Annotation]:
    tasks = _OBJECTS.validate_json(read_text(path))
    repeated = 0
    for task in tasks:
        results = list(_studio_results(task))
        repeated += len(task["annotations"]) > 1 if "data" in task else 0
        image = Canvas(_studio_names(task.get("data", task)))
        for result in results:
            yield Annotation(image)
            yield from (
                Annotation(image, name, Tag()) for name in _LABELS.validate_python(result.get("choices", []))
            )
            if "original_width" in result:
                region = _StudioRegion.model_validate(result)
                labels = _LABELS.validate_python(
                    next((result[key] for key in result if key.endswith("labels")), [])
                )
                sized = image._replace(size=(region.original_width, region.original_height))
                yield Annotation(sized, ", ".join(labels) or None, _studio_shape(region))
    if repeated:
        log.info(
            f"In {path}, {counted(repeated, 'task was', 'tasks were')} annotated more than once. The ground "
            "truth is used, or else the latest."
        )


# FiftyOne


class _FiftyOneLabel(Schema):
    label: int | str | None
    bounding_box: tuple[Number, Number, Number, Number] | None = None


class _FiftyOne(Schema):
    classes: list[Text] | None = None
    labels: dict[str, int | str | _FiftyOneLabel | list[int | str | _FiftyOneLabel] | None]


def read_fiftyone(path: Path) -> Iterator[Annotation]:
    content = _FiftyOne.model_validate(parse_json(read_text(path)))
    classes = dict(enumerate(content.classes or ()))
    for name, given in content.labels.items():
        image = Canvas((name,), units=Units.SHARES)
        for each in given if isinstance(given, list) else [given]:
            found = each if isinstance(each, _FiftyOneLabel) else _FiftyOneLabel(label=each)
            shape: Shape = Tag()
            if found.bounding_box:
                left, top, width, height = found.bounding_box
                shape = BoundingBox([corners(left, top, left + width, top + height)])
            if isinstance(found.label, int) and classes and found.label not in classes:
                raise ValueError(f"{name} has the label {found.label}, beyond its list of classes")
            if found.label is not None:
                is_listed = isinstance(found.label, int) and classes
                yield Annotation(image, classes[int(found.label)] if is_listed else str(found.label), shape)


class Format(NamedTuple):
    name: str
    read: Callable[[Path], Iterator[Annotation]]
    files: str  # a pattern for the end of a file's name
    # Patterns that are all in such a file. They need no parser, so a broken file is still known, and named.
    markers: tuple[bytes, ...] = ()
    one_image: bool = False  # each file is about one image, and is usually named after it
    folder: str | None = None  # a file that is named after no image counts only below such a folder
    class_names: Callable[[Path], dict[int, str] | None] | None = None  # tried on the files around it


def _lists(*keys: str) -> tuple[bytes, ...]:
    return tuple(rb'"%b"\s*:\s*\[\s*(\Z|[]{])' % key.encode() for key in keys)


def _heading(pattern: str) -> bytes:
    """Of a column, in a table's first line."""
    return rb'\A(?:\xef\xbb\xbf|[^\n]*[,;\t])?[ "]*(?:%b)[ "]*(?:[,;\t\r\n]|\Z)' % pattern.encode()


_X_AND_Y = (_heading("[xX]"), _heading("[yY]"))
_NAMES_IMAGES = _heading(r"Label|(?i:(?:file|image|img)[ _-]?(?:name|path)?|path)")
_STUDIO = rb'"(original_width|from_name|annotation_id)"\s*:'
_YOLO_LINE = rb"\A\W*(\Z|[0-9]+([ \t]+[-+.0-9e]+){4})"
_FEATURES = rb'(?s)\A(?!.*"stac_version").*"type"\s*:\s*"Feature(Collection)?"|\A\W*\[\s*\]\s*\Z'

# The first that fits a file is taken.
FORMATS = [
    Format("dino's page", read_marks, r"\.json", (rb'\A\W*dino_marks"',)),
    Format("COCO", read_coco, r"\.json", _lists("images", "categories", "annotations")),
    Format("LabelMe", read_labelme, r"\.json", _lists("shapes"), one_image=True),
    Format("LabelMe", read_labelme_dataset, r"^label_names\.txt", (b"_background_",)),
    Format("Label Studio", read_label_studio, r"\.json", (rb"\A\W*\[", _STUDIO)),
    Format("FiftyOne", read_fiftyone, r"^labels\.json", (rb'"labels"\s*:\s*\{', rb'"classes"\s*:')),
    Format("CVAT", read_cvat, r"\.xml", (rb"<annotations>\s*<version>",)),
    Format("Pascal VOC", read_voc, r"\.xml", (rb"<annotation[\s>]", rb"<(filename|object)>"), one_image=True),
    Format("YOLO", read_yolo, r"(?<!^classes)\.txt", (_YOLO_LINE,), True, "labels", yolo_names),
    Format("GeoJSON", read_geojson, r"\.(geo)?json", (_FEATURES,), one_image=True),
    Format("a table of points", read_points, r"\.[ct]sv", (*_X_AND_Y, _NAMES_IMAGES)),
    Format("ImageJ", read_points, r"\.[ct]sv", _X_AND_Y, one_image=True, folder="points"),
    Format("GeoPackage", read_with_pyogrio, r"\.gpkg", one_image=True),
    Format("Shapefile", read_with_pyogrio, r"\.shp", one_image=True),
]
