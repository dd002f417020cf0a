"""Reading a part of a TIFF, at the level of its pyramid that suits."""

import math
from collections import OrderedDict
from itertools import product
from typing import Any, BinaryIO

import numpy as np

from dinocli.data.decode import tiff
from dinocli.data.decode.geotiff import Georeference
from dinocli.data.decode.options import DecodeOptions
from dinocli.data.decode.raster import Raster, Unreadable, Values, check_size
from dinocli.data.sources.places import Box

_ROUNDING = 1.02  # a level's sides are whole numbers, so a quarter is seldom exactly that
_SPOTS, _SPOT = 4, 64  # a grid of small squares stands for the whole image


class TiffScene:
    """Tiles and strips are decoded when they are needed, and kept until `trim` drops them."""

    def __init__(self, file: BinaryIO, options: DecodeOptions) -> None:
        import tifffile

        opened: Any = tifffile.TiffFile(file, name="image")
        series, has_others = tiff.main_series(opened)
        self._page, self._file, self._options = series.keyframe, opened.filehandle, options
        self.width: int = self._page.imagewidth
        self.height: int = self._page.imagelength
        is_upright = self._page.tags.valueof("Orientation", 1) == 1
        self.georeference = Georeference.of(self._page) if is_upright else None
        self.is_slow = not (self._page.is_tiled or self._page.is_final)
        self.held = 0  # bytes
        self._segments: OrderedDict[tuple[int, int], Values] = OrderedDict()
        self._sample: Values | None = None
        self._levels: list[list[Any]] = []  # each with its bands' pages
        pages = tiff.band_pages(series, options)
        is_plain = tiff.has_plain_values(self._page) or tiff.decodes_to_rgb(self._page)
        if pages and is_plain and is_upright:
            self._remarks = tiff.remarks_on_pages(series, len(pages), has_others)
            self._levels = [[level[at] for at in pages] for level in series.levels]
        # OME-TIFF may keep its bands in other files.
        if any(page is None or page.parent is not opened for level in self._levels for page in level):
            self._levels = []

    @property
    def has_regions(self) -> bool:
        return bool(self._levels)

    def check_whole(self) -> None:
        for page in (page for level in self._levels for page in level):
            if not page.keyframe.is_final and len(page.dataoffsets) < (
                needed := math.prod(page.keyframe.chunked)
            ):
                raise Unreadable(
                    f"its header says {self.width:,}×{self.height:,} pixels, and it holds "
                    f"{len(page.dataoffsets):,} of the {needed:,} parts that those take"
                )
            ends = np.add(page.dataoffsets, page.databytecounts, dtype=np.int64)
            if (end := int(ends.max())) > self._file.size:
                raise Unreadable(f"it is cut off after {self._file.size:,} of at least {end:,} bytes")

    def read(self, box: Box, scale: float) -> Raster:
        """At `scale` or finer, where the file has such a level."""
        fine_enough = [
            level for level in self._levels if level[0].keyframe.imagewidth * _ROUNDING >= self.width * scale
        ]
        level = min(fine_enough, key=lambda level: level[0].keyframe.imagewidth)
        page = level[0].keyframe
        left, right = _at_level(box[0], box[2], self.width, page.imagewidth)
        top, bottom = _at_level(box[1], box[3], self.height, page.imagelength)
        check_size(right - left, bottom - top, self._options)
        values = self._values(level, (left, top, right, bottom))
        may_have_alpha = values.shape[2] in (2, 4) or len(self._page.extrasamples) == 1
        sample = self._sampled() if may_have_alpha else values
        return tiff.as_raster(values, sample, self._page, self._options, dict(self._remarks))

    def trim(self, most: int) -> None:
        while self._segments and self.held > most:
            self.held -= self._segments.popitem(last=False)[1].nbytes

    def _sampled(self) -> Values:
        if self._sample is None:
            side = min(_SPOT, self.width, self.height)
            lefts, tops = (
                np.linspace(0, full - side, _SPOTS + 2).astype(int).tolist()[1:-1]
                for full in (self.width, self.height)
            )
            boxes = [(left, top, left + side, top + side) for top, left in product(tops, lefts)]
            self._sample = np.concatenate([self._values(self._levels[0], box) for box in boxes])
        return self._sample

    def _values(self, level: list[Any], box: Box) -> Values:
        planes = [
            (self._stored if page.keyframe.is_final else self._decoded)(page, plane, box)
            for page in level
            for plane in range(page.keyframe.shaped[0])
        ]
        return planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)

    def _stored(self, page: Any, plane: int, box: Box) -> Values:
        """Uncompressed pixels, whose one strip may be the whole image."""
        (left, top, right, bottom), (_, depth, height, width, bands) = box, page.keyframe.shaped
        kind = page.keyframe.dtype.newbyteorder(page.parent.byteorder)
        values = np.empty((bottom - top, right - left, bands), kind)
        for row, line in enumerate(values, plane * depth * height + top):
            self._file.seek(page.dataoffsets[0] + (row * width + left) * bands * kind.itemsize)
            line[:] = np.frombuffer(self._file.read(line.nbytes), kind).reshape(line.shape)
        return values.astype(kind.newbyteorder("="), copy=False)

    def _decoded(self, page: Any, plane: int, box: Box) -> Values:
        (left, top, right, bottom), key = box, page.keyframe
        planes, _, height, width, bands = key.shaped
        tall, wide = (key.tilelength, key.tilewidth) if key.is_tiled else (key.rowsperstrip, width)
        check_size(wide, min(tall, height), self._options)
        first, across = plane * len(page.dataoffsets) // planes, -(-width // wide)
        values = np.empty((bottom - top, right - left, bands), key.dtype)
        for y, x in product(range(top - top % tall, bottom, tall), range(left - left % wide, right, wide)):
            part = values[max(y - top, 0) : y + tall - top, max(x - left, 0) : x + wide - left]
            segment = self._segment(page, first + y // tall * across + x // wide)
            if segment is None:  # a sparse file leaves out what is empty
                part[:] = np.array(tiff.nodata_of(self._page, {}) or 0).astype(key.dtype)
            else:
                part[:] = segment[max(top - y, 0) :, max(left - x, 0) :][: part.shape[0], : part.shape[1]]
        return values

    def _segment(self, page: Any, index: int) -> Values | None:
        if not (page.dataoffsets[index] and page.databytecounts[index]):
            return None
        place = page.offset, index
        if place not in self._segments:
            self._file.seek(page.dataoffsets[index])
            stored, key = self._file.read(page.databytecounts[index]), page.keyframe
            segment = key.decode(stored, index, jpegtables=page.jpegtables, jpegheader=key.jpegheader)[0][0]
            self._segments[place] = segment
            self.held += segment.nbytes
        self._segments.move_to_end(place)
        return self._segments[place]


def _at_level(start: int, end: int, full: int, own: int) -> tuple[int, int]:
    first = min(round(start * own / full), own - 1)
    return first, max(round(end * own / full), first + 1)
