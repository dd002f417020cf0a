"""Fitting a head for masks to examples, and measuring its IoU on those that are held out."""

import math
from collections.abc import Iterable
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.annotations.mask_set import MaskSet
from dinocli.data.annotations.mask_values import UNMARKED
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.image_set import Box, Indices
from dinocli.data.preprocessing import resize
from dinocli.embedding.embedder import Embedder
from dinocli.embedding.patches import patch_grid, patch_grids
from dinocli.errors import UserError, abbreviate, log
from dinocli.evaluation.iou import ious, overlap
from dinocli.evaluation.mask_folds import FOLDS, contradicted, folds_of_places, folds_of_units, units_of_files
from dinocli.heads.masks import ExamplePatches, MaskHead, PixelClassifier, View, fit_masks, fit_pixels
from dinocli.options import ProgressBar

_BYTES_OF_VIEWS = 2**30
_TURNS = ((False, 0), (True, 0), (True, 2), (False, 1))  # a mirror or not, and then quarter turns
# Ten images get so many steps. Others get more or fewer, by the square root of their patches.
STEPS = 500
_PATCHES_FOR_STEPS = 10 * 32 * 32
# The limits of that factor.
_FEWEST_STEPS = 0.3
_MOST_STEPS = 5
_SHARE_FOR_A_FOLD = 0.4
_ENOUGH_FOR_ONE_FOLD = 60
# A map's samples lie within large areas, and take in specks of other classes. So their IoU counts against
# the detail that the pixels add, which may cost this much.
_COST_OF_DETAIL = 10  # points of mIoU
LEARNED = 10  # percent of IoU


class MaskFit(NamedTuple):
    head: MaskHead
    facts: dict[str, Any]
    patches: ExamplePatches
    seen: list[tuple[int, Box]]  # the file and the box of each example that was used


def network_input(embedder: Embedder, pixels: Tensor, grid: Tensor) -> Tensor:
    height, width = (embedder.model.patch_size * side for side in grid.shape[:2])
    return embedder.normalised(resize(pixels, height, width)[None])[0]


def rows_by_turns(has_class: np.ndarray) -> list[int]:
    """The rows that have any class, in a fixed random order in which each class has its turn to give one."""
    order = np.random.default_rng(0).permutation(len(has_class))
    turns = zip_longest(*(order[column[order]].tolist() for column in has_class.T))
    return [row for row in dict.fromkeys(chain.from_iterable(turns)) if row is not None]


def _chosen(examples: MaskSet, most: int) -> Indices:
    """The rows of the tiles to learn from. Where there are too many, each class has its turn to give one."""
    tiles = examples.tiles
    places = examples.tiles.places
    counts = examples.pixels
    if places:
        masks = (examples.mask(tiles.file_of(row), places.box(row)) for row in range(len(tiles)))
        counts = np.stack([np.bincount(mask.ravel(), minlength=UNMARKED + 1) for mask in masks])
    marked = rows_by_turns(counts[:, examples.classes] > 0)
    if len(marked) > most:
        log.info(
            f"Learning from {most:,} of the {len(marked):,} marked images or tiles, with rare classes first."
        )
    return np.sort(marked[:most])


def _turned(plane: Tensor, turn: tuple[bool, int]) -> Tensor:
    return (plane.flip(1) if turn[0] else plane).rot90(turn[1])


