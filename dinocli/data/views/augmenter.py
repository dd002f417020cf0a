"""Applying flips, colour changes and blur to a batch of uint8 crops, on the training device."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.views import augment_params as columns
from dinocli.data.views.augment_params import AugmentParams, identity_params
from dinocli.data.views.fitting import Preprocessing
from dinocli.hardware import upload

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
    taps, size = kernel.shape[1], x.shape[-1]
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


_BLENDS = [(blend, slice(start, start + 3)) for start in range(columns.BLENDS.start, columns.BLENDS.stop, 3)]
_OPERATIONS: list[tuple[Operation, slice]] = [
    (_switched(lambda x: x.flip(-1)), _column(columns.MIRROR)),
    (_switched(lambda x: x.flip(-2)), _column(columns.FLIP)),
    (_switched(lambda x: x.transpose(-1, -2)), _column(columns.TRANSPOSE)),
    *_BLENDS[:3],
    (shift_hue, _column(columns.HUE_SHIFT)),
    *_BLENDS[3:],
    (_switched(grey), _column(columns.GREY)),
    (blur, columns.KERNEL),
    (_switched(lambda x: torch.where(x >= 0.5, 1 - x, x)), _column(columns.SOLARIZE)),
]


def to_unit_range(pixels: Tensor) -> Tensor:
    """uint8 [crops, height, width, channels] → float32 [crops, channels, height, width]."""
    return pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format).div_(255)


def _first_steps(pixels: Tensor, params: Tensor, is_rgb: bool) -> tuple[Tensor, Tensor]:
    """Floats, with any changes that are made band by band; and the other columns."""
    x = to_unit_range(pixels)
    if is_rgb:
        return x, params
    params, factors = params.tensor_split([-2 * x.shape[1]], dim=1)
    return jitter_bands(x, factors[..., None, None]), params


def augment_all(pixels: Tensor, params: Tensor, is_rgb: bool = True) -> Tensor:
    """Every operation on every crop. The shapes are static, so an accelerator can fuse it."""
    x, params = _first_steps(pixels, params, is_rgb)
    for operation, own in _OPERATIONS:
        needs_rgb = columns.BLENDS.start <= own.start < columns.BLENDS.stop or own.start in (
            columns.HUE_SHIFT,
            columns.GREY,
        )
        if (is_rgb or not needs_rgb) and (own != columns.KERNEL or params[:, own].shape[1] > 1):
            x = operation(x, params[:, own, None, None])
    return x


def augment_changed(pixels: Tensor, params: Tensor, is_rgb: bool = True) -> Tensor:
    """Each operation only on the crops that it changes, which saves a CPU half of the work."""
    x, params = _first_steps(pixels, params, is_rgb)
    changes = params.numpy() != identity_params(1, params[:, columns.KERNEL].shape[1])
    for operation, own in _OPERATIONS:
        crops = torch.from_numpy(np.flatnonzero(changes[:, own].any(axis=1)))
        if len(crops):
            x.index_copy_(0, crops, operation(x.index_select(0, crops), params[crops, own, None, None]))
    return x


class Augmenter:
    """uint8 [images, crops, size, size, channels] → normalised [images · crops, channels, size, size]."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device, compiled: bool = False) -> None:
        self._mean, self._std = (
            torch.tensor(values, device=device)[:, None, None]
            for values in (preprocessing.mean, preprocessing.std)
        )
        self._device, self._is_rgb = device, (preprocessing.channels, preprocessing.bands) == (3, None)
        self._apply = (
            torch.compile(self._normalised, dynamic=False)
            if compiled and device.type != "cpu"
            else self._normalised
        )

    def _normalised(self, pixels: Tensor, params: Tensor) -> Tensor:
        augment = augment_changed if pixels.is_cpu else augment_all
        return augment(pixels, params, self._is_rgb).sub_(self._mean).div_(self._std)

    def __call__(self, pixels: Tensor, params: AugmentParams) -> Tensor:
        flat = params.reshape(-1, params.shape[-1])
        return self._apply(upload(pixels.flatten(0, 1), self._device), upload(flat, self._device))
