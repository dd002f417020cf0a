"""Seeing a query at the examples' scale: whole, or in tiles that show as much as an example did."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from statistics import median

import torch
from PIL import Image
from torch import Tensor

from dinocli.data.annotations.mask_set import LIKE_SIDES
from dinocli.data.decode.decoding import DecodeIssues, as_pixels, decode, open_image, reading
from dinocli.data.decode.raster import Scene
from dinocli.data.image_set import Box, ImageSet
from dinocli.data.names import extension
from dinocli.data.tiles import into_tiles, is_blank
from dinocli.embedding.embedder import Embedder
from dinocli.embedding.patches import patch_grid
from dinocli.errors import abbreviate, counted, log
from dinocli.heads.masks import ExamplePatches, MaskHead
from dinocli.options import DecodeOptions, Tiling
from dinocli.reports.measurements import scale_of

_TILES_TRIED = 4
_WHOLE_FROM = 0.4  # of the way from the tiles to the whole. Wider views of six sets reached 0.24.
_SPOTS = [(x / 6, y / 6) for x in (3, 1, 5, 2, 4) for y in (3, 5, 1, 4, 2)]  # the middle first
_PLAIN_PICTURES = ("jpg", "jpeg", "png", "bmp", "webp")


@dataclass(frozen=True)
class ExampleScale:
    """The sides of squares with the examples' areas."""

    usual: float  # in their own pixels
    largest: float
    physical: float | None = None  # the usual one, where all the files state their pixels' size
    unit: str | None = None  # of an area

    @classmethod
    def of(cls, images: ImageSet, seen: Sequence[tuple[int, Box]], decoding: DecodeOptions) -> "ExampleScale":
        """`seen` has the file and the box of each example."""
        sides = [math.sqrt((right - left) * (bottom - top)) for _, (left, top, right, bottom) in seen]
        scales = {file: scale_of(images, file, decoding) for file in {file for file, _ in seen}}
        unit, *others = {each.unit for each in scales.values()}
        if others or not unit:
            return cls(median(sides), max(sides))
        pixel_sides = [math.sqrt(scales[file].area or 0) for file, _ in seen]
        return cls(
            median(sides), max(sides), median(map(math.prod, zip(sides, pixel_sides, strict=True))), unit
        )


def _size(images: ImageSet, file: int, decoding: DecodeOptions, stack: ExitStack) -> tuple[int, int]:
    """Opening a plain picture as a scene would decode it."""
    if extension(images.path(file)) in _PLAIN_PICTURES:
        return Image.open(stack.enter_context(images.open(file))).size
    scene = open_image(images, file, decoding, math.inf, stack)
    return scene.width, scene.height


def _some_tiles(scene: Scene, side: int, decoding: DecodeOptions) -> list[Tensor]:
    tiles = []
    for x, y in _SPOTS:
        left = round(x * (scene.width - side))
        top = round(y * (scene.height - side))
        raster = scene.read((left, top, left + side, top + side), 1)
        if not is_blank(raster, scene, decoding):
            tiles.append(as_pixels(raster, "", decoding, DecodeIssues()))
        if len(tiles) == _TILES_TRIED:
            break
    return tiles


def _fits_better_whole(whole: Tensor, tiles: list[Tensor], head: MaskHead, width: int) -> bool:
    """The whole and its tiles differ only in scale. The examples' place on the line between shows theirs.

    It is judged on the mean of the grids' earliest features, which follow texture more than content.
    """
    of_whole, *of_tiles = (
        ((grid.mean((0, 1)) - head.mean.cpu()) / head.std.cpu())[:width] for grid in (whole, *tiles)
    )
    start = torch.stack(of_tiles).mean(0)
    line = of_whole - start
    return bool(-start @ line > _WHOLE_FROM * line @ line)


def _tile_side(
    images: ImageSet,
    file: int,
    scale: ExampleScale,
    embedder: Embedder,
    head: MaskHead,
    patches: ExamplePatches,
) -> int:
    """In the file's own pixels. It is 0 for a file that is taken whole, or cannot be read."""
    decoding = embedder.decoding
    with reading("", DecodeIssues()), ExitStack() as stack:
        width, height = _size(images, file, decoding, stack)
        own = scale_of(images, file, decoding) if scale.physical else None
        if scale.physical and own and own.area and own.unit == scale.unit:
            side = scale.physical / math.sqrt(own.area)
            is_alike = math.sqrt(width * height) <= LIKE_SIDES * side * scale.largest / scale.usual
            return 0 if is_alike else min(math.ceil(side), width, height)
        if math.sqrt(width * height) <= LIKE_SIDES * scale.largest:
            return 0
        # It may show more than an example, or as much with more pixels.
        side = min(round(scale.usual), width, height)
        if scale_of(images, file, decoding).slide_mpp:  # a whole slide is never one field of view
            return side
        pixels = decode(images, file, decoding, embedder.resizer.height, DecodeIssues())
        if pixels is None:  # it is too large to be read whole
            return side
        whole = patch_grid(embedder, pixels)
        scene = open_image(images, file, decoding, math.inf, stack)
        tiles = [patch_grid(embedder, each) for each in _some_tiles(scene, side, decoding)]
        if not tiles or (
            patches.is_unfamiliar([patches.distance(whole)])
            and not patches.is_unfamiliar(list(map(patches.distance, tiles)))
        ):
            return side
        return 0 if _fits_better_whole(whole, tiles, head, embedder.model.width) else side
    return 0


def at_the_examples_scale(
    images: ImageSet, scale: ExampleScale, embedder: Embedder, head: MaskHead, patches: ExamplePatches
) -> ImageSet:
    sides = [_tile_side(images, file, scale, embedder, head, patches) for file in range(len(images))]
    if not (cut := [images.path(file) for file, side in enumerate(sides) if side]):
        return images
    log.info(
        f"Cut {counted(len(cut), 'image')} into tiles, to see as much at a time as an example shows "
        f"({abbreviate(cut)}). --tile 0 takes every image whole."
    )
    size = round(scale.usual)
    decoding = replace(embedder.decoding, tiling=Tiling(size, size // 4, keeps_blank=True))
    return into_tiles(images, decoding, keeps_small=True, silent=True, sides=sides)
