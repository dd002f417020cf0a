"""Small pictures of embedded rows, from their images where those can still be read."""

import hashlib
import os
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F

from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.options import DecodeOptions
from dinocli.data.sources.frames import file_in, with_frames
from dinocli.data.sources.image_set import ImageSet, ImageSetBuilder, Indices
from dinocli.data.tiles import into_tiles
from dinocli.data.views.workers import map_in_order
from dinocli.errors import UserError
from dinocli.features.embedded import Embedded
from dinocli.recipe.values import as_tuples

_SIDE, _ROWS_IN_A_TASK = 32, 256


class Thumbnail(NamedTuple):
    pixels: npt.NDArray[np.float16]  # [channels, side, side], from 0 to 255, whatever the image's shape
    digest: bytes  # of all its pixels


@dataclass(frozen=True)
class _Reader:
    images: ImageSet
    decoding: DecodeOptions

    def __call__(self, rows: Indices) -> list[Thumbnail | None]:
        return [self._read(row) for row in rows.tolist()]

    def _read(self, row: int) -> Thumbnail | None:
        if (pixels := decode(self.images, row, self.decoding, 4 * _SIDE, DecodeIssues())) is None:
            return None
        planes = pixels.permute(2, 0, 1)[None]
        if max(pixels.shape[:2]) > 16 * _SIDE:  # still in 8 bits, since it may be huge
            planes = F.interpolate(planes, [8 * _SIDE] * 2, mode="bilinear", antialias=True)
        small = F.interpolate(planes.to(torch.float32), [_SIDE] * 2, mode="bicubic", antialias=True)
        return Thumbnail(small[0].half().numpy(), hashlib.sha256(pixels.contiguous().numpy().data).digest())


def _read(images: ImageSet, rows: Indices, decoding: DecodeOptions) -> list[Thumbnail | None]:
    tasks = [rows[first : first + _ROWS_IN_A_TASK] for first in range(0, len(rows), _ROWS_IN_A_TASK)]
    workers = min(decoding.workers or 0, len(tasks) // 2)
    return [
        each for part in map_in_order(_Reader(images, decoding), tasks, workers, workers + 2) for each in part
    ]


def thumbnails(embedded: Embedded, rows: Indices) -> list[Thumbnail | None]:
    """None for an image that is not to be had. A file's paths are tried from the working folder."""
    if embedded.origin:
        return _read(embedded.origin[0], rows, embedded.origin[1])
    names, listed = list(map(embedded.name, rows.tolist())), ImageSetBuilder()
    for name in dict.fromkeys(names):
        if os.path.isfile(file_in(name)):
            listed.add(name)
    found: dict[str, Thumbnail | None] = {}
    if len(listed) and not embedded.made_with.get("bands"):
        channels = len(embedded.made_with.get("mean", "rgb"))
        ends, deep_only = (
            as_tuples(embedded.made_with.get("range")),
            embedded.made_with.get("deep_only", False),
        )
        decoding = DecodeOptions(0, range=ends, max_bad_share=1, channels=channels, deep_only=deep_only)
        try:
            images = into_tiles(
                with_frames(listed.build(), silent=True), decoding, keeps_small=True, silent=True
            )
        except UserError:  # none can be read, or not without an extra
            return [None] * len(rows)
        read = _read(images, np.arange(len(images)), decoding)
        found = {images.name(row): each for row, each in enumerate(read)}
    return list(map(found.get, names))
