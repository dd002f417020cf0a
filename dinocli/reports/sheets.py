"""Laying pictures out in sheets, and drawing and saving masks and heat maps."""

import base64
import colorsys
import io
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from dinocli.data.annotations import UNMARKED, Mask
from dinocli.data.decode.raster import BYTES_OF_TILES
from dinocli.data.image_set import Georeference, ImageSet, Indices
from dinocli.embedding.patches import Mosaic
from dinocli.errors import UserError, log
from dinocli.heads.masks import BLOCK, MaskHead

CELL, _GAP, _HEADING = 256, 6, 24
_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}


def as_picture(pixels: Tensor, shown_bands: Sequence[int]) -> Image.Image:
    """uint8 [height, width, bands], of which three are shown as red, green and blue."""
    return Image.fromarray(pixels[..., list(shown_bands)].contiguous().numpy())


def from_unit_range(values: Tensor) -> Tensor:
    return (values.clamp(0, 1) * 255).round().to(torch.uint8)


def default_bands(channels: int) -> list[int]:
    return (list(range(channels)) * 3)[:3]


def scaled(picture: Image.Image, longest: int, shape_of: Image.Image | None = None) -> Image.Image:
    """A map, which takes its picture's shape, stays in blocks: each is one patch."""
    source = shape_of or picture
    width, height = (max(1, round(side * longest / max(source.size))) for side in source.size)
    return picture.resize((width, height), Image.Resampling.NEAREST if shape_of else Image.Resampling.BICUBIC)


def caption(text: str, width: int) -> Image.Image:
    """Text that is too long loses its start, since paths differ at their ends."""
    strip = Image.new("RGB", (width, _HEADING), "white")
    draw, font = ImageDraw.Draw(strip), ImageFont.load_default(14)
    text = " ".join(text.encode("ascii", "replace").decode().split())[-200:]
    while len(text) > 4 and draw.textlength(text, font) > width:
        text = "..." + text[4:]
    draw.text((width / 2, _HEADING / 2), text, "black", font, anchor="mm")
    return strip


