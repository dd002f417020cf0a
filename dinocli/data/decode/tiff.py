"""Reading TIFFs through tifffile, of GeoTIFFs through rasterio, and of slides through OpenSlide."""

import math
import re
from collections import OrderedDict
from contextlib import ExitStack
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dinocli.data.decode.raster import (
    BYTES_OF_TILES,
    LEVEL_ROUNDING,
    WHITE,
    Raster,
    Scene,
    Unreadable,
    Values,
    check_size,
    full_scale,
    thinned,
)
from dinocli.data.image_set import Box, Georeference
from dinocli.data.stacks import TiffImage, first_pages, load_page, path_of
from dinocli.options import DecodeOptions

STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
GDAL_NODATA = 42113
_WHITE_IS_ZERO = 0
_BLACK_IS_ZERO = 1
_RGB = 2
_PALETTE = 3
_YCBCR = 6
_UNSPECIFIED = 0
_PREMULTIPLIED = 1
_JPEG = 7


def has_plain_values(page: Any) -> bool:
    """The others, such as CMYK, are left to Pillow."""
    is_plain = (
        page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE) and page.bitspersample >= 8
    )
    return is_plain or (page.photometric, page.compression, page.planarconfig) == (_YCBCR, _JPEG, 1)


def as_raster(raster: Raster, sample: Values, page: Any, options: DecodeOptions) -> Raster:
    """Interpret stored values. `sample` stands for the whole image, so that its parts are read alike."""
    if raster.values.dtype.kind == "c":
        raise Unreadable("it holds complex numbers; save their magnitude")
    if GDAL_NODATA in page.tags:
        _mark_nodata(raster, str(page.tags.valueof(GDAL_NODATA)))
    elif raster.missing is not None and page.photometric in (_RGB, _YCBCR) and not page.is_geotiff:
        raster.shade = WHITE  # scanners leave out the tiles of bare glass
    is_palette = page.photometric == _PALETTE or (page.is_geotiff and page.colormap is not None)
    if is_palette and raster.values.shape[2] == 1:
        raster.values = (page.colormap.T >> 8).astype(np.uint8)[raster.values[..., 0]]
        return raster
    bits = (
        re.search(r'SignificantBits="(\d\d?)"', page.parent.ome_metadata or "")
        if page.bitspersample > 8
        else None
    )
    top = (
        np.max(page.tags.valueof("MaxSampleValue", 0))
        or 2 ** int(bits[1] if bits else page.bitspersample) - 1
    )
    raster.stated_top = int(top) if top < full_scale(raster.values) else None
    raster.white_is_zero = page.photometric == _WHITE_IS_ZERO
    _split_off_last_band(raster, sample, page, options)
    return raster


def _mark_nodata(raster: Raster, text: str) -> None:
    try:
        raster.mark_missing(raster.values.astype(np.float32) == np.float32(text.replace(",", ".")))
    except ValueError:
        raster.remarks["nodata"] = f"has the nodata value {text[:20]!r}, which is no number and is not used."


def _split_off_last_band(raster: Raster, sample: Values, page: Any, options: DecodeOptions) -> None:
    """Writers mark a fourth band as alpha by default, and OpenCV marks real alpha as nothing."""
    values = raster.values
    extra = tuple(page.extrasamples)
    bands = values.shape[2]
    may_be_alpha = (page.photometric == _RGB and bands == 4) or any(extra[-1:])
    if not may_be_alpha or bands in (options.channels, *(options.bands or ())):
        return
    last = thinned(sample[..., -1])
    top = full_scale(values)
    # Alpha is opaque over most of what it shows, or else equally clear all over. GDAL's is 255 in any type.
    is_graded = (
        last.min() < last.max() and np.mean(last[last > 0] < top) > 0.5 and _PREMULTIPLIED not in extra
    )
    is_faint = values.dtype.itemsize > 1 and (0 < last.max() < top / 2 or last.max() > top)
    is_gdals = top != WHITE and np.unique(last[last > 0]).tolist() == [WHITE]
    is_data = extra == (_UNSPECIFIED,) or ((is_faint or is_graded) and not is_gdals)
    if is_data and bands != 4:
        return
    raster.values = values[..., :-1]
    raster.missing = None if raster.missing is None else raster.missing[..., : bands - 1]
    if not is_data:
        raster.alpha = values[..., -1:].astype(np.uint8) if is_gdals else values[..., -1:]
        raster.is_premultiplied = _PREMULTIPLIED in extra
    elif not options.bands:
        raster.remarks["band"] = (
            f"has a last band that holds data, not transparency. It is left out: --bands {bands},1,2 "
            f"would take it, and a recipe's data.channels={bands} trains on all."
        )


