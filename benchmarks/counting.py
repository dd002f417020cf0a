"""How well `predict` finds objects after a few marked images, judged by pycocotools and by SciPy's matching.

Each set has train/ and test/, each with images/, and boxes.json (COCO) or points.csv (path,x,y,label).
With --instances, the examples are the numbered masks in masks/, and two plainer methods are scored too.
With --pasted, the test images are also pasted into one picture, which is counted as a whole.

    python -m benchmarks.counting SET... [--examples 10] [--draws 0 1 2] [--instances] [--pasted]
"""

import argparse
import contextlib
import csv
import io
import json
import math
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree

import dinocli


def marks_of(folder):
    """By each image's name, its objects: the class, the centre and the size, which is 0 for a point."""
    found = defaultdict(list)
    if (folder / "boxes.json").exists():
        coco = json.loads((folder / "boxes.json").read_text())
        names = {each["id"]: each["name"] for each in coco["categories"]}
        files = {each["id"]: found[Path(each["file_name"]).name] for each in coco["images"]}
        for each in coco["annotations"]:
            left, top, width, height = each["bbox"]
            files[each["image_id"]].append(
                (names[each["category_id"]], left + width / 2, top + height / 2, width, height)
            )
    else:
        with open(folder / "points.csv") as file:
            for row in csv.DictReader(file):
                found[Path(row["path"]).name].append((row["label"], float(row["x"]), float(row["y"]), 0, 0))
    return found


def write_examples(train, names, marks, folder, with_masks):
    for part in ("images", "masks")[: 1 + with_masks]:
        (folder / part).mkdir(parents=True)
        for name in names:
            file = next((train / part).glob(f"{Path(name).stem}.*"))
            (folder / part / file.name).symlink_to(file.resolve())
    if not with_masks:
        with open(folder / "marks.csv", "w", newline="") as file:
            (writer := csv.writer(file)).writerow(
                ["path", "label", "x", "y", "left", "top", "right", "bottom"]
            )
            for name in names:
                for label, x, y, width, height in marks[name]:
                    box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2] if width else []
                    writer.writerow([f"images/{name}", label, x, y, *box])


def pairs(found, marked, reach):
    """How many pair off by class, with the centre in the box's ellipse, or within `reach` of the point."""
    if not (found and marked):
        return 0
    ours, theirs = (np.array([each[1:5] for each in side], float) for side in (found, marked))
    limits = np.where(theirs[:, 2:] > 0, theirs[:, 2:] / 2, reach)
    fits = np.linalg.norm((ours[:, None, :2] - theirs[:, :2]) / limits, axis=2) <= 1
    fits &= np.array([each[0] for each in found])[:, None] == np.array([each[0] for each in marked])
    return int(fits[linear_sum_assignment(~fits)].sum())


def centre_scores(folder, truth, reach, threshold):
    found = defaultdict(list)
    with open(folder / "objects.csv") as file:
        for row in csv.DictReader(file):
            if float(row["confidence"]) > threshold:
                found[Path(row["path"]).name].append((row["class"], row["x"], row["y"], 0, 0))
    total = sum(map(len, truth.values()))
    right = sum(pairs(found[name], marked, reach) for name, marked in truth.items())
    errors = sum(abs(len(found[name]) - len(marked)) for name, marked in truth.items())
    return {"f1": 200 * right / (total + sum(map(len, found.values()))), "count error": 100 * errors / total}


def average_precision(folder, truth_file):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        truth, ours = COCO(truth_file), COCO(folder / "coco.json")
        truth.dataset["info"] = {}
        images = {Path(each["file_name"]).name: number for number, each in truth.imgs.items()}
        classes = {each["name"]: number for number, each in truth.cats.items()}
        results = [
            {
                "image_id": images[Path(ours.imgs[each["image_id"]]["file_name"]).name],
                "category_id": classes[ours.cats[each["category_id"]]["name"]],
                "bbox": each["bbox"],
                "score": each["score"],
            }
            for each in ours.anns.values()
        ]
        judge = COCOeval(truth, truth.loadRes(results), "bbox")
        judge.params.maxDets, judge.params.iouThrs, judge.params.areaRng = [600], np.array([0.5]), [[0, 1e10]]
        judge.evaluate()
        judge.accumulate()
    return 100 * float(np.ma.masked_less(judge.eval["precision"], 0).mean())


