"""Images of more than 8 bits are scaled by their data, once for a set."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import dinocli
from dinocli.data.finding import find_images
from dinocli.data.ranges import with_range
from dinocli.embedding.rows import read_embeddings
from dinocli.errors import UserError
from dinocli.options import DecodeOptions
from tests.helpers import ROOT, TINY, dicom, json_lines, picture

PICTURES = [np.array(picture(seed, (32, 32), (90 + 80 * (seed % 2), 128, 128))) for seed in range(12)]
FORMS = {
    "8-bit": lambda values: values,
    "8 bits in 16": lambda values: values.astype(np.uint16),
    "10-bit": lambda values: (values * (1023 / 255)).round().astype(np.uint16),
    "12-bit": lambda values: (values * (4095 / 255)).round().astype(np.uint16),
    "14-bit": lambda values: (values * (16383 / 255)).round().astype(np.int16),
    "16-bit": lambda values: values.astype(np.uint16) * 257,
    "floats to 1": lambda values: values.astype(np.float32) / 255,
    "floats to 255": lambda values: values.astype(np.float32),
}
NARROW = {
    "thermal": lambda values: values.astype(np.uint16) + 51000,
    "decibels": lambda values: values / 10 - 30,
}


def write(folder, form, pictures=PICTURES, **layout):
    for number, values in enumerate(pictures):
        Path(folder, str(number % 2)).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(
            f"{folder}/{number % 2}/{number:02}.tif",
            (FORMS | NARROW)[form](values),
            photometric="rgb",
            **layout,
        )
    return folder


def range_of(*sources, **options):
    return with_range(DecodeOptions(**options), [find_images([each]) for each in sources]).range


def features(source, model, **options):
    return dinocli.embed(source, model, precision="fp32", **options).embeddings


@pytest.mark.parametrize("form", list(FORMS)[1:])
def test_each_depth_gives_the_features_of_8_bits(weights, form):
    np.testing.assert_array_equal(features(write("a", form), weights), features(write("b", "8-bit"), weights))


@pytest.mark.parametrize("form", NARROW)
def test_a_narrow_span_is_stretched(form):
    black, white = range_of(write("a", form))
    low, high = np.percentile(NARROW[form](np.array(PICTURES)), [0.1, 99.9])
    assert black < low < high < white and high - low > 0.7 * (white - black)


@given(st.floats(-1e6, 1e6), st.floats(1, 1e6))
def test_any_set_fills_a_fair_part_of_its_range(low, span):
    np.save("a.npy", np.linspace(low, low + span, 4096).reshape(64, 64))
    black, white = range_of("a.npy")
    assert (min(white, low + span) - max(black, low)) > max(0.2 * (white - black), 0.75 * span)


def test_sparse_spots_are_not_clipped_to_the_range_of_the_noise():
    for peak in (200, 3000):
        values = np.random.default_rng(0).normal(100, 3, (256, 256)).astype(np.uint16)
        values[50:57, 50:57] = peak
        tifffile.imwrite(f"{peak}.tif", values)
    assert range_of(".") == (0, 4095)


def test_a_hot_pixel_and_a_border_of_zeros_do_not_set_the_range():
    values = np.pad(NARROW["thermal"](np.array(picture(0, (48, 48)))[..., 0]), 8)
    values[20, 20] = 60000
    Image.fromarray(values).save("a.png")
    black, white = range_of("a.png")
    assert 50900 < black < white < 51400


@pytest.mark.parametrize(
    "layout",
    [{"extratags": [(281, "H", 1, 4095, True)]}, {"ome": True, "metadata": {"SignificantBits": 12}}],
    ids=["MaxSampleValue", "OME"],
)
def test_the_stated_depth_keeps_a_dark_set_dark(layout):
    assert range_of(write("a", "10-bit", **layout)) == (0, 4095)


def test_a_faint_channel_gets_a_range_of_its_own():
    planes = np.stack([FORMS["16-bit"](PICTURES[0][..., 0]), FORMS["10-bit"](PICTURES[0][..., 1])])
    tifffile.imwrite("a.tif", planes, imagej=True, metadata={"axes": "CYX"})
    assert range_of("a.tif") == ((0, 65535), (0, 1023), (0, 65535))


@pytest.mark.parametrize("forms", [("8-bit", "12-bit"), ("8-bit", "16-bit", "floats to 1")])
def test_types_that_share_a_folder_are_each_scaled_rightly(weights, forms):
    for form in forms:
        write(f"all/{form}", form)
    first, *others = features("all", weights).reshape(len(forms), 12, -1)
    np.testing.assert_allclose(others, [first] * len(others), atol=1e-5)


def test_types_that_no_range_can_serve_are_refused():
    write("all/a", "12-bit"), write("all/b", "floats to 1")
    with pytest.raises(UserError, match="floats from 0 to 1, and others whole numbers from 0 to 4095"):
        range_of("all")


@pytest.mark.parametrize("form", ["12-bit", "16-bit"])
def test_a_dark_query_gets_the_range_of_the_references(dino, weights, form):
    dark = [*PICTURES, PICTURES[0] // 5]
    dino("embed", write("a", form, dark), "-m", weights, "--precision", "fp32", "-o", "a.npz")
    shutil.copy("a/0/12.tif", "query.tif")
    assert range_of("query.tif") != range_of("a") == range_of("a", "query.tif")
    (row,) = json_lines(dino("neighbors", "a.npz", "query.tif", "--precision", "fp32").stdout)
    assert row["neighbors"][0]["path"] == "a/0/12.tif" and row["neighbors"][0]["cosine"] > 0.99999


def test_features_of_different_ranges_are_not_mixed(dino, weights):
    for form in ("8-bit", "12-bit", "thermal"):
        dino("embed", write(form, form), "-m", weights, "-o", f"{form}.npz")
    assert "range [0, 4095] and" in dino("knn-eval", "12-bit.npz", "thermal.npz", status=2).stderr
    assert "--range LO HI" in dino("knn-eval", "12-bit.npz", "thermal", status=2).stderr
    assert "--range LO HI" in dino("knn-eval", "thermal", "12-bit", "-m", weights, status=2).stderr
    assert "0 to 4095" in dino("knn-eval", "8-bit.npz", "12-bit.npz").stderr
    assert "0 to 4095" in dino("knn-eval", "8-bit.npz", "12-bit").stderr


def test_hot_spots_and_narrow_windows_are_not_taken_for_another_scale():
    spotted = [each.astype(np.uint16) for each in PICTURES]
    for each in spotted:
        each[:8, :8] += 9000
    assert range_of(write("good", "thermal"), write("hot", "thermal", spotted)) == range_of("good")
    for number, each in enumerate(PICTURES):
        dicom(
            f"ct/{number}.dcm", each[..., 0].astype(np.int16) * 10 - 1000, WindowCenter=40.5, WindowWidth=81
        )
    assert range_of("ct", "ct") == (0, 80)


def test_a_given_range_is_followed_in_every_file(weights):
    halved = write("b", "8-bit", [(each * (255 / 512)).round().astype(np.uint8) for each in PICTURES])
    np.testing.assert_allclose(
        features(write("a", "8-bit"), weights, range=(0, 512)), features(halved, weights), atol=1e-5
    )


def test_the_range_travels_with_a_run_and_its_exports(dino):
    arguments = "train", TINY, "--data", write("a", "12-bit"), "--set", "train.steps=2"
    dino(*arguments)
    for again in (arguments, ("train", "runs/tiny/recipe.yaml", "--out", "runs/tiny")):
        assert json.loads(dino(*again, "--json").stdout)["resumed_from"] == 2
    dark = [PICTURES[0] // 5]
    deep, plain = write("deep", "12-bit", dark), write("plain", "8-bit", dark)
    for form, name in {"hf": "hf", "timm": "timm", "dinov2": "m.pth", "onnx": "m.onnx"}.items():
        dino("export", "runs/tiny", "-f", form, "-o", name)
        assert dinocli.load_model(name).preprocessing.range == (0, 4095)
        np.testing.assert_array_equal(features(deep, name), features(plain, name))
    dino(
        "train", TINY, "--data", deep, "--set", "model.init=runs/tiny", "--set", "train.steps=1", "-o", "more"
    )
    assert json.loads(dino("info", "more", "--json").stdout)["preprocessing"]["range"] == [0, 4095]


def test_queries_of_an_earlier_releases_file_are_scaled_by_type_as_it_was(dino):
    old = ROOT / "tests/formats/v2"
    assert "deep_only" not in read_embeddings(old / "embeddings.npz").made_with
    arguments = "neighbors", old / "embeddings.npz", write("a", "12-bit"), "-m", old.parent / "v1/run"
    assert "scaled from" not in dino(*arguments).stderr


def test_dicom_slices_share_a_range_without_their_padding(weights):
    values = FORMS["10-bit"](PICTURES[0][..., 0]).astype(np.int16)
    padded = values.copy()
    padded[0, :4] = -2000
    dicom("ct/a.dcm", values)
    dicom("ct/b.dcm", padded, change=lambda file: file.add_new("PixelPaddingValue", "SS", -2000))
    dicom("ct/c.dcm", values // 2)
    values[0, :4] = 0
    dicom("ct/d.dcm", values)
    _, with_padding, darker, with_black = features("ct", weights)
    assert range_of("ct") == (0, 1023) and (with_padding == with_black).all()
    assert np.abs(darker - with_black).max() > 0.1


def test_dicom_windows_become_one():
    for number, centre in enumerate((100.5, 140.5)):
        dicom(f"mr/{number}.dcm", WindowCenter=centre, WindowWidth=201)
    assert range_of("mr") == (0, 240)
