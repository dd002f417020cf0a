"""`predict`: classes here, and masks through `segmenting`."""

import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dinocli.api.answering import (
    check_something_to_do,
    is_stream,
    open_saving,
    save_to,
    saved_embedder,
    saved_model,
    streamed_rows,
)
from dinocli.api.arguments import (
    Given,
    Images,
    Models,
    PathLike,
    deliver_rows,
    model_names,
    open_rows,
    path_names,
    written_to,
)
from dinocli.api.segmenting import predict_masks
from dinocli.data.annotations.mask_layouts import is_mask_set
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.finding import refuse_unused_columns
from dinocli.data.image_set import ImageSet, Indices, InMemory, row_schema
from dinocli.data.names import is_clutter
from dinocli.data.taught import taught_in
from dinocli.data.tiles import into_tiles
from dinocli.embedding.copies import find_copies, say_of_copies
from dinocli.embedding.embedder import Embedder, Vectors
from dinocli.embedding.embeddings import Embedded, Labelled, Selection, check_alike, is_taught, provenance
from dinocli.embedding.journal import (
    Journal,
    image_journal,
    still_unreadable,
)
from dinocli.embedding.rows import Row, every_row, holds_embeddings, schema_of, stream_rows
from dinocli.embedding.setup import embedder_for, vectors_of
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.evaluation.comparing import open_labelled
from dinocli.evaluation.splits import check_references, rows_in_role
from dinocli.files import Output
from dinocli.hardware import torch_settings_restored
from dinocli.heads.classes import FEWEST_TO_CALIBRATE, ClassHead, fit_classes, fitting_steps, trial_rows
from dinocli.options import Advance, DecodeOptions, Options
from dinocli.weights.model import tensors_of

COLUMNS = {"label": str, "confidence": float, "nearest": str, "unfamiliar": bool}
_ROWS_AT_ONCE = 256


