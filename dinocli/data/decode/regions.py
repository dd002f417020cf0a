"""Reading a part of a TIFF, at the level of its pyramid that suits."""

import math
from collections import OrderedDict
from contextlib import ExitStack
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from dinocli.data.decode import tiff
from dinocli.data.decode.raster import LEVEL_ROUNDING, Raster, Scene, Unreadable, Values, check_size
from dinocli.data.options import DecodeOptions
from dinocli.data.sources.places import Box
from dinocli.data.sources.stacks import TiffImage, load_page

_SPOTS, _SPOT = 4, 64  # a grid of small squares stands for the whole image
_APERIO_YCBCR = 33003


class TiffScene(Scene):
    """Tiles and strips are decoded when they are needed, and kept until `trim` drops them."""

    def __init__(self, opened: Any, image: TiffImage, options: DecodeOptions, stack: ExitStack) -> None:
        self._levels = [[load_page(opened, page, stack) for page in level] for level in image.levels]
        self.page, self._options = self._levels[0][0], options
        self.width, self.height, self.mpp = self.page.imagewidth, self.page.imagelength, image.mpp
        self.is_slow = not (self.page.is_tiled or self.page.is_final)
        self._segments: OrderedDict[tuple[int, int], Values] = OrderedDict()
        self._lacks_channels = image.lacks_channels
        if image.lacks_channels and options.bands:
            raise Unreadable("some of its channels are in missing files, so the others have no numbers")
        if self.page.compression == _APERIO_YCBCR:
            raise Unreadable("its colours need OpenSlide, which reads only a sound slide outside an archive")
        for page in (page for level in self._levels for page in level):
            if not page.is_final and len(page.dataoffsets) < (needed := math.prod(page.chunked)):
                raise Unreadable(
                    f"its header says {self.width:,}×{self.height:,} pixels, and it holds "
                    f"{len(page.dataoffsets):,} of the {needed:,} parts that those take"
                )
            end, size = np.add(page.dataoffsets, page.databytecounts).max(), page.parent.filehandle.size
            if end > size:
                raise Unreadable(f"it is cut off after {size:,} of at least {end:,} bytes")

    def read(self, box: Box, scale: float) -> Raster:
        raster = self.stored(box, scale)
        if self._lacks_channels:
            raster.remarks["channels"] = "names channels in files that are missing, or in an archive."
        may_have_alpha = raster.values.shape[2] == 4 or any(self.page.extrasamples[-1:])
        is_part = box != (0, 0, self.width, self.height)
        sample = self._sample if may_have_alpha and is_part else raster.values
        return tiff.as_raster(raster, sample, self.page, self._options)

    def stored(self, box: Box, scale: float) -> Raster:
        levels = (
            each for each in self._levels if each[0].imagewidth * LEVEL_ROUNDING >= self.width * min(scale, 1)
        )
        level = min(levels, key=lambda level: level[0].imagewidth)
        left, right = _at_level(box[0], box[2], self.width, level[0].imagewidth)
        top, bottom = _at_level(box[1], box[3], self.height, level[0].imagelength)
        check_size(right - left, bottom - top, self._options)
        box, gaps = (left, top, right, bottom), np.zeros((bottom - top, right - left, 1), bool)
        planes = [
            _uncompressed(page, plane, box) if page.is_final else self._decoded(page, plane, box, gaps)
            for page in level
            for plane in range(page.shaped[0])
        ]
        return Raster(planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)).mark_missing(gaps)

    def trim(self, most: int) -> None:
        while self._segments and self.held > most:
            self.held -= self._segments.popitem(last=False)[1].nbytes

    @cached_property
    def _sample(self) -> Values:
        side = min(_SPOT, self.width, self.height)
        lefts, tops = (
            np.linspace(0, full - side, _SPOTS + 2, dtype=int)[1:-1].tolist()
            for full in (self.width, self.height)
        )
        return np.concatenate(
            [self.stored((x, y, x + side, y + side), 1).values for y, x in product(tops, lefts)]
        )

    def _decoded(self, page: Any, plane: int, box: Box, gaps: Values) -> Values:
        (left, top, right, bottom), (planes, _, height, width, bands) = box, page.shaped
        tall, wide = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, width)
        check_size(wide, min(tall, height), self._options)
        first, across = plane * len(page.dataoffsets) // planes, -(-width // wide)
        values = np.zeros((bottom - top, right - left, bands), page.dtype)
        for y, x in product(range(top - top % tall, bottom, tall), range(left - left % wide, right, wide)):
            place = np.s_[max(y - top, 0) : y + tall - top, max(x - left, 0) : x + wide - left]
            if page.databytecounts[index := first + y // tall * across + x // wide]:
                part, segment = values[place], self._segment(page, index)
                part[:] = segment[max(top - y, 0) :, max(left - x, 0) :][: part.shape[0], : part.shape[1]]
            else:  # a sparse file leaves out what is empty
                gaps[place] = True
            self.trim(0 if values.shape[:2] == (height, width) else self.room)
        return values

    def _segment(self, page: Any, index: int) -> Values:
        if (place := (id(page), index)) not in self._segments:
            page.parent.filehandle.seek(page.dataoffsets[index])
            stored = page.parent.filehandle.read(page.databytecounts[index])
            self._segments[place] = page.decode(
                stored, index, jpegtables=page.jpegtables, jpegheader=page.jpegheader
            )[0][0]
            self.held += self._segments[place].nbytes
        self._segments.move_to_end(place)
        return self._segments[place]


def _uncompressed(page: Any, plane: int, box: Box) -> Values:
    """Its one strip may be the whole image."""
    (left, top, right, bottom), (_, _, height, width, bands) = box, page.shaped
    kind, file = page.dtype.newbyteorder(page.parent.byteorder), page.parent.filehandle
    values = np.empty((bottom - top, right - left, bands), kind)
    for row, part in enumerate([values] if right - left == width else values, plane * height + top):
        file.seek(page.dataoffsets[0] + (row * width + left) * bands * kind.itemsize)
        file.readinto(part.view(np.uint8).data)
    return values.astype(kind.newbyteorder("="), copy=False)


def _at_level(start: int, end: int, full: int, own: int) -> tuple[int, int]:
    first = min(round(start * own / full), own - 1)
    return first, max(round(end * own / full), first + 1)
