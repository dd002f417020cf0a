"""The mathematics of DINOv2's losses: the head, centring and Sinkhorn, the cross-entropy, and KoLeo."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinocli import distributed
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


SINKHORN_ROUNDS = 3


def tile_rows(prototypes: Tensor) -> int:
    """Rows of logits that exist at one time: enough to keep the device's matrix units busy."""
    elements = 2**25 if prototypes.is_cpu else 2**27
    return max(16, elements // len(prototypes))


def check_temperature(temperature: float | Tensor) -> None:
    """A tensor comes from a recipe's schedule, which is checked already, and reading it would wait."""
    if not (isinstance(temperature, Tensor) or temperature > 0):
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
    temperature: float | Tensor
    offset: Tensor  # [K], float32

    def __post_init__(self) -> None:
        check_temperature(self.temperature)

    def scores(self, rows: Tensor) -> Iterator[Tensor]:
        inverse_temperature = self.offset.new_ones(1) / self.temperature
        for tile in rows.split(tile_rows(self.prototypes)):
            yield torch.addcmul(self.offset, logits_of(tile, self.prototypes), inverse_temperature)

    def probabilities(self, rows: Tensor) -> Iterator[Tensor]:
        return (scores.softmax(-1) for scores in self.scores(rows))


def centered(prototypes: Tensor, temperature: float | Tensor, center: Tensor) -> Distribution:
    check_temperature(temperature)
    return Distribution(prototypes, temperature, center / -temperature)


def _row_weights(rows: Tensor, is_real: Tensor | None) -> Tensor:
    return rows.new_ones(len(rows)) if is_real is None else is_real.to(rows.dtype)


def sinkhorn(
    prototypes: Tensor, temperature: float | Tensor, rows: Tensor, is_real: Tensor | None = None
) -> Distribution:
    """Scaling the rows is the softmax itself, so only the columns' scales are kept, as logarithms.

    It spans the rows of every rank, but for those that are not real.
    """
    zeros = torch.zeros(len(prototypes), device=prototypes.device)
    targets = Distribution(prototypes, temperature, zeros)
    weights = _row_weights(rows, is_real).float().split(tile_rows(prototypes))
    # logsumexp subtracts each column's own maximum. Later column sums are at least 1/K, so are safe.
    log_sums = torch.full_like(zeros, -torch.inf)
    for scores, of_tile in zip(targets.scores(rows), weights, strict=True):
        log_sums = torch.logaddexp(log_sums, scores.add_(of_tile.log()[:, None]).logsumexp(0))
    targets = Distribution(prototypes, temperature, -distributed.log_summed(log_sums))
    for _ in range(SINKHORN_ROUNDS - 1):
        tiles = zip(targets.probabilities(rows), weights, strict=True)
        sums = sum((of_tile.to(tile.dtype) @ tile for tile, of_tile in tiles), zeros)
        targets = Distribution(prototypes, temperature, targets.offset - distributed.all_reduce(sums).log())
    return targets


def moved_center(
    center: Tensor, prototypes: Tensor, rows: Tensor, momentum: float, is_real: Tensor | None = None
) -> Tensor:
    """The mean of the logits is the logits of the mean row, so none of them is needed."""
    weights = _row_weights(rows, is_real)
    sums = distributed.all_reduce(torch.cat([weights @ rows, weights.sum()[None]]))
    return torch.where(sums[-1] > 0, center.lerp(prototypes @ (sums[:-1] / sums[-1]), 1 - momentum), center)


_CACHED_ELEMENTS = 2**18


def loss_and_slope(
    student: Tensor, teacher: Tensor, offset: Tensor, inverse_temperature: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Logits [rows, crops, K] of each → the loss of each row, and `weights` times its slope in the scores."""
    target = torch.addcmul(offset, teacher.float(), inverse_temperature[1]).softmax(-1)
    target = target.mean(1, keepdim=True) if target.shape[1] > 1 else target
    log_student = (student.float() * inverse_temperature[0]).log_softmax(-1)
    loss = -(target * log_student).sum((1, 2))
    return loss, ((log_student.exp() - target) * weights[:, None, None]).to(student.dtype)


def _in_cache_sized_pieces(
    student: Tensor, teacher: Tensor, offset: Tensor, inverse_temperature: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    rows = max(1, _CACHED_ELEMENTS // student[0].numel())
    losses = []
    for logits, target, weight in zip(
        student.split(rows), teacher.split(rows), weights.split(rows), strict=True
    ):
        loss, slope = loss_and_slope(logits, target, offset, inverse_temperature, weight)
        logits.copy_(slope)
        losses.append(loss)
    return torch.cat(losses), student


@cache
def _kernel(on_cpu: bool, compiled: bool) -> Callable[..., tuple[Tensor, Tensor]]:
    if on_cpu:
        return _in_cache_sized_pieces
    if not compiled:
        return loss_and_slope
    fused = torch.compile(loss_and_slope, dynamic=False)

    def any_row_count(
        student: Tensor, teacher: Tensor, offset: Tensor, inverse_temperature: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        for tensor in (student, teacher, weights):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return fused(student, teacher, offset, inverse_temperature, weights)

    return any_row_count


class _Precomputed(torch.autograd.Function):
    """A loss for which the gradient of loss · factor in `x` is known already."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, gradient: Tensor, factor: Tensor) -> Tensor:
        ctx.save_for_backward(gradient, factor)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None, None, None]:
        gradient, factor = ctx.saved_tensors
        if incoming.device.type != "mps":  # torch 2.11 has no kernel for it there
            torch._assert_async(incoming == factor, "A term may not scale this loss. Scale its shares.")
        return gradient, None, None, None


class PrototypeLoss:
    """One head's losses over one optimiser step."""

    def __init__(
        self,
        prototypes: Tensor,
        temperature: float,
        dtype: torch.dtype,
        loss_scale: Tensor,
        compiled: bool = False,
    ) -> None:
        check_temperature(temperature)
        self._prototypes = prototypes
        self._working = prototypes.detach().to(dtype)
        self._gradient = torch.zeros_like(prototypes)
        self._temperature = temperature
        self._loss_scale = loss_scale
        self._kernel = _kernel(prototypes.is_cpu, compiled)

    def __call__(
        self, student: Tensor, teacher: Tensor, targets: Distribution, weights: Tensor, term_weight: float
    ) -> Tensor:
        """Σ over rows of weight · Σ over the student's crops of its mean cross-entropy with the teacher's.

        `student` and `teacher` are [rows, crops, bottleneck], and their crop counts may differ.
        The gradients are computed here, so the backward pass must bring term_weight · loss_scale.
        """
        if (
            not len(student) == len(teacher) == len(weights)
            or targets.prototypes.shape != self._working.shape
        ):
            raise UserError(
                f"The shapes of the student's {list(student.shape)}, the teacher's {list(teacher.shape)} "
                f"and the weights' {list(weights.shape)} rows, or of their prototypes, do not match."
            )
        loss = weights.new_zeros(())
        # A tensor, so that a scheduled temperature does not cause a new compilation.
        inverse_temperature = torch.stack([loss + 1 / self._temperature, loss + 1 / targets.temperature])
        slopes = weights * self._loss_scale * (term_weight / self._temperature)
        rows = student.detach().to(self._working.dtype)
        gradient = torch.empty_like(student)
        size = max(1, tile_rows(self._working) // max(student.shape[1], teacher.shape[1]))
        for first in range(0, len(student), size):
            tile = slice(first, first + size)
            losses, slope = self._kernel(
                logits_of(rows[tile], self._working),
                logits_of(teacher[tile], targets.prototypes),
                targets.offset,
                inverse_temperature,
                slopes[tile].clone(),
            )
            loss = loss + losses @ weights[tile]
            gradient[tile] = slope @ self._working
            self._gradient += slope.flatten(0, 1).T @ rows[tile].flatten(0, 1)
        out: Tensor = _Precomputed.apply(student, loss, gradient, self._loss_scale * term_weight)
        return out

    def backward_to_prototypes(self) -> None:
        """Pass on the gradient that all tiles have added up."""
        self._prototypes.backward(self._gradient)


def _sum_over_groups(points: Tensor) -> Tensor:
    """[..., images in a group, width], of unit length."""
    with torch.no_grad():
        # From differences: a fresh model's tokens are so alike that their cosines all round to 1.
        offsets = points - points.mean(-2, keepdim=True)
        distances = offsets.square().sum(-1)[..., None, :] - 2 * offsets @ offsets.transpose(-1, -2)
        distances.diagonal(dim1=-2, dim2=-1).fill_(torch.inf)
        nearest = distances.argmin(-1, keepdim=True)
    neighbours = points.gather(-2, nearest.expand_as(points))
    # The norm's gradient is 0 at 0, so equal tokens stay finite.
    gaps: Tensor = torch.linalg.vector_norm(points - neighbours, dim=-1)
    return -(gaps + 1e-8).log().sum()


def koleo_sum(cls: Tensor, group: int) -> Tensor:
    """Summed over images and global crops. `cls` is [images, crops, width] and starts at a group's start."""
    points = F.normalize(cls, dim=-1, eps=1e-8).transpose(0, 1)
    whole = len(cls) // group * group
    total = cls.new_zeros(())
    if group > 1 and whole:
        total = total + _sum_over_groups(points[:, :whole].unflatten(1, (-1, group)))
    if len(cls) - whole > 1:
        total = total + _sum_over_groups(points[:, whole:])
    return total
