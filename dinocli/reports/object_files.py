"""Writing found objects: as COCO, as GeoJSON, as numbered masks, and over their images."""

import json
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from dinocli.data.annotations.mask_files import blocks_of
from dinocli.data.annotations.records import SIDES, Points, as_points, corners
from dinocli.data.decode.raster import Values
from dinocli.data.image_set import Box
from dinocli.embedding.rows import Row
from dinocli.heads.masks import BLOCK
from dinocli.reports.geojson import Coordinates, feature_writer
from dinocli.reports.measurements import Scale
from dinocli.reports.overlays import OVERLAY_SIDE, PALETTE, save_mask
from dinocli.reports.sheets import caption, scaled

_MEASURES = ("confidence", "pixels", "area", "unit", "length", "breadth", "eccentricity", "solidity")


def objects_of(listing: Path) -> Iterator[Row]:
    """A file's objects wait in JSON Lines, since a slide may have millions."""
    with listing.open("rb") as lines:
        yield from map(json.loads, lines)


def ring_of(found: Row) -> Points | None:
    """Its outline or its box, closed. A point has none."""
    if "outline" in found:
        return as_points(found["outline"])
    return corners(*(found[side] for side in SIDES))[[0, 1, 2, 3, 0]] if "left" in found else None


@contextmanager
def coco_writer(
    path: Path, names: Sequence[str]
) -> Iterator[Callable[[str, Sequence[int], Iterable[Row]], None]]:
    """Yields a function of an image's path, size and objects. A point is a box of no size."""
    images: list[Row] = []
    count = 0
    with path.open("w", encoding="ascii") as file:
        categories = [{"id": at, "name": name} for at, name in enumerate(names, 1)]
        file.write(f'{{"info": {{}}, "categories": {json.dumps(categories)}, "annotations": [')

        def add(name: str, size: Sequence[int], objects: Iterable[Row]) -> None:
            nonlocal count
            images.append({"id": len(images) + 1, "file_name": name, "width": size[0], "height": size[1]})
            for each in objects:
                count += 1
                left, top, right, bottom = (
                    each[side if side in each else axis] for side, axis in zip(SIDES, "xyxy", strict=True)
                )
                width, height = round(right - left, 2), round(bottom - top, 2)
                record = {
                    "id": count,
                    "image_id": len(images),
                    "category_id": names.index(each["class"]) + 1,
                    "bbox": [left, top, width, height],
                    "area": each.get("pixels", round(width * height, 2)),
                    "iscrowd": 0,
                    "score": round(each["confidence"] * each["class_confidence"], 4),
                }
                if "outline" in each:
                    record["segmentation"] = [np.ravel(each["outline"][:-1]).tolist()]
                file.write(",\n" * (count > 1) + json.dumps(record))

        yield add
        file.write(f'],\n"images": {json.dumps(images)}}}\n')


def write_geojson(path: Path, objects: Iterable[Row], names: Sequence[str], scale: Scale) -> None:
    coordinates = Coordinates(scale.place, scale.origin)
    with feature_writer(path, "detection", coordinates.stated_crs) as add:
        for each in objects:
            ring = ring_of(each)
            rings = [as_points([each["x"], each["y"]]) if ring is None else ring]
            properties = {key: each[key] for key in ("class", "object", *_MEASURES) if key in each}
            add(coordinates, rings, each["class"], PALETTE[1 + names.index(each["class"])], properties)


def write_numbered_mask(path: Path, listing: Path, size: tuple[int, int], scale: Scale) -> Path:
    """Each pixel gets its object's number. Only the boxes are held, and the outlines of one block."""
    from rasterio import Affine, features

    index = array("q")
    with listing.open("rb") as lines:
        start = 0
        for line in lines:
            found = json.loads(line)
            index.extend([*(found[side] for side in SIDES), start])
            start += len(line)
        places = np.frombuffer(index, np.int64).reshape(-1, 5)
        dtype = np.uint16 if len(places) < 2**16 else np.uint32

        def blocks() -> Iterator[tuple[Box, Values]]:
            near = places
            for box in blocks_of(*size, BLOCK):
                if not box[0]:
                    near = places[(places[:, 1] < box[3]) & (places[:, 3] > box[1])]
                block = np.zeros((box[3] - box[1], box[2] - box[0]), dtype)
                shapes = []
                for offset in near[(near[:, 0] < box[2]) & (near[:, 2] > box[0]), 4].tolist():
                    lines.seek(offset)
                    each = json.loads(lines.readline())
                    shapes.append(({"type": "Polygon", "coordinates": [each["outline"]]}, each["object"]))
                if shapes:
                    features.rasterize(shapes, out=block, transform=Affine.translation(*box[:2]))
                yield box, block

        return save_mask(path, size, blocks(), scale.place, dtype)


def with_objects(
    picture: Image.Image, box: Box, objects: Iterable[Row], names: Sequence[str], title: str
) -> Image.Image:
    """The picture of that part of an image, with each object in its class's colour, and a title below."""
    large = scaled(picture, 2 * OVERLAY_SIDE)  # drawn at twice the size, for smooth lines
    factor = np.divide(large.size, np.subtract(box[2:], box[:2]))
    draw = ImageDraw.Draw(large)
    for each in objects:
        colour = PALETTE[1 + names.index(each["class"])]
        if (ring := ring_of(each)) is None:
            centre = ((np.array([each["x"], each["y"]]) - box[:2]) * factor).tolist()
            draw.circle(centre, 11, "black")  # with both rings, it shows on a stain of any colour
            draw.circle(centre, 9, colour, "white", 3)
        else:
            draw.line(((ring - box[:2]) * factor).ravel().tolist(), colour, 3, "curve")
    small = scaled(large, OVERLAY_SIDE)
    strip = caption(title, small.width)
    sheet = Image.new("RGB", (small.width, small.height + strip.height))
    sheet.paste(small)
    sheet.paste(strip, (0, small.height))
    return sheet
