"""The transformer's layers, rotary positions, and the plain ways to run a stack of blocks."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinocli.model.backbone import KeptRows, Readout, add_branch

ROTARY_BASE = 100.0


def apply_rope(heads: Tensor, angles: Tensor) -> Tensor:
    """Each number in a head's first half is paired with the one at its place in the second."""
    (first, second) = heads.chunk(2, dim=-1)
    cos = angles.cos()
    sin = angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


# Above this, the attention matrix is too large for plain products to be worth it.
PLAIN_ATTENTION_TOKENS = 1500


def attention_weights(q: Tensor, k: Tensor) -> Tensor:
    weights: Tensor = ((q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2)).softmax(-1)
    return weights


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[crops, heads, tokens, head width] each → [crops, query tokens, width]."""
    # Torch's fused CPU kernel is two to six times slower than plain products in bf16.
    if q.is_cpu and q.dtype == torch.bfloat16 and k.shape[2] <= PLAIN_ATTENTION_TOKENS:
        mixed = attention_weights(q.contiguous(), k.contiguous()) @ v  # else the product transposes a copy
    else:
        mixed = F.scaled_dot_product_attention(q, k, v)
    return mixed.transpose(1, 2).flatten(2)


class UnbiasedKeys(nn.Linear):
    """Has no key bias: with rotary positions it would count, and the released models have none."""

    def used_bias(self) -> Tensor:
        q, k, v = self.bias.chunk(3)
        return torch.cat([q, torch.zeros_like(k), v])

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.used_bias())


class RotaryKeys(nn.Linear):
    """Keeps its key bias. Its own type keeps it from the CPU's fast blocks, which lack rotary positions."""


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, qkv: type[nn.Linear] = nn.Linear) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = qkv(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def split(self, projected: Tensor, parts: int) -> list[Tensor]:
        return [part.transpose(1, 2) for part in projected.unflatten(-1, (parts, self.heads, -1)).unbind(2)]

    def bias(self) -> Tensor:
        return self.qkv.used_bias() if isinstance(self.qkv, UnbiasedKeys) else self.qkv.bias

    def project(self, x: Tensor, angles: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.split(self.qkv(x), 3)
        return (q, k, v) if angles is None else (apply_rope(q, angles), apply_rope(k, angles), v)

    def forward(self, x: Tensor, angles: Tensor | None = None) -> Tensor:
        out: Tensor = self.proj(attend(*self.project(x, angles)))
        return out

    def from_queries(self, queries: Tensor, places: Tensor, x: Tensor, angles: Tensor | None) -> Tensor:
        """Attention of the few tokens at `places` over all of them, before the output projection."""
        sizes = [x.shape[-1], 2 * x.shape[-1]]
        (q_weight, kv_weight) = self.qkv.weight.split(sizes)
        (q_bias, kv_bias) = self.bias().split(sizes)
        (q,) = self.split(F.linear(queries, q_weight, q_bias), 1)
        if q.shape[2] == 1 and angles is None:
            return self._from_one_query(q, x, kv_weight, kv_bias)
        k, v = self.split(F.linear(x, kv_weight, kv_bias), 2)
        if angles is not None:
            q = apply_rope(q, angles[places][:, None])
            k = apply_rope(k, angles)
        return attend(q, k, v)

    def _from_one_query(self, q: Tensor, x: Tensor, kv_weight: Tensor, kv_bias: Tensor) -> Tensor:
        """The same products in another order, so that no token's key or value is ever made."""
        k_weight, v_weight = kv_weight.unflatten(0, (2, self.heads, -1))
        # The keys' bias adds the same to each score of a head, which the softmax undoes.
        probes = (q[:, :, 0].transpose(0, 1) * q.shape[-1] ** -0.5) @ k_weight
        mixed = (probes.transpose(0, 1) @ x.mT).softmax(-1) @ x
        values: Tensor = (mixed.transpose(0, 1) @ v_weight.mT).transpose(0, 1).flatten(1)
        return (values + kv_bias.chunk(2)[1])[:, None]


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.fc2(F.gelu(self.fc1(x)))
        return out


class SwiGlu(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.w12 = nn.Linear(width, 2 * hidden)
        self.w3 = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.w12(x).chunk(2, dim=-1)
        out: Tensor = self.w3(F.silu(gate) * value)
        return out


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma


class Block(nn.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        hidden: int,
        *,
        eps: float,
        gated: bool,
        layerscale: bool,
        qkv: type[nn.Linear],
    ) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=eps)
        self.attn = Attention(width, heads, qkv)
        self.ls1 = LayerScale(width) if layerscale else nn.Identity()
        self.norm2 = nn.LayerNorm(width, eps=eps)
        self.mlp = (SwiGlu if gated else Mlp)(width, hidden)
        self.ls2 = LayerScale(width) if layerscale else nn.Identity()

    def forward(
        self,
        x: Tensor,
        attn_rows: KeptRows | None = None,
        mlp_rows: KeptRows | None = None,
        readout: Readout | None = None,
        angles: Tensor | None = None,
    ) -> Tensor:
        """[crops, tokens, width] → the same, or [wanted, width] given a readout."""
        if readout is not None:
            return self._wanted_tokens(x, attn_rows, mlp_rows, readout, angles)
        x = add_branch(x, lambda x: self.ls1(self.attn(self.norm1(x), angles)), attn_rows)
        return add_branch(x, lambda x: self.ls2(self.mlp(self.norm2(x))), mlp_rows)

    def _wanted_tokens(
        self,
        x: Tensor,
        attn_rows: KeptRows | None,
        mlp_rows: KeptRows | None,
        readout: Readout,
        angles: Tensor | None,
    ) -> Tensor:
        def at_queries(tokens: Tensor) -> Tensor:
            return tokens.gather(1, readout.queries[..., None].expand(-1, -1, tokens.shape[-1]))

        def wanted(tokens: Tensor) -> Tensor:
            return tokens.flatten(0, 1).index_select(0, readout.rows)

        def scaled(branch: Tensor, kept_rows: KeptRows | None) -> Tensor:
            if kept_rows is None:
                return branch
            return branch * kept_rows.scale[readout.rows // readout.queries.shape[1], None]

        normed = self.norm1(x)
        mixed = wanted(self.attn.from_queries(at_queries(normed), readout.queries, normed, angles))
        out = wanted(at_queries(x)) + scaled(self.ls1(self.attn.proj(mixed)), attn_rows)
        return out + scaled(self.ls2(self.mlp(self.norm2(out))), mlp_rows)


BlockRunner = Callable[[Block, Tensor, KeptRows | None, KeptRows | None, Tensor | None], Tensor]


def run_block(
    block: Block, x: Tensor, attn_rows: KeptRows | None, mlp_rows: KeptRows | None, angles: Tensor | None
) -> Tensor:
    """The unit that training compiles or recomputes."""
    out: Tensor = block(x, attn_rows, mlp_rows, angles=angles)
    return out


class BlockStack(Protocol):
    """A way of running neighbouring blocks, given two entries of `kept_rows` for each."""

    def __call__(
        self, x: Tensor, kept_rows: Sequence[KeptRows | None], angles: Tensor | None = None
    ) -> Tensor: ...

    def finish(self) -> None:
        """Call once, after the last backward pass."""


class AutogradBlocks:
    def __init__(self, blocks: Sequence[Block], run: BlockRunner = run_block) -> None:
        self._blocks = blocks
        self._run = run

    def __call__(
        self, x: Tensor, kept_rows: Sequence[KeptRows | None], angles: Tensor | None = None
    ) -> Tensor:
        for index, block in enumerate(self._blocks):
            x = self._run(block, x, kept_rows[2 * index], kept_rows[2 * index + 1], angles)
        return x

    def finish(self) -> None:
        pass


# The paper's: the shares of noise and of the identity in each product of two matrices.
_QUERIES_BY_KEYS = (0.7, 0.7)
_VALUES_BY_OUTPUT = (0.4, -0.4)


def _factors(noise: float, identity: float, width: int, rank: int) -> tuple[Tensor, Tensor]:
    """A and B, each [rank, width], with AᵀB as near to that mixture as the rank allows."""
    wanted = noise * torch.randn(width, width) / width**0.5 + identity * torch.eye(width)
    left, values, right = torch.linalg.svd(wanted)
    roots = values[:rank, None].sqrt()
    return roots * left.T[:rank], roots * right[:rank]


@torch.no_grad()
def mimic_trained_attention(attention: Attention) -> None:
    queries, keys, values = attention.qkv.weight.chunk(3)
    width = len(queries)
    heads = attention.heads
    for query, key in zip(queries.chunk(heads), keys.chunk(heads), strict=True):
        query[:], key[:] = _factors(*_QUERIES_BY_KEYS, width, width // heads)
    output, values[:] = _factors(*_VALUES_BY_OUTPUT, width, width)
    attention.proj.weight.copy_(output.T)
