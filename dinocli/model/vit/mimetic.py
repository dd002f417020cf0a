"""Mimetic initialisation (Trockman and Kolter 2023): attention starts as it looks in trained models."""

import torch
from torch import Tensor

from dinocli.model.vit.layers import Attention

# The paper's: the shares of noise and of the identity in each product of two matrices.
_QUERIES_BY_KEYS, _VALUES_BY_OUTPUT = (0.7, 0.7), (0.4, -0.4)


def _factors(noise: float, identity: float, width: int, rank: int) -> tuple[Tensor, Tensor]:
    """A and B, each [rank, width], with AᵀB as near to that mixture as the rank allows."""
    wanted = noise * torch.randn(width, width) / width**0.5 + identity * torch.eye(width)
    left, values, right = torch.linalg.svd(wanted)
    roots = values[:rank, None].sqrt()
    return roots * left.T[:rank], roots * right[:rank]


@torch.no_grad()
def mimic_trained_attention(attention: Attention) -> None:
    queries, keys, values = attention.qkv.weight.chunk(3)
    width, heads = len(queries), attention.heads
    for query, key in zip(queries.chunk(heads), keys.chunk(heads), strict=True):
        query[:], key[:] = _factors(*_QUERIES_BY_KEYS, width, width // heads)
    output, values[:] = _factors(*_VALUES_BY_OUTPUT, width, width)
    attention.proj.weight.copy_(output.T)
