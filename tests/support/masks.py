"""Images with masks."""

from pathlib import Path

import numpy as np
from PIL import Image

from tests.helpers import save


def marked(seed, size=(96, 48)):
    """Grey, with a red and a blue square, each anywhere in its half."""
    rng = np.random.default_rng(seed)
    pixels, mask = rng.integers(110, 140, (*size[::-1], 3), np.uint8), np.zeros(size[::-1], np.uint8)
    for code, colour in ((1, (230, 20, 20)), (2, (20, 20, 230))):
        top, left = rng.integers(0, 28), rng.integers(0, 28) + 48 * (code - 1)
        pixels[top : top + 20, left : left + 20], mask[top : top + 20, left : left + 20] = colour, code
    return Image.fromarray(pixels), mask


def write_marked(folder, seeds, change=lambda mask: mask):
    for seed in seeds:
        image, mask = marked(seed)
        save(image, Path(f"{folder}/images/{seed}.png"))
        save(Image.fromarray(change(mask)), Path(f"{folder}/masks/{seed}.png"))
