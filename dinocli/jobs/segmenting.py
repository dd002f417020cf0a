"""`predict` and `knn-eval` on a set with masks."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dinocli.analysis.comparing import EmbedOptions
from dinocli.analysis.sets import ProgressBar
from dinocli.analysis.split import LEAVE_ONE_OUT, Labelled
from dinocli.answers.masks import MaskSet, Segmenter
from dinocli.answers.overlap import MaskSplit, compared, ious, mean_iou, sides_of
from dinocli.data.decode import tiff
from dinocli.data.decode.bad_files import BadFiles
from dinocli.data.decode.scenes import open_scene
from dinocli.data.sources.frames import with_pages_as_bands
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.sources.mask_sets import find_mask_set, is_mask_set
from dinocli.data.views.lost_detail import note_lost_detail
from dinocli.errors import UserError
from dinocli.features.journal import image_journal, journalled_patches, stamp_of
from dinocli.features.mosaic import mosaics
from dinocli.features.patches import Patches, cut_for_stitching, patch_grids
from dinocli.jobs.mask_files import save_mask
from dinocli.jobs.picture_folders import picture_names
from dinocli.outputs import output
from dinocli.pictures.overlays import SHOWN, overlay_row, overlay_sheet
from dinocli.pictures.sheet import CELL, save_picture
from dinocli.weights.loading import Named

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
        entries.append(entry | ({"versus_first": compared(first, found)} if entries else {}))
    protocol = LEAVE_ONE_OUT if split.shared() else f"train against {sides[1].splits[0]}"
    return {
        "references": len(sides[0]),
        "queries": len(sides[1]),
        "classes": len(split.classes),
        "skipped_files": len(skipped),
        "protocol": "two sets" if len(sets) > 1 else protocol,
        "models": entries,
    }
