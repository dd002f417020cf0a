"""Accuracies from ranked guesses."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from dinocli.analysis.change import Hits
from dinocli.analysis.split import EvalSplit
from dinocli.data.sources.image_set import Indices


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


def largest_class(truth: Indices) -> float:
    """What always naming it would score."""
    return float(100 * np.bincount(truth).max() / len(truth))
