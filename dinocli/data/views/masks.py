"""Block masks for iBOT."""

import math

import numpy as np
import numpy.typing as npt

from dinocli.recipe.schema import Masks

SMALLEST_BLOCK = 4
_LOG_ASPECT = math.log(1 / 0.3)
_TRIES = 64


def draw_mask_sizes(
    rng: np.random.Generator, masks: Masks, images: int, crops: int, patches: int
) -> npt.NDArray[np.int64]:
    """[images, crops]: how many patches to mask in each crop, spread evenly over the batch."""
    masked = round(crops * images * masks.probability)
    low, high = masks.ratio
    shares = low + (high - low) * (np.arange(masked) + rng.random(masked)) / max(masked, 1)
    sizes = np.zeros(crops * images, np.int64)
    sizes[:masked] = np.maximum(np.round(shares * patches), 1)
    return rng.permutation(sizes).reshape(images, crops)


def draw_mask(rng: np.random.Generator, grid: int, size: int) -> npt.NDArray[np.bool_]:
    """A union of rectangles that covers `size` patches, or very nearly, flattened row by row."""
    mask = np.zeros((grid, grid), bool)
    left = size
    for area, aspect, down, across in rng.random((_TRIES, 4)).tolist() if size >= SMALLEST_BLOCK else ():
        area = SMALLEST_BLOCK + area * max(left - SMALLEST_BLOCK, 0)
        stretch = math.exp((aspect - 0.5) * _LOG_ASPECT)
        height, width = round(math.sqrt(area) * stretch), round(math.sqrt(area) / stretch)
        if height > grid or width > grid:
            continue
        top, start = int(down * (grid - height + 1)), int(across * (grid - width + 1))
        block = mask[top : top + height, start : start + width]
        new = block.size - np.count_nonzero(block)
        if new <= left:
            block[:] = True
            left -= int(new)
        if left == 0:
            break
    flat = mask.ravel()
    if left == size:
        flat[rng.choice(grid * grid, size, replace=False)] = True
    return flat
