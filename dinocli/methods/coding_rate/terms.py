"""The loss: an image's two views point the same way, and the batch as a whole fills every direction."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli import ranks
from dinocli.methods.base import LossTerm, Network, StepContext, Targets, Teacher
from dinocli.model.backbone import Tokens

HEAD = "projection"


class Projection(Targets):
    """Each view is the other's target, so all that the terms share is the head's output."""

    def __init__(self, student: Network, images: int, epsilon: float) -> None:
        self._head, self.images, self.epsilon = student.heads[HEAD], images, epsilon
        self._vectors: Tensor | None = None

    def of(self, tokens: Tokens) -> Tensor:
        """[2 · images, dimensions], each of length 1. A rank's whole share comes in one slice."""
        if self._vectors is None:
            self._vectors = F.normalize(self._head(tokens.cls.float()), dim=1)
        return self._vectors


class NoTeacher(Teacher[Projection]):
    def __init__(self, student: Network, epsilon: float) -> None:
        super().__init__(student)
        self._epsilon = epsilon

    def targets(self, step: StepContext) -> Projection:
        return Projection(self.student, step.images, self._epsilon)


class Alignment(LossTerm[Projection]):
    def __call__(self, tokens: Tokens, targets: Projection, view: str, rows: slice) -> Tensor:
        vectors = targets.of(tokens)
        return (1 - (vectors[::2] * vectors[1::2]).sum(1)).sum() / targets.images


def _spread(vectors: Tensor, targets: Projection) -> Tensor:
    """Minus log det(I + d/(nε²) ZᵀZ), over the number of directions that the batch can fill."""
    count, dimensions = 2 * targets.images, vectors.shape[1]
    own = vectors.T @ vectors
    # The whole batch's value, with a gradient for this rank's rows.
    gram = ranks.summed(own.detach().clone()) + (own - own.detach())
    matrix = torch.eye(dimensions, device=own.device) + dimensions / (count * targets.epsilon**2) * gram
    factor: Tensor = torch.linalg.cholesky_ex(matrix)[0]  # which does not wait for the device
    loss = -2 * factor.diagonal().log().sum() / min(count, dimensions)
    return loss.detach() / ranks.count() + (loss - loss.detach())


class Spread(LossTerm[Projection]):
    def __call__(self, tokens: Tokens, targets: Projection, view: str, rows: slice) -> Tensor:
        return _spread(targets.of(tokens), targets)


class ClsSpread(LossTerm[Projection]):
    """The head can spread tokens that lie along a few directions, but k-NN sees the tokens themselves."""

    def __call__(self, tokens: Tokens, targets: Projection, view: str, rows: slice) -> Tensor:
        return _spread(F.normalize(tokens.cls.float(), dim=1), targets)
