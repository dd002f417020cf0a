"""From a classifier's scores to probabilities, an estimate of its accuracy, and counts with intervals.

Picked examples are no random sample, so their accuracy is not the folder's. They only calibrate the
confidence. The estimate is the mean confidence in the folder's own images.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from scipy.special import expit, logit
from torch import Tensor

# A guess: fewer held-out answers cannot tell one temperature from another.
FEWEST_TO_CALIBRATE = 10
_INVERSE_TEMPERATURES = torch.logspace(-0.5, 2, 101)
# The median and the spread of the log-normal prior on the inverse temperature.
_USUAL = 5
_SPREAD = 0.6
# Examples are neither independent nor typical, so intervals count each as this much of one.
_WORTH = 0.6
_USUAL_SLOPE = 7.0
_PLATT_SPREADS = (3.0, 1.0)
_NEWTON_STEPS = 30
_Z_95 = 1.96
_SHIFTS = np.linspace(-8, 8, 17)


def fitted_inverse_temperature(scores: Tensor, truth: Tensor) -> float:
    """The likeliest, given these held-out examples."""
    fits = torch.stack(
        [(scores * each).log_softmax(1).gather(1, truth[:, None]).sum() for each in _INVERSE_TEMPERATURES]
    )
    prior = -((_INVERSE_TEMPERATURES / _USUAL).log() / _SPREAD).square() / 2
    return float(_INVERSE_TEMPERATURES[(fits + prior).argmax()])


def platt_scaling(scores: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
    """For each column, the slope and the shift that turn held-out ridge scores into log odds.

    A prior holds a rare tag near the usual line, which crosses even odds at a score of a half.
    """
    rows = torch.stack([scores.T - 0.5, torch.ones_like(scores.T)], 2).double()
    usual = torch.tensor([_USUAL_SLOPE, 0]).double()
    prior = torch.tensor(_PLATT_SPREADS).double() ** -2
    line = usual.repeat(len(rows), 1)
    for _ in range(_NEWTON_STEPS):
        chances = torch.einsum("tnk,tk->tn", rows, line).sigmoid()
        gradient = torch.einsum("tnk,tn->tk", rows, chances - present.T) + prior * (line - usual)
        curvature = torch.einsum("tnk,tn,tnl->tkl", rows, chances * (1 - chances), rows) + prior.diag()
        line -= torch.linalg.solve(curvature, gradient).clamp(-1, 1)
    slopes = line[:, 0].clamp(min=0).float()  # scores that say nothing must not be read backwards
    return slopes, line[:, 1].float() - slopes / 2


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    pull = _Z_95**2 / count
    centre = share + pull / 2
    reach = (pull * share * (1 - share) + pull**2 / 4) ** 0.5
    return max((centre - reach) / (1 + pull), 0), min((centre + reach) / (1 + pull), 1)


class AccuracyEstimate(NamedTuple):
    """In percent."""

    accuracy: float
    low: float
    high: float

    @classmethod
    def of(cls, confidences: Tensor, held_out: int) -> "AccuracyEstimate":
        share = float(confidences.mean())
        low, high = wilson_interval(share, _WORTH / (1 / held_out + 1 / len(confidences)))
        return cls(100 * share, 100 * low, 100 * high)


def odds_of(held_out: Tensor) -> Tensor:
    """[2, classes]: each class's log odds among the held-out examples, and their standard error (Laplace)."""
    shares = (held_out.sum(0) + 1 / held_out.shape[1]) / (len(held_out) + 1)
    return torch.stack([shares.logit(), (_WORTH * (1 + (held_out * (1 - held_out)).sum(0))).rsqrt()])


class Counts:
    """Each class's count is the sum of its probabilities, so an image that is in doubt counts for both.

    Its interval allows for chance, for all the class's odds being too high or too low together, and for the
    class being more or less common than among the examples. Unfamiliar images raise only its upper end.
    """

    def __init__(self, odds: Tensor) -> None:
        self._usual, self._errors = odds.double().numpy()
        # For a group's familiar images and its others: the counts at each shift, and then the variance.
        self._shape = 2, len(_SHIFTS) + 1, len(self._usual)
        self._sums: dict[str, npt.NDArray[np.float64]] = defaultdict(lambda: np.zeros(self._shape))

    def add(self, group: str, probabilities: list[float], is_unfamiliar: bool = False) -> None:
        p = np.array(probabilities)
        self._sums[group][int(is_unfamiliar)] += np.vstack([expit(logit(p) + _SHIFTS[:, None]), p * (1 - p)])

    def groups(self) -> list[str]:
        return sorted(self._sums)

    def images(self, group: str) -> list[int]:
        """The familiar ones, and the others."""
        return [round(float(each[len(_SHIFTS) // 2].sum())) for each in self._sums[group]]

    def of(self, group: str | None = None) -> list[tuple[int, int, int]]:
        """Each class's count, low and high, in one group or in all. They add up to the familiar images."""
        familiar, others = (
            sum(self._sums.values(), np.zeros(self._shape)) if group is None else self._sums[group]
        )

        def at(
            shifts: npt.NDArray[np.float64], sums: npt.NDArray[np.float64] = familiar
        ) -> npt.NDArray[np.float64]:
            return np.array(
                [np.interp(shift, _SHIFTS, own) for shift, own in zip(shifts, sums[:-1].T, strict=True)]
            )

        count = at(shifts := np.zeros_like(self._usual))
        images = round(count.sum())
        more = round(at(shifts, others).sum())
        whole = np.floor(count)
        whole[np.argsort(whole - count, kind="stable")[: images - int(whole.sum())]] += 1
        for _ in range(2):  # of the EM for a change of priors (Saerens et al. 2002); more steps run away
            shifts = logit((at(shifts) / max(images, 1)).clip(0, 1)) - self._usual
        down = shifts.clip(max=0) - _Z_95 * self._errors
        up = shifts.clip(min=0) + _Z_95 * self._errors
        below, above = (np.sqrt((at(end) - count) ** 2 + _Z_95**2 * familiar[-1]) for end in (down, up))
        low = np.round(count - below).clip(0, whole)
        high = np.round(count + above + at(up, others))
        return list(zip(*np.array([whole, low, high.clip(whole, images + more)], int).tolist(), strict=True))
