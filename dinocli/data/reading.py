"""How images are read, whatever they are read for. Importable without torch."""

from dataclasses import dataclass

DEFAULT_MAX_PIXELS = 250_000_000
DEFAULT_MAX_BAD_SHARE = 0.1


@dataclass(frozen=True)
class Reading:
    workers: int | None = None  # None chooses by the hardware
    strict: bool = False
    range: tuple[float, float] | None = None
    full_decode: bool = False
    max_pixels: int = DEFAULT_MAX_PIXELS
    max_bad_share: float = DEFAULT_MAX_BAD_SHARE
