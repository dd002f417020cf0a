"""Which images to label next: uncertainty herding (Bae, Oliveira and Sutherland 2025).

Each pick most raises the kernel coverage of all the images, in which the uncertain ones count for more.
"""

import heapq

import torch
from scipy.cluster.hierarchy import leaves_list, linkage
from torch import Tensor

from dinocli.heads.spreading import Sample, Spreader

MOST_PICKS = 2_000
_NARROWNESS = 3  # of the kernel
_SHARPNESS = 4  # from scores to logits; a few labels cannot tell it better


def uncertainty(sample: Sample, labels: Tensor) -> Tensor:
    """One less the margin between each image's two likeliest classes. The labels are of the first rows."""
    if len(labels.unique()) < 2:
        return torch.ones(len(sample))
    weights, bias = Spreader(sample, labels, int(labels.max()) + 1)(torch.arange(len(labels)))
    first, second = ((sample.points @ weights + bias) * _SHARPNESS).softmax(1).topk(2).values.T
    return torch.add(1 - first, second)


def herded(sample: Sample, labelled: int, weights: Tensor, count: int) -> list[int]:
    """Rows after the first `labelled`, the most useful first."""
    kernel = sample.cosines(slice(None)).sub_(1).mul_(_NARROWNESS).exp_()
    covered = kernel[:labelled].amax(0) if labelled else torch.zeros(len(sample))

    def gain(row: int) -> float:
        return float((kernel[row] - covered).clamp_(min=0) @ weights)

    # A gain can only fall, so most need not be computed again (lazy greedy).
    queue, picks = sorted((-gain(row), row) for row in range(labelled, len(sample))), list[int]()
    while queue and len(picks) < count:
        row = heapq.heappop(queue)[1]
        if queue and (entry := (-gain(row), row)) > queue[0]:
            heapq.heappush(queue, entry)
        else:
            picks.append(row)
            covered = torch.maximum(covered, kernel[row])
    return picks


def like_ones_together(sample: Sample, rows: list[int]) -> list[int]:
    if len(rows) < 3:
        return rows
    distances = 1 - sample.cosines(torch.tensor(rows))[rows].double().clamp(max=1)
    pairs = distances[*torch.triu_indices(len(rows), len(rows), 1)].numpy()
    return [rows[at] for at in leaves_list(linkage(pairs, "average", optimal_ordering=True))]
