"""One command's work with objects: each file's answer, the tables, the pictures and the page."""

import heapq
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dinocli.data.annotations.mask_layouts import find_marked_images, is_mask_set
from dinocli.data.annotations.object_set import Detail, ObjectSet
from dinocli.data.annotations.records import SIDES
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.image_set import Box, ImageSet, file_and_box
from dinocli.embedding.embedder import Embedder
from dinocli.embedding.embeddings import Labelled
from dinocli.embedding.formats import csv_writer, open_text
from dinocli.embedding.journal import image_journal, journalled_patches
from dinocli.embedding.kept import checksums
from dinocli.embedding.patches import Patches, patch_grids
from dinocli.embedding.rows import Row, Schema, from_folder
from dinocli.embedding.setup import mixed_patch_embedder
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.heads.masks import blocks_to_mix
from dinocli.options import Advance
from dinocli.reports.marking import MOST_GUESSED, Field, MarkingPage, as_mark, marked_in, picture_of
from dinocli.reports.measurements import SHAPE_COLUMNS, scale_of
from dinocli.reports.object_files import (
    coco_writer,
    objects_of,
    with_objects,
    write_geojson,
    write_numbered_mask,
)
from dinocli.reports.overlays import OVERLAY_SIDE, SHOWN, overlay_sheet
from dinocli.reports.sheets import save_picture
from dinocli.tasks.patch_tasks import Likeness, MarkedJob, check_folder_request, kept_fit

if TYPE_CHECKING:
    from dinocli.tasks.object_detection import ObjectDetector

SHEET = "overlays.jpg"
OBJECTS = "objects.csv"
COUNTS = "counts.csv"
COCO = "coco.json"
_MOST_TILES_SHOWN_WHOLE = 9
_LEARNED = 30  # percent of F1


class _Answer(NamedTuple):
    """For one file, as the journal holds it."""

    counts: list[int]  # of each class
    unfamiliar: bool
    bands: int  # that were measured
    is_on_a_map: bool
    files: list[str]  # that were written
    fields: list[tuple[float, Box]]  # the parts to show, each after how much is in doubt there


