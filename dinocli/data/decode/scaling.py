"""From a file's own values to 8 bits in the model's bands."""

import numpy as np
import numpy.typing as npt

from dinocli.data.decode.options import DecodeOptions, Range
from dinocli.data.decode.raster import Raster, full_scale, strips, thinned

WHITE = 255
Floats = npt.NDArray[np.float32]
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_BEYOND_ANY_MEASUREMENT = 1e38  # float32's ends stand for nodata, tagged or not
_ADVICE = (
    "Set the values that mean black and white with --range auto or --range LO HI (data.range in a recipe)."
)


def measurements(raster: Raster, options: DecodeOptions) -> Floats:
    """The wanted bands as floats, with NaN where nothing was measured. Grey stays one band."""
    own, picks_bands = raster.values, options.bands and raster.values.shape[2] == options.channels
    values = (own[..., np.array(options.bands) - 1] if picks_bands else own).astype(np.float32)
    if own.dtype.kind == "f":
        values[~(np.abs(values) < _BEYOND_ANY_MEASUREMENT)] = np.nan
    if raster.nodata is not None:
        missing = values == np.float32(raster.nodata)
        # In an 8-bit picture, one band alone at 0 or 255 is only a strong colour.
        values[missing.all(axis=2) if own.dtype == np.uint8 else missing] = np.nan
    if (own.shape[2], options.channels) == (3, 1):
        values = (values @ _LUMA)[..., None]
        return values if own.dtype.kind == "f" else values.round()
    return values


def _ends(raster: Raster, given: Range | None) -> Floats:
    return np.array(given or raster.window or (0, full_scale(raster.values)), np.float32).reshape(-1, 2).T


def scaled(raster: Raster, options: DecodeOptions) -> Floats:
    """Whole numbers from 0 to 255, or NaN. Each band is scaled before it is rounded, and keeps its detail."""
    black, white = _ends(raster, options.range)
    values: Floats = (
        ((measurements(raster, options) - black) * (WHITE / (white - black))).clip(0, WHITE).round()
    )
    return WHITE - values if raster.white_is_zero else values


def to_8_bits(raster: Raster, options: DecodeOptions) -> npt.NDArray[np.uint8]:
    own, shape = raster.values, (*raster.values.shape[:2], options.used_bands)
    has_scale = own.dtype != np.uint8 or options.range is not None or raster.window not in (None, (0, WHITE))
    is_plain = raster.alpha is None and raster.nodata is None and not raster.white_is_zero
    if is_plain and not has_scale and not options.bands and own.shape[2] <= options.channels:
        return (
            own.repeat(shape[2], axis=2) if own.shape != shape else np.require(own, requirements=["C", "W"])
        )
    if has_scale and (options.range or not raster.window):  # a window clips on purpose
        _remark_on_the_scale(raster, options)
    pixels, fill = np.empty(shape, np.uint8), np.round(WHITE * np.array(options.fill, np.float32))
    for rows in strips(*shape[:2]):
        part = raster[rows]
        values = scaled(part, options)
        if own.dtype.kind == "f" or raster.nodata is not None:
            values = np.where(np.isnan(values), fill, values)
        if part.alpha is not None:
            opacity = np.nan_to_num(part.alpha / np.float32(full_scale(part.alpha))).clip(0, 1)
            colour = values if raster.is_premultiplied else values * opacity
            values = np.minimum(colour + WHITE * (1 - opacity), WHITE).round()
        pixels[rows] = values
    return pixels


def _remark_on_the_scale(raster: Raster, options: DecodeOptions) -> None:
    black, white = _ends(raster, options.range)
    values = measurements(Raster(thinned(raster.values, 128), nodata=raster.nodata), options)
    shares = (values - black) / (white - black)
    values, shares = values[~np.isnan(values)], shares[~np.isnan(shares)]
    if not len(values):
        raster.remarks["empty"] = "holds almost nothing but nodata, which is filled with the mean."
        return
    # Unless the user chose the range, a few hot pixels do not count, and 14 bits in 16 are too dark.
    top, limit = (100, 1 / 16) if options.range else (99, 0.26)
    if shares.max() > 0 and np.percentile(shares, top, method="lower") <= limit:
        shade, most = "white" if raster.white_is_zero else "black", np.percentile(values, top, method="lower")
        raster.remarks["dark"] = (
            f"comes out nearly {shade}: it reaches {most:g} of {white.max():g}. {_ADVICE}"
        )
    elif np.mean((shares < -1 / WHITE) | (shares > 1 + 1 / WHITE)) > 0.25:
        ends = f"{black.min():g} to {white.max():g}"
        raster.remarks["clipped"] = f"is clipped: much of it is outside {ends}. {_ADVICE}"
