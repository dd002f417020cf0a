"""Outlines and tiles, judged by GDAL and by the rules of QuPath's reader."""

import csv
import json
import struct
from pathlib import Path

import numpy as np
import openslide
import pydicom
import pyogrio.raw
import pytest
import rasterio
import tifffile
from PIL import Image
from rasterio import CRS, Affine, features, warp

import dinocli
from dinocli.errors import UserError
from tests.helpers import ROOT, dicom
from tests.support.annotations import feature, read, write
from tests.support.masks import marked, write_marked

SITE_GRID = 'LOCAL_CS["site",LOCAL_DATUM["site",0],UNIT["metre",1]]'
MAPS = {
    "turned": (
        "EPSG:32633",
        Affine.translation(500_000, 4_000_000) @ Affine.rotation(25) @ Affine.scale(10, -10),
    ),
    "no code": ("+proj=laea +lat_0=47 +lon_0=9 +datum=WGS84", Affine(2, 0, 100, 0, -2, 300)),
    "site grid": (SITE_GRID, Affine(0.05, 0, 10, 0, -0.05, 20)),
}
PIXELS = np.array(marked(9)[0])


@pytest.fixture(scope="module")
def saved(tmp_path_factory, weights):
    folder = tmp_path_factory.mktemp("outlines")
    write_marked(folder / "set", range(3))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dinocli.evaluation.mask_fitting.STEPS", 120)
        patch.setattr("dinocli.evaluation.mask_fitting._SHARE_FOR_A_FOLD", 0.05)
        dinocli.predict(examples=folder / "set", model=weights, save=folder / "p.safetensors", size=48)
    return folder / "p.safetensors"


def write_map(name):
    crs, transform = MAPS[name]
    with rasterio.open("map.tif", "w", "GTiff", 96, 48, 3, crs, transform, "uint8") as file:
        file.write(PIXELS.transpose(2, 0, 1))


def rings_of(wkb):
    """A polygon's, from little-endian well-known binary."""
    start = 9
    for _ in range(struct.unpack_from("<I", wkb, 5)[0]):
        (points,) = struct.unpack_from("<I", wkb, start)
        yield np.frombuffer(wkb, "<f8", 2 * points, start + 4).reshape(-1, 2).tolist()
        start += 4 + 16 * points


def read_by_gdal(path, crs):
    """The polygons in `crs`, and the fields."""
    meta, _, geometries, columns = pyogrio.raw.read(path)
    shapes = [{"type": "Polygon", "coordinates": list(rings_of(each))} for each in geometries]
    stated = CRS.from_user_input(meta["crs"])
    if stated.is_geographic:
        shapes = warp.transform_geom(stated, crs, shapes)
    return shapes, dict(zip(meta["fields"], columns, strict=True)), stated


@pytest.mark.parametrize("name", MAPS)
def test_gdal_burns_the_outlines_back_into_the_mask(saved, name):
    write_map(name)
    dinocli.predict("map.tif", model=saved, out="out", outlines="shapes")
    with rasterio.open("out/map.tif") as file:
        shapes, fields, stated = read_by_gdal("shapes/map.geojson", file.crs)
        pairs = zip(shapes, map(int, fields["class"]), strict=True)
        burned = features.rasterize(pairs, file.shape, transform=file.transform)
        assert burned.any() and np.array_equal(burned, file.read(1))
    assert stated.is_geographic == (name != "site grid")


@pytest.mark.parametrize("name", MAPS)
def test_gdal_finds_a_tiles_corners(images, weights, name):
    write_map(name)
    dinocli.predict("map.tif", images, weights, tile=48, out="tiles.geojson")
    crs, transform = MAPS[name]
    (_, tile), *_ = read_by_gdal("tiles.geojson", crs)
    corners = [~transform @ point for point in tile["coordinates"][0][:4]]
    assert sorted(np.round(corners, 2).tolist()) == [[48, 0], [48, 48], [96, 0], [96, 48]]


