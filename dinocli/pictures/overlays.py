"""Masks and anomaly maps, drawn over their images."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from dinocli.data.decode.masks import UNMARKED, Mask
from dinocli.features.mosaic import Mosaic
from dinocli.pictures.maps import in_heat_colours
from dinocli.pictures.sheet import CELL, as_picture, caption, default_bands, lay_out, scaled

SHOWN, LONGEST_MAP, _KEY_WIDTH = 12, 1024, 96
# Hues a golden angle apart, so that neighbouring classes differ most. Class 0 is black.
PALETTE = [(0, 0, 0)] + [
    tuple(round(255 * part) for part in colorsys.hsv_to_rgb(0.382 * number % 1, 0.9, 1))
    for number in range(255)
]


def mask_picture(mask: Mask) -> Image.Image:
    """The indices stay as they are, and a palette makes them visible."""
    picture = Image.fromarray(mask)
    picture.putpalette([part for colour in PALETTE for part in colour])
    return picture


def _picture(pixels: Tensor) -> Image.Image:
    return as_picture(pixels, default_bands(pixels.shape[2]))


def overlay_row(pixels: Tensor, mask: Mask) -> list[Image.Image]:
    original = scaled(_picture(pixels), CELL)
    small = scaled(mask_picture(mask), CELL, original)
    opacity = Image.fromarray((np.asarray(small) % UNMARKED > 0).astype(np.uint8) * 128)
    return [original, Image.composite(small.convert("RGB"), original, opacity)]


def overlay_sheet(rows: Sequence[Sequence[Image.Image]], classes: Sequence[int]) -> Image.Image:
    """With a key to the colours below."""
    pictures, keys = lay_out(rows, ["image", "predicted"], 3), [each for each in classes if each]
    across, height = max(pictures.width // _KEY_WIDTH, 1), caption("", 1).height
    sheet = Image.new("RGB", (pictures.width, pictures.height + height * -(-len(keys) // across)), "white")
    sheet.paste(pictures)
    for place, each in enumerate(keys):
        left, top = place % across * _KEY_WIDTH + 6, pictures.height + place // across * height
        ImageDraw.Draw(sheet).rectangle((left, top + 4, left + 14, top + 18), PALETTE[each])
        sheet.paste(caption(f"class {each}", _KEY_WIDTH - 30), (left + 16, top))
    return sheet


def anomaly_picture(mosaic: Mosaic, threshold: float) -> Image.Image:
    """The threshold is the middle of the colour scale, in every picture."""
    heat = in_heat_colours(mosaic.over_preview()[0].nan_to_num() / max(2 * threshold, 1e-3))
    return Image.blend(_picture(mosaic.preview).convert("L").convert("RGB"), heat, 0.6)
