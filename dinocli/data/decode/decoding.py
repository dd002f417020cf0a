"""From a file to 8-bit pixels in the model's bands. Every command reads images through here."""

from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np
import torch
from PIL import UnidentifiedImageError
from torch import Tensor

from dinocli.data.decode import tiff
from dinocli.data.decode.dicom import read_dicom
from dinocli.data.decode.isolation import own_settings
from dinocli.data.decode.npy import read_npy
from dinocli.data.decode.options import DecodeOptions
from dinocli.data.decode.pictures import read_picture
from dinocli.data.decode.raster import Raster, Unreadable, thinned
from dinocli.data.decode.scaling import to_8_bits
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.sources.instruments import starts_as_dicom


@dataclass
class DecodeIssues:
    """What decoding some images brought up. Workers send it back with their pixels."""

    unreadable: dict[str, str] = field(default_factory=dict)  # path → reason
    remarks: dict[str, tuple[str, str]] = field(default_factory=dict)  # kind → path, text


def read_raster(
    images: ImageSet, row: int, options: DecodeOptions, side: float, issues: DecodeIssues
) -> Raster | None:
    """The file's own values, or None for a bad file."""
    try:
        with images.open(row) as file, own_settings():
            return _checked(_read(file, images.frame(row), options, side), options)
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
    raster = read_raster(images, row, options, side, issues)
    if raster is None:
        return None
    with np.errstate(all="ignore"):
        pixels = to_8_bits(raster, options)
    for kind, text in raster.remarks.items():
        issues.remarks.setdefault(kind, (images.path(row), text))
    return torch.from_numpy(pixels)


def _read(file: BinaryIO, frame: int, options: DecodeOptions, side: float) -> Raster:
    start = file.read(132)
    if not start:
        raise Unreadable("the file is empty")
    file.seek(0)
    if starts_as_dicom(start):  # its first bytes may be those of a TIFF
        return read_dicom(file, frame, options)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return read_npy(file, options)
    raster = tiff.read_tiff(file, options) if start[:4] in tiff.STARTS else None
    return raster or read_picture(file, start, options, side)


def _checked(raster: Raster, options: DecodeOptions) -> Raster:
    values, found = raster.values, raster.values.shape[2]
    if values.dtype.kind not in "uif" or not values.size:
        raise Unreadable(f"it holds no picture, but {values.size} values of type {values.dtype}")
    if (found, options.channels) == (3, 1):
        if np.ptp(thinned(values), axis=2).any():
            raster.remarks["colour"] = "is in colour. It is turned grey, as are all such files."
    elif found != options.channels and (found, options.channels) != (1, 3):
        raise Unreadable(
            f"it has {found} bands where {options.channels} are expected; a recipe's data.channels sets that"
        )
    return raster
