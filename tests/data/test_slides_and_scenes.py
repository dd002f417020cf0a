"""Slides against OpenSlide's own tiles, and georeferenced rasters against rasterio's."""

import shutil
import zipfile
from pathlib import Path

import imagecodecs
import numpy as np
import openslide
import pytest
import rasterio
import tifffile
from PIL import Image

import dinocli
from dinocli.embedding.rows import read_embeddings
from tests.helpers import TINY, json_lines, picture, scene
from tests.support.pixels import tiles_of

SCENE = scene(0, 192, 128).clip(1, 255)
GLASS = np.random.default_rng(0).normal(240, 2.5, (256, 256, 3)).round().astype(np.uint8)
ON_A_MAP = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)}
FILL = 128


def write_slide(path, values=SCENE, mpp=0.5, levels=1):
    Path(path).parent.mkdir(exist_ok=True)
    with tifffile.TiffWriter(path) as file:
        for level in range(levels):
            text = f"Aperio Image Library v12\n|MPP = {mpp}"
            part = values[:: 4**level, :: 4**level]
            file.write(part, tile=(32, 32), compression="jpeg", description=text, metadata=None)


@pytest.mark.parametrize(("name", "level"), [("a.svs", 0), ("a.svs", 1), ("a.tif", 0)])
def test_a_slides_tiles_are_openslides(name, level):
    write_slide(name, levels=2)
    boxes, tiles = tiles_of(name, size=24, scale=4**-level)
    with openslide.OpenSlide(name) as slide:
        for box, tile in zip(boxes, tiles, strict=True):
            np.testing.assert_array_equal(tile, slide.read_region(box[:2], level, (24, 24)).convert("RGB"))


def test_aperios_jpeg_2000_has_its_true_colours(dino, weights):
    image = picture(0, (64, 64), (200, 100, 60))
    stream = imagecodecs.jpeg2k_encode(
        np.array(image.convert("YCbCr")), codecformat="j2k", mct=False, reversible=True
    )
    layout = {
        "shape": (64, 64, 3),
        "dtype": np.uint8,
        "tile": (64, 64),
        "compression": 33003,
        "photometric": "rgb",
    }
    Path("d").mkdir()
    tifffile.imwrite("d/a.svs", iter([stream]), description="Aperio Image Library", metadata=None, **layout)
    assert np.abs(tiles_of("d", size=64)[1][0] - np.array(image, int)).mean() < 2
    assert "OpenSlide" in dino("embed", shutil.make_archive("d", "zip", "d"), "-m", weights, status=2).stderr


def test_a_damaged_tile_does_not_spoil_the_rest_of_its_slide():
    write_slide("a.svs")
    with tifffile.TiffFile("a.svs") as slide, open("a.svs", "r+b") as file:
        file.seek(slide.pages[0].dataoffsets[1])
        file.write(bytes(64))
    assert [at for at, tile in enumerate(tiles_of("a.svs", size=32)[1]) if tile is None] == [1]


@pytest.mark.parametrize("text", ["", "Aperio Image Library"])
def test_tiles_that_a_scanner_left_out_are_glass(text):
    values = GLASS[:96, :96].copy()
    values[48:, 48:] = SCENE[:48, :48]
    parts = (
        imagecodecs.zlib_encode(values[y : y + 32, x : x + 32].tobytes()) if x and y else b""
        for y in range(0, 96, 32)
        for x in range(0, 96, 32)
    )
    layout = {"shape": values.shape, "dtype": np.uint8, "tile": (32, 32), "compression": "zlib"}
    tifffile.imwrite("a.tif", parts, description=text, metadata=None, **layout)
    assert tiles_of("a.tif", size=48)[0] == [[48, 48, 96, 96]]
    assert (tiles_of("a.tif", size=32, keeps_blank=True)[1][0] == 255).all()


@pytest.mark.parametrize("ending", ["svs", "ndpi", "scn", "bif", "qptiff"])
def test_a_plain_tiff_under_a_slides_name_is_read(ending):
    tifffile.imwrite(f"a.{ending}", SCENE, tile=(32, 32))
    np.testing.assert_array_equal(tiles_of(".", size=128)[1][0], SCENE[:, :128])


def test_the_thumbnail_of_a_mirax_slide_is_not_taken_for_the_slide(dino, weights):
    Image.fromarray(SCENE).save("a.mrxs", "JPEG")
    assert "folder of data" in dino("embed", ".", "-m", weights, status=2).stderr


