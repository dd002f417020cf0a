"""Judging an anomaly detector on images that are known to be normal or to have a defect."""

import math
import os
from array import array
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from dinocli.data.annotations.mask_files import MaskFile
from dinocli.data.finding import is_normal
from dinocli.data.image_set import Column, ImageSet
from dinocli.data.names import JUNK, annotations_by_image, is_image, masks_among
from dinocli.embedding.patches import Stitched
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.files import OUTPUT_MARKER
from dinocli.heads.anomalies import best_cut, cut_above
from dinocli.options import DecodeOptions

_MASK_FOLDERS = ("masks", "ground_truth")
_LEVELS_UP = 3
# Pixels are counted in bins of their distance's logarithm, so that memory is flat. A bin is 0.1% wide.
_BINS = 2**14
_BINS_PER_E = 1000
_MOST_PIXELS = 2**22
Counts = npt.NDArray[np.int64]


def auroc(normal: Counts, anomalous: Counts) -> float:
    """In percent, from the counts at each score, lowest first. A tie counts half."""
    return float(100 * (anomalous / anomalous.sum()) @ (normal.cumsum() - normal / 2) / normal.sum())


def _kinds(images: ImageSet) -> Column:
    """Each row's label. Folders that were named one by one have none, so there it is the folder's name."""
    if images.labels.used:
        return images.labels
    return Column.of(Path(path).absolute().parent.name for path in images.paths())


def _pictures_in(folder: Path) -> list[str]:
    return sorted(filter(is_image, os.listdir(folder))) if folder.is_dir() else []


def _masks_in(folder: Path | None, anomalous: dict[int, Path]) -> dict[int, Path]:
    """Those in the folder, or in its subfolder of an image's class. With none, those beside the images."""
    by_class: dict[Path, dict[int, str]] = defaultdict(dict)
    for file, image in anomalous.items():
        by_class[image.absolute().parent][file] = image.name
    found: dict[int, Path] = {}
    for parent, names in by_class.items():
        for place in (folder, folder / parent.name) if folder else (parent,):
            pictures = _pictures_in(place)
            named = annotations_by_image(names.values(), pictures if folder else masks_among(pictures)[0])
            found |= {file: place / named[name][0] for file, name in names.items() if len(named[name]) == 1}
    return found


def _faults_in(path: Path) -> npt.NDArray[np.bool_]:
    file = MaskFile(path, DecodeOptions())
    return np.asarray(file.read((0, 0, file.width, file.height)) > 0)


def _find_masks(anomalous: dict[int, Path], given: Path | None) -> dict[int, Path]:
    """From the folder that was given, or from one near the images that has a mask for each faulty one."""
    first = next(iter(anomalous.values())).absolute()
    near = [parent / name for parent in first.parents[:_LEVELS_UP] for name in _MASK_FOLDERS]
    near = [each for each in near if each.is_dir() and not (each / OUTPUT_MARKER).exists()]
    faults = []
    for folder in [given] if given else [*near, None]:
        found = _masks_in(folder, anomalous)
        if len(set(found.values())) == len(anomalous):
            log.info(f"The true masks are those {f'in {folder}' if folder else 'beside the images'}.")
            return found
        lacking = [str(image) for file, image in anomalous.items() if file not in found]
        cause = f"has no mask for {abbreviate(lacking)}" if lacking else "has one mask for several images"
        if folder or found:
            faults.append(
                f"{folder or first.parent} {cause}. Name each CLASS/STEM.png, STEM.png or STEM_mask.png."
            )
    if given:
        raise UserError(faults[0])
    if faults:
        log.warning(f"The pixels are not judged: {faults[0]}")
    return {}


