"""A file's own values, upright and not yet scaled. Pillow reads all but deep and many-band files."""

import math
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt
from PIL import ExifTags, Image, ImageOps

from dinocli.data.decode.options import DecodeOptions

Values = npt.NDArray[Any]
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PAGES = "has several frames or pages. The first is used, in all such files."


class Unreadable(Exception):
    pass


@dataclass
class Raster:
    values: Values  # [height, width, bands]
    alpha: Values | None = None  # [height, width, 1], on its type's own scale
    remarks: dict[str, str] = field(default_factory=dict)


def read_raster(file: BinaryIO, options: DecodeOptions, side: float) -> Raster:
    """A JPEG may come reduced, but not below `side`."""
    start = file.read(26)
    if not start:
        raise Unreadable("the file is empty")
    file.seek(0)
    if start[:4] in _TIFF_STARTS and (raster := _read_tiff(file, options)):
        return raster
    with _open_heic(file) if start[4:12] in (b"ftypheic", b"ftypheix") else Image.open(file) as image:
        _check_size(image.width, image.height, options)
        if image.format == "PNG" and start[24] == 16:
            return _read_deep_png(file, image.getexif().get(ExifTags.Base.Orientation, 1))
        remarks = {"pages": _PAGES} if image.format != "MPO" and getattr(image, "is_animated", False) else {}
        if not options.full_decode and math.isfinite(side):
            image.draft(None, (math.ceil(side), math.ceil(side)))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "I":  # how Pillow holds a 16-bit PGM
            return Raster(np.asarray(image).astype(np.uint16)[..., None], None, remarks)
        if image.has_transparency_data:
            return _split_alpha(np.array(image.convert("LA" if image.mode == "LA" else "RGBA")), remarks)
        plain = (
            image if image.mode in ("RGB", "L", "F") else image.convert("L" if image.mode == "1" else "RGB")
        )
        return Raster(np.atleast_3d(np.array(plain)), None, remarks)


def _check_size(width: int, height: int, options: DecodeOptions) -> None:
    if width * height > options.max_pixels:
        raise Unreadable(
            f"{width:,}×{height:,} pixels is over the limit of {options.max_pixels:,}; --max-pixels raises it"
        )


def _split_alpha(values: Values, remarks: dict[str, str]) -> Raster:
    return Raster(values[..., :-1], values[..., -1:], remarks)


def _open_heic(file: BinaryIO) -> Image.Image:
    if find_spec("pillow_heif") is None:
        raise Unreadable("HEIC needs an extra: pip install pillow-heif")
    from pillow_heif import HeifImageFile

    image: Image.Image = HeifImageFile(file)  # registering it would change Pillow for the whole process
    return image


def _upright(values: Values, orientation: int) -> Values:
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _read_deep_png(file: BinaryIO, orientation: int) -> Raster:
    """Pillow would keep only the high byte of 16-bit colour."""
    import imagecodecs

    file.seek(0)
    values = _upright(np.atleast_3d(imagecodecs.png_decode(file.read())), orientation)
    return _split_alpha(values, {}) if values.shape[2] in (2, 4) else Raster(values)


def _read_tiff(file: BinaryIO, options: DecodeOptions) -> Raster | None:
    """None for palettes, CMYK and the like, whose colours Pillow knows how to show."""
    import tifffile

    with tifffile.TiffFile(file, name="image") as tiff:
        series = tiff.series[0]
        page, sizes = series.keyframe, dict(zip(series.axes, series.shape, strict=True))
        _check_size(page.imagewidth, page.imagelength, options)
        if (
            page.photometric not in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
            or page.bitspersample < 8
        ):
            return None
        pages = _band_pages(sizes, options.channels) if page.samplesperpixel == 1 else [0]
        if len(pages) == 1:
            planar, depth, height, width, interleaved = page.shaped
            values = page.asarray(maxworkers=1).reshape(planar, depth, height, width, interleaved)[:, 0]
            values = values.transpose(1, 2, 0, 3).reshape(height, width, -1)
        else:
            values = np.moveaxis(tiff.asarray(key=pages, series=series, maxworkers=1), 0, -1)
        values = _upright(values, int(page.tags.valueof("Orientation", 1)))
        remarks = {"pages": _PAGES} if len(tiff.pages) > len(pages) and not series.is_pyramidal else {}
        # Writers mark a fourth band as alpha by default, so it is one only if no fourth band is wanted.
        has_alpha = tuple(page.extrasamples) in ((1,), (2,)) and values.shape[2] != options.channels
        return _split_alpha(values, remarks) if has_alpha else Raster(values, None, remarks)


def _band_pages(sizes: dict[str, int], channels: int) -> list[int]:
    """The pages that make up the first image."""
    stacked = {axis: size for axis, size in sizes.items() if axis not in "YXS"}
    if "C" in stacked:  # ImageJ and OME name the channel axis
        stride = math.prod(list(stacked.values())[list(stacked).index("C") + 1 :])
        return [stride * channel for channel in range(stacked["C"])]
    # An unnamed stack is the channels when the recipe asks for just that many. Three is only the default.
    return list(range(channels)) if math.prod(stacked.values()) == channels != 3 else [0]
