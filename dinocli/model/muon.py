"""The Muon optimiser. Torch's own takes no convolutions, and no rates as tensors."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from dinocli.distributed import gather_full, own_part, rows_held

# Those of the paper, and of torch.
_MOMENTUM = 0.95
_ITERATIONS = 5
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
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
        self._parameters = parameters
        self._dtype = dtype
        self.momenta = {name: torch.zeros_like(each) for name, each in parameters.items()}

    def step(self, rates: Mapping[str, Tensor], finite: Tensor) -> None:
        """Overwrites the gradients with Nesterov's look-ahead. Where `finite` is false, no state changes."""
        by_shape: dict[torch.Size, dict[str, Tensor]] = defaultdict(dict)
        share = finite * (1 - _MOMENTUM)
        for name, parameter in self._parameters.items():
            if parameter.grad is not None:
                gradient = own_part(parameter.grad).masked_fill_(~finite, 0)
                gradient.lerp_(own_part(self.momenta[name]).lerp_(gradient, share), _MOMENTUM)
                by_shape[parameter.shape][name] = parameter.grad
        for shape, ahead in by_shape.items():
            matrices = torch.stack([gather_full(each).flatten(1) for each in ahead.values()])
            directions = orthogonalised(matrices, self._dtype)
            length = _ROOT_MEAN_SQUARE * max(directions.shape[1:]) ** 0.5
            scales = torch.stack([rates[name] for name in ahead]) * (finite * length)
            changes = (directions * scales[:, None, None]).reshape(-1, *shape)
            parameters = [self._parameters[name] for name in ahead]
            torch._foreach_sub_(list(map(own_part, parameters)), list(map(rows_held, parameters, changes)))
