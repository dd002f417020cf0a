"""Looking things up in an embeddings file: the nearest images, and groups of duplicates."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from dinocli.data.image_set import Indices, located
from dinocli.embedding.copies import Copies, connected, find_copies
from dinocli.embedding.embeddings import (
    QUERY_CHUNK,
    REFERENCE_CHUNK,
    Embedded,
    Selection,
    nearest,
    unit_vectors,
)
from dinocli.errors import UserError
from dinocli.options import Advance

# Equal vectors' cosine can round to just below 1.
_ROUNDING = 1e-6


def _everything(embedded: Embedded) -> Selection:
    if embedded.vectors.ndim != 2:
        raise UserError("This needs one vector for each image. Embed it without --pool patches.")
    return Selection(embedded, np.arange(len(embedded)))


def neighbours(
    collection: Embedded, queries: Embedded | None, k: int, device: torch.device
) -> Iterator[dict[str, Any]]:
    """One object for each query, as soon as its chunk is done. With no queries, each row's nearest others."""
    references = _everything(collection)
    asked = _everything(queries or collection)
    if asked.source.vectors.shape[1] != collection.vectors.shape[1]:
        raise UserError(
            f"The file's vectors are {collection.vectors.shape[1]} wide, and the queries' "
            f"{asked.source.vectors.shape[1]}. Use one model for both."
        )
    for first in range(0, len(asked), QUERY_CHUNK):
        chunk = Selection(asked.source, asked.rows[first : first + QUERY_CHUNK])
        cosines, places = nearest(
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


def _members(codes: Indices) -> list[Indices]:
    """The rows of each code that several have."""
    order = np.argsort(codes, kind="stable")
    return [rows for rows in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1) if len(rows) > 1]


def copy_groups(copies: Copies) -> list[Indices]:
    """Each is its first row and the copies of that very row, so that a chain is no group."""
    linked = defaultdict(list)
    for one, other in np.sort(copies.pairs, axis=1).tolist():
        linked[one].append(other)
    firsts = np.arange(len(copies.identical))
    for row in sorted(linked):
        if firsts[row] == row:
            firsts[[other for other in linked[row] if firsts[other] == other]] = row
    return _members(firsts[copies.identical])


def _similar_groups(
    rows: Selection, cosine: float, device: torch.device, advance: Advance
) -> Iterator[Indices]:
    """Within each, every pair is at `cosine` or above (complete linkage, built greedily)."""
    roots = np.arange(len(rows))
    least = cosine - _ROUNDING
    for first in range(0, len(rows), QUERY_CHUNK):
        vectors = unit_vectors(rows, slice(first, first + QUERY_CHUNK), device)
        for start in range(first, len(rows), REFERENCE_CHUNK):
            tile = vectors @ unit_vectors(rows, slice(start, start + REFERENCE_CHUNK), device).T
            connected(len(rows), (tile >= least).nonzero().cpu().numpy() + np.array([first, start]), roots)
        advance(len(vectors))
    for chain in _members(roots):
        units = unit_vectors(Selection(rows.source, chain), slice(None), device).cpu().numpy()
        is_free = np.ones(len(chain), bool)
        for leader in range(len(chain)):
            if not is_free[leader]:
                continue
            cosines = units @ units[leader]
            group = [leader, *np.flatnonzero(is_free & (cosines >= 1 - _ROUNDING)).tolist()]
            is_free[group] = False
            left = np.flatnonzero(is_free & (cosines >= least))
            left = left[np.argsort(-cosines[left], kind="stable")]
            while len(left):
                group.append(left[0])
                left = left[1:][units[left[1:]] @ units[left[0]] >= least]
            is_free[group] = False
            if len(members := np.unique(group)) > 1:
                yield chain[members]


def duplicate_groups(
    collection: Embedded, cosine: float | None, device: torch.device, advance: Advance
) -> list[list[str]]:
    """Copies, or with a `cosine` images that are so alike. The largest group comes first."""
    rows = _everything(collection)
    groups = (
        copy_groups(find_copies([rows], device, advance))
        if cosine is None
        else _similar_groups(rows, cosine, device, advance)
    )
    return sorted(([collection.name(row) for row in group] for group in groups), key=len, reverse=True)
