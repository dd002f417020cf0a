"""Exact nearest neighbours by cosine, in chunks."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.sources.image_set import Indices
from dinocli.features.embedded import Selection

QUERY_CHUNK, REFERENCE_CHUNK = 2048, 8192
# A code for each query and each reference. A pair with the same code, from 0 up, is never matched.
Barrier = tuple[Indices, Indices]


def unit_vectors(selection: Selection, part: slice, device: torch.device) -> Tensor:
    return F.normalize(torch.from_numpy(selection.vectors(part)).to(device), dim=-1)


def nearest(
    references: Selection,
    queries: Selection,
    k: int,
    device: torch.device,
    barriers: Sequence[Barrier] = (),
    advance: Callable[[int], None] | None = None,
) -> tuple[Tensor, Tensor]:
    """Cosines and places in `references`, each [queries, k], nearest first. A barred pair has -inf."""
    codes = [[torch.from_numpy(side).to(device) for side in barrier] for barrier in barriers]
    all_cosines, all_places = [], []
    for first_query in range(0, len(queries), QUERY_CHUNK):
        asked = slice(first_query, first_query + QUERY_CHUNK)
        vectors = unit_vectors(queries, asked, device)
        cosines = vectors.new_empty(len(vectors), 0)
        places = cosines.long()
        for first in range(0, len(references), REFERENCE_CHUNK):
            offered = slice(first, first + REFERENCE_CHUNK)
            tile = vectors @ unit_vectors(references, offered, device).T
            for of_queries, of_references in codes:
                own = of_queries[asked, None]
                tile.masked_fill_((own == of_references[offered]) & (own >= 0), -torch.inf)
            best, where = tile.topk(min(k, tile.shape[1]), sorted=False)
            cosines, places = torch.cat([cosines, best], dim=1), torch.cat([places, where + first], dim=1)
            cosines, kept = cosines.topk(min(k, cosines.shape[1]))
            places = places.gather(1, kept)
        all_cosines.append(cosines.cpu())
        all_places.append(places.cpu())
        if advance:
            advance(len(vectors))
    return torch.cat(all_cosines), torch.cat(all_places)
