"""A classifier, learned or saved, the images that it learns from, and the rows that it gives."""

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.api.answering import refusing_damage, save_to
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.image_set import Column, ImageSet, Indices, InMemory, file_and_box
from dinocli.data.loader import fixed_sample
from dinocli.data.names import is_clutter
from dinocli.data.taught import taught_in
from dinocli.data.tiles import into_tiles
from dinocli.embedding.cache import FeatureCache
from dinocli.embedding.copies import find_copies, say_of_copies
from dinocli.embedding.embedder import Embedder, Vectors
from dinocli.embedding.embeddings import SAME_PICTURE_COSINE, Embedded, Labelled, Selection, is_taught
from dinocli.embedding.journal import Journal, image_journal, still_unreadable
from dinocli.embedding.kept import checksums
from dinocli.embedding.rows import Row, every_row, schema_of
from dinocli.errors import UserError, abbreviate, log
from dinocli.evaluation.splits import check_references, rows_in_role
from dinocli.files import Output
from dinocli.heads.classes import FITTING_STEPS, MOST_EXAMPLES, ClassHead, fit_classes, is_suspect
from dinocli.options import Advance, DecodeOptions, Options, ProgressBar
from dinocli.weights.model import tensors_of

COLUMNS = {
    "label": str,
    "confidence": float,
    "nearest": str,
    "unfamiliar": bool,
    "runner_up": str,
    "given": bool,
}
_ROWS_AT_ONCE, _KEPT_OF_A_CLASS = 256, 20
_LIKE_SIDES = 1.25


def _embedded(
    items: Labelled,
    rows: Indices,
    cache: FeatureCache | None,
    progress: ProgressBar,
    bad_files: BadFiles | None,
) -> Selection:
    if isinstance(items, Embedded):
        return Selection(items, rows)
    assert cache is not None
    with progress("Embedding", len(rows)) as advance:
        embedded = cache.embed_all(items.take(rows), advance, bad_files)
    return Selection(embedded, np.arange(len(embedded)))


def example_rows(labels: Column, rows: Indices) -> Indices:
    """Up to a limit, with some of even the smallest class."""
    if len(rows) <= MOST_EXAMPLES:
        return rows
    codes = labels.codes[rows]
    firsts = [np.flatnonzero(codes == code)[:_KEPT_OF_A_CLASS] for code in np.unique(codes)]
    kept = np.union1d(fixed_sample(len(rows), MOST_EXAMPLES), np.concatenate(firsts))
    log.info(f"Learning from a fixed sample of {len(kept):,} of the {len(rows):,} examples.")
    return rows[kept]


def examples_of(
    labelled: Labelled, source: str, cache: FeatureCache | None, progress: ProgressBar
) -> Selection:
    rows = rows_in_role(labelled, source, as_queries=False)
    if len(rows) < len(labelled):
        log.info(f"Of {source}, only the {len(rows):,} with a label, and in no held-out split, are examples.")
    # By name, so that the order of a table's rows changes neither the folds nor the threshold.
    rows = np.array(sorted(rows.tolist(), key=labelled.name))
    if cache and isinstance(labelled, ImageSet):
        labelled = into_tiles(labelled.take(rows), cache.embedder.decoding, keeps_small=True)
        rows = np.arange(len(labelled))
    return _embedded(labelled, example_rows(labelled.labels, rows), cache, progress, None)


def rows_named(items: Labelled, names: list[str]) -> dict[int, int]:
    """The rows that have one of these names, under any spelling of its folder, with its place."""
    real_folder = lru_cache(os.path.realpath)

    def real(name: str) -> tuple[str, str]:
        folder, file = os.path.split(name)
        return real_folder(folder), file

    places = {} if isinstance(items, InMemory) else {real(name): at for at, name in enumerate(names)}
    found = (places.get(real(items.name(row))) for row in range(len(items) if places else 0))
    return {row: place for row, place in enumerate(found) if place is not None}


def _check_tile_size(items: Labelled, labelled: list[str]) -> None:
    """Labels on tiles of one size say nothing of the same file whole, or in other tiles."""
    tiles = [(file, box[2] - box[0]) for file, box in map(file_and_box, labelled) if box]
    if not tiles or isinstance(items, InMemory):
        return
    file, side = tiles[0]
    if any(own != side for name, own in tiles if name == file):
        return  # they were drawn by hand
    for name, box in map(file_and_box, map(items.name, range(len(items)))):
        if os.path.basename(name) == os.path.basename(file) and os.path.realpath(name) == os.path.realpath(
            file
        ):
            if box and 1 / _LIKE_SIDES <= (box[2] - box[0]) / side <= _LIKE_SIDES:
                return
            raise UserError(
                f"The examples are tiles of {side} px, and {name} would be taken "
                f"{f'in tiles of {box[2] - box[0]}' if box else 'whole'}. Give the --tile options that "
                f"they were picked with, such as --tile {side}."
            )