# A grid of small squares stands for the whole image.
_SPOTS = 4
_SPOT = 64
_APERIO_YCBCR = 33003


class TiffScene(Scene):
    """Tiles and strips are decoded when they are needed, and kept until `trim` drops them."""

    def __init__(self, opened: Any, image: TiffImage, options: DecodeOptions, stack: ExitStack) -> None:
        self._levels = [[load_page(opened, page, stack) for page in level] for level in image.levels]
        self.page = self._levels[0][0]
        self._options = options
        self.width = self.page.imagewidth
        self.height = self.page.imagelength
        self.mpp = image.mpp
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
            end = np.add(page.dataoffsets, page.databytecounts).max()
            size = page.parent.filehandle.size
            if end > size:
                raise Unreadable(f"it is cut off after {size:,} of at least {end:,} bytes")

    def read(self, box: Box, scale: float) -> Raster:
        raster = self.stored(box, scale)
        if self._lacks_channels:
            raster.remarks["channels"] = "names channels in files that are missing, or in an archive."
        may_have_alpha = raster.values.shape[2] == 4 or any(self.page.extrasamples[-1:])
        is_part = box != (0, 0, self.width, self.height)
        sample = self._sample if may_have_alpha and is_part else raster.values
        return as_raster(raster, sample, self.page, self._options)

    def stored(self, box: Box, scale: float) -> Raster:
        levels = (
            each for each in self._levels if each[0].imagewidth * LEVEL_ROUNDING >= self.width * min(scale, 1)
        )
        level = min(levels, key=lambda level: level[0].imagewidth)
        left, right = _at_level(box[0], box[2], self.width, level[0].imagewidth)
        top, bottom = _at_level(box[1], box[3], self.height, level[0].imagelength)
        check_size(right - left, bottom - top, self._options)
        box = (left, top, right, bottom)
        gaps = np.zeros((bottom - top, right - left, 1), bool)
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
        (left, top, right, bottom) = box
        (planes, _, height, width, bands) = page.shaped
        tall, wide = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, width)
        check_size(wide, min(tall, height), self._options)
        first = plane * len(page.dataoffsets) // planes
        across = -(-width // wide)
        values = np.zeros((bottom - top, right - left, bands), page.dtype)
        for y, x in product(range(top - top % tall, bottom, tall), range(left - left % wide, right, wide)):
            place = np.s_[max(y - top, 0) : y + tall - top, max(x - left, 0) : x + wide - left]
            if page.databytecounts[index := first + y // tall * across + x // wide]:
                part = values[place]
                segment = self._segment(page, index)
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
    (left, top, right, bottom) = box
    (_, _, height, width, bands) = page.shaped
    kind = page.dtype.newbyteorder(page.parent.byteorder)
    file = page.parent.filehandle
    values = np.empty((bottom - top, right - left, bands), kind)
    for row, part in enumerate([values] if right - left == width else values, plane * height + top):
        file.seek(page.dataoffsets[0] + (row * width + left) * bands * kind.itemsize)
        file.readinto(part.view(np.uint8).data)
    return values.astype(kind.newbyteorder("="), copy=False)


def _at_level(start: int, end: int, full: int, own: int) -> tuple[int, int]:
    first = min(round(start * own / full), own - 1)
    return first, max(round(end * own / full), first + 1)


_GEO_TAGS = {33550, 33922, 34264, 34735, 50844, GDAL_NODATA}  # scale, tie points, matrix, keys and RPCs
_LERC = 34887


def is_gdals(tiff: Any) -> bool:
    page, *rest = first_pages(tiff)
    has_mask = any(each.is_mask for each in rest)
    return has_mask or page.compression == _LERC or not _GEO_TAGS.isdisjoint(page.tags.keys())


class GeoScene(TiffScene):
    def __init__(
        self, file: BinaryIO, tiff: Any, image: TiffImage, options: DecodeOptions, stack: ExitStack
    ) -> None:
        """GDAL sees only the first page, and lacks a few codecs. Other pixels are read as any TIFF's."""
        import rasterio

        super().__init__(tiff, image, options, stack)
        file.seek(0)
        try:
            with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN=True):  # a folder may hold a million files
                source = Path(path) if (path := path_of(file)) else file
                self._dataset = stack.enter_context(rasterio.open(source, driver="GTiff"))
                self._overviews = [1, *self._dataset.overviews(1)]
                self.georeference = Georeference.of(self._dataset)
        except rasterio.RasterioIOError:
            self._overviews = []
        if [page.number for page in image.levels[0]] != [0] or image.in_series:
            self._overviews = []
        self.mpp = None

    def stored(self, box: Box, scale: float) -> Raster:
        import rasterio

        if not self._overviews:
            return super().stored(box, scale)
        factor = max(each for each in self._overviews if each == 1 or each * scale <= LEVEL_ROUNDING)
        width, height = (max(round(side / factor), 1) for side in (box[2] - box[0], box[3] - box[1]))
        check_size(width, height, self._options)
        part = {"window": ((box[1], box[3]), (box[0], box[2])), "out_shape": (height, width)}
        with rasterio.Env(GDAL_CACHEMAX=self.room):
            raster = Raster(np.moveaxis(self._dataset.read(**part), 0, 2))
            if self._dataset.mask_flag_enums[0] == [rasterio.enums.MaskFlags.per_dataset]:
                raster.mark_missing(self._dataset.read_masks(1, **part)[..., None] == 0)
        return raster


@cache
def _shared_cache() -> Any:
    import openslide

    return openslide.OpenSlideCache(BYTES_OF_TILES)


class SlideScene(Scene):
    dust = 0.0005  # 5 × 5 px in a tile of 224, which at 20× is less than a nucleus

    def __init__(self, path: str, options: DecodeOptions) -> None:
        self._path = path
        self._options = options
        self._open()
        self.width, self.height = self._slide.dimensions
        self.mpp = max(float(self._slide.properties.get("openslide.mpp-x", 0)), 0) or None
        self.mpp_down = max(float(self._slide.properties.get("openslide.mpp-y", 0)), 0) or None
        x, y = (int(self._slide.properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
        self.origin = x, y

    @classmethod
    def of(cls, path: str, options: DecodeOptions) -> "SlideScene | None":
        """Open only a vendor's format, since OpenSlide would cut other TIFFs down to 8-bit RGB."""
        import openslide

        try:
            is_slide = openslide.OpenSlide.detect_format(path) not in (None, "generic-tiff")
            return cls(path, options) if is_slide else None
        except openslide.OpenSlideError:  # it may still be a sound TIFF
            return None

    def _open(self) -> None:
        import openslide

        self._slide = openslide.OpenSlide(self._path)
        self._slide.set_cache(_shared_cache())

    def read(self, box: Box, scale: float) -> Raster:
        level = self._slide.get_best_level_for_downsample(LEVEL_ROUNDING / scale)
        width, height = (
            math.ceil(side / self._slide.level_downsamples[level])
            for side in (box[2] - box[0], box[3] - box[1])
        )
        check_size(width, height, self._options)
        try:
            values = np.asarray(self._slide.read_region(box[:2], level, (width, height)))
        except Exception:
            self._open()  # after one damaged tile, OpenSlide would refuse all others
            raise
        is_opaque = values[..., 3].min() == 255
        return Raster(values[..., :3]) if is_opaque else Raster.with_alpha(values, {})
