"""The labelled sets of an evaluation, from images or from embedding files."""

import io
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

import numpy as np

from dinocli.analysis.cautions import warn_of_rows_left_out
from dinocli.analysis.split import (
    EvalSplit,
    Labelled,
    check_references,
    make_split,
    refuse_two_labels,
    rows_in_role,
    single_set_rows,
    single_set_split,
)
from dinocli.data.ranges import range_in_words
from dinocli.data.sources.columns import Columns
from dinocli.data.sources.finding import find_images, refuse_unused_columns, say_how_understood
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.sources.labels import cleaned, spelled_as
from dinocli.data.sources.mask_sets import is_mask_set
from dinocli.errors import UserError, log
from dinocli.features.embedded import Embedded, Selection, differences, embed_all
from dinocli.features.embedder import Advance, Embedder
from dinocli.features.files import checked, holds_embeddings, read_embeddings
from dinocli.features.files.text import parse_jsonl
from dinocli.recipe.values import as_tuples

PIPE = "standard input"
ProgressBar = Callable[[str, int], AbstractContextManager[Advance]]


def open_labelled(name: str, columns: Columns) -> Labelled:
    if is_mask_set(name):
        raise UserError(f"{name} is labelled by masks, which only knn-eval, predict and train take.")
    if holds_embeddings(name):
        return _with_clean_labels(read_embeddings(Path(name)), name)
    refuse_two_labels(images := find_images([name], columns), name)
    return images


def _with_clean_labels(embedded: Embedded, name: str) -> Embedded:
    embedded = replace(embedded, labels=cleaned(embedded.labels, name))
    if name != PIPE:  # the command before has said it
        say_how_understood(name, embedded.labels, embedded.splits, embedded.groups)
    refuse_two_labels(embedded, name)
    return embedded


def _from_pipe() -> Embedded:
    if sys.stdin.isatty():
        raise UserError("Give a labelled folder or an embeddings file, or pipe dino embed into this command.")
    lines = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig", errors="surrogateescape")
    try:
        return _with_clean_labels(checked(parse_jsonl(lines, PIPE), PIPE), PIPE)
    finally:
        lines.detach()


class Sets:
    """Read and checked once, then embedded by each model in turn."""

    def __init__(self, names: Sequence[str], columns: Columns) -> None:
        refuse_unused_columns([name for name in names if not holds_embeddings(name)], columns)
        self.names = list(names) or [PIPE]
        self._items = [open_labelled(name, columns) for name in names] or [_from_pipe()]
        if len(self._items) > 1:
            labels = spelled_as(self._items[1].labels, self._items[0].labels.counts(), self.names[1])
            self._items[1] = replace(self._items[1], labels=labels)
        for index, (name, items) in enumerate(zip(self.names, self._items, strict=True)):
            if len(self._items) == 1:
                rows = np.union1d(*single_set_rows(items, name)[:2])
            else:
                rows = rows_in_role(items, name, as_queries=index == 1)
                if not index:
                    check_references(items.labels.take(rows), name)
            warn_of_rows_left_out(items, rows, name)
            if isinstance(items, ImageSet):  # so that only what is scored is embedded
                self._items[index] = items.take(rows)

    @property
    def files(self) -> list[Embedded]:
        return [items for items in self._items if isinstance(items, Embedded)]

    @property
    def images(self) -> list[ImageSet]:
        return [items for items in self._items if isinstance(items, ImageSet)]

    def cut_for(self, embedder: Embedder) -> None:
        self._items = [
            embedder.cut(items, keeps_small=True, notes_crop=False) if isinstance(items, ImageSet) else items
            for items in self._items
        ]

    def split(self, embedder: Embedder | None, progress: ProgressBar) -> EvalSplit:
        embedded = []
        for name, items in zip(self.names, self._items, strict=True):
            if isinstance(items, ImageSet):
                assert embedder is not None
                with progress(f"Embedding {name}", len(items)) as advance:
                    items = embed_all(embedder, items, advance)
            embedded.append(items)
        if len(embedded) == 1:
            return single_set_split(embedded[0], self.names[0])
        if not self.images:  # images were checked when their model was chosen
            check_alike(embedded[0].made_with, embedded[1].made_with, *self.names)
        references, queries = (
            Selection(items, rows_in_role(items, name, as_queries))
            for items, name, as_queries in zip(embedded, self.names, (False, True), strict=True)
        )
        return make_split(references, queries, "two sets")


def check_alike(first: dict[str, object], second: dict[str, object], *names: str) -> None:
    if not (first and second):
        log.warning(
            f"{names[bool(first)]}: no model is recorded, as in files from other programs or an older dino. "
            "The results mean nothing unless both sets share a model and its options."
        )
    if found := differences(first, second):
        raise UserError(
            f"{' and '.join(names)} are not embedded alike: {'; '.join(found)}. Use one model and one "
            "set of options for both."
        )
    if first and second and bool(first.get("range")) != bool(second.get("range")):
        ends = range_in_words(as_tuples(first.get("range") or second.get("range")))
        log.info(f"Only one of {' and '.join(names)} has a range, {ends}. It would not change the other.")
