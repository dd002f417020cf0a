"""Signs of how training is going that need no labels."""

import math

import torch
from torch import Tensor

from dinocli import ranks
from dinocli.errors import log
from dinocli.features.embedder import Vectors
from dinocli.methods.dinov2.balancing import Targets
from dinocli.recipe.schedules import in_steps, resolved
from dinocli.recipe.schema import Recipe

# In nats. A healthy teacher's output tells far more than this about which image it saw.
_LEAST_INFORMATION = 0.02
_ROWS_IN_A_ROW, _EARLIEST_STEP = 5, 20


def teacher_health(targets: Targets, rows: Tensor) -> dict[str, Tensor]:
    entropy, total = rows.new_zeros(()), torch.zeros_like(targets.offset)
    winners = torch.zeros_like(total)
    for tile in targets.probabilities(rows):
        entropy = entropy + torch.special.entr(tile).sum()
        total = total + tile.sum(0)
        winners = winners.scatter(0, tile.argmax(-1), 1.0)
    count = len(rows) * ranks.count()
    entropy, total, winners = map(ranks.summed, (entropy, total, winners))
    return {
        "teacher_entropy": entropy / count,
        "mean_entropy": torch.special.entr(total / count).sum(),
        "prototypes_used": (winners > 0).sum(),
    }


def effective_rank(features: Vectors) -> float:
    """RankMe (Garrido et al. 2023): the exponential of the entropy of the singular values."""
    singular = torch.linalg.svdvals(torch.from_numpy(features).double())
    return float(torch.special.entr(singular / singular.sum().clamp_min(1e-30)).sum().exp())


def collapse_of(figures: dict[str, float], prototypes: int) -> str | None:
    """A collapsed teacher says the same of every image: either one prototype, or all alike."""
    if figures["mean_entropy"] - figures["teacher_entropy"] >= _LEAST_INFORMATION:
        return None
    return "uniform" if figures["mean_entropy"] > math.log(prototypes) / 2 else "one prototype"


class CollapseWatch:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        steps: int = resolved(recipe.train.steps)
        # A fresh model says the same of every image too, until the warm-up has moved it.
        self._from_step = in_steps(recipe.optimizer.head_warmup, steps) or in_steps(
            recipe.optimizer.lr.warmup, steps
        )
        self._from_step = max(self._from_step, _EARLIEST_STEP)
        self._streak = 0
        self._warned = False

    def look(self, step: int, figures: dict[str, float]) -> str | None:
        """The kind of collapse, while there is one. It warns the first time."""
        kind = (
            collapse_of(figures, resolved(self._recipe.head.prototypes)) if step > self._from_step else None
        )
        self._streak = self._streak + 1 if kind else 0
        if kind is None or self._streak < _ROWS_IN_A_ROW:
            return None
        if not self._warned:
            self._warned = True
            log.warning(
                f"Step {step:,}: the teacher gives every image the same output ({kind}). {self._advice(kind)}"
            )
        return kind

    def _advice(self, kind: str) -> str:
        recipe = self._recipe
        if kind == "one prototype":
            if recipe.teacher.balance != "sinkhorn":
                return "This is a collapse. Set teacher.balance=sinkhorn, or raise teacher.temperature."
            return "This is a collapse. Raise teacher.temperature, or lower optimizer.lr."
        if recipe.model.init is None and (recipe.model.layerscale or 1) < 0.01:
            return (
                "If that lasts, nothing is learned. In a short run raise model.layerscale to 1; or "
                "lower teacher.temperature."
            )
        return "If that lasts, nothing is learned. Lower teacher.temperature, or lower optimizer.lr."
