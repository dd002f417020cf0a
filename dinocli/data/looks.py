"""Drawing each crop's look: its flips, colour changes and blur, as a row of numbers."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from dinocli.recipe.checks import used_bands
from dinocli.recipe.schedules import resolved
from dinocli.recipe.schema import Crops, Data

Looks = npt.NDArray[np.float32]
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)

# The columns of a look.
MIRROR, FLIP, TRANSPOSE, HUE_SHIFT, GREY, SOLARIZE = range(6)
BLENDS = slice(6, 24)  # six blends of (pixel, its grey, the mean grey): three before the hue, three after
KERNEL = slice(24, None)
# Bands that are not RGB add a brightness and a contrast for each, after the kernel.


def bands_without_colour(data: Data) -> int:
    """How many bands there are, or 0 for RGB."""
    return 0 if (data.channels, data.bands) == (3, None) else len(used_bands(data))


def plain_looks(crops: int, taps: int) -> Looks:
    looks = np.zeros((crops, KERNEL.start + taps), np.float32)
    looks[:, BLENDS] = np.tile([1, 0, 0], 6)
    looks[:, KERNEL.start + taps // 2] = 1
    return looks


def set_jitter(looks: Looks, order: npt.NDArray[np.int64], amounts: npt.NDArray[np.float64]) -> None:
    """`order` is [crops, 4], the operations in turn. `amounts` is [crops, 4], by operation.

    Brightness, contrast and saturation are one formula with different weights, so every order of
    the four fits the same sequence of batched operations.
    """
    crops = np.arange(len(looks))
    turn = order.argsort(axis=1)
    blends = np.tile([1.0, 0, 0], (len(looks), 6, 1))
    for operation, column in ((BRIGHTNESS, None), (CONTRAST, 2), (SATURATION, 1)):
        distance = turn[:, operation] - turn[:, HUE]
        slot = np.where(distance < 0, 3 + distance, 2 + distance)
        blends[crops, slot, 0] = amounts[:, operation]
        if column is not None:
            blends[crops, slot, column] = 1 - amounts[:, operation]
    looks[:, BLENDS] = blends.reshape(len(looks), 18)
    looks[:, HUE_SHIFT] = amounts[:, HUE]


def gaussian(sigma: npt.NDArray[np.float64], taps: int) -> npt.NDArray[np.float64]:
    kernel = np.exp(-0.5 * ((np.arange(taps) - taps // 2) / sigma[:, None]) ** 2)
    return np.asarray(kernel / kernel.sum(axis=1, keepdims=True))


def draw_looks(
    rng: np.random.Generator,
    crops: Crops,
    size: int,
    images: int,
    blur: Sequence[float],
    solarize: Sequence[float],
    bands: int = 0,
) -> Looks:
    """[images, crops, columns]. `blur` and `solarize` hold a probability for each of an image's crops."""
    count = images * len(blur)

    def happens(probability: float | Sequence[float]) -> npt.NDArray[np.bool_]:
        return (rng.random((images, len(blur))) < np.asarray(probability)).ravel()

    sigmas: tuple[float, float] = resolved(crops.blur_sigma)
    # 9 taps at the paper's largest σ; the reflected border must fit inside the crop.
    taps = 2 * min(math.ceil(2 * sigmas[1]), size - 1) + 1 if any(blur) else 1
    looks = plain_looks(count, taps)

    turns = rng.integers(4, size=count) * crops.quarter_turns
    looks[:, MIRROR] = happens(crops.horizontal_flip) ^ np.isin(turns, (1, 2))
    looks[:, FLIP] = happens(crops.vertical_flip) ^ np.isin(turns, (2, 3))
    looks[:, TRANSPOSE] = turns % 2

    jitter = crops.jitter
    strengths = np.array([jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue])
    jittered = happens(jitter.probability)[:, None]
    if not bands:
        changes = rng.uniform(-1, 1, (count, 4)) * strengths * jittered
        set_jitter(looks, rng.random((count, 4)).argsort(axis=1), changes + np.array([1, 1, 1, 0]))
        looks[:, GREY] = happens(crops.greyscale)
    looks[:, SOLARIZE] = happens(solarize)
    blurred = happens(blur)
    looks[blurred, KERNEL] = gaussian(rng.uniform(*sigmas, count), taps)[blurred]
    factors = 1 + rng.uniform(-1, 1, (count, 2 * bands)) * strengths[:2].repeat(bands) * jittered
    looks = np.concatenate([looks, factors], axis=1, dtype=np.float32)
    return looks.reshape(images, len(blur), looks.shape[1])
