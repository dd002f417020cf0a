"""Answers and pictures for files that are cut into tiles."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import rasterio
import tifffile
import torch
import torch.nn.functional as F
from PIL import Image

import dinocli
from dinocli.data.tiles import grid_of
from dinocli.embedding.patches import Patches, mosaics
from dinocli.reports import overlays
from tests.helpers import ON_A_MAP, json_lines, save
from tests.support.masks import marked


def mosaic_of(boxes, values, size):
    pixels = torch.zeros(1, 1, 3, dtype=torch.uint8)
    tiles = [
        Patches(row, pixels, each, 0, size, tuple(box))
        for row, (box, each) in enumerate(zip(boxes, values, strict=True))
    ]
    (mosaic,) = mosaics(tiles, lambda tile: tile.grid)
    return mosaic


def test_one_tile_is_enlarged_as_torch_does_it():
    values = torch.rand(3, 5, 7, generator=torch.Generator().manual_seed(0))
    mosaic = mosaic_of([(0, 0, 90, 40)], [values], (90, 40))
    theirs = F.interpolate(values[None], (40, 90), mode="bilinear")[0]
    torch.testing.assert_close(mosaic.render((0, 0, 90, 40), 40, 90), theirs)
    torch.testing.assert_close(mosaic.render((31, 9, 60, 20), 11, 29), theirs[:, 9:20, 31:60])


def test_tiles_that_disagree_fade_into_each_other():
    boxes = grid_of(256, 160, 64, 48).tolist()
    mosaic = mosaic_of(boxes, [torch.full((1, 4, 4), float(at % 2)) for at in range(len(boxes))], (256, 160))
    (whole,) = mosaic.render((0, 0, 256, 160), 160, 256)
    assert whole.max() - whole.min() == pytest.approx(1)
    assert max(whole.diff(dim=axis).abs().max() for axis in (0, 1)) == pytest.approx(1 / 16, rel=0.01)


def large(first):
    """Six marked images as one, of 192 × 144."""
    images, masks = zip(*map(marked, range(first, first + 6)), strict=True)
    return (np.vstack([np.hstack(parts[at : at + 2]) for at in (0, 2, 4)]) for parts in (images, masks))


@pytest.fixture
def examples():
    for first in (0, 6):
        for folder, values in zip(("images", "masks"), large(first), strict=True):
            save(Image.fromarray(values), Path(f"set/{folder}/{first}.png"))
    return "set"


def test_masks_are_stitched_and_keep_their_place_on_the_map(examples, weights, monkeypatch, short_fit):
    pixels, truth = large(20)
    Image.fromarray(pixels).save("plain.png")
    tifffile.imwrite("map.tif", pixels, extratags=ON_A_MAP)
    dinocli.predict(["map.tif", "plain.png"], examples, weights, out="out", tile=48, size=48)
    mask = np.asarray(Image.open("out/plain.png"))
    assert (mask == truth).mean() > 0.93 > (truth == 0).mean() + 0.05
    with rasterio.open("out/map.tif") as ours, rasterio.open("map.tif") as theirs:
        assert (ours.crs, ours.transform, ours.nodata) == (theirs.crs, theirs.transform, 255)
        np.testing.assert_array_equal(ours.read(1), mask)
    monkeypatch.setattr(overlays, "_MOST_IN_A_PNG", 100)
    dinocli.predict("plain.png", examples, weights, out="huge", tile=48, size=48)
    np.testing.assert_array_equal(Image.open("huge/plain.tif"), mask)


def test_a_files_tiles_do_not_vote_on_its_own_mask(examples, weights):
    def miou():
        return dinocli.knn_eval(examples, models=weights, tile=48, size=48)["models"][0]["results"][0]["miou"]

    assert miou() > 70
    Image.open("set/masks/0.png").point(lambda code: (code + 1) % 3).save("set/masks/0.png")
    assert miou() < 5


def test_anomalies_name_the_tile_and_draw_one_map(dino, weights, monkeypatch):
    monkeypatch.setattr("dinocli.heads.normal._TURNS", ())
    grain = np.random.default_rng(0).integers(110, 140, (7, 96, 128, 3), np.uint8)
    grain[6, 70:80, 100:110] = 255, 0, 0
    for number, pixels in enumerate(grain):
        save(Image.fromarray(pixels), Path(f"good/{number}.png" if number < 6 else "board.png"))
    options = "-m", weights, "--tile", 32, "--size", 32, "--maps", "maps", "-o", "rows.parquet"
    dino("anomalies", "board.png", "--normal", "good", *options)
    rows = pyarrow.parquet.read_table("rows.parquet").to_pylist()
    left, top, right, bottom = max(rows, key=lambda row: row["score"])["box"]
    assert len(rows) == 20 and left < 105 < right and top < 75 < bottom
    heat = np.asarray(Image.open("maps/board.png"))[:96, :128, 0]  # the outline has no red
    assert np.abs(np.subtract(divmod(heat.argmax(), 128), (75, 105))).max() <= 8


def test_selected_tiles_can_be_labelled_and_used_as_examples(dino, weights):
    halves = np.random.default_rng(0).integers(0, 60, (64, 128, 3), np.uint8)
    halves[:, :64, 0] += 190
    Image.fromarray(halves).save("scene.png")
    names = dino("select", "scene.png", "-m", weights, "--tile", 16, "-n", 12).stdout.split()
    lines = [f"{name},{'red' if int(name.split('#')[1].split('_')[0]) < 64 else 'dark'}" for name in names]
    Path("labels.csv").write_text("\n".join(["path,label", *lines]))
    dino("predict", "scene.png", "--examples", "labels.csv", "-m", weights, "--tile", 16, "-o", "out.csv")
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert len(rows) == 32 and {row["nearest"] for row in rows} == set(names)
    assert all((row["label"] == "red") == (json.loads(row["box"])[0] < 64) for row in rows)
    dino("embed", "scene.png", "-m", weights, "--tile", 16, "-o", "all.npz")
    again = json_lines(dino("predict", "all.npz", "--examples", "labels.csv").stdout)
    assert [(row["box"], row["label"]) for row in again] == [
        (json.loads(row["box"]), row["label"]) for row in rows
    ]


def test_the_pca_picture_is_one_for_each_file_with_blanks_left_white(dino, weights):
    pixels, _ = large(0)
    pixels[:, 96:] = 0
    Image.fromarray(pixels).save("scene.png")
    command = "visualize", "pca", "scene.png", "-m", weights, "--tile", 32, "-o", "pca.png", "--overwrite"
    dino(*command)
    colours = np.asarray(Image.open("pca.png"))[24:168, 204:396]
    assert colours[:, :96].std() > 30 and (colours[:, 128:] == 255).all()
    assert "--foreground" in dino(*command, "--foreground", status=2).stderr
    dino("visualize", "attention", *command[2:])
