"""A query for masks is seen at the examples' scale, and one unlike them is flagged."""

import csv
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import dinocli
from tests.helpers import save


def field(seed, side):
    """Red cells of 10 px on blue, and their mask."""
    rng, mask = np.random.default_rng(seed), np.zeros((side, side), np.uint8)
    for top in range(0, side, 32):
        for left in range(0, side, 32):
            y, x = rng.integers(2, 20, 2) + np.array([top, left])
            mask[y : y + 10, x : x + 10] = 1
    pixels = np.where(mask[..., None], (220, 40, 40), (60, 90, 150)) + rng.normal(0, 4, (side, side, 1))
    return pixels.clip(0, 255).astype(np.uint8), mask


def write_with_microns(path, pixels, microns):
    sizes = {"PhysicalSizeX": microns, "PhysicalSizeY": microns}
    tifffile.imwrite(path, pixels, ome=True, photometric="rgb", metadata=sizes)


@pytest.fixture(scope="module")
def saved(tmp_path_factory, weights):
    folder = tmp_path_factory.mktemp("cells")
    (folder / "set/images").mkdir(parents=True)
    for seed in range(6):
        pixels, mask = field(seed, 64)
        write_with_microns(folder / f"set/images/{seed}.tif", pixels, 0.5)
        save(Image.fromarray(mask), folder / f"set/masks/{seed}.png")
    torch.set_num_threads(1)
    dinocli.predict(examples=folder / "set", model=weights, size=32, save=folder / "p.safetensors")
    return folder / "p.safetensors"


def iou(one, other):
    return (one & other).sum() / (one | other).sum()


def test_a_wider_view_is_cut_into_tiles(saved, caplog):
    pixels, truth = field(9, 384)
    save(Image.fromarray(pixels), Path("new/wide.png"))
    save(Image.fromarray(pixels[:64, :64]), Path("new/usual.png"))
    dinocli.predict("new", model=saved, out="out")
    assert "Cut 1 image into tiles" in caplog.text
    assert iou(np.array(Image.open("out/wide.png")), truth) > 0.7
    predictor = dinocli.load_model(saved)
    for name in ("wide.png", "usual.png"):
        assert np.mean(predictor.predict(f"new/{name}")["mask"] == Image.open(f"out/{name}")) > 0.999
    dinocli.predict("new", model=saved, out="whole", tile=0)
    assert iou(np.array(Image.open("whole/wide.png")), truth) < 0.5


def test_the_same_view_with_more_pixels_is_taken_whole(saved, caplog):
    pixels, truth = field(9, 64)
    mask = dinocli.load_model(saved).predict(pixels.repeat(4, 0).repeat(4, 1))["mask"]
    assert "into tiles" not in caplog.text and iou(mask[::4, ::4], truth) > 0.6


def test_a_slide_is_never_taken_whole(saved, caplog, monkeypatch):
    monkeypatch.setattr("dinocli.tasks.query_scale._fits_better_whole", lambda *_: True)
    predictor = dinocli.load_model(saved)
    predictor.saved_head.settings["scale"].update(physical=None, unit=None)  # as from PNG files
    pixels = field(9, 64)[0].repeat(4, 0).repeat(4, 1)
    tifffile.imwrite("slide.tif", pixels, tile=(64, 64), resolution=(2e4, 2e4), resolutionunit="CENTIMETER")
    predictor.predict("slide.tif")
    assert "into tiles" in caplog.text


def test_microns_decide_where_they_are_known(saved, caplog):
    pixels, _ = field(9, 256)
    write_with_microns("coarse.tif", pixels[2::4, 2::4], 2)
    write_with_microns("fine.tif", pixels, 0.125)
    dinocli.predict(["coarse.tif", "fine.tif"], model=saved, out="out")
    assert "an example shows (coarse.tif)" in caplog.text


def test_an_image_unlike_the_examples_is_flagged_and_not_counted(saved):
    save(Image.fromarray(field(9, 64)[0]), Path("new/cells.png"))
    save(Image.new("RGB", (64, 64), (250, 250, 20)), Path("new/other.png"))
    summary = dinocli.predict("new", model=saved, out="out")
    rows = csv.DictReader(Path("out/areas.csv").read_text().splitlines())
    assert {(Path(row["path"]).stem, row["unfamiliar"]) for row in rows} == {
        ("cells", "false"),
        ("other", "true"),
    }
    assert summary["unfamiliar"] == 1 and summary["pixels"]["1"] == pytest.approx(10, abs=3)
    assert dinocli.load_model(saved).predict("new/other.png")["unfamiliar"] is True


def test_bare_ground_does_not_make_a_wide_view_unfamiliar(saved):
    pixels = np.full((384, 384, 3), 240, np.uint8)
    pixels[:128, :128] = field(9, 128)[0]
    write_with_microns("mostly-bare.tif", pixels, 0.5)
    assert dinocli.load_model(saved).predict("mostly-bare.tif")["unfamiliar"] is False
