"""Points, boxes and instances give the same objects, however they were saved."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dinocli.data.annotations.mask_layouts import find_marked_images, find_mask_set, is_mask_set
from dinocli.data.annotations.mask_set import MaskSet
from dinocli.data.annotations.object_set import Detail, ObjectSet, marks_objects
from dinocli.data.decode.raster import upright
from dinocli.data.labels_file import newest_download
from dinocli.data.object_scale import ObjectScale, are_within
from dinocli.errors import UserError
from dinocli.options import DecodeOptions
from tests.helpers import save
from tests.support.discs import RADIUS, discs, write_discs

IMAGE, NUMBERS, FOUND = discs(0)


def read(source="set"):
    return ObjectSet.read(find_marked_images(source), DecodeOptions())


def centres(image):
    boxes = image.boxes()
    middles = ((boxes[:, :2] + boxes[:, 2:]) / 2).round(2).tolist()
    return sorted((each.label, *middle) for each, middle in zip(image.objects, middles, strict=True))


def feature(kind, coordinates, name):
    return {
        "type": "Feature",
        "geometry": {"type": kind, "coordinates": coordinates},
        "properties": {"class": name},
    }


def saved_page(marks, box=(0, 0, 96, 64)):
    return json.dumps(
        {"dino_marks": 1, "images": [{"path": "a.png", "size": [96, 64], "box": box, "marks": marks}]}
    )


def lines(header, pattern):
    return header + "".join(pattern.format(name=name, x=x, y=y) for name, x, y in FOUND)


POINTS = {
    "points.csv": lines("path,x,y,label\n", "a.png,{x},{y},{name}\n"),
    "excel.csv": lines("\ufeffClass;File name;Y;X\r\n", "{name};a.png;{y},0;{x},0\r\n"),
    "a.csv": lines(" ,Type,Slice,X,Y,Value\n", "1,{name},1,{x},{y},9\n"),
    "Results.csv": lines(" ,Label,Area,X,Y,Counter\n", "1,a.png:0001-0002,0,{x},{y},{name}\n"),
    "a.geojson": json.dumps([feature("Point", [x, y], name) for name, x, y in FOUND]),
    "marks.json": saved_page([{"label": name, "kind": "point", "points": [[x, y]]} for name, x, y in FOUND]),
}
BOXES = {
    "a.json": json.dumps(
        {
            "shapes": [
                {"label": name, "shape_type": "rectangle", "points": [[x + 8, y - 8], [x - 8, y + 8]]}
                for name, x, y in FOUND
            ]
        }
    ),
    "a.xml": "<annotation>"
    + "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x - 8}</xmin><ymin>{y - 8}</ymin><xmax>{x + 8}</xmax>"
        f"<ymax>{y + 8}</ymax></bndbox></object>"
        for name, x, y in FOUND
    )
    + "</annotation>",
    "a.txt": "".join(f"{int(name == 'blue')} {x / 96} {y / 64} {16 / 96} 0.25\n" for name, x, y in FOUND),
}


@pytest.mark.parametrize("name", [*POINTS, *BOXES])
def test_each_format_gives_the_same_objects(name):
    save(IMAGE, Path("set/a.png"))
    Path("set", name).write_text((POINTS | BOXES)[name], encoding="utf-8")
    Path("set/classes.txt").write_text("red\nblue\n")
    assert marks_objects("set", DecodeOptions())
    found = read()
    assert found.detail == (Detail.POINT if name in POINTS else Detail.BOX)
    (image,) = found.marked
    assert centres(image) == sorted(FOUND)
    np.testing.assert_allclose(np.diff(image.boxes().reshape(-1, 2, 2), axis=1), 2 * RADIUS * (name in BOXES))


def test_imagej_measures_in_a_calibrated_images_units():
    Path("set").mkdir()
    tifffile.imwrite("set/a.tif", np.array(IMAGE), imagej=True, resolution=(4, 2), metadata={"unit": "um"})
    Path("set/a.csv").write_text(" ,X,Y\n" + "".join(f"1,{x / 4},{y / 2}\n" for _, x, y in FOUND))
    assert centres(read().marked[0]) == sorted(("object", x, y) for _, x, y in FOUND)


def test_a_table_says_which_images_are_empty_and_where_it_is_broken():
    write_discs("set", range(2), "points")
    save(IMAGE, Path("set/empty.png"))
    table = Path("set/points.csv")
    table.write_text(table.read_text() + "\nempty.png,,,")
    assert [len(each.objects) for each in read().marked] == [0, 5, 6]
    table.write_text(table.read_text() + "\nempty.png,3,,red")
    with pytest.raises(UserError, match="line 14 lacks a number"):
        read()


def test_the_places_of_whole_images_are_no_points():
    write_discs("set", range(2))
    Path("set/labels.csv").write_text("path,x,y,label\nimages/0.png,3,4,a\nimages/1.png,5,6,b\n")
    assert not is_mask_set("set") and not marks_objects("set/labels.csv", DecodeOptions())


def test_numbered_masks_part_what_touches_and_masks_of_classes_do_not():
    save(IMAGE, Path("set/images/a.png"))
    save(Image.fromarray(NUMBERS), Path("set/masks/a.png"))
    assert len(read().marked[0].objects) == 6
    save(Image.fromarray((NUMBERS > 0).astype(np.uint8)), Path("set/masks/a.png"))
    assert len(read().marked[0].objects) == 5 and not marks_objects("set", DecodeOptions())


@pytest.mark.parametrize(
    ("count", "more", "are_objects"), [(40, [], True), (9, [], False), (40, ["background"], False)]
)
def test_many_separate_polygons_are_objects(count, more, are_objects):
    save(IMAGE, Path("set/a.png"))
    shapes = [
        {"label": name, "points": [[2 * at, 0], [2 * at + 2, 0], [2 * at, 5]]}
        for at, name in enumerate(["cell"] * count + more)
    ]
    Path("set/a.json").write_text(json.dumps({"shapes": shapes}))
    assert marks_objects("set", DecodeOptions()) == are_objects


def test_the_greys_of_a_soft_edge_are_no_numbered_objects():
    mask = np.zeros((64, 96), np.uint8)
    mask[20:40] = 255
    mask[19] = np.arange(1, 97) * 2  # each grey occurs once, as each object's number would
    save(IMAGE, Path("set/images/a.png"))
    save(Image.fromarray(mask), Path("set/masks/a.png"))
    assert not marks_objects("set", DecodeOptions())


def test_a_crowd_is_neither_object_nor_background():
    write_discs("set", [0], "boxes")
    coco = json.loads(Path("set/boxes.json").read_text())
    coco["annotations"][0]["iscrowd"] = 1
    Path("set/boxes.json").write_text(json.dumps(coco))
    (image,) = read().marked
    assert (len(image.objects), len(image.ignored)) == (4, 1)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_marks_turn_as_pixels_do(orientation):
    save(IMAGE, Path("set/a.png"))
    Path("set/a.json").write_text(BOXES["a.json"])
    turned = read().marked[0].upright(orientation)
    numbers = upright(NUMBERS, orientation)
    assert turned.size == numbers.shape[::-1]
    middles = turned.boxes().reshape(-1, 2, 2).mean(1).astype(int)
    assert numbers[middles[:, 1], middles[:, 0]].tolist() == [1, 2, 3, 4, 5, 6]


def test_strokes_from_the_page_are_samples_for_masks():
    save(IMAGE, Path("a.png"))
    strokes = [
        {"label": name, "kind": "stroke", "points": [[10, y], [80, y]], "width": 4}
        for name, y in (("cell", 10), ("background", 40))
    ]
    Path("marks.json").write_text(saved_page(strokes))
    assert not marks_objects("marks.json", DecodeOptions())
    (found,) = MaskSet.checked([find_mask_set("marks.json")], DecodeOptions())
    assert found.mask(0)[[10, 25, 40], 50].tolist() == [1, 255, 0]


def test_for_masks_only_the_tile_that_was_shown_is_marked():
    save(IMAGE, Path("a.png"))
    outline = {"label": "cell", "kind": "outline", "points": [[5, 5], [20, 5], [20, 20], [5, 20]]}
    Path("marks.json").write_text(saved_page([outline], (0, 0, 48, 64)))
    assert marks_objects("marks.json", DecodeOptions())
    (found,) = MaskSet.checked([find_mask_set("marks.json")], DecodeOptions())
    assert found.mask(0)[10, [10, 40, 60]].tolist() == [1, 0, 255]


def test_a_newer_download_of_the_marks_is_taken_unless_it_lacks_an_image():
    Path("marks.json").write_text(saved_page([]))
    Path("marks (1).json").write_text(POINTS["marks.json"])
    assert newest_download("marks.json") == "marks (1).json"
    Path("marks (1).json").write_text(POINTS["marks.json"].replace("a.png", "b.png"))
    with pytest.raises(UserError, match="lacks some"):
        newest_download("marks.json")


@given(st.integers(1, 3000), st.integers(1, 3000), st.floats(0.1, 4), st.integers(0, 99))
def test_the_cores_of_tiles_hold_every_place(width, height, zoom, start):
    scale = ObjectScale(zoom, 448, 56)
    extent = start, start, start + width, start + height
    points = np.random.default_rng(0).uniform(extent[:2], extent[2:], (200, 2))
    boxes = scale.tiles_of(extent, zoom)
    assert (boxes[:, :2] >= start).all() and (boxes[:, 2:] <= extent[2:]).all()
    assert (boxes[:, 2:] - boxes[:, :2]).max() <= 448 / zoom + 1
    holders = sum(are_within(points, scale.core_of(box, extent, zoom, 0.4)) for box in boxes)
    assert holders.min() >= 1
