"""What the heads on one vector for each image share: ridge regression, cross-validation and the layer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinocli.data.image_set import Indices
from dinocli.data.loader import fixed_sample
from dinocli.embedding.embeddings import top_cosines
from dinocli.heads.probe import assign_folds, units_of
from dinocli.heads.spreading import MOST_SPREAD, MOST_UNLABELLED, Sample
from dinocli.options import Advance

MOST_EXAMPLES = 20_000
_FOLDS = 10
FITTING_STEPS = _FOLDS + 2
_AXES = 1024
_UNFAMILIAR_SHARE = 0.01
_PENALTIES = (0.03, 0.1, 0.3, 1, 3, 10, 30)
_USUAL_PENALTY = 1  # where nothing can be held out

Layer = tuple[Tensor, Tensor]  # weights as [..., features, outputs], and the bias


def ridge(rows: Tensor, targets: Tensor, penalties: Sequence[float]) -> Layer:
    """Ridge regression with an intercept. The layer's first axis has one fit for each penalty."""
    mean = rows.mean(0)
    centred = rows - mean
    wanted = targets - targets.mean(0)
    is_wide = len(rows) < rows.shape[1]  # then the dual problem is the smaller
    gram = centred @ centred.T if is_wide else centred.T @ centred
    values, vectors = torch.linalg.eigh(gram.double())
    right = vectors.T @ (wanted if is_wide else centred.T @ wanted).double()
    divisors = values.clamp(min=0)[:, None] + values.new_tensor(penalties)[:, None, None]
    solved = (vectors @ (right / divisors)).to(rows.dtype)
    weights = centred.T @ solved if is_wide else solved
    return weights, (targets.mean(0) - mean @ weights)[:, None]


class Outputs(NamedTuple):
    values: Tensor  # [images, outputs], such as the classes' probabilities
    nearest: Tensor  # the place of the nearest example
    unfamiliar: Tensor


class LinearHead(nn.Module):
    """One linear layer on an image's features, and a search for its nearest example."""

    examples: Tensor  # their last CLS tokens, of length 1
    familiar_from: Tensor  # an image is unfamiliar if its cosine with every example is below this

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        """`tensors` is a `state_dict`. Those that are not the layer's become buffers."""
        super().__init__()
        buffers = dict(tensors)
        layer = {name: buffers.pop(f"classifier.{name}").contiguous() for name in ("weight", "bias")}
        self.classifier = nn.Linear(layer["weight"].shape[1], len(layer["bias"]), device="meta")
        self.classifier.load_state_dict(layer, assign=True)
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        self.requires_grad_(False)

    def activate(self, scores: Tensor) -> Tensor:
        """Turn the layer's scores into the head's values."""
        raise NotImplementedError

    def forward(self, vectors: Tensor) -> Outputs:
        values = self.activate(self.classifier(F.normalize(vectors, dim=1)))
        tokens = F.normalize(vectors[:, : self.examples.shape[1]], dim=1)
        if torch.compiler.is_exporting():  # a loop over slices would fix the number of images
            cosines, nearest = (tokens @ self.examples.T).max(1, keepdim=True)
        else:
            cosines, nearest = top_cosines(tokens, self.examples, 1)
        return Outputs(values, nearest[:, 0], cosines[:, 0] < self.familiar_from)


def outliers_from(distances: npt.NDArray[np.floating]) -> float:
    """Four times the usual cosine distance, or half the usual cosine. A minority cannot move it."""
    usual = float(np.median(distances))
    return max(min(max(4 * usual, 0.01), (1 + usual) / 2), usual)


