"""A file's own values, upright and not yet scaled."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from dinocli.data.decode.options import DecodeOptions

Values = npt.NDArray[Any]
PAGES = "has several frames or pages. The first is used, in all such files."
_PIXELS_IN_A_STRIP = 2**17


class Unreadable(Exception):
    pass


@dataclass
class Raster:
    values: Values  # [height, width, bands]
    alpha: Values | None = None  # [height, width, 1], on its type's own scale
    remarks: dict[str, str] = field(default_factory=dict)
    nodata: float | None = None  # the value that stands for no measurement
    is_premultiplied: bool = False
    white_is_zero: bool = False
    window: tuple[float, float] | None = None  # the file's own black and white, which a range overrules
    reduced_by: float = 1  # a JPEG may be decoded smaller than it is

    @classmethod
    def with_alpha(cls, values: Values, remarks: dict[str, str]) -> "Raster":
        return cls(values[..., :-1], values[..., -1:], remarks)

    def __getitem__(self, place: Any) -> "Raster":
        return replace(
            self, values=self.values[place], alpha=None if self.alpha is None else self.alpha[place]
        )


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
