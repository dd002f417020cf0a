"""The papers' weighted k-NN vote."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from dinocli import ranks
from dinocli.analysis.split import LEAVE_ONE_OUT, EvalSplit
from dinocli.data.sources.image_set import Indices
from dinocli.errors import UserError, counted, log, some
from dinocli.features.embedded import Selection
from dinocli.features.search import nearest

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
                f"({some(small)}). Where one is nearest, only as many neighbours vote as its class has."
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
    """For each k, [queries, up to 5]: classes from the most voted down, and -1 for those with no vote.

    With `fits_classes`, k is at most the size of the nearest one's class, so that a small class can win.
    """
    share = ranks.share_of(len(split.queries))
    queries = Selection(split.queries.source, split.queries.rows[share])
    barriers = [(of_queries[share], of_references) for of_queries, of_references in split.barriers]
    found = ranks.gathered(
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
