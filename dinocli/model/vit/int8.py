"""Fast inference on a CPU: oneDNN's packed linear layers, and int8."""

import time
from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinocli.errors import log
from dinocli.hardware import Hardware, cpu_has_bf16, fastest_precision
from dinocli.model.vit.layers import PLAIN_ATTENTION_TOKENS, Block, LayerScale


def fused_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False) -> Tensor:
    """A linear layer in one pass, where F.linear first fills the output with the bias."""
    activation, variant = ("gelu", "none") if gelu else ("none", "")
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], variant)
    return out


class PackedLinear(nn.Module):
    """An inference layer that keeps its weight in oneDNN's layout, so no product has to reorder it."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().bfloat16())
        self._bias = bias.detach().bfloat16()

    def forward(self, x: Tensor) -> Tensor:
        return fused_linear(x.bfloat16(), self._weight, self._bias)


_LEVELS = 255
_TINY = 1e-6
# Without VNNI, x86 adds two neighbouring products of a byte and a weight in 16 bits, which can overflow.
_SAFE_WEIGHT = 63
_LARGEST_WEIGHT = 127
# The share of a channel's range that moves into the weights (SmoothQuant, Xiao et al. 2023).
_SMOOTHING = 0.5
# Torch's row-wise quantiser ends each row with its step and its lowest value, as two floats.
_TRAILING_BYTES = 8


class _Product:
    """oneDNN's product of bytes and integer weights, times each output's scale."""

    def __init__(self, weight: Tensor, scales: Tensor) -> None:
        self._packed = torch.ops.onednn.qlinear_prepack(weight, None)
        self._scales = scales
        self._zeros = torch.zeros(len(weight), dtype=torch.long)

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
        self.shift = -centre * self.gain
        self.bias = bias + weight @ centre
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
            given = self._given
            self._given = None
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
        self.weight = weight.T.contiguous()
        self.scales = scales

    def _multiply(self, x: Tensor) -> Tensor:
        lowest = x.amin(-1, keepdim=True)
        step = (x.amax(-1, keepdim=True) - lowest).clamp(min=_TINY) / _LEVELS
        operator = torch.onnx.ops.symbolic
        shape = (*x.shape[:-1], len(self.scales))
        inputs = (x - lowest) / step, torch.tensor(1.0)
        levels = operator("QuantizeLinear", inputs, dtype=torch.uint8, shape=x.shape)
        whole = operator("MatMulInteger", (levels, self.weight), dtype=torch.int32, shape=shape)
        out: Tensor = whole.float() * self.scales * step + (self.bias + lowest * self.sums)
        return out


def made_up_images(channels: int, size: int) -> Tensor:
    """Noise with detail at every scale, as normalised pixels. A model's large channels show on any image."""
    generator = torch.Generator().manual_seed(0)
    images = 4
    octaves = [
        F.interpolate(torch.randn(images, channels, side, side, generator=generator), size, mode="bilinear")
        for side in (2**power for power in range(size.bit_length()))
    ]
    return torch.stack(octaves).sum(0).div(len(octaves) ** 0.5)


_TIMINGS = 3
_BEYOND_NOISE = 1.05
_Layer = type[Int8Linear | PackedLinear]


def _replace(block: Block, name: str, layer: _Layer, scale: nn.Module | None = None) -> None:
    weight, bias = (block.get_parameter(f"{name}.{part}") for part in ("weight", "bias"))
    gamma = scale.gamma if isinstance(scale, LayerScale) else torch.ones_like(bias)
    block.set_submodule(name, layer(weight * gamma[:, None], bias * gamma))


def _replace_attention(block: Block, layer: _Layer) -> None:
    block.set_submodule("attn.qkv", layer(block.attn.qkv.weight, block.attn.bias()))
    _replace(block, "attn.proj", layer, block.ls1)
    block.ls1 = nn.Identity()


def _replace_mlp(block: Block, layer: _Layer) -> None:
    first, second = (f"mlp.{name}" for name, _ in block.mlp.named_children())
    _replace(block, first, layer)
    _replace(block, second, layer, block.ls2)
    block.ls2 = nn.Identity()


def pack_blocks(blocks: Sequence[Block], hardware: Hardware) -> None:
    # In float32, packing gains nothing, and features must round as they do in `transformers`.
    if hardware.device.type == "cpu" and hardware.precision == "bf16" and cpu_has_bf16():
        for block in blocks:
            _replace_attention(block, PackedLinear)
            _replace_mlp(block, PackedLinear)


def quantise_blocks(blocks: Sequence[Block], layer: type[Int8Linear]) -> None:
    for block in blocks:
        _replace_attention(block, layer)
    # On images with a blank background, the first feed-forward layer would cause two thirds of the error.
    for block in blocks[1:]:
        _replace_mlp(block, layer)


class _ToBf16(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.bfloat16() if x.shape[1] <= PLAIN_ATTENTION_TOKENS else x  # see `attend`


def finish_in_bf16(quantised: Sequence[Block]) -> None:
    """The products that int8 leaves in floats, where the CPU has the instructions."""
    if cpu_has_bf16():
        _replace_mlp(quantised[0], PackedLinear)
        for block in quantised:
            block.set_submodule("attn.qkv", nn.Sequential(block.attn.qkv, _ToBf16()))


@torch.inference_mode()
def seconds_for(block: Block, hardware: Hardware, x: Tensor, angles: Tensor | None) -> float:
    start = time.perf_counter()
    with hardware.autocast():
        block(x, angles=angles)
    return time.perf_counter() - start


def warn_unless_faster(quantised: Block, plain: Block, x: Tensor, angles: Tensor | None) -> None:
    """`plain` is used up."""
    int8 = Hardware(x.device, "int8")
    usual = Hardware(x.device, fastest_precision(x.device))
    pack_blocks([plain], usual)
    turns = [
        (seconds_for(quantised, int8, x, angles), seconds_for(plain, usual, x, angles))
        for _ in range(_TIMINGS)
    ]
    ours, theirs = map(min, zip(*turns, strict=True))
    if ours > _BEYOND_NOISE * theirs:
        log.warning(
            f"On this CPU, a block of this model takes {ours / theirs:.1f} times as long in int8 as in "
            f"{usual.precision}. Leave out --precision int8."
        )
