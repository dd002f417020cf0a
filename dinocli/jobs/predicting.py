"""`predict` for classes, and `select`: each from images or from embedding files."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dinocli.analysis.cautions import warn_of_class_names
from dinocli.analysis.comparing import EmbedOptions
from dinocli.analysis.sets import ProgressBar, check_alike, open_labelled
from dinocli.analysis.split import Labelled, check_references, rows_in_role
from dinocli.answers.classes import FEWEST_TO_CALIBRATE, Classifier
from dinocli.answers.selecting import MOST_CANDIDATES, MOST_SELECTED, select
from dinocli.data.sources.columns import Columns
from dinocli.data.sources.file_names import is_clutter
from dinocli.data.sources.finding import find_images, refuse_unused_columns
from dinocli.data.sources.image_set import ImageSet, Indices
from dinocli.data.sources.places import located, row_schema
from dinocli.data.tiles import into_tiles
from dinocli.data.views.randomness import fixed_sample
from dinocli.errors import UserError, counted, log, some
from dinocli.features.embedded import Embedded, Selection, embed_all
from dinocli.features.embedder import Advance, Embedder, Vectors
from dinocli.features.files import holds_embeddings, read_embeddings
from dinocli.jobs.rows import Row
from dinocli.weights.loading import Named

COLUMNS = {"label": str, "confidence": float, "nearest": str, "unfamiliar": bool}
_ROWS_AT_ONCE = 256


def open_images(sources: Sequence[str], columns: Columns, beside: Sequence[str] = ()) -> Labelled:
    """Without their labels. `columns` may be meant for the sources `beside` them."""
    labelled, every = (
        [name for name in names if not holds_embeddings(name)] for names in (beside, [*sources, *beside])
    )
    refuse_unused_columns(every, Columns(columns.path))
    refuse_unused_columns(labelled, replace(columns, path=None), "as examples")
    if len(sources) == 1 and holds_embeddings(sources[0]):
        return read_embeddings(Path(sources[0]))
    return find_images(sources, Columns(path=columns.path), for_labels=False)


def _embedder_for(sets: Sequence[Labelled], model: Named | None, embedding: EmbedOptions) -> Embedder | None:
    """None where all is embedded already. Images beside a file are embedded as that file was."""
    files = [each for each in sets if isinstance(each, Embedded)]
    images = [each for each in sets if isinstance(each, ImageSet)]
    if embedding.pool == "patches" or any(each.vectors.ndim != 2 for each in files):
        raise UserError("This needs one vector for each image. Embed with --pool cls, mean or cls+mean.")
    if files and len(sets) > 1 and not all(each.made_with for each in files):
        if images and model is None:
            raise UserError("The file does not record its model. Give --model, or embed to .npz or .parquet.")
        log.warning("That both sets share a model and its options cannot be checked in this format.")
    if not images:
        embedding.refuse_without_images(model is not None)
        check_alike(files[0].made_with, files[-1].made_with, "The examples", "the images")
        return None
    (embedder,) = embedding.embedders([model] if model else [], images[0], files[0] if files else None)
    return embedder


def _cut(items: Labelled, embedder: Embedder | None) -> Labelled:
    return embedder.cut(items) if embedder and isinstance(items, ImageSet) else items


def _embedded(items: Labelled, rows: Indices, embedder: Embedder | None, progress: ProgressBar) -> Selection:
    if isinstance(items, Embedded):
        return Selection(items, rows)
    assert embedder is not None
    images = into_tiles(items.take(rows), embedder.decoding, keeps_small=True)
    with progress("Embedding", len(images)) as advance:
        embedded = embed_all(embedder, images, advance)
    return Selection(embedded, np.arange(len(embedded)))


def _warn_of_empty_classes(source: str, examples: Selection) -> None:
    """A folder without images, beside those of the classes."""
    classes, first = examples.labels.counts(), Path(next(examples.paths())).parent
    if os.path.isdir(source) and first.name in classes and first != Path(source):
        folders = (
            each.name for each in first.parent.iterdir() if each.is_dir() and not is_clutter(each.name)
        )
        if empty := sorted(set(folders) - classes.keys()):
            log.warning(f"{source} has no example of {some(empty)}, so no image will get that label.")


class Prediction:
    """The examples are learned at once, and the images are named as `rows` is read."""

    def __init__(
        self,
        images: Labelled,
        source: str,
        model: Named | None,
        embedding: EmbedOptions,
        columns: Columns,
        progress: ProgressBar,
    ) -> None:
        labelled = open_labelled(source, columns)
        rows = rows_in_role(labelled, source, as_queries=False)
        check_references(labelled.labels.take(rows), source)
        if len(rows) < len(labelled):
            log.info(
                f"Of {source}, only the {len(rows):,} with a label, and in no held-out split, are examples."
            )
        self._embedder = _embedder_for([labelled, images], model, embedding)
        self.images = _cut(images, self._embedder)
        self.schema = row_schema(self.images.places, COLUMNS)
        examples = _embedded(labelled, rows, self._embedder, progress)
        check_references(examples.labels, "Among the images that could be read")
        _warn_of_empty_classes(source, examples)
        self._classes, self._paths = list(examples.labels.counts()), examples.names()
        warn_of_class_names(self._classes)
        self._width, self._counts = examples.source.vectors.shape[1], Counter[str]()
        self._unfamiliar = 0
        self._classifier = Classifier(
            torch.from_numpy(examples.vectors()),
            examples.labels.recoded(self._classes),
            examples.groups.codes.astype(np.int64),
        )

    def _batches(self, advance: Advance) -> Iterator[tuple[list[Row], Vectors]]:
        images = self.images
        if isinstance(images, Embedded):
            for first in range(0, len(images), _ROWS_AT_ONCE):
                part = range(first, min(first + _ROWS_AT_ONCE, len(images)))
                yield [located(images.paths[row], images.places, row) for row in part], images.vectors[part]
                advance(len(part))
            return
        assert self._embedder is not None
        with closing(self._embedder.stream(images, advance)) as batches:
            for rows, vectors in batches:
                yield [located(images.path(row), images.places, row) for row in rows.tolist()], vectors

    def rows(self, advance: Advance) -> Iterator[Row]:
        for records, vectors in self._batches(advance):
            if vectors.shape[1] != self._width:
                raise UserError(
                    f"The examples are {self._width} wide and the images {vectors.shape[1]}. Embed alike."
                )
            guesses = (each.tolist() for each in self._classifier(torch.tensor(vectors)))
            for record, code, confidence, nearest, unfamiliar in zip(records, *guesses, strict=True):
                self._counts[self._classes[code]] += 1
                self._unfamiliar += unfamiliar
                values = self._classes[code], round(confidence, 4), self._paths[nearest], unfamiliar
                yield record | dict(zip(COLUMNS, values, strict=True))

    def summary(self) -> dict[str, Any]:
        return {
            "images": self._counts.total(),
            "examples": len(self._paths),
            "classifier": self._classifier.name,
            "expected_accuracy": self._classifier.expected_accuracy,
            "held_out": self._classifier.held_out,
            "calibrated": self._classifier.is_calibrated,
            "labels": {name: self._counts[name] for name in self._classes},
            "unfamiliar": self._unfamiliar,
        }

    def expectation(self) -> str:
        classifier = self._classifier
        opening = f"A {classifier.name} on {counted(len(self._paths), 'example')}."
        if classifier.expected_accuracy is None:
            return (
                f"{opening} Fewer than {FEWEST_TO_CALIBRATE} can be held out, so its accuracy is not known "
                "and its confidence is not calibrated."
            )
        low, high = wilson_interval(classifier.expected_accuracy / 100, classifier.held_out)
        return (
            f"{opening} Expect about {classifier.expected_accuracy:.0f}% to be right (95% interval "
            f"{100 * low:.0f} to {100 * high:.0f}), on images that are mixed as the examples are."
        )


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    pull = 1.96**2 / count
    centre, reach = share + pull / 2, (pull * share * (1 - share) + pull**2 / 4) ** 0.5
    return max((centre - reach) / (1 + pull), 0), (centre + reach) / (1 + pull)


def paths_to_label(
    sources: Sequence[str],
    count: int,
    model: Named | None,
    embedding: EmbedOptions,
    columns: Columns,
    progress: ProgressBar,
) -> list[str]:
    items = open_images(sources, columns)
    embedder = _embedder_for([items], model, embedding)
    items = _cut(items, embedder)
    if count > min(len(items), MOST_SELECTED):
        raise UserError(
            f"-n can be {MOST_SELECTED:,} at most, and there are {counted(len(items), 'image')}. Lower it."
        )
    if len(items) > MOST_CANDIDATES:
        log.info(f"Choosing among a fixed sample of {MOST_CANDIDATES:,} of the {len(items):,} images.")
    found = _embedded(items, fixed_sample(len(items), MOST_CANDIDATES), embedder, progress)
    paths = found.names()
    return [paths[place] for place in select(torch.from_numpy(found.vectors()), min(count, len(found)))]
