"""The papers' weighted k-NN vote and the linear probe, on classes or on numbers, and their scores."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli import distributed
from dinocli.data.image_set import Indices
from dinocli.data.label_values import numbers_of
from dinocli.embedding.embeddings import Selection, nearest
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.evaluation.intervals import Hits, Numbers
from dinocli.evaluation.splits import LEAVE_ONE_OUT, EvalSplit
from dinocli.heads.linear import ridge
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
    def outcomes(self) -> Hits:
        return np.asarray(self.ranking[:, 0] == self.truth)

    def per_class(self) -> dict[str, float]:
        totals = np.bincount(self.truth)
        right = np.bincount(self.truth, self.outcomes)
        return {
            self.classes[code]: float(100 * right[code] / totals[code]) for code in np.flatnonzero(totals)
        }

    def summary(self) -> dict[str, Any]:
        in_top5 = (self.ranking == self.truth[:, None]).any(axis=1)
        return {
            "top1": percent(self.outcomes),
            "top5": percent(in_top5) if self.has_top5 else None,
            "mean_class_accuracy": float(np.mean(list(self.per_class().values()))),
        }

    def confusions(self, most: int = 10) -> list[dict[str, Any]]:
        wrong = ~self.outcomes & (self.ranking[:, 0] >= 0)
        pairs = Counter(zip(self.truth[wrong].tolist(), self.ranking[wrong, 0].tolist(), strict=True))
        ordered = sorted(pairs.items(), key=lambda item: (-item[1], item[0]))[:most]
        return [
            {"label": self.classes[truth], "predicted": self.classes[guess], "count": n}
            for (truth, guess), n in ordered
        ]


@dataclass(frozen=True)
class NumberScores:
    truth: Numbers
    guesses: Numbers

    @property
    def outcomes(self) -> Numbers:
        """Each query's share of R², so that their mean is R²."""
        return np.asarray(1 - (self.guesses - self.truth) ** 2 / (self.truth.var() or 1))

    def summary(self) -> dict[str, Any]:
        errors = self.guesses - self.truth
        return {
            "r2": percent(self.outcomes),
            "mae": float(np.abs(errors).mean()),
            "rmse": float(np.sqrt((errors**2).mean())),
        }


def percent(outcomes: Hits | Numbers) -> float:
    return 100 * float(outcomes.sum()) / len(outcomes)


def average_precision(is_positive: Hits, scores: Numbers) -> float:
    """In percent: the mean, over the positives, of the precision among all that score as high."""
    positives = np.sort(scores[is_positive])
    found = len(positives) - positives.searchsorted(positives)
    return 100 * float(np.mean(found / (len(scores) - np.sort(scores).searchsorted(positives))))


def largest_class(truth: Indices) -> float:
    """What always naming it would score."""
    return float(100 * np.bincount(truth).max() / len(truth))


NEIGHBOURS = 20
TEMPERATURE = 0.07
_VOTES_AT_ONCE = 2**22


def check_temperature(temperature: float) -> None:
    if not 0 < temperature < float("inf"):
        raise UserError(f"The temperature must be above 0, not {temperature}. {TEMPERATURE} would do.")


def usable_k(k: int | None, split: EvalSplit) -> int:
    """None is the default, which goes with `fits_classes`."""
    available = len(split.references) - (split.description == LEAVE_ONE_OUT)
    if k is None:
        small = [name for name, size in split.references.labels.counts().items() if size < NEIGHBOURS]
        if small and not split.is_regression:
            log.info(
                f"{counted(len(small), 'class has', 'classes have')} fewer than {NEIGHBOURS} references "
                f"({abbreviate(small)}). Where one is nearest, only as many neighbours vote as its class has."
            )
    elif k > available:
        log.warning(f"k is {k:,}, but a query has only {counted(available, 'reference')}. All of them vote.")
    return min(k or NEIGHBOURS, available)


