"""From a file to 8-bit pixels in the model's bands. Every command reads images through here."""

from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
import torch
from PIL import UnidentifiedImageError
from torch import Tensor

from dinocli.data.decode.isolation import own_settings
from dinocli.data.decode.options import DecodeOptions, Range
from dinocli.data.decode.raster import Raster, Unreadable, Values, read_raster
from dinocli.data.sources.image_set import ImageSet

WHITE = 255
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass
class DecodeIssues:
    """What decoding some images brought up. Workers send it back with their pixels."""

    unreadable: dict[str, str] = field(default_factory=dict)  # path → reason
    remarks: dict[str, tuple[str, str]] = field(default_factory=dict)  # kind → path, text


def read_bands(
    images: ImageSet, row: int, options: DecodeOptions, side: float, issues: DecodeIssues
) -> Raster | None:
    """The file's own values in the wanted bands, or None for a bad file."""
    try:
        with images.open(row) as file, own_settings():
            return _in_wanted_bands(read_raster(file, options, side), options)
    except UnidentifiedImageError:
        reason = "it is not an image in a known format"
    except Exception as error:  # the parsers raise many kinds on damaged files
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    issues.unreadable[images.path(row)] = reason
    return None


def decode(
    images: ImageSet, row: int, options: DecodeOptions, side: float, issues: DecodeIssues
) -> Tensor | None:
    """uint8 [height, width, channels], or None for a bad file. A JPEG may be reduced, down to `side`."""
    raster = read_bands(images, row, options, side, issues)
    if raster is None:
        return None
    pixels = raster.values
    if pixels.dtype != np.uint8 or options.range is not None:
        pixels = to_8_bits(pixels, options.range, raster.remarks)
    if raster.alpha is not None:
        opacity = np.clip(raster.alpha / np.float32(_full_scale(raster.alpha)), 0, 1)
        pixels = (pixels * opacity + WHITE * (1 - opacity)).round().astype(np.uint8)
    for kind, text in raster.remarks.items():
        issues.remarks.setdefault(kind, (images.path(row), text))
    return torch.from_numpy(np.require(pixels, requirements=["C", "W"]))


def _in_wanted_bands(raster: Raster, options: DecodeOptions) -> Raster:
    values, found = raster.values, raster.values.shape[2]
    if values.dtype.kind not in "uif" or not values.size:
        raise Unreadable(f"it holds no picture, but {values.size} values of type {values.dtype}")
    if (found, options.channels) == (1, 3):
        values = values.repeat(3, axis=2)
    elif (found, options.channels) == (3, 1):
        if (values[..., 0] != values[..., 1]).any() or (values[..., 0] != values[..., 2]).any():
            raster.remarks["colour"] = "is in colour. It is turned grey, as are all such files."
        grey = (values @ _LUMA)[..., None]
        values = (grey if values.dtype.kind == "f" else grey.round()).astype(values.dtype)
    elif found != options.channels:
        raise Unreadable(
            f"it has {found} bands where {options.channels} are expected; a recipe's data.channels sets that"
        )
    raster.values = values[..., np.array(options.bands) - 1] if options.bands else values
    return raster


def _full_scale(values: Values) -> int:
    return 1 if values.dtype.kind == "f" else int(np.iinfo(values.dtype).max)


def to_8_bits(values: Values, given: Range | None, remarks: dict[str, str]) -> npt.NDArray[np.uint8]:
    """Each band is scaled before it is rounded, so a dim one keeps its detail."""
    black, white = np.array(given or (0, _full_scale(values)), np.float32).reshape(-1, 2).T
    with np.errstate(all="ignore"):
        scaled = np.nan_to_num((values.astype(np.float32) - black) * (WHITE / (white - black)), copy=False)
    advice = "Set the values that mean black and white with --range LO HI, or data.range in a recipe."
    if 0 < scaled.max() <= 16:
        remarks["dark"] = (
            f"comes out nearly black: it reaches {np.nanmax(values):g} of {white.max():g}. {advice}"
        )
    elif np.mean((scaled < -1) | (scaled > WHITE + 1)) > 0.25:
        remarks["clipped"] = f"is clipped: much of it is outside {black.min():g} to {white.max():g}. {advice}"
    return np.asarray(scaled.clip(0, WHITE, out=scaled).round(), np.uint8)
