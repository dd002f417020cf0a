"""Which rows are references, which are queries, and which pairs may not meet."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch

from dinocli.data.decode.dicom import comparable, key_file
from dinocli.data.image_set import Column, ImageSet, Indices
from dinocli.data.label_values import are_numbers, numbers_of, why_not_classes
from dinocli.data.loader import fixed_sample
from dinocli.data.names import TRAIN, query_role, refuse_typos, role_of, rows_of
from dinocli.embedding.copies import find_copies, say_of_copies
from dinocli.embedding.embedder import Vectors
from dinocli.embedding.embeddings import SAME_PICTURE_COSINE, Barrier, Embedded, Labelled, Selection
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.evaluation.intervals import independent_units
from dinocli.files import real_paths
from dinocli.options import Advance

LEAVE_ONE_OUT = "leave-one-out"


def labelled_rows(items: Labelled, name: str) -> Indices:
    rows = np.flatnonzero(items.labels.codes >= 0)
    if not len(rows):
        raise UserError(
            f"{name} has no labels. Put each class in a folder of its own, or give a .csv table. If its "
            "labels are not in a column named `label`, name their column with --label-column."
        )
    refuse_typos(items.splits, name)
    classes = items.labels.counts()
    named_so = [label for label in classes if role_of(label)]
    if len(set(map(role_of, named_so))) > 1:
        raise UserError(
            f"The classes of {name} would include {abbreviate(named_so)}, which name splits. Give each "
            "split a "
            "folder for each class, or give a table with `label` and `split` columns."
        )
    return rows


def refuse_two_labels(items: Labelled, name: str) -> None:
    """Either could be the right one. In joined embedding files, one path may stand for two pictures."""
    first: dict[str, int] = {}
    rows = np.flatnonzero(items.labels.codes >= 0).tolist()
    for row, path in zip(rows, real_paths(map(items.name, rows)), strict=True):
        other = first.setdefault(path, row)
        if items.labels.codes[other] != items.labels.codes[row] and (
            isinstance(items, ImageSet) or _is_same_picture(items.vectors[row], items.vectors[other])
        ):
            raise UserError(
                f"{name} lists {items.name(row)} as both `{items.labels[other]}` and `{items.labels[row]}`. "
                "Give each image one row. For several tags, write them in one cell, as in crack|rust."
            )


def _is_same_picture(one: Vectors, other: Vectors) -> bool:
    return bool(np.vdot(one, other) >= SAME_PICTURE_COSINE * np.linalg.norm(one) * np.linalg.norm(other))


def rows_in_role(items: Labelled, name: str, as_queries: bool) -> Indices:
    """The labelled rows: of the split that suits the role if the set has both, or else all."""
    rows = labelled_rows(items, name)
    splits = items.splits.take(rows)
    held_out = query_role(splits)
    if held_out is None or not len(rows_of(splits, TRAIN)):
        return rows
    return rows[rows_of(splits, held_out if as_queries else TRAIN)]


def check_references(labels: Column, name: str) -> None:
    if len(classes := labels.counts()) == 1:
        raise UserError(
            f"{name}: the labelled images have one class, {abbreviate(classes)}, so any model would name it "
            "every time. Give two classes at least, each in a folder of its own or named in a table. "
            "To find defects from normal images alone, use dino anomalies."
        )


_IS_REGRESSION = {"classes": False, "numbers": True}


def is_regression(labels: Column, task: str | None, name: str) -> bool:
    """Whether the labels are scored as numbers. Without a `task`, that follows from the labels."""
    if task is not None and task not in _IS_REGRESSION:
        raise UserError(f"Features are scored on {' or '.join(_IS_REGRESSION)}, and not on {task}.")
    if task is None and not are_numbers(labels) and (reason := why_not_classes(labels)):
        raise UserError(
            f"{name}: {reason}, and features are scored on one label at a time. Give each tag a column of 0 "
            "and 1, and name one with --label-column. dino predict takes all the tags together."
        )
    regression = are_numbers(labels) if task is None else _IS_REGRESSION[task]
    if regression:
        numbers_of(labels, name)  # refuses a label that is no number, before any slow work
    return regression


def single_set_rows(items: Labelled, name: str) -> tuple[Indices, Indices, str]:
    """References, queries, and how they were chosen."""
    references = rows_in_role(items, name, False)
    queries = rows_in_role(items, name, True)
    if not np.array_equal(references, queries):
        check_references(items.labels.take(references), name)
        return references, queries, f"{TRAIN} against {items.splits[int(queries[0])]}"
    splits = items.splits.take(references).counts()
    if len({role_of(split) or split for split in splits}) > 1:
        raise UserError(
            f"{name} has the splits {abbreviate(sorted(splits), 5)}. Name one {TRAIN}, and one val or test."
        )
    if len(references) < 2:
        raise UserError(f"{name} has one labelled image, so there is nothing to compare it with.")
    check_references(items.labels.take(references), name)
    return references, queries, LEAVE_ONE_OUT


def sampled_sides(images: ImageSet, sides: Iterable[Indices], most: int | None) -> ImageSet:
    """The references and the queries, with no more than `most` of each."""
    return images.take(np.union1d(*(rows[fixed_sample(len(rows), most or len(rows))] for rows in sides)))


@dataclass(frozen=True)
class EvalSplit:
    references: Selection
    queries: Selection
    description: str
    classes: list[str]  # of both sides, sorted
    barriers: list[Barrier]
    shared_files: int
    unknown_classes: list[str]
    copies: Barrier  # a code for each picture that occurs more than once, or -1
    is_regression: bool = False  # the labels are numbers

    @property
    def query_units(self) -> Indices | None:
        """Queries with one code are not independent. None if all are."""
        return independent_units(self.queries.groups.codes, self.copies[0])

    @property
    def reference_classes(self) -> Indices:
        return self.references.labels.recoded(self.classes)

    @property
    def query_classes(self) -> Indices:
        return self.queries.labels.recoded(self.classes)


def same_files(references: Selection, queries: Selection) -> Barrier:
    """One code for each file that is among the queries."""
    known: dict[str, int] = {}
    of_queries = np.array([known.setdefault(path, at) for at, path in enumerate(real_paths(queries.paths()))])
    of_references = np.array([known.get(path, -1) for path in real_paths(references.paths())])
    if references.source.places or queries.source.places:
        return of_queries, of_references
    # Two embedding files made in different folders may use one relative path for different pictures.
    for at in np.flatnonzero(of_references >= 0).tolist():
        if not _is_same_picture(references.vectors(at), queries.vectors(of_references[at])):
            of_references[at] = -1
    return of_queries, of_references


def make_split(
    references: Selection, queries: Selection, description: str, regression: bool = False
) -> EvalSplit:
    widths = references.source.vectors.shape[1:], queries.source.vectors.shape[1:]
    if len(widths[0]) != 1 or len(widths[1]) != 1:
        raise UserError("Scoring needs one vector for each image. Embed it without --pool patches.")
    if widths[0] != widths[1]:
        raise UserError(
            f"The references are {widths[0][0]} wide and the queries {widths[1][0]}. Embed both alike."
        )
    of_queries, of_references = files = same_files(references, queries)
    shared = int(np.isin(of_queries, of_references).sum())
    barriers = [files] if shared else []
    if references.source is not queries.source and not comparable(references.groups, queries.groups):
        raise UserError(
            "The two sets name their DICOM patients differently, so one who is in both would go unseen. "
            f"Embed both again as one user on one machine, or with the same {key_file()}."
        )
    if queries.groups.used:
        barriers.append(
            (queries.groups.recoded(queries.groups.names), references.groups.recoded(queries.groups.names))
        )
    known = set(references.labels.counts())
    asked = set(queries.labels.counts())
    if not known & asked and not regression:
        raise UserError(
            f"The references ({abbreviate(sorted(known))}) and the queries ({abbreviate(sorted(asked))}) "
            "share no class. "
            "Classes are matched by name."
        )
    check_references(references.labels, "Among the images that could be read")
    if description == LEAVE_ONE_OUT:
        shared = 0
    none = np.full(len(queries), -1), np.full(len(references), -1)
    unknown = [] if regression else sorted(asked - known)
    classes = sorted(known | asked)
    return EvalSplit(references, queries, description, classes, barriers, shared, unknown, none, regression)


def copies_in(split: EvalSplit, device: torch.device, advance: Advance = lambda _: None) -> Barrier:
    """Find the barrier that `with_copies` takes. `advance` counts up to twice the queries."""
    queries = split.queries
    references = split.references
    sides = [queries] if split.description == LEAVE_ONE_OUT else [queries, references]
    # If two files use one path for different pictures, what lies there now may be either.
    is_clear = queries.source is references.source or bool(queries.source.origin and references.source.origin)
    is_clear = is_clear or len({*queries.names()} & {*references.names()}) <= split.shared_files
    codes = find_copies(sides, device, advance, reads_pixels=is_clear).codes
    codes = np.where(np.bincount(codes)[codes] > 1, codes, -1)
    return codes[: len(queries)], codes[-len(references) :]


def with_copies(split: EvalSplit, copies: Barrier, says: bool = True) -> EvalSplit:
    """The split, with no votes between copies. It is refused if then no query could be right."""
    if says and not split.shared_files:
        say_of_copies(copies[0] if split.description == LEAVE_ONE_OUT else np.concatenate(copies))
    barriers = [*split.barriers, copies] if (copies[0] >= 0).any() else split.barriers
    references = split.reference_classes
    queries = split.query_classes
    for query in range(len(queries)):
        is_voter = (references == queries[query]) | split.is_regression
        for of_queries, of_references in barriers:
            is_voter &= (of_references != of_queries[query]) | (of_references < 0)
        if is_voter.any():
            return replace(split, barriers=barriers, copies=copies)
    raise UserError(
        "No query has a reference of its own class outside its group and its copies, so any model would "
        "score 0. A class needs images of two patients, slides or other groups. If the groups are wrong, "
        "name another column with --group-column; that of the paths makes each file its own."
    )


def single_set_split(embedded: Embedded, name: str, regression: bool = False) -> EvalSplit:
    references, queries, description = single_set_rows(embedded, name)
    return make_split(Selection(embedded, references), Selection(embedded, queries), description, regression)


def warn_of_rows_left_out(items: Labelled, used: Indices, name: str) -> None:
    if len(unlabelled := np.flatnonzero(items.labels.codes < 0)):
        parts = abbreviate(
            f"{split} {count:,}" for split, count in items.splits.take(unlabelled).counts().items()
        )
        where = f" ({parts})" if parts else ""
        log.warning(f"Left out {counted(len(unlabelled), 'image')} of {name} with no label{where}.")
    rest = items.splits.take(np.setdiff1d(np.flatnonzero(items.labels.codes >= 0), used))
    odd = {f"the split `{split}`": count for split, count in rest.counts().items() if not role_of(split)}
    for place, count in (odd | {"no split": int((rest.codes < 0).sum())}).items():
        if count:
            log.warning(f"Left out {counted(count, 'labelled image')} of {name} in {place}.")


def warn_of_the_sets(split: EvalSplit) -> None:
    if split.unknown_classes:
        count = int(np.isin(split.query_classes, split.reference_classes, invert=True).sum())
        log.warning(
            f"The references lack the class of {counted(count, 'query', 'queries')} "
            f"({abbreviate(split.unknown_classes)}). They count as wrong."
        )
    if split.shared_files:
        log.warning(
            f"The same file is in both sets for {counted(split.shared_files, 'query', 'queries')}. "
            f"No file is scored against itself."
        )


def warn_unless_above_guessing(model: str, top1: float, largest_class: float) -> None:
    if top1 <= largest_class:
        log.warning(
            f"{model} scores {top1:.1f}, no better than always naming the largest class "
            f"({largest_class:.1f})."
        )
