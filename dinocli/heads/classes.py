"""The head for classes: a calibrated linear layer, learned from a few labelled images and many others."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.image_set import Indices
from dinocli.errors import UserError
from dinocli.heads.calibration import (
    FEWEST_TO_CALIBRATE,
    AccuracyEstimate,
    fitted_inverse_temperature,
    odds_of,
)
from dinocli.heads.linear import Layer, LinearHead, TrainingSet, ridge
from dinocli.heads.spreading import Spreader

_PENALTY = 1
_SUSPECT_ODDS = 20
_FEWEST_TO_SUSPECT = 4


class ClassHead(LinearHead):
    """Its values are the classes' probabilities."""

    odds: Tensor  # as `Counts` takes them

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        if "classifier.weight" not in tensors:
            raise UserError("This predictor's head is not linear. Learn it again with --examples and --save.")
        weight = tensors["classifier.weight"]
        bias = tensors["classifier.bias"]
        examples = tensors["examples"]
        if "mean" in tensors:  # version 1 stored these apart from the layer
            factor = tensors["inverse_temperature"]
            bias = factor * (bias - weight @ tensors["mean"])
            weight = factor * weight
            examples = examples + tensors["mean"]
        super().__init__(
            {
                "classifier.weight": weight,
                "classifier.bias": bias,
                "examples": examples,
                "familiar_from": tensors["familiar_from"].float(),
                "odds": tensors.get("odds", odds_of(torch.empty(0, len(bias)))),
            }
        )

    def activate(self, scores: Tensor) -> Tensor:
        return scores.softmax(1)


def class_learner(data: TrainingSet, labels: Tensor, classes: int) -> Callable[[Tensor], Layer]:
    """A function from some of the examples to a layer on `data.points`.

    Few examples are helped by the unlabelled images. Many need only ridge regression.
    """
    if data.has_few_examples:
        return Spreader(data.sample, labels, classes)

    def fit(known: Tensor) -> Layer:
        weights, bias = ridge(data.points[known], F.one_hot(labels[known], classes).float(), [_PENALTY])
        return weights[0], bias[0, 0]

    return fit


class Fit(NamedTuple):
    head: ClassHead
    held_out: Tensor  # [examples, classes]: probabilities from the other examples, or NaN if they cannot tell
    estimate: AccuracyEstimate | None  # None if too few could be held out


def fit_classes(data: TrainingSet, labels: Indices) -> Fit:
    """Fit on all the examples, and calibrate by cross-validation. `labels` count from 0 with no gap."""
    codes = torch.from_numpy(labels)
    count = len(labels)
    classes = int(labels.max()) + 1
    learner = class_learner(data, codes, classes)
    scores = torch.full((count, classes), math.nan)
    for known, asked in data.folds(labels):
        asked = asked[np.isin(labels[asked], labels[known])]
        if len(asked) and len(set(labels[known])) > 1:
            weights, bias = learner(torch.from_numpy(known))
            scores[asked] = data.points[asked] @ weights + bias
    is_held = scores[:, 0].isfinite()
    factor = fitted_inverse_temperature(scores[is_held], codes[is_held])
    held_out = (factor * scores).softmax(1)
    weights, bias = (factor * each for each in learner(torch.arange(count)))
    # Without other images, the examples stand for them.
    others = data.points[count:]
    chances = (others @ weights + bias).softmax(1) if len(others) else held_out[is_held]
    held = int(is_held.sum())
    estimate = AccuracyEstimate.of(chances.amax(1), held) if held >= FEWEST_TO_CALIBRATE else None
    head = ClassHead(data.head_tensors(weights, bias) | {"odds": odds_of(held_out[is_held])})
    return Fit(head, held_out, estimate)


def is_suspect(held_out: Tensor, labels: Tensor) -> Tensor:
    """Whether another class is far likelier than each label. A class of very few examples cannot tell."""
    own = held_out.gather(1, labels[:, None])[:, 0]
    return (held_out.amax(1) > _SUSPECT_ODDS * own) & (labels.bincount()[labels] >= _FEWEST_TO_SUSPECT)
