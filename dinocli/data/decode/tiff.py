"""Reading TIFFs, whose bands, alpha and missing values each writer marks in its own way."""

import math
import re
from typing import Any, BinaryIO

import numpy as np

from dinocli.data.decode.geotiff import GDAL_NODATA, GEO_TAGS
from dinocli.data.decode.options import DecodeOptions
from dinocli.data.decode.raster import PAGES, Raster, Values, check_size, full_scale, thinned, upright

STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _YCBCR = 0, 1, 2, 6
_UNSPECIFIED, _PREMULTIPLIED, _JPEG = 0, 1, 7
_MOST_BANDS_GUESSED, _BYTES_READ_AT_ONCE = 32, 2**22
_NOT_DATA = re.compile(r"(label|macro|thumbnail|overview|preview)( ?image)?", re.IGNORECASE)


def main_series(tiff: Any) -> tuple[Any, bool]:
    """The image that the file is for, and whether it has others that may be data too."""
    found = [
        each
        for each in tiff.series
        if not (each.keyframe.is_reduced or each.keyframe.is_mask or _NOT_DATA.fullmatch(each.name))
    ] or tiff.series[:1]
    # Some scanners put an unmarked picture of the whole glass first.
    is_slide = any(each.is_pyramidal for each in found)
    largest = max(found, key=lambda each: each.keyframe.imagewidth * each.keyframe.imagelength)
    return largest if is_slide else found[0], len(found) > 1


def has_plain_values(page: Any) -> bool:
    return page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) and page.bitspersample >= 8


def decodes_to_rgb(page: Any) -> bool:
    return (page.photometric, page.compression, page.planarconfig) == (_YCBCR, _JPEG, 1)


def band_pages(series: Any, options: DecodeOptions) -> list[int] | None:
    """The pages that make up the first image. None where its rows are stored as pages."""
    if series.kind == "shaped" and _has_bands_last(series.axes, series.shape, options.channels):
        return None
    sizes = dict(zip(series.axes, series.shape, strict=True))
    return _band_pages(sizes, options.channels) if series.keyframe.samplesperpixel == 1 else [0]


def remarks_on_pages(series: Any, used: int, has_others: bool) -> dict[str, str]:
    return {"pages": PAGES} if has_others or len(series) > used else {}


def as_raster(
    values: Values, sample: Values, page: Any, options: DecodeOptions, remarks: dict[str, str]
) -> Raster:
    """`sample` stands for the whole image, so that all its parts are understood alike."""
    raster = _with_last_band(values, sample, page, options, remarks)
    raster.white_is_zero, raster.nodata = page.photometric == _WHITE_IS_ZERO, nodata_of(page, remarks)
    return raster


def read_tiff(file: BinaryIO, options: DecodeOptions) -> Raster | None:
    """None for palettes, CMYK and the like, whose colours Pillow knows how to show."""
    import tifffile

    with tifffile.TiffFile(file, name="image") as tiff:
        series, has_others = main_series(tiff)
        page, pages = series.keyframe, band_pages(series, options)
        check_size(page.imagewidth, page.imagelength, options)
        # Pillow would take the first page, whatever it is.
        if not has_plain_values(page) and not (decodes_to_rgb(page) and page.offset != tiff.pages[0].offset):
            return None
        if pages is None:
            check_size(series.shape[1], series.shape[0], options)
            values, pages = series.asarray(maxworkers=1), list(range(len(series)))
        elif len(pages) == 1:
            planar, depth, height, width, interleaved = page.shaped
            values = page.asarray(maxworkers=1, buffersize=_BYTES_READ_AT_ONCE)
            values = values.reshape(planar, depth, height, width, interleaved)[:, 0]
            values = values.transpose(1, 2, 0, 3).reshape(height, width, -1)
        else:
            values = np.moveaxis(tiff.asarray(key=pages, series=series, maxworkers=1), 0, -1)
        values = upright(values, page.tags.valueof("Orientation", 1))
        return as_raster(values, values, page, options, remarks_on_pages(series, len(pages), has_others))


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


def nodata_of(page: Any, remarks: dict[str, str]) -> float | None:
    text = page.tags.valueof(GDAL_NODATA)
    try:
        return None if text is None else float(str(text).replace(",", "."))
    except ValueError:
        remarks["nodata"] = f"has the nodata value {str(text)[:20]!r}, which is no number and is not used."
        return None


def _with_last_band(
    values: Values, sample: Values, page: Any, options: DecodeOptions, remarks: dict[str, str]
) -> Raster:
    """Writers mark a fourth band as alpha by default, and OpenCV marks real alpha as nothing."""
    extra, bands = tuple(page.extrasamples), values.shape[2]
    is_beyond_rgb = page.photometric == _RGB and bands == 4
    if bands == options.channels or not (is_beyond_rgb or (len(extra) == 1 and extra != (_UNSPECIFIED,))):
        return Raster(values, None, remarks)
    last, top = thinned(sample[..., -1]), full_scale(values)
    # A map's alpha only tells ground from no ground.
    is_graded = np.mean((last > 0) & (last < top)) > 0.5 and last.min() < last.max()
    is_faint = values.dtype.itemsize > 1 and (0 < last.max() < top / 2 or last.max() > top)
    is_map = any(tag in page.tags for tag in GEO_TAGS)
    advice = f"A recipe's data.channels={bands} trains on it."
    if extra == (_UNSPECIFIED,) or is_faint or (is_map and is_graded):
        remarks["band"] = f"has a last band that holds data, not transparency. It is left out. {advice}"
        return Raster(values[..., :-1], None, remarks)
    if is_graded and last.max() < top:
        remarks["alpha"] = f"is nowhere opaque, and is shown over white. Is its last band data? {advice}"
    raster = Raster.with_alpha(values, remarks)
    raster.is_premultiplied = extra == (_PREMULTIPLIED,)
    return raster
