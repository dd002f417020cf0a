"""All of a ViT's trained blocks as one compiled graph of fixed shapes, which CUDA can record and replay."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from dinocli.model.stochastic_depth import KeptRows
from dinocli.model.vit.layers import AutogradBlocks, Block, Readout


def _all_tokens(
    blocks: Sequence[Block], x: Tensor, kept_rows: Sequence[KeptRows | None], angles: Tensor | None
) -> Tensor:
    return AutogradBlocks(blocks)(x, kept_rows, angles)


@cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(_all_tokens, fullgraph=True, dynamic=False, mode="reduce-overhead")


class GraphedBlocks:
    """The last block computes every token, since the number that a loss reads follows the masks."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = blocks
        # A graph's outputs are overwritten by its next replay, so none of them may become a `grad`.
        for parameter in (each for block in blocks for each in block.parameters()):
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def __call__(
        self, x: Tensor, readout: Readout, kept_rows: Sequence[KeptRows | None] | None, angles: Tensor | None
    ) -> Tensor:
        """[wanted, width], before the final norm."""
        x = _compiled()(self._blocks, x, kept_rows or [None] * (2 * len(self._blocks)), angles)
        crops = readout.rows // readout.queries.shape[1]
        return x.flatten(0, 1).index_select(0, crops * x.shape[1] + readout.queries.flatten()[readout.rows])