def unlabelled_of(
    items: Labelled,
    labelled: list[str],
    cache: FeatureCache | None,
    progress: ProgressBar,
    most: int,
    bad_files: BadFiles | None = None,
) -> Selection:
    """A fixed sample, less the labelled ones. So each round of labelling finds its features in the cache."""
    _check_tile_size(items, labelled)
    rows = np.setdiff1d(fixed_sample(len(items), most), np.array([*rows_named(items, labelled)], np.int64))
    return _embedded(items, rows, cache, progress, bad_files)


def joined(examples: Selection, unlabelled: Selection | None) -> Tensor:
    if not unlabelled:
        return torch.from_numpy(examples.vectors())
    _check_widths(examples.source.vectors.shape[1], unlabelled.source.vectors.shape[1])
    return torch.from_numpy(np.concatenate([examples.vectors(), unlabelled.vectors()]))


def _check_widths(of_examples: int, of_images: int) -> None:
    if of_examples != of_images:
        raise UserError(f"The examples are {of_examples} wide and the images {of_images}. Embed alike.")


def _share_of_known_groups(examples: Selection, images: Selection) -> float:
    """A file is the group of its tiles, and may be spelled in two ways."""
    known = {os.path.realpath(name) for name in examples.groups.counts()}
    return sum(
        count for name, count in images.groups.counts().items() if os.path.realpath(name) in known
    ) / len(images)


def warn_of_empty_classes(source: str, examples: Selection) -> None:
    """A folder without images, beside those of the classes."""
    classes, first = examples.labels.counts(), Path(next(examples.paths())).parent
    if os.path.isdir(source) and first.name in classes and first != Path(source):
        folders = (
            each.name for each in first.parent.iterdir() if each.is_dir() and not is_clutter(each.name)
        )
        if empty := sorted(set(folders) - classes.keys()):
            log.warning(f"{source} has no example of {abbreviate(empty)}, so no image will get that label.")


class Answers(NamedTuple):
    """For a batch, as a journal holds them."""

    rows: list[int]
    probabilities: list[list[float]]
    nearest: list[int]
    unfamiliar: list[bool]
    given: list[bool]