def _neighbours(
    split: EvalSplit, k: int, device: torch.device, advance: Callable[[int], None] | None
) -> tuple[Tensor, Tensor]:
    """The cosines and places of each query's nearest references. A barred one has a cosine of -inf."""
    share = distributed.share_of(len(split.queries))
    queries = Selection(split.queries.source, split.queries.rows[share])
    barriers = [(of_queries[share], of_references) for of_queries, of_references in split.barriers]
    found = distributed.all_gather(
        nearest(split.references, queries, k, device, barriers, advance) if len(queries) else None
    )
    cosines, places = map(torch.cat, zip(*filter(None, found), strict=True))
    return cosines, places


def _vote_weights(cosines: Tensor, temperature: float) -> Tensor:
    """Relative to the nearest, so that a low temperature cannot overflow, and never quite zero."""
    near = cosines.double()
    weights = ((near - near[:, :1]) / temperature).exp().clamp_min(1e-300)
    return torch.where(near.isfinite(), weights, 0)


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
    cosines, places = _neighbours(split, max(ks), device, advance)
    voters = torch.from_numpy(split.reference_classes)[places]
    classes = len(split.classes)
    sizes = torch.from_numpy(np.bincount(split.reference_classes))
    rankings: dict[int, list[Indices]] = {k: [] for k in ks}
    rows = max(1, _VOTES_AT_ONCE // max(classes, max(ks)))
    for near, voter in zip(cosines.split(rows), voters.split(rows), strict=True):
        weights = _vote_weights(near, temperature)
        if fits_classes:
            # The others still rank the remaining classes, for top-5.
            is_beyond = torch.arange(near.shape[1]) >= sizes[voter[:, :1]]
            weights = torch.where(is_beyond, weights.clamp(max=1e-300), weights)
        for k in rankings:
            votes = weights.new_zeros(len(near), classes).scatter_add_(1, voter[:, :k], weights[:, :k])
            totals, ranked = votes.sort(dim=1, descending=True, stable=True)
            rankings[k].append(torch.where(totals[:, :5] > 0, ranked[:, :5], -1).numpy())
    return {k: np.concatenate(parts) for k, parts in rankings.items()}


def knn_scores(
    split: EvalSplit,
    ks: Sequence[int],
    device: torch.device,
    temperature: float = TEMPERATURE,
    advance: Callable[[int], None] | None = None,
    fits_classes: bool = False,
) -> dict[int, Scores | NumberScores]:
    """Score the vote for each k. For numbers, the guess is the neighbours' weighted mean."""
    if not split.is_regression:
        rankings = knn_rankings(split, ks, device, temperature, advance, fits_classes)
        return {k: Scores.of(split, ranking) for k, ranking in rankings.items()}
    cosines, places = _neighbours(split, max(ks), device, advance)
    known = numbers_of(split.references.labels, "the references")
    truth = numbers_of(split.queries.labels, "the queries")
    weights = _vote_weights(cosines, temperature).numpy()
    votes = weights * (known[places.numpy()] - known.mean())
    # A query with no neighbour outside its group gets the references' mean.
    return {
        k: NumberScores(truth, known.mean() + votes[:, :k].sum(1) / weights[:, :k].sum(1).clip(min=1))
        for k in ks
    }


# scikit-learn's C, on standardised features: the larger, the weaker the penalty.
CANDIDATES = (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0)


_Guesser = Callable[[Tensor], Tensor]


def _to_choose_on(strata: Indices, groups: Indices, device: torch.device) -> Tensor:
    """A mask of the fifth of the rows on which C is chosen. The probe is then fitted on them all."""
    held = torch.from_numpy(assign_folds(strata, groups) == 0).to(device)
    if held.all():
        raise UserError(
            "The references are one image or one group, so none can be held out to choose the regularisation."
        )
    return held


def _logistic_probe(
    features: Tensor, labels: Indices, groups: Indices, advance: Callable[[int], None]
) -> tuple[_Guesser, float]:
    targets = torch.from_numpy(labels).to(features.device)
    held = _to_choose_on(labels, groups, features.device)
    trial = Probe(features[~held], targets[~held])
    asked = held & torch.isin(targets, targets[~held])
    losses = {}
    # By log loss: in accuracy, a penalty that names only the largest class often ties with the best.
    for c in CANDIDATES:
        logits = trial.fit(c).logits(features[asked], int(targets.max()) + 1)
        losses[c] = float(F.cross_entropy(logits, targets[asked], reduction="sum"))
        advance(1)
    chosen = min(losses, key=lambda c: (losses[c], abs(math.log(c))))
    probe = Probe(features, targets).fit(chosen)
    advance(1)
    return probe.ranking, chosen


def _ridge_probe(
    features: Tensor, values: Numbers, groups: Indices, advance: Callable[[int], None]
) -> tuple[_Guesser, float]:
    """Ridge regression on standardised features, with a penalty of 1 / C."""
    mean = features.mean(0)
    deviation = features.std(0, correction=0)
    deviation = torch.where(deviation > 0, deviation, 1)
    rows = ((features - mean) / deviation).cpu()
    targets = torch.from_numpy(values - values.mean()).float()[:, None]
    held = _to_choose_on(values.argsort().argsort(), groups, rows.device)
    weights, bias = ridge(rows[~held], targets[~held], [1 / c for c in CANDIDATES])
    chosen = CANDIDATES[int((rows[held] @ weights + bias - targets[held]).square().sum((1, 2)).argmin())]
    weights, bias = ridge(rows, targets, [1 / chosen])
    advance(len(CANDIDATES) + 1)

    def guess(queries: Tensor) -> Tensor:
        centred = ((queries - mean) / deviation).cpu() @ weights + bias
        return centred.flatten().double().add(values.mean())

    return guess, chosen


def fits_needed(split: EvalSplit) -> int:
    return (len(CANDIDATES) + 1) * (FOLDS if split.description == LEAVE_ONE_OUT else 1)


def _probe_folds(split: EvalSplit, strata: Indices, groups: Indices) -> Iterator[tuple[Indices, Indices]]:
    """The references to learn from and the queries to ask: once for two sets, and once a fold for one."""
    references = split.references
    if split.description == LEAVE_ONE_OUT:
        folds = assign_folds(strata, groups)
        if folds.max() < 2:
            raise UserError(
                "Cross-validation needs three images or groups at least. Give more, or a separate QUERY set."
            )
        copies = split.copies[1]
        for fold in np.unique(folds):
            is_copy = (copies >= 0) & np.isin(copies, copies[folds == fold])  # one may be in two groups
            yield np.flatnonzero((folds != fold) & ~is_copy), np.flatnonzero(folds == fold)
        return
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
        left_out = counted(int(barred.sum()), "reference")
        log.info(f"Left out {left_out} sharing a picture or a group with the queries.")
    yield np.flatnonzero(~barred), np.arange(len(split.queries))


def linear_scores(
    split: EvalSplit, device: torch.device, advance: Callable[[int], None] = lambda _: None
) -> tuple[Scores | NumberScores, float]:
    """The linear probe's scores, and the C that was used. `advance` counts the fits."""
    labels: Any = split.reference_classes
    strata = labels
    fit: Callable[..., tuple[_Guesser, float]] = _logistic_probe
    guesses: Any = np.empty((len(split.queries), 5), np.int64)
    if split.is_regression:
        labels = numbers_of(split.references.labels, "the references")
        strata = labels.argsort().argsort()
        fit = _ridge_probe
        guesses = np.empty(len(split.queries))
    groups = units_of(split.references.groups.codes, split.copies[1])
    choices = []
    for rows, asked in _probe_folds(split, strata, groups):
        features = torch.from_numpy(split.references.vectors(rows)).to(device)
        guess, chosen = fit(features, labels[rows], groups[rows], advance)
        guesses[asked] = guess(torch.from_numpy(split.queries.vectors(asked)).to(device)).cpu().numpy()
        choices.append(chosen)
    if split.is_regression:
        return NumberScores(numbers_of(split.queries.labels, "the queries"), guesses), median_low(choices)
    return Scores.of(split, guesses), median_low(choices)
