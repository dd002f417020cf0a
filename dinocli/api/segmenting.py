"""`predict` for masks: a folder with each image's mask, their measurements, and overlays."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dinocli.api.answering import open_saving, saved_embedder
from dinocli.api.arguments import Given, PathLike
from dinocli.api.segmenter import Segmenter, embedder_to_learn_with
from dinocli.data.annotations.mask_layouts import find_mask_set, one_side
from dinocli.data.annotations.mask_set import MaskSet, annotation_files, numbered_name
from dinocli.data.annotations.mask_values import NAMES_FILE, UNMARKED, Mask
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.finding import refuse_unused_columns
from dinocli.data.image_set import Box, ImageSet, InMemory
from dinocli.data.stacks import with_pages_as_bands
from dinocli.embedding.formats import csv_writer, open_text
from dinocli.embedding.journal import image_journal, journalled_patches
from dinocli.embedding.kept import checksums
from dinocli.embedding.patches import Mosaic, Patches
from dinocli.embedding.rows import Row, from_folder
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.files import STANDARD_OUTPUT, DefaultName, Output, output
from dinocli.options import Options, ProgressBar
from dinocli.reports.geojson import feature_writer
from dinocli.reports.measurements import AREA_COLUMNS, OBJECT_COLUMNS, area_rows, objects_in, scale_of
from dinocli.reports.overlays import OVERLAY_SIDE, SHOWN, overlay, overlay_sheet, save_mask
from dinocli.reports.sheets import picture_names, save_picture
from dinocli.weights.loading import Named, as_model

SHEET, AREAS, OBJECTS = "overlays.jpg", "areas.csv", "objects.csv"


def predict_masks(
    given: Given | None,
    sources: Sequence[str],
    models: Sequence[Named],
    options: Options,
    out: PathLike | None,
    outlines: PathLike | None,
    unmarked: int | None,
    save: PathLike | None,
    overwrite: bool,
) -> dict[str, Any]:
    images = given.unlabelled() if given else None
    refuse_unused_columns(given.paths if given else [], options.columns)
    is_folder = out not in (None, STANDARD_OUTPUT) and not isinstance(out, DefaultName)
    if images and (
        not isinstance(images, ImageSet)
        or not is_folder
        or Path(out or "").suffix in (".csv", ".parquet", ".jsonl", ".geojson")
    ):
        raise UserError("This predicts masks. Give the images themselves, and -o FOLDER for their masks.")
    if (
        out
        and outlines
        and (
            Path(out).resolve().is_relative_to(Path(outlines).resolve())
            or Path(outlines).resolve().is_relative_to(Path(out).resolve())
        )
    ):
        raise UserError("Give --outlines a folder apart from that of the masks.")
    assert images is None or isinstance(images, ImageSet)
    marked = one_side(find_mask_set(sources[0], images), as_queries=False) if sources else None
    sets = list(filter(None, (marked, images)))
    inputs = [
        *chain.from_iterable(each.files() for each in sets),
        *(annotation_files(marked) if marked else ()),
    ]
    with ExitStack() as stack:
        folder, shapes = (
            stack.enter_context(output(name, Path(path), overwrite, filter(None, inputs), is_folder=True))
            if path
            else None
            for name, path in (("masks", out), ("outlines", outlines))
        )
        saving = stack.enter_context(open_saving(save, overwrite, list(map(os.fspath, inputs))))
        embedder = (
            embedder_to_learn_with(models, options, sets)
            if marked
            else saved_embedder(as_model(models[0]), options, sets)
        )
        if images:  # before the slow work, since this may refuse
            images = with_pages_as_bands(images, embedder.decoding)
            names = picture_names(images)
        if marked:
            (examples,) = MaskSet.checked([marked], embedder.decoding, unmarked)
            examples.check_as_examples()
            work = next(filter(None, (folder, saving))).work
            segmenter = Segmenter.learned(examples, embedder, options.progress, work)
        else:
            segmenter = Segmenter.saved(embedder)
        segmenter.report()
        if saving:
            segmenter.save(saving)
        summary: dict[str, Any] = {
            "images": 0,
            "unfamiliar": 0,
            "skipped_files": 0,
            "folder": None,
            "pixels": {},
        }
        if images and folder:
            summary = _Folder(segmenter, images, names, folder, shapes).filled(options.progress)
    if saving:
        log.info(f"Saved the predictor as {saving.path}.")
    if folder:
        shares = (
            f"{numbered_name(number, name)} {summary['pixels'][str(number)]:.3g}%"
            for number, name in segmenter.names.items()
        )
        log.info(
            f"Wrote {counted(summary['images'], 'mask')}, {AREAS}, {OBJECTS} and {SHEET} to {out}. "
            f"Pixels: {abbreviate(shares, 8)}."
        )
    classes = {str(number): name for number, name in segmenter.names.items()}
    return summary | segmenter.facts | {"classes": classes, "saved": str(saving.path) if saving else None}


class _Folder:
    """Each file's rows and overlay wait in the work folder, so that they outlast a stop."""

    def __init__(
        self, segmenter: Segmenter, images: ImageSet, names: list[str], out: Output, outlines: Output | None
    ) -> None:
        self._segmenter, self._images, self._names, self._out, self._outlines = (
            segmenter,
            images,
            names,
            out,
            outlines,
        )
        self._to_show = set(np.linspace(0, len(images) - 1, SHOWN).astype(int).tolist())
        self._shown: list[Image.Image] = []

    def _answer(self, tiles: Iterator[Patches]) -> tuple[str, list[Row], bool]:
        """Returns the mask's name, the classes' areas, and whether there is an overlay."""
        segmenter, first = self._segmenter, next(tiles)
        file, size, counts = first.file, first.file_size, np.zeros(UNMARKED + 1, np.int64)
        scale = scale_of(self._images, file, segmenter.embedder.decoding)
        mosaic = Mosaic(first, OVERLAY_SIDE) if file in self._to_show or not self._shown else None
        small = np.zeros(mosaic.preview.shape[:2] if mosaic else (0, 0), np.uint8)
        ys, xs = (
            ((np.arange(count) + 0.5) * side / max(count, 1)).astype(int)
            for count, side in zip(small.shape, size[::-1], strict=True)
        )

        likenesses = []

        def previewed() -> Iterator[Patches]:
            for tile in chain([first], tiles):
                likenesses.append(segmenter.likeness(tile))
                if mosaic:
                    mosaic.show(tile)
                yield tile

        def counted_blocks() -> Iterator[tuple[Box, Mask]]:
            for (left, top, right, bottom), block in segmenter.blocks(size, previewed(), scale):
                counts[:] += np.bincount(block.ravel(), minlength=UNMARKED + 1)
                rows, columns = (top <= ys) & (ys < bottom), (left <= xs) & (xs < right)
                small[np.ix_(rows, columns)] = block[np.ix_(ys[rows] - top, xs[columns] - left)]
                yield (left, top, right, bottom), block

        mask = save_mask(self._out.staged / self._names[file], size, counted_blocks(), scale.place)
        if mosaic:
            overlay(mosaic.preview, small, self._images.path(file)).save(self._out.work / f"{file}.png")
        with ExitStack() as stack:
            rows = stack.enter_context(open_text(self._out.work / f"{file}.jsonl", "w"))
            add = self._outlines and stack.enter_context(
                feature_writer(self._outlines.staged / f"{mask.stem}.geojson", "annotation")
            )
            crs = scale.place and scale.place.matrix is not None and scale.place.profile.get("crs")
            for geometry, row in objects_in(mask, segmenter.names, scale):
                rows.write(json.dumps(row) + "\n")
                if add:
                    add(
                        geometry,
                        crs,
                        row["class"],
                        {key: row[key] for key in ("class", "pixels", "area", "unit")},
                    )
        pixels = {name: int(counts[number]) for number, name in segmenter.names.items()}
        verdict = {"unfamiliar": segmenter.is_unfamiliar(likenesses)}
        return mask.name, [row | verdict for row in area_rows(pixels, scale)], mosaic is not None

    def _is_there(self, file: int) -> bool:
        mask = self._out.staged / self._names[file]
        has_outlines = not self._outlines or (self._outlines.staged / f"{mask.stem}.geojson").exists()
        return has_outlines and any(mask.with_suffix(end).exists() for end in (".png", ".tif"))

    def filled(self, progress: ProgressBar) -> dict[str, Any]:
        segmenter, out, embedder = self._segmenter, self._out, self._segmenter.embedder
        tiles = segmenter.cut(self._images)
        key = checksums(segmenter.head)
        kept = None if isinstance(self._images, InMemory) else out.work  # arrays may have changed
        journal = image_journal(kept, embedder, tiles, key, segmenter.names, self._names)
        bad_files, written = BadFiles(len(tiles), embedder.decoding), list[str]()
        pixels, unfamiliar = np.zeros(len(segmenter.names), np.int64), []
        with (
            csv_writer(out.staged / AREAS, AREA_COLUMNS) as areas,
            csv_writer(out.staged / OBJECTS, OBJECT_COLUMNS) as objects,
            progress("Predicting", len(tiles)) as advance,
        ):
            tables = {AREA_COLUMNS: areas, OBJECT_COLUMNS: objects}

            def write(columns: tuple[str, ...], file: int, rows: Iterable[Row]) -> None:
                rows = (row | {"path": self._images.path(file)} for row in rows)
                for row in from_folder(out.path, rows) if kept else rows:
                    tables[columns](map(row.get, columns))

            answers = journalled_patches(
                journal, embedder, tiles, bad_files, advance, self._answer, self._is_there
            )
            for read, (name, rows, is_shown) in answers:
                write(AREA_COLUMNS, file := tiles.file_of(read[0]), rows)
                with open_text(out.work / f"{file}.jsonl", "r") as lines:
                    write(OBJECT_COLUMNS, file, map(json.loads, lines))
                written.append(name)
                if rows[0]["unfamiliar"]:
                    unfamiliar.append(self._images.path(file))
                else:
                    pixels += [row["pixels"] for row in rows]
                if is_shown:
                    with Image.open(out.work / f"{file}.png") as picture:
                        self._shown.append(picture.copy())
        save_picture(overlay_sheet(self._shown, segmenter.names), out.staged / SHEET)
        lines_of_names = (
            " ".join(segmenter.names.get(at, "").split()) for at in range(max(segmenter.names) + 1)
        )
        (out.staged / NAMES_FILE).write_text("\n".join(lines_of_names) + "\n", encoding="utf-8")
        out.mark([*written, SHEET, AREAS, OBJECTS, NAMES_FILE])
        if self._outlines:
            self._outlines.mark(f"{Path(name).stem}.geojson" for name in written)
        if unfamiliar:
            log.warning(
                f"{counted(len(unfamiliar), 'image is', 'images are')} unlike every example "
                f"({abbreviate(unfamiliar)}), and not counted. The IoU says nothing of such a mask."
            )
        return {
            "images": len(written),
            "unfamiliar": len(unfamiliar),
            "skipped_files": len(bad_files.reasons) + len(tiles.uncut),
            "folder": str(out.path),
            "pixels": dict(
                zip(map(str, segmenter.names), (100 * pixels / max(pixels.sum(), 1)).tolist(), strict=True)
            ),
        }
