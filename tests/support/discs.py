"""Images of red and blue discs, marked as objects."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from tests.helpers import save

COLOURS = {"red": (230, 20, 20), "blue": (20, 20, 230)}
RADIUS = 8


def shorten_objects(monkeypatch):
    monkeypatch.setattr("dinocli.heads.objects.WIDTHS", (8, 8, 16))
    monkeypatch.setattr("dinocli.heads.objects._CROPS", 4)
    monkeypatch.setattr("dinocli.heads.objects.CROP_SIDE", 7)
    for module in ("object_fitting", "object_views"):
        monkeypatch.setattr(f"dinocli.evaluation.{module}.FOLDS", 2)
    monkeypatch.setattr("dinocli.evaluation.object_fitting.STEPS", 60)
    monkeypatch.setattr("dinocli.evaluation.object_views._MOST_COPIES", 3)
    monkeypatch.setattr("dinocli.tasks.object_detection.MOST_IN_A_GRAPH", 50)


def discs(seed, size=(96, 64), count=6):
    """The image, its numbered mask, and each disc's class and centre. The second touches the first."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(110, 140, (*size[::-1], 3), np.uint8)
    numbers = np.zeros(size[::-1], np.uint16)
    rows, columns = np.indices(numbers.shape) + 0.5
    found = []
    while len(found) < count:
        centre = rng.integers(RADIUS + 1, np.array(size) - RADIUS)
        gap = min((np.hypot(*(centre - other)) for _, *other in found), default=np.inf)
        if (14 < gap < 16) if len(found) == 1 else gap > 20:
            name = "red" if len(found) < 2 else rng.choice(list(COLOURS)).item()
            found.append((name, *centre.tolist()))
            inside = np.hypot(columns - centre[0], rows - centre[1]) <= RADIUS
            pixels[inside], numbers[inside] = COLOURS[name], len(found)
    return Image.fromarray(pixels), numbers, found


def write_discs(folder, seeds, marks=None):
    """With `marks` as "boxes" (COCO), "points" (a table) or "instances" (numbered masks)."""
    coco = {"images": [], "annotations": [], "categories": [{"id": name, "name": name} for name in COLOURS]}
    lines = ["path,x,y,label"]
    for seed in seeds:
        image, numbers, found = discs(seed, count=5 + seed % 3)
        save(image, Path(folder, name := f"images/{seed}.png"))
        if marks == "instances":
            save(Image.fromarray(numbers), Path(folder, f"masks/{seed}.png"))
        coco["images"].append({"id": seed, "file_name": name})
        for label, x, y in found:
            box = [x - RADIUS, y - RADIUS, 2 * RADIUS, 2 * RADIUS]
            coco["annotations"].append({"image_id": seed, "category_id": label, "bbox": box})
            lines.append(f"{name},{x},{y},{label}")
    if marks == "boxes":
        Path(folder, "boxes.json").write_text(json.dumps(coco))
    if marks == "points":
        Path(folder, "points.csv").write_text("\n".join(lines))
