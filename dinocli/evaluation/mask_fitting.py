"""Fitting a head for masks to examples, and measuring its IoU on those that are held out."""

import math
from collections.abc import Iterable, Sequence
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
from dinocli.errors import UserError, log
from dinocli.evaluation.iou import ious, overlap
from dinocli.heads.masks import ExamplePatches, MaskHead, View, fit_masks
from dinocli.heads.probe import assign_folds, rarest_of
from dinocli.options import Advance, ProgressBar

_BYTES_OF_VIEWS = 2**30
_TURNS = ((False, 0), (True, 0), (True, 2), (False, 1))  # a mirror or not, and then quarter turns
# Ten images get so many steps. Others get more or fewer, by the square root of their patches.
STEPS = 500
_PATCHES_FOR_STEPS = 10 * 32 * 32
# The limits of that factor.
_FEWEST_STEPS = 0.3
_MOST_STEPS = 5
_FOLDS = 3
_SHARE_FOR_A_FOLD = 0.4
_ENOUGH_FOR_ONE_FOLD = 60
_SAME_OBJECT = 0.45  # other exposures of a part had 0.5 to 0.8, and other images of five sets 0.4 at most
LEARNED = 10  # percent of IoU


class MaskFit(NamedTuple):
    head: MaskHead
    facts: dict[str, Any]
    patches: ExamplePatches
    seen: list[tuple[int, Box]]  # the file and the box of each example that was used


def network_input(embedder: Embedder, pixels: Tensor, grid: Tensor) -> Tensor:
    height, width = (embedder.model.patch_size * side for side in grid.shape[:2])
    return embedder.normalised(resize(pixels, height, width)[None])[0]


def _chosen(examples: MaskSet, most: int) -> Indices:
    """The rows of the tiles to learn from. Where there are too many, each class has its turn to give one."""
    tiles = examples.tiles
    places = examples.tiles.places
    counts = examples.pixels
    if places:
        masks = (examples.mask(tiles.file_of(row), places.box(row)) for row in range(len(tiles)))
        counts = np.stack([np.bincount(mask.ravel(), minlength=UNMARKED + 1) for mask in masks])
    order = np.random.default_rng(0).permutation(len(tiles))
    turns = zip_longest(*(order[counts[order, number] > 0].tolist() for number in examples.classes))
    marked = [row for row in dict.fromkeys(chain.from_iterable(turns)) if row is not None]
    if len(marked) > most:
        log.info(
            f"Learning from {most:,} of the {len(marked):,} marked images or tiles, with rare classes first."
        )
    return np.sort(marked[:most])


