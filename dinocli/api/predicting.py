"""`predict` for classes, and `select`: each from images or from embedding files."""

import os
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from dinocli.data.annotations import MaskSet, find_mask_set, is_mask_set
from dinocli.data.decode import tiff
from dinocli.data.decode.decoding import BadFiles, open_scene
from dinocli.data.finding import find_images, refuse_unused_columns
from dinocli.data.image_set import ImageSet, Indices, InMemory
from dinocli.data.loader import fixed_sample
from dinocli.data.names import is_clutter
from dinocli.data.preprocessing import note_lost_detail
from dinocli.data.stacks import with_pages_as_bands
from dinocli.data.tiles import into_tiles
from dinocli.embedding.copies import find_copies, say_of_copies
from dinocli.embedding.embedder import Advance, Embedder, ProgressBar, Vectors
from dinocli.embedding.embeddings import Embedded, Labelled, Selection, check_alike, embed_all, provenance
from dinocli.embedding.journal import (
    Journal,
    VectorFile,
    digest,
    image_journal,
    journalled_patches,
    stamp_of,
    still_unreadable,
)
from dinocli.embedding.patches import Patches, cut_for_stitching, mosaics, patch_grids
from dinocli.embedding.rows import Row, every_row, holds_embeddings, read_embeddings, schema_of
from dinocli.embedding.setup import EmbedOptions
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.evaluation.comparing import open_labelled
from dinocli.evaluation.iou import MaskSplit, ious, mean_iou, miou_change, sides_of
from dinocli.evaluation.splits import LEAVE_ONE_OUT, check_references, rows_in_role
from dinocli.files import Output, output
from dinocli.heads.classes import (
    FEWEST_TO_CALIBRATE,
    MOST_CANDIDATES,
    MOST_SELECTED,
    Classifier,
    fitting_steps,
    select_typical,
    trial_rows,
)
from dinocli.heads.masks import Segmenter
from dinocli.options import Columns
from dinocli.reports.sheets import (
    CELL,
    SHOWN,
    overlay_row,
    overlay_sheet,
    picture_names,
    save_mask,
    save_picture,
)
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
    if not images:
        embedding.refuse_without_images(model is not None)
        if len(files) > 1:
            check_alike(files[0].made_with, files[1].made_with, "The examples", "the images")
        return None
    (embedder,) = embedding.embedders([model] if model else [], images, files[0] if files else None)
    return embedder


def _cut(items: Labelled, embedder: Embedder | None) -> Labelled:
    return embedder.cut(items) if embedder and isinstance(items, ImageSet) else items


def _embedded(
    items: Labelled, rows: Indices, embedder: Embedder | None, progress: ProgressBar, work: Path | None = None
) -> Selection:
    if isinstance(items, Embedded):
        return Selection(items, rows)
    assert embedder is not None
    images = into_tiles(items.take(rows), embedder.decoding, keeps_small=True)
    with progress("Embedding", len(images)) as advance:
        if work is None:
            embedded = embed_all(embedder, images, advance)
        else:
            store, bad_files = (
                VectorFile(work / "examples", work / "examples-journal"),
                BadFiles(len(images), embedder.decoding),
            )
            read = store.fill(embedder, images, bad_files, advance)
            vectors = np.fromfile(store.path, np.float32).reshape(len(read), *embedder.shape)
            embedded = Embedded.of(
                images.take(read), vectors, embedder.decoding, provenance(embedder), len(bad_files.reasons)
            )
    return Selection(embedded, np.arange(len(embedded)))


