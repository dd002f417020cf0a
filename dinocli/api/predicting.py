"""`predict`, for classes and for masks."""

import os
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from dinocli.api.arguments import (
    Given,
    Images,
    Models,
    PathLike,
    deliver_rows,
    model_names,
    open_rows,
    written_to,
)
from dinocli.data.annotations import MaskSet, find_mask_set, is_mask_set, one_side
from dinocli.data.decode import tiff
from dinocli.data.decode.decoding import BadFiles, open_scene
from dinocli.data.image_set import ImageSet, Indices, InMemory
from dinocli.data.names import is_clutter
from dinocli.data.stacks import with_pages_as_bands
from dinocli.data.taught import taught_in
from dinocli.embedding.copies import find_copies, say_of_copies
from dinocli.embedding.embedder import Vectors
from dinocli.embedding.embeddings import Embedded, Labelled, Selection, is_taught
from dinocli.embedding.journal import (
    Journal,
    digest,
    image_journal,
    journalled_patches,
    stamp_of,
    still_unreadable,
)
from dinocli.embedding.patches import Patches, cut_for_stitching, mosaics, patch_grids
from dinocli.embedding.rows import Row, every_row, schema_of
from dinocli.embedding.setup import embedder_for, load_patch_embedders, vectors_of
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.evaluation.comparing import open_labelled
from dinocli.evaluation.splits import check_references, rows_in_role
from dinocli.files import STANDARD_OUTPUT, DefaultName, Output, output
from dinocli.hardware import torch_settings_restored
from dinocli.heads.classes import FEWEST_TO_CALIBRATE, fit_classes, fitting_steps, trial_rows
from dinocli.heads.masks import fit_masks
from dinocli.options import Advance, Options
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
SHEET = "overlays.jpg"


@torch_settings_restored()
def predict(
    images: Images,
    examples: PathLike,
    model: Models = None,
    *,
    out: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Labels or outlines the images after a few examples, and returns a summary.

    Without `out`, the rows are in the summary as `predictions`. Masks need a folder as `out`.
    """
    given, source, models = Given(images, options), os.fspath(examples), model_names(model)
    if is_mask_set(source):
        folder = None if out is None or out == STANDARD_OUTPUT or isinstance(out, DefaultName) else Path(out)
        return _predict_masks(given.unlabelled([source]), source, folder, overwrite, models, given.options)
    with open_rows("predict", out, overwrite, [*given.paths, source]) as file:
        prediction = _Prediction(given.unlabelled([source]), source, models, given.options, file)
        log.info(prediction.expectation())
        rows = deliver_rows(prediction.rows, prediction.schema, prediction.images, out, file, given.options)
    summary = prediction.summary() | written_to(file)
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


class _Prediction:
    """Fits the head at once. The images are labelled lazily, as `rows` is iterated."""

    def __init__(
        self, images: Labelled, source: str, models: Sequence[Named], options: Options, out: Output | None
    ) -> None:
        columns, progress = options.columns, options.progress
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
        self._embedder = embedder_for(options, models, [labelled, images])
        self.images = (
            self._embedder.cut(images) if self._embedder and isinstance(images, ImageSet) else images
        )
        self.schema = schema_of(self.images, COLUMNS)
        # By name, so that the order of a table's rows changes neither the folds nor the threshold.
        rows = np.array(sorted(rows.tolist(), key=labelled.name))
        self._examples = examples = vectors_of(labelled, rows, self._embedder, progress, self._work)
        check_references(examples.labels, "Among the images that could be read")
        _warn_of_empty_classes(source, examples)
        self._classes, self._counts, self._unfamiliar = list(examples.labels.counts()), Counter[str](), 0
        self._bad_files = BadFiles(len(self.images), options.decoding)
        labels, vectors = examples.labels.recoded(self._classes), torch.from_numpy(examples.vectors())
        self._key = [
            zlib.crc32(vectors.numpy().data),
            digest([labels.tolist(), examples.groups.codes.tolist()]),
        ]
        with progress("Learning from the examples", fitting_steps()) as advance:
            tried = Selection(examples.source, examples.rows[trial_rows(len(examples))])
            copies = find_copies([tried], options.hardware.device).codes
            say_of_copies(copies)
            taught = is_taught(examples.source, tried.rows, taught_in(examples.source.made_with))
            self._taught, groups = int(taught.sum()), examples.groups.codes.astype(np.int64)
            self._head = fit_classes(vectors, labels, groups, copies, advance, taught)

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
        """Yield each image's row, class, confidence, nearest example, and whether that is far."""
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

        def is_still_valid(rows: range, guesses: list[list[Any]]) -> bool:
            if isinstance(images, Embedded) or embedder is None:
                return True
            skipped = sorted({*rows} - {guess[0] for guess in guesses})
            return still_unreadable(embedder, images, skipped, self._bad_files)

        for done, guesses in journal.replay(is_still_valid):
            yield from guesses
            advance(len(done))
        for rows, vectors in self._batches(advance, journal.done):
            if vectors.shape[1] != (width := self._examples.source.vectors.shape[1]):
                raise UserError(
                    f"The examples are {width} wide and the images {vectors.shape[1]}. Embed alike."
                )
            columns = (each.tolist() for each in (rows, *self._head(torch.tensor(vectors))))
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
            "classifier": self._head.name,
            "expected_accuracy": self._head.expected_accuracy,
            "held_out": self._head.held_out,
            "calibrated": self._head.expected_accuracy is not None,
            "labels": {name: self._counts[name] for name in self._classes},
            "unfamiliar": self._unfamiliar,
        }

    def expectation(self) -> str:
        classifier = self._head
        opening = f"A {classifier.name} on {counted(len(self._examples), 'example')}."
        if self._taught:
            opening += (
                f" The backbone was trained on {self._taught:,} of them, so only the others can test it."
            )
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


