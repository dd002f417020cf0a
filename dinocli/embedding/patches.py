"""The patch features of whole images and tiles, and stitching values of patches into one picture."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.decode.decoding import BadFiles, DecodeIssues, as_pixels, read_raster
from dinocli.data.image_set import Box, ImageSet
from dinocli.data.loader import map_in_order
from dinocli.data.preprocessing import note_lost_detail, resize
from dinocli.data.tiles import for_stitching, into_tiles
from dinocli.embedding.embedder import Embedder, FeatureSpec
from dinocli.errors import DinoError
from dinocli.hardware import Hardware, queued_ahead
from dinocli.options import Advance, DecodeOptions
from dinocli.weights.model import Model

USUAL_SIZE = 448
_FEWEST_FOR_A_WORKER = 4  # images; a guess at what repays starting one


class Patches(NamedTuple):
    row: int
    pixels: Tensor  # uint8 [height, width, channels], at the image's own size
    grid: Tensor  # [rows, columns, width], on the CPU
    file: int  # which a file's tiles share
    file_size: tuple[int, int]  # width, height
    box: Box
    nodata: np.ndarray | None = None  # [height, width], if there is any


def patch_embedder(
    model: Model,
    hardware: Hardware,
    decoding: DecodeOptions,
    size: tuple[int, int] | None = None,
    layer: int | None = None,
    usual: int = USUAL_SIZE,
    blocks: tuple[tuple[int, ...], ...] = (),
    batch_size: int | None = None,
) -> Embedder:
    """Build an embedder whose size is by default near `usual`, with no more patches than 14 px ones give."""
    patches = max(round(usual / max(model.patch_size, 14)), 1)
    side = model.arch.fixed_size or patches * model.patch_size
    features = FeatureSpec("patches", size or (side, side), layer=layer, blocks=blocks)
    return Embedder(model, features, hardware, decoding, batch_size)


def cut_for_stitching(embedder: Embedder, images: ImageSet, keeps_blank: bool = True) -> ImageSet:
    images = into_tiles(images, for_stitching(embedder.decoding, keeps_blank))
    note_lost_detail(images, embedder.decoding, embedder.resizer)
    return images


def grid_for(pixels: Tensor, patches: int) -> tuple[int, int]:
    """About so many patches, in the image's shape."""
    rows = min(max(round(math.sqrt(patches * pixels.shape[0] / pixels.shape[1])), 1), patches)
    return rows, max(round(patches / rows), 1)


@dataclass(frozen=True)
class _GridResizer:
    """Brings an image to about as many patches as the grid has, in its own shape if the model takes that."""

    grid: tuple[int, int]
    patch_size: int
    is_fixed: bool

    @classmethod
    def of(cls, embedder: Embedder) -> "_GridResizer":
        return cls(embedder.grid, embedder.model.patch_size, bool(embedder.model.arch.fixed_size))

    def __call__(self, pixels: Tensor) -> Tensor:
        rows, columns = self.grid if self.is_fixed else grid_for(pixels, math.prod(self.grid))
        return resize(pixels, rows * self.patch_size, columns * self.patch_size)


