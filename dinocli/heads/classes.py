"""Naming images after a few labelled examples."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinocli.data.image_set import Indices
from dinocli.data.loader import fixed_sample
from dinocli.embedding.embeddings import top_cosines
from dinocli.errors import UserError
from dinocli.heads.calibration import (
    FEWEST_TO_CALIBRATE,
    Promise,
    fitted_inverse_temperature,
    odds_of,
)
from dinocli.heads.probe import assign_folds, units_of
from dinocli.heads.spreading import MOST_SPREAD, MOST_UNLABELLED, Sample, Spreader

MOST_EXAMPLES = 20_000
_FOLDS = 10
FITTING_STEPS = _FOLDS + 2
_AXES, _RIDGE = 1024, 1
_UNFAMILIAR_SHARE = 0.01
_SUSPECT_ODDS, _FEWEST_TO_SUSPECT = 20, 4


class Guesses(NamedTuple):
    probabilities: Tensor  # [images, classes]
    nearest: Tensor  # the place of the nearest example
    unfamiliar: Tensor


class ClassHead(nn.Module):
    """Maps features to calibrated probabilities, and the nearest example."""

    examples: Tensor  # their last CLS tokens, of length 1
    familiar_from: Tensor  # the cosine with its nearest example below which an image is unfamiliar
    odds: Tensor  # as `Counts` takes them

    def __init__(
        self, weight: Tensor, bias: Tensor, examples: Tensor, familiar_from: float, odds: Tensor
    ) -> None:
        super().__init__()
        self.classifier = nn.Linear(weight.shape[1], len(bias), device="meta")
        self.classifier.load_state_dict({"weight": weight.contiguous(), "bias": bias}, assign=True)
        self.examples, self.odds = nn.Buffer(examples), nn.Buffer(odds)
        self.familiar_from = nn.Buffer(torch.tensor(familiar_from))
        self.requires_grad_(False)

    @classmethod
    def restored(cls, state: Mapping[str, Tensor]) -> "ClassHead":
        if "classifier.weight" not in state:
            raise UserError("This predictor's head is not linear. Learn it again with --examples and --save.")
        weight, bias, examples = (state[key] for key in ("classifier.weight", "classifier.bias", "examples"))
        if "mean" in state:  # version 1
            factor, mean = state["inverse_temperature"], state["mean"]
            weight, bias, examples = factor * weight, factor * (bias - weight @ mean), examples + mean
        return cls(
            weight,
            bias,
            examples,
            float(state["familiar_from"]),
            state.get("odds", odds_of(torch.empty(0, len(bias)))),
        )

    def forward(self, vectors: Tensor) -> Guesses:
        probabilities = self.classifier(F.normalize(vectors, dim=1)).softmax(1)
        tokens = F.normalize(vectors[:, : self.examples.shape[1]], dim=1)
        cosines, nearest = top_cosines(tokens, self.examples, 1)
        return Guesses(probabilities, nearest[:, 0], cosines[:, 0] < self.familiar_from)


def outliers_from(distances: npt.NDArray[np.floating]) -> float:
    """Four times the usual cosine distance, or half the usual cosine. A minority cannot move it."""
    usual = float(np.median(distances))
    return max(min(max(4 * usual, 0.01), (1 + usual) / 2), usual)


def _least_usual_cosine(tokens: Tensor, groups: Indices, copies: Indices) -> float:
    """The first percentile of each example's best cosine, outside its own group and its copies.

    Outliers are left out, or one odd example would make every image familiar.
    """
    barriers = [torch.from_numpy(each) for each in (units_of(groups, copies), copies) if len(set(each)) > 1]
    pairs = [(codes, codes) for codes in barriers or [torch.arange(len(tokens))]]
    distances = 1 - top_cosines(tokens, tokens, 1, pairs)[0][:, 0].clamp(-1, 1).numpy()
    usual = distances[distances <= outliers_from(distances)]
    return 1 - float(np.quantile(usual, 1 - _UNFAMILIAR_SHARE, method="higher"))


class _Ridge:
    """As `Spreader`, on the sample's longest axes, for so many examples that they need no help."""

    def __init__(self, points: Tensor, labels: Tensor, classes: int) -> None:
        self._points, self._targets = points, F.one_hot(labels, classes).float()

    def __call__(self, known: Tensor) -> tuple[Tensor, Tensor]:
        points, targets = self._points[known], self._targets[known]
        points -= (mean := points.mean(0))
        weights = torch.linalg.solve(points.T @ points + _RIDGE * torch.eye(len(mean)), points.T @ targets)
        return weights, targets.mean(0) - mean @ weights