def sides(embedded):
    return {
        Path(path).stem: box[2] - box[0] for path, box in zip(embedded.paths, embedded.boxes, strict=True)
    }


def test_slides_are_cut_at_one_physical_size(dino, weights):
    write_slide("d/20x.svs")
    write_slide("d/40x.svs", mpp=0.25)
    tifffile.imwrite("d/ome.tif", SCENE, tile=(32, 32), ome=True, metadata={"PhysicalSizeX": 0.4})
    tifffile.imwrite(
        "d/tags.tif", SCENE, tile=(32, 32), resolution=(80_000, 80_000), resolutionunit="centimeter"
    )
    assert sides(dinocli.embed("d", weights, tile=16)) == {"20x": 16, "40x": 32, "ome": 20, "tags": 64}
    assert sides(dinocli.embed("d", weights, tile=16, tile_mpp=1)) == {
        "20x": 32,
        "40x": 64,
        "ome": 40,
        "tags": 128,
    }
    Image.fromarray(SCENE).save("a.png")
    assert (
        "state their resolution"
        in dino("embed", "a.png", "-m", weights, "--tile", 16, "--tile-mpp", 1, status=2).stderr
    )


def test_the_physical_size_travels_with_weights_and_embeddings(dino, weights):
    write_slide("a/20x.svs")
    write_slide("b/40x.svs", mpp=0.25)
    dino("train", TINY, "--data", "a", "--tile", 32, "--set", "train.steps=1")
    assert (
        sides(dinocli.embed("b", "runs/tiny"))
        == sides(dinocli.embed("b", "runs/tiny", tile=32))
        == {"40x": 64}
    )
    for name in "ab":
        dino("embed", name, "-m", weights, "--tile", 32, "-o", f"{name}.npz")
    assert read_embeddings(Path("a.npz")).made_with["tile"][3] == 0.5
    assert json_lines(dino("neighbors", "a.npz", "b").stdout)[0]["box"] == [0, 0, 64, 64]
    assert "--tile-mpp 0.5 and 0.25" in dino("neighbors", "a.npz", "b.npz", status=2).stderr


@pytest.mark.parametrize("ground", [GLASS, np.zeros((256, 256, 1), np.uint16)], ids=["glass", "one value"])
def test_a_tile_with_a_small_mark_is_not_blank(ground):
    marked = ground.copy()
    marked[101:103, 77:79] = 90
    tifffile.imwrite("a.tif", np.hstack([ground, marked]).squeeze())
    assert tiles_of("a.tif", size=256)[0] == [[256, 0, 512, 256]]


def test_dust_on_a_slide_is_no_mark():
    values = np.tile(GLASS, (1, 2, 1))
    values[100:102, 100:102] = values[100:110, 356:366] = 60
    write_slide("a.svs", values)
    assert tiles_of("a.svs", size=256)[0] == [[256, 0, 512, 256]]


def test_a_least_share_of_tissue(dino, weights):
    values = GLASS[:64].copy()
    for tile, columns in enumerate((0, 8, 40, 64)):
        values[:, 64 * tile :][:, :columns] = SCENE[:64, :columns] // 2
    Image.fromarray(values).save("a.png")
    lefts = [
        [box[0] for box in tiles_of("a.png", size=64, min_tissue=each)[0]] for each in (None, 0.25, 0.75)
    ]
    assert lefts == [[64, 128, 192], [128, 192], [192]]
    assert (
        "2 as less than 25% tissue"
        in dino("embed", "a.png", "-m", weights, "--tile", 64, "--min-tissue", 0.25).stderr
    )


def test_a_dark_ground_is_no_tissue():
    values = 245 - GLASS[:64, :128, 0].clip(0, 245)
    values[:, 64:] += SCENE[:64, :64, 0] // 2
    Image.fromarray(values).save("a.png")
    assert tiles_of("a.png", size=64, min_tissue=0.5)[0] == [[64, 0, 128, 64]]


def test_each_scene_of_an_ome_tiff_has_its_own_resolution():
    with tifffile.TiffWriter("a.ome.tif") as file:
        for mpp in (0.5, 0.25):
            file.write(SCENE[:, :128], metadata={"PhysicalSizeX": mpp})
    assert [right - left for left, _, right, _ in tiles_of("a.ome.tif", size=64, mpp=0.5)[0]] == [64] * 4 + [
        128
    ]


