"""What a TIFF's values mean. Each writer marks bands, alpha and missing values in its own way."""

import re
from typing import Any

import numpy as np

from dinocli.data.decode.raster import WHITE, Raster, Unreadable, Values, full_scale, thinned
from dinocli.data.options import DecodeOptions

STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
GDAL_NODATA = 42113
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _YCBCR = 0, 1, 2, 3, 6
_UNSPECIFIED, _PREMULTIPLIED, _JPEG = 0, 1, 7


def has_plain_values(page: Any) -> bool:
    """The others, such as CMYK, are left to Pillow."""
    is_plain = (
        page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE) and page.bitspersample >= 8
    )
    return is_plain or (page.photometric, page.compression, page.planarconfig) == (_YCBCR, _JPEG, 1)


def as_raster(raster: Raster, sample: Values, page: Any, options: DecodeOptions) -> Raster:
    """From the stored values. `sample` stands for the whole image, so that its parts are understood alike."""
    if raster.values.dtype.kind == "c":
        raise Unreadable("it holds complex numbers; save their magnitude")
    if GDAL_NODATA in page.tags:
        _mark_nodata(raster, str(page.tags.valueof(GDAL_NODATA)))
    elif raster.missing is not None and page.photometric in (_RGB, _YCBCR) and not page.is_geotiff:
        raster.shade = WHITE  # scanners leave out the tiles of bare glass
    is_palette = page.photometric == _PALETTE or (page.is_geotiff and page.colormap is not None)
    if is_palette and raster.values.shape[2] == 1:
        raster.values = (page.colormap.T >> 8).astype(np.uint8)[raster.values[..., 0]]
        return raster
    bits = (
        re.search(r'SignificantBits="(\d\d?)"', page.parent.ome_metadata or "")
        if page.bitspersample > 8
        else None
    )
    top = (
        np.max(page.tags.valueof("MaxSampleValue", 0))
        or 2 ** int(bits[1] if bits else page.bitspersample) - 1
    )
    raster.stated_top = int(top) if top < full_scale(raster.values) else None
    raster.white_is_zero = page.photometric == _WHITE_IS_ZERO
    _split_off_last_band(raster, sample, page, options)
    return raster


def _mark_nodata(raster: Raster, text: str) -> None:
    try:
        raster.mark_missing(raster.values.astype(np.float32) == np.float32(text.replace(",", ".")))
    except ValueError:
        raster.remarks["nodata"] = f"has the nodata value {text[:20]!r}, which is no number and is not used."


def _split_off_last_band(raster: Raster, sample: Values, page: Any, options: DecodeOptions) -> None:
    """Writers mark a fourth band as alpha by default, and OpenCV marks real alpha as nothing."""
    values, extra = raster.values, tuple(page.extrasamples)
    bands = values.shape[2]
    may_be_alpha = (page.photometric == _RGB and bands == 4) or any(extra[-1:])
    if not may_be_alpha or bands in (options.channels, *(options.bands or ())):
        return
    last, top = thinned(sample[..., -1]), full_scale(values)
    # Alpha is opaque over most of what it shows, or else equally clear all over. GDAL's is 255 in any type.
    is_graded = (
        last.min() < last.max() and np.mean(last[last > 0] < top) > 0.5 and _PREMULTIPLIED not in extra
    )
    is_faint = values.dtype.itemsize > 1 and (0 < last.max() < top / 2 or last.max() > top)
    is_gdals = top != WHITE and np.unique(last[last > 0]).tolist() == [WHITE]
    is_data = extra == (_UNSPECIFIED,) or ((is_faint or is_graded) and not is_gdals)
    if is_data and bands != 4:
        return
    raster.values, raster.missing = (
        values[..., :-1],
        None if raster.missing is None else raster.missing[..., : bands - 1],
    )
    if not is_data:
        raster.alpha = values[..., -1:].astype(np.uint8) if is_gdals else values[..., -1:]
        raster.is_premultiplied = _PREMULTIPLIED in extra
    elif not options.bands:
        raster.remarks["band"] = (
            f"has a last band that holds data, not transparency. It is left out: --bands {bands},1,2 "
            f"would take it, and a recipe's data.channels={bands} trains on all."
        )
