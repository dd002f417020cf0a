"""Saving a predicted mask, and drawing some of them over their images."""

import colorsys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from dinocli.data.annotations.mask_values import UNMARKED, Mask
from dinocli.data.decode.decoding import DecodeIssues, as_pixels, open_scene, reading
from dinocli.data.decode.raster import BYTES_OF_TILES, Values
from dinocli.data.image_set import Box, Georeference, ImageSet
from dinocli.heads.masks import BLOCK, joined
from dinocli.options import DecodeOptions
from dinocli.reports.sheets import as_picture, caption, default_bands, lay_out, scaled

SHOWN = 12
OVERLAY_SIDE = 512
# Hues a golden angle apart, so that neighbouring classes differ most. Class 0 is black, and no class white.
PALETTE = [
    (0, 0, 0),
    *(tuple(round(255 * part) for part in colorsys.hsv_to_rgb(0.382 * at % 1, 0.9, 1)) for at in range(254)),
    (255, 255, 255),
]
_CLOSE_UPS = 3
_SHRUNK_TOO_FAR = 4
_MOST_IN_A_PNG = 2**26  # Pillow warns of a file not much larger


def mask_picture(mask: Mask) -> Image.Image:
    """The indices stay as they are, and a palette makes them visible."""
    picture = Image.fromarray(mask)
    picture.putpalette([part for colour in PALETTE for part in colour])
    return picture


def save_mask(
    path: Path,
    size: tuple[int, int],
    blocks: Iterable[tuple[Box, Values]],
    place: Georeference | None,
    dtype: type[np.unsignedinteger[Any]] = np.uint8,
) -> Path:
    """Returns the file that was written, which is a TIFF if it is huge or on a map.

    With 8 bits it holds classes, which get colours. With more, it holds the numbers of objects.
    """
    has_classes = dtype is np.uint8
    if place is None and size[0] * size[1] <= _MOST_IN_A_PNG and dtype is not np.uint32:
        (mask_picture if has_classes else Image.fromarray)(joined(size, blocks, dtype)).save(
            path, compress_level=3
        )
        return path
    import rasterio

    path = path.with_suffix(".tif")
    profile = {"width": size[0], "height": size[1], "count": 1, "dtype": dtype.__name__}
    profile |= {"nodata": UNMARKED, "photometric": "palette"} if has_classes else {}
    profile |= {"compress": "deflate", "bigtiff": "if_safer"}
    profile |= {"tiled": True, "blockxsize": BLOCK, "blockysize": BLOCK, **(place.profile if place else {})}
    with (
        warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning),
        rasterio.Env(GDAL_CACHEMAX=BYTES_OF_TILES),
        rasterio.open(path.absolute(), "w", driver="GTiff", **profile) as file,
    ):
        if has_classes:
            file.write_colormap(1, dict(enumerate(PALETTE)))
        for (left, top, right, bottom), block in blocks:
            file.write(block, 1, window=((top, bottom), (left, right)))
    return path


def overlay(pixels: Tensor, mask: Mask, name: str) -> Image.Image:
    """The image, and beside it the mask over it, with their name below. Edges are drawn stronger."""
    original = scaled(as_picture(pixels, default_bands(pixels.shape[2])), OVERLAY_SIDE)
    small = scaled(mask_picture(mask), OVERLAY_SIDE, original)
    classes = np.asarray(small)
    around = np.pad(classes, 1, "edge")
    is_edge = (around[:-2, 1:-1] != around[2:, 1:-1]) | (around[1:-1, :-2] != around[1:-1, 2:])
    opacity = np.where(is_edge, 220, 100).astype(np.uint8) * (classes > 0)
    opacity[classes == UNMARKED] = 255 * (np.indices(classes.shape).sum(0) % 8 == 0)[classes == UNMARKED]
    colours = small.convert("RGB")
    colours.paste("grey", mask=Image.fromarray(classes == UNMARKED))
    strip = caption(name, 2 * original.width + 2)
    sheet = Image.new("RGB", (strip.width, original.height + strip.height), "white")
    sheet.paste(original)
    # Over grey, the colours show on any image, even on a stain of their own hue.
    under = original.convert("L").convert("RGB")
    sheet.paste(Image.composite(colours, under, Image.fromarray(opacity)), (original.width + 2, 0))
    sheet.paste(strip, (0, original.height))
    return sheet


class CloseUps:
    """The parts of a huge image whose classes are most mixed, to be drawn at full resolution."""

    def __init__(self, size: tuple[int, int]) -> None:
        self._is_huge = max(size) > _SHRUNK_TOO_FAR * OVERLAY_SIDE
        self._best: list[tuple[float, Box, Mask]] = []

    def consider(self, box: Box, block: Mask) -> None:
        if self._is_huge and block.shape == (BLOCK, BLOCK):
            shares = (
                np.bincount(block[::4, ::4].ravel(), minlength=UNMARKED)[:UNMARKED] / block[::4, ::4].size
            )
            mixture = float(shares.sum() ** 2 - np.square(shares).sum() + shares.sum() / 100)
            self._best = sorted([*self._best, (mixture, box, block)], key=lambda each: -each[0])[:_CLOSE_UPS]

    def drawn(self, images: ImageSet, file: int, decoding: DecodeOptions) -> Iterator[Image.Image]:
        for _, box, block in self._best:
            with reading("", issues := DecodeIssues()):
                pixels = as_pixels(open_scene(images, file, decoding).read(box, 1), "", decoding, issues)
                yield overlay(pixels, block, f"{images.path(file)}, close-up at {box[0]}, {box[1]}")


def overlay_sheet(overlays: Sequence[Image.Image], names: Mapping[int, str], across: int = 2) -> Image.Image:
    """The overlays under a legend."""
    pictures = lay_out([[each] for each in overlays], [""], across)
    font = ImageFont.load_default(20)
    keys = [(PALETTE[number] if number else "white", name) for number, name in names.items()]
    keys = [(colour, text.encode("ascii", "replace").decode()[:60]) for colour, text in keys]
    wide = 60 + int(max(font.getlength(" ".join(text.split())) for _, text in keys))
    tall = 30
    across = max(pictures.width // wide, 1)
    sheet = Image.new(
        "RGB", (max(pictures.width, wide), pictures.height + tall * -(-len(keys) // across)), "white"
    )
    sheet.paste(pictures, (0, sheet.height - pictures.height))
    draw = ImageDraw.Draw(sheet)
    for at, (colour, text) in enumerate(keys):
        left = at % across * wide + 6
        top = at // across * tall + 10
        draw.rectangle((left, top, left + 20, top + 20), colour, "black")
        draw.text((left + 28, top + 10), " ".join(text.split()), "black", font, anchor="lm")
    return sheet
