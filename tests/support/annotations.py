"""One set of shapes, written as each labelling tool writes it."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pyogrio
import rasterio
import tifffile
from PIL import Image
from pycocotools import mask as coco
from rasterio import warp

from dinocli.data.annotations.mask_layouts import find_mask_set
from dinocli.data.annotations.mask_set import MaskSet
from dinocli.options import DecodeOptions
from tests.helpers import ON_A_MAP, picture, save

WIDTH, HEIGHT, NAMES, SEEDS = 240, 160, ["ash", "zinc"], range(4)


def read(source="set", unmarked=None, asked=None):
    return MaskSet.checked([find_mask_set(source, asked)], DecodeOptions(), unmarked)[0]


def polygons(seed):
    """Two stars, or for the last image none."""
    rng, angles = np.random.default_rng(seed), np.linspace(0, 6, 9)[:, None]
    rays = np.hstack([np.cos(angles), np.sin(angles)])
    return [(at, rays * rng.uniform(25, 58, (9, 1)) + (60 + 120 * at, 80)) for at in (0, 1) if seed < 3]


def run_lengths(points):
    return coco.frPyObjects([points.ravel().tolist()], HEIGHT, WIDTH)[0]


def bitmap(points):
    return coco.decode(run_lengths(points))


def truth(seed):
    return sum(
        (bitmap(points) * (at + 1) for at, points in polygons(seed)), np.zeros((HEIGHT, WIDTH), np.uint8)
    )


def painted(seed):
    """An image that shows its stars."""
    tints = np.uint8([[0, 0, 0], [180, 0, 0], [0, 0, 180]])
    return np.array(picture(seed, (WIDTH, HEIGHT))) // 4 + tints[truth(seed)]


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8-sig")


def write_images(folder):
    for seed in SEEDS:
        save(Image.fromarray(painted(seed)), Path(f"{folder}/{seed}.jpg"))


def runs_of(flat):
    return np.diff([0, *np.flatnonzero(np.diff(flat, prepend=0)), flat.size]).tolist()


def as_coco(path, folder, segmentation=lambda points: [points.ravel().tolist()], prefix="", spelled=int):
    write_images(folder)
    images = [{"id": at, "file_name": f"{prefix}{at}.jpg", "width": WIDTH, "height": HEIGHT} for at in SEEDS]
    annotations = [
        {
            "image_id": spelled(seed),
            "category_id": spelled(at + 1),
            "segmentation": segmentation(points),
            "bbox": coco.toBbox(run_lengths(points)).tolist(),
        }
        for seed in SEEDS
        for at, points in polygons(seed)
    ]
    categories = [{"id": at, "name": name} for at, name in enumerate(["all", *NAMES])]
    write(path, {"images": images, "annotations": annotations, "categories": categories})


def compressed(points):
    return (found := run_lengths(points)) | {"counts": found["counts"].decode()}


def uncompressed(points):
    return {"size": [HEIGHT, WIDTH], "counts": runs_of(bitmap(points).ravel("F"))}


def as_bitmap(points):
    Image.fromarray(bitmap(points)[10:, 2:]).save(file := io.BytesIO(), "PNG")
    encoded = base64.b64encode(file.getvalue()).decode()
    return {"shape_type": "mask", "points": [[2, 10], [WIDTH, HEIGHT]], "mask": encoded}


def as_labelme(shape=lambda points: {"points": points.tolist()}, images="set"):
    write_images(images)
    for seed in range(3):
        shapes = [{"label": NAMES[at], **shape(points)} for at, points in polygons(seed)]
        sizes = {"imageWidth": float(WIDTH), "imageHeight": HEIGHT}
        write(f"set/{seed}.json", {"shapes": shapes, "imagePath": f"..\\{images}\\{seed}.jpg", **sizes})
    if images != "set":
        write("set/3.json", {"shapes": [], "imagePath": f"..\\{images}\\3.jpg"})


def as_labelme_datasets():
    """Each folder numbers its classes in the order in which they were drawn."""
    for seed in SEEDS:
        order = [1, 2] if seed % 2 else [2, 1]
        save(Image.fromarray(painted(seed)), Path(f"set/{seed}_json/img.png"))
        save(Image.fromarray(np.uint8([0, *order])[truth(seed)]), Path(f"set/{seed}_json/label.png"))
        Path(f"set/{seed}_json/label_names.txt").write_text(
            "\n".join(["_background_", *(NAMES[at - 1] for at in order)])
        )


def as_yolo(images, labels, more=""):
    write_images(images)
    write("set/data.yaml", f"names: {NAMES}\n{more}")
    for seed in range(3):
        rows = ([at, *(points / (WIDTH, HEIGHT)).ravel()] for at, points in polygons(seed))
        write(f"{labels}/{seed}.txt", "".join(" ".join(map(str, row)) + "\r\n" for row in rows))


def cvat_polygon(name, points):
    return f'<polygon label="{name}" points="{";".join(f"{x},{y}" for x, y in points)}" z_order="0"/>'


def cvat_brush(name, points):
    runs = ", ".join(map(str, runs_of(bitmap(points)[10:, 2:].ravel())))
    return f'<mask label="{name}" rle="{runs}" left="2" top="10" width="{WIDTH - 2}" height="{HEIGHT - 10}"/>'


def as_cvat(element=cvat_polygon):
    write_images("set/images/default")
    images = (
        f'<image id="{seed}" name="{seed}.jpg" width="{WIDTH}" height="{HEIGHT}">'
        + "".join(element(NAMES[at], points) for at, points in polygons(seed))
        + "</image>"
        for seed in SEEDS
    )
    write("set/annotations.xml", f"<annotations>\n<version>1.1</version>{''.join(images)}</annotations>")


def studio_polygon(name, points):
    return {"points": (100 * points / (WIDTH, HEIGHT)).tolist(), "polygonlabels": [name]}


def studio_brush(name, points):
    """Short runs are spelled out, as Label Studio's own packer does."""
    values = np.repeat(bitmap(points).ravel() * 255, 4)
    bits = f"{len(values):032b}{7:05b}" + "".join(f"{size - 1:04b}" for size in (3, 4, 8, 16))
    start = 0
    for length in filter(None, runs_of(values)):
        value = f"{values[start]:08b}"
        bits += f"000{length - 1:03b}{value * length}" if length <= 8 else f"111{length - 1:016b}{value}"
        start += length
    bits += "0" * (-len(bits) % 8)
    return {"rle": [int(bits[at : at + 8], 2) for at in range(0, len(bits), 8)], "brushlabels": [name]}


