"""Giving a batch of uint8 crops their looks, on the training device."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data import looks as columns
from dinocli.data.looks import Looks, plain_looks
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


def paint_all(pixels: Tensor, looks: Tensor) -> Tensor:
    """Every operation on every crop. The shapes are static, so an accelerator can fuse it."""
    x = to_unit_range(pixels)
    for operation, own in _OPERATIONS:
        if own != columns.KERNEL or looks[:, own].shape[1] > 1:
            x = operation(x, looks[:, own, None, None])
    return x


def paint_changed(pixels: Tensor, looks: Looks) -> Tensor:
    """Each operation only on the crops that it changes, which saves a CPU half of the work."""
    x = to_unit_range(pixels)
    changes = looks != plain_looks(1, looks[:, columns.KERNEL].shape[1])
    for operation, own in _OPERATIONS:
        crops = np.flatnonzero(changes[:, own].any(axis=1))
        if len(crops):
            chosen, values = torch.from_numpy(crops), torch.from_numpy(looks[crops, own, None, None])
            x.index_copy_(0, chosen, operation(x.index_select(0, chosen), values))
    return x


class Painter:
    """uint8 [images, crops, size, size, channels] → normalised [images · crops, channels, size, size]."""

    def __init__(
        self, mean: tuple[float, ...], std: tuple[float, ...], device: torch.device, compiled: bool = False
    ) -> None:
        self._mean, self._std = (torch.tensor(values, device=device)[:, None, None] for values in (mean, std))
        self._device = device
        self._dense = torch.compile(self._paint_all, dynamic=False) if compiled else self._paint_all

    def _paint_all(self, pixels: Tensor, looks: Tensor) -> Tensor:
        return (paint_all(pixels, looks) - self._mean) / self._std

    def __call__(self, pixels: Tensor, looks: Looks) -> Tensor:
        pixels, looks = pixels.flatten(0, 1), looks.reshape(-1, looks.shape[-1])
        if self._device.type == "cpu":
            return paint_changed(pixels, looks).sub_(self._mean).div_(self._std)
        return self._dense(upload(pixels, self._device), upload(looks, self._device))
