"""What a head for objects learns from: the examples' tiles, and turned and scaled windows of them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.annotations.object_set import Detail, MarkedImage, ObjectSet, Rings, bounds_of
from dinocli.data.annotations.outlines import as_polygon
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.image_set import Box, Indices
from dinocli.data.object_scale import ObjectScale, are_within
from dinocli.data.preprocessing import resize
from dinocli.data.tiles import into_tiles
from dinocli.embedding.embedder import Embedder
from dinocli.embedding.patches import grid_of_resized, in_whole_patches, patch_grids
from dinocli.errors import log
from dinocli.evaluation.mask_fitting import rows_by_turns
from dinocli.heads.objects import (
    CELLS,
    NO_FOLD,
    View,
    small_pixels,
)
from dinocli.options import ProgressBar

FOLDS = 4
_MOST_PATCHES = 200_000  # of the examples as they are, which take 3 kB each
PATCHES_OF_COPIES = 65_000  # which are turned and scaled
_MOST_COPIES = 15  # times the examples' own area
_WINDOW = 16  # patches along a copy
_SCALE_JITTER = 0.35


def centres_of(boxes: np.ndarray) -> np.ndarray:
    return np.asarray((boxes[:, :2] + boxes[:, 2:]) / 2)


@dataclass
class Example:
    image: MarkedImage
    classes: Indices
    zoom: float
    fold: int  # with `splits`, that of its first quarter
    splits: tuple[float, float] | None = None  # the x and y at which it is parted into quarters

    @cached_property
    def boxes(self) -> np.ndarray:
        return self.image.boxes()

    def extents(self) -> list[Box]:
        bounds = [bounds_of([rings]).reshape(2, 2) for rings in self.image.regions]
        found = [each.clip(0, self.image.size).round().astype(int).ravel().tolist() for each in bounds]
        boxes = [(left, top, right, bottom) for left, top, right, bottom in found]
        return [box for box in boxes if box[0] < box[2] and box[1] < box[3]] or [(0, 0, *self.image.size)]


def _drawn(shapes: Sequence[tuple[Rings, int]], box: Box, shape: Sequence[int], fill: int) -> Tensor:
    from rasterio import Affine, features

    values = np.full(shape, fill, np.int32)
    to_file = Affine((box[2] - box[0]) / shape[1], 0, box[0], 0, (box[3] - box[1]) / shape[0], box[1])
    polygons = [(as_polygon(*rings), value) for rings, value in shapes if len(rings[0]) > 2]
    if polygons:
        features.rasterize(polygons, out=values, transform=to_file)
    return torch.from_numpy(values)


def _marks_in(example: Example, box: Box, shape: Sequence[int], has_outlines: bool) -> list[Tensor]:
    """A `View`'s objects, folds, owners and inside, for a tile of so many cells.

    An object that the tile cuts counts with what is left of it, as it would at an image's edge.
    """
    image = example.image
    start, end = np.reshape(box, (2, 2))
    rows = np.flatnonzero(((example.boxes[:, :2] <= end) & (example.boxes[:, 2:] >= start)).all(1))
    ends = (example.boxes[rows].reshape(-1, 2, 2).clip(start, end) - start) * shape[::-1] / (end - start)
    sizes = ends[:, 1] - ends[:, 0]
    is_kept = (sizes.min(1) > 0) | (example.boxes[rows, :2] == example.boxes[rows, 2:]).all(1)
    objects = np.column_stack([ends.mean(1), sizes, example.classes[rows]])[is_kept]
    marked = [image.objects[row] for row in rows[is_kept]]

    folds = torch.full(tuple(shape), example.fold, dtype=torch.uint8)
    if example.splits:
        xs, ys = (
            torch.linspace(box[axis], box[axis + 2], count) > example.splits[axis]
            for axis, count in enumerate(shape[::-1])
        )
        folds = ((folds + xs + 2 * ys[:, None]) % FOLDS).byte()
    places = [(rings, 1) for rings in image.regions] + [(rings, 0) for rings in image.ignored]
    folds[_drawn(places, box, shape, not image.regions) == 0] = NO_FOLD

    owners = torch.full(tuple(shape), -1)
    inside = torch.full(tuple(shape), torch.nan)
    if has_outlines:
        # Large objects are drawn first, so that small ones show. Within a box or at a point, all is unknown.
        order = np.argsort(-objects[:, 2] * objects[:, 3], kind="stable").tolist()
        shapes = [
            (rings, at if marked[at].detail == Detail.OUTLINE else -2)
            for at in order
            for rings in marked[at].polygons
        ]
        fine = _drawn(shapes, box, [3 * side for side in shape], -1)
        owners = fine[1::3, 1::3].long().clamp(min=-1)
        inside = F.avg_pool2d(torch.where(fine == -2, torch.nan, fine >= 0)[None].float(), 3)[0]
    return [torch.from_numpy(objects).float(), folds, owners, inside]


def _turned(planes: Tensor, turn: int) -> Tensor:
    """One of the eight ways to mirror and turn [height, width, ...]."""
    planes = planes.flip([axis for axis in (0, 1) if turn >> axis & 1])
    return planes.transpose(0, 1) if turn & 4 else planes


def _turned_objects(objects: Tensor, shape: Sequence[int], turn: int) -> Tensor:
    objects = objects.clone()
    for axis in (0, 1):
        if turn >> axis & 1:
            objects[:, 1 - axis] = shape[axis] - objects[:, 1 - axis]
    return objects[:, [1, 0, 3, 2, 4]] if turn & 4 else objects


def _recoloured(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    gains = torch.tensor(np.exp(0.12 * rng.normal() + 0.05 * rng.normal(size=pixels.shape[2]))).float()
    return ((pixels / 255) ** math.exp(0.15 * rng.normal()) * gains * 255).clamp(0, 255).round().byte()


class _Tile(NamedTuple):
    file: int
    box: Box
    core: np.ndarray
    pixels: Tensor


class Views:
    def __init__(self, source: ObjectSet, examples: list[Example], scale: ObjectScale, embedder: Embedder):
        self._examples = examples
        self._scale = scale
        self._embedder = embedder
        self._has_outlines = source.detail == Detail.OUTLINE
        self._cores: dict[tuple[int, Box], np.ndarray] = {}
        self._all = into_tiles(source.images, embedder.decoding, silent=False, layout=self._layout)
        self._class_count = len(source.names)
        self.tiles: list[_Tile] = []
        self.views: list[View] = []  # one for each tile, and then their copies

    def _layout(self, file: int, whole: Box) -> tuple[float, Indices]:
        example = self._examples[file]
        boxes = []
        for extent in example.extents():
            for box in map(tuple, self._scale.tiles_of(extent, example.zoom).tolist()):
                self._cores[file, box] = self._scale.core_of(box, extent, example.zoom)
                boxes.append(box)
        return example.zoom, np.array(boxes)

    def _patches_in(self, file: int, box: Box) -> int:
        patch = self._embedder.model.patch_size
        return math.prod(in_whole_patches(box, self._examples[file].zoom, patch)) // patch**2

    def _by_need(self, tiles: Sequence[tuple[int, Box]]) -> Indices:
        """Each class has its turn to give a tile, and so has the background."""
        counts = np.zeros((len(tiles), self._class_count + 1), int)
        for row, (file, box) in enumerate(tiles):
            example = self._examples[file]
            own = example.classes[are_within(centres_of(example.boxes), np.add(box, [0, 0, 1, 1]))]
            counts[row, own if len(own) else -1] = 1
        return np.array(rows_by_turns(counts > 0))

    def _add(self, tile: _Tile, resized: Tensor, grid: Tensor, turn: int) -> None:
        shape = [CELLS * side for side in grid.shape[:2]][:: -1 if turn & 4 else 1]
        objects, *maps = _marks_in(self._examples[tile.file], tile.box, shape, self._has_outlines)
        small = small_pixels(self._embedder.normalised(resized[None]), grid[None])[0].cpu()
        turned = (_turned(each, turn) for each in maps)
        self.views.append(View(small.half(), grid.half(), _turned_objects(objects, shape, turn), *turned))

    def read(self, progress: ProgressBar) -> int:
        """Embed the tiles and their copies. Returns how many files could not be read."""
        assert self._all.places is not None
        places = [(self._all.file_of(row), self._all.places.box(row)) for row in range(len(self._all))]
        order = self._by_need(places)
        sizes = np.cumsum([self._patches_in(*places[row]) for row in order])
        rows = np.sort(order[sizes <= _MOST_PATCHES])
        if len(rows) < len(order):
            log.info(
                f"Learning from {len(rows):,} of the examples' {len(order):,} tiles, with rare classes first."
            )
        copies = min(
            PATCHES_OF_COPIES // _WINDOW**2,
            _MOST_COPIES * int(sizes[len(rows) - 1]) // _WINDOW**2 + len(rows),
        )
        bad_files = BadFiles(len(rows), self._embedder.decoding)
        patch = self._embedder.model.patch_size
        with progress("Reading views of the examples", len(rows) + copies) as advance:
            for each in patch_grids(self._embedder, self._all.take(rows), advance, bad_files):
                resized = resize(each.pixels, patch * each.grid.shape[0], patch * each.grid.shape[1])
                pixels = min(each.pixels, resized, key=torch.numel)
                self.tiles.append(_Tile(each.file, each.box, self._cores[each.file, each.box], pixels))
                self._add(self.tiles[-1], resized, each.grid, 0)
            rng = np.random.default_rng(0)
            for tile, centre in islice(self._places_to_copy(rng), copies):
                self._add_copy(tile, centre, int(rng.integers(8)), rng)
                advance(1)
        return len(bad_files.reasons) + len(self._all.uncut)

    def _places_to_copy(self, rng: np.random.Generator) -> Iterator[tuple[_Tile, np.ndarray]]:
        """Each class has its turn to give an object, and every fourth place is anywhere."""
        by_class = defaultdict(list)
        for tile in self.tiles:
            example = self._examples[tile.file]
            centres = centres_of(example.boxes)
            is_own = are_within(centres, tile.core) & are_within(centres, np.add(tile.box, [0, 0, 1, 1]))
            for number, centre in zip(example.classes[is_own], centres[is_own], strict=True):
                by_class[number].append((tile, centre))
        pools = cycle([cycle([own[at] for at in rng.permutation(len(own))]) for own in by_class.values()])
        while True:
            tile = self.tiles[rng.integers(len(self.tiles))]
            yield tile, rng.uniform(tile.box[:2], tile.box[2:])
            yield from map(next, islice(pools, 3))

    def _add_copy(self, tile: _Tile, centre: np.ndarray, turn: int, rng: np.random.Generator) -> None:
        """A window of the tile around that place, at another scale, turned and recoloured."""
        patch = self._embedder.model.patch_size
        zoom = self._examples[tile.file].zoom * math.exp(rng.uniform(-_SCALE_JITTER, _SCALE_JITTER))
        held = np.array(tile.pixels.shape[1::-1])
        factors = held / np.subtract(tile.box[2:], tile.box[:2])
        sides = np.ceil(_WINDOW * patch / zoom * factors).clip(max=held)
        start = ((centre - tile.box[:2]) * factors - sides * rng.uniform(0.25, 0.75, 2)).clip(0, held - sides)
        ends = np.stack([start.round(), start.round() + sides]).astype(int)
        window = tile._replace(box=tuple((ends / factors + tile.box[:2]).ravel().tolist()))
        pixels = tile.pixels[ends[0, 1] : ends[1, 1], ends[0, 0] : ends[1, 0]]
        resized = _recoloured(resize(pixels, *in_whole_patches(window.box, zoom, patch)), rng)
        resized = _turned(resized, turn).contiguous()
        self._add(window, resized, grid_of_resized(self._embedder, resized), turn)