@dataclass
class Classifier:
    embedder: Embedder | None  # unless all is embedded
    head: ClassHead
    classes: list[str]
    facts: dict[str, Any]  # how it was learned and tested, as `predict` reports it
    # A saved file names no example, and so has neither of these.
    examples: Selection | None = None
    held_out: Tensor = field(default_factory=lambda: torch.empty(0))  # as `Fit` has it

    @classmethod
    def learned(
        cls,
        examples: Selection,
        unlabelled: Selection | None,
        embedder: Embedder | None,
        options: Options,
        for_others: bool = False,
    ) -> "Classifier":
        """It is calibrated for the unlabelled images, unless it is also `for_others`, of new groups."""
        check_references(examples.labels, "Among the images that could be read")
        classes, source = list(examples.labels.counts()), examples.source
        with options.progress("Learning from the examples", FITTING_STEPS) as advance:
            narrow = Selection(replace(source, vectors=source.vectors[:, : source.width]), examples.rows)
            copies = find_copies([narrow], options.hardware.device).codes
            say_of_copies(copies)
            taught = is_taught(source, examples.rows, taught_in(source.made_with))
            labels, groups = examples.labels.recoded(classes), examples.groups.codes.astype(np.int64)
            # Groups are held out only if the images are of other groups, or the test would be too hard.
            if unlabelled and not for_others and _share_of_known_groups(examples, unlabelled) > 0.5:
                groups = np.full_like(groups, -1)
            fit = fit_classes(
                joined(examples, unlabelled), labels, groups, copies, source.width, advance, taught
            )
        facts = {
            "examples": len(examples),
            "skipped_examples": source.skipped_files,
            "unlabelled": len(unlabelled or ()),
            "trained_on": int(taught.sum()),
            "classifier": "linear probe",
            "expected_accuracy": fit.promise and fit.promise.accuracy,
            "accuracy_interval": fit.promise and [fit.promise.low, fit.promise.high],
            "held_out": int(fit.held_out[:, 0].isfinite().sum()),
            "calibrated": fit.promise is not None,
        }
        return cls(embedder, fit.head, classes, facts, examples, fit.held_out)

    @classmethod
    def saved(cls, embedder: Embedder) -> "Classifier":
        saved = embedder.model.saved_head
        assert saved is not None
        with refusing_damage(embedder.model):
            head, classes = ClassHead.restored(saved.tensors), saved.settings["classes"]
            if head(torch.zeros(1, *embedder.shape)).probabilities.shape[1] != len(classes):
                raise ValueError("its classes do not fit its weights")
            return cls(embedder, head, classes, saved.settings["facts"])

    def save(self, out: Output) -> None:
        assert self.embedder is not None
        save_to(
            out,
            self.embedder,
            "classes",
            tensors_of(self.head),
            {"classes": self.classes, "facts": self.facts},
        )

    def suspects(self) -> list[dict[str, Any]]:
        """The examples whose labels the other examples contradict, the clearest first."""
        if self.examples is None:
            return []
        names, labels = self.examples.names(), torch.from_numpy(self.examples.labels.recoded(self.classes))
        own = self.held_out.gather(1, labels[:, None])[:, 0]
        return [
            {
                "path": names[at],
                "label": self.classes[labels[at]],
                "likelier_label": self.classes[self.held_out[at].argmax()],
            }
            for at in sorted(
                is_suspect(self.held_out, labels).nonzero()[:, 0].tolist(), key=own.tolist().__getitem__
            )
        ]

    def _batches(
        self, images: Labelled, advance: Advance, bad_files: BadFiles, start: int, cache: FeatureCache | None
    ) -> Iterator[tuple[Indices, Vectors]]:
        if isinstance(images, Embedded):
            for first in range(start, len(images), _ROWS_AT_ONCE):
                rows = np.arange(first, min(first + _ROWS_AT_ONCE, len(images)))
                yield rows, images.vectors[rows]
                advance(len(rows))
            return
        source = cache or self.embedder
        assert source is not None
        with closing(source.stream(images, advance, bad_files, start)) as batches:
            yield from batches

    def _journal(self, images: Labelled, work: Path | None) -> Journal:
        if work is None or isinstance(images, InMemory):  # nothing tells whether arrays changed since a stop
            return Journal(None, None, int, len(images))
        key = checksums(self.head)
        if isinstance(images, Embedded):
            return Journal(work, key, lambda row: zlib.crc32(images.vectors[row].tobytes()), len(images))
        assert self.embedder is not None
        return image_journal(work, self.embedder, images, key)

    def _answers(self, rows: list[int], vectors: Tensor, places: dict[int, int]) -> Answers:
        """An example gets its own label."""
        _check_widths(self.head.classifier.in_features, vectors.shape[1])
        probabilities, nearest, unfamiliar = self.head(vectors)
        given = [False] * len(rows)
        for at, row in enumerate(rows):
            if self.examples and (place := places.get(row)) is not None:
                own = self.head.examples[place]
                # A path in an embedding file may stand for another picture.
                given[at] = float(F.cosine_similarity(vectors[at, : len(own)], own, 0)) >= SAME_PICTURE_COSINE
        return Answers(
            rows,
            probabilities.double().round(decimals=6).tolist(),
            nearest.tolist(),
            unfamiliar.tolist(),
            given,
        )

    def rows(
        self,
        images: Labelled,
        advance: Advance = lambda _: None,
        work: Path | None = None,
        cache: FeatureCache | None = None,
        bad_files: BadFiles | None = None,
        observe: Callable[[int, Row, list[float]], None] = lambda *_: None,
    ) -> Iterator[Row]:
        """`observe` gets each image's row number, answer and probabilities."""
        journal, names = self._journal(images, work), self.examples.names() if self.examples else []
        labels = self.examples.labels.recoded(self.classes).tolist() if self.examples else []
        bad = bad_files or BadFiles(len(images), self.embedder.decoding if self.embedder else DecodeOptions())
        places = rows_named(images, names)

        def is_still_valid(rows: range, answers: list[Any]) -> bool:
            if isinstance(images, Embedded) or self.embedder is None:
                return True
            return still_unreadable(self.embedder, images, sorted({*rows} - {*answers[0]}), bad)

        def batches() -> Iterator[Answers]:
            for done, answers in journal.replay(is_still_valid):
                yield Answers(*answers)
                advance(len(done))
            for rows, vectors in self._batches(images, advance, bad, journal.done, cache):
                answers = self._answers(rows.tolist(), torch.tensor(vectors), places)
                journal.append(int(rows[-1]) + 1, answers)
                yield answers

        def answers() -> Iterator[tuple[int, Row]]:
            for batch in batches():
                for row, chances, nearest, unfamiliar, given in zip(*batch, strict=True):
                    best, second = np.argsort(np.negative(chances), kind="stable")[:2].tolist()
                    if given:
                        best, second = (own := labels[places[row]]), second if best == own else best
                        chances = [float(code == own) for code in range(len(chances))]
                    values = (
                        *(self.classes[best], round(chances[best], 4), names[nearest] if names else None),
                        *(unfamiliar and not given, self.classes[second], given),
                    )
                    observe(row, answer := dict(zip(COLUMNS, values, strict=True)), chances)
                    yield row, answer

        return every_row(images, schema_of(images, COLUMNS), answers(), bad.reasons)
