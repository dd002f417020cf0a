import json
import os
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import dinocli
from dinocli.data.finding import find_images
from tests.helpers import json_lines, picture, random_model, save
from tests.support.pixels import GREY, PICTURE, RGB, assert_reads_as, read


@pytest.mark.parametrize(
    ("name", "form", "within"),
    [
        ("a.JPEG", "JPEG", 5),
        ("a.Png", "PNG", 0),
        ("a.webp", "WEBP", 5),
        ("a.bmp", "BMP", 0),
        ("a.gif", "GIF", 5),
        ("a.tiff", "TIFF", 0),
        ("a.avif", "AVIF", 5),
        ("png.jpg", "PNG", 0),
    ],
)
def test_formats(name, form, within):
    PICTURE.save(name, form)
    assert_reads_as(name, RGB, within)


def test_heic():
    pillow_heif.from_pillow(PICTURE).save("a.heic", quality=90)
    assert_reads_as("a.heic", RGB, 5)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    PICTURE.save("a.png", exif=exif)
    PICTURE.save("a.jpg", exif=exif, quality=98)
    Image.fromarray(GREY.astype(np.uint16) * 257).save("deep.png", exif=exif)
    tifffile.imwrite("a.tif", RGB, extratags=[(0x0112, "H", 1, orientation)])
    upright = ImageOps.exif_transpose(Image.open("a.png"))
    assert upright.size == ((32, 48) if orientation > 4 else (48, 32))
    for name, mode, within in (
        ("a.png", "RGB", 0),
        ("a.jpg", "RGB", 3),
        ("a.tif", "RGB", 0),
        ("deep.png", "L", 0),
    ):
        assert_reads_as(name, np.array(upright.convert(mode)), within)


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("L", "a.png"),
        ("P", "a.png"),
        ("1", "a.png"),
        ("P", "a.tif"),
        ("1", "a.tif"),
        ("CMYK", "a.tif"),
        ("CMYK", "a.jpg"),
    ],
)
def test_modes_give_what_a_viewer_shows(mode, name):
    PICTURE.convert(mode).save(name)
    assert_reads_as(name, np.array(PICTURE.convert(mode).convert("RGB")), within=3 * name.endswith("jpg"))


def test_transparency_is_over_white():
    alpha = np.tile(np.array([0, 128, 255], np.uint8).repeat(16), (32, 1))
    rgba = np.dstack([RGB, alpha])
    expected = np.array(
        Image.alpha_composite(Image.new("RGBA", PICTURE.size, "white"), Image.fromarray(rgba)).convert("RGB")
    )
    for name in ("a.png", "a.tif"):
        Image.fromarray(rgba).save(name)
    Path("deep.png").write_bytes(imagecodecs.png_encode(rgba.astype(np.uint16) * 257))
    for name in ("a.png", "a.tif", "deep.png"):
        assert_reads_as(name, expected, 0.1)
    Image.new("P", (4, 4)).save("a.gif", transparency=0)
    assert_reads_as("a.gif", np.full((4, 4), 255))


@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "colour"])
@pytest.mark.parametrize(("white", "given"), [(65535, None), (4095, (0, 4095))])
def test_deep_files_equal_the_8_bit_picture(pixels, white, given):
    deep = (pixels * (white / 255)).round().astype(np.uint16)
    Path("a.png").write_bytes(imagecodecs.png_encode(deep))
    tifffile.imwrite("little.tif", deep, byteorder="<", compression="lzw")
    tifffile.imwrite("big.tif", deep, byteorder=">")
    tifffile.imwrite(
        "float.tif",
        (pixels / 255 * (white if given else 1)).astype(np.float32),
        photometric="rgb" if pixels.ndim == 3 else "minisblack",
    )
    for name in ("a.png", "little.tif", "big.tif", "float.tif"):
        assert_reads_as(name, pixels, range=given)


@pytest.mark.parametrize(("white", "problem"), [(65535, "nearly black"), (1000, "clipped")])
def test_a_given_range_that_does_not_suit_draws_one_warning(dino, weights, white, problem):
    for name in ("a.tif", "b.tif"):
        tifffile.imwrite(name, GREY.astype(np.uint16) * 16)
    assert dino("embed", ".", "-m", weights, "--range", 0, white).stderr.count(problem) == 1
    assert "Warning" not in dino("embed", ".", "-m", weights).stderr


@pytest.mark.parametrize("name", ["a.png", "a.webp"])
def test_the_first_frame_of_an_animation_is_used_with_a_remark(name):
    PICTURE.save(name, save_all=True, append_images=[picture(1, (48, 32))], lossless=True)
    assert_reads_as(name, RGB, remarks=["pages"])


@pytest.mark.parametrize("size", [(1, 1), (10_000, 20), (1, 60_000)])
@pytest.mark.parametrize("fit", ["crop", "squash", "pad"])
def test_extreme_shapes_embed(size, fit):
    Image.new("RGB", size, "teal").save("a.png")
    Image.new("RGB", (30, 30), "teal").save("b.png")
    odd, ordinary = dinocli.embed(".", random_model(), fit=fit, precision="fp32").embeddings
    assert np.isfinite(odd).all() and np.allclose(odd, ordinary, atol=1e-4) == (
        fit != "pad" or size == (1, 1)
    )


def test_100_megapixels_work_and_the_limit_can_be_set():
    Image.new("L", (10_000, 10_000), 99).save("a.jpg")
    assert_reads_as("a.jpg", np.full((1250, 1250), 99), side=256)
    assert "--max-pixels" in read("a.jpg", max_pixels=10**7)[1].unreadable["a.jpg"]


