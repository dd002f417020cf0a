"""How images are read, whatever they are read for. Importable without torch."""

from dataclasses import dataclass
from typing import Any

DEFAULT_MAX_PIXELS = 250_000_000
DEFAULT_MAX_BAD_SHARE = 0.1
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


def as_tuples(value: Any) -> Any:
    """JSON and YAML give lists where frozen settings hold tuples."""
    return tuple(map(as_tuples, value)) if isinstance(value, list | tuple) else value
