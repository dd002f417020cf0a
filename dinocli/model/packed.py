"""oneDNN's linear layer, for a CPU with bf16 instructions."""

import torch
from torch import Tensor, nn


def fused_linear(x: Tensor, weight: Tensor, bias: Tensor, gelu: bool = False) -> Tensor:
    """In one pass, where F.linear first fills the output with the bias."""
    activation, variant = ("gelu", "none") if gelu else ("none", "")
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], variant)
    return out


class PackedLinear(nn.Module):
    """For inference. Its weight stays in oneDNN's layout, which each product would otherwise make anew."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().bfloat16())
        self._bias = bias.detach().bfloat16()

    def forward(self, x: Tensor) -> Tensor:
        return fused_linear(x.bfloat16(), self._weight, self._bias)
