"""One set in every format of annotations, judged by pycocotools and rasterio."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as coco
from rasterio import features, warp

import dinocli
from dinocli.data.annotations import readers
from dinocli.data.annotations.mask_layouts import find_labelled, find_mask_set, is_mask_set
from dinocli.data.annotations.records import Units
from dinocli.data.decode.decoding import open_scene
from dinocli.data.finding import find_images
from dinocli.errors import UserError
from dinocli.options import Columns, DecodeOptions
from tests.helpers import picture, save
from tests.support.annotations import (
    BITMAPS,
    FORMATS,
    HEIGHT,
    NAMES,
    POLYGONS,
    SEEDS,
    WIDTH,
    as_coco,
    as_cvat,
    as_labelme,
    as_qgis,
    as_stack,
    as_yolo,
    bitmap,
    feature,
    polygons,
    read,
    truth,
    write,
    write_images,
)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_classes_and_masks(name):
    FORMATS[name]()
    found = read()
    assert found.names == {0: "background", 1: "ash", 2: "zinc"} and len(found.images) == 4
    for seed in SEEDS:
        assert np.mean(found.mask(seed) == truth(seed)) > 0.998
        np.testing.assert_array_equal(found.mask(seed, (30, 50, 200, 90)), found.mask(seed)[50:90, 30:200])


@pytest.mark.parametrize(
    ("name", "file"), [("plain RLE", "a.json"), ("QGIS", "layer.geojson"), ("YOLO", "data.yaml")]
)
def test_the_file_itself_may_be_named(name, file):
    FORMATS[name]()
    np.testing.assert_array_equal(read(f"set/{file}").pixels, read().pixels)


@given(arrays(np.uint8, st.tuples(st.integers(1, 60), st.integers(1, 60)), elements=st.integers(0, 1)))
def test_run_lengths_are_read_as_pycocotools_writes_them(bitmap):
    packed = coco.encode(np.asfortranarray(bitmap))
    found = {"image_id": 1, "category_id": 1, "segmentation": packed | {"counts": packed["counts"].decode()}}
    shape = readers._coco_shape(readers._CocoObject.model_validate(found))
    np.testing.assert_array_equal(shape.bitmap(), bitmap)


@pytest.mark.parametrize("name", POLYGONS | BITMAPS)
def test_every_format_gives_the_same_records(name, caplog):
    FORMATS[name]()
    images = find_mask_set("set")
    assert "Read 6 annotations" in caplog.text
    for seed in range(3):
        marks = images.masks[seed]
        records = marks.annotations[2 * seed : 2 * seed + 2] if marks.is_layer else marks.annotations
        assert [each.label for each in records] == NAMES
        for (canvas, _, shape, *_), (_, points) in zip(records, polygons(seed), strict=True):
            if name in BITMAPS:
                np.testing.assert_array_equal(shape.bitmap(), bitmap(points)[shape.top :, shape.left :])
                continue
            (ring,) = shape.paths
            if canvas.units is Units.MAP:
                place = open_scene(images, seed, DecodeOptions()).georeference
                moved = warp.transform(canvas.crs or "OGC:CRS84", place.profile["crs"], *ring.T)
                ring = place.on_map(np.transpose(moved), backwards=True)
            ring = ring * (WIDTH, HEIGHT) if canvas.units is Units.SHARES else ring
            # A Shapefile turns its rings one way.
            np.testing.assert_allclose(np.sort(ring[: len(points)], 0), np.sort(points, 0), atol=1e-4)


_ODD_VALUES = [
    "null",
    "[]",
    "{}",
    '""',
    '"x"',
    "-1",
    "0",
    "1e999",
    "NaN",
    "true",
    "9" * 30,
    "[[[]]]",
    "3e8",
    "0.5",
]


def mutated(content, rng):
    """Most often a value is replaced, so that the file still parses."""
    values = list(re.finditer(rb'"[^"]*"|-?[0-9.]+|\[[^][]*\]', content))
    start = int(rng.integers(len(content)))
    match rng.integers(6):
        case 0:
            return content[:start]
        case 1:
            return content[:start] + rng.bytes(2) + content[start + 2 :]
    start, end = values[rng.integers(len(values))].span()
    return content[:start] + rng.choice(_ODD_VALUES).encode() + content[end:]


@pytest.mark.parametrize("name", [*POLYGONS, *BITMAPS])
def test_a_mutated_file_is_read_or_refused_by_name(name):
    FORMATS[name]()
    file = find_mask_set("set").masks[1].file
    content = file.read_bytes()
    rng = np.random.default_rng(0)
    refused = 0
    for _ in range(30):
        file.write_bytes(mutated(content, rng))
        try:
            read(str(file) if name in ("CVAT", "CVAT's brush", "COCO") else "set")
        except UserError as error:
            refused += 1
            assert file.name in str(error) or str(error).startswith("set has no masks")
    assert refused


def test_a_layer_is_burned_as_rasterio_burns_it():
    as_qgis("EPSG:3857")
    layer = json.loads(Path("set/layer.geojson").read_text("utf-8-sig"))["features"]
    with rasterio.open("set/1.tif") as file:
        shapes = [
            (
                warp.transform_geom("EPSG:3857", file.crs, each["geometry"]),
                NAMES.index(each["properties"]["cover"]) + 1,
            )
            for each in layer
        ]
        np.testing.assert_array_equal(
            read().mask(1), features.rasterize(shapes, file.shape, transform=file.transform)
        )


def test_labelmes_other_shapes_and_one_within_another():
    write_images("set")
    shapes = [
        ("disc", "circle", [[50, 50], [70, 50]]),
        ("box", "polygon", [[100, 90], [10, 90], [10, 10], [100, 10]]),
        ("line", "linestrip", [[120, 20], [200, 20], [200, 100]]),
        ("__ignore__", "rectangle", [[0, 150], [10, 160]]),
        ("_background_", "point", [[150, 140]]),
    ]
    write(
        "set/0.json",
        {"shapes": [dict(zip(("label", "shape_type", "points"), each, strict=True)) for each in shapes]},
    )
    found, sparse = read(unmarked=255), read(unmarked=0)
    assert found.names == sparse.names == {0: "background", 1: "box", 2: "disc", 3: "line"}
    disc = np.pi * 400
    assert found.pixels[0, [1, 2, 3, 255]] == pytest.approx([7200 - disc, disc, 1675, 100], rel=0.02)
    assert sparse.pixels.sum(0)[0] == pytest.approx(np.pi * 25, rel=0.05)


def test_a_thin_object_shows_on_a_larger_one_and_spellings_are_one_class():
    write_images("set")
    crack, slab = (
        np.array([(0, 0), (4, 0), (204, 150), (200, 150)]),
        np.array([(50, 40), (150, 40), (100, 140)]),
    )
    write(
        "set/0.geojson",
        [feature(crack, label="crack"), feature(slab, label="slab"), feature(slab + 90, label="slab")],
    )
    write("set/1.geojson", [feature(slab, label="Slab ")])
    write("set/2.geojson", [feature(slab, objectType="annotation")])
    found = read()
    assert found.names == {0: "background", 1: "crack", 2: "slab"}
    assert [found.mask(row)[75, 102] for row in range(3)] == [1, 2, 255]


def test_labels_that_match_no_image_and_images_in_two_files_are_refused():
    FORMATS["YOLO"]()
    for path in Path("set/labels/train").iterdir():
        path.rename(path.with_stem(f"x{path.stem}"))
    with pytest.raises(UserError, match=r"3 images match no image in set \(set/labels/train/x0\.txt"):
        read()
    as_coco("two/a.json", "two"), as_coco("two/b.json", "two")
    with pytest.raises(UserError, match="Several files annotate"):
        read("two")


def test_images_that_are_not_annotated_yet_are_no_background(caplog):
    as_labelme()
    assert len(read(asked=find_images(["set"], for_labels=False)).images) == 3
    for seed in range(10, 20):
        save(picture(seed), Path(f"set/{seed}.jpg"))
    assert len(read().images) == 3 and "Left out 11 images" in caplog.text


DOT = {"label": "a", "points": [[1, 2], [3, 4]]}


@pytest.mark.parametrize(
    ("name", "path", "content", "message"),
    [
        ("YOLO", "labels/train/1.txt", "0 .5 .5 .1 .1", "box without an outline"),
        ("YOLO", "labels/train/1.txt", "0 5 5 90 5 90 90", "from 0 to 1"),
        ("YOLO", "data.yaml", "{names: [a, b], kpt_shape: [4, 2]}", "key points"),
        ("QGIS", "layer.geojson", [feature(np.eye(3, 2) * 200)], "cannot be put on the image's map"),
        ("LabelMe", "1.json", '{"shapes": [', "Cannot read the annotations in set/1.json"),
        ("LabelMe", "1.json", {"shapes": [{"points": [[1, 2], [3, 4], [5, 9]]}]}, "lacks 'label'"),
        ("LabelMe", "1.json", {"shapes": [DOT], "imageWidth": 9, "imageHeight": 160}, "is 9 × 160 pixels"),
        ("LabelMe", "1.json", {"shapes": [DOT | {"shape_type": "rectangle"}]}, "box without an outline"),
        ("LabelMe", "1.json", {"shapes": [DOT | {"shape_type": "point"}]}, "point without an outline"),
        (
            "plain RLE",
            "a.json",
            '{"images": [], "categories": [], "annotations": [],}',
            "a.json: invalid JSON",
        ),
        (
            "QuPath",
            "1.geojson",
            '{"type": "Feature", "geometry": {"type": "Point", "coordinates": ["x"]}}',
            "number",
        ),
        ("VOC", "SegmentationClass/9.png", "", "1 mask matches no image"),
        ("QuPath", "1.geojson", [feature(np.eye(3, 2), a="x", b="y")], "any of a, b may be the class"),
        ("QGIS", "other.geojson", [feature(np.eye(3, 2))], "Give one of them"),
    ],
)
def test_bad_outlines_are_named(name, path, content, message):
    FORMATS[name]()
    write(f"set/{path}", content)
    with pytest.raises(UserError, match=message):
        read()


def test_boxes_are_no_outlines():
    as_coco("set/a.json", "set", lambda _: [])
    with pytest.raises(UserError, match="box without an outline"):
        read()


def test_yolos_names_stay_text_and_its_splits_are_followed():
    as_yolo("set/images/monday", "set/labels/monday")
    as_yolo("set/images/friday", "set/labels/friday")
    write("set/data.yaml", "names: [no, 010]\ntrain: images/monday\nval: images/friday")
    found = read()
    assert found.names == {0: "background", 1: "no", 2: "010"}
    assert [found.images.splits[row] for row in (0, 4)] == ["val", "train"]
    Path("set/images/friday/1.jpg").unlink()  # monday's 1.jpg must not stand in for it
    with pytest.raises(UserError, match=r"friday/1\.txt"):
        read()


@pytest.mark.parametrize(
    ("properties", "names"),
    [
        (lambda at: {"id": at + 1}, ["object"]),
        (lambda at: {"OBJECTID": at + 1, "name": f"field {at}"}, ["object"]),
        (lambda at: {"id": at % 2 + 1}, ["1", "2"]),
        (lambda at: {"fid": at, "class": float(at % 2 + 1)}, ["1", "2"]),
        (lambda at: {"label": "a" if at else None}, ["a"]),
    ],
)
def test_an_id_or_a_null_is_no_class(properties, names):
    write_images("set")
    write("set/0.geojson", [feature(np.eye(3, 2) * 30 + 35 * at, **properties(at)) for at in range(4)])
    assert list(read().names.values()) == ["background", *names]


def test_qupaths_ignore_is_background_and_its_regions_are_no_class(caplog):
    write_images("set")
    square = np.array([(0, 0), (20, 0), (20, 20), (0, 20)])
    drawn = {"Tumor": square + 50, "Ignore*": square, "Region*": square * 7}
    write("set/0.geojson", [feature(ring, classification={"name": name}) for name, ring in drawn.items()])
    found = read("set/0.geojson", unmarked=0)
    assert found.names == {0: "background", 1: "Tumor"} and found.pixels[0, :2].tolist() == [400, 400]
    assert "regions" in caplog.text


def test_cvats_layers_and_ellipses():
    as_cvat(
        lambda name, _: {
            "ash": '<ellipse label="ash" cx="100" cy="80" rx="60" ry="10" rotation="90" z_order="1"/>',
            "zinc": '<polygon label="zinc" points="98,70;102,70;102,150;98,150" z_order="0"/>',
        }[name]
    )
    mask = read().mask(0)
    assert mask[[25, 80, 145, 80], [100, 100, 100, 130]].tolist() == [1, 1, 2, 0]


def test_samples_on_a_map_leave_the_rest_unmarked_and_traced_objects_do_not(caplog):
    as_qgis("EPSG:3857")
    assert not read().pixels[:, 255].any()
    layer = json.loads(Path("set/layer.geojson").read_text("utf-8-sig"))
    for each in layer["features"]:
        ring = np.array(each["geometry"]["coordinates"][0])
        each["geometry"]["coordinates"] = [(ring.mean(0) + (ring - ring.mean(0)) / 4).tolist()]
    layer["features"].append(feature(ring + 1e5, cover="ash"))
    write("set/layer.geojson", layer)
    assert read().classes == [1, 2] and read(unmarked=255).classes == [0, 1, 2]
    assert "Left out 1 shape that no image has a pixel of" in caplog.text


def test_the_empty_slices_of_a_sparsely_labelled_stack_are_left_out():
    as_stack()
    tifffile.imwrite("set/images/a.tif", np.zeros((9, HEIGHT, WIDTH), np.uint8))
    tifffile.imwrite("set/masks/a.tif", truth(0) * (np.arange(9) == 5)[:, None, None])
    found = read()
    assert list(found.images.paths()) == ["set/images/a.tif#5"]
    np.testing.assert_array_equal(found.mask(0), truth(0))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.json", {"classes": NAMES, "labels": {str(seed): seed % 2 for seed in SEEDS}}),
        (
            "export.json",
            [
                {"image": f"/data/{seed}.jpg", "annotation_id": seed, "choice": NAMES[seed % 2]}
                for seed in SEEDS
            ],
        ),
    ],
)
def test_labels_of_whole_images_are_classes(name, content):
    write_images("set/data")
    write(f"set/{name}", content)
    labels = find_labelled("set", Columns()).labels
    assert not is_mask_set("set") and [labels[row] for row in SEEDS] == NAMES * 2


def test_folders_with_boxes_are_classes_only_if_asked(weights):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    write_images("set/cat"), write_images("set/dog")
    write("set/cat/0.xml", f"<annotation><object><name>cat</name>{box}</object></annotation>")
    with pytest.raises(UserError, match=r"0\.xml has a box.*--task classes"):
        dinocli.predict("set", "set", weights, task="masks", out="out")
    with pytest.raises(UserError, match=r"mark 1 object.*--task classes"):
        dinocli.predict("set", "set", weights, out="out")
    assert len(dinocli.predict("set", "set", weights, task="classes")["predictions"]) == 8
