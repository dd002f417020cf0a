"""Turning a block's linear layers to int8, and seeing whether that pays on this CPU."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dinocli.errors import log
from dinocli.execution import Execution
from dinocli.hardware import Hardware, fastest_precision
from dinocli.model.int8 import Int8Linear
from dinocli.model.vit.layers import Block, LayerScale
from dinocli.model.vit.runner import choose_stack

_TIMINGS = 3


def _replace(block: Block, name: str, layer: type[Int8Linear], scale: nn.Module | None = None) -> None:
    weight, bias = (block.get_parameter(f"{name}.{part}") for part in ("weight", "bias"))
    gamma = scale.gamma if isinstance(scale, LayerScale) else torch.ones_like(bias)
    block.set_submodule(name, layer(weight * gamma[:, None], bias * gamma))


def quantise_blocks(blocks: Sequence[Block], layer: type[Int8Linear]) -> None:
    for block in blocks:
        block.set_submodule("attn.qkv", layer(block.attn.qkv.weight, block.attn.bias()))
        _replace(block, "attn.proj", layer, block.ls1)
        block.ls1 = nn.Identity()
    # On images with a blank background, the first feed-forward layer would cause two thirds of the error.
    for block in blocks[1:]:
        first, second = (f"mlp.{name}" for name, _ in block.mlp.named_children())
        _replace(block, first, layer)
        _replace(block, second, layer, block.ls2)
        block.ls2 = nn.Identity()


@torch.inference_mode()
def seconds_for(blocks: Sequence[Block], hardware: Hardware, x: Tensor, angles: Tensor | None) -> float:
    stack, times = choose_stack(blocks, Execution(hardware), x.shape[1]), []
    for _ in range(_TIMINGS):
        start = time.perf_counter()
        with hardware.autocast():
            stack(x, [None] * 2 * len(blocks), angles)
        times.append(time.perf_counter() - start)
    return min(times)


def warn_unless_faster(
    quantised: Sequence[Block], plain: Sequence[Block], x: Tensor, angles: Tensor | None
) -> None:
    usual = fastest_precision(x.device)
    ours = seconds_for(quantised, Hardware(x.device, "int8"), x, angles)
    theirs = seconds_for(plain, Hardware(x.device, usual), x, angles)
    if plain and ours > theirs:
        log.warning(
            f"On this CPU, a block of this model takes {ours / theirs:.1f} times as long in int8 as in "
            f"{usual}. Leave out --precision int8."
        )
