"""Telling a tile with nothing in it: no data, one value, or a slide's bare glass."""

import numpy as np

from dinocli.data.decode.raster import Raster, thinned

SIDE = 64  # pixels that are looked at, along each side
# Scanned glass is about 230 to 245 of 255, and varies by a few levels. Dust covers less than 1% of a tile.
_DARKEST_GLASS, _NOISE, _LEAST_CONTENT = 200, 12, 0.01


def is_blank(raster: Raster) -> bool:
    values = thinned(raster.values, SIDE)
    is_missing = (
        ~np.isfinite(values) if raster.nodata is None else ~np.isfinite(values) | (values == raster.nodata)
    )
    is_measured = ~is_missing.all(2)
    if raster.alpha is not None:
        is_measured &= thinned(raster.alpha, SIDE)[..., 0] > 0
    pixels, least = values[is_measured], _LEAST_CONTENT * is_measured.size
    if len(pixels) < least:
        return True
    if (pixels == pixels[0]).all():  # thinning may have missed a speck
        return not is_measured.all() or bool((raster.values == pixels[0]).all())
    if values.dtype != np.uint8 or values.shape[2] != 3 or pixels.mean() < _DARKEST_GLASS:
        return False
    glass = np.median(pixels[::7], axis=0)
    is_grey = glass.min() >= _DARKEST_GLASS and np.ptp(glass) <= 2 * _NOISE
    return bool(is_grey and (np.abs(pixels - glass) > _NOISE).any(1).sum() < least)
