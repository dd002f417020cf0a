"""Finding, counting and measuring objects."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image
from pycocotools.coco import COCO
from skimage.measure import regionprops

import dinocli
from dinocli.data.annotations.mask_layouts import find_marked_images
from dinocli.evaluation.object_scores import HeldOut, partners
from dinocli.reports.measurements import Scale, measures_of
from dinocli.tasks.patch_tasks import Likeness
from tests.helpers import json_lines, save
from tests.support.discs import COLOURS, RADIUS, discs, shorten_objects, write_discs
from tests.support.masks import marked, write_marked


@pytest.fixture(scope="module")
def predictors(tmp_path_factory, weights):
    """Gives the file of a predictor from that kind of marks. Each is fitted once."""
    folder = tmp_path_factory.mktemp("objects")

    def fitted(marks):
        if not (path := folder / f"{marks}.safetensors").exists():
            write_discs(folder / marks, range(6), marks)
            with pytest.MonkeyPatch.context() as patch:
                shorten_objects(patch)
                dinocli.predict(
                    examples=folder / marks, model=weights, task="objects", save=path, precision="fp32"
                )
        return path

    return fitted


def table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def share_found(rows, truth, by_class=True):
    """The F1 of centres within half a radius."""
    right = sum(
        any(
            np.hypot(float(row["x"]) - x, float(row["y"]) - y) < RADIUS / 2
            and (not by_class or row["class"] == name)
            for row in rows
        )
        for name, x, y in truth
    )
    return 2 * right / (len(rows) + len(truth))


def test_points_give_centres_classes_and_counts(predictors, dino):
    truth = {}
    for seed in range(20, 26):
        image, _, truth[f"{seed}.png"] = discs(seed)
        save(image, Path(f"new/{seed % 2}/{seed}.png"))
    result = dino("predict", "new", "-m", predictors("points"), "-o", "found", "--json")
    assert "On images held out" in result.stderr and json.loads(result.stdout)["held_out"]["f1"] > 80
    rows = table("found/objects.csv")
    assert "left" not in rows[0] and not list(Path("found").glob("*.png"))
    shares = [
        share_found([row for row in rows if row["path"].endswith(name)], own) for name, own in truth.items()
    ]
    assert np.mean(shares) > 0.9
    *images, even, odd = table("found/counts.csv")
    for image in images:
        own = [row["class"] for row in rows if row["path"] == image["path"]]
        assert Path("found", image["path"]).is_file()
        assert [int(image[f"count_{name}"]) for name in COLOURS] == list(map(own.count, COLOURS))
    assert (even["path"], even["group"], even["images"]) == ("", "new/0", "3")
    assert int(even["count"]) + int(odd["count"]) == len(rows)
    features = json.loads(Path("found/20.geojson").read_text())["features"]
    assert [each["geometry"]["coordinates"] for each in features] == [
        [float(row["x"]), float(row["y"])] for row in rows if row["path"].endswith("20.png")
    ]


def test_instances_are_parted_and_measured_in_the_files_own_values(predictors, dino):
    image, numbers, _ = discs(30)
    Path("new").mkdir()
    values = np.array(image).astype(np.uint16) * 257
    tifffile.imwrite("new/a.tif", values, photometric="rgb")
    dino(
        "predict",
        "new",
        "-m",
        predictors("instances"),
        "-o",
        "found",
        "--pixel-size",
        "0.5x2um",
        "--range",
        0,
        65535,
    )
    ours = np.array(Image.open("found/a.png"))
    ious = [
        max(((ours == a) & (numbers == b)).sum() / ((ours == a) | (numbers == b)).sum() for a in range(1, 9))
        for b in range(1, 7)
    ]
    assert ours.max() == 6 and min(ious) > 0.6
    coco = COCO("found/coco.json")
    for row, judge in zip(
        table("found/objects.csv"), regionprops(ours, values, spacing=(2, 0.5)), strict=True
    ):
        expected = (
            judge.area,
            judge.axis_major_length,
            judge.axis_minor_length,
            judge.eccentricity,
            *judge.intensity_mean,
        )
        columns = "area", "length", "breadth", "eccentricity", "mean_1", "mean_2", "mean_3"
        np.testing.assert_allclose([float(row[name]) for name in columns], expected, rtol=0.02)
        assert (
            row["unit"] == "um2"
            and np.mean(coco.annToMask(coco.anns[judge.label]) == (ours == judge.label)) > 0.998
        )


def test_solidity_is_the_share_of_the_hull():
    corner = np.array([[1, 0], [1, 1]], bool)
    found = measures_of(corner, (5, 7, 7, 9), np.ones((2, 2, 1)), Scale())
    assert found["solidity"] == pytest.approx(3 / 3.5, abs=1e-4) and found["area"] is None


def test_a_scene_in_tiles_loses_and_doubles_nothing_and_lies_on_its_map(predictors, dino):
    image, _, truth = discs(40, (620, 500), 240)
    place = rasterio.Affine(2, 0, 500_000, 0, -2, 4_000_000)
    with rasterio.open("scene.tif", "w", "GTiff", 620, 500, 3, "EPSG:32633", place, "uint8") as file:
        file.write(np.array(image).transpose(2, 0, 1))
    detector = dinocli.load_model(predictors("instances"))._task
    assert len(detector.scale.tiles_of((0, 0, 620, 500), detector.scale.zoom)) >= 9
    dino("predict", "scene.tif", "-m", predictors("instances"), "-o", "found")
    rows = table("found/objects.csv")
    assert share_found(rows, truth, by_class=False) > 0.98
    assert float(rows[0]["map_x"]) == 500_000 + 2 * float(rows[0]["x"])
    assert float(rows[0]["area"]) == 4 * int(rows[0]["pixels"])
    with rasterio.open("found/scene.tif") as file:
        assert file.transform == place and len(np.unique(file.read(1))) == len(rows) + 1


def test_an_image_with_finer_pixels_is_brought_to_the_examples_scale(predictors):
    model = dinocli.load_model(predictors("points"))
    model.saved_head.settings["scale"]["microns"] = 1.0
    image, _, truth = discs(41)
    larger = np.array(image.resize((288, 192)))
    tifffile.imwrite("fine.tif", larger, imagej=True, resolution=(3, 3), metadata={"unit": "um"})
    found = model.predict("fine.tif")["objects"]
    assert share_found([row | {"x": row["x"] / 3, "y": row["y"] / 3} for row in found], truth) > 0.9


def test_one_marked_region_is_enough_and_the_rest_is_no_background(dino, weights, short_fit):
    image, _, truth = discs(42, (300, 100), 36)
    save(image, Path("a.png"))
    boxes = [
        {"label": name, "kind": "box", "points": [[x - 8, y - 8], [x + 8, y + 8]]}
        for name, x, y in truth
        if x < 150
    ]
    shown = {"path": "a.png", "size": [300, 100], "box": [0, 0, 150, 100], "marks": boxes}
    Path("marks.json").write_text(json.dumps({"dino_marks": 1, "images": [shown]}))
    result = dino("predict", "-", "--examples", "marks.json", "-m", weights, input="a.png\n")
    assert "On quarters of images held out" in result.stderr
    rest = [each for each in json_lines(result.stdout)[0]["objects"] if each["x"] > 150]
    assert share_found(rest, [each for each in truth if each[1] > 150], by_class=False) > 0.85
    assert np.median([each["right"] - each["left"] for each in rest]) == pytest.approx(2 * RADIUS, abs=2)


def test_an_empty_image_has_a_count_of_0_and_a_threshold_is_followed(predictors, dino):
    save(discs(0, count=0)[0], Path("new/empty.png"))
    save(discs(1)[0].crop((0, 0, 5, 3)), Path("new/tiny.png"))
    save(discs(1)[0], Path("new/with.png"))
    for threshold, counts in ((0.3, ["0", "0", "6", "6"]), (0.999, ["0"] * 4)):
        dino(
            "predict",
            "new",
            "-m",
            predictors("instances"),
            "-o",
            "found",
            "--threshold",
            threshold,
            "--overwrite",
        )
        assert [row["count"] for row in table("found/counts.csv")] == counts


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["-o", "found.csv"], "Give -o FOLDER"),
        (["-o", "found", "--tile", 64], "--tile would have no effect"),
        (["-o", "found", "--threshold", 2], "from 0.01"),
        (["-o", "found", "--task", "masks"], "has a box without an outline"),
    ],
)
def test_what_cannot_be_followed_is_refused(dino, weights, more, message):
    write_discs("set", range(2), "boxes")
    assert (
        message in dino("predict", "set/images", "--examples", "set", "-m", weights, *more, status=2).stderr
    )


def test_an_image_whose_objects_barely_pass_is_unfamiliar(predictors):
    detector = dinocli.load_model(predictors("points"))._task
    alike = [Likeness(0, False)]
    barely, sure = ({"confidence": each} for each in (detector.threshold + 0.01, 0.99))
    assert detector.is_unfamiliar(alike, [barely] * 18 + [sure] * 2)
    assert not detector.is_unfamiliar(alike, [barely] * 10 + [sure] * 10)
    assert not detector.is_unfamiliar(alike, [barely] * 3)


def test_too_few_marks_are_refused(dino, weights):
    write_discs("set", [0])
    Path("set/points.csv").write_text("path,x,y\nimages/0.png,5,5\nimages/0.png,500,5\n")
    said = dino("predict", "--examples", "set", "-m", weights, "--save", "p.safetensors", status=2).stderr
    assert "Left out 1 shape" in said and "mark 1 object on their images" in said


def test_a_second_detection_of_one_object_is_wrong_and_sets_the_threshold():
    found = np.array([[5, 5, 4, 4, 0.8, 0, 1], [20, 5, 4, 4, 0.7, 1, 1], [6, 5, 4, 4, 0.3, 0, 1]])
    objects = np.array([[5, 5, 4, 4, 0], [21, 5, 0, 0, 1], [40, 5, 4, 4, 1]])
    paired = partners(found, objects, 4)
    assert paired.tolist() == [0, 1, -1]
    held_out = HeldOut(found, paired >= 0, np.array([0, 1, 0]), objects[:, 4], np.array([0, 1, 1]))
    threshold = held_out.best_threshold()
    assert 0.35 < threshold < 0.65
    scores = held_out.facts(threshold, ["a", "b"])["held_out"]
    assert scores == pytest.approx({"precision": 100, "recall": 200 / 3, "f1": 80, "count_error": 100 / 3})


def test_with_masks_of_classes_a_speck_is_no_object(dino, weights, short_fit):
    write_marked("marked", range(4))
    image, _ = marked(9)
    image.paste((230, 20, 20), (86, 40, 94, 47))
    save(image, Path("new/a.png"))
    dino("predict", "new", "--examples", "marked", "-m", weights, "--size", 64, "-o", "found")
    assert np.array(Image.open("found/a.png"))[43, 90] == 1
    assert sorted(row["class"] for row in table("found/objects.csv")) == ["1", "2"]


def test_the_found_objects_can_be_examples_again(predictors, dino):
    write_discs("new", range(50, 52))
    dino("predict", "new", "-m", predictors("points"), "-o", "found")
    images = find_marked_images("found/coco.json")
    assert sum(len(each.annotations) for each in images.masks) == len(table("found/objects.csv"))
