"""From a file's own values to 8 bits in the model's bands."""

import numpy as np
import numpy.typing as npt

from dinocli.data.decode.raster import WHITE, Raster, full_scale, strips, thinned
from dinocli.data.options import DecodeOptions

Floats = npt.NDArray[np.float32]
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_TWO_AS_RGB = (1, 2, 1)  # magenta and green, as microscopists show two channels
_BEYOND_ANY_MEASUREMENT = 1e38  # float32's ends stand for nodata, tagged or not
_ADVICE = "--range LO HI (data.range in a recipe) sets the values that mean black and white."


def measurements(raster: Raster, options: DecodeOptions) -> Floats:
    """The wanted bands as floats, with NaN where nothing was measured. Grey stays one band."""
    own, found = raster.values, raster.values.shape[2]
    values = own.astype(np.float32)
    if own.dtype.kind == "f":
        values[~(np.abs(values) < _BEYOND_ANY_MEASUREMENT)] = np.nan
    if raster.missing is not None:
        np.putmask(values, np.broadcast_to(raster.missing, values.shape), np.nan)
    if bands := (options.bands if found > 1 else None) or (
        _TWO_AS_RGB if (found, options.channels) == (2, 3) else None
    ):
        return values[..., np.array(bands) - 1]
    if (own.shape[2], options.channels) == (3, 1):
        values = (values @ _LUMA)[..., None]
        return values if own.dtype.kind == "f" else values.round()
    return values


def _ends(raster: Raster, options: DecodeOptions) -> Floats:
    ends = (
        options.range_for(raster.values.dtype == np.uint8) or raster.window or (0, full_scale(raster.values))
    )
    return np.array(ends, np.float32).reshape(-1, 2).T


def scaled(raster: Raster, options: DecodeOptions) -> Floats:
    """Whole numbers from 0 to 255, or NaN. Each band is scaled before it is rounded, and keeps its detail."""
    black, white = _ends(raster, options)
    values: Floats = (
        ((measurements(raster, options) - black) * (WHITE / (white - black))).clip(0, WHITE).round()
    )
    return WHITE - values if raster.white_is_zero else values


def to_8_bits(raster: Raster, options: DecodeOptions) -> npt.NDArray[np.uint8]:
    own, shape = raster.values, (*raster.values.shape[:2], options.used_bands)
    given = options.range_for(own.dtype == np.uint8)
    has_scale = own.dtype != np.uint8 or given is not None or raster.window not in (None, (0, WHITE))
    is_plain = raster.alpha is None and raster.missing is None and not raster.white_is_zero
    if is_plain and not has_scale and not options.bands and own.shape[2] in (1, options.channels):
        return (
            own.repeat(shape[2], axis=2) if own.shape != shape else np.require(own, requirements=["C", "W"])
        )
    if has_scale and not raster.states_window and (given or not raster.window):  # a window clips on purpose
        _remark_on_the_scale(raster.mapped(lambda values: thinned(values, 128)), options)
    pixels = np.empty(shape, np.uint8)
    fill = np.round(WHITE * np.array(options.fill, np.float32)) if raster.shade is None else raster.shade
    for rows in strips(*shape[:2]):
        part = raster[rows]
        values = scaled(part, options)
        if own.dtype.kind == "f" or raster.missing is not None:
            values = np.where(np.isnan(values), fill, values)
        if part.alpha is not None:
            opacity = np.nan_to_num(part.alpha / np.float32(full_scale(part.alpha))).clip(0, 1)
            colour = values if raster.is_premultiplied else values * opacity
            values = np.minimum(colour + WHITE * (1 - opacity), WHITE).round()
        pixels[rows] = values
    return pixels


def _remark_on_the_scale(raster: Raster, options: DecodeOptions) -> None:
    """One range serves a set, so a single file may fall outside it."""
    (black, white), values = _ends(raster, options), measurements(raster, options)
    shares = (values - black) / (white - black)
    values, shares = np.broadcast_to(values, shares.shape)[~np.isnan(shares)], shares[~np.isnan(shares)]
    if not len(values):
        raster.remarks["empty"] = "holds almost nothing but nodata, which is filled in."
    elif 0 < shares.max() <= 1 / 16:
        shade = "white" if raster.white_is_zero else "black"
        raster.remarks["dark"] = (
            f"comes out nearly {shade}: it reaches {values.max():g} of {white.max():g}. {_ADVICE}"
        )
    elif np.mean(((shares < -1 / WHITE) | (shares > 1 + 1 / WHITE)) & (values != 0)) > 0.25:
        raster.remarks["clipped"] = (
            f"is clipped: much of it is outside {black.min():g} to {white.max():g}. {_ADVICE}"
        )
