"""The images most worth labelling: a typical one from each of so many clusters."""

import torch
import torch.nn.functional as F
from torch import Tensor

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


def select(vectors: Tensor, count: int) -> list[int]:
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
