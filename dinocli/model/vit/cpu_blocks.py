"""The blocks on a CPU, with the backward pass written out.

Next to the matrix products, a CPU's time goes into passes over memory. Here LayerScale is folded into
the weights once a step, the residual stream is updated in place, dropping and casting are one copy, and
the norms' and GELU's outputs are recomputed rather than kept.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinocli.hardware import Hardware, cpu_has_bf16
from dinocli.model.backbone import KeptRows
from dinocli.model.vit.int8 import fused_linear
from dinocli.model.vit.layers import PLAIN_ATTENTION_TOKENS, Attention, Block, LayerScale, Mlp

aten = torch.ops.aten
# Given the gradient of a part's output, adds its parameters' gradients and returns its input's.
Backward = Callable[[Tensor], Tensor]


# What this file computes: each module of a block by its exact class, and nothing else.
_LINEAR = (nn.Linear,)
_NORM = (nn.LayerNorm,)
_SCALE = (LayerScale, nn.Identity)
_KNOWN: dict[str, tuple[type, ...]] = {
    "": (Block,),
    **{"norm1": _NORM, "attn": (Attention,), "attn.qkv": _LINEAR, "attn.proj": _LINEAR, "ls1": _SCALE},
    **{"norm2": _NORM, "mlp": (Mlp,), "mlp.fc1": _LINEAR, "mlp.fc2": _LINEAR, "ls2": _SCALE},
}


def is_known(block: nn.Module) -> bool:
    """A subclass, a further module or a further tensor, such as rotary positions, would be left out here."""
    for name, module in block.named_modules():
        own = {name for name, _ in module.named_parameters(recurse=False)}
        expected = {"weight", "bias"} if type(module) in _LINEAR + _NORM else set()
        if type(module) not in _KNOWN.get(name, ()) or own != (
            {"gamma"} if type(module) is LayerScale else expected
        ):
            return False
    return not list(block.buffers())


def suits(blocks: Sequence[Block], hardware: Hardware, tokens: int) -> bool:
    # In fp16 a weight times a LayerScale of 1e-5 would underflow.
    fits = hardware.device.type == "cpu" and hardware.precision != "fp16" and tokens <= PLAIN_ATTENTION_TOKENS
    return fits and all(map(is_known, blocks))


def _accumulate(parameter: Tensor, gradient: Tensor) -> None:
    if parameter.grad is None:
        parameter.grad = gradient.to(parameter.dtype)
    else:
        parameter.grad += gradient


class _Linear:
    def __init__(self, linear: nn.Linear, dtype: torch.dtype, layerscale: nn.Module | None = None) -> None:
        self._linear = linear
        self._gamma = layerscale.gamma if isinstance(layerscale, LayerScale) else None
        weight = linear.weight.detach()
        bias = linear.bias.detach()
        if self._gamma is not None:
            weight = weight * self._gamma.detach()[:, None]
            bias = bias * self._gamma.detach()
        self._weight = weight.to(dtype)
        self._bias = bias.to(dtype)
        self._fused = dtype == torch.bfloat16 and cpu_has_bf16()

    def __call__(self, x: Tensor, gelu: bool = False) -> Tensor:
        if self._fused:
            return fused_linear(x, self._weight, self._bias, gelu)
        out = F.linear(x, self._weight, self._bias)
        return F.gelu(out) if gelu else out

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        rows = grad.flatten(0, -2)
        _accumulate(self._linear.weight, rows.T @ x.flatten(0, -2))
        _accumulate(self._linear.bias, rows.sum(0))
        return grad @ self._weight

    def unfold_gradients(self) -> None:
        """Turn the gradients of the folded weights into those of the parameters."""
        weight = self._linear.weight
        bias = self._linear.bias
        gamma = self._gamma
        if gamma is not None and weight.grad is not None and bias.grad is not None:
            gamma.grad = torch.linalg.vecdot(weight.grad, weight) + bias.grad * bias
            weight.grad *= gamma[:, None]
            bias.grad *= gamma


class _Branch:
    """norm → linear → attention or GELU → linear."""

    def __init__(self, norm: nn.LayerNorm, first: _Linear, second: _Linear, heads: int | None) -> None:
        self.norm = norm
        self.first = first
        self.second = second
        self.heads = heads

    def _normed(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return torch.native_layer_norm(x, x.shape[-1:], self.norm.weight, self.norm.bias, self.norm.eps)

    def infer(self, x: Tensor) -> Tensor:
        inner = self.first(self._normed(x)[0], gelu=self.heads is None)
        return self.second(_attention(inner, self.heads)[0] if self.heads else inner)

    def train(self, x: Tensor) -> tuple[Tensor, Backward]:
        norm = self.norm
        inner = self.first(self._normed(x)[0])
        kept, attention_backward = _attention(inner, self.heads) if self.heads else (inner, None)

        def backward(grad: Tensor) -> Tensor:
            if attention_backward:
                grad = attention_backward(self.second.backward(grad, kept))
            else:
                grad = self.second.backward(grad, F.gelu(kept))
                aten.gelu_backward.grad_input(grad, kept, grad_input=grad)
            normed, mean, rstd = self._normed(x)

            input_grad, weight_grad, bias_grad = aten.native_layer_norm_backward(
                self.first.backward(grad, normed),
                x,
                x.shape[-1:],
                mean,
                rstd,
                norm.weight,
                norm.bias,
                [True] * 3,
            )
            _accumulate(norm.weight, weight_grad)
            _accumulate(norm.bias, bias_grad)
            return cast(Tensor, input_grad)

        return self.second(kept if self.heads else F.gelu(kept)), backward


def _attention(qkv: Tensor, heads: int) -> tuple[Tensor, Backward]:
    shape = (*qkv.shape[:2], 3, heads, qkv.shape[2] // (3 * heads))
    q, k, v = qkv.view(shape).permute(2, 0, 3, 1, 4).contiguous()
    scale = shape[-1] ** -0.5
    weights = (q.mul_(scale) @ k.mT).softmax(-1)

    def backward(grad: Tensor) -> Tensor:
        grad = grad.unflatten(-1, (heads, -1)).transpose(1, 2).contiguous()
        scores = aten._softmax_backward_data(grad @ v.mT, weights, -1, weights.dtype)
        parts = (scores @ k).mul_(scale), scores.mT @ q, weights.mT @ grad
        joined: Tensor = grad.new_empty(shape)
        for index, part in enumerate(parts):
            joined[:, :, index] = part.transpose(1, 2)
        return torch.flatten(joined, 2)

    return (weights @ v).transpose(1, 2).flatten(2), backward


class _Run(NamedTuple):
    """Neighbouring crops that a branch is computed for, with one scale."""

    crops: slice
    packed: slice
    scale: float


def _runs(kept_rows: KeptRows | None, crops: int) -> list[_Run]:
    runs = []
    crop = 0
    packed = 0
    for scale, members in groupby(kept_rows.scale.tolist() if kept_rows else [1.0] * crops):
        count = len(list(members))
        if scale:
            runs.append(_Run(slice(crop, crop + count), slice(packed, packed + count), scale))
            packed += count
        crop += count
    return runs


def _pack(x: Tensor, runs: list[_Run], dtype: torch.dtype, scaled: bool) -> Tensor:
    packed = x.new_empty(runs[-1].packed.stop, *x.shape[1:], dtype=dtype)
    for run in runs:
        part = packed[run.packed].copy_(x[run.crops])
        if scaled and run.scale != 1:
            part *= run.scale
    return packed


def _add_back(x: Tensor, packed: Tensor, runs: list[_Run], scaled: bool) -> None:
    for run in runs:
        x[run.crops].add_(packed[run.packed], alpha=run.scale if scaled else 1)


class _AllBranches(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branches: list[_Branch], kept_rows: Sequence[KeptRows | None], dtype: torch.dtype
    ) -> Tensor:
        x = x.clone()
        ctx.dtype = dtype
        ctx.backwards = []
        for branch, alive in zip(branches, kept_rows, strict=True):
            if runs := _runs(alive, len(x)):
                packed = _pack(x, runs, dtype, scaled=False)
                if ctx.needs_input_grad[0]:
                    out, backward = branch.train(packed)
                    ctx.backwards.append((backward, runs))
                else:
                    out = branch.infer(packed)
                _add_back(x, out, runs, scaled=True)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        grad = grad.clone()
        while ctx.backwards:  # popped, so that each branch's memory is freed as soon as it is used
            backward, runs = ctx.backwards.pop()
            _add_back(grad, backward(_pack(grad, runs, ctx.dtype, scaled=True)), runs, scaled=False)
        return grad, None, None, None


class CpuBlocks:
    """Runs blocks with the weights that they had when it was made. Gradients are right after `finish`."""

    def __init__(self, blocks: Sequence[Block], dtype: torch.dtype) -> None:
        if not all(map(is_known, blocks)):
            raise TypeError("CpuBlocks was given a kind of block that it does not compute.")
        self._dtype = dtype
        self._branches: list[_Branch] = []
        for block in blocks:
            attn = block.attn
            mlp = block.mlp
            assert isinstance(mlp, Mlp)
            self._branches += [
                _Branch(
                    block.norm1, _Linear(attn.qkv, dtype), _Linear(attn.proj, dtype, block.ls1), attn.heads
                ),
                _Branch(block.norm2, _Linear(mlp.fc1, dtype), _Linear(mlp.fc2, dtype, block.ls2), None),
            ]

    def __call__(
        self, x: Tensor, kept_rows: Sequence[KeptRows | None], angles: Tensor | None = None
    ) -> Tensor:
        assert angles is None  # rotary blocks are not among the known kinds
        kept_rows = kept_rows[: len(self._branches)]
        # Above frozen blocks the input needs no gradient, and autograd would not call our backward pass.
        if torch.is_grad_enabled() and not x.requires_grad:
            x = x.detach().requires_grad_()
        with torch.autocast("cpu", enabled=False):
            out: Tensor = _AllBranches.apply(x, self._branches, kept_rows, self._dtype)
        return out

    @torch.no_grad()
    def finish(self) -> None:
        for branch in self._branches:
            branch.second.unfold_gradients()
