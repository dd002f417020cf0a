"""Faster linear layers for blocks that only infer on a CPU: packed in bf16, or in int8."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dinocli.errors import log
from dinocli.hardware import Hardware, cpu_has_bf16, fastest_precision
from dinocli.model.int8 import Int8Linear
from dinocli.model.packed import PackedLinear
from dinocli.model.vit.layers import PLAIN_ATTENTION_TOKENS, Block, LayerScale

_TIMINGS, _BEYOND_NOISE = 3, 1.05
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
    int8, usual = Hardware(x.device, "int8"), Hardware(x.device, fastest_precision(x.device))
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
