"""Reading a mask: one class index for each pixel."""

from pathlib import Path

import numpy as np
import numpy.typing as npt
from PIL import Image

from dinocli.errors import UserError

UNMARKED = 255  # as in Pascal VOC, unless a set has only 0 and 255
Mask = npt.NDArray[np.uint8]


def read_mask(path: Path) -> Mask:
    """A palette's indices, or the grey values."""
    try:
        with Image.open(path) as picture:
            form, mode, values = picture.format, picture.mode, np.array(picture)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the mask {path}: {error}") from error
    if form == "JPEG":
        raise UserError(f"The mask {path} is a JPEG, whose compression invents classes. Save it as a PNG.")
    if values.ndim == 3:
        colours = values[..., : 1 if mode == "LA" else 3]
        if np.ptp(colours, axis=2).any() or (mode.endswith("A") and values[..., -1].min() < 255):
            raise UserError(
                f"The mask {path} has colours or transparency. Save it with a palette, or with each class's "
                "number as its grey value."
            )
        values = values[..., 0]
    if values.dtype.kind == "f" or values.min() < 0 or values.max() > UNMARKED:
        raise UserError(f"The mask {path} must hold whole numbers from 0 to {UNMARKED}.")
    return np.asarray(values != 0 if mode == "1" else values, np.uint8)
