"""Naming images after a few labelled examples, and choosing which images to label."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.image_set import Indices
from dinocli.data.loader import fixed_sample
from dinocli.heads.probe import FOLDS, Probe, assign_folds, units_of

KNN, LINEAR = "k-NN", "linear probe"
_VOTE_TEMPERATURES, _PROBE_CS = (0.03, 0.1), (0.01, 1.0)
# The last candidate is most often right, so another must lead it by this many standard errors.
_CLEAR_LEAD = 2
_RIDGE = 5  # in mean eigenvalues; 5 and 20 both gain about a point at five examples a class
# Factors on the logits, of which calibration picks one.
_INVERSE_TEMPERATURES = torch.logspace(-1.5, 1.5, 61)
# A guess: fewer held-out answers cannot tell one classifier, or one sharpness, from another.
FEWEST_TO_CALIBRATE = 10
_UNCALIBRATED = 0.5  # a guess; a probe on so few examples is too sure
_UNFAMILIAR_SHARE = 0.01
_COSINES_AT_ONCE, _ROWS_AT_ONCE = 2**24, 2**14
_MOST_TRIED = 20_000  # these fix the accuracy to within a point

Logits = Callable[[Tensor], Tensor]  # of centred vectors; -inf for a class without examples


def trial_rows(examples: int) -> Indices:
    """The examples on which the classifier is chosen and calibrated."""
    return fixed_sample(examples, _MOST_TRIED)


def fitting_steps() -> int:
    return FOLDS + 2


def _parts(queries: Tensor, examples: Tensor) -> tuple[Tensor, ...]:
    return torch.split(queries, max(1, _COSINES_AT_ONCE // len(examples)))


def _votes(examples: Tensor, labels: Tensor, classes: int, temperature: float) -> Logits:
    """Every example votes with weight exp(cosine / temperature), so in effect the nearest few do."""
    lengths = examples.norm(dim=1).clamp(min=1e-12)

    def of_part(queries: Tensor) -> Tensor:
        weights: Tensor = (F.normalize(queries, dim=1) @ examples.T / (lengths * temperature)).softmax(1)
        return weights.new_zeros(len(queries), classes).index_add_(1, labels, weights).log()

    return lambda queries: torch.cat([of_part(part) for part in _parts(queries, examples)])


def _whitening(examples: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Standardises, and shrinks the directions in which the examples of one class differ most."""
    deviation = examples.std(0).double().clamp(min=1e-6)
    parts = list(zip(examples.split(_ROWS_AT_ONCE), labels.split(_ROWS_AT_ONCE), strict=True))
    sums, scatter = (deviation.new_zeros(rows, len(deviation)) for rows in (classes, len(deviation)))
    for rows, codes in parts:
        sums.index_add_(0, codes, rows / deviation)
    for rows, codes in parts:
        within = rows / deviation - sums[codes] / labels.bincount()[codes, None]
        scatter += within.T @ within
    variances, axes = torch.linalg.eigh(scatter)
    shrunk = axes * (1 + variances.clamp(min=0) / (_RIDGE * variances.mean() + 1e-6)).rsqrt()
    return torch.div(shrunk @ axes.T, deviation[:, None]).float()


def _candidates(examples: Tensor, labels: Tensor, classes: int) -> Iterator[tuple[str, Logits]]:
    """Each is valid until the next is drawn, because a probe's fit starts from the one before."""
    for temperature in _VOTE_TEMPERATURES:
        yield KNN, _votes(examples, labels, classes, temperature)
    whitening = _whitening(examples, labels, classes)
    probe = Probe(examples @ whitening, labels)
    for c in _PROBE_CS:
        probe.fit(c)
        yield LINEAR, lambda queries: probe.logits(queries @ whitening, classes)


class Guesses(NamedTuple):
    classes: Tensor
    confidences: Tensor
    nearest: Tensor  # the place of the nearest example
    unfamiliar: Tensor


@dataclass(frozen=True)
class Trial:
    """Each candidate on held-out examples whose class the other examples have."""

    logits: Tensor  # [candidates, examples, classes]
    truth: Tensor

    @classmethod
    def of(
        cls,
        examples: Tensor,
        labels: Tensor,
        classes: int,
        folds: Tensor,
        copies: Tensor,
        advance: Callable[[int], None],
    ) -> "Trial":
        logits, truth = [torch.empty(len(_VOTE_TEMPERATURES + _PROBE_CS), 0, classes)], [labels[:0]]
        for fold in range(FOLDS):
            kept = ~torch.isin(copies, copies[folds == fold])
            asked = (folds == fold) & torch.isin(labels, labels[kept])
            if asked.any() and len(labels[kept].unique()) > 1:
                candidates = _candidates(examples[kept], labels[kept], classes)
                logits.append(torch.stack([each(examples[asked]) for _, each in candidates]))
                truth.append(labels[asked])
            advance(1)
        return cls(torch.cat(logits, dim=1), torch.cat(truth))

    def best(self) -> tuple[int, float]:
        """The candidate and its sharpness. Log loss picks more steadily than accuracy from few answers."""
        # As in Platt's scaling, no label is taken as certain, or flawless examples would give certainty.
        doubt = 1 / (len(self.truth) + 2)

        def losses(logits: Tensor) -> Tensor:
            right = logits.softmax(1).gather(1, self.truth[:, None])[:, 0].clamp(1e-6, 1 - 1e-6)
            return -((1 - doubt) * right.log() + doubt * (1 - right).log())

        def calibrated(logits: Tensor) -> tuple[Tensor, float]:
            factor = min(
                _INVERSE_TEMPERATURES.tolist(), key=lambda factor: float(losses(logits * factor).mean())
            )
            return losses(logits * factor), factor

        found, factors = zip(*map(calibrated, self.logits), strict=True)
        leads = found[-1] - torch.stack(found)
        is_clear = leads.mean(1) > _CLEAR_LEAD * leads.std(1) / len(self.truth) ** 0.5
        candidate = int((leads.mean(1) * is_clear).argmax()) if is_clear.any() else len(found) - 1
        return candidate, factors[candidate]


