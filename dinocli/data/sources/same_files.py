"""Which files two sets share, under any name. Nothing is decoded, since a training set may be huge."""

import hashlib
import os
from collections.abc import Callable, Hashable
from functools import lru_cache

import numpy as np

from dinocli.data.sources.image_set import ImageSet, Indices

_SAMPLED_BYTES = 4096


def _middle(path: str) -> bytes:
    with open(path, "rb") as file:
        file.seek(file.seek(0, os.SEEK_END) // 2)
        return hashlib.sha256(file.read(_SAMPLED_BYTES)).digest()


def _whole(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def places_among(images: ImageSet, others: ImageSet) -> Indices:
    """For each image, the first row of `others` with its file or with the same bytes, or -1."""
    own_paths, other_paths = (
        list(map(lru_cache(None)(os.path.realpath), each.paths())) for each in (images, others)
    )
    rows = {path: row for row, path in reversed(list(enumerate(other_paths)))}
    ours, theirs = {*own_paths} - rows.keys(), {*rows}
    tests: list[Callable[[str], Hashable]] = [os.path.getsize, _middle, _whole]
    for test in tests:  # the cheapest first
        own, other = (
            {path: test(path) for path in side if os.path.isfile(path) and os.access(path, os.R_OK)}
            for side in (ours, theirs if ours else ())
        )
        common = {*own.values()} & {*other.values()}
        ours, theirs = ({path for path, key in side.items() if key in common} for side in (own, other))
    by_content = {other[path]: rows[path] for path in sorted(theirs, reverse=True)}
    rows |= {path: by_content[own[path]] for path in ours}
    return np.array([rows.get(path, -1) for path in own_paths], np.int64)
