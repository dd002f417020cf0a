"""Which rows are references, which are queries, and which pairs may not meet."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from dinocli.data.sources.image_set import Column, ImageSet, Indices
from dinocli.data.sources.splits import TRAIN, query_role, refuse_typos, role_of, rows_of
from dinocli.data.views.randomness import fixed_sample
from dinocli.errors import UserError, some
from dinocli.features.embedded import Embedded, Selection
from dinocli.features.search import Barrier

Labelled = ImageSet | Embedded
LEAVE_ONE_OUT = "leave-one-out"
_SAME_PICTURE_COSINE = 0.99


def labelled_rows(items: Labelled, name: str) -> Indices:
    rows = np.flatnonzero(items.labels.codes >= 0)
    if not len(rows):
        raise UserError(
            f"{name} has no labels. Put each class in a folder of its own, or give a .csv table with a "
            "`label` column. In a table, --label-column names another."
        )
    refuse_typos(items.splits, name)
    classes = items.labels.counts()
    named_so = [label for label in classes if role_of(label)]
    if len(set(map(role_of, named_so))) > 1:
        raise UserError(
            f"The classes of {name} would include {some(named_so)}, which name splits. Give each split a "
            "folder for each class, or give a table with `label` and `split` columns."
        )
    return rows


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
            f"{name}: the references have one class, {some(classes)}, so any model would name it every "
            "time. Scoring needs two classes at least, each in a folder of its own or named in a table. "
            "To find faulty images from sound ones alone, use dino anomalies."
        )


def single_set_rows(items: Labelled, name: str) -> tuple[Indices, Indices, str]:
    """References, queries, and how they were chosen."""
    references, queries = rows_in_role(items, name, False), rows_in_role(items, name, True)
    if not np.array_equal(references, queries):
        check_references(items.labels.take(references), name)
        return references, queries, f"{TRAIN} against {items.splits[int(queries[0])]}"
    splits = items.splits.take(references).counts()
    if len({role_of(split) or split for split in splits}) > 1:
        raise UserError(
            f"{name} has the splits {some(sorted(splits), 5)}. Name one {TRAIN}, and one val or test."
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

    @property
    def reference_classes(self) -> Indices:
        return self.references.labels.recoded(self.classes)

    @property
    def query_classes(self) -> Indices:
        return self.queries.labels.recoded(self.classes)


def same_files(references: Selection, queries: Selection) -> Barrier:
    """One code for each file that is among the queries."""
    known: dict[str, int] = {}
    of_queries = np.array(
        [known.setdefault(os.path.realpath(path), at) for at, path in enumerate(queries.paths())]
    )
    names = {os.path.basename(path) for path in (*known, *queries.paths())}
    of_references = np.array(
        [
            known.get(os.path.realpath(path), -1) if os.path.basename(path) in names else -1
            for path in references.paths()
        ]
    )
    if references.source.places or queries.source.places:
        return of_queries, of_references
    # Two embedding files made in different folders may use one relative path for different pictures.
    for at in np.flatnonzero(of_references >= 0).tolist():
        one, other = references.vectors(at).ravel(), queries.vectors(of_references[at]).ravel()
        if one @ other < _SAME_PICTURE_COSINE * np.linalg.norm(one) * np.linalg.norm(other):
            of_references[at] = -1
    return of_queries, of_references


def make_split(references: Selection, queries: Selection, description: str) -> EvalSplit:
    widths = references.source.vectors.shape[1:], queries.source.vectors.shape[1:]
    if len(widths[0]) != 1 or len(widths[1]) != 1:
        raise UserError("Scoring needs one vector for each image. Embed with --pool cls, mean or cls+mean.")
    if widths[0] != widths[1]:
        raise UserError(
            f"The references are {widths[0][0]} wide and the queries {widths[1][0]}. Embed both alike."
        )
    of_queries, of_references = files = same_files(references, queries)
    shared = int(np.isin(of_queries, of_references).sum())
    barriers = [files] if shared else []
    if queries.groups.used:
        barriers.append(
            (queries.groups.recoded(queries.groups.names), references.groups.recoded(queries.groups.names))
        )
    known, asked = set(references.labels.counts()), set(queries.labels.counts())
    if not known & asked:
        raise UserError(
            f"The references ({some(sorted(known))}) and the queries ({some(sorted(asked))}) share no class. "
            "Classes are matched by name."
        )
    check_references(references.labels, "Among the images that could be read")
    shared *= description != LEAVE_ONE_OUT
    return EvalSplit(
        references, queries, description, sorted(known | asked), barriers, shared, sorted(asked - known)
    )


def single_set_split(embedded: Embedded, name: str) -> EvalSplit:
    references, queries, description = single_set_rows(embedded, name)
    return make_split(Selection(embedded, references), Selection(embedded, queries), description)
