"""Where a crop is cut, and its resizing. Workers do this, in uint8."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.views.spec import ViewSpec

_TRIES = 10
# A crop's uniform draws: area and aspect for each try, then top and left.
DRAWS = 2 * _TRIES + 2


def resize(image: Tensor, height: int, width: int, mode: str = "bicubic") -> Tensor:
    """[height, width, channels] uint8. Torch's bicubic is fastest in this layout, and matches Pillow's."""
    batch = image[None].permute(0, 3, 1, 2)
    return F.interpolate(batch, (height, width), mode=mode, antialias=True)[0].permute(1, 2, 0)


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


def tilted_crop(image: Tensor, box: tuple[int, int, int, int], degrees: float, size: int) -> Tensor:
    """The box, turned about its centre. Beyond the image's edge it shows the image's mirror."""
    top, left, rows, columns = box
    down, across, reach = top + rows / 2, left + columns / 2, math.hypot(rows, columns) / 2
    top, left = max(0, math.floor(down - reach)), max(0, math.floor(across - reach))
    near = image[top : math.ceil(down + reach), left : math.ceil(across + reach)]
    height, width, _ = near.shape
    if (shrink := size / math.sqrt(rows * columns)) < 1:  # sampling alone would alias
        near = resize(near, math.ceil(height * shrink), math.ceil(width * shrink))
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    transform = [
        [cos * columns / width, -sin * rows / width, 2 * (across - left) / width - 1],
        [sin * columns / height, cos * rows / height, 2 * (down - top) / height - 1],
    ]
    grid = F.affine_grid(torch.tensor([transform]), [1, 1, size, size], align_corners=False)
    crop = F.grid_sample(near.permute(2, 0, 1)[None].float(), grid, "bicubic", "reflection", False)
    return crop[0].permute(1, 2, 0).round_().clamp_(0, 255).byte()


def cut_crops(
    image: Tensor, draws: npt.NDArray[np.float64], view: ViewSpec, rng: np.random.Generator, out: Tensor
) -> None:
    """Fill `out`, [crops, size, size, channels], with one crop for each row of `draws`."""
    size, most = view.size, view.augmentation.rotation
    for index, row in enumerate(draws.tolist()):
        top, left, rows, columns = box = crop_box(
            row, image.shape[0], image.shape[1], view.scale, view.augmentation.aspect
        )
        if most:
            out[index] = tilted_crop(image, box, rng.uniform(-most, most), size)
        else:
            out[index] = resize(image[top : top + rows, left : left + columns], size, size)


def smallest_useful_side(view: ViewSpec) -> float:
    """The side of a square image whose smallest crop still needs no enlarging."""
    narrowest, widest = view.augmentation.aspect
    return view.size / math.sqrt(view.scale[0]) * math.sqrt(max(widest, 1 / narrowest))
