"""Augmentations: their settings, their random parameters, and applying them on the training device."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.cropping import cut_crops
from dinocli.data.preprocessing import Preprocessing
from dinocli.hardware import Execution, upload
from dinocli.training.recipe.keys import Resolver, significant
from dinocli.training.recipe.schema import Jitter, Masks


@dataclass(frozen=True)
class Augmentation:
    aspect: tuple[float, float]
    horizontal_flip: float
    vertical_flip: float
    quarter_turns: bool
    jitter: Jitter
    greyscale: float
    blur_sigma: tuple[float, float]
    rotation: float  # degrees either way
    upright: float = 0
    follows_shape: bool = False

    def is_upright(self, position: Any) -> Any:
        """Whether the image at this place in a batch, or each of an array, keeps its orientation."""
        return np.floor((position + 1) * self.upright) > np.floor(position * self.upright)

    @classmethod
    def resolve(cls, resolver: Resolver, size: int, quarter_turns: bool) -> "Augmentation":
        crops = resolver.recipe.crops
        # The paper's 0.1 to 2 at 224 px, in proportion, within the bounds that the key takes.
        low, high = (max(significant(sigma * size / 224), 0.001) for sigma in (0.1, min(2, 22400 / size)))
        return cls(
            crops.aspect,
            crops.horizontal_flip,
            crops.vertical_flip,
            quarter_turns,
            crops.jitter,
            crops.greyscale,
            resolver.auto("crops.blur_sigma", crops.blur_sigma, (low, high)),
            resolver.auto("crops.rotation", crops.rotation, 45.0 * quarter_turns),
            crops.upright,
            crops.follow_shape,
        )


@dataclass(frozen=True)
class ViewSpec:
    """Crops of one size. `blur` and `solarize` hold a probability for each of an image's crops."""

    size: int
    scale: tuple[float, float]
    augmentation: Augmentation
    blur: tuple[float, ...] = (0,)
    solarize: tuple[float, ...] = (0,)
    masks: Masks | None = None
    reads_patches: bool = False  # all of them, with none masked
    reads_two_depths: bool = False  # with `reads_patches`
    small_size: int | None = None  # which replaces `size`, but for one step in `full_size_every`
    full_size_every: int = 1

    def size_at(self, step: int) -> int:
        is_small = (step + 1) % self.full_size_every > 0
        return self.small_size if self.small_size and is_small else self.size

    def at(self, step: int) -> "ViewSpec":
        size = self.size_at(step)
        return self if size == self.size else replace(self, size=size)

    def mean_over_steps(self, of_view: Callable[["ViewSpec"], float]) -> float:
        every = self.full_size_every
        return (of_view(self) + (every - 1) * of_view(self.at(0))) / every

    @property
    def count(self) -> int:
        return len(self.blur)

    @property
    def tilts(self) -> bool:
        return self.augmentation.rotation > 0 and self.augmentation.upright < 1

    @property
    def reach(self) -> float:
        """The longest side of a crop, as a share of its image's long side."""
        narrowest, widest = self.augmentation.aspect
        return min(math.sqrt(self.scale[1] * max(widest, 1 / narrowest)), 1)

    def smallest_useful_side(self) -> float:
        """The side of a square image whose smallest crop still needs no enlarging."""
        narrowest, widest = self.augmentation.aspect
        return self.size / math.sqrt(self.scale[0]) * math.sqrt(max(widest, 1 / narrowest))

    def patches_read(self, patch_size: int) -> float:
        """How many patches of a crop the loss reads, on average."""
        share = self.masks.probability * sum(self.masks.ratio) / 2 if self.masks else self.reads_patches
        return share * (self.size // patch_size) ** 2


@dataclass(frozen=True)
class BatchSpec:
    size: int  # images, over all ranks
    seed: int
    views: Mapping[str, ViewSpec]
    patch_size: int
    bands: int  # how many there are, or 0 for RGB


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
    crops = view.augmentation
    size = view.size
    blur = view.blur
    solarize = view.solarize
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
    params[crops.is_upright(np.arange(images)).repeat(len(blur)), MIRROR : TRANSPOSE + 1] = 0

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


# Every operation takes pixels [crops, channels, size, size] and its columns as [crops, n, 1, 1].
Operation = Callable[[Tensor, Tensor], Tensor]


def grey(x: Tensor) -> Tensor:
    return x[:, 0:1] * 0.2989 + x[:, 1:2] * 0.587 + x[:, 2:3] * 0.114


def blend(x: Tensor, weights: Tensor) -> Tensor:
    own, towards_grey, towards_mean = weights.split(1, dim=1)
    greys = grey(x)
    other = torch.addcmul(towards_mean * greys.mean((2, 3), keepdim=True), towards_grey, greys)
    return torch.addcmul(other, own, x).clamp_(0, 1)


def shift_hue(x: Tensor, turns: Tensor) -> Tensor:
    red, green, blue = x.split(1, dim=1)
    value = torch.maximum(torch.maximum(red, green), blue)
    chroma = value - torch.minimum(torch.minimum(red, green), blue)
    # The hue in sixths of a turn, times the chroma.
    hue = torch.where(
        value == red,
        green - blue,
        torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    )
    hue = hue / chroma.clamp_min(1e-12) + 6 * turns
    # Each channel fades with the hue's distance round the wheel from its own.
    away = (hue - torch.arange(0, 6, 2, device=x.device)[:, None, None]) / 6
    return value - chroma * ((away - away.round()).abs_() * 6 - 1).clamp_(0, 1)


def jitter_bands(x: Tensor, factors: Tensor) -> Tensor:
    brightness, contrast = factors.chunk(2, dim=1)
    x = (x * brightness).clamp_(0, 1)
    return torch.lerp(x.mean((2, 3), keepdim=True), x, contrast).clamp_(0, 1)


def blur(x: Tensor, kernel: Tensor) -> Tensor:
    taps = kernel.shape[1]
    size = x.shape[-1]
    x = F.pad(x, [taps // 2] * 4, mode="reflect")
    for axis in (-1, -2):
        total = x.narrow(axis, 0, size) * kernel[:, :1]
        for tap in range(1, taps):
            total.addcmul_(x.narrow(axis, tap, size), kernel[:, tap : tap + 1])
        x = total
    return x


def _switched(change: Callable[[Tensor], Tensor]) -> Operation:
    return lambda x, on: torch.where(on > 0, change(x), x)


def _column(index: int) -> slice:
    return slice(index, index + 1)


_BLENDS = [(blend, slice(start, start + 3)) for start in range(BLENDS.start, BLENDS.stop, 3)]
_OPERATIONS: list[tuple[Operation, slice]] = [
    (_switched(lambda x: x.flip(-1)), _column(MIRROR)),
    (_switched(lambda x: x.flip(-2)), _column(FLIP)),
    (_switched(lambda x: x.transpose(-1, -2)), _column(TRANSPOSE)),
    *_BLENDS[:3],
    (shift_hue, _column(HUE_SHIFT)),
    *_BLENDS[3:],
    (_switched(grey), _column(GREY)),
    (blur, KERNEL),
    (_switched(lambda x: torch.where(x >= 0.5, 1 - x, x)), _column(SOLARIZE)),
]


def _first_steps(x: Tensor, params: Tensor, is_rgb: bool) -> tuple[Tensor, Tensor]:
    """The crops with any changes that are made band by band; and the other columns."""
    if is_rgb:
        return x, params
    params, factors = params.tensor_split([-2 * x.shape[1]], dim=1)
    return jitter_bands(x, factors[..., None, None]), params


def augment_all(pixels: Tensor, params: Tensor, is_rgb: bool = True) -> Tensor:
    """Every operation on every crop. The shapes are static, so an accelerator can fuse it."""
    x, params = _first_steps(pixels, params, is_rgb)
    for operation, own in _OPERATIONS:
        needs_rgb = BLENDS.start <= own.start < BLENDS.stop or own.start in (HUE_SHIFT, GREY)
        if (is_rgb or not needs_rgb) and (own != KERNEL or params[:, own].shape[1] > 1):
            x = operation(x, params[:, own, None, None])
    return x


def augment_changed(pixels: Tensor, params: Tensor, is_rgb: bool = True) -> Tensor:
    """Each operation only on the crops that it changes, which saves a CPU half of the work."""
    x, params = _first_steps(pixels, params, is_rgb)
    changes = params.numpy() != identity_params(1, params[:, KERNEL].shape[1])
    for operation, own in _OPERATIONS:
        crops = torch.from_numpy(np.flatnonzero(changes[:, own].any(axis=1)))
        if len(crops):
            x.index_copy_(0, crops, operation(x.index_select(0, crops), params[crops, own, None, None]))
    return x


class Crops(NamedTuple):
    """What decides the crops of some images."""

    slots: Tensor  # [images]
    boxes: Tensor  # as `CropBoxes`
    params: Tensor  # as `AugmentParams`


class Augmenter:
    """From decoded images to a view's normalised crops, [images · crops, channels, size, size]."""

    def __init__(self, preprocessing: Preprocessing, execution: Execution) -> None:
        device = execution.hardware.device
        self._augment = augment_all if execution.fixed_shapes else augment_changed
        self._mean = torch.tensor(preprocessing.mean, device=device)[:, None, None]
        self._std = torch.tensor(preprocessing.std, device=device)[:, None, None]
        self._is_rgb = preprocessing.is_rgb
        self._apply = (
            torch.compile(self._normalised, dynamic=False)
            if execution.compiled and execution.fixed_shapes
            else self._normalised
        )

    def _normalised(
        self, images: Tensor, boxes: Tensor, params: Tensor, size: int, tilts: bool, reach: float
    ) -> Tensor:
        crops = self._augment(
            cut_crops(images, boxes, size, tilts, reach), params.flatten(0, 1), self._is_rgb
        )
        return crops.sub_(self._mean).div_(self._std)

    def __call__(self, pixels: Tensor, view: ViewSpec, crops: Crops) -> Tensor:
        """`pixels` are the slots of `DecodedBatch`."""
        slots, boxes, params = (upload(each, pixels.device) for each in crops)
        with torch.autocast("cpu" if pixels.is_meta else pixels.device.type, enabled=False):
            return self._apply(
                pixels.index_select(0, slots), boxes, params, view.size, view.tilts, view.reach
            )
