"""A linear layer for inference on a CPU with bf16 instructions."""

import torch
from torch import Tensor, nn


class PackedLinear(nn.Module):
    """Its weight is kept in oneDNN's own layout, which each product would otherwise make anew."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().bfloat16())
        self._bias = bias.detach().bfloat16()

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = torch.ops.mkldnn._linear_pointwise(
            x.bfloat16(), self._weight, self._bias, "none", [], ""
        )
        return out
