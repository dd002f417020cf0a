"""Which images to label next: those that are uncertain, and typical of many.

As in uncertainty herding (Bae, Oliveira and Sutherland 2025), each pick most raises the coverage of all the
images, weighted by their uncertainty. Coverage is here the variance that a Gaussian process on the picks
explains, which scores a point higher than the nearest pick's kernel.
"""

import torch
from scipy.cluster.hierarchy import leaves_list, linkage
from torch import Tensor

from dinocli.heads.spreading import Sample, Spreader

MOST_PICKS = 2_000
_NOISE = 0.1
_SHARPNESS = 4  # from scores to logits; a few labels cannot tell it better


def uncertainty(sample: Sample, labels: Tensor) -> Tensor:
    """One less the margin between each image's two likeliest classes. The labels are of the first rows."""
    if len(labels.unique()) < 2:
        return torch.ones(len(sample))
    scores = Spreader(sample, labels, int(labels.max()) + 1).guesses(torch.arange(len(labels)))
    first, second = (scores * _SHARPNESS).softmax(1).topk(2).values.T
    return torch.add(1 - first, second)


def herded(sample: Sample, labelled: int, weights: Tensor, count: int) -> list[int]:
    """Rows after the first `labelled`, the most useful first."""
    covariance = sample.cosines(slice(None))
    known = covariance[:labelled].clone()
    covariance -= known.T @ torch.linalg.solve(known[:, :labelled] + _NOISE * torch.eye(labelled), known)
    explained = covariance.square() @ weights
    picks = list[int]()
    explained[:labelled] = -torch.inf
    for _ in range(min(count, len(sample) - labelled)):
        picks.append(row := int((explained / (covariance.diag() + _NOISE)).argmax()))
        step = covariance[row] / (covariance[row, row] + _NOISE).sqrt()
        explained += step * (step * (weights @ step.square()) - 2 * (covariance @ (weights * step)))
        explained[row] = -torch.inf
        covariance.addr_(step, step, alpha=-1)
    return picks


def like_ones_together(sample: Sample, rows: list[int]) -> list[int]:
    if len(rows) < 3:
        return rows
    distances = 1 - sample.cosines(torch.tensor(rows))[rows].double().clamp(max=1)
    pairs = distances[*torch.triu_indices(len(rows), len(rows), 1)].numpy()
    return [rows[at] for at in leaves_list(linkage(pairs, "average", optimal_ordering=True))]
