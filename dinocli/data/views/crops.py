"""Where a crop is cut, and its resizing. Workers do this, in uint8."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.views.spec import ViewSpec

_TRIES = 10
# A crop's uniform draws: area and aspect for each try, then top and left.
DRAWS = 2 * _TRIES + 2


def resize(image: Tensor, height: int, width: int) -> Tensor:
    """[height, width, channels] uint8. Torch's bicubic is fastest in this layout, and matches Pillow's."""
    batch = image[None].permute(0, 3, 1, 2)
    return F.interpolate(batch, (height, width), mode="bicubic", antialias=True)[0].permute(1, 2, 0)


def crop_box(
    draws: Sequence[float], height: int, width: int, scale: tuple[float, float], aspect: tuple[float, float]
) -> tuple[int, int, int, int]:
    """Top, left, height and width."""
    for attempt in range(_TRIES):
        area = height * width * (scale[0] + (scale[1] - scale[0]) * draws[2 * attempt])
        ratio = aspect[0] * (aspect[1] / aspect[0]) ** draws[2 * attempt + 1]
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            break
    else:  # a very long or very small image: the largest box of an allowed shape
        rows = max(1, min(height, round(width / aspect[0])))
        columns = max(1, min(width, round(height * aspect[1])))
    down, across = draws[2 * _TRIES], draws[2 * _TRIES + 1]
    return int(down * (height - rows + 1)), int(across * (width - columns + 1)), rows, columns


def cut_crops(
    image: Tensor,
    draws: npt.NDArray[np.float64],
    scale: tuple[float, float],
    aspect: tuple[float, float],
    out: Tensor,
) -> None:
    """Fill `out`, [crops, size, size, channels], with one crop for each row of `draws`."""
    size = out.shape[1]
    for index, row in enumerate(draws.tolist()):
        top, left, rows, columns = crop_box(row, image.shape[0], image.shape[1], scale, aspect)
        out[index] = resize(image[top : top + rows, left : left + columns], size, size)


def smallest_useful_side(view: ViewSpec) -> float:
    """The side of a square image whose smallest crop still needs no enlarging."""
    narrowest, widest = view.augmentation.aspect
    return view.size / math.sqrt(view.scale[0]) * math.sqrt(max(widest, 1 / narrowest))
