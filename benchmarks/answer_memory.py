"""Peak memory with a tiny model: of predict, select and audit on 10,000 and 200,000 images, of masks and
anomalies on 1,000 and 10,000, and of predict with 200,000 examples.

Usage, from the project's root: python -m benchmarks.answer_memory [COMMAND...]
"""

import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.tools import run_measured
from dinocli.weights.native import save_weights
from tests.helpers import DINO, picture, random_model, save, write_classes


def main(folder, names):
    save_weights(random_model(), model := folder / "model.safetensors")
    labelled = write_classes(folder / "labelled", 20)
    for seed in range(8):
        image = picture(seed, (64, 64))
        save(image, folder / f"marked/images/{seed}.png")
        save(image.convert("L").point(lambda grey: grey > 128), folder / f"marked/masks/{seed}.png")
    large, small = (10_000, 200_000), (1_000, 10_000)
    commands = {
        "predict": (
            large,
            "predict",
            "--examples",
            labelled,
            "-o",
            folder / "labels.csv",
            "--counts",
            folder / "n.csv",
        ),
        "select": (large, "select", "-n", 50, "--examples", labelled),
        "audit": (large, "audit", "-o", folder / "audit.csv", "--keep", folder / "keep.csv"),
        "masks": (small, "predict", "--examples", folder / "marked", "-o", folder / "masks"),
        "anomalies": (small, "anomalies", "--normal", labelled, "-o", folder / "scores.csv"),
    }
    for name in names or commands:
        (counts, *command), peaks = commands[name], []
        for count in counts:
            if not (images := folder / str(count)).exists():
                for seed in range(count):
                    save(picture(seed, (32, 32)), images / f"{seed}.jpg")
            options = "-m", model, "--size", 16, "--overwrite", "-q"
            peaks.append(run_measured([*DINO, *command, images, *options])[1] / 1e6)
        (few, many), (least, most) = counts, peaks
        print(f"{name}: {least:.0f} MB for {few:,} images, and {most - least:+.0f} for {many:,}", flush=True)


def write_examples(path, count):
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=count)
    centres = 0.15 * rng.standard_normal((10, 384), np.float32)
    np.savez(path, embeddings=rng.standard_normal((count, 384), np.float32) + centres[labels], labels=labels)


def many_examples(folder):
    with ProcessPoolExecutor(1) as apart:  # a child's peak starts from its parent's
        list(apart.map(write_examples, (folder / "many.npz", folder / "new.npz"), (200_000, 1000)))
    command = ["predict", folder / "new.npz", "--examples", folder / "many.npz", "-o", folder / "new.csv"]
    peak = run_measured([*DINO, *command])[1]
    print(f"200,000 examples of 384 numbers, which are 307 MB: {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DINO_CACHE"] = folder
        many_examples(Path(folder))
        main(Path(folder), sys.argv[1:])
