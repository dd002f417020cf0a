"""The features that a task on whole images learns from: its examples, and some unlabelled images."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dinocli.data.decode.decoding import BadFiles
from dinocli.data.image_set import Column, ImageSet, Indices, InMemory, file_and_box
from dinocli.data.loader import fixed_sample
from dinocli.data.names import is_clutter
from dinocli.data.seen_examples import seen_in_training_by
from dinocli.data.tiles import into_tiles
from dinocli.embedding.cache import FeatureCache
from dinocli.embedding.copies import find_copies, say_of_copies
from dinocli.embedding.embeddings import Embedded, Labelled, Selection, was_seen_in_training
from dinocli.errors import UserError, abbreviate, log
from dinocli.evaluation.splits import rows_in_role
from dinocli.files import real_paths
from dinocli.heads.linear import MOST_EXAMPLES, TrainingSet
from dinocli.options import Advance, ProgressBar

_KEPT_OF_A_CLASS = 20
_MOST_CLASSES_KEPT = 5000  # labels with more values are numbers, of which no one is needed
_LIKE_SIDES = 1.25


def _embedded(
    items: Labelled,
    rows: Indices,
    cache: FeatureCache | None,
    progress: ProgressBar,
    bad_files: BadFiles | None,
) -> Selection:
    if isinstance(items, Embedded):
        return Selection(items, rows)
    assert cache is not None
    with progress("Embedding", len(rows)) as advance:
        embedded = cache.embed_all(items.take(rows), advance, bad_files)
    return Selection(embedded, np.arange(len(embedded)))


def example_rows(labels: Column, rows: Indices) -> Indices:
    """The rows to learn from: all up to a limit, and beyond it a sample with some of each small class."""
    if len(rows) <= MOST_EXAMPLES:
        return rows
    codes = labels.codes[rows]
    kept = fixed_sample(len(rows), MOST_EXAMPLES)
    if len(present := np.unique(codes)) <= _MOST_CLASSES_KEPT:
        firsts = [np.flatnonzero(codes == code)[:_KEPT_OF_A_CLASS] for code in present]
        kept = np.union1d(kept, np.concatenate(firsts))
    log.info(f"Learning from a fixed sample of {len(kept):,} of the {len(rows):,} examples.")
    return rows[kept]


def examples_of(
    labelled: Labelled, source: str, cache: FeatureCache | None, progress: ProgressBar
) -> Selection:
    rows = rows_in_role(labelled, source, as_queries=False)
    if len(rows) < len(labelled):
        log.info(f"Of {source}, only the {len(rows):,} with a label, and in no held-out split, are examples.")
    # By name, so that the order of a table's rows changes neither the folds nor the threshold.
    rows = np.array(sorted(rows.tolist(), key=labelled.name))
    if cache and isinstance(labelled, ImageSet):
        labelled = into_tiles(labelled.take(rows), cache.embedder.decoding, keeps_small=True)
        rows = np.arange(len(labelled))
    return _embedded(labelled, example_rows(labelled.labels, rows), cache, progress, None)


def rows_named(items: Labelled, names: list[str]) -> dict[int, int]:
    """Map each row that is one of these files, under any spelling, to its place among the names."""
    places = {} if isinstance(items, InMemory) else {path: at for at, path in enumerate(real_paths(names))}
    found = map(places.get, real_paths(map(items.name, range(len(items) if places else 0))))
    return {row: place for row, place in enumerate(found) if place is not None}


def _check_tile_size(items: Labelled, labelled: list[str]) -> None:
    """Labels on tiles of one size say nothing of the same file whole, or in other tiles."""
    tiles = [(file, box[2] - box[0]) for file, box in map(file_and_box, labelled) if box]
    if not tiles or isinstance(items, InMemory):
        return
    file, side = tiles[0]
    if any(own != side for name, own in tiles if name == file):
        return  # they were drawn by hand
    for name, box in map(file_and_box, map(items.name, range(len(items)))):
        if os.path.basename(name) == os.path.basename(file) and len({*real_paths([name, file])}) == 1:
            if box and 1 / _LIKE_SIDES <= (box[2] - box[0]) / side <= _LIKE_SIDES:
                return
            raise UserError(
                f"The examples are tiles of {side} px, and {name} would be taken "
                f"{f'in tiles of {box[2] - box[0]}' if box else 'whole'}. Give the --tile options that "
                f"they were picked with, such as --tile {side}."
            )


def unlabelled_of(
    items: Labelled,
    labelled: list[str],
    cache: FeatureCache | None,
    progress: ProgressBar,
    most: int,
    bad_files: BadFiles | None = None,
) -> Selection:
    """A fixed sample, less the labelled ones. So each round of labelling finds its features in the cache."""
    _check_tile_size(items, labelled)
    rows = np.setdiff1d(fixed_sample(len(items), most), np.array([*rows_named(items, labelled)], np.int64))
    return _embedded(items, rows, cache, progress, bad_files)


def joined(examples: Selection, unlabelled: Selection | None) -> Tensor:
    if not unlabelled:
        return torch.from_numpy(examples.vectors())
    check_widths(examples.source.vectors.shape[1], unlabelled.source.vectors.shape[1])
    return torch.from_numpy(np.concatenate([examples.vectors(), unlabelled.vectors()]))


def check_widths(of_examples: int, of_images: int) -> None:
    if of_examples != of_images:
        raise UserError(f"The examples are {of_examples} wide and the images {of_images}. Embed alike.")


def _share_of_known_groups(examples: Selection, images: Selection) -> float:
    """A file is the group of its tiles, and may be spelled in two ways."""
    known = set(real_paths(examples.groups.counts()))
    counts = images.groups.counts()
    pairs = zip(real_paths(counts), counts.values(), strict=True)
    return sum(count for name, count in pairs if name in known) / len(images)


def training_set(
    examples: Selection,
    unlabelled: Selection | None,
    for_others: bool,
    device: torch.device,
    advance: Advance,
) -> TrainingSet:
    """Its test stands for the unlabelled images, unless the head is also `for_others`, of new groups."""
    source = examples.source
    narrow = Selection(replace(source, vectors=source.vectors[:, : source.width]), examples.rows)
    copies = find_copies([narrow], device).codes
    say_of_copies(copies)
    seen_in_training = was_seen_in_training(source, examples.rows, seen_in_training_by(source.made_with))
    groups = examples.groups.codes.astype(np.int64)
    # Groups are held out only if the images are of other groups, or the test would be too hard.
    if unlabelled and not for_others and _share_of_known_groups(examples, unlabelled) > 0.5:
        groups = np.full_like(groups, -1)
    return TrainingSet(joined(examples, unlabelled), source.width, groups, copies, seen_in_training, advance)


def warn_of_empty_classes(source: str, examples: Selection) -> None:
    """A folder without images, beside those of the classes."""
    classes = examples.labels.counts()
    first = Path(next(examples.paths())).parent
    if os.path.isdir(source) and first.name in classes and first != Path(source):
        folders = (
            each.name for each in first.parent.iterdir() if each.is_dir() and not is_clutter(each.name)
        )
        if empty := sorted(set(folders) - classes.keys()):
            log.warning(f"{source} has no example of {abbreviate(empty)}, so no image will get that label.")