def assert_qupath_reads(path, kind):
    content = json.loads(Path(path).read_text(), parse_constant=pytest.fail)
    assert content["type"] == "FeatureCollection" and content["features"]
    for each in content["features"]:
        properties = each["properties"]
        colour = properties["classification"]["color"]
        assert each["type"] == "Feature" and "id" not in each and properties["objectType"] == kind
        assert isinstance(properties["classification"]["name"], str)
        assert len(colour) == 3 and all(type(part) is int and 0 <= part < 256 for part in colour)
        assert all(type(value) is float for value in properties["measurements"].values())
        assert None not in properties.values()
        assert all(len(ring) > 3 and ring[0] == ring[-1] for ring in each["geometry"]["coordinates"])
    return content["features"]


def test_qupath_reads_outlines_and_tiles(saved, images, weights):
    Image.fromarray(PIXELS).save("slide.png")
    dinocli.predict("slide.png", model=saved, out="out", outlines="shapes")
    dinocli.predict("slide.png", images, weights, tile=48, out="classes.geojson")
    dinocli.anomalies("slide.png", images, weights, tile=48, size=32, threshold=1e-6, out="defects.geojson")
    assert_qupath_reads("shapes/slide.geojson", "annotation")
    assert "confidence" in assert_qupath_reads("classes.geojson", "tile")[0]["properties"]["measurements"]
    assert_qupath_reads("defects.geojson", "tile")


def test_qupath_counts_from_the_corner_of_a_slides_scanned_part(saved, monkeypatch):
    stated = {"openslide.bounds-x": "30", "openslide.bounds-y": "10"}
    monkeypatch.setattr(openslide.OpenSlide, "properties", stated)
    Path("set").mkdir()
    tifffile.imwrite(
        "set/a.svs", PIXELS, tile=(16, 16), compression="jpeg", description="Aperio Image", metadata=None
    )
    square = np.array([(0, 0), (8, 0), (8, 8), (0, 8)])
    write("set/a.geojson", [feature(square, objectType="annotation", classification={"name": "Tumor"})])
    assert np.argwhere(read().mask(0))[[0, -1]].tolist() == [[10, 30], [17, 37]]
    dinocli.predict("set/a.svs", model=saved, out="out", outlines="shapes", tile=0)
    row = next(csv.DictReader(Path("out/objects.csv").read_text().splitlines()))
    bounds = features.bounds(assert_qupath_reads("shapes/a.geojson", "annotation")[0]["geometry"])
    assert bounds[:2] == (int(row["left"]) - 30, int(row["top"]) - 10)


def pixel_areas():
    rows = csv.DictReader(Path("out/areas.csv").read_text().splitlines())
    return {
        Path(row["path"]).name: (pytest.approx(float(row["area"]) / int(row["pixels"])), row["unit"])
        for row in rows
        if int(row["pixels"])
    }


def test_a_file_states_its_pixels_area_or_else_the_option_does(saved):
    tifffile.imwrite("oblong.ome.tif", PIXELS, metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 3})
    sides = {"PhysicalSizeX": 4, "PhysicalSizeY": 4, "PhysicalSizeXUnit": "nm", "PhysicalSizeYUnit": "nm"}
    tifffile.imwrite("electrons.ome.tif", PIXELS, metadata=sides)
    group = pydicom.Dataset()
    group.PixelMeasuresSequence = [pydicom.Dataset()]
    group.PixelMeasuresSequence[0].PixelSpacing = [0.5, 0.25]
    dicom("enhanced.dcm", PIXELS, "RGB", SharedFunctionalGroupsSequence=[group])
    Image.fromarray(PIXELS).save("photo.png")
    dinocli.predict(sorted(Path().glob("*.*")), model=saved, out="out", pixel_size="0.1x0.2mm")
    assert pixel_areas() == {
        "oblong.ome.tif": (1.5, "um2"),
        "electrons.ome.tif": (1.6e-5, "um2"),
        "enhanced.dcm": (0.125, "mm2"),
        "photo.png": (0.02, "mm2"),
    }


@pytest.mark.parametrize("size", ["0.25", "0um", "-1mm", "3 inches"])
def test_a_pixel_size_needs_a_length_and_a_unit(saved, size):
    with pytest.raises(UserError, match="a length and its unit"):
        dinocli.predict(ROOT / "tests/formats/v1/images", model=saved, out="out", pixel_size=size)
