"""From a folder or a file of annotations to an `ImageSet`, with masks or with a label for each image."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from dinocli.data.annotations.mask_pairs import Paired, paired_masks
from dinocli.data.annotations.matching import (
    MOST_WITHOUT_MARKS,
    AnnotationFile,
    Matched,
    Tree,
    match,
    say_what_was_read,
)
from dinocli.data.annotations.outlines import names_no_object
from dinocli.data.annotations.records import BoundingBox, Marks, Point, Tag
from dinocli.data.finding import find_images, say_how_understood
from dinocli.data.image_set import Column, ImageSet, ImageSetBuilder, Indices
from dinocli.data.names import TRAIN, cleaned, original_of, query_role, rows_of, with_recordings
from dinocli.data.stacks import file_and_frame
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.options import Columns

_FOR_FOLDERS = "To take the folders as classes, give --task classes, or a table of labels."


def _marks_places(files: Iterable[AnnotationFile]) -> bool:
    return any(each.shape and each.shape != Tag() for file in files for each in file.annotations())


def _has_masks(tree: Tree) -> bool:
    paired = paired_masks(tree)
    return bool(paired.masks or paired.lacking) or _marks_places(tree.annotation_files())


def is_mask_set(source: str) -> bool:
    """Whether it marks places in its images, by masks or by shapes of any kind."""
    return _has_masks(Tree(source))


def _refuse_unpaired(paired: Paired) -> None:
    if paired.lacking:
        raise UserError(
            f"There is no mask for {counted(len(paired.lacking), 'image')} ({abbreviate(paired.lacking)}). "
            "Give each a PNG of the same stem, all 0 if nothing is marked, or move the image away."
            + (f" These masks match no image: {abbreviate(paired.spare)}." if paired.spare else "")
        )
    if paired.spare:
        raise UserError(
            f"{counted(len(paired.spare), 'mask matches', 'masks match')} no image "
            f"({abbreviate(paired.spare)}). Put the images there, or move those masks away."
        )


def refuse_boxes_and_points(marks: Iterable[Marks]) -> None:
    """They say where an object is, but not which pixels are its own."""
    for own in {id(each.annotations): each for each in marks}.values():
        for each in own.annotations:
            if isinstance(each.shape, BoundingBox | Point) and not names_no_object(each.label):
                kind = "point" if isinstance(each.shape, Point) else "box"
                raise UserError(
                    f"{own.file} has a {kind} without an outline, and masks need outlines. Draw polygons, or "
                    f"paint with a brush. dino predict --task objects learns from it as it is. {_FOR_FOLDERS}"
                )


def _without_tags(matched: Matched) -> Matched:
    kept = {}
    tags = 0
    for marks in matched.marks.values():
        if id(marks.annotations) in kept:
            continue
        kept[id(marks.annotations)] = tuple(each for each in marks.annotations if each.shape != Tag())
        tags += len(marks.annotations) - len(kept[id(marks.annotations)])
    if tags:
        log.info(f"Passed over {counted(tags, 'label')} of whole images, which mark no place.")
    rows = {
        row: marks._replace(annotations=kept[id(marks.annotations)]) for row, marks in matched.marks.items()
    }
    return Matched(rows, matched.bare)


def _search(tree: Tree) -> tuple[Matched, Paired]:
    """Masks come first, since a set that has both most often drew them from its outlines."""
    paired = paired_masks(tree)
    files = list(tree.annotation_files())
    # COCO repeats the outlines of people in a file of their own.
    used = (
        [] if paired.masks else [each for each in files if "person_keypoints" not in each.path.name] or files
    )
    if others := sorted({each.path for each in files} - {each.path for each in used}):
        log.info(f"Passed over {abbreviate(others)}, since other files annotate those images.")
    if not used:
        _refuse_unpaired(paired)
        matched = paired.matched()
        count = len({path for marks in matched.marks.values() for path in marks.files})
        log.info(f"Read {counted(count, 'mask')} of {counted(len(matched.marks), 'image')}.")
        return matched, paired
    matched = _without_tags(match(tree, used))
    say_what_was_read(used, matched)
    return matched, paired


def _as_set(tree: Tree, matched: Matched, paired: Paired) -> ImageSet:
    images = ImageSetBuilder()
    rows = sorted(matched.marks, key=lambda row: (row[0].parts, row[1] or 0))
    for image, frame in rows:
        path = os.fspath(image)
        split = paired.splits.get(image) or tree.split_of(image, matched.marks[image, frame].file)
        if frame is None:
            images.add(path, None, split, original_of(image.name))
        else:
            images.add(f"{path}#{frame}", None, split, path, path, frame)
    return replace(images.build(), masks=tuple(matched.marks[row] for row in rows))


def find_marked_images(source: str, asked: ImageSet | None = None) -> ImageSet:
    """The images, with their splits and annotations. Those `asked` about are examples only if annotated."""
    tree = Tree(source)
    matched, paired = _search(tree)
    if not matched.marks:
        raise UserError(f"{source} has no masks, outlines, boxes or points to learn from.")
    bare = set(matched.bare)
    queries = {os.path.realpath(path) for path in asked.files()} if asked and bare else set()
    left_out = {image for image in bare if os.path.realpath(image) in queries}
    if len(bare) > MOST_WITHOUT_MARKS * len(matched.marks):
        left_out = bare
    if left_out:
        log.info(
            f"Left out {counted(len(left_out), 'image')} without a file of outlines, as not annotated yet."
        )
    matched.marks |= {(image, None): Marks() for image in bare - left_out}
    return with_recordings(_as_set(tree, matched, paired), source)


def find_mask_set(source: str, asked: ImageSet | None = None) -> ImageSet:
    images = find_marked_images(source, asked)
    refuse_boxes_and_points(images.masks or ())
    return images


def with_masks(images: ImageSet, source: str) -> ImageSet:
    """A stored list of a set's images, with their annotations again."""
    matched, _ = _search(Tree(source))
    rows = {(image, None): Marks() for image in matched.bare} | matched.marks
    known = {(os.path.realpath(image), frame): marks for (image, frame), marks in rows.items()}
    wanted = [(os.path.realpath(file), frame) for file, frame in map(file_and_frame, images.paths())]
    if missing := [row[0] for row in wanted if row not in known]:
        raise UserError(f"There is no mask for {counted(len(missing), 'image')} ({abbreviate(missing)}).")
    return replace(images, masks=tuple(known[row] for row in wanted))


