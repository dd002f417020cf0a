"""Looking things up in an embeddings file: the nearest images, and groups of near-duplicates."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from dinocli.data.sources.image_set import Indices
from dinocli.data.sources.places import located
from dinocli.errors import UserError
from dinocli.features import search
from dinocli.features.embedded import Embedded, Selection
from dinocli.features.embedder import Advance

# Equal vectors' cosine can round to just below 1.
_ROUNDING = 1e-6


def _everything(embedded: Embedded) -> Selection:
    if embedded.vectors.ndim != 2:
        raise UserError("This needs one vector for each image. Embed with --pool cls, mean or cls+mean.")
    return Selection(embedded, np.arange(len(embedded)))


def neighbours(
    collection: Embedded, queries: Embedded | None, k: int, device: torch.device
) -> Iterator[dict[str, Any]]:
    """One object for each query, as soon as its chunk is done. With no queries, each row's nearest others."""
    references, asked = _everything(collection), _everything(queries or collection)
    if asked.source.vectors.shape[1] != collection.vectors.shape[1]:
        raise UserError(
            f"The file's vectors are {collection.vectors.shape[1]} wide, and the queries' "
            f"{asked.source.vectors.shape[1]}. Use one model for both."
        )
    for first in range(0, len(asked), search.QUERY_CHUNK):
        chunk = Selection(asked.source, asked.rows[first : first + search.QUERY_CHUNK])
        cosines, places = search.nearest(
            references, chunk, k, device, [] if queries else [(chunk.rows, references.rows)]
        )
        for query, near, rows in zip(chunk.rows.tolist(), cosines.tolist(), places.tolist(), strict=True):
            found = [
                {
                    **located(collection.paths[row], collection.places, row),
                    "label": collection.labels[row],
                    "cosine": round(min(cosine, 1), 6),
                }
                for row, cosine in zip(rows, near, strict=True)
                if cosine > -2
            ]
            yield located(asked.source.paths[query], asked.source.places, query) | {"neighbors": found}


def _join(roots: Indices, one: Indices, other: Indices) -> None:
    """Merge the groups of each pair, so that every row points at its group's first."""
    while (apart := roots[one] != roots[other]).any():
        one, other = roots[one[apart]], roots[other[apart]]
        np.minimum.at(roots, np.maximum(one, other), np.minimum(one, other))
        while (roots != (higher := roots[roots])).any():
            roots[:] = higher


def duplicate_groups(
    collection: Embedded, cosine: float, device: torch.device, advance: Advance
) -> list[list[str]]:
    """Rows that a chain of pairs at `cosine` or above connects. The largest group comes first."""
    rows, roots = _everything(collection), np.arange(len(collection))
    for first in range(0, len(rows), search.QUERY_CHUNK):
        vectors = search.unit_vectors(rows, slice(first, first + search.QUERY_CHUNK), device)
        for start in range(first, len(rows), search.REFERENCE_CHUNK):
            tile = vectors @ search.unit_vectors(rows, slice(start, start + search.REFERENCE_CHUNK), device).T
            one, other = (tile >= cosine - _ROUNDING).nonzero().cpu().numpy().T
            _join(roots, one + first, other + start)
        advance(len(vectors))
    groups: dict[int, list[str]] = {}
    for row in np.flatnonzero(np.bincount(roots)[roots] > 1).tolist():
        groups.setdefault(int(roots[row]), []).append(collection.name(row))
    return sorted(groups.values(), key=len, reverse=True)
