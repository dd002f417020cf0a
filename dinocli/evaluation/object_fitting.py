"""From marked examples to a head for objects: the scale, the folds, and the held-out test."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from dinocli.data.annotations.object_set import Detail, MarkedImage, ObjectSet, Rings, bounds_of
from dinocli.data.annotations.records import corners
from dinocli.data.object_scale import ObjectScale, are_within
from dinocli.embedding.embedder import Embedder
from dinocli.errors import UserError, counted, log
from dinocli.evaluation.object_scores import THRESHOLDS, HeldOut, partners
from dinocli.evaluation.object_views import FOLDS, Example, Views, centres_of
from dinocli.heads.masks import ExamplePatches, autocast
from dinocli.heads.objects import (
    CELLS,
    NO_FOLD,
    Fitter,
    ObjectHead,
    confident_detections,
    folds_at,
    planes_of,
)
from dinocli.heads.probe import assign_folds, rarest_of, units_of
from dinocli.options import ProgressBar

STEPS = 250  # of each network, for up to `_PATCHES_FOR_STEPS`. More get more, by the square root.
_SHARE_ON_ALL = 0.7  # of those steps, which each network takes on all the examples after its test
_SURER = 1.08  # the networks are then more confident by about this factor, so the threshold follows
_PATCHES_FOR_STEPS = 25_000
# In patches: an object's side, a tile's, and the least and the most by which tiles overlap.
_SPAN = 2.3
_SPAN_OF_OUTLINES = 3
_TILE = 32
_OVERLAPS = (4, 20)
_MOST_PATCHES_FOR_A_PIXEL = 0.3  # more would only enlarge the blur
_HUGE = 16  # tiles
_CLUSTER = 8  # marks up to so many sizes apart were made together


class ObjectFit(NamedTuple):
    head: ObjectHead
    scale: ObjectScale
    threshold: float
    facts: dict[str, Any]
    patches: ExamplePatches


def _area_marked(image: MarkedImage) -> float:
    sides = [np.subtract(*bounds_of([rings]).reshape(2, 2)) for rings in image.regions]
    return float(np.prod(sides, axis=1).mean() if sides else math.prod(image.size))


def _scale_for(examples: ObjectSet, microns: Sequence[float | None], patch: int) -> tuple[ObjectScale, float]:
    """The scale, and the usual object's side in cells. Points show their size only by their distances."""
    from scipy.spatial import KDTree

    known = [each for each in microns if each]
    usual_microns = float(np.median(known)) if known else None
    factors = [each / usual_microns if each and usual_microns else 1 for each in microns]
    boxes = [image.boxes() * factor for image, factor in zip(examples.marked, factors, strict=True)]
    sides = np.concatenate([each[:, 2:] - each[:, :2] for each in boxes])
    labels = np.array([each.label for image in examples.marked for each in image.objects])
    if (is_sized := sides.min(1) > 0).any():
        sizes = np.sqrt(sides.prod(1))
        usual = float(np.median(sizes[is_sized]))
        smallest = min(np.median(sizes[is_sized & (labels == name)]) for name in set(labels[is_sized]))
        size = math.sqrt(usual * smallest)
        largest = float(np.quantile(sides[is_sized].max(1), 0.98))
    else:
        points = [np.unique(centres_of(each), axis=0) for each in boxes]
        gaps = [KDTree(each).query(each, [2])[0][:, 0] for each in points if len(each) > 1]
        size = _SPAN / _TILE * math.sqrt(np.median(list(map(_area_marked, examples.marked))))
        if gaps:
            size = min(size, *np.quantile(np.concatenate(gaps), [0.1, 0.5]) * [2, 1])
        usual = largest = size
    span = _SPAN_OF_OUTLINES if examples.detail == Detail.OUTLINE else _SPAN
    density = min(span / size, _MOST_PATCHES_FOR_A_PIXEL)
    overlap = int(np.clip(math.ceil(1.25 * largest * density), *_OVERLAPS))
    scale = ObjectScale(density * patch, max(_TILE, 3 * overlap) * patch, overlap * patch, usual_microns)
    return scale, CELLS * density * usual


def _clusters(boxes: np.ndarray, size: float) -> list[Rings]:
    """A frame around each group of marks that lie near each other."""
    from scipy.sparse import coo_array, csgraph
    from scipy.spatial import KDTree

    pairs = KDTree(centres_of(boxes)).query_pairs(_CLUSTER * size, output_type="ndarray")
    links = coo_array((np.ones(len(pairs)), tuple(pairs.T)), (len(boxes), len(boxes)))
    count, groups = csgraph.connected_components(links)
    parts = (boxes[groups == each] for each in range(count))
    return [[corners(*each[:, :2].min(0) - size / 2, *each[:, 2:].max(0) + size / 2)] for each in parts]


