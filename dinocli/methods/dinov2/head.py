"""The projection head, in two halves so that the loss can work between them tile by tile."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinocli.errors import UserError
from dinocli.model.vit.transformer import init_linear

Gain = Literal["scalar", "per_prototype", "fixed"]


class Head(nn.Module):
    """Logits are `head(tokens) @ head.scaled_prototypes().T`."""

    def __init__(self, token_width: int, width: int, bottleneck: int, prototypes: int, gain: Gain) -> None:
        super().__init__()
        for name, size in {"width": width, "bottleneck": bottleneck, "prototype count": prototypes}.items():
            if size < 1:
                raise UserError(f"A head's {name} must be above 0, not {size}.")
        self.mlp = nn.Sequential(
            nn.Linear(token_width, width),
            nn.GELU(),
            nn.Linear(width, width),
            nn.GELU(),
            nn.Linear(width, bottleneck),
        )
        self.mlp.apply(init_linear)
        bound = bottleneck**-0.5
        self.prototypes = nn.Parameter(torch.empty(prototypes, bottleneck).uniform_(-bound, bound))
        gains = prototypes if gain == "per_prototype" else 1
        self.gain = nn.Parameter(torch.ones(gains, 1), requires_grad=gain != "fixed")

    def forward(self, tokens: Tensor) -> Tensor:
        return F.normalize(self.mlp(tokens).to(self.prototypes.dtype), dim=-1)

    def scaled_prototypes(self) -> Tensor:
        # Weight normalisation's fused kernel: K can be large, and this is one pass where there were five.
        return torch._weight_norm(self.prototypes, self.gain.expand(len(self.prototypes), 1).contiguous())
