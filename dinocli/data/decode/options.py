"""How images are read, whatever they are read for. Importable without torch."""

from dataclasses import dataclass
from typing import Any

from dinocli.errors import UserError

DEFAULT_MAX_PIXELS = 250_000_000
DEFAULT_MAX_BAD_SHARE = 0.1
MOST_WORKERS = 256
# (black, white), or one such pair for each band that is used.
Range = tuple[Any, ...]


@dataclass(frozen=True)
class DecodeOptions:
    workers: int | None = None  # None chooses by the hardware
    strict: bool = False
    range: Range | None = None
    full_decode: bool = False
    max_pixels: int = DEFAULT_MAX_PIXELS
    max_bad_share: float = DEFAULT_MAX_BAD_SHARE
    channels: int = 3  # in each file
    bands: tuple[int, ...] | None = None  # those used, counted from 1
    fill: tuple[float, ...] = (0.5,)  # for nodata: the mean of each band that is used, from 0 to 1

    @property
    def used_bands(self) -> int:
        return len(self.bands) if self.bands else self.channels

    def __post_init__(self) -> None:
        if self.workers is not None and not 0 <= self.workers <= MOST_WORKERS:
            raise UserError(f"The number of workers must be from 0 to {MOST_WORKERS}, not {self.workers}.")
        pairs = () if self.range is None else self.range if _is_nested(self.range) else (self.range,)
        for pair in pairs:
            if len(pair) != 2 or not -1e30 <= pair[0] < pair[1] <= 1e30:
                ends = " ".join(f"{end:g}" for end in pair)
                raise UserError(f"The range {ends}: give black first, then a higher white, such as 0 4095.")


def _is_nested(values: Range) -> bool:
    return len(values) > 0 and isinstance(values[0], list | tuple)
