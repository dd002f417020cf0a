"""Reading a scanner's slide, through OpenSlide."""

import math
from functools import cache
from typing import Any

import numpy as np

from dinocli.data.decode.raster import BYTES_OF_TILES, LEVEL_ROUNDING, Raster, Scene, check_size
from dinocli.data.options import DecodeOptions
from dinocli.data.sources.places import Box


@cache
def _shared_cache() -> Any:
    import openslide

    return openslide.OpenSlideCache(BYTES_OF_TILES)


class SlideScene(Scene):
    dust = 0.0005  # 5 × 5 px in a tile of 224, which at 20× is less than a nucleus

    def __init__(self, path: str, options: DecodeOptions) -> None:
        self._path, self._options = path, options
        self._open()
        self.width, self.height = self._slide.dimensions
        self.mpp = max(float(self._slide.properties.get("openslide.mpp-x", 0)), 0) or None

    @classmethod
    def of(cls, path: str, options: DecodeOptions) -> "SlideScene | None":
        """None unless it is in a vendor's format. OpenSlide would cut other TIFFs down to 8-bit RGB."""
        import openslide

        try:
            is_slide = openslide.OpenSlide.detect_format(path) not in (None, "generic-tiff")
            return cls(path, options) if is_slide else None
        except openslide.OpenSlideError:  # it may still be a sound TIFF
            return None

    def _open(self) -> None:
        import openslide

        self._slide = openslide.OpenSlide(self._path)
        self._slide.set_cache(_shared_cache())

    def read(self, box: Box, scale: float) -> Raster:
        level = self._slide.get_best_level_for_downsample(LEVEL_ROUNDING / scale)
        width, height = (
            math.ceil(side / self._slide.level_downsamples[level])
            for side in (box[2] - box[0], box[3] - box[1])
        )
        check_size(width, height, self._options)
        try:
            values = np.asarray(self._slide.read_region(box[:2], level, (width, height)))
        except Exception:
            self._open()  # after one damaged tile, OpenSlide would refuse all others
            raise
        is_opaque = values[..., 3].min() == 255
        return Raster(values[..., :3]) if is_opaque else Raster.with_alpha(values, {})
