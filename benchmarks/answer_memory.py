"""Peak memory of predict, masks and anomalies with a tiny model, on 1,000 and on 10,000 images; and
of predict with 200,000 examples.

Usage, from the project's root: python -m benchmarks.answer_memory
"""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.tools import run_measured
from dinocli.weights.native import save_weights
from tests.helpers import DINO, picture, random_model, save, write_classes


def main(folder):
    save_weights(random_model(), model := folder / "model.safetensors")
    labelled, peaks = write_classes(folder / "labelled", 20), {}
    for seed in range(8):
        image = picture(seed, (64, 64))
        save(image, folder / f"marked/images/{seed}.png")
        save(image.convert("L").point(lambda grey: grey > 128), folder / f"marked/masks/{seed}.png")
    for count in (1_000, 10_000):
        images = folder / str(count)
        for seed in range(count):
            save(picture(seed, (64, 64)), images / f"{seed}.jpg")
        commands = {
            "predict": ["predict", "--examples", labelled, "-o", folder / f"labels{count}.csv"],
            "masks": ["predict", "--examples", folder / "marked", "-o", folder / f"masks{count}"],
            "anomalies": ["anomalies", "--normal", labelled, "-o", folder / f"scores{count}.csv"],
        }
        for name, command in commands.items():
            peak = run_measured([*DINO, *command, images, "-m", model, "--size", 32, "-q"])[1]
            peaks.setdefault(name, []).append(peak / 1e6)
    for name, (few, many) in peaks.items():
        print(f"{name}: {few:.0f} MB for 1,000 images, and {many - few:+.0f} MB for 10,000")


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
        many_examples(Path(folder))
        main(Path(folder))
