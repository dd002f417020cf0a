"""The patch features of whole images, each at its own aspect ratio."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.decode.bad_files import BadFiles
from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.options import DecodeOptions
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.sources.places import Box
from dinocli.data.tiles import for_stitching, into_tiles
from dinocli.data.views.crops import resize
from dinocli.data.views.lost_detail import note_lost_detail
from dinocli.errors import DinoError
from dinocli.features.embedder import Advance, Embedder, FeatureSpec
from dinocli.hardware import Hardware
from dinocli.weights.model import Model

USUAL_SIZE = 448


class Patches(NamedTuple):
    row: int
    pixels: Tensor  # uint8 [height, width, channels], at the image's own size
    grid: Tensor  # [rows, columns, width], each of length 1, on the CPU
    file: int  # which a file's tiles share
    file_size: tuple[int, int]  # width, height
    box: Box


def patch_embedder(
    model: Model,
    hardware: Hardware,
    decoding: DecodeOptions,
    size: tuple[int, int] | None = None,
    layer: int | None = None,
    usual: int = USUAL_SIZE,
) -> Embedder:
    """Without a `size`, it is near `usual`, with no more patches than a patch size of 14 would give."""
    patches = max(round(usual / max(model.patch_size, 14)), 1)
    side = model.arch.fixed_size or patches * model.patch_size
    return Embedder(model, FeatureSpec("patches", size or (side, side), layer=layer), hardware, decoding)


def cut_for_stitching(embedder: Embedder, images: ImageSet, keeps_blank: bool = True) -> ImageSet:
    images = into_tiles(images, for_stitching(embedder.decoding, keeps_blank))
    note_lost_detail(images, embedder.decoding, embedder.frame)
    return images


def grid_for(pixels: Tensor, patches: int) -> tuple[int, int]:
    """About so many patches, in the image's shape."""
    rows = min(max(round(math.sqrt(patches * pixels.shape[0] / pixels.shape[1])), 1), patches)
    return rows, max(round(patches / rows), 1)


@torch.inference_mode()
def _grid(embedder: Embedder, pixels: Tensor) -> Tensor:
    model = embedder.model
    shape = embedder.grid if model.arch.fixed_size else grid_for(pixels, math.prod(embedder.grid))
    resized = resize(pixels, shape[0] * model.patch_size, shape[1] * model.patch_size)
    with embedder.hardware.autocast():
        patches = embedder.ready.backbone.tokens(embedder.normalised(resized[None])).patches[0]
    return F.normalize(patches.float(), dim=1).cpu().view(*shape, -1)


def patch_grids(
    embedder: Embedder, images: ImageSet, advance: Advance, bad_files: BadFiles | None = None, start: int = 0
) -> Iterator[Patches]:
    """Of the readable images from `start` on. Each has as many patches as the embedder's own size gives."""
    bad_files = bad_files or BadFiles(len(images), embedder.decoding)
    for row in range(start, len(images)):
        pixels = decode(images, row, embedder.decoding, math.inf, issues := DecodeIssues())
        bad_files.add(issues)
        if pixels is not None:
            grid = _grid(embedder, pixels)
            if not grid.isfinite().all():
                raise DinoError(f"The features of {images.name(row)} are not finite. Try --precision fp32.")
            file, tiles = images.file_of(row), images.tiles
            width, height = tiles.cut.sizes[file].tolist() if tiles else (pixels.shape[1], pixels.shape[0])
            box = tiles.places.box(row) if tiles else (0, 0, width, height)
            yield Patches(row, pixels, grid, file, (width, height), box)
        advance(1)
    bad_files.report()
