"""iBOT's masks: how many patches each crop hides, and which."""

import math

import numpy as np
import numpy.typing as npt

from dinocli.data.image_set import Indices
from dinocli.model.backbone import GROUP
from dinocli.training.recipe.schema import Masks

SMALLEST_BLOCK = 4
_LOG_ASPECT = math.log(1 / 0.3)
_RECTANGLE_TRIES = 64


def _sizes_by_rank(masks: Masks, draws: npt.NDArray[np.float64], patches: int) -> Indices:
    """[images, crops]. Within each group of images the sizes fall, and `draws` place each in its stratum."""
    images, crops = draws.shape
    low, high = masks.ratio
    sizes = np.zeros(images * crops, np.int64)
    for first in range(0, images * crops, GROUP * crops):
        end = min(first + GROUP * crops, images * crops)
        masked = round(end * masks.probability) - round(first * masks.probability)
        strata = np.arange(masked)[::-1] + draws.ravel()[first : first + masked]
        shares = low + (high - low) * strata / max(masked, 1)
        sizes[first : first + masked] = np.maximum(np.round(shares * patches), 1)
    return sizes.reshape(images, crops)


def draw_mask_sizes(rng: np.random.Generator, masks: Masks, images: int, crops: int, patches: int) -> Indices:
    """[images, crops]: how many patches to mask in each crop.

    They are spread evenly over each group of images, so that every micro-batch masks nearly as many.
    """
    sizes = _sizes_by_rank(masks, rng.random((images, crops)), patches).ravel()
    groups = np.arange(len(sizes)) // (GROUP * crops)
    return sizes[np.argsort(groups + rng.random(len(sizes)))].reshape(images, crops)


def most_masked(masks: Masks, images: int, crops: int, patches: int, rows: slice) -> Indices:
    """Sizes whose sum and maximum no draw for these rows of a batch can exceed."""
    limits = _sizes_by_rank(masks, np.ones((images, crops)), patches)
    places = np.arange(rows.start, rows.stop)
    # Rows that begin within a group may have drawn its largest masks.
    in_first_group = places // GROUP == rows.start // GROUP
    return np.ravel(limits[places - in_first_group * (rows.start % GROUP)])


def draw_masks(rng: np.random.Generator, grid: int, sizes: Indices, share: slice) -> npt.NDArray[np.bool_]:
    """[images of the share, crops, patches], row by row. `sizes` are those of the whole batch.

    Each mask is a union of rectangles that covers its size, or very nearly.
    """
    is_masked = sizes[share].ravel() > 0
    first = np.count_nonzero(sizes[: share.start])
    wanted = sizes[share].ravel()[is_masked]
    draws = rng.random((np.count_nonzero(sizes), 4 * _RECTANGLE_TRIES + grid**2), np.float32)
    tries, scatter = np.split(draws[first : first + len(wanted)], [4 * _RECTANGLE_TRIES], axis=1)

    covered = np.zeros((len(wanted), grid, grid), bool)
    left = wanted.copy()
    for attempt in range(_RECTANGLE_TRIES):
        unfinished = np.flatnonzero((left > 0) & (wanted >= SMALLEST_BLOCK))
        if not len(unfinished):
            break
        blocks = _rectangles(tries[unfinished, 4 * attempt : 4 * attempt + 4], left[unfinished], grid)
        new = np.count_nonzero(blocks & ~covered[unfinished], axis=(1, 2))
        fits = new <= left[unfinished]
        covered[unfinished[fits]] |= blocks[fits]
        left[unfinished[fits]] -= new[fits]

    flat = covered.reshape(len(wanted), grid**2)
    empty = left == wanted  # no rectangle fitted, so single patches are taken
    flat[empty] = scatter[empty].argsort(axis=1) < wanted[empty, None]
    masks = np.zeros((len(is_masked), grid**2), bool)
    masks[is_masked] = flat
    return masks.reshape(*sizes[share].shape, grid**2)


def _rectangles(draws: np.ndarray, left: Indices, grid: int) -> npt.NDArray[np.bool_]:
    """[masks, grid, grid]: one of up to `left` patches for each, or none where it would be too long."""
    root = np.sqrt(SMALLEST_BLOCK + draws[:, :1] * np.maximum(left[:, None] - SMALLEST_BLOCK, 0))
    sides = np.round(root * np.exp((draws[:, 1:2] - 0.5) * [_LOG_ASPECT, -_LOG_ASPECT]))
    starts = np.floor(draws[:, 2:] * (grid - sides + 1))
    from_start = np.arange(grid) - starts[..., None]
    within = (from_start >= 0) & (from_start < (sides * (sides <= grid))[..., None])
    blocks: npt.NDArray[np.bool_] = within[:, 0, :, None] & within[:, 1, None]
    return blocks
