"""Tiles against the same boxes cut by other means."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import dinocli
from dinocli.data.decode import decoding as scenes
from dinocli.data.tiles import grid_of
from dinocli.embedding.rows import read_embeddings
from dinocli.errors import UserError
from tests.helpers import ON_A_MAP, ROOT, json_lines, picture, save, scene
from tests.support.pixels import tiles_of

SCENE = scene(0, 150, 100)


@given(st.integers(1, 40), st.integers(0, 90), st.integers(0, 90), st.data())
def test_a_grid_covers_every_pixel_and_invents_none(side, wider, taller, data):
    width, height, step = side + wider, side + taller, data.draw(st.integers(1, side))
    boxes, covered = grid_of(width, height, side, step), np.zeros((height, width), bool)
    for left, top, right, bottom in boxes:
        assert covered[top:bottom, left:right].shape == (side, side)
        covered[top:bottom, left:right] = True
    assert covered.all() and len(np.unique(boxes, axis=0)) == len(boxes)


PLANES = np.moveaxis(SCENE, 2, 0)
WRITERS = {
    "png": lambda path: Image.fromarray(SCENE).save(path, "PNG"),
    "one strip": lambda path: tifffile.imwrite(path, SCENE),
    "strips": lambda path: tifffile.imwrite(path, SCENE, rowsperstrip=7, compression="lzw", predictor=True),
    "tiles": lambda path: tifffile.imwrite(path, SCENE, tile=(32, 48), compression="zlib"),
    "big": lambda path: tifffile.imwrite(path, SCENE, tile=(16, 16), bigtiff=True, byteorder=">"),
    "planes": lambda path: tifffile.imwrite(
        path, PLANES, photometric="rgb", tile=(32, 32), compression="zstd"
    ),
    "plain planes": lambda path: tifffile.imwrite(path, PLANES, photometric="rgb"),
    "16 bits": lambda path: tifffile.imwrite(path, SCENE.astype(np.uint16) * 257, byteorder=">"),
    "ome": lambda path: tifffile.imwrite(
        path, PLANES, ome=True, photometric="minisblack", metadata={"axes": "CYX"}, tile=(32, 32)
    ),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_tiles_hold_the_pixels_of_their_boxes(kind):
    WRITERS[kind]("scene.tif")
    boxes, tiles = tiles_of("scene.tif", size=40, overlap=5)
    assert len(boxes) == 15 and boxes[-1] == [110, 60, 150, 100]
    for (left, top, right, bottom), tile in zip(boxes, tiles, strict=True):
        np.testing.assert_array_equal(tile, SCENE[top:bottom, left:right])


def test_jpeg_tiles_agree_with_libtiff():
    tifffile.imwrite("scene.tif", SCENE, tile=(32, 32), compression="jpeg")
    theirs = np.asarray(Image.open("scene.tif").convert("RGB")).astype(int)
    for (left, top, right, bottom), tile in zip(*tiles_of("scene.tif", size=50), strict=True):
        assert np.abs(tile - theirs[top:bottom, left:right]).max() <= 2


def test_a_tile_is_never_cropped(dino):
    Image.fromarray(SCENE).save("a.png")
    Path("box.txt").write_text("a.png#0_0_48_48\n")
    stores_crop = ROOT / "tests/formats/v1/run"
    tiled, named, whole = (
        dinocli.embed(source, stores_crop, precision="fp32", **options).embeddings[0]
        for source, options in (
            ("a.png", {"tile": 48}),
            ("box.txt", {}),
            (SCENE[:48, :48], {"fit": "squash"}),
        )
    )
    np.testing.assert_allclose([tiled, named], [whole, whole], atol=1e-5)
    assert (
        "border" in dino("embed", "a.png", "-m", stores_crop, "--tile", 48, "--fit", "crop", status=2).stderr
    )


def test_features_equal_those_of_the_boxes_saved_as_files(weights):
    WRITERS["tiles"]("scene.tif")
    ours = dinocli.embed("scene.tif", weights, tile=48, precision="fp32")
    whole = Image.open("scene.tif")
    files = [save(whole.crop(box.tolist()), Path(f"{at}.png")) for at, box in enumerate(ours.boxes)]
    vectors, _, _ = theirs = dinocli.embed(files, weights, precision="fp32")
    np.testing.assert_allclose(ours.embeddings, vectors, atol=1e-5)
    assert set(ours.paths) == {"scene.tif"} and theirs.boxes is None


def write_pyramid(kind):
    """The levels are unlike each other, so that a tile shows which was read."""
    full, quarter, other = scene(1, 256, 128), scene(2, 64, 32), scene(3, 48, 48)
    with tifffile.TiffWriter("slide.tif", ome=kind == "ome") as file:
        plain = {} if kind == "ome" else {"metadata": None}
        if kind == "aperio":
            file.write(full, tile=(32, 32), description="Aperio Image Library\n256x128 |AppMag = 20", **plain)
            file.write(other, description="Aperio Image Library\n256x128 -> 48x48", **plain)
            file.write(quarter, tile=(32, 32), description="Aperio Image Library\n256x128 -> 64x32", **plain)
            file.write(other, subfiletype=1, description="Aperio Image Library\nlabel 48x48", **plain)
        else:
            file.write(full, tile=(32, 32), subifds=1 if kind == "ome" else None, **plain)
            file.write(quarter, tile=(32, 32), subfiletype=1, **plain)
    return full, quarter


@pytest.mark.parametrize("kind", ["aperio", "ome", "overviews"])
def test_the_scale_picks_the_level_and_boxes_stay_at_full_resolution(kind):
    full, quarter = write_pyramid(kind)
    for scale, level, reduction in ((1, full, 1), (0.5, full, 1), (0.25, quarter, 4)):
        boxes, tiles = tiles_of("slide.tif", size=16, scale=scale)
        assert len(boxes) == 128 * scale**2 and boxes[-1][2:] == [256, 128]
        for (left, top, right, bottom), tile in zip(np.array(boxes) // reduction, tiles, strict=True):
            np.testing.assert_array_equal(tile, level[top:bottom, left:right])


def test_a_file_without_regions_is_decoded_once(monkeypatch):
    opened, open_scene = [], scenes.open_scene
    monkeypatch.setattr(scenes, "open_scene", lambda *given: opened.append(1) or open_scene(*given))
    Image.fromarray(SCENE).save("scene.png")
    assert len(tiles_of("scene.png", size=20)[0]) == 40 and len(opened) == 1


def test_a_tiff_past_the_pixel_limit_is_read_by_region(dino, weights):
    WRITERS["tiles"]("scene.tif")
    command = "embed", "scene.tif", "-m", weights, "--max-pixels", 2000
    assert "--tile" in dino(*command, status=2).stderr
    assert len(json_lines(dino(*command, "--tile", 40).stdout)) == 12


def test_glass_and_nodata_are_left_out_and_counted(caplog):
    slide = np.random.default_rng(0).integers(238, 244, (64, 128, 3), np.uint8)
    slide[20:40, 70:90] = 150, 60, 140
    Image.fromarray(slide).save("slide.png")
    heights = np.where(np.arange(128) < 64, -9999, scene(0, 128, 64)[..., 0] / 255).astype(np.float32)
    tifffile.imwrite("map.tif", heights, extratags=[(42113, "s", 0, "-9999", True)])
    assert tiles_of("map.tif", "slide.png", size=64)[0] == [[64, 0, 128, 64]] * 2
    assert "Left out 2 as blank" in caplog.text
    assert len(tiles_of("map.tif", "slide.png", size=64, keeps_blank=True)[0]) == 4
    Image.new("RGB", (64, 64)).save("black.png")
    with pytest.raises(UserError, match="--keep-blank"):
        tiles_of("black.png", size=32)


def test_a_cut_off_slide_and_a_small_image_are_named_and_the_rest_goes_on(dino, weights):
    save(picture(0), Path("d/small.png"))
    WRITERS["tiles"]("d/good.tif")
    WRITERS["tiles"](whole := io.BytesIO())
    Path("d/short.tif").write_bytes(whole.getvalue()[:-3000])
    result = dino("embed", "d", "-m", weights, "--tile", 50)
    assert [row["path"] for row in json_lines(result.stdout)] == ["d/good.tif"] * 6
    said = " ".join(result.stderr.split())
    assert "short.tif: it is cut off" in said and "small.png: its 24×20 pixels are too few" in said


@pytest.mark.parametrize("suffix", ["npz", "npy", "csv", "jsonl", "parquet"])
def test_every_format_keeps_boxes_and_map_coordinates(dino, weights, suffix):
    tifffile.imwrite("map.tif", SCENE, extratags=ON_A_MAP)
    Image.fromarray(SCENE).save("plain.png")
    dino("embed", "map.tif", "plain.png", "-m", weights, "--tile", 100, "-o", f"out.{suffix}")
    found = read_embeddings(Path(f"out.{suffix}"))
    assert list(found.paths) == ["map.tif"] * 2 + ["plain.png"] * 2 == [found.groups[row] for row in range(4)]
    on_map = {"map_box": [500_500, 3_999_000, 501_500, 4_000_000], "crs": "EPSG:32633"}
    assert found.places.record(1) == {"box": [50, 0, 150, 100], **on_map}
    assert found.places.record(2) == {"box": [0, 0, 100, 100], "map_box": None, "crs": None}
    first = json_lines(dino("neighbors", f"out.{suffix}", "-k", 1).stdout)[0]
    assert first["box"] == first["neighbors"][0]["box"] == [0, 0, 100, 100]


def test_a_column_of_the_users_that_is_named_box_is_no_box():
    Path("own.csv").write_text("path,box,e0,e1\na,A3,1,2\nb,7,2,1\n")
    assert read_embeddings(Path("own.csv")).places is None


def test_a_files_tiles_never_vote_for_each_other(dino, weights):
    # The file most like each has the other label, so only its own tiles could vote rightly.
    colours = {"a/x": (250, 9, 9), "b/x": (230, 30, 9), "a/y": (9, 9, 250), "b/y": (9, 30, 230)}
    for name, colour in colours.items():
        save(Image.new("RGB", (64, 64), colour), Path(f"d/{name}.png"))
    result = json.loads(
        dino("knn-eval", "d", "-m", weights, "--tile", 16, "--keep-blank", "-k", 1, "--json").stdout
    )
    assert (result["queries"], result["models"][0]["results"][0]["top1"]) == (64, 0)


def test_shrinking_more_than_eight_times_suggests_tiles(dino, weights):
    def advice(side, *more):
        save(picture(0, (side, side)), Path("a.jpg"))
        return dino("embed", "a.jpg", "-m", weights, *more).stderr.partition("detail matters, ")[2]

    assert advice(500).startswith("--tile 224")
    assert advice(200).startswith("a larger size")  # smaller than that tile
    assert not advice(120) and not advice(500, "--tile", 0)


@pytest.mark.parametrize(
    "options",
    [
        ("--tile-overlap", 4),
        ("--keep-blank",),
        ("--tile", 8, "--tile-overlap", 8),
        ("--tile", 8, "--tile-scale", 2),
    ],
)
def test_options_that_cannot_be_followed_are_refused(dino, weights, images, options):
    assert "tile" in dino("embed", images, "-m", weights, *options, status=2).stderr


def test_a_header_that_promises_more_tiles_than_the_file_holds_is_refused(dino, weights):
    tifffile.imwrite("liar.tif", SCENE[:64, :64], tile=(64, 64), compression="zlib", metadata=None)
    with tifffile.TiffFile("liar.tif", mode="r+") as file:
        for name in ("ImageWidth", "ImageLength"):
            file.pages[0].tags[name].overwrite(800_000, dtype="I")
    assert "800,000" in dino("embed", "liar.tif", "-m", weights, "--tile", 16, status=2).stderr
