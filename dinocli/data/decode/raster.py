"""A file's own values, upright and not yet scaled."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from dinocli.data.options import DecodeOptions
from dinocli.data.sources.places import Box, Georeference

Values = npt.NDArray[Any]
PAGES = "has several frames or pages. The first is used, in all such files."
WHITE = 255
LEVEL_ROUNDING = 1.02  # a pyramid's sides are whole numbers, so a quarter is seldom exactly that
BYTES_OF_TILES, _BYTES_OF_SLOW_FILES = 2**26, 2**30  # kept decoded, in each process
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
    dust = 0.0  # the share of a tile that a mark may cover and be no more than dirt
    is_slow = False  # much more than a tile must be decoded to get one
    hides_frames = False  # it is the first of several images in a file that was listed as one
    held = 0  # bytes

    @property
    def room(self) -> int:
        return _BYTES_OF_SLOW_FILES if self.is_slow else BYTES_OF_TILES

    def read(self, box: Box, scale: float) -> Raster:
        """At `scale` or finer, where the file has such a level."""
        raise NotImplementedError

    def whole(self) -> Raster:
        return self.read((0, 0, self.width, self.height), 1)

    def trim(self, most: int) -> None:
        """Drops what it can of the bytes held beyond `most`."""


class WholeScene(Scene):
    is_slow = True

    def __init__(self, raster: Raster, source: Scene | None = None) -> None:
        self._raster, self.held, self.georeference = (
            raster,
            raster.values.nbytes,
            source.georeference if source else None,
        )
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
