"""The coding-rate loss as a `Method`: its two views and its head, from a recipe."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from dinocli import ranks
from dinocli.data.views.spec import Augmentation, ViewSpec
from dinocli.errors import UserError
from dinocli.methods.base import Basis, Collapse, LossTerm, Method, Network
from dinocli.methods.coding_rate.terms import HEAD, Alignment, ClsSpread, NoTeacher, Projection, Spread
from dinocli.model.backbone import ModelSpec
from dinocli.recipe.resolving import Resolver
from dinocli.recipe.schema import CodingRate as Settings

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
        hidden, dimensions = self.settings.head_width, self.settings.dimensions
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
        worst, best = self._spread_over(1), self._spread_over(self.directions)
        if worst - health["spread"] >= _LEAST_SPREAD * (worst - best):
            return None
        return Collapse("one direction", "Check that the images differ, or raise coding_rate.weight.")


def plan_coding_rate(resolver: Resolver, basis: Basis) -> CodingRate:
    settings, crops = resolver.recipe.coding_rate, resolver.recipe.crops.global_
    if basis.batch_size < 2:
        raise UserError(
            "coding_rate spreads images apart, so it needs 2 or more, in the data and in train.batch_size."
        )
    augmentation = Augmentation.resolve(resolver, basis.size, basis.quarter_turns)
    share = ranks.even_share(basis.batch_size)
    terms = (
        Alignment("alignment", 1.0, (VIEW,), share),
        Spread("spread", settings.weight, (VIEW,), share),
        ClsSpread("cls_spread", settings.cls_weight, (VIEW,), share, backbone_only=True),
    )
    return CodingRate(
        {VIEW: ViewSpec(basis.size, crops.scale, augmentation, crops.blur, crops.solarize)},
        [term for term in terms if term.weight],
        settings,
        min(2 * basis.batch_size, settings.dimensions),
    )
