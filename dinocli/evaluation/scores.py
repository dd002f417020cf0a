"""The papers' weighted k-NN vote, the linear probe, and the accuracies of both."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli import distributed
from dinocli.data.image_set import Indices
from dinocli.embedding.embeddings import Selection, nearest
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.evaluation.intervals import Hits
from dinocli.evaluation.splits import LEAVE_ONE_OUT, EvalSplit
from dinocli.heads.probe import FOLDS, Probe, assign_folds, units_of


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


NEIGHBOURS, TEMPERATURE = 20, 0.07
_VOTES_AT_ONCE = 2**22


def check_temperature(temperature: float) -> None:
    if not 0 < temperature < float("inf"):
        raise UserError(f"The temperature must be above 0, not {temperature}. {TEMPERATURE} would do.")


def usable_k(k: int | None, split: EvalSplit) -> int:
    """None is the default, which goes with `fits_classes`."""
    available = len(split.references) - (split.description == LEAVE_ONE_OUT)
    if k is None:
        if small := [name for name, size in split.references.labels.counts().items() if size < NEIGHBOURS]:
            log.info(
                f"{counted(len(small), 'class has', 'classes have')} fewer than {NEIGHBOURS} references "
                f"({abbreviate(small)}). Where one is nearest, only as many neighbours vote as its class has."
            )
    elif k > available:
        log.warning(f"k is {k:,}, but a query has only {counted(available, 'reference')}. All of them vote.")
    return min(k or NEIGHBOURS, available)


def knn_rankings(
    split: EvalSplit,
    ks: Sequence[int],
    device: torch.device,
    temperature: float = TEMPERATURE,
    advance: Callable[[int], None] | None = None,
    fits_classes: bool = False,
) -> dict[int, Indices]:
    """Rank classes by vote for each k: [queries, up to 5], with -1 for those that have no vote.

    With `fits_classes`, k is at most the size of the nearest one's class, so that a small class can win.
    """
    share = distributed.share_of(len(split.queries))
    queries = Selection(split.queries.source, split.queries.rows[share])
    barriers = [(of_queries[share], of_references) for of_queries, of_references in split.barriers]
    found = distributed.all_gather(
        nearest(split.references, queries, max(ks), device, barriers, advance) if len(queries) else None
    )
    cosines, places = map(torch.cat, zip(*filter(None, found), strict=True))
    voters = torch.from_numpy(split.reference_classes)[places]
    classes = len(split.classes)
    sizes = torch.from_numpy(np.bincount(split.reference_classes))
    rankings: dict[int, list[Indices]] = {k: [] for k in ks}
    rows = max(1, _VOTES_AT_ONCE // max(classes, max(ks)))
    for near, voter in zip(cosines.double().split(rows), voters.split(rows), strict=True):
        # Relative to the nearest, so that a low temperature cannot overflow; and never quite zero.
        weights = ((near - near[:, :1]) / temperature).exp().clamp_min(1e-300)
        weights = torch.where(near.isfinite(), weights, 0)
        if fits_classes:
            # The others still rank the remaining classes, for top-5.
            is_beyond = torch.arange(near.shape[1]) >= sizes[voter[:, :1]]
            weights = torch.where(is_beyond, weights.clamp(max=1e-300), weights)
        for k in rankings:
            votes = weights.new_zeros(len(near), classes).scatter_add_(1, voter[:, :k], weights[:, :k])
            totals, ranked = votes.sort(dim=1, descending=True, stable=True)
            rankings[k].append(torch.where(totals[:, :5] > 0, ranked[:, :5], -1).numpy())
    return {k: np.concatenate(parts) for k, parts in rankings.items()}


# scikit-learn's C, on standardised features: the larger, the weaker the penalty.
CANDIDATES = (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0)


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
