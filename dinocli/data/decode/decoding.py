"""From a file to 8-bit pixels in the model's bands. Every command reads images through here."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from PIL import UnidentifiedImageError
from torch import Tensor

from dinocli.data.decode.formats import open_image
from dinocli.data.decode.raster import PAGES, Raster, Unreadable, thinned
from dinocli.data.decode.scaling import to_8_bits
from dinocli.data.decode.scenes import read_tile
from dinocli.data.isolation import own_settings
from dinocli.data.options import DecodeOptions
from dinocli.data.sources.image_set import ImageSet


@dataclass
class DecodeIssues:
    """What decoding some images brought up. Workers send it back with their pixels."""

    unreadable: dict[str, str] = field(default_factory=dict)  # path → reason
    remarks: dict[str, tuple[str, str]] = field(default_factory=dict)  # kind → path, text


@contextmanager
def reading(name: str, issues: DecodeIssues) -> Iterator[None]:
    """A failure ends the block, and is noted."""
    try:
        with own_settings():
            yield
    except UnidentifiedImageError:
        issues.unreadable[name] = "it is not an image in a known format"
    except Exception as error:  # the parsers raise many kinds on damaged files
        issues.unreadable[name] = getattr(error, "strerror", None) or str(error) or type(error).__name__


def read_raster(
    images: ImageSet, row: int, options: DecodeOptions, side: float, issues: DecodeIssues
) -> Raster | None:
    """The file's own values, or a tile's. None if it is bad."""
    with reading(images.name(row), issues):
        if tiles := images.tiles:
            return checked(read_tile(tiles.cut, images.file_of(row), tiles.places.box(row), options), options)
        with ExitStack() as stack:
            scene = open_image(images, row, options, side, stack)
            raster = scene.whole()
            raster.remarks |= {"pages": PAGES} if scene.hides_frames else {}
            return checked(raster, options)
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


def checked(raster: Raster, options: DecodeOptions) -> Raster:
    values, found = raster.values, raster.values.shape[2]
    if values.dtype.kind not in "uif" or not values.size:
        raise Unreadable(f"it holds no picture, but {values.size} values of type {values.dtype}")
    if (found, options.channels) == (3, 1):
        if np.ptp(thinned(values), axis=2).any():
            raster.remarks["colour"] = "is in colour. It is turned grey, as are all such files."
    elif options.channels != 3 and found != options.channels:
        raise Unreadable(
            f"it has {found} bands where {options.channels} are expected; a recipe's data.channels sets that"
        )
    elif options.bands and max(options.bands) > (3 if found == 1 else found):
        raise Unreadable(f"it has {found} bands, and so no band {max(options.bands)}")
    elif not options.bands and options.channels == 3 < found:
        raise Unreadable(
            f"it has {found} bands, and the model takes three: choose them as in --bands 3,2,1, or "
            f"train on all with --set data.channels={found}"
        )
    return raster