@torch_settings_restored()
def predict(
    images: Images | None = None,
    examples: PathLike | None = None,
    model: Models = None,
    *,
    out: PathLike | None = None,
    outlines: PathLike | None = None,
    unmarked: int | None = None,
    save: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Labels or outlines the images after a few examples, and returns a summary.

    Without `out`, the rows are in the summary as `predictions`. Masks need a folder as `out`. Without
    `examples`, the model is a saved predictor.
    """
    given = None if images is None else Given(images, options)
    chosen, sources = given.options if given else Options(**options), path_names(examples or [])
    check_something_to_do(given, save, out=out, outlines=outlines)
    if save and not sources:
        raise UserError("--save needs --examples to learn from.")
    names, has_masks = model_names(model), bool(sources) and is_mask_set(sources[0])
    if unmarked is not None and not has_masks:
        raise UserError("--unmarked is for --examples with masks or outlines.")
    if not sources:
        names = [saved := saved_model(model, "predict")]
        has_masks = saved.saved_head is not None and saved.saved_head.task == "masks"
    if has_masks:
        return predict_masks(given, sources, names, chosen, out, outlines, unmarked, save, overwrite)
    if outlines:
        raise UserError("--outlines is for masks. For classified tiles, give -o FILE.geojson.")
    streams, inputs = is_stream(given, out), [*(given.paths if given else ()), *sources]
    with open_rows("predict", out, overwrite, inputs) as file, open_saving(save, overwrite, inputs) as saving:
        found = given.unlabelled(sources) if given and not streams else None
        if found is None:
            refuse_unused_columns([name for name in sources if not holds_embeddings(name)], chosen.columns)
        labelled = open_labelled(sources[0], chosen.columns) if sources else None
        sets, targets = list(filter(None, (labelled, found))), list(filter(None, (file, saving)))
        for target in targets:
            target.protect(chain.from_iterable(each.files() for each in sets if isinstance(each, ImageSet)))
        work = targets[0].work if targets else None
        if labelled:
            embedder = embedder_for(chosen, names, sets, is_needed=streams or bool(save))
            classifier = Classifier.learned(labelled, sources[0], embedder, chosen, work)
        else:
            embedder = saved_embedder(saved, chosen, [found] if isinstance(found, ImageSet) else [])
            if isinstance(found, Embedded):
                check_alike(provenance(embedder), found.made_with, "The classifier's examples", "the images")
            classifier = Classifier.saved(embedder)
        log.info(expectation_in_words(classifier.facts))
        if saving:
            classifier.save(saving)
        tally, rows = _Tally(classifier), None
        if found:
            items = (
                classifier.embedder.cut(found)
                if classifier.embedder and isinstance(found, ImageSet)
                else found
            )
            answers = lambda advance: map(tally, classifier.rows(items, advance, file.work if file else None))  # noqa: E731
            rows = deliver_rows(answers, schema_of(items, COLUMNS), items, out, file, chosen)
    if saving:
        log.info(f"Saved the classifier as {saving.path}.")
    if streams:
        _stream(classifier, tally)
    skipped_before = found.skipped_files if isinstance(found, Embedded) else 0
    summary: dict[str, Any] = (
        tally.summary(skipped_before) | {"saved": str(saving.path) if saving else None} | written_to(file)
    )
    if given:
        commonest = sorted(summary["labels"].items(), key=lambda item: -item[1])
        named = abbreviate((f"{name} {count:,}" for name, count in commonest), 6)
        log.info(f"Labels given: {named}. Images unlike every example: {summary['unfamiliar']:,}.")
    return summary if rows is None else {"predictions": rows, **summary}


def _warn_of_empty_classes(source: str, examples: Selection) -> None:
    """A folder without images, beside those of the classes."""
    classes, first = examples.labels.counts(), Path(next(examples.paths())).parent
    if os.path.isdir(source) and first.name in classes and first != Path(source):
        folders = (
            each.name for each in first.parent.iterdir() if each.is_dir() and not is_clutter(each.name)
        )
        if empty := sorted(set(folders) - classes.keys()):
            log.warning(f"{source} has no example of {abbreviate(empty)}, so no image will get that label.")


@dataclass
class Classifier:
    embedder: Embedder | None  # unless all is embedded
    head: ClassHead
    classes: list[str]
    facts: dict[str, Any]  # how it was learned and tested, as `predict` reports it
    examples: Selection | None = None  # unless it was saved, since a saved file names no example

    @classmethod
    def learned(
        cls, labelled: Labelled, source: str, embedder: Embedder | None, options: Options, work: Path | None
    ) -> "Classifier":
        rows = rows_in_role(labelled, source, as_queries=False)
        check_references(labelled.labels.take(rows), source)
        if len(rows) < len(labelled):
            log.info(
                f"Of {source}, only the {len(rows):,} with a label, and in no held-out split, are examples."
            )
        # By name, so that the order of a table's rows changes neither the folds nor the threshold.
        rows = np.array(sorted(rows.tolist(), key=labelled.name))
        examples = vectors_of(labelled, rows, embedder, options.progress, work)
        check_references(examples.labels, "Among the images that could be read")
        _warn_of_empty_classes(source, examples)
        classes = list(examples.labels.counts())
        labels, vectors = examples.labels.recoded(classes), torch.from_numpy(examples.vectors())
        with options.progress("Learning from the examples", fitting_steps()) as advance:
            tried = Selection(examples.source, examples.rows[trial_rows(len(examples))])
            copies = find_copies([tried], options.hardware.device).codes
            say_of_copies(copies)
            taught = is_taught(examples.source, tried.rows, taught_in(examples.source.made_with))
            head = fit_classes(
                vectors, labels, examples.groups.codes.astype(np.int64), copies, advance, taught
            )
        facts = {
            "examples": len(examples),
            "skipped_examples": examples.source.skipped_files,
            "trained_on": int(taught.sum()),
            "classifier": head.name,
            "expected_accuracy": head.expected_accuracy,
            "held_out": head.held_out,
            "calibrated": head.expected_accuracy is not None,
        }
        return cls(embedder, head, classes, facts, examples)

    @classmethod
    def saved(cls, embedder: Embedder) -> "Classifier":
        saved = embedder.model.saved_head
        assert saved is not None
        classes, facts = (saved.settings[key] for key in ("classes", "facts"))
        return cls(embedder, ClassHead.restored(saved.tensors, len(classes)), classes, facts)

    def save(self, out: Output) -> None:
        assert self.embedder is not None
        save_to(out, self.embedder, "classes", self.head, {"classes": self.classes, "facts": self.facts})

    def _batches(
        self, images: Labelled, advance: Advance, bad_files: BadFiles, start: int
    ) -> Iterator[tuple[Indices, Vectors]]:
        if isinstance(images, Embedded):
            for first in range(start, len(images), _ROWS_AT_ONCE):
                rows = np.arange(first, min(first + _ROWS_AT_ONCE, len(images)))
                yield rows, images.vectors[rows]
                advance(len(rows))
            return
        assert self.embedder is not None
        with closing(self.embedder.stream(images, advance, bad_files, start)) as batches:
            yield from batches

    def _journal(self, images: Labelled, work: Path | None) -> Journal:
        if work is None or isinstance(images, InMemory):  # nothing tells whether arrays changed since a stop
            return Journal(None, None, int, len(images))
        key = [zlib.crc32(each.numpy().data) for each in tensors_of(self.head).values()]
        if isinstance(images, Embedded):
            return Journal(
                work / "journal", key, lambda row: zlib.crc32(images.vectors[row].tobytes()), len(images)
            )
        assert self.embedder is not None
        return image_journal(work / "journal", self.embedder, images, key)

    def _guesses(
        self, images: Labelled, advance: Advance, bad_files: BadFiles, journal: Journal
    ) -> Iterator[list[Any]]:
        """Yield each image's row, confidence, class, nearest example, and whether that is far."""

        def is_still_valid(rows: range, guesses: list[list[Any]]) -> bool:
            if isinstance(images, Embedded) or self.embedder is None:
                return True
            skipped = sorted({*rows} - {guess[0] for guess in guesses})
            return still_unreadable(self.embedder, images, skipped, bad_files)

        for done, guesses in journal.replay(is_still_valid):
            yield from guesses
            advance(len(done))
        for rows, vectors in self._batches(images, advance, bad_files, journal.done):
            if vectors.shape[1] != (width := len(self.head.mean)):
                raise UserError(
                    f"The examples are {width} wide and the images {vectors.shape[1]}. Embed alike."
                )
            probabilities, *more = self.head(torch.tensor(vectors))
            columns = (each.tolist() for each in (rows, *probabilities.max(1), *more))
            guesses = list(map(list, zip(*columns, strict=True)))
            journal.append(int(rows[-1]) + 1, guesses)
            yield from guesses

    def rows(
        self, images: Labelled, advance: Advance = lambda _: None, work: Path | None = None
    ) -> Iterator[Row]:
        examples, journal = self.examples, self._journal(images, work)
        bad_files = BadFiles(len(images), self.embedder.decoding if self.embedder else DecodeOptions())

        def answers() -> Iterator[tuple[int, Row]]:
            for row, confidence, code, nearest, unfamiliar in self._guesses(
                images, advance, bad_files, journal
            ):
                example = examples.source.name(examples.rows[nearest]) if examples else None
                values = self.classes[code], round(confidence, 4), example, unfamiliar
                yield row, dict(zip(COLUMNS, values, strict=True))

        return every_row(images, schema_of(images, COLUMNS), answers(), bad_files.reasons)


def expectation_in_words(facts: dict[str, Any]) -> str:
    opening, accuracy = (
        f"A {facts['classifier']} on {counted(facts['examples'], 'example')}.",
        facts["expected_accuracy"],
    )
    if facts["trained_on"]:
        opening += (
            f" The backbone was trained on {facts['trained_on']:,} of them, so only the others can test it."
        )
    if accuracy is None:
        return (
            f"{opening} Fewer than {FEWEST_TO_CALIBRATE} can be held out, so its accuracy is not known "
            "and its confidence is not calibrated."
        )
    low, high = wilson_interval(accuracy / 100, facts["held_out"])
    return (
        f"{opening} Expect about {accuracy:.0f}% to be right (95% interval "
        f"{100 * low:.0f} to {100 * high:.0f}), on images that are mixed as the examples are."
    )


class _Tally:
    """Counts the rows that pass through it."""

    def __init__(self, classifier: Classifier) -> None:
        self._facts, self._labels = classifier.facts, dict.fromkeys(classifier.classes, 0)
        self._bad = self._unfamiliar = 0

    def __call__(self, row: Row) -> Row:
        if row["error"]:
            self._bad += 1
        else:
            self._labels[row["label"]] += 1
            self._unfamiliar += row["unfamiliar"]
        return row

    def summary(self, skipped_before: int) -> dict[str, Any]:
        counts = {"images": sum(self._labels.values()), "skipped_files": skipped_before + self._bad}
        return counts | self._facts | {"labels": self._labels, "unfamiliar": self._unfamiliar}


def _stream(classifier: Classifier, tally: _Tally) -> None:
    embedder = classifier.embedder
    assert embedder is not None

    def answer(images: ImageSet) -> Iterator[Row]:
        return classifier.rows(into_tiles(images, embedder.decoding, silent=True))

    at_once = 1 if embedder.decoding.tiling.size else embedder.batch_size
    stream_rows(
        sys.stdout,
        map(tally, streamed_rows(answer, row_schema(None, COLUMNS | {"error": str}), embedder, at_once)),
    )


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    pull = 1.96**2 / count
    centre, reach = share + pull / 2, (pull * share * (1 - share) + pull**2 / 4) ** 0.5
    return max((centre - reach) / (1 + pull), 0), (centre + reach) / (1 + pull)
