"""Recognising the examples whose labels a model was trained on, since no score on them is honest.

The model's `origin` lists a short digest of each. A digest follows the file's bytes, so it holds no name,
and survives a move.
"""

import hashlib
from collections.abc import Iterable, Mapping
from io import BytesIO
from typing import Any, cast

import numpy as np
import numpy.typing as npt

from dinocli.data.decode.decoding import DecodeIssues, reading
from dinocli.data.image_set import Column, ImageSet
from dinocli.data.stacks import file_in

TAUGHT = "examples"  # the key, in a model's origin and in what embeddings were made with
_DIGITS = 12


def digests_of(images: ImageSet) -> list[str | None]:
    """None where a file cannot be read. A file's tiles share a digest, and its frames do not."""
    contents: dict[str, bytes] = {}
    digests: list[str | None] = [None] * len(images)
    for row, name in enumerate(map(file_in, images.paths())):
        with reading(name, DecodeIssues()):
            if name not in contents:
                with images.open(row) as file:
                    contents[name] = hashlib.file_digest(cast(BytesIO, file), "sha256").digest()
            digests[row] = hashlib.sha256(contents[name] + b"%r" % images.frame(row)).hexdigest()[:_DIGITS]
    return digests


def seen_in_training_by(*records: Mapping[str, Any]) -> set[str]:
    return {digest for record in records for digest in record.get(TAUGHT, "").split()}


def as_record(digests: Iterable[str | None]) -> dict[str, str]:
    text = " ".join(sorted(set(filter(None, digests))))
    return {TAUGHT: text} if text else {}


def with_their_groups(chosen: Iterable[bool], groups: Column) -> npt.NDArray[np.bool_]:
    """Another picture of a patient whose label was trained on is not new either."""
    rows = np.fromiter(chosen, bool)
    return np.asarray(rows | np.isin(groups.codes, groups.codes[rows & (groups.codes >= 0)]))
