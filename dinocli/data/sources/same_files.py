"""Which files two sets share, under any name. Nothing is decoded, since a training set may be huge."""

import hashlib
import os
from collections.abc import Callable, Hashable

import numpy as np
import numpy.typing as npt

from dinocli.data.sources.image_set import ImageSet

_SAMPLED_BYTES = 4096


def _middle(path: str) -> bytes:
    with open(path, "rb") as file:
        file.seek(file.seek(0, os.SEEK_END) // 2)
        return hashlib.sha256(file.read(_SAMPLED_BYTES)).digest()


def _whole(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def is_among(images: ImageSet, others: ImageSet) -> npt.NDArray[np.bool_]:
    """For each image, whether `others` has its file, or one with the same bytes."""
    ours, theirs = ({*map(os.path.realpath, {*each.paths()})} for each in (images, others))
    shared = ours & theirs
    ours -= shared
    tests: list[Callable[[str], Hashable]] = [os.path.getsize, _middle, _whole]
    for test in tests:  # the cheapest first
        own, other = (
            {path: test(path) for path in side if os.path.isfile(path) and os.access(path, os.R_OK)}
            for side in (ours, theirs if ours else ())
        )
        common = {*own.values()} & {*other.values()}
        ours, theirs = ({path for path, key in side.items() if key in common} for side in (own, other))
    shared |= ours
    return np.array([os.path.realpath(path) in shared for path in images.paths()])