def test_a_large_jpeg_is_reduced_unless_that_is_turned_off():
    picture(0, (1600, 1200)).save("a.jpg")
    assert read("a.jpg", side=290)[0].shape == (300, 400, 3)
    assert read("a.jpg", side=290, full_decode=True)[0].shape == (1200, 1600, 3)


@given(
    st.sampled_from(["a.png", "a.jpg", "a.tif", "a.gif"]),
    st.floats(0, 1),
    st.binary(max_size=8),
    st.booleans(),
)
def test_a_damaged_file_gives_a_picture_or_a_reason(name, place, junk, cut):
    PICTURE.save(name)
    content = Path(name).read_bytes()
    at = int(place**4 * len(content))
    Path(name).write_bytes(content[:at] + junk + (b"" if cut else content[at + len(junk) :]))
    pixels, issues = read(name, max_pixels=10**6)
    assert issues.unreadable[name] if pixels is None else (pixels.dtype, pixels.shape[2]) == (np.uint8, 3)


def test_each_kind_of_bad_file_is_skipped_with_its_reason(dino, weights):
    PICTURE.save("good.jpg")
    Path("cut.jpg").write_bytes(Path("good.jpg").read_bytes()[:-150])
    Path("empty.jpg").touch()
    Path("text.jpg").write_text("<html>404</html>")
    os.symlink("nowhere", "gone.jpg")
    result = dino("embed", ".", "-m", weights)
    assert [row["path"] for row in json_lines(result.stdout)] == ["./good.jpg"]
    for part in (
        "cut.jpg: image file is truncated",
        "empty.jpg: the file is empty",
        "text.jpg: it is not an image",
        "gone.jpg: No such file",
        "Skipped 4 files of 5",
    ):
        assert part in result.stderr
    assert "None of the images" in dino("embed", "cut.jpg", "text.jpg", "-m", weights, status=2).stderr


def test_too_many_bad_files_are_an_error_with_a_way_round(dino, weights):
    PICTURE.save("z.png")
    for index in range(12):
        Path(f"{index}.png").touch()
    assert "--max-bad-share" in dino("embed", ".", "-m", weights, status=2).stderr
    assert len(json_lines(dino("embed", ".", "-m", weights, "--max-bad-share", 1).stdout)) == 1


def test_odd_names_stay_text(dino, weights):
    labels = ["[red]é x", "=a\nb", os.fsdecode(b"latin-\xe9"), "\x1b[2J"]
    for seed, label in enumerate(labels * 2):
        save(picture(seed), Path("d", label, f"{seed}.png"))
    Path("d", labels[2], "bad\n.png").touch()
    result = dino("knn-eval", "d", "-m", weights)
    assert (
        all(part in result.stdout for part in ("[red]é x", "=a\\nb", "latin-\\udce9", "\\x1b[2J"))
        and "bad\\n.png" in result.stderr
    )
    for name in ("e.npz", "e.npy", "e.csv", "e.jsonl"):
        dino("embed", "d", "-m", weights, "-o", name)
        assert set(json.loads(dino("knn-eval", name, "--json").stdout)["models"][0]["per_class"]) == set(
            labels
        )


BANDS = np.random.default_rng(0).integers(0, 256, (5, 9, 11), dtype=np.uint8)


@pytest.mark.parametrize(
    ("values", "layout"),
    [
        (BANDS, {"planarconfig": "separate", "photometric": "minisblack"}),
        (BANDS.transpose(1, 2, 0), {"planarconfig": "contig", "photometric": "minisblack"}),
        (BANDS, {"imagej": True, "metadata": {"axes": "CYX"}}),
        (BANDS, {"photometric": "minisblack", "metadata": None}),
    ],
    ids=["planar", "interleaved", "imagej", "pages"],
)
def test_many_bands_in_each_layout(values, layout):
    tifffile.imwrite("a.tif", values.astype(np.uint16) * 257, **layout)
    assert_reads_as("a.tif", BANDS.transpose(1, 2, 0), channels=5)
    assert_reads_as("a.tif", BANDS[[4, 0]].transpose(1, 2, 0), channels=5, bands=(5, 1))
    assert "bands where 4 are expected" in read("a.tif", channels=4)[1].unreadable.popitem()[1]
    as_picture = read("a.tif")[1]
    assert len(find_images(["a.tif"])) == 5 or "--bands" in as_picture.unreadable["a.tif"]


def test_a_dim_band_keeps_its_detail():
    tifffile.imwrite("a.tif", np.stack([BANDS[0].astype(np.uint16) * 257, BANDS[1]]), imagej=True)
    assert_reads_as("a.tif", BANDS[:2].transpose(1, 2, 0), channels=2, range=((0, 65535), (0, 255)))


def test_one_channel_reads_grey_and_says_when_it_loses_colour():
    PICTURE.save("colour.png")
    PICTURE.convert("L").save("grey.png")
    assert_reads_as("grey.png", GREY, channels=1)
    assert_reads_as("colour.png", GREY, 0.1, remarks=["colour"], channels=1)


def test_a_file_without_read_permission_is_skipped_with_that_reason(monkeypatch):
    def denied(*_):  # root may read anything, so the refusal is simulated
        raise PermissionError(13, "Permission denied")

    PICTURE.save("a.png")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", denied)
        pixels, issues = read("a.png")
    assert pixels is None and issues.unreadable == {"a.png": "Permission denied"}
