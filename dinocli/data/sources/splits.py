"""What the names `train`, `val` and `test` mean."""

from collections.abc import Iterable

import numpy as np

from dinocli.data.sources.image_set import Column, Indices

TRAIN = "train"
# In order of preference as queries.
HELD_OUT = ("val", "valid", "validation", "test")


def are_splits(folders: Iterable[str]) -> bool:
    names = {name.lower() for name in folders}
    return TRAIN in names and len(names) > 1 and names <= {TRAIN, *HELD_OUT}


def rows_of(splits: Column, name: str) -> Indices:
    return np.flatnonzero(splits.recoded([name]) == 0)


def query_split(splits: Column) -> str | None:
    return next((name for name in HELD_OUT if len(rows_of(splits, name))), None)
