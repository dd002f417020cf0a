"""Scoring one or more models on the same labelled sets, from images or from embedding files."""

import io
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from dinocli.data.annotations.mask_layouts import find_labelled
from dinocli.data.finding import refuse_unused_columns, say_how_understood
from dinocli.data.image_set import ImageSet
from dinocli.data.label_values import numbers_of
from dinocli.data.labels_file import newest_download
from dinocli.data.names import cleaned, spelled_as
from dinocli.data.seen_examples import seen_in_training_by
from dinocli.embedding.embedder import Embedder
from dinocli.embedding.embeddings import (
    Barrier,
    Embedded,
    Labelled,
    Selection,
    check_alike,
    embed_all,
    was_seen_in_training,
)
from dinocli.embedding.formats import parse_jsonl
from dinocli.embedding.rows import checked, holds_embeddings, read_embeddings
from dinocli.embedding.setup import load_embedders, refuse_without_images
from dinocli.errors import UserError, log
from dinocli.evaluation.intervals import paired_change
from dinocli.evaluation.scores import NumberScores, Scores, largest_class
from dinocli.evaluation.splits import (
    EvalSplit,
    check_references,
    copies_in,
    is_regression,
    make_split,
    refuse_two_labels,
    rows_in_role,
    single_set_rows,
    single_set_split,
    warn_of_rows_left_out,
    warn_of_the_sets,
    warn_unless_above_guessing,
    with_copies,
)
from dinocli.options import Columns, Options, ProgressBar
from dinocli.weights.loading import Named

PIPE = "standard input"


def open_labelled(name: str, columns: Columns, task: str | None = None) -> Labelled:
    if holds_embeddings(name):
        return _with_clean_labels(read_embeddings(Path(name)), name)
    refuse_two_labels(images := find_labelled(newest_download(name), columns, task), name)
    return images


def _with_clean_labels(embedded: Embedded, name: str) -> Embedded:
    embedded = replace(embedded, labels=cleaned(embedded.labels, name, embedded.name))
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

    def __init__(self, names: Sequence[str], columns: Columns, task: str | None = None) -> None:
        refuse_unused_columns([name for name in names if not holds_embeddings(name)], columns)
        self.names = list(names) or [PIPE]
        self._items = [open_labelled(name, columns, task) for name in names] or [_from_pipe()]
        self.is_regression = is_regression(self._items[0].labels, task, self.names[0])
        if len(self._items) > 1 and self.is_regression:
            numbers_of(self._items[1].labels, self.names[1])  # refuses a label that is no number
        elif len(self._items) > 1:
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

    def leave_out(self, seen_in_training: set[str]) -> None:
        """Takes the label from each query that a model learned from, so that it is not scored."""
        items = self._items[-1]
        name = self.names[-1]
        queries = rows_in_role(items, name, as_queries=True)
        left_out = queries[was_seen_in_training(items, queries, seen_in_training)]
        if not len(left_out):
            return
        doubt = ", or their files are not here to check" if isinstance(items, Embedded) else ""
        reason = f"the model was trained on their labels or their group's{doubt}"
        if len(left_out) == len(queries):
            raise UserError(f"No image of {name} can be scored: {reason}. Give other labelled images.")
        log.info(f"Left out {len(left_out):,} of the {len(queries):,} queries of {name}: {reason}.")
        if isinstance(items, ImageSet):
            self._items[-1] = items.take(np.setdiff1d(np.arange(len(items)), left_out))
        else:
            codes = items.labels.codes.copy()
            codes[left_out] = -1
            self._items[-1] = replace(items, labels=replace(items.labels, codes=codes))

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
            return single_set_split(embedded[0], self.names[0], self.is_regression)
        if not self.images:  # images were checked when their model was chosen
            check_alike(embedded[0].made_with, embedded[1].made_with, *self.names)
        references, queries = (
            Selection(items, rows_in_role(items, name, as_queries))
            for items, name, as_queries in zip(embedded, self.names, (False, True), strict=True)
        )
        return make_split(references, queries, "two sets", self.is_regression)


# For each setting of a classifier, such as k: that setting, and how it scored.
Classifier = Callable[[EvalSplit], list[tuple[dict[str, Any], Scores | NumberScores]]]


def compare(sets: Sets, models: Sequence[Named], options: Options, classify: Classifier) -> dict[str, Any]:
    """The object that `--json` prints."""
    progress = options.progress
    if not sets.images:
        refuse_without_images(options, models)
    if sets.files and len(models) > 1:
        raise UserError(
            "An embeddings file belongs to one model. To compare models, give images for both sets."
        )
    like = sets.files[0] if sets.files else None
    embedders = load_embedders(options, models, sets.images, like) if sets.images else [None]
    origins = [each.model.origin for each in embedders if each]
    sets.leave_out(seen_in_training_by(*origins, *(each.made_with for each in sets.files)))
    if embedders[0]:
        sets.cut_for(embedders[0])
    entries: list[dict[str, Any]] = []
    copies: Barrier = np.empty(0, np.int64), np.empty(0, np.int64)
    for embedder in embedders:
        split = sets.split(embedder, progress)
        # Found once, so that the models are scored alike, unless one could read other files.
        if tuple(map(len, copies)) != (len(split.queries), len(split.references)):
            with progress("Looking for copies", 2 * len(split.queries)) as advance:
                copies = copies_in(split, options.hardware.device, advance)
        split = with_copies(split, copies, says=not entries)
        if not entries:
            warn_of_the_sets(split)
        outcomes = classify(split)
        scores = outcomes[0][1]
        made_with = split.references.source.made_with
        if not entries:
            baseline = scores
        entry = {
            "model": made_with.get("model", sets.names[0]),
            "step": made_with.get("step"),
            "size": made_with.get("size"),
            "pool": made_with.get("pool"),
            "results": [setting | each.summary() for setting, each in outcomes],
        }
        if isinstance(scores, Scores):
            entry |= {"per_class": scores.per_class(), "confusions": scores.confusions()}
            warn_unless_above_guessing(entry["model"], scores.summary()["top1"], largest_class(scores.truth))
        if entries and len(baseline.truth) == len(scores.truth):
            change = paired_change(baseline.outcomes, scores.outcomes, split.query_units)
            entry["versus_first"] = {"result": change.verdict, **asdict(change)}
        entries.append(entry)
    sources = {id(side.source): side.source.skipped_files for side in (split.references, split.queries)}
    return {
        "references": len(split.references),
        "queries": len(split.queries),
        "classes": None if split.is_regression else len(split.classes),
        "largest_class": None if split.is_regression else largest_class(split.query_classes),
        "protocol": split.description,
        "groups": split.queries.groups.used,
        "copies": int((split.copies[0] >= 0).sum()),
        "skipped_files": sum(sources.values()),
        "shared_files": split.shared_files,
        "unknown_classes": split.unknown_classes,
        "models": entries,
    }
