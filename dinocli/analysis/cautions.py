"""Warnings about what would make a score mislead."""

import numpy as np

from dinocli.analysis.split import EvalSplit, Labelled
from dinocli.data.sources.image_set import Indices
from dinocli.data.sources.splits import role_of
from dinocli.errors import counted, log, some


def warn_of_rows_left_out(items: Labelled, used: Indices, name: str) -> None:
    if len(unlabelled := np.flatnonzero(items.labels.codes < 0)):
        parts = some(f"{split} {count:,}" for split, count in items.splits.take(unlabelled).counts().items())
        where = f" ({parts})" if parts else ""
        log.warning(f"Left out {counted(len(unlabelled), 'image')} of {name} with no label{where}.")
    rest = items.splits.take(np.setdiff1d(np.flatnonzero(items.labels.codes >= 0), used))
    odd = {f"the split `{split}`": count for split, count in rest.counts().items() if not role_of(split)}
    for place, count in (odd | {"no split": int((rest.codes < 0).sum())}).items():
        if count:
            log.warning(f"Left out {counted(count, 'labelled image')} of {name} in {place}.")


def warn_of_the_sets(split: EvalSplit) -> None:
    if split.unknown_classes:
        count = int(np.isin(split.query_classes, split.reference_classes, invert=True).sum())
        log.warning(
            f"The references lack the class of {counted(count, 'query', 'queries')} "
            f"({some(split.unknown_classes)}). They count as wrong."
        )
    if split.shared_files:
        log.warning(
            f"The same file is in both sets for {counted(split.shared_files, 'query', 'queries')}. "
            f"No file is scored against itself."
        )


def warn_unless_above_guessing(model: str, top1: float, largest_class: float) -> None:
    if top1 <= largest_class:
        log.warning(
            f"{model} scores {top1:.1f}, no better than always naming the largest class "
            f"({largest_class:.1f})."
        )