def _warn_of_empty_classes(source: str, examples: Selection) -> None:
    """A folder without images, beside those of the classes."""
    classes, first = examples.labels.counts(), Path(next(examples.paths())).parent
    if os.path.isdir(source) and first.name in classes and first != Path(source):
        folders = (
            each.name for each in first.parent.iterdir() if each.is_dir() and not is_clutter(each.name)
        )
        if empty := sorted(set(folders) - classes.keys()):
            log.warning(f"{source} has no example of {abbreviate(empty)}, so no image will get that label.")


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
        out: Output | None = None,
    ) -> None:
        labelled, self._work = open_labelled(source, columns), out.work if out else None
        for items in (images, labelled):
            if out and isinstance(items, ImageSet):
                out.protect(items.files())
        rows = rows_in_role(labelled, source, as_queries=False)
        check_references(labelled.labels.take(rows), source)
        if len(rows) < len(labelled):
            log.info(
                f"Of {source}, only the {len(rows):,} with a label, and in no held-out split, are examples."
            )
        self._embedder = _embedder_for([labelled, images], model, embedding)
        self.images = _cut(images, self._embedder)
        self.schema = schema_of(self.images, COLUMNS)
        # By name, so that the order of a table's rows changes neither the folds nor the threshold.
        rows = np.array(sorted(rows.tolist(), key=labelled.name))
        self._examples = examples = _embedded(labelled, rows, self._embedder, progress, self._work)
        check_references(examples.labels, "Among the images that could be read")
        _warn_of_empty_classes(source, examples)
        self._classes, self._counts, self._unfamiliar = list(examples.labels.counts()), Counter[str](), 0
        self._bad_files = BadFiles(len(self.images), embedding.decoding)
        labels, vectors = examples.labels.recoded(self._classes), torch.from_numpy(examples.vectors())
        self._key = [
            zlib.crc32(vectors.numpy().data),
            digest([labels.tolist(), examples.groups.codes.tolist()]),
        ]
        with progress("Learning from the examples", fitting_steps()) as advance:
            tried = Selection(examples.source, examples.rows[trial_rows(len(examples))])
            copies = find_copies([tried], embedding.hardware.device).codes
            say_of_copies(copies)
            self._classifier = Classifier(
                vectors, labels, examples.groups.codes.astype(np.int64), copies, advance
            )

    def _batches(self, advance: Advance, start: int) -> Iterator[tuple[Indices, Vectors]]:
        images = self.images
        if isinstance(images, Embedded):
            for first in range(start, len(images), _ROWS_AT_ONCE):
                rows = np.arange(first, min(first + _ROWS_AT_ONCE, len(images)))
                yield rows, images.vectors[rows]
                advance(len(rows))
            return
        assert self._embedder is not None
        with closing(self._embedder.stream(images, advance, self._bad_files, start)) as batches:
            yield from batches

    def _guesses(self, advance: Advance) -> Iterator[list[Any]]:
        """For each image its row, class, confidence, nearest example, and whether that is far."""
        images, embedder, path = self.images, self._embedder, self._work and self._work / "journal"
        if isinstance(images, InMemory):  # nothing tells whether they are the same as before a stop
            path = None
        if isinstance(images, Embedded):
            journal = Journal(
                path, self._key, lambda row: zlib.crc32(images.vectors[row].tobytes()), len(images)
            )
        else:
            assert embedder is not None
            journal = image_journal(path, embedder, images, self._key)

        def holds(rows: range, guesses: list[list[Any]]) -> bool:
            if isinstance(images, Embedded) or embedder is None:
                return True
            skipped = sorted({*rows} - {guess[0] for guess in guesses})
            return still_unreadable(embedder, images, skipped, self._bad_files)

        for done, guesses in journal.replay(holds):
            yield from guesses
            advance(len(done))
        for rows, vectors in self._batches(advance, journal.done):
            if vectors.shape[1] != (width := self._examples.source.vectors.shape[1]):
                raise UserError(
                    f"The examples are {width} wide and the images {vectors.shape[1]}. Embed alike."
                )
            columns = (each.tolist() for each in (rows, *self._classifier(torch.tensor(vectors))))
            guesses = list(map(list, zip(*columns, strict=True)))
            journal.append(int(rows[-1]) + 1, guesses)
            yield from guesses

    def _answers(self, advance: Advance) -> Iterator[tuple[int, Row]]:
        examples = self._examples
        for row, code, confidence, nearest, unfamiliar in self._guesses(advance):
            self._counts[self._classes[code]] += 1
            self._unfamiliar += unfamiliar
            example = examples.source.name(examples.rows[nearest])
            values = self._classes[code], round(confidence, 4), example, unfamiliar
            yield row, dict(zip(COLUMNS, values, strict=True))

    def rows(self, advance: Advance) -> Iterator[Row]:
        return every_row(self.images, self.schema, self._answers(advance), self._bad_files.reasons)

    def summary(self) -> dict[str, Any]:
        images = self.images
        before = images.skipped_files if isinstance(images, Embedded) else len(images.uncut)
        return {
            "images": self._counts.total(),
            "examples": len(self._examples),
            "skipped_files": before + len(self._bad_files.reasons),
            "skipped_examples": self._examples.source.skipped_files,
            "classifier": self._classifier.name,
            "expected_accuracy": self._classifier.expected_accuracy,
            "held_out": self._classifier.held_out,
            "calibrated": self._classifier.is_calibrated,
            "labels": {name: self._counts[name] for name in self._classes},
            "unfamiliar": self._unfamiliar,
        }

    def expectation(self) -> str:
        classifier = self._classifier
        opening = f"A {classifier.name} on {counted(len(self._examples), 'example')}."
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
    return [
        paths[place] for place in select_typical(torch.from_numpy(found.vectors()), min(count, len(found)))
    ]


SHEET = "overlays.jpg"


def _side(images: ImageSet, as_queries: bool) -> ImageSet:
    return images.take(sides_of(images)[as_queries])


