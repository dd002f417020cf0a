"""Warnings about what would make a score mislead."""

import re
import unicodedata

import numpy as np
import torch

from dinocli.analysis.split import LEAVE_ONE_OUT, EvalSplit, Labelled
from dinocli.data.sources.image_set import Indices
from dinocli.data.sources.splits import role_of
from dinocli.data.views.randomness import fixed_sample
from dinocli.errors import counted, log, some
from dinocli.features.embedded import Selection
from dinocli.features.search import nearest, unit_vectors

_QUERIES_CHECKED_FOR_COPIES = 5000
# A copy's distance, as one minus the cosine: over the mean for all pairs, and over the fifth neighbour's.
_SHARE_OF_ANY_PAIRS, _SHARE_OF_A_NEIGHBOURS, _NEIGHBOURS = 0.01, 0.03, 5
_ROUNDING = 1e-6
_NO_LABEL = re.compile(r"n/?a|#n/a|nan|null|none|-1|-|\?|unlabell?ed|unsorted|todo")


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


def _spelling(label: str) -> str:
    """What is left of a label when case, spacing and the way to write a number are set aside."""
    text = re.sub(
        r"\x1b\[[0-9;]*m|[\s_\x00-\x1f\u200b]|\.$", "", unicodedata.normalize("NFKC", label).casefold()
    )
    return re.sub(r"^0*([0-9]+)([.,]0*)?$", r"\1", text)


def _warn_of_labels(split: EvalSplit) -> None:
    if split.unknown_classes:
        count = int(np.isin(split.query_classes, split.reference_classes, invert=True).sum())
        log.warning(
            f"The references lack the class of {counted(count, 'query', 'queries')} "
            f"({some(split.unknown_classes)}). They count as wrong."
        )
    warn_of_class_names(split.classes)


def warn_of_class_names(classes: list[str]) -> None:
    spellings: dict[str, list[str]] = {}
    for label in classes:
        spellings.setdefault(_spelling(label), []).append(f"`{label}`")
    if alike := [" and ".join(labels) for labels in spellings.values() if len(labels) > 1]:
        log.warning(
            f"These are taken as different classes: {some(alike)}. If they are one, spell them alike."
        )
    if blanks := [f"`{label}`" for label in classes if _NO_LABEL.fullmatch(label.lower())]:
        log.warning(f"{some(blanks)} is taken as a class. If it means no label, leave the label empty.")


def _warn_of_copies(split: EvalSplit, device: torch.device) -> None:
    places = fixed_sample(len(split.queries), _QUERIES_CHECKED_FOR_COPIES)
    queries = Selection(split.queries.source, split.queries.rows[places])
    barriers = [(of_queries[places], of_references) for of_queries, of_references in split.barriers]
    cosines, found = nearest(split.references, queries, _NEIGHBOURS, device, barriers)
    rows = split.references.rows[fixed_sample(len(split.references), _QUERIES_CHECKED_FOR_COPIES)]
    spread = unit_vectors(Selection(split.references.source, rows), slice(None), device).var(0).sum().item()
    limits = (_SHARE_OF_A_NEIGHBOURS * (1 - cosines[:, -1])).clamp(max=_SHARE_OF_ANY_PAIRS * spread)
    copies = np.flatnonzero(1 - cosines[:, 0] < limits.clamp(min=_ROUNDING))
    if len(copies):
        query = queries.source.name(queries.rows[copies[0]])
        reference = split.references.source.name(split.references.rows[found[copies[0], 0]])
        log.warning(
            f"{len(copies):,} of {counted(len(queries), 'query', 'queries')} checked have the same picture, "
            f"or nearly, among the references under another name, such as {query} and {reference}. That "
            "flatters the score. Remove the copies, or give them one `group`."
        )


def warn_of_the_sets(split: EvalSplit, device: torch.device) -> None:
    _warn_of_labels(split)
    if split.shared_files:
        log.warning(
            f"The same file is in both sets for {counted(split.shared_files, 'query', 'queries')}. "
            f"No file is scored against itself."
        )
    _warn_of_copies(split, device)


def warn_of_small_classes(k: int, split: EvalSplit) -> None:
    own = split.description == LEAVE_ONE_OUT
    asked, sizes = split.queries.labels.counts(), split.references.labels.counts()
    small = sorted((size - own, name) for name, size in sizes.items() if name in asked and size - own < k)
    if small:
        log.warning(
            f"k is {k:,}, more than {counted(len(small), 'class', 'classes')} can fill "
            f"({some(f'{name} {size:,}' for size, name in small)}), so larger classes can outvote "
            f"{'it' if len(small) == 1 else 'them'}. Compare with a smaller k."
        )


def warn_unless_above_guessing(model: str, top1: float, largest_class: float) -> None:
    if top1 <= largest_class:
        log.warning(
            f"{model} scores {top1:.1f}, no better than always naming the largest class "
            f"({largest_class:.1f})."
        )