def _views(
    examples: MaskSet, embedder: Embedder, progress: ProgressBar
) -> tuple[list[list[View]], list[tuple[int, Box]], int]:
    """Each chosen tile's views, the unturned first; its file and box; and how many could not be read."""
    model = embedder.model
    blocks = embedder.features.blocks
    numbers = len(blocks) * model.width + (model.arch.channels + 1) * model.patch_size**2
    room = max(_BYTES_OF_VIEWS // (2 * numbers * math.prod(embedder.grid)), _FOLDS)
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
                pixels, targets = (
                    (each.flip(1) if turn[0] else each).rot90(turn[1]) for each in (tile.pixels, mask)
                )
                grid = patch_grid(embedder, pixels) if views else tile.grid
                pixels = network_input(embedder, pixels, grid).cpu()
                targets = F.interpolate(targets[None, None], pixels.shape[1:], mode="nearest-exact")[0, 0]
                views.append(View(pixels.half(), grid.half(), places[targets.long()]))
            if views := [view for view in views if (view.targets != UNMARKED).any()]:
                found.append(views)
                seen.append((file, tile.box))
    if not found:
        raise UserError("None of the examples that can be read has a marked pixel.")
    return found, seen, len(bad_files.reasons) + len(examples.tiles.uncut)


def _layout_cosines(planes: Iterable[Tensor]) -> Tensor:
    """How alike images are, place by place, in what sets each apart from the average one."""
    small = torch.stack([F.adaptive_avg_pool2d(each.float(), 8) for each in planes])
    small -= small.mean(0)
    rows = F.normalize((small / (small.std((0, 2, 3), keepdim=True) + 1e-6)).flatten(1))
    return rows @ rows.T


def _units(views: Sequence[View], groups: Indices, classes: int, are_tiles: bool) -> Indices:
    """A number that a group shares, and so do shots of one object: those alike in features and in masks."""
    from scipy.sparse.csgraph import connected_components

    is_linked = groups[:, None] == groups
    if not are_tiles:
        features = _layout_cosines(view.grid.permute(2, 0, 1) for view in views)
        masks = _layout_cosines(view.targets == torch.arange(classes)[:, None, None] for view in views)
        is_linked |= (features.minimum(masks) > _SAME_OBJECT).numpy()
    return np.asarray(connected_components(is_linked)[1])


def _folds(has_class: np.ndarray, units: Indices) -> Indices:
    """Deal out the units in the order of their rarest classes, so that each class is in every fold."""
    of_units = np.stack([has_class[units == unit].any(0) for unit in range(units.max() + 1)])
    order = rarest_of(of_units).argsort(kind="stable").argsort()
    return assign_folds(order[units], units, _FOLDS)


def _overlaps(head: MaskHead, views: Iterable[View], is_known: np.ndarray, embedder: Embedder) -> np.ndarray:
    """[2, classes]. A class that the head was not taught is not asked of it."""
    classes = list(range(len(is_known)))
    total = np.zeros((2, len(is_known)), np.int64)
    for view in views:
        guess = head.probabilities(view.pixels, view.grid, embedder.hardware).max(0)[1].byte().numpy()
        truth = np.where(np.isin(view.targets, np.flatnonzero(is_known)), view.targets, np.uint8(UNMARKED))
        total += overlap(truth, guess, classes)
    return total


def fit_and_test(examples: MaskSet, embedder: Embedder, progress: ProgressBar) -> MaskFit:
    """Short runs, each without one fold, give the IoUs. The last then goes on with all the examples."""
    tiles, seen, skipped = _views(examples, embedder, progress)
    files = [file for file, _ in seen]
    count = len(examples.classes)
    has_class = np.stack(
        [np.bincount(views[0].targets.ravel(), minlength=UNMARKED)[:count] > 0 for views in tiles]
    )
    groups = examples.images.groups.codes[files].astype(np.int64)
    groups = np.where(groups >= 0, groups, -1 - np.array(files))
    units = _units([views[0] for views in tiles], groups, count, bool(examples.tiles.tiles))
    if (apart := len({*units})) < len({*groups}):
        log.info(
            f"Some examples look like shots of one object. They are held out together, in {apart} groups."
        )
    folds = _folds(has_class, units)
    length = math.sqrt(len(tiles) * math.prod(embedder.grid) / _PATCHES_FOR_STEPS)
    steps = round(STEPS * min(max(length, _FEWEST_STEPS), _MOST_STEPS))
    tests = range(folds.max() + 1 if folds.any() else 0)
    short = round(_SHARE_FOR_A_FOLD * steps)
    tests = tests[:1] if apart >= _ENOUGH_FOR_ONE_FOLD else tests
    head = None
    overlaps = np.zeros((2, count), np.int64)
    is_tested = np.zeros(count, bool)

    def fit(is_used: np.ndarray, steps: int, advance: Advance, start: MaskHead | None = None) -> MaskHead:
        views = [view for at in np.flatnonzero(is_used) for view in tiles[at]]
        return fit_masks(views, count, steps, embedder.hardware, advance, start)

    with progress("Learning from the examples", steps + short * len(tests)) as advance:
        for fold in tests:
            head = fit(folds != fold, short, advance)
            is_known = has_class[folds != fold].any(0)
            overlaps += _overlaps(
                head, (tiles[at][0] for at in np.flatnonzero(folds == fold)), is_known, embedder
            )
            is_tested |= is_known & has_class[folds == fold].any(0)
        head = fit(folds >= 0, steps, advance, head)
    scores = held_out = np.where(is_tested, ious(overlaps), np.nan)
    if not is_tested.all():  # what it cannot draw even on its own examples was surely not learned
        own = (views[0] for views, has in zip(tiles, has_class, strict=True) if (has & ~is_tested).any())
        scores = np.where(is_tested, held_out, ious(_overlaps(head, own, np.ones(count, bool), embedder)))
    names = list(examples.names.values())
    facts = {
        "examples": len(set(files)),
        "skipped_examples": skipped,
        "iou": {
            name: None if np.isnan(each) else round(float(each), 1)
            for name, each in zip(names, held_out, strict=True)
        },
        "not_learned": [name for name, each in zip(names, scores, strict=True) if not each >= LEARNED],
    }
    patches = ExamplePatches.of([views[0].grid for views in tiles], embedder.model.width)
    return MaskFit(head, facts, patches, seen)