def predict_masks(
    images: Labelled,
    source: str,
    folder: Path | None,
    overwrite: bool,
    model: Named | None,
    embedding: EmbedOptions,
    progress: ProgressBar,
) -> dict[str, Any]:
    if not isinstance(images, ImageSet) or folder is None or folder.suffix in (".csv", ".parquet", ".jsonl"):
        raise UserError(f"{source} has masks. Give the images themselves, and -o FOLDER for their masks.")
    found = _side(find_mask_set(source), as_queries=False)
    with output("masks", folder, overwrite, chain(images.files(), found.files()), is_folder=True) as out:
        (embedder,) = embedding.for_patches([model] if model else [], [found, images])
        images = with_pages_as_bands(images, embedder.decoding)
        names = picture_names(images)
        examples = MaskSet.checked(found, embedder.decoding)
        out.protect(examples.files)
        examples.check_as_examples()
        tiles = cut_for_stitching(embedder, images)
        with progress("Reading the examples", len(examples.tiles)) as advance:
            grids = patch_grids(embedder, examples.tiles, advance)
            segmenter = Segmenter(examples, grids, embedding.hardware.device)
        to_show = set(np.linspace(0, len(images) - 1, SHOWN).astype(int).tolist())
        pixels, written, shown = np.zeros(256, np.int64), list[str](), list[list[Image.Image]]()

        def outline(parts: Iterator[Patches]) -> tuple[str, list[int]]:
            (mosaic,) = mosaics(parts, segmenter.votes, CELL)
            with images.open(mosaic.file) as file:  # to open any other format is to decode it
                is_tiff = file.read(4) in tiff.STARTS
            place = open_scene(images, mosaic.file, embedder.decoding).georeference if is_tiff else None
            path, counts = save_mask(out.staged / names[mosaic.file], segmenter, mosaic, place)
            if mosaic.file in to_show or not shown:
                pair = overlay_row(mosaic.preview, segmenter.winners(mosaic.over_preview()))
                np.save(out.work / f"{mosaic.file}.npy", np.array(pair))
            return path.name, counts[examples.classes].tolist()

        def has_mask(file: int) -> bool:
            return any((out.staged / names[file]).with_suffix(end).exists() for end in (".png", ".tif"))

        stamps = [(stamp_of(found, row), file.stat().st_mtime_ns) for row, file in enumerate(examples.files)]
        journal = image_journal(out.work / "journal", embedder, tiles, stamps, names)
        bad_files = BadFiles(len(tiles), embedder.decoding)
        with progress("Predicting", len(tiles)) as advance:
            answers = journalled_patches(journal, embedder, tiles, bad_files, advance, outline, has_mask)
            for rows, (name, counts) in answers:
                pixels[examples.classes] += counts
                written.append(name)
                if (file := tiles.file_of(rows[0])) in to_show or not shown:
                    shown.append(list(map(Image.fromarray, np.load(out.work / f"{file}.npy"))))
        save_picture(overlay_sheet(shown, examples.classes), out.staged / SHEET)
        out.mark([*written, SHEET])
    return {
        "images": len(written),
        "examples": len(found),
        "skipped_files": len(bad_files.reasons) + len(tiles.uncut),
        "folder": str(folder),
        "pixels": {str(each): float(100 * pixels[each] / pixels.sum()) for each in examples.classes},
    }


def score_masks(
    sources: Sequence[str],
    models: Sequence[Named],
    k: int,
    temperature: float,
    embedding: EmbedOptions,
    progress: ProgressBar,
) -> dict[str, Any]:
    if not all(map(is_mask_set, sources)):
        raise UserError("Only one of the sets has images/ beside masks/. Give two that are labelled alike.")
    sets = [find_mask_set(source) for source in sources]
    sides = _side(sets[0], as_queries=False), _side(sets[-1], as_queries=True)
    embedders = embedding.for_patches(models, sides)
    split = MaskSplit(*(MaskSet.checked(side, embedders[0].decoding) for side in sides))
    split.check()
    entries: list[dict[str, Any]] = []
    skipped = {*split.examples.tiles.uncut, *split.queries.tiles.uncut}
    total = len(split.examples.tiles) + len(split.queries.tiles)
    note_lost_detail(split.queries.tiles, embedders[0].decoding, embedders[0].frame)
    for embedder in embedders:
        with progress(f"Scoring {embedder.model.name}", total) as advance:
            found = split.overlaps(embedder, advance, k, temperature, skipped)
        per_class = zip(map(str, split.classes), np.nan_to_num(ious(found.sum(0))).tolist(), strict=True)
        entry = {
            "model": embedder.model.name,
            "step": embedder.model.step,
            "size": [embedder.frame.height, embedder.frame.width],
            "pool": "patches",
            "results": [{"k": k, "miou": mean_iou(found)}],
            "per_class": dict(per_class),
        }
        if not entries:
            first = found
        entries.append(entry | ({"versus_first": miou_change(first, found)} if entries else {}))
    protocol = LEAVE_ONE_OUT if split.shared() else f"train against {sides[1].splits[0]}"
    return {
        "references": len(sides[0]),
        "queries": len(sides[1]),
        "classes": len(split.classes),
        "skipped_files": len(skipped),
        "protocol": "two sets" if len(sets) > 1 else protocol,
        "models": entries,
    }
