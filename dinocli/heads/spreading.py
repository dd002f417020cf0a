"""Learning classes from a few labelled images and many unlabelled ones (semi-supervised learning).

1. The features are standardised and partly whitened, over all the images.
2. They are diffused over a graph of nearest neighbours (label spreading, Zhou et al. 2004).
3. Kernel ridge regression guesses every image's class, from several mixtures of the plain and the diffused
   features. Each mixture counts by how well it names the examples that are left out.
4. A linear layer is fitted to the labels and the guesses, and again to its own (self-training).

No step assumes that the classes are equally common.
"""

import math
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

# The work grows with the cube of their sum. With more examples, unlabelled images add little.
MOST_UNLABELLED = 3000
MOST_SPREAD = 1000
# Whitening stops at directions with this many mean eigenvalues, and goes to these powers.
_NOISE = 3
_FOR_THE_LAYER = 0.25
_FOR_THE_GRAPH = 0.375
_CLS_WEIGHT = 2
_NEIGHBOURS = 20
_DIFFUSION = 0.9
_MIXTURES = (0, 0.2, 0.5, 0.8)  # the share of the diffused features
_RIDGE = 0.1
_INTERCEPT = 10
_SCALES = (2, 3, 4, 5, 6, 8, 10, 13, 17)  # from ridge regression's scores to logits
_ROUNDS = 3
_SHARPNESS = 10
_LAYER_RIDGE = 2
_LABEL_WEIGHT = 10


class Sample:
    """What the images tell without labels. Each vector starts with `width` numbers of its last CLS token."""

    def __init__(self, vectors: Tensor, width: int) -> None:
        vectors = F.normalize(vectors, dim=1)  # so that embed's --l2 changes nothing
        self._mean = vectors.mean(0)
        deviation = vectors.std(0, correction=0)
        self._scale = 1 / deviation.clamp(min=1e-3 * float(deviation.mean()) + 1e-5)
        self._scale[:width] *= _CLS_WEIGHT
        self._standard = x = vectors.sub_(self._mean).mul_(self._scale)
        if len(x) < x.shape[1]:
            variances, scores = torch.linalg.eigh(x @ x.T)
        else:
            variances, axes = torch.linalg.eigh(x.T @ x)
            scores = F.normalize(x @ axes, dim=0)
        kept = variances >= 1e-6 * variances[-1]  # the rest is rounding
        self._variances = variances[kept].clamp(min=1e-6)
        self._scores = scores[:, kept] * (variances[-1] > 1e-3)  # or all the images are one
        self._noise = _NOISE * float(variances.mean())
        lengths = self._lengths(_FOR_THE_LAYER)
        self._spreads = lengths * math.sqrt(len(x)) / lengths.norm()

    def __len__(self) -> int:
        return len(self._scores)

    def _lengths(self, power: float) -> Tensor:
        return torch.div(self._variances.sqrt(), (self._variances + self._noise) ** power)

    @cached_property
    def points(self) -> Tensor:
        """[images, axes], whose columns are orthogonal, and rise in length."""
        return torch.mul(self._scores, self._spreads)

    @cached_property
    def plain(self) -> Tensor:
        """A unit vector for each image."""
        return F.normalize(self.points, dim=1)

    @cached_property
    def graph(self) -> Tensor:
        """Each image's links to its nearest neighbours, and theirs to it, weighted by 1 / rank."""
        points = F.normalize(self._scores * self._lengths(_FOR_THE_GRAPH), dim=1)
        cosines = (points @ points.T).fill_diagonal_(-2)
        count = min(_NEIGHBOURS, len(self) - 1)
        # Subtract local density, so that hubs do not dominate the graph (CSLS, Conneau et al. 2018).
        cosines -= cosines.topk(math.ceil(count / 2)).values.mean(1) / 2
        nearest = cosines.topk(count).indices
        links = cosines.zero_().scatter_(1, nearest, (1 / torch.arange(1, count + 1)).expand(len(self), -1))
        return links + links.T

    @cached_property
    def diffused(self) -> Tensor:
        """A unit vector for each image, which its neighbours nearly share."""
        weights = self.graph.sum(1).clamp(min=1e-6).rsqrt()
        laplacian = (self.graph * weights).mul_(-_DIFFUSION * weights[:, None]).fill_diagonal_(1)
        spread = torch.cholesky_solve(self.plain, torch.linalg.cholesky(laplacian))
        return F.normalize(spread - spread.mean(0), dim=1)

    def cosines(self, rows: Tensor | slice) -> Tensor:
        """[images, rows], by an even mixture."""
        return (self.plain @ self.plain[rows].T).lerp_(self.diffused @ self.diffused[rows].T, 0.5)

    def layer(self, weights: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """From a layer on the last axes of `points` to one on vectors of length 1."""
        axes = slice(len(self._spreads) - len(weights), None)
        on_scores = weights * (self._spreads / self._variances)[axes, None]
        weights = self._standard.T @ (self._scores[:, axes] @ on_scores) * self._scale[:, None]
        return weights, bias - self._mean @ weights


class Spreader:
    """Fits to any subset of the examples, which are the sample's first rows."""

    def __init__(self, sample: Sample, labels: Tensor, classes: int) -> None:
        self._points = sample.points
        self._targets = F.one_hot(labels, classes).float()
        self._plain, self._diffused = (
            each @ each[: len(labels)].T for each in (sample.plain, sample.diffused)
        )
        self._inverse = 1 / (self._points.square().sum(0) + _LAYER_RIDGE)
        self._hat = self._points[: len(labels)] * self._inverse @ self._points[: len(labels)].T

    def guesses(self, known: Tensor) -> Tensor:
        """Every row's scores before self-training."""
        targets = self._targets[known]
        guesses = []
        fits = []
        for share in _MIXTURES:
            kernel = self._plain[:, known].lerp_(self._diffused[:, known], share).add_(_INTERCEPT)
            inverse = torch.linalg.inv(kernel[known].double() + _RIDGE * torch.eye(len(known))).float()
            weights = inverse @ targets
            left_out = targets - weights / inverse.diag()[:, None]
            guesses.append(kernel @ weights)
            fits.append(
                max(-F.cross_entropy(left_out * scale, targets, reduction="sum") for scale in _SCALES)
            )
        return torch.einsum("m,mic->ic", (torch.stack(fits) / 2).softmax(0), torch.stack(guesses))

    def __call__(self, known: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and the bias of a layer on the sample's `points`."""
        scores = self.guesses(known)
        points = self._points
        # The labels count for more than the guesses, by Woodbury's identity.
        extra = torch.linalg.inv(self._hat[known][:, known] + torch.eye(len(known)) / (_LABEL_WEIGHT - 1))
        sharpness = _SHARPNESS * max(1, scores.shape[1] / 10) ** 0.5  # many classes each score less
        for _ in range(_ROUNDS):
            targets = (scores * sharpness).softmax(1).index_copy_(0, known, self._targets[known])
            targets -= (bias := targets.mean(0))
            weights = self._inverse[:, None] * (points.T @ targets)
            missed = extra @ (targets[known] - points[known] @ weights)
            weights += self._inverse[:, None] * (points[known].T @ missed)
            scores = scores.lerp(points @ weights + bias, 0.5)
        return weights, bias
