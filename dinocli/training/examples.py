"""`data.examples`: labelled images that join the training images, less a share that is held out."""

from collections.abc import Mapping

import numpy as np

from dinocli.data.annotations.mask_layouts import find_labelled, is_mask_set
from dinocli.data.finding import places_among
from dinocli.data.image_set import Column, ImageSet, ImageSetBuilder, Indices
from dinocli.data.label_values import why_not_classes
from dinocli.data.labels_file import newest_download
from dinocli.data.loader import fixed_sample
from dinocli.data.seen_examples import as_record, digests_of, seen_in_training_by
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.evaluation.splits import check_references, refuse_two_labels, rows_in_role
from dinocli.heads.calibration import FEWEST_TO_CALIBRATE
from dinocli.heads.probe import assign_folds, units_of
from dinocli.options import Columns

_MOST_SHARE_OF_THE_BANK = 0.75


def find_examples(source: str, columns: Columns) -> ImageSet:
    """The rows that `predict` would take as examples, in its order."""
    if is_mask_set(source):
        raise UserError(f"{source} has masks, and training takes only examples of classes. Leave it out.")
    found = find_labelled(newest_download(source), columns)
    refuse_two_labels(found, source)
    rows = rows_in_role(found, source, as_queries=False)
    if reason := why_not_classes(found.labels.take(rows)):
        raise UserError(f"{source}: {reason}, and training takes only examples of classes. Leave it out.")
    check_references(found.labels.take(rows), source)
    return found.take(np.array(sorted(rows.tolist(), key=found.name)))


def refuse_overlap(
    labelled: ImageSet, source: str, examples: ImageSet | None, origin: Mapping[str, str]
) -> None:
    """No scored image may be an example of this run, or of the model that it starts or learns from."""
    seen_in_training = seen_in_training_by(origin, as_record(digests_of(examples) if examples else ()))
    if not seen_in_training or labelled.masks:
        return
    queries = labelled.take(rows_in_role(labelled, source, as_queries=True))
    groups = list(examples.groups.counts()) if examples else []
    for found, what in (
        (
            np.array([digest in seen_in_training for digest in digests_of(queries)]),
            "examples that the model learns from",
        ),
        (queries.groups.recoded(groups) >= 0, "in the same group as an example"),
    ):
        if found.any():
            names = abbreviate(dict.fromkeys(map(queries.path, np.flatnonzero(found).tolist())))
            raise UserError(
                f"Of the images that {source} would score, {int(found.sum()):,} are {what} ({names}), so the "
                "score would be too high. Keep data.eval apart from data.examples, or leave it out."
            )


def held_out_of(examples: ImageSet) -> Indices:
    """A fifth of each class, in whole groups, unless that is too few to tell anything."""
    labels = examples.labels.codes.astype(np.int64)
    digests = Column.of(digests_of(examples))
    is_held = assign_folds(labels, units_of(examples.groups.codes, digests.codes.astype(np.int64))) == 0
    is_held &= np.isin(labels, labels[~is_held])
    rows = np.flatnonzero(is_held)
    return rows if len(rows) >= FEWEST_TO_CALIBRATE else rows[:0]


def with_examples(images: ImageSet, examples: ImageSet, holds_out: bool) -> ImageSet:
    """One set, in which only the examples that are trained on have a label."""
    held = held_out_of(examples) if holds_out else np.empty(0, np.int64)
    kept = np.setdiff1d(np.arange(len(examples)), held)
    why = (
        f"{len(held):,} more are held out, so that predict can say how good it is"
        if len(held)
        else "None is held out, so predict will need other examples to say how good it is"
    )
    log.info(f"Training on the labels of {counted(len(kept), 'example')}. {why}.")
    joined = ImageSetBuilder()
    labels = set(kept.tolist())
    for part, rows in (
        (images, np.flatnonzero(places_among(images, examples) < 0).tolist()),
        (examples, range(len(examples))),
    ):
        for row in rows:
            label = part.labels[row] if part is examples and row in labels else None
            member = int(part.members[row])
            joined.add(part.path(row), label, None, part.groups[row], part.containers[row], member)
    return joined.build()


def examples_among(count: int, examples: int, others: int) -> int:
    """How many of `count` places go to examples. They come first, but leave room for other images."""
    return min(examples, max(int(_MOST_SHARE_OF_THE_BANK * count), count - others))


def rows_to_use(classes: Indices, count: int) -> Indices:
    """A sample that takes the examples first, and evenly by class. `classes` is -1 for the other images."""
    examples = np.flatnonzero(classes >= 0)
    others = np.flatnonzero(classes < 0)
    places = np.empty(len(examples))  # in a shuffled order of each class
    for code in np.unique(classes[examples]):
        own = classes[examples] == code
        places[own] = np.random.default_rng(0).permutation(int(own.sum()))
    examples = examples[places.argsort(kind="stable")[: examples_among(count, len(examples), len(others))]]
    return np.union1d(examples, others[fixed_sample(len(others), count - len(examples))])


def rows_of_round(classes: Indices, count: int, number: int) -> Indices:
    """The next `count` images of one fixed shuffle, which starts again once all have had their turn."""
    examples = np.flatnonzero(classes >= 0)
    others = np.flatnonzero(classes < 0)
    room = examples_among(count, len(examples), len(others))
    turns = [
        np.random.default_rng(0).permutation(rows)[(number * size + np.arange(size)) % len(rows)]
        for rows, size in ((examples, room), (others, count - room))
        if size
    ]
    return np.sort(np.concatenate(turns))


def rounds_to_use_all(images: int, examples: int, count: int) -> int:
    """How many rounds `rows_of_round` needs to give every image, of which some are examples, a turn."""
    others = images - examples
    room = examples_among(count, examples, others)
    return max(-(-total // size) for total, size in ((examples, room), (others, count - room)) if size)


def with_examples_repeated(classes: Indices, share: float) -> Indices:
    """The rows of one pass, in which the examples come often enough to fill this share of the batches."""
    examples = np.flatnonzero(classes >= 0)
    repeats = round(share / (1 - share) * (len(classes) - len(examples)) / max(len(examples), 1))
    return np.concatenate([np.arange(len(classes)), examples.repeat(max(repeats - 1, 0))])
