"""Reading ordinary pictures through Pillow, and NumPy's arrays."""

import io
import math
import struct
from importlib.util import find_spec
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy
from PIL import ExifTags, Image

from dinocli.data.decode.raster import PAGES, Raster, Unreadable, Values, check_size, strips, upright
from dinocli.options import DecodeOptions

_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_FAULTY = "has faulty metadata. Its pixels are used as they are stored, in all such files."


def read_picture(
    file: BinaryIO, start: bytes, options: DecodeOptions, side: float, page: int | None = None
) -> Raster:
    """A JPEG may come reduced, but not below `side`."""
    try:
        return _read(file, start, options, side, page)
    except (OSError, ValueError, SyntaxError) as error:
        if start.startswith(b"\xff\xd8") and (raster := _with_end_marker(file, start, options, side)):
            return raster
        if not start.startswith(_PNG_START):
            raise
        # Pillow gives up on a bad text or profile chunk, where libpng checks only what the pixels need.
        try:
            return _read_png(file, start, options, 1, {"metadata": _FAULTY})
        except Exception:
            raise error from None


def _with_end_marker(file: BinaryIO, start: bytes, options: DecodeOptions, side: float) -> Raster | None:
    """A JPEG that lacks only its last two bytes, as some cameras write it. None if it lacks pixels too.

    libjpeg fills in missing pixels without a word. They are missing if more data would change the picture.
    """
    file.seek(0)
    content = file.read().removesuffix(b"\xff")
    try:
        closed, padded = (
            _read(io.BytesIO(content + more + b"\xff\xd9"), start, options, side, None)
            for more in (b"", bytes(range(0x55, 0x95)))
        )
    except (OSError, ValueError, SyntaxError):
        return None
    return closed if np.array_equal(closed.values, padded.values) else None


def _read(file: BinaryIO, start: bytes, options: DecodeOptions, side: float, page: int | None) -> Raster:
    with _open_heic(file) if start[4:12] in (b"ftypheic", b"ftypheix") else Image.open(file) as image:
        image.seek(page or image.tell())
        check_size(image.width, image.height, options)
        remarks = (
            {"pages": PAGES}
            if image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False)
            else {}
        )
        if image.format == "PNG" and start[24] == 16:  # Pillow would keep only the high byte of colour
            return _read_png(file, start, options, _orientation(image, remarks), remarks)
        full_width = image.width
        if not options.full_decode and math.isfinite(side):
            image.draft(None, (math.ceil(side), math.ceil(side)))
        reduced_by = full_width / image.width
        image.load()
        values = upright(_values(image), _orientation(image, remarks))
        has_alpha = image.has_transparency_data
        raster = Raster.with_alpha(values, remarks) if has_alpha else Raster(values, None, remarks)
        raster.reduced_by = reduced_by
        return raster


def _orientation(image: Image.Image, remarks: dict[str, str]) -> object:
    try:
        # The base class's method, since PNG's own decodes all the pixels first.
        exif = Image.Image.getexif(image) if image.format == "PNG" else image.getexif()
        return exif.get(ExifTags.Base.Orientation, 1)
    except Exception:  # the parser raises many kinds
        remarks["metadata"] = _FAULTY
        return 1


def _values(image: Image.Image) -> Values:
    if image.has_transparency_data:
        mode = "LA" if image.mode == "LA" else "RGBA"
    else:
        mode = {"1": "L", "L": "L", "F": "F", "I": "I"}.get(image.mode, "RGB")
    # Pillow holds a 16-bit PGM as I.
    kind = {"I": np.uint16, "F": np.float32}.get(mode, np.uint8)
    values = np.empty((image.height, image.width, len(mode)), kind)
    parts = strips(image.height, image.width)
    for rows in parts:
        strip = image.crop((0, rows.start, image.width, rows.stop)) if len(parts) > 1 else image
        values[rows] = np.atleast_3d(np.asarray(strip if strip.mode == mode else strip.convert(mode)))
    return values


def _open_heic(file: BinaryIO) -> Image.Image:
    if find_spec("pillow_heif") is None:
        raise Unreadable("HEIC needs an extra: pip install pillow-heif")
    from pillow_heif import HeifImageFile

    image: Image.Image = HeifImageFile(file)  # registering it would change Pillow for the whole process
    return image


def _read_png(
    file: BinaryIO, start: bytes, options: DecodeOptions, orientation: object, remarks: dict[str, str]
) -> Raster:
    import imagecodecs

    width, height = struct.unpack(">II", start[16:24])
    check_size(width, height, options)
    file.seek(0)
    values = upright(np.atleast_3d(imagecodecs.png_decode(file.read())), orientation)
    return Raster.with_alpha(values, remarks) if values.shape[2] in (2, 4) else Raster(values, None, remarks)


_MOST_BANDS = 32  # that are told from a side by their number alone


def read_npy(file: BinaryIO, options: DecodeOptions) -> Raster:
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.kind not in "buif":
        raise Unreadable(f"it holds values of type {dtype}, not real numbers")
    # The bands come last, as in Pillow, unless only the first axis has their number.
    fitting = [at for at in (2, 0) if len(shape) == 3 and shape[at] in (options.channels, 1)]
    few = [
        at for at in (2, 0) if len(shape) == 3 and shape[at] < min(shape[1], shape[2 - at], _MOST_BANDS + 1)
    ]
    axis = next(iter(fitting + few), None)
    if axis is None and len(shape) != 2:
        raise Unreadable(
            f"its shape is {list(shape)}, where one image has two sides, with its bands first or last"
        )
    height, width = (side for at, side in enumerate(shape) if at != axis)
    check_size(width, height, options)
    file.seek(0)
    values = npy.read_array(file, allow_pickle=False)
    values = values.astype(np.float32 if dtype.kind == "b" else dtype.newbyteorder("="), copy=False)
    return Raster(values[..., None] if axis is None else np.moveaxis(values, axis, 2))
