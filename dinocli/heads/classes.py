"""Naming images after a few labelled examples, and choosing which images to label."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinocli.data.image_set import Indices
from dinocli.data.loader import fixed_sample
from dinocli.embedding.embeddings import top_cosines
from dinocli.heads.probe import FOLDS, Probe, assign_folds, units_of

KNN, LINEAR = "k-NN", "linear probe"
_VOTE_TEMPERATURES, _PROBE_CS = (0.03, 0.1), (0.01, 1.0)
# The last candidate is most often right, so another must lead it by this many standard errors.
_CLEAR_LEAD = 2
_RIDGE = 5  # in mean eigenvalues; 5 and 20 both gain about a point at five examples a class
# Factors on the logits, of which calibration picks one.
_INVERSE_TEMPERATURES = torch.logspace(-1.5, 1.5, 61)
# A guess: fewer held-out answers cannot tell one classifier, or one temperature, from another.
FEWEST_TO_CALIBRATE = 10
_UNCALIBRATED = 0.5  # a guess; a probe on so few examples is too sure
_UNFAMILIAR_SHARE = 0.01
_COSINES_AT_ONCE, _ROWS_AT_ONCE = 2**24, 2**14
_MOST_TRIED = 20_000  # these fix the accuracy to within a point


def trial_rows(examples: int) -> Indices:
    """The examples on which the classifier is chosen and calibrated."""
    return fixed_sample(examples, _MOST_TRIED)


def fitting_steps() -> int:
    return FOLDS + 2


class _Vote(nn.Module):
    """Every example votes with weight exp(cosine / temperature), so in effect the nearest few do."""

    examples: Tensor
    labels: Tensor
    scales: Tensor

    def __init__(self, examples: Tensor, labels: Tensor, classes: int, temperature: float) -> None:
        super().__init__()
        self.examples, self.labels, self.classes = (
            nn.Buffer(examples, persistent=False),
            nn.Buffer(labels),
            classes,
        )
        self.scales = nn.Buffer(examples.norm(dim=1).clamp(min=1e-12) * temperature)

    def forward(self, queries: Tensor) -> Tensor:
        votes = [
            part.new_zeros(len(part), self.classes).index_add(
                1, self.labels, (part @ self.examples.T / self.scales).softmax(1)
            )
            for part in F.normalize(queries, dim=1).split(max(1, _COSINES_AT_ONCE // len(self.labels)))
        ]
        return torch.cat(votes).log()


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


def _candidates(examples: Tensor, labels: Tensor, classes: int) -> Iterator[nn.Module]:
    """Each turns centred vectors into logits, with -inf for a class that has no examples."""
    for temperature in _VOTE_TEMPERATURES:
        yield _Vote(examples, labels, classes, temperature)
    whitening = _whitening(examples, labels, classes)
    probe = Probe(examples @ whitening, labels)
    for c in _PROBE_CS:
        yield probe.fit(c).as_layer(classes, whitening)


class Guesses(NamedTuple):
    probabilities: Tensor  # [images, classes]
    nearest: Tensor  # the place of the nearest example
    unfamiliar: Tensor


@dataclass(frozen=True)
class Trial:
    """Each classifier's cross-validated logits, for the examples whose class the other folds have."""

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
        is_new: Tensor,
        advance: Callable[[int], None],
    ) -> "Trial":
        logits, truth = [torch.empty(len(_VOTE_TEMPERATURES + _PROBE_CS), 0, classes)], [labels[:0]]
        for fold in range(FOLDS):
            kept = ~torch.isin(copies, copies[folds == fold])
            asked = (folds == fold) & is_new & torch.isin(labels, labels[kept])
            if asked.any() and len(labels[kept].unique()) > 1:
                candidates = _candidates(examples[kept], labels[kept], classes)
                logits.append(torch.stack([each(examples[asked]) for each in candidates]))
                truth.append(labels[asked])
            advance(1)
        return cls(torch.cat(logits, dim=1), torch.cat(truth))

    def best(self) -> tuple[int, float]:
        """The best classifier's index and inverse temperature by log loss, a steadier score than accuracy."""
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
    """The first percentile of each example's best cosine, outside its own group and its copies."""
    barriers = [torch.from_numpy(each) for each in (units_of(groups, copies), copies) if len(set(each)) > 1]
    pairs = [(codes, codes) for codes in barriers or [torch.arange(len(vectors))]]
    nearest = top_cosines(vectors, vectors, 1, pairs)[0].clamp(min=-1)
    return float(nearest.quantile(_UNFAMILIAR_SHARE, interpolation="lower"))


