"""`predict` against a random forest on the pixels, from a few polygons on one GeoTIFF.

Both layers are GeoJSON in the scene's own coordinates, with a property `class`. The first is learned from,
and the second is held out.

Usage, from the project's root: python -m benchmarks.one_scene SCENE.tif EXAMPLES.geojson HELD_OUT.geojson
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import rasterio
from rasterio import features
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import jaccard_score

import dinocli


def burned(layer, scene, numbers):
    drawn = json.loads(layer.read_text())["features"]
    shapes = [(each["geometry"], numbers[each["properties"]["class"]]) for each in drawn]
    return features.rasterize(shapes, scene.shape, transform=scene.transform)


def predicted(scene, layer):
    with tempfile.TemporaryDirectory() as work:
        (examples := Path(work, "examples")).mkdir()
        for file in (scene, layer):
            shutil.copy(file, examples)
        summary = dinocli.predict(scene, examples, out=Path(work, "out"))
        with rasterio.open(Path(work, "out", f"{scene.stem}.tif")) as file:
            return file.read(1), summary


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("scene", "examples", "held_out"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    ours, summary = predicted(arguments.scene, arguments.examples)
    numbers = {name: int(number) for number, name in summary["classes"].items()}
    with rasterio.open(arguments.scene) as scene:
        pixels = scene.read().transpose(1, 2, 0)
        taught, truth = (burned(each, scene, numbers) for each in (arguments.examples, arguments.held_out))
    forest = RandomForestClassifier(random_state=0).fit(pixels[taught > 0], taught[taught > 0])
    theirs = forest.predict(pixels.reshape(-1, pixels.shape[2])).reshape(truth.shape)
    is_white = (pixels > 0.94 * pixels.max()).all(2)
    print(f"Printed IoU: {summary['iou']}")
    for name, found in (("predict", ours), ("random forest", theirs)):
        pair = truth[truth > 0], found[truth > 0]
        iou = jaccard_score(*pair, labels=list(numbers.values()), average="macro")
        white = {label: f"{np.mean(found[is_white] == number):.0%}" for label, number in numbers.items()}
        print(f"{name}: accuracy {np.mean(pair[0] == pair[1]):.1%}, mIoU {iou:.1%}; white pixels: {white}")


if __name__ == "__main__":
    main()