class ObjectJob(MarkedJob["ObjectDetector"]):
    """Each file's objects wait in the work folder, so that they outlast a stop."""

    _marked: ObjectSet | None = None

    def check(self) -> None:
        request = self.request
        self._given_scale = check_folder_request(request, "objects")
        request.options.refuse(
            "size tile tile_overlap tile_scale tile_mpp min_tissue keep_blank",
            "would have no effect: objects are sought in tiles that follow from the marks' size.",
        )
        threshold = request.settings["threshold"]
        if threshold is not None and not 0.01 <= threshold < 1:
            raise UserError(f"The threshold is a confidence, from 0.01 to under 1, and not {threshold}.")
        if request.examples and not is_mask_set(request.examples):
            raise UserError(f"{request.examples} has no points, boxes or outlines to learn from.")

    def find_images(self) -> list[Labelled]:
        return self._find(find_marked_images, with_groups=True)

    def new_embedder(self, sets: Sequence[Any]) -> Embedder:
        options = replace(self.request.options, tile=0)  # also where the model was trained on tiles
        embedder = mixed_patch_embedder(options, self.request.models, sets, blocks_to_mix)
        if embedder.model.arch.fixed_size:
            raise UserError(f"{embedder.model.name} takes images of one size only, and objects need any.")
        return embedder

    def fit(self, embedder: Embedder | None) -> "ObjectDetector":
        assert embedder is not None and self._examples is not None
        marked = self._marked = ObjectSet.read(self._examples, embedder.decoding)
        if marked.names:
            log.info(marked.in_words())
        if marked.detail == Detail.OUTLINE and not self.request.task:
            log.info("The marks are separate objects, so each is counted. For areas, give --task masks.")
        out = self.outputs.get("out") or self.outputs.get("save")
        progress = self.request.options.progress
        return kept_fit(
            self.kind, embedder, marked.images, out, [], lambda: self.kind.fit(marked, embedder, progress)
        )

    def start(self) -> None:
        detector = self.task
        log.info(detector.in_words())
        if missed := [name for name, own in detector.facts["classes"].items() if own["f1"] < _LEARNED]:
            log.warning(
                f"Not learned, with an F1 under {_LEARNED}%: {abbreviate(missed, 8)}. Mark more examples, "
                "and mark every object in each."
            )
        if (threshold := self.request.settings["threshold"]) is not None:
            detector.threshold = threshold
            log.info(f"With --threshold {threshold:g} instead, those figures do not hold.")
        self._totals = Counter[str]()
        self._unfamiliar: list[str] = []
        if self.queries:
            self.queries = detector.cut(self.queries)

    def schema(self, items: Labelled | None) -> Schema:
        return {"path": str, "count": int, "counts": dict, "unfamiliar": bool, "objects": list, "error": str}

    def _listing(self, file: int) -> Path:
        return self.outputs["out"].work / f"{file}.jsonl"

    def _into_the_folder(self, tiles: Iterator[Patches]) -> _Answer:
        detector = self.task
        assert self.queries is not None
        first = next(tiles)
        file = first.file
        scale = scale_of(self._files, file, detector.embedder.decoding).or_else(self._given_scale)
        likenesses: list[Likeness] = []
        counts = Counter[str]()
        doubts: dict[Box, float] = {}
        bands = 0

        def noted() -> Iterator[Patches]:
            for tile in chain([first], tiles):
                doubts[tile.box] = 0
                yield tile

        with open_text(self._listing(file), "w") as lines:
            for found in detector.objects_in(self.queries, noted(), scale, likenesses):
                lines.write(json.dumps(found) + "\n")
                counts[found["class"]] += 1
                bands = len(found.get("means", ()))
                is_doubtful = detector.is_in_doubt(found["confidence"] * found["class_confidence"])
                doubts[next(reversed(doubts))] += 1 if is_doubtful else 0.01
        fields = heapq.nlargest(SHOWN, ((doubt, box) for box, doubt in doubts.items()))
        if len(doubts) <= _MOST_TILES_SHOWN_WHOLE:
            fields = [
                (sum(doubts.values()), file_and_box(self._files.path(file))[1] or (0, 0, *first.file_size))
            ]
        mask = self.outputs["out"].staged / self._names[file]
        written = [mask.with_suffix(".geojson")]
        write_geojson(written[0], objects_of(self._listing(file)), detector.names, scale)
        if detector.detail == Detail.OUTLINE:
            written.append(write_numbered_mask(mask, self._listing(file), first.file_size, scale))
        is_unfamiliar = detector.is_unfamiliar(likenesses, objects_of(self._listing(file)))
        own = [counts[name] for name in detector.names]
        return _Answer(
            own, is_unfamiliar, bands, bool(scale.on_map(0, 0)), [each.name for each in written], fields
        )

    def _is_there(self, file: int) -> bool:
        outlines = (self.outputs["out"].staged / self._names[file]).with_suffix(".geojson")
        return outlines.exists() and self._listing(file).exists()

    def rows(self, advance: Advance) -> Iterator[Row]:
        detector = self.task
        embedder = detector.embedder
        out = self.outputs["out"]
        tiles = self.queries
        assert tiles is not None
        kept = None if self.request.is_in_memory else out.work  # arrays may have changed
        settings = (
            checksums(detector.head),
            detector.state()[1],
            self._names,
            self.request.settings["pixel_size"],
        )
        journal = image_journal(kept, embedder, tiles, settings)
        bad_files = BadFiles(len(tiles), embedder.decoding)
        self._answers: dict[int, _Answer] = {}
        for read, stored in journalled_patches(
            journal, embedder, tiles, bad_files, advance, self._into_the_folder, self._is_there
        ):
            file = tiles.file_of(read[0])
            answer = self._answers[file] = _Answer(*stored)
            counts = dict(zip(detector.names, answer.counts, strict=True))
            yield {
                "path": self._files.path(file),
                "counts": counts,
                "unfamiliar": answer.unfamiliar,
                "error": None,
            }
        self._skipped = len(bad_files.reasons) + len(tiles.uncut)
        self._write_objects()
        self._write_counts()
        self._write_sheet()
        out.mark(
            [*(name for each in self._answers.values() for name in each.files), OBJECTS, COUNTS, COCO, SHEET]
        )

    def _path(self, file: int) -> str:
        """As the folder's tables name it."""
        row = {"path": self._files.path(file)}
        return str(
            (row if self.request.is_in_memory else next(from_folder(self.outputs["out"].path, [row])))["path"]
        )

    def _write_objects(self) -> None:
        detector = self.task
        assert self.queries is not None and self.queries.tiles is not None
        folder = self.outputs["out"].staged
        columns = ["object", "class", "confidence", "class_confidence", "x", "y"]
        columns += [*SIDES] if detector.detail > Detail.POINT else []
        columns += [*SHAPE_COLUMNS] if detector.detail == Detail.OUTLINE else []
        columns += ["map_x", "map_y"] if any(each.is_on_a_map for each in self._answers.values()) else []
        bands = max(each.bands for each in self._answers.values())
        header = ["path", *columns, *(f"mean_{band + 1}" for band in range(bands))]
        with csv_writer(folder / OBJECTS, header) as write, coco_writer(folder / COCO, detector.names) as add:
            for file in self._answers:
                path = self._path(file)
                for each in objects_of(self._listing(file)):
                    write([path, *map(each.get, columns), *[*each.get("means", ()), *[None] * bands][:bands]])
                size = self.queries.tiles.cut.sizes[file].tolist()
                add(file_and_box(path)[0], size, objects_of(self._listing(file)))

    def _write_counts(self) -> None:
        """A row for each image, and then one without a path for each group or folder."""
        names = self.task.names
        header = ["path", "group", "images", "unfamiliar", "count", *(f"count_{name}" for name in names)]
        groups: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(names) + 3, np.int64))
        with csv_writer(self.outputs["out"].staged / COUNTS, header) as write:
            for file, answer in self._answers.items():
                group = self._files.groups[file] or os.path.dirname(self._files.path(file)) or "."
                figures = [1, int(answer.unfamiliar), sum(answer.counts), *answer.counts]
                groups[group] += figures
                write([self._path(file), group, *figures])
            for group, sums in groups.items():
                write([None, group, *sums.tolist()])

    def _objects_within(self, file: int, box: Box) -> list[Row]:
        left, top, right, bottom = box
        found = objects_of(self._listing(file))
        return [each for each in found if left <= each["x"] < right + 1 and top <= each["y"] < bottom + 1]

    def _write_sheet(self) -> None:
        """Images from all over the set, and of a large one the tiles that are most in doubt."""
        detector = self.task
        files = list(self._answers)
        spread = dict.fromkeys(files[at] for at in np.linspace(0, len(files) - 1, SHOWN).astype(int))
        turns = zip_longest(*([(file, box) for _, box in self._answers[file].fields] for file in spread))
        pictures = []
        for file, box in [*filter(None, chain.from_iterable(turns))][:SHOWN]:
            if picture := picture_of(self._files, file, box, detector.embedder.decoding, 2 * OVERLAY_SIDE):
                objects = self._objects_within(file, box)
                where = f", tile at x={box[0]}, y={box[1]}" if len(self._answers[file].fields) > 1 else ""
                title = f"{self._files.path(file)}{where}: {counted(len(objects), 'object')}"
                pictures.append(with_objects(picture, box, objects, detector.names, title))
        sheet = overlay_sheet(pictures, dict(enumerate(detector.names, 1)), across=3)
        save_picture(sheet, self.outputs["out"].staged / SHEET)

    def page(self) -> MarkingPage:
        """The images that are most in doubt, apart from the examples."""
        detector = self.task
        page = MarkingPage(
            "Guesses to correct",
            [detector.in_words().partition("\n")[0]],
            detector.names,
            marked_in(self._marked, self.request.examples) if self._marked else [],
        )
        assert self.queries is not None and self.queries.tiles is not None
        sizes = self.queries.tiles.cut.sizes
        ranked = sorted(
            (not answer.unfamiliar, -doubt, file, box)
            for file, answer in self._answers.items()
            for doubt, box in answer.fields
        )
        for _, _, file, box in ranked:
            if len(page.fields) < MOST_GUESSED and not page.covers(self._files.path(file), box):
                guesses = list(map(as_mark, self._objects_within(file, box)))
                page.add(Field(self._files, file, sizes[file].tolist(), box, guesses))
        return page

    def streamed(self, images: ImageSet) -> Iterator[Row]:
        tiles = self.task.cut(images, silent=True)
        for _, own in groupby(patch_grids(self.task.embedder, tiles, lambda _: None), lambda tile: tile.file):
            yield self.task.answer(tiles, own, self._given_scale)

    def count(self, row: Row) -> None:
        if row["error"]:
            self._skipped += 1
            return
        self._images += 1
        self._totals.update(row["counts"])
        if row["unfamiliar"]:
            self._unfamiliar.append(row["path"])

    def finish(self) -> dict[str, Any]:
        out = self.outputs.get("out")
        counts = {name: self._totals[name] for name in self.task.names}
        if self._unfamiliar:
            log.warning(
                f"{counted(len(self._unfamiliar), 'image is', 'images are')} unlike every example "
                f"({abbreviate(self._unfamiliar)}). Do not trust those counts. Correct the guesses there, "
                "with --page."
            )
        if out:
            listed = abbreviate((f"{name} {count:,}" for name, count in counts.items()), 8)
            log.info(
                f"Found {counted(self._totals.total(), 'object')} in {counted(self._images, 'image')} "
                f"({listed}). Wrote {COUNTS}, {OBJECTS}, {SHEET} and the shapes to {out.path}."
            )
        if page := self.outputs.get("page"):
            log.info(f"Open {page.path} in a browser, correct the guesses, and save the marks beside it.")
        return self.task.facts | {
            "threshold": self.task.threshold,
            "images": self._images,
            "unfamiliar": len(self._unfamiliar),
            "skipped_files": self._skipped,
            "folder": str(out.path) if out else None,
            "counts": counts if self.request.images else {},
        }
