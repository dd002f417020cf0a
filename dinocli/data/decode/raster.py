"""A file's own values, and how they are scaled to 8 bits in the model's bands."""

import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageFile, PngImagePlugin

from dinocli.data.image_set import Box, Georeference
from dinocli.options import DecodeOptions

Values = npt.NDArray[Any]
PAGES = "has several frames or pages. The first is used, in all such files."
WHITE = 255
LEVEL_ROUNDING = 1.02  # a pyramid's sides are whole numbers, so a quarter is seldom exactly that
# Each process keeps so many bytes of decoded pixels.
BYTES_OF_TILES = 2**26
_BYTES_OF_SLOW_FILES = 2**30
_PIXELS_IN_A_STRIP = 2**17


class Unreadable(Exception):
    pass


@dataclass
class Raster:
    values: Values  # [height, width, bands]
    alpha: Values | None = None  # [height, width, 1], on its type's own scale
    remarks: dict[str, str] = field(default_factory=dict)
    missing: Values | None = None  # true where nothing was measured, in each band or in all
    shade: int | None = None  # what is shown there; None is the model's mean
    is_premultiplied: bool = False
    white_is_zero: bool = False
    window: tuple[float, float] | None = None  # black and white where there is no range
    states_window: bool = False
    stated_top: int | None = None  # the highest value of the depth that the file states, such as 4095
    reduced_by: float = 1  # a JPEG may be decoded smaller than it is

    @classmethod
    def with_alpha(cls, values: Values, remarks: dict[str, str]) -> "Raster":
        return cls(values[..., :-1], values[..., -1:], remarks)

    def mapped(self, change: Callable[[Values], Values]) -> "Raster":
        alpha, missing = (None if each is None else change(each) for each in (self.alpha, self.missing))
        return replace(self, values=change(self.values), alpha=alpha, missing=missing)

    def __getitem__(self, place: Any) -> "Raster":
        return self.mapped(lambda values: values[place])

    def nodata(self) -> Values | None:
        """[height, width]: true where no band was measured, or all is transparent. None if nowhere."""
        parts = [] if self.missing is None else [self.missing.all(2)]
        if self.alpha is not None:
            parts.append(self.alpha[..., 0] == 0)
        if self.values.dtype.kind == "f":
            parts.append(~(np.abs(self.values) < _BEYOND_ANY_MEASUREMENT).any(2))
        found = np.any(parts, axis=0)
        return np.asarray(found) if found.any() else None

    def mark_missing(self, missing: Values) -> "Raster":
        if (
            self.values.dtype == np.uint8 and missing.shape[2] > 1
        ):  # one band at 0 or 255 is only a strong colour
            missing = missing.min(2, keepdims=True)
        if missing.any():
            self.missing = missing if self.missing is None else missing | self.missing
        return self


class Scene:
    """An open image, of which parts can be read."""

    width: int
    height: int
    mpp: float | None = None  # microns per pixel, where a slide states them
    georeference: Georeference | None = None
    origin = (0, 0)  # of a slide's scanned part, from which QuPath counts its pixels
    dust = 0.0  # the share of a tile that a mark may cover and be no more than dirt
    is_slow = False  # much more than a tile must be decoded to get one
    hides_frames = False  # it is the first of several images in a file that was listed as one
    held = 0  # bytes

    @property
    def room(self) -> int:
        return _BYTES_OF_SLOW_FILES if self.is_slow else BYTES_OF_TILES

    def read(self, box: Box, scale: float) -> Raster:
        """Read the box at `scale` or finer, where the file has such a level."""
        raise NotImplementedError

    def whole(self) -> Raster:
        return self.read((0, 0, self.width, self.height), 1)

    def trim(self, most: int) -> None:
        """Drops what it can of the bytes held beyond `most`."""