def _views(
    examples: MaskSet, embedder: Embedder, progress: ProgressBar
) -> tuple[list[list[View]], list[tuple[int, Box]], int]:
    """Each chosen tile's views, the unturned first; its file and box; and how many could not be read."""
    model = embedder.model
    blocks = embedder.features.blocks
    numbers = len(blocks) * model.width + (model.arch.channels + 1) * model.patch_size**2
    room = max(_BYTES_OF_VIEWS // (2 * numbers * math.prod(embedder.grid)), FOLDS)
    tiles = examples.tiles.take(rows := _chosen(examples, room))
    places = torch.full((UNMARKED + 1,), UNMARKED, dtype=torch.uint8)
    places[examples.classes] = torch.arange(len(examples.classes), dtype=torch.uint8)
    found = []
    seen = []
    bad_files = BadFiles(len(tiles), embedder.decoding)
    with progress("Reading the examples", len(tiles)) as advance:
        for tile in patch_grids(embedder, tiles, advance, bad_files):
            file = examples.tiles.file_of(int(rows[tile.row]))
            views = list[View]()
            mask = torch.tensor(examples.mask(file, tile.box))
            for turn in _TURNS[: room // len(tiles)]:
                pixels, targets = (_turned(each, turn) for each in (tile.pixels, mask))
                grid = patch_grid(embedder, pixels) if views else tile.grid
                pixels = network_input(embedder, pixels, grid).cpu()
                targets = F.interpolate(targets[None, None], pixels.shape[1:], mode="nearest-exact")[0, 0]
                views.append(View(pixels.half(), grid.half(), places[targets.long()]))
            if (views[0].targets != UNMARKED).any():
                found.append(views)
                seen.append((file, tile.box))
    if not found:
        raise UserError("None of the examples that can be read has a marked pixel.")
    return found, seen, len(bad_files.reasons) + len(examples.tiles.uncut)


def _overlaps(head: MaskHead, views: Iterable[View], is_known: np.ndarray, embedder: Embedder) -> np.ndarray:
    """[2, classes]. A class that the head was not taught is not asked of it."""
    classes = list(range(len(is_known)))
    total = np.zeros((2, len(is_known)), np.int64)
    for view in views:
        guess = head.probabilities(view.pixels, view.grid, embedder.hardware).max(0)[1].byte().numpy()
        truth = np.where(np.isin(view.targets, np.flatnonzero(is_known)), view.targets, np.uint8(UNMARKED))
        total += overlap(truth, guess, classes)
    return total


def _without_and_with(
    by_pixel: PixelClassifier, head: MaskHead, views: list[View], is_known: np.ndarray, embedder: Embedder
) -> np.ndarray:
    """[2, 2, classes]: the overlaps without the pixels' own vote, and with it."""
    head.by_pixel = by_pixel
    mixed = _overlaps(head, views, is_known, embedder)
    head.by_pixel = None
    return np.stack([_overlaps(head, views, is_known, embedder), mixed])


def _has_class(views: Iterable[View], classes: int) -> np.ndarray:
    """[views, classes]"""
    counts = [np.bincount(view.targets.ravel(), minlength=UNMARKED)[:classes] for view in views]
    return np.reshape(counts, (-1, classes)) > 0


def _part(tiles: Iterable[list[View]], are_kept: Iterable[Tensor]) -> list[View]:
    """The views with only some of their marks. Each tile has a flag for every pixel, or one for all."""
    found = []
    for views, is_kept in zip(tiles, are_kept, strict=True):
        for view, turn in zip(views, _TURNS, strict=False):
            if not is_kept.all():
                kept = _turned(is_kept.byte(), turn)[None, None]
                kept = F.interpolate(kept, view.targets.shape, mode="nearest-exact")[0, 0]
                view = view._replace(targets=view.targets.masked_fill(kept == 0, UNMARKED))
            if (view.targets != UNMARKED).any():
                found.append(view)
    return found


def _folds(
    examples: MaskSet, views: list[View], seen: list[tuple[int, Box]]
) -> tuple[list[Tensor], int, str]:
    """The fold of each tile or of its pixels, the number of groups, and a word for what is held out."""
    count = len(examples.classes)
    files = [file for file, _ in seen]
    groups = examples.images.groups.codes[files].astype(np.int64)
    groups = np.where(groups >= 0, groups, -1 - np.array(files))
    if len({*groups}) == 1:
        folds, held_out = folds_of_places(views, [box for _, box in seen], count)
        return folds, 1, held_out
    units = units_of_files(views, groups, count, bool(examples.tiles.tiles))
    if (apart := len({*units})) < len({*groups}):
        log.info(
            f"Some examples look like shots of one object. They are held out together, in {apart} groups."
        )
    return (
        list(torch.from_numpy(folds_of_units(_has_class(views, count), units))[:, None, None]),
        apart,
        "images",
    )


def fit_and_test(examples: MaskSet, embedder: Embedder, progress: ProgressBar) -> MaskFit:
    """Short runs, each without one fold, give the IoUs. The last then goes on with all the examples.

    They also show whether the pixels' own values help.
    """
    tiles, seen, skipped = _views(examples, embedder, progress)
    files = [file for file, _ in seen]
    count = len(examples.classes)
    upright = [views[0] for views in tiles]
    if wrong := contradicted(upright, files, count):
        raise UserError(
            f"The other examples contradict the classes in {abbreviate(map(examples.images.path, wrong))}. "
            "Number each class alike in all masks, or move those away."
        )
    folds, apart, what_is_held_out = _folds(examples, upright, seen)
    length = math.sqrt(len(tiles) * math.prod(embedder.grid) / _PATCHES_FOR_STEPS)
    steps = round(STEPS * min(max(length, _FEWEST_STEPS), _MOST_STEPS))
    short = round(_SHARE_FOR_A_FOLD * steps)
    tests = [
        (taught, asked)
        for fold in range(1 if apart >= _ENOUGH_FOR_ONE_FOLD else FOLDS)
        if (taught := _part(tiles, (each != fold for each in folds)))
        and (asked := _part(([view] for view in upright), (each == fold for each in folds)))
    ]
    head = None
    overlaps = np.zeros((2, 2, count), np.int64)
    is_tested = np.zeros(count, bool)
    with progress("Learning from the examples", steps + short * len(tests)) as advance:
        for taught, asked in tests:
            head = fit_masks(taught, count, short, embedder.hardware, advance)
            is_known = np.asarray(_has_class(taught, count).any(0))
            overlaps += _without_and_with(fit_pixels(head, taught), head, asked, is_known, embedder)
            is_tested |= is_known & _has_class(asked, count).any(0)
        all_views = _part(tiles, [torch.tensor(True)] * len(tiles))
        head = fit_masks(all_views, count, steps, embedder.hardware, advance, head)
    by_pixel = fit_pixels(head, upright)
    totals = examples.pixels.sum(0)
    if examples.are_maps and 2 * totals[UNMARKED] > totals.sum():
        # A few samples show each colour once, so a fold that lacks one says little. They judge themselves.
        plain, mixed = ious(_without_and_with(by_pixel, head, upright, np.ones(count, bool), embedder))
        uses_pixels = np.nanmean(mixed) > np.nanmean(plain) - _COST_OF_DETAIL
    else:
        plain, mixed = ious(overlaps)[:, is_tested].sum(1)
        uses_pixels = mixed > plain
    head.by_pixel = by_pixel if uses_pixels else None
    scores = held_out = np.where(is_tested, ious(overlaps[int(uses_pixels)]), np.nan)
    if not is_tested.all():  # what it cannot draw even on its own examples was surely not learned
        own = (
            view
            for view, has in zip(upright, _has_class(upright, count), strict=True)
            if (has & ~is_tested).any()
        )
        scores = np.where(is_tested, held_out, ious(_overlaps(head, own, np.ones(count, bool), embedder)))
    names = list(examples.names.values())
    facts = {
        "examples": len(set(files)),
        "held_out_by": what_is_held_out,
        "skipped_examples": skipped,
        "iou": {
            name: None if np.isnan(each) else round(float(each), 1)
            for name, each in zip(names, held_out, strict=True)
        },
        "not_learned": [name for name, each in zip(names, scores, strict=True) if not each >= LEARNED],
    }
    patches = ExamplePatches.of([view.grid for view in upright], embedder.model.width)
    return MaskFit(head, facts, patches, seen)
