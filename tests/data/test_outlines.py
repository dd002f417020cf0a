"""One set in every format of annotations, judged by pycocotools and rasterio."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from pycocotools import mask as coco
from rasterio import features, warp

from dinocli.data.annotations import outlines
from dinocli.data.annotations.mask_layouts import find_mask_set
from dinocli.data.annotations.mask_set import MaskSet
from dinocli.data.finding import find_images
from dinocli.errors import UserError
from dinocli.options import DecodeOptions
from tests.helpers import ON_A_MAP, picture, save

WIDTH, HEIGHT, NAMES, SEEDS = 240, 160, ["ash", "zinc"], range(4)


def polygons(seed):
    """Two stars, or for the last image none."""
    rng, angles = np.random.default_rng(seed), np.linspace(0, 6, 9)[:, None]
    rays = np.hstack([np.cos(angles), np.sin(angles)])
    return [(at, rays * rng.uniform(25, 58, (9, 1)) + (60 + 120 * at, 80)) for at in (0, 1) if seed < 3]


def run_lengths(points):
    return coco.frPyObjects([points.ravel().tolist()], HEIGHT, WIDTH)[0]


def truth(seed):
    planes = (coco.decode(run_lengths(points)) * (at + 1) for at, points in polygons(seed))
    return sum(planes, np.zeros((HEIGHT, WIDTH), np.uint8))


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8-sig")


def write_images(folder):
    for seed in SEEDS:
        save(picture(seed, (WIDTH, HEIGHT)), Path(f"{folder}/{seed}.jpg"))


def as_coco(path, folder, segmentation=lambda points: [points.ravel().tolist()], prefix=""):
    write_images(folder)
    images = [{"id": at, "file_name": f"{prefix}{at}.jpg", "width": WIDTH, "height": HEIGHT} for at in SEEDS]
    annotations = [
        {"image_id": seed, "category_id": at + 1, "segmentation": segmentation(points)}
        for seed in SEEDS
        for at, points in polygons(seed)
    ]
    categories = [{"id": at, "name": name} for at, name in enumerate(["all", *NAMES])]
    write(path, {"images": images, "annotations": annotations, "categories": categories})


def compressed(points):
    return (found := run_lengths(points)) | {"counts": found["counts"].decode()}


def uncompressed(points):
    flat = coco.decode(run_lengths(points)).ravel("F")
    return {
        "size": [HEIGHT, WIDTH],
        "counts": np.diff([0, *np.flatnonzero(np.diff(flat)) + 1, flat.size]).tolist(),
    }


def as_bitmap(points):
    Image.fromarray(coco.decode(run_lengths(points))[10:, 2:]).save(file := io.BytesIO(), "PNG")
    return {
        "shape_type": "mask",
        "points": [[2, 10], [WIDTH, HEIGHT]],
        "mask": base64.b64encode(file.getvalue()).decode(),
    }


def as_labelme(shape=lambda points: {"points": points.tolist()}):
    write_images("set")
    for seed in range(3):
        shapes = [{"label": NAMES[at], **shape(points)} for at, points in polygons(seed)]
        write(f"set/{seed}.json", {"shapes": shapes, "imageWidth": WIDTH, "imageHeight": HEIGHT})


def as_yolo(images, labels):
    write_images(images)
    write("set/data.yaml", f"names: {NAMES}")
    for seed in range(3):
        rows = ([at, *(points / (WIDTH, HEIGHT)).ravel()] for at, points in polygons(seed))
        write(f"{labels}/{seed}.txt", "".join(" ".join(map(str, row)) + "\r\n" for row in rows))


def feature(points, **properties):
    geometry = {"type": "Polygon", "coordinates": [[*points.tolist(), points[0].tolist()]]}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def as_qupath():
    write_images("set")
    for seed in range(3):
        found = [
            feature(points, objectType="annotation", classification={"name": NAMES[at]})
            for at, points in polygons(seed)
        ]
        write(f"set/{seed}.geojson", {"type": "FeatureCollection", "features": found} if seed else found)


def as_qgis(crs):
    """One layer over four scenes that lie side by side."""
    Path("set").mkdir()
    found = []
    for seed in SEEDS:
        tifffile.imwrite(f"set/{seed}.tif", np.array(picture(seed, (WIDTH, HEIGHT))), extratags=ON_A_MAP)
        with rasterio.open(f"set/{seed}.tif", "r+") as file:
            file.transform *= rasterio.Affine.translation(seed * WIDTH, 0)
            for at, points in polygons(seed):
                moved = warp.transform(file.crs, crs or "EPSG:4326", *(file.transform * points.T))
                found.append(feature(np.transpose(moved), id=len(found), cover=NAMES[at]))
    stated = {"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}
    write("set/layer.geojson", {"type": "FeatureCollection", "features": found, **stated})


def as_masks(images, masks, names, text):
    write_images(images)
    write(names, text)
    for seed in SEEDS:
        save(Image.fromarray(truth(seed)), Path(masks.format(seed)))


FORMATS = {
    "COCO": lambda: as_coco("set/annotations/instances_train2017.json", "set/train2017"),
    "COCO from Roboflow": lambda: as_coco("set/train/_annotations.coco.json", "set/train"),
    "COCO from Windows": lambda: as_coco("set/result.json", "set/images", prefix="C:\\work\\"),
    "RLE": lambda: as_coco("set/annotations/instances_default.json", "set/images/default", compressed),
    "plain RLE": lambda: as_coco("set/a.json", "set", uncompressed),
    "LabelMe": as_labelme,
    "LabelMe's bitmaps": lambda: as_labelme(as_bitmap),
    "YOLO": lambda: as_yolo("set/images/train", "set/labels/train"),
    "YOLO from Roboflow": lambda: as_yolo("set/train/images", "set/train/labels"),
    "QuPath": as_qupath,
    "QGIS": lambda: as_qgis("urn:ogc:def:crs:EPSG::3857"),
    "QGIS in degrees": lambda: as_qgis(None),
    "VOC": lambda: as_masks(
        "set/JPEGImages", "set/SegmentationClass/{}.png", "set/class_names.txt", "_background_\nash\nzinc"
    ),
    "Roboflow": lambda: as_masks(
        "set/train",
        "set/train/{}_mask.png",
        "set/train/_classes.csv",
        "Pixel Value, Class\n0, background\n1, ash\n2, zinc",
    ),
}


def read(source="set", unmarked=None, asked=None):
    return MaskSet.checked([find_mask_set(source, asked)], DecodeOptions(), unmarked)[0]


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
    shapes = [
        ("a", each) for each in outlines._coco_geometries(packed | {"counts": packed["counts"].decode()})
    ]
    size = bitmap.shape[::-1]
    np.testing.assert_array_equal(outlines.Drawing(*size, shapes).read((0, 0, *size), {"a": 1}), bitmap)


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
        ("box", "rectangle", [[100, 90], [10, 10]]),
        ("line", "linestrip", [[120, 20], [200, 20], [200, 100]]),
        ("__ignore__", "rectangle", [[0, 150], [10, 160]]),
        ("_background_", "point", [[150, 140]]),
    ]
    write(
        "set/0.json",
        {"shapes": [dict(zip(("label", "shape_type", "points"), each, strict=True)) for each in shapes]},
    )
    found, sparse = read(), read(unmarked=0)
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
    with pytest.raises(UserError, match="None of the images"):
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


@pytest.mark.parametrize(
    ("name", "path", "content", "message"),
    [
        ("YOLO", "labels/train/1.txt", "0 .5 .5 .1 .1", "box without an outline"),
        ("YOLO", "labels/train/1.txt", "0 5 5 90 5 90 90", "from 0 to 1"),
        ("YOLO", "data.yaml", "{names: [a, b], kpt_shape: [4, 2]}", "key points"),
        ("QGIS", "layer.geojson", [feature(np.eye(3, 2) * 200)], "cannot be put on the image's map"),
        ("LabelMe", "1.json", '{"shapes": [', "Cannot read the outlines in set/1.json"),
        ("LabelMe", "1.json", {"shapes": [{"points": [[1, 2], [3, 4], [5, 9]]}]}, "lacks 'label'"),
        ("LabelMe", "1.json", {"shapes": [], "imageWidth": 9}, "is 9 × 160 pixels"),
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
