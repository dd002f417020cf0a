"""Logistic regression on frozen features, and folds to cross-validate it."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.image_set import Indices
from dinocli.data.loader import Stream, generator

FOLDS = 5


_LOGITS_AT_ONCE = 2**24


class Probe:
    def __init__(self, features: Tensor, labels: Tensor) -> None:
        self._mean = features.mean(0)
        deviation = features.std(0, correction=0)
        self._deviation = torch.where(deviation > 0, deviation, 1)
        self._features = (features - self._mean).div_(self._deviation)
        self._classes, self._labels = labels.unique(return_inverse=True)
        self._weights = features.new_zeros(features.shape[1] + 1, len(self._classes), requires_grad=True)
        self._rows = max(1, _LOGITS_AT_ONCE // len(self._classes))

    def _logits(self, features: Tensor) -> Tensor:
        return torch.addmm(self._weights[-1], features, self._weights[:-1])

    def fit(self, c: float) -> "Probe":
        """Starts from the last fit, so that a path of rising C is cheap."""
        count = len(self._labels)
        search = torch.optim.LBFGS(
            [self._weights], max_iter=300, history_size=20, tolerance_grad=1e-5, line_search_fn="strong_wolfe"
        )

        def objective() -> float:
            search.zero_grad()
            penalty = self._weights[:-1].square().sum() / (2 * c * count)
            penalty.backward()
            total = penalty.item()
            for features, labels in zip(
                self._features.split(self._rows), self._labels.split(self._rows), strict=True
            ):
                loss = F.cross_entropy(self._logits(features), labels, reduction="sum") / count
                loss.backward()
                total += loss.item()
            return total

        search.step(objective)
        return self

    @torch.no_grad()
    def logits(self, features: Tensor, classes: int) -> Tensor:
        """[rows, classes], with -inf for those that it never saw."""
        found = self._logits((features - self._mean) / self._deviation)
        return found.new_full((len(found), classes), -torch.inf).index_copy_(1, self._classes, found)

    @torch.no_grad()
    def ranking(self, features: Tensor) -> Tensor:
        """[rows, 5]: the likeliest classes, and -1 past the last."""
        parts = (self._logits((part - self._mean) / self._deviation) for part in features.split(self._rows))
        best = torch.cat([logits.topk(min(5, len(self._classes))).indices for logits in parts])
        return F.pad(self._classes[best], (0, 5 - best.shape[1]), value=-1)


def assign_folds(labels: Indices, groups: Indices, folds: int = FOLDS) -> Indices:
    """Each class is dealt evenly over the folds, and a group stays together."""
    _, first, units = np.unique(
        np.where(groups >= 0, groups, -1 - np.arange(len(groups))), return_index=True, return_inverse=True
    )
    order = np.lexsort((generator(0, Stream.SAMPLES).random(len(first)), labels[first]))
    return np.asarray((order.argsort() % folds)[units])


def rarest_of(present: npt.NDArray[np.bool_]) -> Indices:
    """Strata for `assign_folds` where a row has several classes: the rank of its rarest class."""
    ranks = present.sum(0).argsort(kind="stable").argsort()
    return np.asarray(np.where(present, ranks, len(ranks)).min(1))


def units_of(groups: npt.NDArray[np.integer[Any]], copies: Indices) -> Indices:
    """Number each row's group, or else its picture, from 0 up. In either argument, -1 is none."""
    pictures = np.where(copies >= 0, len(copies) + copies, np.arange(len(copies)))
    return np.unique(np.where(groups >= 0, groups, -1 - pictures), return_inverse=True)[1]
