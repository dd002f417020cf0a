"""Values of patches, from the tiles of one file, blended into one picture of any size."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dinocli.data.sources.places import Box
from dinocli.data.views.crops import resize
from dinocli.features.patches import Patches


def _along(centres: Tensor, start: int, end: int, patches: int) -> tuple[slice, Tensor]:
    """The pixels within a tile, and each one's weight on each patch: bilinear, and fading toward the ends."""
    first, last = torch.searchsorted(centres, centres.new_tensor([start, end])).tolist()
    shares = (centres[first:last] - start) / (end - start)
    places = (shares * patches - 0.5).clamp(0, patches - 1)
    bilinear = (1 - (places[:, None] - torch.arange(patches)).abs()).clamp(min=0)
    return slice(first, last), (bilinear * torch.minimum(shares, 1 - shares).clamp(min=1e-6)[:, None]).float()


class Mosaic:
    """A whole image is a mosaic of one tile. With a `longest` side, it keeps a preview too."""

    def __init__(self, first: Patches, longest: int = 0) -> None:
        self.file, (self.width, self.height) = first.file, first.file_size
        self._tiles: list[tuple[Box, Tensor]] = []
        self._reduction = min(longest / max(first.file_size), 1)
        width, height = (max(round(side * self._reduction), 1) for side in first.file_size)
        self.preview = torch.full((height, width, first.pixels.shape[2]), 255, dtype=torch.uint8)

    def add(self, tile: Patches, values: Tensor) -> None:
        """`values` is [planes, rows, columns]."""
        self._tiles.append((tile.box, values))
        left, top, right, bottom = (round(each * self._reduction) for each in tile.box)
        if right > left and bottom > top:
            self.preview[top:bottom, left:right] = resize(tile.pixels, bottom - top, right - left)

    @cached_property
    def _boxes(self) -> np.ndarray:
        return np.array([box for box, _ in self._tiles])

    def render(self, box: Box, height: int, width: int) -> Tensor:
        """[planes, height, width], once all tiles are added. Not a number where there is no tile."""
        ys, xs = (
            start + (torch.arange(count, dtype=torch.float64) + 0.5) * (end - start) / count
            for start, end, count in ((box[1], box[3], height), (box[0], box[2], width))
        )
        sums, weights = torch.zeros(len(self._tiles[0][1]), height, width), torch.zeros(height, width)
        for at in np.flatnonzero(((self._boxes[:, :2] < box[2:]) & (self._boxes[:, 2:] > box[:2])).all(1)):
            (left, top, right, bottom), values = self._tiles[at]
            rows, down = _along(ys, top, bottom, values.shape[1])
            columns, across = _along(xs, left, right, values.shape[2])
            sums[:, rows, columns] += down @ values @ across.T
            weights[rows, columns] += down.sum(1)[:, None] * across.sum(1)
        return sums / weights

    def over_preview(self) -> Tensor:
        return self.render((0, 0, self.width, self.height), *self.preview.shape[:2])


def mosaics(
    tiles: Iterable[Patches], values_of: Callable[[Patches], Tensor], longest: int = 0
) -> Iterator[Mosaic]:
    """One for each file."""
    mosaic = None
    for tile in tiles:
        if mosaic is None or mosaic.file != tile.file:
            yield from filter(None, [mosaic])
            mosaic = Mosaic(tile, longest)
        mosaic.add(tile, values_of(tile))
    yield from filter(None, [mosaic])