def _predict_masks(
    images: Labelled,
    source: str,
    folder: Path | None,
    overwrite: bool,
    models: Sequence[Named],
    options: Options,
) -> dict[str, Any]:
    progress = options.progress
    if not isinstance(images, ImageSet) or folder is None or folder.suffix in (".csv", ".parquet", ".jsonl"):
        raise UserError(f"{source} has masks. Give the images themselves, and -o FOLDER for their masks.")
    found = one_side(find_mask_set(source), as_queries=False)
    with output("masks", folder, overwrite, chain(images.files(), found.files()), is_folder=True) as out:
        (embedder,) = load_patch_embedders(options, models, [found, images])
        images = with_pages_as_bands(images, embedder.decoding)
        names = picture_names(images)
        examples = MaskSet.checked(found, embedder.decoding)
        out.protect(examples.files)
        examples.check_as_examples()
        tiles = cut_for_stitching(embedder, images)
        with progress("Reading the examples", len(examples.tiles)) as advance:
            grids = patch_grids(embedder, examples.tiles, advance)
            head = fit_masks(examples, grids, options.hardware.device)
        to_show = set(np.linspace(0, len(images) - 1, SHOWN).astype(int).tolist())
        pixels, written, shown = np.zeros(256, np.int64), list[str](), list[list[Image.Image]]()

        def outline(parts: Iterator[Patches]) -> tuple[str, list[int]]:
            (mosaic,) = mosaics(parts, lambda tile: head(tile.grid), CELL)
            with images.open(mosaic.file) as file:  # to open any other format is to decode it
                is_tiff = file.read(4) in tiff.STARTS
            place = open_scene(images, mosaic.file, embedder.decoding).georeference if is_tiff else None
            path, counts = save_mask(out.staged / names[mosaic.file], head, mosaic, place)
            if mosaic.file in to_show or not shown:
                pair = overlay_row(mosaic.preview, head.winners(mosaic.over_preview()))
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
    shares = {str(each): float(100 * pixels[each] / pixels.sum()) for each in examples.classes}
    in_words = abbreviate((f"class {name} {share:.3g}%" for name, share in shares.items()), 8)
    log.info(f"Wrote {counted(len(written), 'mask')} and {SHEET} to {folder}. Pixels: {in_words}.")
    return {
        "images": len(written),
        "examples": len(found),
        "skipped_files": len(bad_files.reasons) + len(tiles.uncut),
        "folder": str(folder),
        "pixels": shares,
    }