def instance_f1(test, numbered):
    """At an IoU of 0.5. `numbered` gives an image's mask."""
    right = total = 0
    for image in sorted((test / "images").iterdir()):
        masks = numbered(image), np.array(Image.open(next((test / "masks").glob(f"{image.stem}.*"))))
        ours, theirs = (np.unique(np.append(0, each), return_inverse=True)[1][1:] for each in masks)
        shared = np.zeros((ours.max() + 1, theirs.max() + 1))
        np.add.at(shared, (ours, theirs), 1)
        ious = shared / (shared.sum(0) + shared.sum(1)[:, None] - shared + 1e-9)
        right += int((ious[1:, 1:] > 0.5).sum())
        total += ours.max() + theirs.max()
    return 200 * right / total


def watershed(image):
    """Otsu's threshold, with the smaller side as the objects, parted at the necks of the distance map."""
    from skimage import feature, filters, segmentation

    grey = filters.gaussian(np.array(Image.open(image).convert("L")), 1)
    inside = grey > filters.threshold_otsu(grey)
    inside = ndimage.binary_fill_holes(~inside if inside.mean() > 0.5 else inside)
    distances = ndimage.gaussian_filter(ndimage.distance_transform_edt(inside), 1)
    peaks = feature.peak_local_max(distances, min_distance=5, threshold_abs=1.5, exclude_border=False)
    seeds = np.zeros(inside.shape, int)
    seeds[tuple(peaks.T)] = np.arange(len(peaks)) + 1
    return segmentation.watershed(-distances, seeds, mask=inside)


def pasted_counts(test, model, work):
    """Of the test images of the commonest size: their sum, and the count of one picture of them all."""
    by_size = defaultdict(list)
    for path in sorted((test / "images").iterdir()):
        by_size[Image.open(path).size].append(path)
    paths = max(by_size.values(), key=len)
    side = min(math.isqrt(len(paths)), 5)
    paths = paths[: side**2]
    parts = np.stack([Image.open(path).convert("RGB") for path in paths])
    whole = np.vstack([np.hstack(row) for row in parts.reshape(side, side, *parts.shape[1:])])
    Image.fromarray(whole).save(work / "pasted.png")
    summaries = (
        dinocli.predict(images, model=model, out=work / name)
        for images, name in ((paths, "parts"), (work / "pasted.png", "whole"))
    )
    return [sum(each["counts"].values()) for each in summaries]


def one_draw(folder, draw, arguments, work):
    train, test = folder / "train", folder / "test"
    marks, truth = marks_of(train), marks_of(test)
    names = [
        list(marks)[at] for at in np.random.default_rng(draw).permutation(len(marks))[: arguments.examples]
    ]
    write_examples(train, names, marks, work / "marked", arguments.instances)
    began = time.monotonic()
    model = work / "objects.safetensors"
    learned = dinocli.predict(examples=work / "marked", save=model)
    scores = {"seconds": time.monotonic() - began, "printed f1": learned["held_out"]["f1"]}
    if arguments.instances:
        dinocli.predict(test / "images", model=model, out=work / "found")
        dinocli.predict(test / "images", work / "marked", task="masks", out=work / "masks")
        scores["f1 at iou 0.5"] = instance_f1(
            test, lambda image: np.array(Image.open(work / f"found/{image.stem}.png"))
        )
        scores["connected areas"] = instance_f1(
            test, lambda image: ndimage.label(np.array(Image.open(work / f"masks/{image.stem}.png")))[0]
        )
        scores["watershed"] = instance_f1(test, watershed)
    else:
        # AP ranks all detections, so it needs the doubtful ones too.
        dinocli.predict(test / "images", model=model, out=work / "found", threshold=0.05)
        points = [np.array([each[1:3] for each in marks[name]]) for name in names if len(marks[name]) > 1]
        reach = np.median(np.concatenate([KDTree(each).query(each, [2])[0] for each in points])) / 2
        scores |= centre_scores(work / "found", truth, reach, learned["threshold"])
        if (test / "boxes.json").exists():
            scores["ap50"] = average_precision(work / "found", test / "boxes.json")
    if arguments.pasted:
        scores["in parts"], scores["pasted"] = pasted_counts(test, model, work)
    return scores


def in_words(scores):
    return ", ".join(f"{name} {value:.1f}" for name, value in scores.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--examples", type=int, default=10)
    parser.add_argument("--draws", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--instances", action="store_true")
    parser.add_argument("--pasted", action="store_true")
    arguments = parser.parse_args()
    for folder in arguments.sets:
        found = []
        for draw in arguments.draws:
            with tempfile.TemporaryDirectory() as work:
                found.append(one_draw(folder, draw, arguments, Path(work)))
            print(f"{folder.name}, draw {draw}: {in_words(found[-1])}", flush=True)
        means = {key: np.mean([each[key] for each in found]) for key in found[0]}
        print(f"{folder.name}: {in_words(means)}")


if __name__ == "__main__":
    main()
