"""Pairing found objects with marked ones, and from that the threshold, precision, recall and count error."""

from typing import Any, NamedTuple

import numpy as np

from dinocli.heads.objects import CLASS, CONFIDENCE

THRESHOLDS = np.arange(0.05, 0.9, 0.01)
_SMOOTHING = 0.05  # of the threshold. A few examples give a ragged curve, whose peak is mostly luck.
_WEIGHT_OF_COUNTS = 0.25


def partners(found: np.ndarray, marked: np.ndarray, usual_size: float) -> np.ndarray:
    """For each detection, the most confident first, the nearest free object of its class, or -1.

    Its centre must lie within the ellipse that fills the object's box, or half a usual size from a point.
    """
    reach = np.where(marked[:, 2:4] > 0, marked[:, 2:4], usual_size) / 2
    distances = np.linalg.norm((found[:, None, :2] - marked[:, :2]) / reach, axis=2)
    distances[found[:, None, CLASS] != marked[:, 4]] = np.inf
    chosen = np.full(len(found), -1)
    for row in np.flatnonzero(distances.min(1, initial=np.inf) <= 1):
        if distances[row, nearest := distances[row].argmin()] <= 1:
            chosen[row] = nearest
            distances[:, nearest] = np.inf
    return chosen


class HeldOut(NamedTuple):
    """The detections of networks that had not seen those examples."""

    found: np.ndarray  # [detections, 7]
    is_right: np.ndarray
    found_in: np.ndarray  # each one's image
    classes: np.ndarray  # of the marked objects
    marked_in: np.ndarray

    def _scores(self, threshold: float, only: int | None = None) -> dict[str, float]:
        is_kept = self.found[:, CONFIDENCE] > threshold
        is_marked = np.ones(len(self.classes), bool)
        if only is not None:
            is_kept &= self.found[:, CLASS] == only
            is_marked = self.classes == only
        right = int(self.is_right[is_kept].sum())
        found = int(is_kept.sum())
        marked = int(is_marked.sum())
        images = 1 + max(self.found_in.max(initial=0), self.marked_in.max(initial=0))
        counts = np.bincount(self.found_in[is_kept], minlength=images)
        errors = int(np.abs(counts - np.bincount(self.marked_in[is_marked], minlength=images)).sum())
        return {
            "precision": 100 * right / max(found, 1),
            "recall": 100 * right / max(marked, 1),
            "f1": 200 * right / max(found + marked, 1),
            "count_error": 100 * errors / max(marked, 1),
        }

    def best_threshold(self) -> float:
        scores = list(map(self._scores, THRESHOLDS))
        merits = [each["f1"] - _WEIGHT_OF_COUNTS * min(each["count_error"], 100) for each in scores]
        weights = np.exp(-(((THRESHOLDS[:, None] - THRESHOLDS) / _SMOOTHING) ** 2) / 2)
        return round(float(THRESHOLDS[(weights @ merits / weights.sum(1)).argmax()]), 2)

    def facts(self, threshold: float, names: list[str]) -> dict[str, Any]:
        classes = {
            name: {"objects": int((self.classes == at).sum()), **self._scores(threshold, at)}
            for at, name in enumerate(names)
        }
        return {"held_out": self._scores(threshold), "classes": classes}
