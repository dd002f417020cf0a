"""Bringing images to the scale at which objects are sought, in tiles that overlap by a whole object."""

import math
from dataclasses import dataclass

import numpy as np

from dinocli.data.decode.raster import Unreadable
from dinocli.data.image_set import Box, Indices
from dinocli.data.tiles import MOST_TILES


@dataclass(frozen=True)
class ObjectScale:
    zoom: float  # the model's pixels for one of an example's
    tile: int  # the longest side of a tile, in the model's pixels
    overlap: int
    microns: float | None = None  # the width of an example's pixel, if their files state it

    def zoom_for(self, microns: float | None) -> float:
        return self.zoom * microns / self.microns if microns and self.microns else self.zoom

    def tiles_of(self, extent: Box, zoom: float) -> Indices:
        """As few boxes of one size as cover it, row by row."""
        overlap = self.overlap / zoom
        spans = []
        for start, end in (extent[::2], extent[1::2]):
            count = max(math.ceil((end - start - overlap) / (self.tile / zoom - overlap)), 1)
            side = math.ceil((end - start + (count - 1) * overlap) / count)
            spans.append((np.linspace(start, end - side, count).round().astype(np.int64), side))
        (lefts, width), (tops, height) = spans
        if len(lefts) * len(tops) > MOST_TILES:
            raise Unreadable(f"it would give more than {MOST_TILES:,} tiles")
        left, top = (each.ravel() for each in np.meshgrid(lefts, tops))
        return np.stack([left, top, left + width, top + height], axis=1)

    def core_of(self, box: Box, extent: Box, zoom: float, share: float = 0.5) -> np.ndarray:
        """A tile without that `share` of its overlaps. With a half, the cores fill the extent once."""
        inner = np.array(box) + share * self.overlap / zoom * np.array([1, 1, -1, -1])
        return np.where(np.equal(box, extent), [-np.inf, -np.inf, np.inf, np.inf], inner)


def are_within(points: np.ndarray, box: np.ndarray) -> np.ndarray:
    return np.asarray(((points >= box[:2]) & (points < box[2:])).all(1))