def as_label_studio(value=studio_polygon, is_minimal=False):
    write_images("set/images")
    sizes = {"original_width": WIDTH, "original_height": HEIGHT}
    tasks = []
    for seed in SEEDS:
        values = [value(NAMES[at], points) for at, points in polygons(seed)]
        data = {"image": f"/data/upload/1/8f3a90bc-{seed}.jpg"}
        results = [
            {"id": f"r{at}", "from_name": "label", "value": each, **sizes} for at, each in enumerate(values)
        ]
        answers = [{"result": results}, {"result": [], "was_cancelled": True}]
        minimal = data | {"annotation_id": seed, "label": [each | sizes for each in values]}
        tasks.append(minimal if is_minimal else {"data": data, "annotations": answers})
    write("set/project-1-at-2026.json", tasks)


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


def write_scenes(folder):
    """Four that lie side by side. It gives their coordinate system and the matrix of each."""
    Path(folder).mkdir(parents=True)
    matrices = []
    for seed in SEEDS:
        tifffile.imwrite(f"{folder}/{seed}.tif", painted(seed), extratags=ON_A_MAP)
        with rasterio.open(f"{folder}/{seed}.tif", "r+") as file:
            matrices.append(np.reshape(file.transform, (3, 3)) @ [[1, 0, seed * WIDTH], [0, 1, 0], [0, 0, 1]])
            file.transform = rasterio.Affine(*matrices[-1][:2].ravel())
            crs = file.crs
    return crs, matrices


