"""Reading a mask's file as whole numbers, and counting them."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from dinocli.data.decode.raster import Unreadable, Values, check_size, own_settings
from dinocli.data.image_set import Box, Georeference
from dinocli.data.names import TIFF_EXTENSIONS, extension
from dinocli.errors import UserError
from dinocli.options import DecodeOptions

NO_VALUE = -1  # nodata, and anything negative
COLOUR = 2**40  # added to 0xRRGGBB. A grey stays its own number, so black is 0 however it was saved.
_BLOCK = 4096
_VALUES_TRIED = 16


def blocks_of(width: int, height: int, side: int = _BLOCK) -> Iterator[Box]:
    for top, left in product(range(0, height, side), range(0, width, side)):
        yield left, top, min(left + side, width), min(top + side, height)


def colours_as_values(rgb: Values) -> Values:
    is_grey = (rgb[..., 0] == rgb[..., 1]) & (rgb[..., 0] == rgb[..., 2])
    if is_grey.all():
        return rgb[..., 0]
    if rgb.dtype != np.uint8:
        raise Unreadable("it has several bands. Save one, with each class's number")
    return np.where(is_grey, rgb[..., 0], COLOUR + rgb.astype(np.int64) @ [2**16, 2**8, 1])


def _as_values(bands: Values) -> Values:
    """From [height, width, bands]. What is transparent is 0, and black paint is known by its opacity."""
    if bands.shape[2] > 4:
        raise Unreadable(f"it has {bands.shape[2]} bands. Save one, with each class's number")
    values = colours_as_values(bands[..., :3]) if bands.shape[2] > 2 else bands[..., 0]
    if bands.shape[2] in (2, 4) and not 0 < (alpha := bands[..., -1]).min() == alpha.max():
        painted = alpha > alpha.max() / 8
        is_thick = alpha > alpha.max() / 2
        values = np.where(painted, values, 0) if values[painted].any() else is_thick.astype(np.uint8) * 255
    if values.dtype.kind == "f":
        is_there = np.abs(values) < 2**32
        values = np.where(is_there, values, NO_VALUE)
        if np.mean(values == 0.5) > 0.01 or ((values != values.round()).any() and values.max() > 1):
            raise Unreadable("it holds fractions that are no soft edge. Save each class's number")
        return values.round().astype(np.int64).clip(min=NO_VALUE)
    return values if values.dtype == np.uint8 else values.astype(np.int64).clip(min=NO_VALUE)


class MaskFile:
    """A TIFF is read in parts, so it may be as large as a slide."""

    palette: Values | None = None  # the value of each index's colour
    is_lossy = False
    place: Georeference | None = None

    def __init__(self, path: Path, options: DecodeOptions) -> None:
        self.path = path
        self._whole = None
        with self._reading():
            if extension(path.name) in TIFF_EXTENSIONS:
                self._open_tiff()
            else:
                self._whole = self._decoded(options)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with own_settings():
                yield
        except (OSError, ValueError, SyntaxError, Unreadable) as error:
            raise UserError(f"Cannot read the mask {self.path}: {str(error).rstrip('.')}.") from error

    def _open_tiff(self) -> None:
        import rasterio

        self._tiff = tiff = rasterio.open(self.path.absolute(), driver="GTiff")
        if tiff.subdatasets or (tiff.count in (2, 4) and tiff.colorinterp[-1].name != "alpha"):
            raise Unreadable("it has several pages or bands. Save one, with each class's number")
        self.width = tiff.width
        self.height = tiff.height
        self.is_lossy = tiff.profile.get("compress") == "jpeg"
        self.place = Georeference.of(tiff)
        if tiff.colorinterp[0].name == "palette" and tiff.tags(1, ns="IMAGE_STRUCTURE").get("NBITS") is None:
            self.palette = colours_as_values(np.array(list(tiff.colormap(1).values()), np.uint8)[:, :3])

    def _decoded(self, options: DecodeOptions) -> Values:
        with Image.open(self.path) as stored:
            check_size(*stored.size, options)
            # Pillow stretches greys of two and four bits to 255.
            stretch = {"L;2": 85, "L;4": 17}.get(str(stored.tile[0].args) if stored.tile else "", 1)
            self.is_lossy = stored.format in ("JPEG", "MPO")
            picture = ImageOps.exif_transpose(stored)
        self.width, self.height = picture.size
        if picture.mode == "P" and picture.info.get("transparency", 0) not in (0, 255):
            clear = picture.convert("RGBA")
            if set(np.asarray(picture)[np.asarray(clear)[..., 3] == 0].tolist()) - {0, 255}:
                picture = clear  # the background has another index than 0
        if picture.mode == "P":
            colours = np.resize(np.array(picture.getpalette(), np.uint8), (256, 3))
            self.palette = colours_as_values(colours)
        if picture.mode in ("CMYK", "YCbCr"):
            picture = picture.convert("RGB")
        values = np.atleast_3d(np.asarray(picture))
        return _as_values((values != 0).astype(np.uint8) if picture.mode == "1" else values // stretch)

    def read(self, box: Box) -> Values:
        left, top, right, bottom = box
        if self._whole is not None:
            return self._whole[top:bottom, left:right]
        with self._reading(), warnings.catch_warnings(action="ignore"):
            bands = np.moveaxis(self._tiff.read(window=((top, bottom), (left, right))), 0, 2)
            values = _as_values(bands)
            nodata = self._tiff.nodata
        # Tools tag 0 so that the background is drawn clear. Whether it was marked is for --unmarked to say.
        if nodata and (is_nodata := (bands == nodata).all(2)).any():
            return np.where(is_nodata, np.int64(NO_VALUE), values)
        return values


def _counted(values: Values) -> dict[int, int]:
    if values.dtype == np.uint8:
        return {value: count for value, count in enumerate(np.bincount(values.ravel()).tolist()) if count}
    return dict(zip(*(each.tolist() for each in np.unique(values, return_counts=True)), strict=True))


@dataclass
class MaskHistogram:
    """What one file holds."""

    palette: Values | None
    is_lossy: bool
    pixels: Counter[int] = field(default_factory=Counter)
    solid: Counter[int] = field(default_factory=Counter)  # pixels whose eight neighbours are the same
    is_one_object: list[bool] = field(default_factory=list)  # for some of the values

    @classmethod
    def of(cls, file: MaskFile) -> "MaskHistogram":
        from scipy import ndimage

        census = cls(file.palette, file.is_lossy)
        for values in map(file.read, blocks_of(file.width, file.height)):
            census.pixels.update(found := _counted(values))
            centres = values[1:-1, 1:-1]
            across = (values[:, :-2] == values[:, 1:-1]) & (values[:, 2:] == values[:, 1:-1])
            is_solid = across[:-2] & across[1:-1] & across[2:]
            is_solid &= (values[:-2, 1:-1] == centres) & (values[2:, 1:-1] == centres)
            census.solid.update(_counted(centres[is_solid]))
            objects = [value for value in found if value > 0]
            for value in objects[: _VALUES_TRIED - len(census.is_one_object)]:
                census.is_one_object.append(ndimage.label(values == value, np.ones((3, 3)))[1] == 1)
        return census
