"""A linear probe: logistic regression on frozen features."""

import math
from collections.abc import Callable
from statistics import median_low

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.analysis.change import units_of
from dinocli.analysis.split import LEAVE_ONE_OUT, EvalSplit
from dinocli.data.sources.image_set import Indices
from dinocli.data.views.randomness import Stream, generator
from dinocli.errors import UserError, counted, log

FOLDS = 5
# scikit-learn's C, on standardised features: the larger, the weaker the penalty.
CANDIDATES = (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0)
_LOGITS_AT_ONCE = 2**24


class Probe:
    def __init__(self, features: Tensor, labels: Tensor) -> None:
        self._mean, deviation = features.mean(0), features.std(0, correction=0)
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


def assign_folds(labels: Indices, groups: Indices) -> Indices:
    """Each class is dealt evenly over the folds, and a group stays together."""
    _, first, units = np.unique(
        np.where(groups >= 0, groups, -1 - np.arange(len(groups))), return_index=True, return_inverse=True
    )
    order = np.lexsort((generator(0, Stream.SAMPLES).random(len(first)), labels[first]))
    return np.asarray((order.argsort() % FOLDS)[units])


def _fitted(
    features: Tensor, labels: Indices, groups: Indices, advance: Callable[[int], None]
) -> tuple[Probe, float]:
    """C is chosen on a fifth of these rows, and the probe is then fitted on them all."""
    targets = torch.from_numpy(labels).to(features.device)
    held = torch.from_numpy(assign_folds(labels, groups) == 0).to(features.device)
    if held.all():
        raise UserError(
            "The references are one image or one group, so none can be held out to choose the regularisation."
        )
    trial, classes = Probe(features[~held], targets[~held]), int(targets.max()) + 1
    asked, losses = held & torch.isin(targets, targets[~held]), {}
    # By log loss: in accuracy, a penalty that names only the largest class often ties with the best.
    for c in CANDIDATES:
        logits = trial.fit(c).logits(features[asked], classes)
        losses[c] = float(F.cross_entropy(logits, targets[asked], reduction="sum"))
        advance(1)
    chosen = min(losses, key=lambda c: (losses[c], abs(math.log(c))))
    probe = Probe(features, targets).fit(chosen)
    advance(1)
    return probe, chosen


def fits_needed(split: EvalSplit) -> int:
    return (len(CANDIDATES) + 1) * (FOLDS if split.description == LEAVE_ONE_OUT else 1)


def linear_ranking(
    split: EvalSplit, device: torch.device, advance: Callable[[int], None] = lambda _: None
) -> tuple[Indices, float]:
    """Each query's likeliest classes, and the C that was used. `advance` counts the fits."""
    references, labels = split.references, split.reference_classes
    copies = split.copies[1]
    groups = units_of(references.groups.codes, copies)

    def vectors(rows: Indices) -> Tensor:
        return torch.from_numpy(references.vectors(rows)).to(device)

    if split.description != LEAVE_ONE_OUT:
        if len({side.source.made_with.get("l2") for side in (references, split.queries)} - {None}) > 1:
            raise UserError("One set was embedded with --l2 and the other without. A probe needs them alike.")
        barred = np.zeros(len(references), bool)
        for of_queries, of_references in split.barriers:
            barred |= np.isin(of_references, of_queries[of_queries >= 0])
        if barred.all():
            raise UserError(
                "Every reference shares a picture or a group with the queries, so none is left to learn from."
            )
        if barred.any():
            log.info(
                f"Left out {counted(int(barred.sum()), 'reference')} sharing a picture or a group with "
                "the queries."
            )
        rows = np.flatnonzero(~barred)
        probe, chosen = _fitted(vectors(rows), labels[rows], groups[rows], advance)
        return probe.ranking(torch.from_numpy(split.queries.vectors()).to(device)).cpu().numpy(), chosen

    folds, ranking, choices = assign_folds(labels, groups), np.empty((len(references), 5), np.int64), []
    if folds.max() < 2:
        raise UserError(
            "Cross-validation needs three images or groups at least. Give more, or a separate QUERY set."
        )
    for fold in np.unique(folds):
        is_copy = (copies >= 0) & np.isin(copies, copies[folds == fold])  # one picture may be in two groups
        rows, asked = np.flatnonzero((folds != fold) & ~is_copy), np.flatnonzero(folds == fold)
        probe, chosen = _fitted(vectors(rows), labels[rows], groups[rows], advance)
        ranking[asked] = probe.ranking(vectors(asked)).cpu().numpy()
        choices.append(chosen)
    return ranking, median_low(choices)