def _tags_of(marks: Marks) -> Iterator[str]:
    return (each.label for each in marks.annotations if each.label)


def find_labelled(source: str, columns: Columns, task: str | None = None) -> ImageSet:
    """Images with a label each: from folders, a table, or a labelling tool's tags.

    A set that marks places is refused, unless a `task` says that its folders are meant.
    """
    tree = Tree(source)
    if _has_masks(tree):
        if not task:
            raise UserError(
                f"{source} is labelled by masks or shapes, which only knn-eval, predict and a run's "
                f"--eval-data take. {_FOR_FOLDERS}"
            )
        return find_images([source], columns)
    files = [file for file in tree.annotation_files() if any(each.shape for each in file.annotations())]
    if not files:
        return find_images([source], columns)
    say_what_was_read(files, matched := match(tree, files))
    images = _as_set(tree, matched, Paired())
    labels = Column.of("|".join(dict.fromkeys(_tags_of(marks))) for marks in images.masks or ())
    images = with_recordings(replace(images, labels=cleaned(labels, source, images.path), masks=None), source)
    say_how_understood(source, images.labels, images.splits, images.groups)
    return images


def one_side(images: ImageSet, as_queries: bool) -> ImageSet:
    return images.take(sides_of(images)[as_queries])


def sides_of(images: ImageSet) -> tuple[Indices, Indices]:
    """The rows of the examples and of the queries. Without both splits, each is all of them."""
    train = rows_of(images.splits, TRAIN)
    held_out = query_role(images.splits)
    if held_out and len(train):
        return train, rows_of(images.splits, held_out)
    return np.arange(len(images)), np.arange(len(images))
