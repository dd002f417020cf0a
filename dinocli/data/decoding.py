"""From a file to the 8-bit picture that a viewer would show. Every command reads images through here."""

import math
import os
import warnings
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from dinocli.data.image_set import ImageSet
from dinocli.data.reading import Reading

BACKGROUND = (255, 255, 255)
_DEEP_MODES = ("I", "F", "I;16", "I;16B", "I;16L", "I;16N")


@dataclass
class Findings:
    """What decoding some images brought up. Workers send it back with their pixels."""

    unreadable: dict[str, str] = field(default_factory=dict)  # path → reason
    remarks: dict[str, tuple[str, str]] = field(default_factory=dict)  # kind → path, text


class Unreadable(Exception):
    pass


def decode(images: ImageSet, row: int, reading: Reading, side: float, findings: Findings) -> Tensor | None:
    """uint8 [height, width, 3], or None for a bad file. A JPEG may come reduced, but not below `side`."""
    path = images.path(row)
    remarks: dict[str, str] = {}
    try:
        with images.open(row) as file, warnings.catch_warnings(action="ignore"):
            pixels = _read(file, reading, side, remarks)
    except UnidentifiedImageError:
        findings.unreadable[path] = "it is not an image in a known format"
    except Exception as error:  # Pillow's parsers raise many kinds on damaged files
        findings.unreadable[path] = getattr(error, "strerror", None) or str(error) or type(error).__name__
    else:
        for kind, text in remarks.items():
            findings.remarks.setdefault(kind, (path, text))
        return torch.from_numpy(pixels)
    return None


def _read(file: BinaryIO, reading: Reading, side: float, remarks: dict[str, str]) -> npt.NDArray[np.uint8]:
    start = file.read(12)
    if not start:
        raise Unreadable("the file is empty")
    if start[4:] in (b"ftypheic", b"ftypheix"):
        _allow_heic()
    file.seek(0, os.SEEK_SET)
    Image.MAX_IMAGE_PIXELS = None  # our own limit applies
    with Image.open(file) as image:
        if image.width * image.height > reading.max_pixels:
            raise Unreadable(
                f"{image.width:,}×{image.height:,} pixels is over the limit; --max-pixels raises it"
            )
        if image.format != "MPO" and getattr(image, "is_animated", False):
            remarks["pages"] = "has several frames or pages. The first is used, in all such files."
        if not reading.full_decode:
            image.draft(None, (math.ceil(side), math.ceil(side)))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode in _DEEP_MODES:
            return np.repeat(_to_8_bits(np.asarray(image), reading.range, remarks)[..., None], 3, axis=2)
        pixels = np.array(_as_rgb(image))
    return pixels if reading.range is None else _to_8_bits(pixels, reading.range, remarks)


@cache
def _allow_heic() -> None:
    if find_spec("pillow_heif") is None:
        raise Unreadable("HEIC needs an extra: pip install pillow-heif")
    import pillow_heif

    pillow_heif.register_heif_opener()


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(
    values: npt.NDArray[Any], given: tuple[float, float] | None, remarks: dict[str, str]
) -> npt.NDArray[np.uint8]:
    black, white = given or (0, 1 if values.dtype.kind == "f" else 65535)
    scaled = (values.astype(np.float32) - black) * (255 / (white - black))
    np.nan_to_num(scaled, copy=False)
    advice = "Set the values that mean black and white with --range LO HI, or data.range in a recipe."
    if 0 < scaled.max() <= 16:
        remarks["dark"] = (
            f"comes out nearly black: its values reach {np.nanmax(values):g} of {white:g}. {advice}"
        )
    elif np.mean((scaled < -1) | (scaled > 256)) > 0.25:
        remarks["clipped"] = f"is clipped: much of it lies outside {black:g} to {white:g}. {advice}"
    return np.asarray(scaled.clip(0, 255).round(), np.uint8)