class AnomalyMetrics:
    """Collects a score for each file, and with masks for each pixel."""

    def __init__(self, images: ImageSet, is_left_out: npt.NDArray[np.bool_], masks: Path | None) -> None:
        """`images` are whole files. Those that the threshold was fitted to are left out."""
        kinds = _kinds(images)
        good = [name for name in kinds.counts() if is_normal(name)]
        is_known = (kinds.codes >= 0) & (kinds.recoded([JUNK]) < 0) & ~is_left_out
        is_good = kinds.recoded(good) >= 0
        self._is_anomalous = np.where(is_known, ~is_good, -1)
        self.can_judge = bool((self._is_anomalous == 0).any() and (self._is_anomalous == 1).any())
        self._scores = (array("d"), array("d"))
        self._pixels = np.zeros((2, _BINS), np.int64)
        self.masks: dict[int, Path] = {}
        self._are_masks_named = masks is not None
        if not self.can_judge:
            if masks:
                raise UserError(
                    "--masks is for judging, which needs images labelled good and others that are not."
                )
            return
        log.info(
            f"Taken as normal: {abbreviate(good)}. "
            f"Taken as defects: {abbreviate(sorted({*kinds.counts()} - {*good, JUNK}))}."
        )
        anomalous = {
            file: Path(images.path(file)) for file in np.flatnonzero(self._is_anomalous == 1).tolist()
        }
        self.masks = _find_masks(anomalous, masks)

    def add(self, file: int, score: float, distances: Stitched) -> None:
        """`distances` has all the file's tiles if there are masks."""
        if not self.can_judge or self._is_anomalous[file] < 0:
            return
        self._scores[self._is_anomalous[file]].append(score)
        try:
            if self.masks:
                self._add_pixels(file, distances)
        except UserError as error:
            if self._are_masks_named:
                raise
            log.warning(f"{error} So the pixels are not judged.")
            self.masks = {}

    def _add_pixels(self, file: int, distances: Stitched) -> None:
        shape = distances.height, distances.width
        truth = _faults_in(self.masks[file]) if file in self.masks else np.broadcast_to(False, shape)
        if truth.shape != shape:
            raise UserError(
                f"The mask {self.masks[file]} is {truth.shape[1]} × {truth.shape[0]} pixels, and its image "
                f"{shape[1]} × {shape[0]}. They must be the same."
            )
        step = math.ceil(math.sqrt(truth.size / _MOST_PIXELS))
        truth = truth[step // 2 :: step, step // 2 :: step]
        values = distances.render((0, 0, distances.width, distances.height), *truth.shape)[0].nan_to_num()
        bins = (values.log() * _BINS_PER_E + _BINS // 2).clamp(0, _BINS - 1).long().numpy()
        self._pixels += np.bincount((bins + _BINS * truth).ravel(), minlength=2 * _BINS).reshape(2, _BINS)

    def result(self, threshold: float | None) -> dict[str, Any] | None:
        normal, anomalous = map(np.array, self._scores)
        if not len(normal) or not len(anomalous):
            return None
        levels = np.unique(np.concatenate([normal, anomalous]))
        counts = (
            np.bincount(levels.searchsorted(each), minlength=len(levels)) for each in (normal, anomalous)
        )
        below = levels[levels < anomalous.min()].max(initial=0)
        cuts = {
            "in use": threshold,
            "no misses": round(float(below + anomalous.min()) / 2, 5),
            "balanced": best_cut(normal, anomalous),
            "no false alarms": cut_above(float(normal.max()), levels.tolist()),
        }
        rows = [
            {
                "name": name,
                "threshold": cut,
                "misses": int((anomalous <= cut).sum()),
                "false_alarms": int((normal > cut).sum()),
            }
            for name, cut in cuts.items()
            if cut is not None
        ]
        return {
            "sound": len(normal),
            "faulty": len(anomalous),
            "auroc": auroc(*counts),
            "pixel_auroc": auroc(*self._pixels) if self.masks and self._pixels.any(1).all() else None,
            "thresholds": rows,
        }


def judgement_in_words(judged: dict[str, Any]) -> list[str]:
    pixels = "" if judged["pixel_auroc"] is None else f", and {judged['pixel_auroc']:.1f} over their pixels"
    images = f"{counted(judged['faulty'], 'image')} with a defect and {judged['sound']:,} normal"
    return [
        f"On {images}, the AUROC is {judged['auroc']:.1f}{pixels}. 100 is perfect, and 50 is chance.",
        f"  {'Threshold':>9}  {'Misses':>8}  {'False alarms':>12}",
        *(
            f"  {row['threshold']:>9g}  {row['misses']:>8,}  {row['false_alarms']:>12,}  {row['name']}"
            for row in judged["thresholds"]
        ),
    ]
