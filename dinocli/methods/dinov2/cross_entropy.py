"""The cross-entropy behind DINO and iBOT, tile by tile, with its gradient written out.

Autograd would keep several rows × K matrices alive for the whole batch. Here each tile's logits are
used at once for the loss and for both gradients, then dropped.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dinocli.errors import UserError
from dinocli.methods.dinov2.balancing import Distribution, check_temperature, logits_of, tile_rows

_CACHED_ELEMENTS = 2**18


def loss_and_slope(
    student: Tensor, teacher: Tensor, offset: Tensor, sharpness: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Logits [rows, crops, K] of each → the loss of each row, and `weights` times its slope in the scores."""
    target = torch.addcmul(offset, teacher.float(), sharpness[1]).softmax(-1)
    target = target.mean(1, keepdim=True) if target.shape[1] > 1 else target
    log_student = (student.float() * sharpness[0]).log_softmax(-1)
    loss = -(target * log_student).sum((1, 2))
    return loss, ((log_student.exp() - target) * weights[:, None, None]).to(student.dtype)


def _in_cache_sized_pieces(
    student: Tensor, teacher: Tensor, offset: Tensor, sharpness: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    rows = max(1, _CACHED_ELEMENTS // student[0].numel())
    losses = []
    for logits, target, weight in zip(
        student.split(rows), teacher.split(rows), weights.split(rows), strict=True
    ):
        loss, slope = loss_and_slope(logits, target, offset, sharpness, weight)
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
        student: Tensor, teacher: Tensor, offset: Tensor, sharpness: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        for tensor in (student, teacher, weights):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return fused(student, teacher, offset, sharpness, weights)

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
        sharpness = torch.stack([loss + 1 / self._temperature, loss + 1 / targets.temperature])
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
                sharpness,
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
