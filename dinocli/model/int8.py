"""A linear layer in 8-bit integers. Each token has its own scale, so its batch does not matter."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS, _TINY = 255, 1e-6
# Without VNNI, x86 adds two neighbouring products of a byte and a weight in 16 bits, which can overflow.
_SAFE_WEIGHT, _LARGEST_WEIGHT = 63, 127
# The share of a channel's range that moves into the weights (SmoothQuant, Xiao et al. 2023).
_SMOOTHING = 0.5
# Torch's row-wise quantiser ends each row with its step and its lowest value, as two floats.
_TRAILING_BYTES = 8


class _Product:
    """Of bytes and integer weights, times each output's scale, by oneDNN."""

    def __init__(self, weight: Tensor, scales: Tensor) -> None:
        self._packed = torch.ops.onednn.qlinear_prepack(weight, None)
        self._scales, self._zeros = scales, torch.zeros(len(weight), dtype=torch.long)

    def __call__(self, levels: Tensor) -> Tensor:
        out: Tensor = torch.ops.onednn.qlinear_pointwise(
            levels,
            1.0,
            0,
            self._packed,
            self._scales,
            self._zeros,
            None,
            1.0,
            0,
            torch.float32,
            "none",
            [],
            "",
        )
        return out


@cache
def _adds_in_32_bits() -> bool:
    side = 64
    product = _Product(torch.full((side, side), _LARGEST_WEIGHT, dtype=torch.int8), torch.ones(side))
    found = product(torch.full((side, side), _LEVELS, dtype=torch.uint8))
    return bool((found == side * _LEVELS * _LARGEST_WEIGHT).all())


class Int8Linear(nn.Module):
    """Its first input calibrates it: channels are centred, and the large ones are scaled down."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self._given: tuple[Tensor, Tensor] | None = weight.detach(), bias.detach()

    def _calibrate(self, rows: Tensor, weight: Tensor, bias: Tensor) -> None:
        centre = rows.mean(0)
        reach, pull = (each.abs().amax(0).clamp(min=_TINY) for each in (rows - centre, weight))
        reach = reach.clamp(min=reach.median())  # a channel that is silent here may be loud on other images
        self.gain = pull ** (1 - _SMOOTHING) / reach**_SMOOTHING
        self.shift, self.bias = -centre * self.gain, bias + weight @ centre
        smoothed = weight / self.gain
        scales = self._scales_for(smoothed).clamp(min=_TINY**2)
        whole = (smoothed / scales[:, None]).round()
        self.sums = whole.sum(1) * scales
        self._keep(whole.to(torch.int8), scales)

    def _scales_for(self, weight: Tensor) -> Tensor:
        largest = weight.abs().amax(1)
        if not _adds_in_32_bits():  # any two neighbours may be paired: oneDNN cuts rows at odd places too
            largest = largest.maximum((weight[:, 1:] + weight[:, :-1]).abs().amax(1))
        return largest / _LARGEST_WEIGHT

    def _keep(self, weight: Tensor, scales: Tensor) -> None:
        self._product = _Product(F.pad(weight, (0, _TRAILING_BYTES)), scales)  # so rows go in without a copy

    def forward(self, x: Tensor) -> Tensor:
        if self._given is not None:
            given, self._given = self._given, None
            self._calibrate(x.flatten(0, -2), *given)
            return F.linear(x, *given)
        return self._multiply(torch.addcmul(self.shift, x, self.gain))

    def _multiply(self, x: Tensor) -> Tensor:
        # Made for embedding tables, it finds the range and casts in one kernel.
        rows = torch.ops.quantized.embedding_bag_byte_prepack(x.flatten(0, -2))
        step, lowest = (
            rows[:, -_TRAILING_BYTES:].reshape(-1).clone().view(torch.float32).view(-1, 2).split(1, 1)
        )
        out = self._product(rows)
        torch.addcmul(self.bias, out, step, out=out).addcmul_(lowest, self.sums)
        return out.view(*x.shape[:-1], out.shape[1])


class OnnxInt8Linear(Int8Linear):
    """The same in ONNX's operators, for any CPU. Once calibrated, it can only be exported."""

    def _scales_for(self, weight: Tensor) -> Tensor:
        return weight.abs().amax(1) / _SAFE_WEIGHT  # another runtime may pair them in another way

    def _keep(self, weight: Tensor, scales: Tensor) -> None:
        self.weight, self.scales = weight.T.contiguous(), scales

    def _multiply(self, x: Tensor) -> Tensor:
        lowest = x.amin(-1, keepdim=True)
        step = (x.amax(-1, keepdim=True) - lowest).clamp(min=_TINY) / _LEVELS
        operator, shape = torch.onnx.ops.symbolic, (*x.shape[:-1], len(self.scales))
        inputs = (x - lowest) / step, torch.tensor(1.0)
        levels = operator("QuantizeLinear", inputs, dtype=torch.uint8, shape=x.shape)
        whole = operator("MatMulInteger", (levels, self.weight), dtype=torch.int32, shape=shape)
        out: Tensor = whole.float() * self.scales * step + (self.bias + lowest * self.sums)
        return out


def made_up_images(channels: int, size: int) -> Tensor:
    """Noise with detail at every scale, as normalised pixels. A model's large channels show on any image."""
    generator, images = torch.Generator().manual_seed(0), 4
    octaves = [
        F.interpolate(torch.randn(images, channels, side, side, generator=generator), size, mode="bilinear")
        for side in (2**power for power in range(size.bit_length()))
    ]
    return torch.stack(octaves).sum(0).div(len(octaves) ** 0.5)
