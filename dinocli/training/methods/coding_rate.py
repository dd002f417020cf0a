"""The coding-rate method, for training from scratch: two views agree, and the batch spreads out."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinocli import distributed
from dinocli.errors import UserError
from dinocli.model.backbone import ModelSpec, Tokens
from dinocli.training.augment import Augmentation, ViewSpec
from dinocli.training.methods.base import (
    Collapse,
    LossTerm,
    Method,
    MethodContext,
    Network,
    StepContext,
    Targets,
    Teacher,
)
from dinocli.training.recipe.keys import Resolver
from dinocli.training.recipe.schema import CodingRate as Settings

HEAD = "projection"


class Projection(Targets):
    """Each view is the other's target, so all that the terms share is the head's output."""

    def __init__(self, student: Network, images: int, epsilon: float) -> None:
        self._head = student.heads[HEAD]
        self.images = images
        self.epsilon = epsilon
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
    count = 2 * targets.images
    dimensions = vectors.shape[1]
    own = vectors.T @ vectors
    # The whole batch's value, with a gradient for this rank's rows.
    gram = distributed.all_reduce(own.detach().clone()) + (own - own.detach())
    matrix = torch.eye(dimensions, device=own.device) + dimensions / (count * targets.epsilon**2) * gram
    factor: Tensor = torch.linalg.cholesky_ex(matrix)[0]  # which does not wait for the device
    loss = -2 * factor.diagonal().log().sum() / min(count, dimensions)
    return loss.detach() / distributed.world_size() + (loss - loss.detach())


class Spread(LossTerm[Projection]):
    def __call__(self, tokens: Tokens, targets: Projection, view: str, rows: slice) -> Tensor:
        return _spread(targets.of(tokens), targets)


class ClsSpread(LossTerm[Projection]):
    """The head can spread tokens that lie along a few directions, but k-NN sees the tokens themselves."""

    def __call__(self, tokens: Tokens, targets: Projection, view: str, rows: slice) -> Tensor:
        return _spread(F.normalize(tokens.cls.float(), dim=1), targets)


VIEW = "global"
# A guess: below this share of the way from one direction to all of them, the batch is one point.
_LEAST_SPREAD = 0.05


@dataclass(frozen=True)
class CodingRate(Method[Projection]):
    views: Mapping[str, ViewSpec]
    terms: Sequence[LossTerm[Projection]]
    settings: Settings
    directions: int  # that a batch can fill
    share_for_evaluations: ClassVar[float] = 0.03  # its models are so small that reading the files counts

    def heads(self, width: int) -> dict[str, nn.Module]:
        hidden = self.settings.head_width
        dimensions = self.settings.dimensions
        return {HEAD: nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, dimensions))}

    def teacher(self, student: Network, copy_student: Callable[[], Network]) -> NoTeacher:
        return NoTeacher(student, self.settings.epsilon)

    def flops(self, model: ModelSpec) -> float:
        # Two views, three passes each.
        return 12 * self.settings.head_width * (model.arch.width + self.settings.dimensions)

    def _spread_over(self, directions: int) -> float:
        """The term's value for vectors that fill so many directions evenly."""
        each = math.log1p(self.settings.dimensions / (directions * self.settings.epsilon**2))
        return -directions * each / self.directions

    def bounds(self) -> dict[str, float]:
        return {"spread": self._spread_over(1)}

    def collapse(self, health: Mapping[str, float]) -> Collapse | None:
        worst = self._spread_over(1)
        best = self._spread_over(self.directions)
        if worst - health["spread"] >= _LEAST_SPREAD * (worst - best):
            return None
        return Collapse("one direction", "Check that the images differ, or raise coding_rate.weight.")


def plan_coding_rate(resolver: Resolver, context: MethodContext) -> CodingRate:
    settings = resolver.recipe.coding_rate
    crops = resolver.recipe.crops.global_
    if context.batch_size < 2:
        raise UserError(
            "coding_rate spreads images apart, so it needs 2 or more, in the data and in train.batch_size."
        )
    augmentation = Augmentation.resolve(resolver, context.size, context.quarter_turns)
    share = distributed.even_share(context.batch_size)
    terms = (
        Alignment("alignment", 1.0, (VIEW,), share),
        Spread("spread", settings.weight, (VIEW,), share),
        ClsSpread("cls_spread", settings.cls_weight, (VIEW,), share, backbone_only=True),
    )
    return CodingRate(
        {VIEW: ViewSpec(context.size, crops.scale, augmentation, crops.blur, crops.solarize)},
        [term for term in terms if term.weight],
        settings,
        min(2 * context.batch_size, settings.dimensions),
    )