def _examples(
    examples: ObjectSet, scale: ObjectScale, microns: Sequence[float | None], usual_pixels: float
) -> tuple[list[Example], str]:
    """Each with its folds, and what those hold out. With too few images, it is quarters of each."""
    places = {name: at for at, name in enumerate(examples.names)}
    classes = [np.array([places[each.label] for each in image.objects], int) for image in examples.marked]
    present = np.array([np.bincount(each, minlength=len(places)) > 0 for each in classes])
    units = units_of(examples.images.groups.codes, np.full(len(classes), -1))
    if len(set(units[present.any(1)])) < FOLDS:
        units = np.arange(len(classes))
    are_whole = len(set(units[present.any(1)])) >= FOLDS
    folds = assign_folds(rarest_of(present), units, FOLDS).tolist()
    found = []
    framed = 0
    for image, own, fold, size in zip(examples.marked, classes, folds, microns, strict=True):
        found.append(example := Example(image, own, scale.zoom_for(size), fold))
        is_huge = math.prod(image.size) * example.zoom**2 > _HUGE * scale.tile**2
        if is_huge and image.is_from_a_viewer and image.objects and not image.regions:
            image.regions = _clusters(example.boxes, usual_pixels / example.zoom)
            framed += 1
        if not are_whole and image.objects:
            x, y = np.median(centres_of(example.boxes), axis=0) - 0.5
            example.splits = x, y
    if framed:
        log.info(
            f"In {counted(framed, 'large image')}, only the places around the marks count as marked. To "
            "choose them, draw shapes of the class Region*, and mark every object within those."
        )
    return found, "images" if are_whole else "quarters of images"


def _held_out(fitter: Fitter, views: Views, embedder: Embedder) -> HeldOut:
    """A pair counts where its marked object lies, so that none is parted by the edge of a fold or a core."""
    head = fitter.head
    device = embedder.hardware.device
    parts = []
    for fold, network in enumerate(head.networks):
        classifier = fitter.classifier(fold).to(device)
        for tile, view in zip(views.tiles, views.views, strict=False):
            if not (view.folds == fold).any():
                continue
            with torch.no_grad(), autocast(embedder.hardware):
                inputs = (each[None].to(device, torch.float32) for each in (view.pixels, view.grid))
                planes = planes_of([network], classifier, *inputs)[0].cpu()
            found = confident_detections(planes, head.usual_size, THRESHOLDS[0])
            cell = np.subtract(tile.box[2:], tile.box[:2]) / view.folds.shape[::-1]
            is_ours, is_own = (
                (folds_at(view, each) == fold).numpy()
                & are_within(each[:, :2].numpy() * cell + tile.box[:2], tile.core)
                for each in (found, view.objects)
            )
            paired = partners(found.numpy(), view.objects.numpy(), float(head.usual_size))
            is_ours[paired >= 0] = is_own[paired[paired >= 0]]
            files = [np.full(each.sum(), tile.file) for each in (is_ours, is_own)]
            parts.append(
                (
                    found.numpy()[is_ours],
                    paired[is_ours] >= 0,
                    files[0],
                    view.objects.numpy()[is_own, 4],
                    files[1],
                )
            )
    return HeldOut(*map(np.concatenate, zip(*parts, strict=True)))


def fit_objects(
    source: ObjectSet, microns: Sequence[float | None], embedder: Embedder, progress: ProgressBar
) -> ObjectFit:
    """`microns` has the width of each example's pixels, where its file states that."""
    if (count := sum(len(image.objects) for image in source.marked)) < FOLDS:
        raise UserError(
            f"The examples mark {counted(count, 'object')} on their images. Mark {FOLDS} or more. "
            "To take their folders as classes, give --task classes."
        )
    model = embedder.model
    scale, usual_size = _scale_for(source, microns, model.patch_size)
    examples, held_out_by = _examples(source, scale, microns, usual_size / CELLS * model.patch_size)
    views = Views(source, examples, scale, embedder)
    skipped = views.read(progress)
    grids = [view.grid for view in views.views[: len(views.tiles)]]
    patches = ExamplePatches.of(grids, model.width)
    size = sum(grid.shape[0] * grid.shape[1] for grid in grids)
    steps = round(STEPS * math.sqrt(max(size / _PATCHES_FOR_STEPS, 1)))
    fitter = Fitter(views.views, len(source.names), FOLDS, usual_size)
    further = round(_SHARE_ON_ALL * steps)
    with progress("Learning", FOLDS * (steps + further)) as advance:
        for fold in range(FOLDS):
            fitter.fit_network(fold, fold, steps, embedder.hardware, advance)
        held_out = _held_out(fitter, views, embedder)
        for number in range(FOLDS):
            fitter.fit_network(number, NO_FOLD, further, embedder.hardware, advance)
    threshold = held_out.best_threshold()
    fitter.head.classifier = fitter.classifier()
    facts: dict[str, Any] = {
        "examples": len({tile.file for tile in views.tiles}),
        "skipped_examples": skipped,
    }
    facts |= {"held_out_by": held_out_by} | held_out.facts(threshold, source.names)
    head = fitter.head.to(embedder.hardware.device).eval()
    return ObjectFit(head, scale, round(_SURER * threshold, 2), facts, patches)
