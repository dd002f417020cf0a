"""Grainy plates, with and without a red mark."""

from pathlib import Path

import numpy as np
from PIL import Image

from tests.helpers import save


def plate(seed, mark=None, size=(96, 48)):
    picture = Image.fromarray(np.random.default_rng(seed).integers(110, 140, (*size[::-1], 3), np.uint8))
    if mark:
        picture.paste("red", mark)
    return picture


def mark_of(seed):
    left, top = np.random.default_rng(seed).integers((80, 32)).tolist()
    return left, top, left + 12, top + 12


def write_plates(folder, normal=20, each=6):
    """good/, and test/good/ and test/bad/, with the masks of the bad ones in masks/."""
    folder = Path(folder)
    for seed in range(normal):
        save(plate(seed), folder / f"good/{seed:02}.png")
    for seed in range(100, 100 + each):
        save(plate(seed + 100), folder / f"test/good/{seed + 100}.png")
        save(plate(seed, mark_of(seed)), folder / f"test/bad/{seed}.png")
        mask = Image.new("L", (96, 48))
        mask.paste(255, mark_of(seed))
        save(mask, folder / f"masks/{seed}.png")
    return folder
