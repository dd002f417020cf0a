"""Peak memory of `refine` with a tiny model, on 2,000 and on 200,000 small images, which it all uses.

Usage, from the project's root: python -m benchmarks.refine_memory
"""

import json
import tempfile
from pathlib import Path

from benchmarks.tools import run_measured
from dinocli.weights.native import save_weights
from tests.helpers import DINO, picture, random_model, save

SIDE = 16


def peak_of(count, folder):
    for seed in range(count):
        save(picture(seed, (SIDE, SIDE)), folder / f"images/{seed}.jpg")
    save_weights(random_model(), model := folder / "model.safetensors")
    settings = f"model.init={model}", f"refine.images={count}", "train.epochs=1", "train.batch_size=256"
    command = [*DINO, "train", "refine", "--data", folder / "images", "-o", folder / "run", "--json", "-q"]
    printed, peak = run_measured([*command, *(f"--set={each}" for each in settings)])
    pixels = count * SIDE**2 * 3
    steps = json.loads(printed)["steps"]
    print(
        f"{count:,} images ({pixels / 1e6:.0f} MB decoded), {steps:,} steps: {peak / 1e6:.0f} MB", flush=True
    )


if __name__ == "__main__":
    for count in (2_000, 200_000):
        with tempfile.TemporaryDirectory() as folder:
            peak_of(count, Path(folder))