def as_qgis(crs, kind="geojson"):
    """One layer over all the scenes."""
    own, matrices = write_scenes("set")
    found = []
    for seed, matrix in zip(SEEDS, matrices, strict=True):
        for at, points in polygons(seed):
            moved = warp.transform(own, crs or "EPSG:4326", *(points @ matrix[:2, :2].T + matrix[:2, 2]).T)
            found.append(
                feature(np.transpose(moved), gid=len(found), osm_id=f"w{len(found)}", cover=NAMES[at])
            )
    stated = {"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}
    write(layer := Path("set/layer.geojson"), {"type": "FeatureCollection", "features": found, **stated})
    if kind != "geojson":
        meta, _, geometries, columns = pyogrio.raw.read(layer)
        pyogrio.raw.write(
            f"set/layer.{kind}", geometries, columns, meta["fields"], crs=crs, geometry_type="Polygon"
        )
        layer.unlink()


def as_one_raster():
    """It has twice the scenes' resolution."""
    crs, matrices = write_scenes("set/images")
    values = np.hstack([truth(seed) for seed in SEEDS]).repeat(2, 0).repeat(2, 1)
    transform = rasterio.Affine(*(matrices[0] * [0.5, 0.5, 1])[:2].ravel())
    write("set/masks/class_names.txt", "background\nash\nzinc")
    with rasterio.open(
        "set/masks/all.tif", "w", "GTiff", *values.shape[::-1], 1, crs, transform, "uint8", 0
    ) as file:
        file.write(values, 1)


def as_masks(images, masks, names, text):
    write_images(images)
    write(names, text)
    for seed in SEEDS:
        save(Image.fromarray(truth(seed)), Path(masks.format(seed)))


def as_masks_of_classes(pattern):
    write_images("set/images")
    for seed in SEEDS:
        for at, name in enumerate(NAMES, 1):
            save(Image.fromarray(truth(seed) == at), Path(pattern.format(seed=seed, name=name)))


def as_stack():
    write("set/class_names.txt", "background\nash\nzinc")
    for folder, plane, axes in (("images", painted, "ZYXS"), ("masks", truth, "ZYX")):
        Path(f"set/{folder}").mkdir()
        tifffile.imwrite(
            f"set/{folder}/a.tif", np.stack([*map(plane, SEEDS)]), imagej=True, metadata={"axes": axes}
        )


POLYGONS = {
    "COCO": lambda: as_coco("set/annotations/instances_train2017.json", "set/train2017"),
    "COCO from Roboflow": lambda: as_coco("set/train/_annotations.coco.json", "set/train"),
    "COCO from Windows": lambda: as_coco("set/result.json", "set/images", prefix="C:\\work\\"),
    "COCO with ids as text": lambda: as_coco("set/a.json", "set", spelled=str),
    "LabelMe": as_labelme,
    "LabelMe apart from its images": lambda: as_labelme(images="photos"),
    "YOLO": lambda: as_yolo("set/images/train", "set/labels/train"),
    "YOLO from Roboflow": lambda: as_yolo("set/train/images", "set/train/labels", "train: ../train/images"),
    "YOLO in deeper folders": lambda: as_yolo("set/images/train/left", "set/labels/train/left"),
    "YOLO elsewhere": lambda: as_yolo("far/images/a", "far/labels/a", "path: ../far\ntrain: images/a"),
    "CVAT": as_cvat,
    "Label Studio": as_label_studio,
    "Label Studio's JSON-MIN": lambda: as_label_studio(is_minimal=True),
    "QuPath": as_qupath,
    "QGIS": lambda: as_qgis("urn:ogc:def:crs:EPSG::3857"),
    "QGIS in degrees": lambda: as_qgis(None),
    "GeoPackage": lambda: as_qgis("EPSG:4326", "gpkg"),
    "Shapefile": lambda: as_qgis("EPSG:3857", "shp"),
}
BITMAPS = {
    "RLE": lambda: as_coco("set/annotations/instances_default.json", "set/images/default", compressed),
    "plain RLE": lambda: as_coco("set/a.json", "set", uncompressed),
    "LabelMe's bitmaps": lambda: as_labelme(as_bitmap),
    "CVAT's brush": lambda: as_cvat(cvat_brush),
    "Label Studio's brush": lambda: as_label_studio(studio_brush),
}
PICTURES = {
    "VOC": lambda: as_masks(
        "set/JPEGImages", "set/SegmentationClass/{}.png", "set/class_names.txt", "_background_\nash\nzinc"
    ),
    "Roboflow": lambda: as_masks(
        "set/train",
        "set/train/{}_mask.png",
        "set/train/_classes.csv",
        "Pixel Value, Class\n0, background\n1, ash\n2, zinc",
    ),
    "LabelMe's datasets": as_labelme_datasets,
    "a file for each class": lambda: as_masks_of_classes("set/masks/{seed}_{name}.png"),
    "a folder for each class": lambda: as_masks_of_classes("set/masks/{name}/{seed}.png"),
    "a stack": as_stack,
    "one raster": as_one_raster,
}
FORMATS = POLYGONS | BITMAPS | PICTURES
