"""Drawing each crop's flips, colour changes and blur, as a row of numbers."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from dinocli.data.views.spec import ViewSpec

AugmentParams = npt.NDArray[np.float32]
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)

# The columns of that row.
MIRROR, FLIP, TRANSPOSE, HUE_SHIFT, GREY, SOLARIZE = range(6)
BLENDS = slice(6, 24)  # six blends of (pixel, its grey, the mean grey): three before the hue, three after
KERNEL = slice(24, None)
# Bands that are not RGB add a brightness and a contrast for each, after the kernel.


def identity_params(crops: int, taps: int) -> AugmentParams:
    params = np.zeros((crops, KERNEL.start + taps), np.float32)
    params[:, BLENDS] = np.tile([1, 0, 0], 6)
    params[:, KERNEL.start + taps // 2] = 1
    return params


def set_jitter(params: AugmentParams, order: npt.NDArray[np.int64], amounts: npt.NDArray[np.float64]) -> None:
    """`order` is [crops, 4], the operations in turn. `amounts` is [crops, 4], by operation.

    Brightness, contrast and saturation are one formula with different weights, so every order of
    the four fits the same sequence of batched operations.
    """
    crops = np.arange(len(params))
    turn = order.argsort(axis=1)
    blends = np.tile([1.0, 0, 0], (len(params), 6, 1))
    for operation, column in ((BRIGHTNESS, None), (CONTRAST, 2), (SATURATION, 1)):
        distance = turn[:, operation] - turn[:, HUE]
        slot = np.where(distance < 0, 3 + distance, 2 + distance)
        blends[crops, slot, 0] = amounts[:, operation]
        if column is not None:
            blends[crops, slot, column] = 1 - amounts[:, operation]
    params[:, BLENDS] = blends.reshape(len(params), 18)
    params[:, HUE_SHIFT] = amounts[:, HUE]


def gaussian(sigma: npt.NDArray[np.float64], taps: int) -> npt.NDArray[np.float64]:
    kernel = np.exp(-0.5 * ((np.arange(taps) - taps // 2) / sigma[:, None]) ** 2)
    return np.asarray(kernel / kernel.sum(axis=1, keepdims=True))


def draw_params(rng: np.random.Generator, view: ViewSpec, images: int, bands: int = 0) -> AugmentParams:
    """[images, crops, columns]. `bands` is how many there are, or 0 for RGB."""
    crops, size, blur, solarize = view.augmentation, view.size, view.blur, view.solarize
    count = images * len(blur)

    def happens(probability: float | Sequence[float]) -> npt.NDArray[np.bool_]:
        return (rng.random((images, len(blur))) < np.asarray(probability)).ravel()

    sigmas = crops.blur_sigma
    # 9 taps at the paper's largest σ; the reflected border must fit inside the crop.
    taps = 2 * min(math.ceil(2 * sigmas[1]), size - 1) + 1 if any(blur) else 1
    params = identity_params(count, taps)

    turns = rng.integers(4, size=count) * crops.quarter_turns
    params[:, MIRROR] = happens(crops.horizontal_flip) ^ np.isin(turns, (1, 2))
    params[:, FLIP] = happens(crops.vertical_flip) ^ np.isin(turns, (2, 3))
    params[:, TRANSPOSE] = turns % 2

    jitter = crops.jitter
    strengths = np.array([jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue])
    jittered = happens(jitter.probability)[:, None]
    if not bands:
        changes = rng.uniform(-1, 1, (count, 4)) * strengths * jittered
        set_jitter(params, rng.random((count, 4)).argsort(axis=1), changes + np.array([1, 1, 1, 0]))
        params[:, GREY] = happens(crops.greyscale)
    params[:, SOLARIZE] = happens(solarize)
    blurred = happens(blur)
    params[blurred, KERNEL] = gaussian(rng.uniform(*sigmas, count), taps)[blurred]
    factors = 1 + rng.uniform(-1, 1, (count, 2 * bands)) * strengths[:2].repeat(bands) * jittered
    params = np.concatenate([params, factors], axis=1, dtype=np.float32)
    return params.reshape(images, len(blur), params.shape[1])