def _start_grids(embedder: Embedder, resized: Tensor) -> Callable[[], Tensor]:
    """[images, rows, columns, width]: the embedder's `blocks`, or else the last patches, each of length 1."""

    def read(batch: Tensor) -> Tensor:
        backbone = embedder.ready.backbone
        if blocks := embedder.features.blocks:
            patches = backbone.mixed_patches(batch, blocks).float()
        else:
            patches = F.normalize(backbone.tokens(batch).patches.float(), dim=2)
        return torch.unflatten(patches, 1, [side // embedder.model.patch_size for side in batch.shape[2:]])

    return embedder.start(resized, read)


def grid_of_resized(embedder: Embedder, resized: Tensor) -> Tensor:
    return _start_grids(embedder, resized[None])()[0]


def patch_grid(embedder: Embedder, pixels: Tensor) -> Tensor:
    return grid_of_resized(embedder, _GridResizer.of(embedder)(pixels))


def in_whole_patches(box: Box, scale: float, patch_size: int) -> tuple[int, int]:
    """The height and the width of a box at that scale."""
    rows, columns = (max(round((box[axis + 2] - box[axis]) * scale / patch_size), 1) for axis in (1, 0))
    return rows * patch_size, columns * patch_size


class _Image(NamedTuple):
    row: int
    issues: DecodeIssues
    pixels: np.ndarray | None = None  # None for a bad file
    resized: np.ndarray | None = None
    nodata: np.ndarray | None = None


@dataclass(frozen=True)
class _ImageReader:
    """A worker's job."""

    images: ImageSet
    decoding: DecodeOptions
    resizer: _GridResizer

    def __call__(self, row: int) -> _Image:
        issues = DecodeIssues()
        raster = read_raster(self.images, row, self.decoding, math.inf, issues)
        if raster is None:
            return _Image(row, issues)
        pixels = as_pixels(raster, self.images.path(row), self.decoding, issues)
        if (tiles := self.images.tiles) and tiles.cut.is_to_scale:
            scale = float(tiles.cut.scales[tiles.files[row]])
            resized = resize(pixels, *in_whole_patches(tiles.places.box(row), scale, self.resizer.patch_size))
        else:
            resized = self.resizer(pixels)
        return _Image(row, issues, pixels.numpy(), resized.numpy(), raster.nodata())


_BYTES_IN_A_BATCH = 2**27  # of the images at their own size, which wait for their features


def _batches(images: Iterable[_Image], batch_size: int) -> Iterator[list[_Image]]:
    batch = []
    held = 0
    for image in images:
        batch.append(image)
        held += 0 if image.pixels is None else image.pixels.nbytes
        if (image.row + 1) % batch_size == 0 or held >= _BYTES_IN_A_BATCH:
            yield batch
            batch = []
            held = 0
    if batch:
        yield batch


def _start_batch(embedder: Embedder, batch: list[_Image]) -> Callable[[], dict[int, Tensor]]:
    """The images of each shape go through the model together. It gives the grids by their rows."""
    by_shape: dict[tuple[int, ...], dict[int, np.ndarray]] = defaultdict(dict)
    for image in batch:
        if image.resized is not None:
            by_shape[image.resized.shape][image.row] = image.resized
    started = [
        (list(alike), _start_grids(embedder, torch.from_numpy(np.stack(list(alike.values())))))
        for alike in by_shape.values()
    ]
    # Copied, so that a grid that is kept does not hold its whole batch.
    return lambda: {
        row: grid.clone() for rows, grids in started for row, grid in zip(rows, grids(), strict=True)
    }


def patch_grids(
    embedder: Embedder, images: ImageSet, advance: Advance, bad_files: BadFiles | None = None, start: int = 0
) -> Iterator[Patches]:
    """Yield the readable images from `start` on, each with as many patches as the embedder's size gives."""
    bad_files = bad_files or BadFiles(len(images), embedder.decoding)
    # From the beginning of a batch, so that the features are rounded as they would be without `start`.
    rows = range(start - start % embedder.batch_size if start < len(images) else start, len(images))
    embedder.expect(len(rows))
    workers = min(embedder.decoding.workers or 0, len(rows) // _FEWEST_FOR_A_WORKER)
    reader = _ImageReader(images, embedder.decoding, _GridResizer.of(embedder))
    with closing(map_in_order(reader, rows, workers, 2 * workers)) as read:
        started = ((batch, _start_batch(embedder, batch)) for batch in _batches(read, embedder.batch_size))
        for batch, result in queued_ahead(started, embedder.hardware.device):
            grids = result()
            for image in (image for image in batch if image.row >= start):
                bad_files.add(image.issues)
                if image.row in grids:
                    yield _placed(images, image, grids[image.row])
                advance(1)
    bad_files.report()


def _placed(images: ImageSet, image: _Image, grid: Tensor) -> Patches:
    if not grid.isfinite().all():
        raise DinoError(f"The features of {images.name(image.row)} are not finite. Try --precision fp32.")
    pixels = torch.from_numpy(image.pixels)
    file = images.file_of(image.row)
    tiles = images.tiles
    width, height = tiles.cut.sizes[file].tolist() if tiles else (pixels.shape[1], pixels.shape[0])
    box = tiles.places.box(image.row) if tiles else (0, 0, width, height)
    return Patches(image.row, pixels, grid, file, (width, height), box, image.nodata)


def _along(centres: Tensor, start: int, end: int, patches: int) -> tuple[slice, slice, Tensor]:
    """The pixels within a tile, the patches near them, and each pixel's weight on each of those.

    The weights are bilinear, and fade toward the tile's ends.
    """
    first, last = torch.searchsorted(centres, centres.new_tensor([start, end])).tolist()
    shares = (centres[first:last] - start) / (end - start)
    places = (shares * patches - 0.5).clamp(0, patches - 1)
    near = slice(int(places[0]), min(int(places[-1]) + 2, patches)) if len(places) else slice(0, 0)
    bilinear = (1 - (places[:, None] - torch.arange(near.start, near.stop)).abs()).clamp(min=0)
    return (
        slice(first, last),
        near,
        (bilinear * torch.minimum(shares, 1 - shares).clamp(min=1e-6)[:, None]).float(),
    )


class Stitched:
    """The values of a file's patches, blended where its tiles overlap. A whole image is one tile."""

    def __init__(self, size: Sequence[int], tiles: Iterable[tuple[Box, Tensor]] = ()) -> None:
        """Each tile's values are [planes, rows, columns]."""
        (self.width, self.height) = size
        self._tiles = list(tiles)

    @cached_property
    def _boxes(self) -> np.ndarray:
        return np.array([box for box, _ in self._tiles])

    def render(self, box: Box, height: int, width: int) -> Tensor:
        """[planes, height, width], once all tiles are added. Not a number where there is no tile."""
        ys, xs = (
            start + (torch.arange(count, dtype=torch.float64) + 0.5) * (end - start) / count
            for start, end, count in ((box[1], box[3], height), (box[0], box[2], width))
        )
        sums = torch.zeros(len(self._tiles[0][1]), height, width)
        weights = torch.zeros(height, width)
        for at in np.flatnonzero(((self._boxes[:, :2] < box[2:]) & (self._boxes[:, 2:] > box[:2])).all(1)):
            (left, top, right, bottom), values = self._tiles[at]
            rows, own_rows, down = _along(ys, top, bottom, values.shape[1])
            columns, own_columns, across = _along(xs, left, right, values.shape[2])
            sums[:, rows, columns] += down @ values[:, own_rows, own_columns].float() @ across.T
            weights[rows, columns] += down.sum(1)[:, None] * across.sum(1)
        return sums / weights


class Mosaic(Stitched):
    """With a `longest` side, it keeps a preview of the pixels too."""

    def __init__(self, first: Patches, longest: int = 0) -> None:
        super().__init__(first.file_size)
        self.file = first.file
        self._reduction = min(longest / max(first.file_size), 1)
        width, height = (max(round(side * self._reduction), 1) for side in first.file_size)
        self.preview = torch.full((height, width, first.pixels.shape[2]), 255, dtype=torch.uint8)

    def add(self, tile: Patches, values: Tensor) -> None:
        self._tiles.append((tile.box, values))
        self.show(tile)

    def show(self, tile: Patches) -> None:
        left, top, right, bottom = (round(each * self._reduction) for each in tile.box)
        if right > left and bottom > top:
            self.preview[top:bottom, left:right] = resize(tile.pixels, bottom - top, right - left)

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