def lay_out(rows: Sequence[Sequence[Image.Image]], headings: Sequence[str], across: int = 1) -> Image.Image:
    """`across` rows stand side by side on each line."""
    across = min(across, len(rows))
    widths = [max(cell.width for cell in column) for column in zip(*rows, strict=True)] * across
    lines = [
        [cell for row in rows[first : first + across] for cell in row]
        for first in range(0, len(rows), across)
    ]
    heights = [max(cell.height for cell in line) for line in lines]
    lefts = [_GAP + sum(widths[:column]) + _GAP * column for column in range(len(widths) + 1)]
    sheet = Image.new("RGB", (lefts[-1], _HEADING + sum(heights) + _GAP * len(heights)), "white")
    for left, width, heading in zip(lefts, widths, list(headings) * across, strict=False):
        sheet.paste(caption(heading, width), (left, 0))
    top = _HEADING
    for line, height in zip(lines, heights, strict=True):
        for left, width, cell in zip(lefts, widths, line, strict=False):
            sheet.paste(cell, (left + (width - cell.width) // 2, top + (height - cell.height) // 2))
        top += height + _GAP
    return sheet


def check_picture_path(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise UserError(f"{path} is not a picture's name. End it with one of {', '.join(_FORMATS)}.")


def save_picture(picture: Image.Image, path: Path) -> None:
    picture.save(path, _FORMATS[path.suffix.lower()], quality=92)


def data_uri(picture: Image.Image, form: str = "JPEG") -> str:
    content = io.BytesIO()
    picture.save(content, form, quality=85)
    return f"data:image/{form.lower()};base64,{base64.b64encode(content.getvalue()).decode()}"


# Dark to light, so that it also reads in grey.
_HEAT = torch.tensor([[0, 0, 10], [70, 15, 110], [185, 50, 85], [250, 140, 15], [255, 255, 175]]) / 255


def in_heat_colours(values: Tensor) -> Image.Image:
    level = values.clamp(0, 1) * (len(_HEAT) - 1)
    below = level.long().clamp(max=len(_HEAT) - 2)
    return Image.fromarray(
        from_unit_range(_HEAT[below].lerp(_HEAT[below + 1], (level - below)[..., None])).numpy()
    )


SHOWN, _KEY_WIDTH = 12, 96
# Hues a golden angle apart, so that neighbouring classes differ most. Class 0 is black.
PALETTE = [(0, 0, 0)] + [
    tuple(round(255 * part) for part in colorsys.hsv_to_rgb(0.382 * number % 1, 0.9, 1))
    for number in range(255)
]


def mask_picture(mask: Mask) -> Image.Image:
    """The indices stay as they are, and a palette makes them visible."""
    picture = Image.fromarray(mask)
    picture.putpalette([part for colour in PALETTE for part in colour])
    return picture


def _picture(pixels: Tensor) -> Image.Image:
    return as_picture(pixels, default_bands(pixels.shape[2]))


def overlay_row(pixels: Tensor, mask: Mask) -> list[Image.Image]:
    original = scaled(_picture(pixels), CELL)
    small = scaled(mask_picture(mask), CELL, original)
    opacity = Image.fromarray((np.asarray(small) % UNMARKED > 0).astype(np.uint8) * 128)
    return [original, Image.composite(small.convert("RGB"), original, opacity)]


def overlay_sheet(rows: Sequence[Sequence[Image.Image]], classes: Sequence[int]) -> Image.Image:
    """Draw the overlays, with a key to the colours below them."""
    pictures, keys = lay_out(rows, ["image", "predicted"], 3), [each for each in classes if each]
    across, height = max(pictures.width // _KEY_WIDTH, 1), caption("", 1).height
    sheet = Image.new("RGB", (pictures.width, pictures.height + height * -(-len(keys) // across)), "white")
    sheet.paste(pictures)
    for place, each in enumerate(keys):
        left, top = place % across * _KEY_WIDTH + 6, pictures.height + place // across * height
        ImageDraw.Draw(sheet).rectangle((left, top + 4, left + 14, top + 18), PALETTE[each])
        sheet.paste(caption(f"class {each}", _KEY_WIDTH - 30), (left + 16, top))
    return sheet


_MOST_IN_A_PNG = 2**26  # Pillow warns of a file not much larger


def save_mask(path: Path, head: MaskHead, mosaic: Mosaic, place: Georeference | None) -> tuple[Path, Indices]:
    """Returns the file that was written, and the pixels of each class."""
    if place is None and mosaic.width * mosaic.height <= _MOST_IN_A_PNG:
        mask_picture(mask := head.mask(mosaic)).save(path)
        return path, np.bincount(mask.ravel(), minlength=UNMARKED + 1)
    import rasterio

    pixels, path = np.zeros(UNMARKED + 1, np.int64), path.with_suffix(".tif")
    profile = {"width": mosaic.width, "height": mosaic.height, "count": 1, "dtype": "uint8"}
    profile |= {"nodata": UNMARKED, "photometric": "palette", "compress": "deflate", "bigtiff": "if_safer"}
    profile |= {"tiled": True, "blockxsize": BLOCK, "blockysize": BLOCK, **(place.profile if place else {})}
    with (
        warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning),
        rasterio.Env(GDAL_CACHEMAX=BYTES_OF_TILES),
        rasterio.open(path.absolute(), "w", driver="GTiff", **profile) as file,
    ):
        file.write_colormap(1, dict(enumerate(map(tuple, PALETTE))))
        for window, block in head.blocks(mosaic):
            pixels += np.bincount(block.ravel(), minlength=UNMARKED + 1)
            file.write(block, 1, window=rasterio.windows.Window.from_slices(*window))
    return path, pixels


_NUMBERED = re.compile(r"(\.\w+)#([0-9_]+)$")  # a frame or a box, which would be lost with the suffix


def picture_names(images: ImageSet, reserved: str = "") -> list[str]:
    """Each image's stem. Where two would clash, all get their folders' names in front."""

    def clash(names: list[str]) -> int | None:
        seen = {reserved: -1}  # in lower case, as some file systems compare them
        return next(
            (row for row, name in enumerate(names) if seen.setdefault(name.lower(), row) != row), None
        )

    paths = [_NUMBERED.sub(r"-\2\1", os.path.abspath(path)) for path in images.paths()]
    names = [f"{Path(path).stem}.png" for path in paths]
    if clash(names) is None:
        return names
    root = os.path.commonpath([os.path.dirname(path) for path in paths])
    names = ["-".join(Path(path).relative_to(root).with_suffix(".png").parts) for path in paths]
    if (row := clash(names)) is not None:
        raise UserError(f"Two pictures would be named {names[row]}. Rename {images.path(row)}.")
    log.info("Some images share a stem, so each picture's name starts with its folders.")
    return names
