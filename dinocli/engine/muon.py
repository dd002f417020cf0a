"""Muon (Jordan et al. 2024): momentum, then a step of equal length along each of the matrix's directions.

`torch.optim.Muon` takes no convolutions, cannot cancel a step on the device, and works in bf16, which a CPU
without those instructions emulates very slowly.
"""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

# Those of the paper, and of torch.
_MOMENTUM, _ITERATIONS, _COEFFICIENTS = 0.95, 5, (3.4445, -4.775, 2.0315)
# The size of AdamW's usual step, so that one rate serves both (Liu et al. 2025).
_ROOT_MEAN_SQUARE = 0.2


def orthogonalised(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """[count, rows, columns], with each singular value brought near 1 by Newton-Schulz iterations."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT, dtype).mT
    x: Tensor = (matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)).to(dtype)
    first, second, third = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=second, alpha=third), x, beta=first)
    return x


class Muon:
    def __init__(self, parameters: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        self._parameters, self._dtype = parameters, dtype
        self.momenta = {name: torch.zeros_like(each) for name, each in parameters.items()}

    @torch.no_grad()
    def step(self, rates: Mapping[str, float], decay: float, loss_scale: Tensor, finite: Tensor) -> None:
        """Where `finite` is false, nothing changes."""
        by_shape: dict[torch.Size, dict[str, Tensor]] = defaultdict(dict)
        for name, parameter in self._parameters.items():
            if parameter.grad is not None:
                gradient, momentum = torch.where(finite, parameter.grad / loss_scale, 0), self.momenta[name]
                momentum.lerp_(gradient, finite * (1 - _MOMENTUM))
                by_shape[parameter.shape][name] = gradient.lerp_(momentum, _MOMENTUM).flatten(1)
        for shape, ahead in by_shape.items():
            directions = orthogonalised(torch.stack(list(ahead.values())), self._dtype)
            length = _ROOT_MEAN_SQUARE * max(directions.shape[1:]) ** 0.5
            for name, direction in zip(ahead, directions, strict=True):
                parameter = self._parameters[name]
                change = torch.add(decay * parameter, direction.reshape(shape), alpha=length)
                parameter.sub_(change * finite, alpha=rates[name])
