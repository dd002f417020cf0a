"""Laying pictures out in sheets and pages, and naming and saving them."""

import base64
import io
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import jinja2
import torch
from markupsafe import Markup
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from dinocli.data.image_set import ImageSet
from dinocli.errors import UserError, counted, log

CELL = 256
_GAP = 6
_HEADING = 24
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
    draw = ImageDraw.Draw(strip)
    font = ImageFont.load_default(14)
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


def _printable(value: object) -> object:
    """Control characters and undecodable bytes as escapes. Jinja escapes the HTML after this."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return re.sub(r"[\x00-\x09\x0b-\x1f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], value)


def template(name: str, **filters: Callable[..., str]) -> jinja2.Template:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("dinocli", "reports"),
        autoescape=True,
        finalize=_printable,
        trim_blocks=True,
    )
    pages.filters.update(filters, thousands="{:,}".format, counted=counted)
    return pages.get_template(name)


# Dark to light, so that it also reads in grey.
_HEAT = torch.tensor([[0, 0, 10], [70, 15, 110], [185, 50, 85], [250, 140, 15], [255, 255, 175]]) / 255


def in_heat_colours(values: Tensor) -> Image.Image:
    level = values.clamp(0, 1) * (len(_HEAT) - 1)
    below = level.long().clamp(max=len(_HEAT) - 2)
    return Image.fromarray(
        from_unit_range(_HEAT[below].lerp(_HEAT[below + 1], (level - below)[..., None])).numpy()
    )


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


def over_grey(picture: Image.Image, heat: Image.Image) -> Image.Image:
    heat = heat.resize(picture.size, Image.Resampling.BILINEAR)
    return Image.blend(picture.convert("L").convert("RGB"), heat, 0.55)
