"""Reading a mask's file as whole numbers, and counting them."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with own_settings():
            yield
    except (OSError, ValueError, SyntaxError, LookupError, Unreadable) as error:
        raise UserError(f"Cannot read the mask {path}: {str(error).rstrip('.')}.") from error


def _page_of(path: Path, page: int) -> Values:
    import tifffile

    return tifffile.imread(path, key=page)


def marked_pages(path: Path) -> list[bool]:
    """For each page of a stack of labels, whether it marks anything. Empty for any other mask."""
    import tifffile

    if extension(path.name) not in TIFF_EXTENSIONS:
        return []
    with _reading(path), tifffile.TiffFile(path) as tiff:
        pages = [page.aspage() for page in tiff.pages]
        pages = [page for page in pages if not (page.is_reduced or page.is_mask)]
        return [bool(page.asarray().any()) for page in pages] if len(pages) > 1 else []


def is_on_a_map(path: Path) -> bool:
    import rasterio

    with suppress(OSError), own_settings(), rasterio.open(path.absolute(), driver="GTiff") as tiff:
        return bool(tiff.crs and not tiff.transform.is_identity)
    return False


class MaskFile:
    """A TIFF is read in parts, so it may be as large as a slide."""

    palette: Values | None = None  # the value of each index's colour
    is_lossy = False
    place: Georeference | None = None

    def __init__(self, path: Path, options: DecodeOptions, page: int | None = None) -> None:
        self.path = path
        self._whole = None
        with _reading(path):
            if page is not None:
                self._whole = _as_values(np.atleast_3d(_page_of(path, page)))
                self.height, self.width = self._whole.shape
            elif extension(path.name) in TIFF_EXTENSIONS:
                self._open_tiff()
            else:
                self._whole = self._decoded(options)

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
        with _reading(self.path), warnings.catch_warnings(action="ignore"):
            bands = np.moveaxis(self._tiff.read(window=((top, bottom), (left, right))), 0, 2)
            values = _as_values(bands)
            nodata = self._tiff.nodata
        # Tools tag 0 so that the background is drawn clear. Whether it was marked is for --unmarked to say.
        if nodata and (is_nodata := (bands == nodata).all(2)).any():
            return np.where(is_nodata, np.int64(NO_VALUE), values)
        return values

    def painted(self, values: Values) -> Values:
        """Where a part of a mask of one class shows that class. Its edges may be soft, or noisy."""
        if self.palette is not None and self.palette[0] == 255:  # white comes first
            values = self.palette[values]
        shades = values
        if values.max() >= COLOUR:
            shades = np.where(
                values >= COLOUR, (values[..., None] >> np.array([16, 8, 0]) & 255).max(2), values
            )
        if not self.is_lossy and len(solid := _solid(shades).keys() - {0, NO_VALUE}) > 1:
            raise UserError(
                f"{self.path} is named as the mask of one class, but it marks with {len(solid)} values. Save "
                "it in black and white."
            )
        return np.asarray(shades > (127 if self.is_lossy else max(shades.max(), 0) // 2))


class MaskUnderScene(MaskFile):
    """The part of a raster of labels that a scene covers, on that scene's own grid."""

    def __init__(
        self, path: Path, options: DecodeOptions, place: Georeference, size: tuple[int, int]
    ) -> None:
        super().__init__(path, options)
        self._own_place = self.place
        self.place = place
        self.width, self.height = size

    def read(self, box: Box) -> Values:
        from rasterio import Affine, warp

        assert self.place is not None and self._own_place is not None
        own = self._tiff
        crs = self.place.profile["crs"]
        found = np.full((box[3] - box[1], box[2] - box[0]), NO_VALUE, np.float64)

        def grid(place: Georeference, left: int, top: int) -> Affine:
            assert place.matrix is not None
            return Affine(*(place.matrix @ [[1, 0, left], [0, 1, top], [0, 0, 1]])[:2].ravel())

        with _reading(self.path):
            spots = np.stack(np.meshgrid(np.linspace(box[0], box[2], 9), np.linspace(box[1], box[3], 9)), 2)
            moved = warp.transform(crs, own.crs, *self.place.on_map(spots.reshape(-1, 2)).T)
            points = self._own_place.on_map(np.transpose(moved), backwards=True)
            ends = np.stack([points.min(0) - 1, points.max(0) + 2]).clip(0, (own.width, own.height))
            left, top, right, bottom = ends.astype(int).ravel().tolist()
            if left < right and top < bottom:
                warp.reproject(
                    super().read((left, top, right, bottom)).astype(np.float64),
                    found,
                    src_transform=grid(self._own_place, left, top),
                    src_crs=own.crs,
                    dst_transform=grid(self.place, *box[:2]),
                    dst_crs=crs,
                    init_dest_nodata=False,
                )
        return found.astype(np.int64)


def _solid(values: Values) -> dict[int, int]:
    """Counts the pixels whose eight neighbours are the same."""
    centres = values[1:-1, 1:-1]
    across = (values[:, :-2] == values[:, 1:-1]) & (values[:, 2:] == values[:, 1:-1])
    is_solid = across[:-2] & across[1:-1] & across[2:]
    is_solid &= (values[:-2, 1:-1] == centres) & (values[2:, 1:-1] == centres)
    return _counted(centres[is_solid])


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
            census.solid.update(_solid(values))
            objects = [value for value in found if value > 0]
            for value in objects[: _VALUES_TRIED - len(census.is_one_object)]:
                census.is_one_object.append(ndimage.label(values == value, np.ones((3, 3)))[1] == 1)
        return census