def write_scene(values, mask=None, driver="GTiff", **profile):
    shape = dict(zip(("height", "width", "count"), values.shape, strict=True))
    with rasterio.open("a.tif", "w", driver, dtype=values.dtype, **shape, **ON_A_MAP | profile) as file:
        file.write(values.transpose(2, 0, 1))
        if mask is not None:
            file.write_mask(mask)


COMPRESSIONS = [
    "none",
    "lzw",
    "deflate",
    "zstd",
    "lzma",
    "packbits",
    "jpeg",
    "webp",
    "lerc",
    "lerc_deflate",
    "lerc_zstd",
]


@pytest.mark.parametrize("marked_by", ["nodata", "mask"])
@pytest.mark.parametrize(
    "profile",
    [
        *({"compress": each, "tiled": True, "blockxsize": 32, "blockysize": 32} for each in COMPRESSIONS),
        {"compress": "jpeg", "photometric": "ycbcr"},
        {"compress": "lzw", "interleave": "band"},
        {"driver": "COG", "compress": "jpeg"},
    ],
    ids=lambda profile: "-".join(each for each in profile.values() if isinstance(each, str)),
)
def test_a_scenes_tiles_are_rasterios(profile, marked_by):
    values = SCENE.copy()
    values[:, :80] = 0
    write_scene(values, **{"nodata": {"nodata": 0}, "mask": {"mask": values.any(2)}}[marked_by], **profile)
    boxes, tiles = tiles_of("a.tif", size=48)
    with rasterio.open("a.tif") as file:
        theirs = np.where(file.dataset_mask() > 0, file.read(), FILL).transpose(1, 2, 0)
    for (left, top, right, bottom), tile in zip(boxes, tiles, strict=True):
        np.testing.assert_array_equal(tile, theirs[top:bottom, left:right])
    assert (theirs[:, :48] == FILL).all() or (profile["compress"], marked_by) == ("webp", "nodata")
    assert len(boxes) == 9 or (profile["compress"], marked_by) == ("webp", "nodata")


def test_snow_on_a_map_is_no_glass():
    write_scene(GLASS)
    assert len(tiles_of("a.tif", size=128)[0]) == 4


def test_a_colour_map_that_was_added_later_is_used():
    write_scene(np.eye(32, dtype=np.uint8)[..., None])
    with rasterio.open("a.tif", "r+") as file:
        file.write_colormap(1, {0: (0, 100, 0), 1: (250, 0, 0)})
    assert tiles_of("a.tif", size=32)[1][0][0, :2].tolist() == [[250, 0, 0], [0, 100, 0]]


@pytest.mark.parametrize("bands", [1, 3])
def test_gdals_alpha_of_255_among_floats(bands):
    alpha = np.full((128, 192), 255)
    alpha[:, :8] = 0
    write_scene(
        np.dstack([SCENE[..., :bands] / 255, alpha]),
        alpha="yes",
        photometric=["minisblack", "rgb"][bands > 1],
    )
    tile = tiles_of("a.tif", size=128)[1][0]
    assert (tile[:, :8] == 255).all() and (tile[:, 8:] == SCENE[:, 8:128, :bands]).all()


def test_what_lerc_marks_as_missing_stays_missing():
    values = SCENE[..., :1].astype(np.float32) / 255
    values[:, :80] = np.nan
    write_scene(values, compress="lerc")
    boxes, tiles = tiles_of("a.tif", size=64)
    assert boxes[0] == [64, 0, 128, 64] and (tiles[0][:, :16] == FILL).all()
    np.testing.assert_array_equal(tiles[0][:, 16:, 0], SCENE[:64, 80:128, 0])


def test_a_scenes_overviews_are_used():
    write_scene(SCENE, tiled=True, blockxsize=32, blockysize=32)
    with rasterio.open("a.tif", "r+") as file:
        file.build_overviews([2, 4], rasterio.enums.Resampling.average)
    with rasterio.open("a.tif", overview_level=1) as file:
        np.testing.assert_array_equal(
            tiles_of("a.tif", size=16, scale=0.25)[1][1], file.read()[:, :16, 16:32].transpose(1, 2, 0)
        )


def test_esris_web_mercator_is_named_rightly(dino, weights):
    write_scene(SCENE, crs="EPSG:3857", geotiff_keys_flavor="ESRI_PE")
    with tifffile.TiffFile("a.tif") as file:
        assert file.geotiff_metadata["GeographicTypeGeoKey"] == 4326
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write("a.tif")
    for source in ("a.tif", "a.zip"):
        assert json_lines(dino("embed", source, "-m", weights, "--tile", 128).stdout)[0]["crs"] == "EPSG:3857"
