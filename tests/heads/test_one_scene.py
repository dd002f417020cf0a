"""Masks from one scene: what is held out, the pixels' own values, and the pictures of a huge image."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import rasterio
import tifffile
import torch
from PIL import Image

import dinocli
from dinocli.data.annotations.mask_values import UNMARKED
from dinocli.data.finding import find_images
from dinocli.errors import UserError
from dinocli.evaluation.mask_folds import folds_of_places
from dinocli.heads.masks import View
from dinocli.options import DecodeOptions
from dinocli.reports import overlays
from tests.helpers import ON_A_MAP
from tests.support.annotations import feature, write
from tests.support.masks import marked, write_marked

COLOURS = np.array([(240, 240, 240), (40, 140, 40), (20, 40, 160)])
NAMES = ["cloud", "land", "water"]


def write_scene():
    """Three bands of one class each, with three samples in each. Lone pixels of cloud lie between those."""
    truth = np.repeat(np.arange(3), 48)[:, None].repeat(144, 1)
    truth[50::6, 46::48] = 0
    pixels = COLOURS[truth] + np.random.default_rng(0).integers(-12, 13, (144, 144, 3))
    Path("set").mkdir()
    tifffile.imwrite("set/scene.tif", pixels.astype(np.uint8), extratags=ON_A_MAP)
    square = np.array([(0, 0), (20, 0), (20, 20), (0, 20)])
    samples = [
        feature((square + np.array([left, 14 + 48 * at])) * (10, -10) + (500_000, 4_000_000), label=name)
        for at, name in enumerate(NAMES)
        for left in (14, 62, 110)
    ]
    write("set/samples.geojson", {"type": "FeatureCollection", "features": samples})
    return truth + 1


def test_samples_on_one_scene_give_an_iou_and_single_pixels(weights, short_fit):
    truth = write_scene()
    summary = dinocli.predict("set/scene.tif", "set", weights, out="out", save="p.safetensors", size=48)
    assert summary["held_out_by"] == "shapes" and list(summary["iou"]) == NAMES
    assert min(summary["iou"].values()) > 90
    with rasterio.open("out/scene.tif") as file:
        np.testing.assert_array_equal(file.read(1), truth)
    part = tifffile.imread("set/scene.tif")[72:120, :48]
    dinocli.export("p.safetensors", "onnx", "p.onnx")
    (graphs,) = onnxruntime.InferenceSession("p.onnx").run(["mask"], {"image": part[None]})
    for mask in graphs[0], dinocli.load_model("p.safetensors").predict(part)["mask"]:
        np.testing.assert_array_equal(mask, truth[72:120, :48])


def test_colours_do_not_overrule_a_rare_class_that_differs_only_in_texture(weights, short_fit):
    rows, columns = np.indices((144, 144))
    stripes = np.where(rows < 48, rows, columns) // 2 % 2
    Path("set").mkdir()
    tifffile.imwrite("set/scene.tif", COLOURS[stripes].astype(np.uint8), extratags=ON_A_MAP)
    square = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    samples = [
        feature((square * size + np.array([left, top])) * (10, -10) + (500_000, 4_000_000), label=name)
        for name, top, size in (("across", 16, (12, 12)), ("down", 60, (36, 72)))
        for left in (6, 54, 102)
    ]
    write("set/samples.geojson", {"type": "FeatureCollection", "features": samples})
    dinocli.predict("set/scene.tif", "set", weights, out="out", size=48)
    with rasterio.open("out/scene.tif") as file:
        assert np.mean(file.read(1)[:40] == 1) > 0.9


@pytest.mark.parametrize("kind", ["shapes", "blocks"])
def test_tiles_that_overlap_hold_out_the_same_pixels(kind):
    marks = torch.full((64, 96), UNMARKED if kind == "shapes" else 0, dtype=torch.uint8)
    for left in (4, 36, 68):
        marks[4:20, left : left + 20] = 0
        marks[40:60, left : left + 20] = 1
    boxes = [(0, 0, 64, 64), (32, 0, 96, 64)]
    views = [View(None, None, marks[:, left:right]) for left, _, right, _ in boxes]
    (one, other), held_out = folds_of_places(views, boxes, 2)
    assert held_out == kind and torch.equal(one[:, 32:], other[:, :32])
    folds = torch.cat([one, other[:, 32:]], 1)
    assert folds[marks == 1].unique().tolist() == [0, 1, 2]
    if kind == "shapes":
        assert len(folds[40:60, 36:56].unique()) == 1


def test_examples_whose_numbers_are_swapped_are_named(weights):
    write_marked("set", range(5))
    write_marked("set", [5], lambda mask: np.uint8([0, 2, 1])[mask])
    with pytest.raises(UserError, match=r"contradict the classes in set/images/5\.png\. "):
        dinocli.predict(examples="set", model=weights, save="p.safetensors", size=48)


def test_a_huge_image_gets_close_ups_of_where_its_classes_meet():
    side = overlays.BLOCK
    pixels = np.zeros((side, 5 * side, 3), np.uint8)
    pixels[:48, 3 * side :][:, :96] = marked(0)[0]
    Image.fromarray(pixels).save("huge.png")
    close_ups = overlays.CloseUps((5 * side, side))
    for left in range(0, 5 * side, side):
        box = left, 0, left + side, side
        close_ups.consider(box, (pixels[:, left : left + side, 0] > 0).astype(np.uint8))
    first, *_ = close_ups.drawn(find_images(["huge.png"]), 0, DecodeOptions())
    np.testing.assert_array_equal(np.array(first)[:48, :96], marked(0)[0])
