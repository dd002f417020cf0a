"""How a ViT's blocks are run: by which implementation, and which tokens the last one computes."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dinocli.hardware import Execution
from dinocli.model.backbone import KeptRows, Readout
from dinocli.model.vit import cpu_blocks
from dinocli.model.vit.layers import AutogradBlocks, Block, BlockRunner, BlockStack, run_block


def cls_readout(crops: int, device: torch.device) -> Readout:
    return Readout(torch.zeros(crops, 1, dtype=torch.long, device=device), torch.arange(crops, device=device))


def _recomputed(
    block: Block, x: Tensor, attn_rows: KeptRows | None, mlp_rows: KeptRows | None, angles: Tensor | None
) -> Tensor:
    if not torch.is_grad_enabled():
        return run_block(block, x, attn_rows, mlp_rows, angles)
    out: Tensor = checkpoint(
        run_block, block, x, attn_rows, mlp_rows, angles, use_reentrant=False, preserve_rng_state=False
    )
    return out


@cache
def _block_runner(recomputed: bool, compiled: bool) -> BlockRunner:
    run: BlockRunner = _recomputed if recomputed else run_block
    return torch.compile(run, dynamic=False) if compiled else run


def autograd_stack(blocks: Sequence[Block], execution: Execution) -> AutogradBlocks:
    # FSDP's hooks on each block cannot be compiled.
    compiled = execution.compiled and not execution.sharded
    return AutogradBlocks(blocks, _block_runner(execution.checkpointing, compiled))


def choose_stack(blocks: Sequence[Block], execution: Execution, tokens: int) -> BlockStack:
    is_plain = not (execution.compiled or execution.checkpointing or execution.sharded or execution.graphed)
    if blocks and is_plain and cpu_blocks.suits(blocks, execution.hardware, tokens):
        return cpu_blocks.CpuBlocks(blocks, execution.hardware.dtype)
    return autograd_stack(blocks, execution)
