"""From a classifier's scores to probabilities, a promised accuracy, and counts with intervals.

Picked examples are no random sample, so their accuracy is not the folder's. They only calibrate the
confidence. The promise is the mean confidence in the folder's own images.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

# A guess: fewer held-out answers cannot tell one temperature from another.
FEWEST_TO_CALIBRATE = 10
_INVERSE_TEMPERATURES = torch.logspace(-0.5, 2, 101)
_USUAL, _SPREAD = 5, 0.6  # of the log-normal prior on the inverse temperature
# Examples are neither independent nor typical, so intervals count each as this much of one.
_WORTH = 0.6
_Z_95 = 1.96
_DEVIATIONS = 3.5  # the usual limit for outliers (Iglewicz and Hoaglin 1993)


def fitted_inverse_temperature(scores: Tensor, truth: Tensor) -> float:
    """The likeliest, given these held-out examples."""
    fits = torch.stack(
        [(scores * each).log_softmax(1).gather(1, truth[:, None]).sum() for each in _INVERSE_TEMPERATURES]
    )
    prior = -((_INVERSE_TEMPERATURES / _USUAL).log() / _SPREAD).square() / 2
    return float(_INVERSE_TEMPERATURES[(fits + prior).argmax()])


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    pull = _Z_95**2 / count
    centre, reach = share + pull / 2, (pull * share * (1 - share) + pull**2 / 4) ** 0.5
    return max((centre - reach) / (1 + pull), 0), min((centre + reach) / (1 + pull), 1)


class Promise(NamedTuple):
    """In percent."""

    accuracy: float
    low: float
    high: float

    @classmethod
    def of(cls, confidences: Tensor, held_out: int) -> "Promise":
        share = float(confidences.mean())
        low, high = wilson_interval(share, _WORTH / (1 / held_out + 1 / len(confidences)))
        return cls(100 * share, 100 * low, 100 * high)


def doubts_of(held_out: Tensor) -> Tensor:
    """The standard error of each class's log odds, from held-out probabilities (Laplace's approximation)."""
    return (_WORTH * (1 + (held_out * (1 - held_out)).sum(0))).rsqrt()


class Counts:
    """Each class's count is the sum of its probabilities, so an image that is in doubt counts for both.

    Its interval allows for chance, and for all the class's odds being too high or too low together.
    """

    def __init__(self, doubts: Tensor) -> None:
        self._factors = np.exp(np.outer([-_Z_95, _Z_95], doubts.numpy()))
        # For each group: the count, its variance, and the counts at low and at high odds.
        self._sums: dict[str, npt.NDArray[np.float64]] = defaultdict(lambda: np.zeros((4, len(doubts))))

    def add(self, group: str, probabilities: list[float]) -> None:
        p = np.array(probabilities)
        self._sums[group] += np.vstack([p, p * (1 - p), p * self._factors / (1 - p + p * self._factors)])

    def groups(self) -> list[str]:
        return sorted(self._sums)

    def images(self, group: str) -> int:
        return round(float(self._sums[group][0].sum()))

    def of(self, group: str | None = None) -> list[tuple[int, int, int]]:
        """Each class's count, low and high, in one group or in all. The counts add up to the images."""
        every = (
            sum(self._sums.values(), np.zeros((4, self._factors.shape[1])))
            if group is None
            else self._sums[group]
        )
        count, variance, low, high = every
        images, whole = round(count.sum()), np.floor(count)
        whole[np.argsort(whole - count, kind="stable")[: images - int(whole.sum())]] += 1
        below, above = (np.sqrt((end - count) ** 2 + _Z_95**2 * variance) for end in (low, high))
        ends = np.minimum(np.round(count - below), whole), np.maximum(np.round(count + above), whole)
        return list(zip(*np.clip([whole, *ends], 0, images).astype(int).tolist(), strict=True))


def fence(values: npt.NDArray[np.floating]) -> float:
    """Values above it are outliers. A minority cannot move it, however far out."""
    median = float(np.median(values))
    return median + _DEVIATIONS * float(np.median(np.abs(values - median))) / 0.6745
