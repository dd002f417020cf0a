"""The ViT in a training step: masks, stochastic depth, and the choice of how blocks are computed."""

import math
from collections.abc import Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dinocli.execution import Execution
from dinocli.hardware import upload
from dinocli.model.backbone import PatchMasks, Runner, Tokens
from dinocli.model.stochastic_depth import KeptRows, Scales, find_kept_rows
from dinocli.model.vit import cpu_blocks
from dinocli.model.vit.graphs import GraphedBlocks
from dinocli.model.vit.layers import AutogradBlocks, Block, BlockRunner, BlockStack, Readout, run_block
from dinocli.model.vit.rotary import angles_of

if TYPE_CHECKING:
    from dinocli.model.vit.transformer import VisionTransformer


def cls_readout(crops: int, device: torch.device) -> Readout:
    return Readout(torch.zeros(crops, 1, dtype=torch.long, device=device), torch.arange(crops, device=device))


def masked_readout(masks: PatchMasks, prefix: int, device: torch.device) -> Readout:
    """Every crop's CLS, then the masked patches crop by crop."""
    counts = masks.sum(axis=1)
    crop, patch = masks.nonzero()
    slot = 1 + np.arange(len(crop)) - (counts.cumsum() - counts)[crop]
    # Rounded up, because kernels are chosen and cached by shape.
    queries = np.zeros((len(masks), (counts.max() + 8) // 8 * 8 if len(crop) else 1), np.int64)
    queries[crop, slot] = prefix + patch
    stride = queries.shape[1]
    rows = np.concatenate([np.arange(len(masks)) * stride, crop * stride + slot])
    return Readout(upload(queries, device), upload(rows, device))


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


def choose_stack(blocks: Sequence[Block], execution: Execution, tokens: int) -> BlockStack:
    is_plain = not (execution.compiled or execution.checkpointing or execution.sharded)
    if blocks and is_plain and cpu_blocks.suits(blocks, execution.hardware, tokens):
        return cpu_blocks.CpuBlocks(blocks, execution.hardware.dtype)
    # FSDP's hooks on each block cannot be compiled.
    compiled = execution.compiled and not execution.sharded
    return AutogradBlocks(blocks, _block_runner(execution.checkpointing, compiled))


class VitRunner(Runner):
    def __init__(
        self, vit: "VisionTransformer", execution: Execution, frozen_blocks: int, tokens: int
    ) -> None:
        self._vit, self._execution, self._frozen = vit, execution, frozen_blocks
        self._tokens = tokens
        self._stack = choose_stack(vit.body_blocks[frozen_blocks:], execution, tokens)

    @cached_property
    def _graph(self) -> GraphedBlocks:
        return GraphedBlocks(
            [block for block in self._vit.blocks if isinstance(block, Block)][self._frozen :]
        )

    @cached_property
    def _frozen_stack(self) -> BlockStack:
        with torch.no_grad():
            return choose_stack(self._vit.body_blocks[: self._frozen], self._execution, self._tokens)

    def _angles(self, x: Tensor) -> Tensor | None:
        side = math.isqrt(x.shape[1] - self._vit.arch.prefix)  # crops are square
        return angles_of(self._vit.arch, side, side, x.device)

    def lowest(self, pixels: Tensor, masks: PatchMasks | None) -> Tensor:
        x = self._vit.to_tokens(pixels, None if masks is None else upload(masks, pixels.device))
        if not self._frozen:
            return x
        with torch.no_grad():
            return self._frozen_stack(x, [None] * (2 * self._frozen), self._angles(x))

    def rest(self, x: Tensor, masks: PatchMasks | None, scales: Scales | None) -> Tokens:
        crops, device = len(x), x.device
        prefix = self._vit.arch.prefix
        readout = cls_readout(crops, device) if masks is None else masked_readout(masks, prefix, device)
        kept_rows = None if scales is None else find_kept_rows(scales[..., 2 * self._frozen :], device)
        # While only the heads train, the student has no gradients, and must not be given any.
        if self._execution.graphed and torch.is_grad_enabled() == (scales is not None):
            tokens = self._vit.norm(self._graph(x, readout, kept_rows, self._angles(x)))
        else:
            tokens = self._vit.from_tokens(x, readout, kept_rows, self._stack, self._angles(x))
        return Tokens(tokens[:crops], tokens[crops:])

    def finish(self) -> None:
        self._stack.finish()
