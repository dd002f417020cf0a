"""Accuracies from ranked guesses, and whether two sets of guesses really differ."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from dinocli.analysis.split import EvalSplit
from dinocli.data.sources.image_set import Indices

Hits = npt.NDArray[np.bool_]
_Z_95 = 1.96


@dataclass(frozen=True)
class Scores:
    classes: list[str]
    truth: Indices
    ranking: Indices  # [queries, up to 5]; -1 is no guess
    has_top5: bool

    @classmethod
    def of(cls, split: EvalSplit, ranking: Indices) -> "Scores":
        guessable = len(split.classes) - len(split.unknown_classes)
        return cls(split.classes, split.query_classes, ranking, guessable > 5)

    @property
    def hits(self) -> Hits:
        return np.asarray(self.ranking[:, 0] == self.truth)

    def per_class(self) -> dict[str, float]:
        totals, right = np.bincount(self.truth), np.bincount(self.truth, self.hits)
        return {
            self.classes[code]: float(100 * right[code] / totals[code]) for code in np.flatnonzero(totals)
        }

    def summary(self) -> dict[str, Any]:
        in_top5 = (self.ranking == self.truth[:, None]).any(axis=1)
        return {
            "top1": percent(self.hits),
            "top5": percent(in_top5) if self.has_top5 else None,
            "mean_class_accuracy": float(np.mean(list(self.per_class().values()))),
        }

    def confusions(self, most: int = 10) -> list[dict[str, Any]]:
        wrong = ~self.hits & (self.ranking[:, 0] >= 0)
        pairs = Counter(zip(self.truth[wrong].tolist(), self.ranking[wrong, 0].tolist(), strict=True))
        ordered = sorted(pairs.items(), key=lambda item: (-item[1], item[0]))[:most]
        return [
            {"label": self.classes[truth], "predicted": self.classes[guess], "count": n}
            for (truth, guess), n in ordered
        ]


def percent(hits: Hits) -> float:
    return 100 * int(hits.sum()) / len(hits)


@dataclass(frozen=True)
class Change:
    """A change of top-1 in points, with its 95% interval."""

    points: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        return "better" if self.low > 0 else "worse" if self.high < 0 else "no clear change"


def paired_change(before: Hits, after: Hits, groups: npt.NDArray[np.int32] | None = None) -> Change:
    """Bonett and Price's interval for paired proportions: Wald's, with one more query changed each way."""
    changes = after.astype(np.float64) - before
    count = len(changes) + 2
    gained, lost = (int((changes > 0).sum()) + 1) / count, (int((changes < 0).sum()) + 1) / count
    variance = (gained + lost - (gained - lost) ** 2) / count
    if groups is not None:
        variance = max(variance, _clustered_variance(changes, groups))
    margin = _Z_95 * math.sqrt(variance)
    low, high = max(gained - lost - margin, -1), min(gained - lost + margin, 1)
    return Change(100 * float(changes.mean()), 100 * low, 100 * high)


def _clustered_variance(changes: npt.NDArray[np.float64], groups: npt.NDArray[np.int32]) -> float:
    """Queries of one group tend to change together, so they are less evidence than their number."""
    _, clusters = np.unique(np.where(groups >= 0, groups, -1 - np.arange(len(groups))), return_inverse=True)
    sums = np.bincount(clusters, changes - changes.mean())
    return float((sums**2).sum() / len(changes) ** 2 * len(sums) / max(len(sums) - 1, 1))
