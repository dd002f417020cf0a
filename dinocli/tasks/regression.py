"""Numbers: a quantity for each image, by ridge regression, with an interval from the held-out errors."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dinocli.data.image_set import Column, Indices
from dinocli.data.label_values import are_numbers, numbers_of
from dinocli.embedding.embeddings import Labelled
from dinocli.embedding.rows import Row, Schema
from dinocli.errors import UserError, counted
from dinocli.evaluation.scores import NumberScores
from dinocli.heads.calibration import FEWEST_TO_CALIBRATE
from dinocli.heads.linear import LinearHead, TrainingSet
from dinocli.tasks.pooled import SHARED_COLUMNS, CardPlace, Fitted, PooledTask
from dinocli.tasks.tallies import Tally
from dinocli.tasks.task import Check, Request

_COVERAGE = 0.95
_OUTPUTS = ("value", "low", "high")
_SAME_VALUE = 0.05  # of the examples' standard deviation, within which an export agrees


class NumberHead(LinearHead):
    """Its values are the guess, and the two ends of its interval."""

    margin: Tensor  # NaN if too few examples could be held out
    least: Tensor  # 0 where no example is negative, as with weights and counts; otherwise -inf

    def activate(self, scores: Tensor) -> Tensor:
        return torch.cat([scores, scores - self.margin, scores + self.margin], 1).maximum(self.least)


class _NumberTally(Tally):
    def __init__(self) -> None:
        super().__init__()
        self._total = 0.0
        self._lowest = math.inf
        self._highest = -math.inf

    def add(self, group: str, answer: Row, values: list[float]) -> None:
        super().add(group, answer, values)
        if not answer["unfamiliar"]:
            self._total += answer["value"]
            self._lowest = min(self._lowest, answer["value"])
            self._highest = max(self._highest, answer["value"])

    def summary(self) -> dict[str, Any]:
        if not (count := self.images - self.unfamiliar):
            return {"values": None}
        return {"values": {"mean": self._total / count, "lowest": self._lowest, "highest": self._highest}}

    def in_words(self) -> str:
        found = self.summary()["values"]
        line = found and "The values run from {lowest:.4g} to {highest:.4g}, with a mean of {mean:.4g}."
        return f"{line.format(**found) if found else ''} {super().in_words()}".strip()


class Regressor(PooledTask):
    name = "numbers"
    settings = frozenset({"page"})
    head_class = NumberHead
    entry = "typed"
    page_hint = "The highest values come first. Type a number to correct one, or accept it."

    @classmethod
    def suits(cls, request: Request) -> bool:
        return are_numbers(request.labelled.labels)

    @classmethod
    def check_labels(cls, labelled: Labelled, rows: Indices, source: str) -> None:
        if len(np.unique(numbers_of(labelled.labels.take(rows), source))) < 2:
            raise UserError(f"{source}: every example has the same number. Give some with another.")

    @classmethod
    def fit_head(cls, data: TrainingSet, labels: Column) -> Fitted:
        truth = numbers_of(labels, "the examples")
        centre = truth.mean()
        spread = truth.std() or 1
        targets = torch.from_numpy((truth - centre) / spread).float()[:, None]
        (weights, bias), scores = data.fit_ridge(targets, strata=truth.argsort().argsort())
        least = 0 if truth.min() >= 0 else -math.inf
        held_out = (scores.double() * spread + centre).clamp(min=least)
        is_held = held_out[:, 0].isfinite().numpy()
        found = NumberScores(truth[is_held], held_out[is_held, 0].numpy())
        facts: dict[str, Any] = dict.fromkeys(("r2", "mae", "rmse", "margin"))
        if len(found.truth) >= FEWEST_TO_CALIBRATE:
            # Conformal prediction: a new error is as likely to fall in any gap between the held-out ones.
            errors = np.sort(np.abs(found.guesses - found.truth))
            rank = min(math.ceil(_COVERAGE * (len(errors) + 1)), len(errors))
            facts = found.summary() | {"margin": float(errors[rank - 1])}
        margin = math.nan if facts["margin"] is None else facts["margin"]
        tensors = data.head_tensors(weights * spread, bias * spread + centre)
        head = NumberHead(tensors | {"margin": torch.tensor(margin), "least": torch.tensor(float(least))})
        facts |= {"spread": float(spread), "examples_range": [float(truth.min()), float(truth.max())]}
        return Fitted(head, [], facts, torch.from_numpy(truth)[:, None].expand(-1, len(_OUTPUTS)), held_out)

    @classmethod
    def quality_in_words(cls, facts: dict[str, Any], is_saved: bool) -> str:
        span = "Their numbers run from {:.6g} to {:.6g}.".format(*facts["examples_range"])
        if facts["r2"] is None:
            return (
                f"{span} Fewer than {FEWEST_TO_CALIBRATE} can be held out, so the error is not known, and "
                "there are no intervals."
            )
        useless = " That is no better than always guessing the mean." if facts["r2"] <= 0 else ""
        return (
            f"{span} On {counted(facts['held_out'], 'held-out example')}, the mean error is "
            f"{facts['mae']:.3g}, and R² is {facts['r2']:.0f}%.{useless} The 95% interval of a value is "
            f"±{facts['margin']:.3g}."
        )

    @property
    def columns(self) -> Schema:
        return dict.fromkeys(_OUTPUTS, float) | SHARED_COLUMNS

    def _rounded(self, value: float, digits: int) -> float:
        """Keep so many digits of the examples' spread."""
        return round(value, digits - 1 - math.floor(math.log10(self.facts["spread"])))

    def answer(self, values: list[float], given: list[float] | None) -> Row:
        rounded = (None if math.isnan(each) else self._rounded(each, 4) for each in values)
        return dict(zip(_OUTPUTS, given or rounded, strict=True))

    def tally(self) -> Tally:
        return _NumberTally()

    def card(self, answer: Row) -> CardPlace:
        value, low, high = (answer[key] and self._rounded(answer[key], 2) for key in _OUTPUTS)
        return CardPlace(0, -answer["value"], "" if low is None else f"{low:g} to {high:g}", f"{value:.12g}")

    def graph_outputs(self, values: Tensor) -> dict[str, Tensor]:
        return dict(zip(_OUTPUTS, values.unbind(1), strict=True))

    def compare(self, ours: Tensor, theirs: Tensor) -> Check:
        difference = abs(float(ours[0] - theirs[0])) / self.facts["spread"]
        return Check(difference, difference <= _SAME_VALUE)
