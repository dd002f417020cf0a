"""The teacher's distribution.

Centering and Sinkhorn-Knopp both come down to one offset for each prototype, added before a softmax.
Once that offset is known, any tile of rows can be computed on its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dinocli import ranks
from dinocli.errors import UserError

SINKHORN_ROUNDS = 3


def tile_rows(prototypes: Tensor) -> int:
    """Rows of logits that exist at one time: enough to keep the device's matrix units busy."""
    elements = 2**25 if prototypes.is_cpu else 2**27
    return max(16, elements // len(prototypes))


def check_temperature(temperature: float) -> None:
    if not temperature > 0:
        raise UserError(f"A temperature must be above 0, not {temperature}.")


def logits_of(rows: Tensor, prototypes: Tensor) -> Tensor:
    if rows.shape[-1] != prototypes.shape[-1]:
        raise UserError(
            f"Rows of shape {list(rows.shape)} do not fit prototypes of {list(prototypes.shape)}."
        )
    return rows.to(prototypes.dtype) @ prototypes.T


@dataclass(frozen=True)
class Distribution:
    """softmax(rows · prototypes / temperature + offset)."""

    prototypes: Tensor  # [K, bottleneck], scaled by the gain, in the working precision
    temperature: float
    offset: Tensor  # [K], float32

    def __post_init__(self) -> None:
        check_temperature(self.temperature)

    def scores(self, rows: Tensor) -> Iterator[Tensor]:
        for tile in rows.split(tile_rows(self.prototypes)):
            yield torch.add(self.offset, logits_of(tile, self.prototypes), alpha=1 / self.temperature)

    def probabilities(self, rows: Tensor) -> Iterator[Tensor]:
        return (scores.softmax(-1) for scores in self.scores(rows))


def centered(prototypes: Tensor, temperature: float, center: Tensor) -> Distribution:
    check_temperature(temperature)
    return Distribution(prototypes, temperature, center / -temperature)


def sinkhorn(prototypes: Tensor, temperature: float, rows: Tensor) -> Distribution:
    """Scaling the rows is the softmax itself, so only the columns' scales are kept, as logarithms.

    It spans the rows of every rank.
    """
    zeros = torch.zeros(len(prototypes), device=prototypes.device)
    targets = Distribution(prototypes, temperature, zeros)
    # logsumexp subtracts each column's own maximum. Later column sums are at least 1/K, so are safe.
    log_sums = torch.full_like(zeros, -torch.inf)
    for scores in targets.scores(rows):
        log_sums = torch.logaddexp(log_sums, scores.logsumexp(0))
    targets = Distribution(prototypes, temperature, -ranks.log_summed(log_sums))
    for _ in range(SINKHORN_ROUNDS - 1):
        sums = sum((tile.sum(0) for tile in targets.probabilities(rows)), zeros)
        targets = Distribution(prototypes, temperature, targets.offset - ranks.summed(sums).log())
    return targets


def moved_center(center: Tensor, prototypes: Tensor, rows: Tensor, momentum: float) -> Tensor:
    """The mean of the logits is the logits of the mean row, so none of them is needed."""
    sums = ranks.summed(torch.cat([rows.sum(0), rows.new_full((1,), len(rows))]))
    return torch.where(sums[-1] > 0, center.lerp(prototypes @ (sums[:-1] / sums[-1]), 1 - momentum), center)
