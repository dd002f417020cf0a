"""Telling a tile with nothing in it: no data, one value, or a slide's bare glass."""

import numpy as np

from dinocli.data.decode.raster import Raster, Values, thinned

# Scanned glass is about 230 to 245 of 255, and varies by a few levels. A mark is far darker than that noise.
_DARKEST_GLASS, _NOISE, _MARK, _FAINT_TISSUE = 200, 12, 32, 0.01


def _measured(raster: Raster) -> Values:
    """[pixels, bands]"""
    is_there = (
        np.isfinite(raster.values) if raster.missing is None else np.isfinite(raster.values) & ~raster.missing
    )
    return raster.values[
        is_there.any(2) if raster.alpha is None else is_there.any(2) & (raster.alpha[..., 0] > 0)
    ]


def is_blank(raster: Raster, least_tissue: float | None = None, dust: float = 0) -> bool:
    """Without `least_tissue`, one mark is enough, if it covers more than the share `dust`."""
    sample = raster.mapped(lambda values: thinned(values, 64))
    pixels, area, glass = _measured(sample), sample.values[..., 0].size, None
    tissue = len(pixels) * bool((pixels != pixels[:1]).any())
    if pixels.dtype == np.uint8 and pixels.shape[1] == 3:
        greys = pixels[::7][
            (pixels[::7].min(1) >= _DARKEST_GLASS) & (np.ptp(pixels[::7], axis=1) <= 2 * _NOISE)
        ]
        if len(greys):
            glass = np.median(greys, axis=0)
            tissue = int((np.abs(pixels - glass) > _NOISE).any(1).sum())
    if least_tissue or tissue >= _FAINT_TISSUE * area:
        return tissue < (least_tissue or 0) * area
    # Thinning may have missed a mark.
    is_plain = raster.missing is None and raster.alpha is None and raster.values.dtype.kind != "f"
    pixels = raster.values.reshape(-1, raster.values.shape[2]) if is_plain else _measured(raster)
    if glass is None:
        return bool((pixels == pixels[:1]).all())
    return bool(np.count_nonzero(pixels < int(glass.min()) - _MARK) <= dust * raster.values.size)