@dataclass
class TrainingSet:
    """The features that a head learns from. The examples come first, and any further rows are unlabelled."""

    vectors: Tensor
    width: int  # of the CLS token, with which each vector starts
    groups: Indices  # of each example, or -1
    copies: Indices  # the copies of one picture share a number, from 0 up
    seen_in_training: npt.NDArray[np.bool_]  # the backbone knows these labels, so they test nothing
    advance: Advance = lambda _: None

    @classmethod
    def of_independent(cls, vectors: Tensor, width: int, examples: int) -> "TrainingSet":
        return cls(vectors, width, np.full(examples, -1), np.arange(examples), np.zeros(examples, bool))

    @property
    def examples(self) -> int:
        return len(self.groups)

    @property
    def has_few_examples(self) -> bool:
        return self.examples <= MOST_SPREAD

    @cached_property
    def sample(self) -> Sample:
        if self.has_few_examples:
            return Sample(self.vectors, self.width)
        return Sample(self.vectors[fixed_sample(len(self.vectors), MOST_UNLABELLED)], self.width)

    @cached_property
    def points(self) -> Tensor:
        """Every row on the sample's axes. With many examples, only the longest axes are kept."""
        if self.has_few_examples:
            return self.sample.points
        axes = min(_AXES, self.sample.points.shape[1])
        weights, bias = self.sample.layer(torch.eye(axes), torch.zeros(axes))
        return torch.cat([F.normalize(part, dim=1) @ weights + bias for part in self.vectors.split(_AXES)])

    def folds(self, strata: Indices) -> Iterator[tuple[Indices, Indices]]:
        """Each fold's examples to learn from, and those to ask. Each stratum is spread evenly."""
        folds = assign_folds(strata, units_of(self.groups, self.copies), _FOLDS)
        self.advance(1)
        for fold in range(_FOLDS):
            known = np.flatnonzero(~np.isin(self.copies, self.copies[folds == fold]))
            asked = np.flatnonzero((folds == fold) & ~self.seen_in_training)
            if len(asked) and len(known) > 1:
                yield known, asked
            self.advance(1)

    def fit_ridge(self, targets: Tensor, strata: Indices) -> tuple[Layer, Tensor]:
        """The layer with the penalty that did best on held-out examples, and each example's held-out scores.

        An example that cannot be held out gets NaN.
        """
        scores = torch.full((len(_PENALTIES), *targets.shape), math.nan)
        for known, asked in self.folds(strata):
            weights, bias = ridge(self.points[known], targets[known], _PENALTIES)
            scores[:, asked] = self.points[asked] @ weights + bias
        errors = (scores - targets).square().nansum((1, 2))
        best = int(errors.argmin()) if errors.any() else _PENALTIES.index(_USUAL_PENALTY)
        weights, bias = ridge(self.points[: self.examples], targets, [_PENALTIES[best]])
        return (weights[0], bias[0, 0]), scores[best]

    def head_tensors(self, weights: Tensor, bias: Tensor) -> dict[str, Tensor]:
        """What a `LinearHead` takes, for a layer on `points`."""
        weights, bias = self.sample.layer(weights, bias)
        tokens = F.normalize(self.vectors[: self.examples, : self.width], dim=1)
        familiar_from = torch.tensor(self._least_usual_cosine(tokens))
        self.advance(1)
        return {
            "classifier.weight": weights.T,
            "classifier.bias": bias,
            "examples": tokens,
            "familiar_from": familiar_from,
        }

    def _least_usual_cosine(self, tokens: Tensor) -> float:
        """The first percentile of each example's best cosine, outside its own group and its copies.

        Outliers are left out, or one odd example would make every image familiar.
        """
        units = units_of(self.groups, self.copies)
        barriers = [torch.from_numpy(each) for each in (units, self.copies) if len(set(each)) > 1]
        pairs = [(codes, codes) for codes in barriers or [torch.arange(len(tokens))]]
        distances = 1 - top_cosines(tokens, tokens, 1, pairs)[0][:, 0].clamp(-1, 1).numpy()
        usual = distances[distances <= outliers_from(distances)]
        return 1 - float(np.quantile(usual, 1 - _UNFAMILIAR_SHARE, method="higher"))