class ClassHead(nn.Module):
    """Maps CLS features to calibrated probabilities, and the nearest example."""

    mean: Tensor
    examples: Tensor  # less the mean
    inverse_temperature: Tensor
    familiar_from: Tensor  # the cosine with its nearest example below which an image is unfamiliar
    held_out = 0  # the examples on which it was tried
    expected_accuracy: float | None = None  # None if too few could be held out to calibrate it

    def __init__(
        self,
        classifier: nn.Module,
        mean: Tensor,
        examples: Tensor,
        inverse_temperature: float,
        familiar_from: float,
    ) -> None:
        super().__init__()
        self.classifier, self.name = classifier, KNN if isinstance(classifier, _Vote) else LINEAR
        self.mean, self.examples = nn.Buffer(mean), nn.Buffer(examples)
        self.inverse_temperature = nn.Buffer(torch.tensor(inverse_temperature))
        self.familiar_from = nn.Buffer(torch.tensor(familiar_from))

    @classmethod
    def restored(cls, state: Mapping[str, Tensor], classes: int) -> "ClassHead":
        examples = state["examples"]
        classifier: nn.Module
        if "classifier.weight" in state:
            classifier = nn.utils.skip_init(nn.Linear, examples.shape[1], classes).requires_grad_(False)
        else:
            classifier = _Vote(examples, state["classifier.labels"], classes, 1)
        head = cls(classifier, state["mean"], examples, 1.0, 1.0)
        head.load_state_dict(state, assign=True)
        return head

    def forward(self, vectors: Tensor) -> Guesses:
        vectors = F.normalize(vectors, dim=1)
        probabilities = (self.classifier(vectors - self.mean) * self.inverse_temperature).softmax(1)
        products, nearest = top_cosines(vectors, self.examples, 1)
        cosines = products[:, 0] + vectors @ self.mean  # with the examples as they were before centring
        return Guesses(probabilities, nearest[:, 0], cosines < self.familiar_from)


def fit_classes(
    vectors: Tensor,
    labels: Indices,
    groups: Indices,
    copies: Indices,
    advance: Callable[[int], None] = lambda _: None,
    is_taught: npt.NDArray[np.bool_] | None = None,
) -> ClassHead:
    """Cross-validates a vote and a probe, and fits the better one on all the examples.

    `labels` count from 0 with no gap, and a group of -1 is none. `copies` has a number from 0 up for each of
    `trial_rows`, which the copies of one picture share. Those of them that the backbone `is_taught` with
    are never asked, since it knows their answers.
    `vectors` is changed in place, since it may be large.
    """
    F.normalize(vectors, dim=1, out=vectors)  # so that embed's --l2 changes nothing
    mean, codes, classes = vectors.mean(0), torch.from_numpy(labels), int(labels.max()) + 1
    tried = trial_rows(len(labels))
    familiar_from = _least_usual_cosine(vectors[tried], groups[tried], copies)
    advance(1)
    examples = vectors.sub_(mean)
    folds = torch.from_numpy(assign_folds(labels[tried], units_of(groups[tried], copies)))
    is_new = torch.ones(len(tried), dtype=torch.bool) if is_taught is None else torch.from_numpy(~is_taught)
    trial = Trial.of(examples[tried], codes[tried], classes, folds, torch.from_numpy(copies), is_new, advance)
    is_calibrated = len(trial.truth) >= FEWEST_TO_CALIBRATE
    chosen, inverse_temperature = trial.best() if is_calibrated else (len(trial.logits) - 1, _UNCALIBRATED)
    classifier = next(islice(_candidates(examples, codes, classes), chosen, None))
    head = ClassHead(classifier, mean, examples, inverse_temperature, familiar_from)
    head.held_out = len(trial.truth)
    if is_calibrated:
        head.expected_accuracy = 100 * float((trial.logits[chosen].argmax(1) == trial.truth).float().mean())
    advance(1)
    return head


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
    """Runs k-means, and returns the index nearest each centre, from the largest cluster down."""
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