def _learner(
    vectors: Tensor, labels: Tensor, classes: int, width: int
) -> tuple[Sample, Tensor, Spreader | _Ridge]:
    """A sample, every row as a point on its axes, and what fits a layer on those."""
    if len(labels) <= MOST_SPREAD:
        sample = Sample(vectors, width)
        return sample, sample.points, Spreader(sample, labels, classes)
    sample = Sample(vectors[fixed_sample(len(vectors), MOST_UNLABELLED)], width)
    axes = min(_AXES, sample.points.shape[1])
    weights, bias = sample.layer(torch.eye(axes), torch.zeros(axes))
    points = torch.cat([F.normalize(part, dim=1) @ weights + bias for part in vectors.split(_AXES)])
    return sample, points, _Ridge(points, labels, classes)


class Fit(NamedTuple):
    head: ClassHead
    held_out: Tensor  # [examples, classes]: probabilities from the other examples, or NaN if they cannot tell
    promise: Promise | None  # None if too few could be held out


def fit_classes(
    vectors: Tensor,
    labels: Indices,
    groups: Indices,
    copies: Indices,
    width: int,
    advance: Callable[[int], None] = lambda _: None,
    is_taught: npt.NDArray[np.bool_] | None = None,
) -> Fit:
    """Fits on all the examples, and calibrates by cross-validation. Rows after theirs are unlabelled.

    `labels` count from 0 with no gap, and a group of -1 is none. The copies of one picture share a number
    from 0 up. Examples that the backbone `is_taught` with are never asked, since it knows their answers.
    """
    codes, count, classes = torch.from_numpy(labels), len(labels), int(labels.max()) + 1
    sample, points, fitted = _learner(vectors, codes, classes, width)
    advance(1)
    scores, folds = (
        torch.full((count, classes), math.nan),
        assign_folds(labels, units_of(groups, copies), _FOLDS),
    )
    is_new = np.ones(count, bool) if is_taught is None else ~is_taught
    for fold in range(_FOLDS):
        known = np.flatnonzero(~np.isin(copies, copies[folds == fold]))
        asked = np.flatnonzero((folds == fold) & is_new & np.isin(labels, labels[known]))
        if len(asked) and len(set(labels[known])) > 1:
            weights, bias = fitted(torch.from_numpy(known))
            scores[asked] = points[asked] @ weights + bias
        advance(1)
    is_held = scores[:, 0].isfinite()
    factor = fitted_inverse_temperature(scores[is_held], codes[is_held])
    held_out = (factor * scores).softmax(1)
    weights, bias = (factor * each for each in fitted(torch.arange(count)))
    # Without other images, the examples stand for them.
    chances = (points[count:] @ weights + bias).softmax(1) if len(points) > count else held_out[is_held]
    promise = (
        Promise.of(chances.amax(1), held) if (held := int(is_held.sum())) >= FEWEST_TO_CALIBRATE else None
    )
    tokens, (weights, bias) = F.normalize(vectors[:count, :width], dim=1), sample.layer(weights, bias)
    familiar_from = _least_usual_cosine(tokens, groups, copies)
    advance(1)
    return Fit(
        ClassHead(weights.T, bias, tokens, familiar_from, odds_of(held_out[is_held])), held_out, promise
    )


def is_suspect(held_out: Tensor, labels: Tensor) -> Tensor:
    """Whether another class is far likelier than each label. A class of very few examples cannot tell."""
    own = held_out.gather(1, labels[:, None])[:, 0]
    return (held_out.amax(1) > _SUSPECT_ODDS * own) & (labels.bincount()[labels] >= _FEWEST_TO_SUSPECT)
