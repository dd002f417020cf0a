"""Reading an image that NumPy saved. Nothing is unpickled."""

from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from dinocli.data.decode.raster import Raster, Unreadable, check_size
from dinocli.data.options import DecodeOptions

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
