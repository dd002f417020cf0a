"""Reading TIFFs, whose bands, alpha and missing values each writer marks in its own way."""

import math
from typing import Any, BinaryIO

import numpy as np

from dinocli.data.decode.options import DecodeOptions
from dinocli.data.decode.raster import PAGES, Raster, Values, check_size, full_scale, thinned, upright

STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_UNSPECIFIED, _PREMULTIPLIED = 0, 1
_GDAL_NODATA, _GEO_TAGS = 42113, (33550, 33922, 34264, 34735)
_MOST_BANDS_GUESSED, _BYTES_READ_AT_ONCE = 32, 2**22


def read_tiff(file: BinaryIO, options: DecodeOptions) -> Raster | None:
    """None for palettes, CMYK and the like, whose colours Pillow knows how to show."""
    import tifffile

    with tifffile.TiffFile(file, name="image") as tiff:
        series = tiff.series[0]
        page, sizes = series.keyframe, dict(zip(series.axes, series.shape, strict=True))
        check_size(page.imagewidth, page.imagelength, options)
        if page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) or page.bitspersample < 8:
            return None
        pages = _band_pages(sizes, options.channels) if page.samplesperpixel == 1 else [0]
        if series.kind == "shaped" and _has_bands_last(series.axes, series.shape, options.channels):
            check_size(series.shape[1], series.shape[0], options)
            values, pages = series.asarray(maxworkers=1), list(range(len(tiff.pages)))
        elif len(pages) == 1:
            planar, depth, height, width, interleaved = page.shaped
            values = page.asarray(maxworkers=1, buffersize=_BYTES_READ_AT_ONCE)
            values = values.reshape(planar, depth, height, width, interleaved)[:, 0]
            values = values.transpose(1, 2, 0, 3).reshape(height, width, -1)
        else:
            values = np.moveaxis(tiff.asarray(key=pages, series=series, maxworkers=1), 0, -1)
        remarks = {"pages": PAGES} if len(tiff.pages) > len(pages) and not series.is_pyramidal else {}
        raster = _with_last_band(upright(values, page.tags.valueof("Orientation", 1)), page, options, remarks)
        raster.white_is_zero, raster.nodata = page.photometric == _WHITE_IS_ZERO, _nodata(page, remarks)
        return raster


def _has_bands_last(axes: str, shape: tuple[int, ...], channels: int) -> bool:
    """tifffile saves [height, width, 13] as pages of width × 13, and names no axis."""
    if axes != "QYX":
        return False
    if channels != 3 and (shape[0] == channels) != (shape[2] == channels):
        return shape[2] == channels
    return shape[2] < min(*shape[:2], _MOST_BANDS_GUESSED + 1)


def _band_pages(sizes: dict[str, int], channels: int) -> list[int]:
    """The pages that make up the first image."""
    stacked = {axis: size for axis, size in sizes.items() if axis not in "YXS"}
    if "C" in stacked:  # ImageJ and OME name the channel axis
        stride = math.prod(list(stacked.values())[list(stacked).index("C") + 1 :])
        return [stride * channel for channel in range(stacked["C"])]
    # An unnamed stack is the channels when the recipe asks for just that many. Three is only the default.
    return list(range(channels)) if math.prod(stacked.values()) == channels != 3 else [0]


def _nodata(page: Any, remarks: dict[str, str]) -> float | None:
    text = page.tags.valueof(_GDAL_NODATA)
    try:
        return None if text is None else float(str(text).replace(",", "."))
    except ValueError:
        remarks["nodata"] = f"has the nodata value {str(text)[:20]!r}, which is no number and is not used."
        return None


def _with_last_band(values: Values, page: Any, options: DecodeOptions, remarks: dict[str, str]) -> Raster:
    """Writers mark a fourth band as alpha by default, and OpenCV marks real alpha as nothing."""
    extra, bands = tuple(page.extrasamples), values.shape[2]
    is_beyond_rgb = page.photometric == _RGB and bands == 4
    if bands == options.channels or not (is_beyond_rgb or (len(extra) == 1 and extra != (_UNSPECIFIED,))):
        return Raster(values, None, remarks)
    last, top = thinned(values[..., -1]), full_scale(values)
    # A map's alpha only tells ground from no ground.
    is_graded = np.mean((last > 0) & (last < top)) > 0.5 and last.min() < last.max()
    is_faint = values.dtype.itemsize > 1 and (0 < last.max() < top / 2 or last.max() > top)
    is_map = any(tag in page.tags for tag in _GEO_TAGS)
    advice = f"A recipe's data.channels={bands} trains on it."
    if extra == (_UNSPECIFIED,) or is_faint or (is_map and is_graded):
        remarks["band"] = f"has a last band that holds data, not transparency. It is left out. {advice}"
        return Raster(values[..., :-1], None, remarks)
    if is_graded and last.max() < top:
        remarks["alpha"] = f"is nowhere opaque, and is shown over white. Is its last band data? {advice}"
    raster = Raster.with_alpha(values, remarks)
    raster.is_premultiplied = extra == (_PREMULTIPLIED,)
    return raster
