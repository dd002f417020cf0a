"""Telling a tile with nothing in it: no data, one value, or a slide's bare glass."""

import numpy as np

from dinocli.data.decode.raster import Raster, Scene, Values, thinned
from dinocli.data.decode.scaling import scaled
from dinocli.data.options import DecodeOptions

# Scanned glass is about 230 to 245 of 255, and varies by a few levels. A mark is far darker than that noise.
_DARKEST_GLASS, _NOISE, _MARK, _FAINT_TISSUE, _DARK_GROUND = 200, 12, 32, 0.01, 20


def _measured(raster: Raster) -> Values:
    """[pixels, bands]"""
    is_there = (
        np.isfinite(raster.values) if raster.missing is None else np.isfinite(raster.values) & ~raster.missing
    )
    return raster.values[
        is_there.any(2) if raster.alpha is None else is_there.any(2) & (raster.alpha[..., 0] > 0)
    ]


def is_blank(raster: Raster, scene: Scene, options: DecodeOptions) -> bool:
    """Unless a least share of tissue is asked for, one mark is enough. A map has snow, and no glass."""
    least_tissue, is_map = options.tiling.min_tissue, scene.georeference is not None
    sample = raster.mapped(lambda values: thinned(values, 64))
    pixels, area, glass = _measured(sample), sample.values[..., 0].size, None
    tissue = len(pixels) * bool((pixels != pixels[:1]).any())
    if least_tissue and not is_map:  # fluorescence lies on a dark ground
        tissue = min(tissue, int((scaled(sample, options) > _DARK_GROUND).any(2).sum()))
    if pixels.dtype == np.uint8 and pixels.shape[1] == 3 and not is_map:
        greys = pixels[::7][
            (pixels[::7].min(1) >= _DARKEST_GLASS) & (np.ptp(pixels[::7], axis=1) <= 2 * _NOISE)
        ]
        if len(greys):
            glass = np.median(greys, axis=0)
            tissue = min(tissue, int((np.abs(pixels - glass) > _NOISE).any(1).sum()))
    if least_tissue or tissue >= _FAINT_TISSUE * area:
        return tissue < (least_tissue or 0) * area
    # Thinning may have missed a mark.
    is_plain = raster.missing is None and raster.alpha is None and raster.values.dtype.kind != "f"
    pixels = raster.values.reshape(-1, raster.values.shape[2]) if is_plain else _measured(raster)
    if glass is None:
        return bool((pixels == pixels[:1]).all())
    return bool(np.count_nonzero(pixels < int(glass.min()) - _MARK) <= scene.dust * raster.values.size)
