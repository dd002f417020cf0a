"""Choosing how a run's blocks are computed: by hand on a CPU, or by autograd, compiled or recomputed."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dinocli.engine.sharding import is_sharded_run
from dinocli.hardware import Hardware
from dinocli.model.stochastic_depth import KeptRows
from dinocli.model.vit import cpu_blocks
from dinocli.model.vit.architecture import Architecture
from dinocli.model.vit.layers import AutogradBlocks, Block, BlockRunner, BlockStack, run_block
from dinocli.recipe.schema import Recipe


def _recomputed(block: Block, x: Tensor, attn_rows: KeptRows | None, mlp_rows: KeptRows | None) -> Tensor:
    if not torch.is_grad_enabled():
        return run_block(block, x, attn_rows, mlp_rows)
    out: Tensor = checkpoint(
        run_block, block, x, attn_rows, mlp_rows, use_reentrant=False, preserve_rng_state=False
    )
    return out


def choose_stack(
    recipe: Recipe, arch: Architecture, hardware: Hardware
) -> Callable[[Sequence[Block]], BlockStack]:
    compiled, recomputed = recipe.train.compile is True, recipe.train.activation_checkpointing
    tokens = arch.tokens(recipe.crops.global_.size)
    if not (compiled or recomputed or is_sharded_run(recipe)) and cpu_blocks.suits(
        arch, tokens, hardware.device, hardware.dtype
    ):
        return lambda blocks: cpu_blocks.CpuBlocks(blocks, hardware.dtype)
    run: BlockRunner = _recomputed if recomputed else run_block
    if compiled and not is_sharded_run(recipe):
        # One graph for each shape serves every block. Shapes are few, but more than torch's default allows.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
        torch._dynamo.config.suppress_errors = True  # without a working compiler, go on uncompiled
        run = torch.compile(run, dynamic=False)
    return lambda blocks: AutogradBlocks(blocks, run)
