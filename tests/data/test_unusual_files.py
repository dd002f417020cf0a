"""Pixels as GIS programs, cameras and microscopes write them."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from dinocli.data.finding import find_images
from dinocli.data.preprocessing import Preprocessing
from dinocli.data.ranges import with_range
from dinocli.options import DecodeOptions
from dinocli.weights.native import save_weights
from tests.helpers import json_lines, make_plan, picture, random_model
from tests.support.pixels import GREY, PICTURE, RGB, assert_reads_as, read

GEO = (33550, "d", 3, (10.0, 10.0, 0.0))
LOWEST = float(np.finfo(np.float32).min)
ALPHA = np.tile(np.array([0, 128, 255], np.uint8).repeat(16), (32, 1))


@pytest.mark.parametrize(
    ("kind", "nodata", "tag"),
    [
        (np.int16, -9999, "-9999"),
        (np.uint16, 0, "0"),
        (np.float32, -9999, "-9999.0"),
        (np.float32, LOWEST, "-3.40282e+38"),
        (np.float64, np.finfo(np.float64).min, "-1.7976931348623157e+308"),
        (np.float32, np.nan, "nan"),
    ],
)
def test_nodata_is_left_out_of_statistics_and_filled_with_the_mean(kind, nodata, tag):
    for seed in range(8):
        values = np.random.default_rng(seed).integers(1000, 2000, (20, 20)).astype(kind)
        values[:8] = nodata
        tifffile.imwrite(f"{seed}.tif", values, extratags=[GEO, (42113, "s", 0, tag)])
    plan = make_plan(".", "data.channels=1", "data.range=auto")
    assert plan.preprocessing.range[0] == pytest.approx((1000, 2000), abs=10)
    assert (*plan.preprocessing.mean, *plan.preprocessing.std) == pytest.approx((0.5, 12**-0.5), abs=0.02)
    pixels, issues = read("0.tif", **vars(plan.decoding))
    assert (pixels[:8] == round(255 * plan.preprocessing.mean[0])).all() and pixels[8:].std() > 60
    assert not issues.remarks


def test_one_black_band_in_an_8_bit_map_is_a_colour():
    tifffile.imwrite("a.tif", np.uint8([[[0, 0, 0], [0, 9, 9]]]), extratags=[(42113, "s", 0, "0")])
    assert_reads_as("a.tif", np.array([[[128] * 3, [0, 9, 9]]]))


@pytest.mark.parametrize(("scale", "tags"), [(np.uint8(1), [GEO]), (np.uint16(16), [])])
def test_infrared_that_is_tagged_as_alpha_is_not_blended(scale, tags):
    tifffile.imwrite("a.tif", np.dstack([RGB, GREY]) * scale, photometric="rgb", extratags=tags)
    given = (0, 255 * int(scale))
    assert_reads_as("a.tif", RGB, remarks=["band"], range=given)
    assert_reads_as("a.tif", np.dstack([RGB, GREY]), channels=4, range=given)


def over_white(alpha):
    return np.array(Image.composite(PICTURE, Image.new("RGB", PICTURE.size, "white"), Image.fromarray(alpha)))


def test_a_maps_real_alpha_is_still_transparency():
    alpha = np.uint8(255) * (ALPHA > 0)
    tifffile.imwrite("a.tif", np.dstack([RGB, alpha]), extratags=[GEO])
    assert_reads_as("a.tif", over_white(alpha))


def test_premultiplied_alpha_is_applied_once():
    stored = np.dstack([(RGB * (ALPHA[..., None] / 255)).round().astype(np.uint8), ALPHA])
    tifffile.imwrite("a.tif", stored, photometric="rgb", extrasamples=["assocalpha"])
    assert_reads_as("a.tif", over_white(ALPHA), 0.2)


def test_rgba_without_the_tag_for_it_as_opencv_writes():
    tifffile.imwrite("a.tif", np.dstack([RGB, ALPHA]))
    tag, unknown = (struct.pack("<HHI", code, 3, 1) for code in (338, 65000))
    content = Path("a.tif").read_bytes()
    assert content.count(tag) == 1
    Path("a.tif").write_bytes(content.replace(tag, unknown))
    assert_reads_as("a.tif", over_white(ALPHA), 0.2)


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_white_is_zero(scale):
    tifffile.imwrite("a.tif", (255 - GREY) * scale, photometric="miniswhite")
    assert_reads_as("a.tif", GREY)


@pytest.mark.parametrize("shape", [(64, 64, 13), (64, 40, 5), (20, 20, 50)])
def test_bands_last_as_tifffile_saves_them_unasked(shape):
    values = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    tifffile.imwrite("a.tif", values)
    assert_reads_as("a.tif", values, channels=shape[2])
    if shape[2] < 50:
        assert f"{shape[2]} bands, and the model takes three" in read("a.tif")[1].unreadable["a.tif"]


@pytest.mark.parametrize(("scale", "hot"), [(64, 0), (4, 65535)], ids=["14-bit", "a hot pixel"])
def test_dim_pictures_are_scaled_to_their_depth(scale, hot):
    values = GREY * np.uint16(scale)
    values[0, 0] = hot
    tifffile.imwrite("a.tif", values)
    assert with_range(DecodeOptions(), [find_images(["a.tif"])]).range == (0, 256 * scale - 1)


@pytest.fixture
def deep():
    for seed in range(12):
        Path(f"d/{seed % 2}").mkdir(parents=True, exist_ok=True)
        values = np.array(picture(seed, colour=(90 + 60 * (seed % 2),) * 3).convert("L")) * np.uint16(8)
        tifffile.imwrite(f"d/{seed % 2}/{seed}.tif", values)


@pytest.mark.parametrize("option", [["--range", "auto"], ["--range=auto"]])
def test_range_auto_on_the_command_line_is_the_recipes(dino, weights, deep, option):
    (black, white), *_ = make_plan("d", "data.range=auto").preprocessing.range
    measured, given = (
        [row["embedding"] for row in json_lines(dino("embed", *words, "d", "-m", weights).stdout)]
        for words in (option, ["--range", black, white])
    )
    assert measured == given
    assert "or the word auto" in dino("embed", "d", "--range", "low", "high", status=2).stderr


def test_compared_models_see_the_same_pixels(dino, deep):
    save_weights(random_model(), Path("plain.safetensors"))
    save_weights(
        random_model(preprocessing=Preprocessing(16, range=(0, 2040), fit="squash")),
        Path("scaled.safetensors"),
    )
    result = dino("knn-eval", "d", "-m", "plain.safetensors", "-m", "scaled.safetensors", "-k", 3, "--json")
    first, second = json.loads(result.stdout)["models"]
    assert first["results"] == second["results"]
    assert "nearly black" not in result.stderr


def with_chunk(name, kind, content, checksum=None):
    whole = Path(name).read_bytes()
    checksum = zlib.crc32(kind + content) if checksum is None else checksum
    chunk = struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum)
    Path(name).write_bytes(whole[:33] + chunk + whole[33:])


def test_a_large_colour_profile():
    PICTURE.save("a.png", icc_profile=bytes(2 * 2**20))
    assert_reads_as("a.png", RGB)


@pytest.mark.parametrize(
    ("kind", "content", "checksum"),
    [(b"tEXt", b"a\0b", 1), (b"pHYs", b"x", None), (b"iCCP", b"p\0\7x", None), (b"eXIf", b"nonsense", None)],
)
def test_whole_pixels_with_faulty_metadata_are_a_picture(kind, content, checksum):
    PICTURE.save("a.png")
    with_chunk("a.png", kind, content, checksum)
    assert_reads_as("a.png", RGB, remarks=["metadata"])
    Path("a.png").write_bytes(Path("a.png").read_bytes()[:-300])
    assert read("a.png")[0] is None


@pytest.mark.parametrize("shape", [(1500, 1500), (1500, 1500, 3)])
def test_a_large_picture_is_scaled_in_strips_to_the_same_values(shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    tifffile.imwrite("a.tif", pixels * np.uint16(257))
    Image.fromarray(pixels).save("a.png", compress_level=0)
    assert_reads_as("a.tif", pixels)
    assert_reads_as("a.png", pixels)
