"""Whether two sets of guesses on the same queries really differ."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
from scipy.special import stdtrit

from dinocli.data.image_set import Indices
from dinocli.data.loader import Stream, generator
from dinocli.heads.probe import units_of

Hits = npt.NDArray[np.bool_]
Numbers = npt.NDArray[np.float64]
_Z_95 = 1.96
_TAIL = 0.025
# Five groups all change the same way by chance once in 16 times, which is more than 5%.
FEWEST_GROUPS = 6
_SUBSETS = 2**12 - 1


@dataclass(frozen=True)
class Change:
    """A change of top-1 or of R², in points, with its 95% interval."""

    points: float
    low: float
    high: float
    groups: int | None = None  # a query with no group is one of its own

    @property
    def verdict(self) -> str:
        return "better" if self.low > 0 else "worse" if self.high < 0 else "no clear change"


def interval_in_words(change: Mapping[str, Any], prefix: str = "") -> str:
    if (change.get("groups") or FEWEST_GROUPS) < FEWEST_GROUPS:
        return f"no verdict is possible from fewer than {FEWEST_GROUPS} groups"
    return f"{prefix}{change['low']:+.1f} to {change['high']:+.1f}"


def independent_units(groups: npt.NDArray[np.integer[Any]], copies: Indices) -> Indices | None:
    """Number the units that `paired_change` resamples. Without groups or copies there are none."""
    units = units_of(groups, copies)
    return units if (groups >= 0).any() or len(np.unique(units)) < len(units) else None


def _of_hits(changes: Numbers) -> tuple[float, float]:
    """Bonett and Price's interval for paired proportions: Wald's, with one more query changed each way."""
    count = len(changes) + 2
    gained = (int((changes > 0).sum()) + 1) / count
    lost = (int((changes < 0).sum()) + 1) / count
    margin = _Z_95 * math.sqrt((gained + lost - (gained - lost) ** 2) / count)
    return max(gained - lost - margin, -1), min(gained - lost + margin, 1)


def _of_numbers(changes: Numbers) -> tuple[float, float]:
    """Student's interval for the mean."""
    count = len(changes)
    mean = float(changes.mean())
    margin = stdtrit(count - 1, 1 - _TAIL) * changes.std() / math.sqrt(count - 1) if count > 1 else abs(mean)
    return mean - float(margin), mean + float(margin)


def paired_change(before: Hits | Numbers, after: Hits | Numbers, groups: Indices | None = None) -> Change:
    """The mean change over the queries, each of which was right or wrong, or has a share of R²."""
    changes = after.astype(np.float64) - before
    low, high = _of_hits(changes) if after.dtype == bool else _of_numbers(changes)
    units = None
    if groups is not None:
        _, clusters = np.unique(
            np.where(groups >= 0, groups, -1 - np.arange(len(groups))), return_inverse=True
        )
        ends = _between_groups(changes, clusters)
        units = int(clusters.max()) + 1
        low = min(low, ends[0])
        high = max(high, ends[1])
    return Change(100 * float(changes.mean()), 100 * low, 100 * high, units)


def _between_groups(changes: npt.NDArray[np.float64], clusters: npt.NDArray[np.intp]) -> tuple[float, float]:
    """Queries of one group tend to change together, so they are less evidence than their number.

    The middle 95% of the means of subsets of groups (Hartigan 1969). This inverts the test that flips each
    group's sign, and so holds for few groups and uneven ones.
    """
    totals = np.column_stack([np.bincount(clusters, changes), np.bincount(clusters)])
    if len(totals) < FEWEST_GROUPS:
        return -1, 1
    if 2 ** min(len(totals), 64) - 1 <= _SUBSETS:
        taken = (np.arange(1, 2 ** len(totals))[:, None] >> np.arange(len(totals))) & 1
    else:
        totals, alike = np.unique(totals, axis=0, return_counts=True)
        taken = generator(0, Stream.SAMPLES).binomial(alike, 0.5, (_SUBSETS, len(totals)))
    sums, sizes = (taken @ totals).T
    means = np.sort(sums[sizes > 0] / sizes[sizes > 0])
    outside = int(_TAIL * (len(means) + 1))
    return float(means[outside - 1]), float(means[-outside])
