"""The heat maps of `anomalies`, and the folders that take a picture for each file."""

from itertools import count
from pathlib import Path

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageChops, ImageFilter
from torch import Tensor

from dinocli.data.image_set import ImageSet
from dinocli.embedding.patches import Mosaic
from dinocli.files import Output, mark_as_ours
from dinocli.reports.sheets import (
    as_picture,
    caption,
    default_bands,
    in_heat_colours,
    over_grey,
    picture_names,
)

LONGEST_MAP = 1024
_NARROWEST = 240  # which the caption needs
_OUTLINE = (0, 255, 255)
# The threshold lies at this share of the colour scale, unless a stronger mark would then saturate it.
_THRESHOLD_AT = 0.6


def heat_of(distances: Tensor, score: float, threshold: float | None) -> Image.Image:
    above_usual = (distances - 1).clamp(min=0)
    span = max(float(above_usual.max()), ((threshold or score) - 1) / _THRESHOLD_AT, 1e-3)
    return in_heat_colours(above_usual / span)


def heat_map(
    mosaic: Mosaic, score: float, threshold: float | None, mask: npt.NDArray[np.bool_] | None
) -> Image.Image:
    """The distances over the picture in grey, with the mask's outline, and the verdict in a strip below."""
    heat = heat_of(mosaic.over_preview()[0].nan_to_num(), score, threshold)
    picture = over_grey(as_picture(mosaic.preview, default_bands(mosaic.preview.shape[2])), heat)
    if mask is not None:
        inside = (
            Image.fromarray(mask)
            .convert("L")
            .resize(picture.size, Image.Resampling.BOX)
            .point(lambda value: 255 * bool(value))
        )
        picture.paste(_OUTLINE, mask=ImageChops.subtract(inside.filter(ImageFilter.MaxFilter(3)), inside))
    text = f"score {score:.2f}"
    if threshold is not None:
        text = (
            f"ANOMALOUS: {text} > {threshold:.2f}"
            if score > threshold
            else f"normal: {text} <= {threshold:.2f}"
        )
    strip = caption(text, max(picture.width, _NARROWEST))
    sheet = Image.new("RGB", (strip.width, picture.height + strip.height))
    sheet.paste(picture)
    sheet.paste(strip, (0, picture.height))
    return sheet


def unused_name(folder: Path, name: str) -> str:
    """The name of a PNG, with a number if it is taken. A mask may have been saved as a TIFF."""
    stem = Path(name).stem
    stems = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
    return next(
        f"{each}.png"
        for each in stems
        if not any((folder / f"{each}.{end}").exists() for end in ("png", "tif"))
    )


class PictureFolder:
    """Fills an output's staged folder. A stream's folder is in its place already, and is added to."""

    def __init__(self, out: Output | Path, images: ImageSet) -> None:
        self._out = out
        self._folder = out.staged if isinstance(out, Output) else out
        self._names = picture_names(images)
        if isinstance(out, Path):  # a camera may write every frame under one name
            self._names = [unused_name(out, name) for name in self._names]
        self._kept: list[str] = []

    def has(self, file: int) -> bool:
        return (self._folder / self._names[file]).exists()

    def save(self, file: int, picture: Image.Image) -> None:
        picture.save(self._folder / self._names[file])

    def keep(self, file: int) -> None:
        self._kept.append(self._names[file])

    def finish(self) -> None:
        if isinstance(self._out, Output):
            self._out.mark(self._kept)
        else:
            for name in self._kept:
                mark_as_ours(self._folder / name)
