"""Tiles of a JPEG-compressed TIFF: peak memory on a huge file, and speed against ready-cut files.

Usage, from the project's root: python -m benchmarks.tiles [memory|speed]...
"""

import itertools
import sys
import tempfile
from pathlib import Path

import imagecodecs
import tifffile
from PIL import Image

import dinocli
from benchmarks.tools import alternate, run_measured
from dinocli.launching import keep_freed_memory
from tests.helpers import DINO, TINY, scene

STORED, TILE = 256, 224


def write_scene(path, side):
    stored = [imagecodecs.jpeg8_encode(scene(seed, STORED, STORED), 80) for seed in range(61)]
    tiles = itertools.islice(itertools.cycle(stored), (-(-side // STORED)) ** 2)
    layout = {"shape": (side, side, 3), "dtype": "uint8", "tile": (STORED, STORED)}
    tifffile.imwrite(path, tiles, compression="jpeg", **layout)
    return path


def memory(folder):
    peaks = {"train": [], "embed": []}
    for side in (2_000, 40_000):
        path, run = write_scene(folder / f"{side}.tif", side), folder / f"run{side}"
        commands = {
            "train": [TINY, "--data", path, "-o", run, "--set", "train.steps=100"],
            "embed": [path, "-m", run, "-o", folder / f"{side}.npz"],
        }
        for name, rest in commands.items():
            peaks[name].append(run_measured([*DINO, name, *rest, "--tile", TILE, "-q"])[1] / 1e6)
    for name, (small, large) in peaks.items():
        print(f"{name}: {small:.0f} MB at 2,000 px a side, and {large - small:+.0f} MB at 40,000", flush=True)


def speed(folder):
    path, model = write_scene(folder / "scene.tif", 7 * TILE), dinocli.load_model()
    whole, files = Image.open(path), folder / "cut"
    files.mkdir()
    for number, box in enumerate(dinocli.embed(path, model, tile=TILE).boxes.tolist()):
        whole.crop(box).save(files / f"{number:03}.jpg", quality=80)
    work = {
        "tiles": lambda: dinocli.embed(path, model, tile=TILE),
        "files": lambda: dinocli.embed(files, model),
    }
    seconds = alternate(work, 5)
    print(f"Tiles embed at {seconds['files'] / seconds['tiles']:.0%} of the speed of ready-cut JPEG files")


if __name__ == "__main__":
    keep_freed_memory()
    parts = {"memory": memory, "speed": speed}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))