class WholeScene(Scene):
    is_slow = True

    def __init__(self, raster: Raster, source: Scene | None = None) -> None:
        self._raster = raster
        self.held = raster.values.nbytes
        self.georeference = source.georeference if source else None
        self.height, self.width = raster.values.shape[:2]

    def read(self, box: Box, scale: float) -> Raster:
        return self._raster[box[1] : box[3], box[0] : box[2]]


def strips(height: int, width: int) -> list[slice]:
    """Working a few rows at a time keeps the copies small."""
    rows = max(1, _PIXELS_IN_A_STRIP // max(width, 1))
    return [slice(top, min(top + rows, height)) for top in range(0, height, rows)]


def thinned(values: Values, side: int = 256) -> Values:
    return values[:: -(-values.shape[0] // side), :: -(-values.shape[1] // side)]


def full_scale(values: Values) -> int:
    return 1 if values.dtype.kind == "f" else int(np.iinfo(values.dtype).max)


def check_size(width: int, height: int, options: DecodeOptions) -> None:
    if width * height > options.max_pixels:
        raise Unreadable(
            f"{width:,}×{height:,} pixels is over the limit of {options.max_pixels:,}; --max-pixels raises "
            "it, and --tile reads most TIFFs in parts"
        )


def upright(values: Values, orientation: object) -> Values:
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


Floats = npt.NDArray[np.float32]
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_TWO_AS_RGB = (1, 2, 1)  # magenta and green, as microscopists show two channels
_BEYOND_ANY_MEASUREMENT = 1e38  # float32's ends stand for nodata, tagged or not
_ADVICE = "--range LO HI (data.range in a recipe) sets the values that mean black and white."


def measurements(raster: Raster, options: DecodeOptions) -> Floats:
    """The wanted bands as floats, with NaN where nothing was measured. Grey stays one band."""
    own = raster.values
    found = raster.values.shape[2]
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
    own = raster.values
    shape = (*raster.values.shape[:2], options.used_bands)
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


def refuse_unknown_range(raster: Raster, options: DecodeOptions, is_whole: bool) -> None:
    """Values in the lowest quarter of their type may be a dark picture, or a bright one of fewer bits.

    A tile cannot speak for its file.
    """
    if raster.values.dtype == np.uint8 or options.range or options.deep_only or raster.window:
        return
    top = np.nanmax(measurements(raster, options), initial=0)
    if not (is_whole and 1 / 4 < top / full_scale(raster.values) <= 1.05):
        raise Unreadable(
            f"it has more than 8 bits, with values up to {top:g}, and the examples had 8. Say which values "
            "mean black and white, as in --range 0 4095"
        )


def _remark_on_the_scale(raster: Raster, options: DecodeOptions) -> None:
    """One range serves a set, so a single file may fall outside it."""
    (black, white) = _ends(raster, options)
    values = measurements(raster, options)
    shares = (values - black) / (white - black)
    values = np.broadcast_to(values, shares.shape)[~np.isnan(shares)]
    shares = shares[~np.isnan(shares)]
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


_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a worker must not be born while another thread is decoding
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def own_settings() -> Iterator[None]:
    """Our pixel limit applies, a cut file is an error, and a bad file gets one message: ours."""
    loggers = [
        logging.getLogger(name) for name in ("tifffile", "imagecodecs", "rasterio._env", "rasterio._err")
    ]
    ours: list[tuple[object, str, object]] = [
        (Image, "MAX_IMAGE_PIXELS", None),
        (ImageFile, "LOAD_TRUNCATED_IMAGES", False),
        (PngImagePlugin, "MAX_TEXT_CHUNK", PngImagePlugin.MAX_TEXT_MEMORY),  # colour profiles can be large
        *((logger, "disabled", True) for logger in loggers),
    ]
    with _lock, warnings.catch_warnings(action="ignore"):
        theirs = [(owner, name, getattr(owner, name)) for owner, name, _ in ours]
        try:
            for setting in ours:
                setattr(*setting)
            yield
        finally:
            for setting in theirs:
                setattr(*setting)