def _least_usual_cosine(vectors: Tensor, groups: Indices, copies: Indices) -> float:
    """Nearly every example has one that is this near, and is neither in its group nor a copy of it."""
    barriers = [torch.from_numpy(each) for each in (units_of(groups, copies), copies) if len(set(each)) > 1]
    nearest = []
    for rows in _parts(torch.arange(len(vectors)), vectors):
        cosines = vectors[rows] @ vectors.T
        for codes in barriers or [torch.arange(len(vectors))]:
            cosines.masked_fill_(codes[rows, None] == codes, -1)
        nearest.append(cosines.amax(1))
    return float(torch.cat(nearest).quantile(_UNFAMILIAR_SHARE, interpolation="lower"))


class Classifier:
    def __init__(
        self,
        vectors: Tensor,
        labels: Indices,
        groups: Indices,
        copies: Indices,
        advance: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`labels` counts from 0 with no gap. A group of -1 is none. `copies` is for `trial_rows`.

        `vectors` is changed in place, since it may be large.
        """
        F.normalize(vectors, dim=1, out=vectors)  # so that embed's --l2 changes nothing
        self._mean, codes, classes = vectors.mean(0), torch.from_numpy(labels), int(labels.max()) + 1
        tried = trial_rows(len(labels))
        self._familiar_from = _least_usual_cosine(vectors[tried], groups[tried], copies)
        advance(1)
        self._examples = vectors.sub_(self._mean)
        folds = torch.from_numpy(assign_folds(labels[tried], units_of(groups[tried], copies)))
        trial = Trial.of(
            self._examples[tried], codes[tried], classes, folds, torch.from_numpy(copies), advance
        )
        self.held_out = len(trial.truth)
        self.is_calibrated = self.held_out >= FEWEST_TO_CALIBRATE
        chosen, self._inverse_temperature = (
            trial.best() if self.is_calibrated else (len(trial.logits) - 1, _UNCALIBRATED)
        )
        right = trial.logits[chosen].argmax(1) == trial.truth
        self.expected_accuracy = 100 * float(right.float().mean()) if self.is_calibrated else None
        candidates = enumerate(_candidates(self._examples, codes, classes))
        self.name, self._logits = next(each for number, each in candidates if number == chosen)
        advance(1)

    def __call__(self, vectors: Tensor) -> Guesses:
        vectors = F.normalize(vectors, dim=1)
        confidences, classes = (
            (self._logits(vectors - self._mean) * self._inverse_temperature).softmax(1).max(1)
        )
        found = [(part @ self._examples.T).max(1) for part in _parts(vectors, self._examples)]
        products, nearest = map(torch.cat, zip(*found, strict=True))
        cosines = products + vectors @ self._mean  # with the examples as they were before centring
        return Guesses(classes, confidences, nearest, cosines < self._familiar_from)


MOST_CANDIDATES, MOST_SELECTED = 20_000, 2_000
_ROUNDS, _TRIES = 30, 8


def _first_centres(points: Tensor, count: int) -> Tensor:
    """Greedy k-means++ (Arthur and Vassilvitskii 2007): of a few far points, the one that helps most."""
    generator, chosen = torch.Generator().manual_seed(0), [0]
    distances = (1 - points @ points[chosen[0]]).clamp(min=1e-9)
    for _ in range(count - 1):
        tried = torch.multinomial(distances, _TRIES, replacement=True, generator=generator)
        after = torch.minimum(distances, 1 - points[tried] @ points.T).clamp(min=1e-9)
        best = int(after.sum(1).argmin())
        distances = after[best]
        chosen.append(int(tried[best]))
    return points[chosen]


def select_typical(vectors: Tensor, count: int) -> list[int]:
    """Places in `vectors`, all different, from the largest cluster down."""
    points = F.normalize(vectors - vectors.mean(0), dim=1)
    centres = _first_centres(points, count)
    for _ in range(_ROUNDS):
        clusters = (points @ centres.T).argmax(1)
        # A trace of the old centre keeps an empty cluster in its place.
        centres = F.normalize((1e-6 * centres).index_add_(0, clusters, points), dim=1)
    chosen: list[int] = []
    for cluster in clusters.bincount(minlength=count).argsort(descending=True, stable=True):
        cosines = points @ centres[cluster]
        cosines[chosen] = -torch.inf
        chosen.append(int(cosines.argmax()))
    return chosen
