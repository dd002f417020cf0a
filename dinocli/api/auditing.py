"""`audit`: what is wrong with a set of images."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dinocli.api.arguments import (
    Models,
    check_different,
    deliver_rows,
    examples_named,
    model_names,
    open_rows,
    protect,
    written_to,
)
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.image_set import Column, ImageSet, Indices
from dinocli.data.label_values import why_not_classes
from dinocli.data.labels_file import has_no_labels, left_out_in
from dinocli.data.names import JUNK, TRAIN, role_of
from dinocli.embedding.cache import FeatureCache, feature_cache
from dinocli.embedding.copies import find_copies, true_copies
from dinocli.embedding.embeddings import Labelled, Selection, gathered
from dinocli.embedding.neighbors import copy_groups
from dinocli.embedding.rows import Row, every_row, holds_embeddings, rows_output, schema_of, write_rows
from dinocli.embedding.setup import embedder_for
from dinocli.embedding.sources import Images, ImagesArgument, PathLike
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.evaluation.comparing import open_labelled
from dinocli.evaluation.flaws import PixelFlaws, off_topic
from dinocli.files import DefaultName, Output
from dinocli.hardware import torch_settings_restored
from dinocli.heads.classes import is_suspect
from dinocli.options import Columns, Options
from dinocli.reports.labelling import Card, Page, Shortlist, open_page
from dinocli.tasks.classification import Classifier
from dinocli.tasks.example_features import example_rows, rows_named

COLUMNS = {
    "findings": str,
    "keep": bool,
    "copy_of": str,
    "label": str,
    "likelier_label": str,
} | dict.fromkeys(("closeness", "contrast", "sharpness", "off_topic", "label_doubt"), float)
_DROPPED = ("unreadable", "left out", JUNK, "blank", "copy", "copy across splits", "copy with another label")
_TO_LOOK_AT = ("near copy", "blurred", "off-topic", "wrong label")
_SECTIONS = {
    "blank": "Blank",
    "blurred": "Blurred",
    "off-topic": "Off-topic",
    "wrong label": "Labels that look wrong",
    "copy with another label": "Copies with different labels",
    "copy across splits": "Copies across splits",
    "copy": "Copies",
    "near copy": "Near copies, which are kept",
    "left out": "Left out by you",
}


@torch_settings_restored()
def audit(
    images: Images,
    model: Models = None,
    *,
    examples: PathLike | None = None,
    out: PathLike | None = None,
    keep: PathLike | None = None,
    page: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Finds unreadable, copied, blank, blurred, off-topic and mislabelled images, and returns a summary.

    Without `out`, the rows are in the summary as `rows`. `keep` is a table of the images to go on with.
    """
    given = ImagesArgument(images, {"max_bad_share": 1} | options)
    sources = examples_named(examples)
    chosen = given.options
    inputs = [*given.paths, *sources]
    if files := list(filter(holds_embeddings, inputs)):
        raise UserError(f"{files[0]} holds embeddings, and audit needs the images themselves.")
    if keep and (given.is_in_memory or Path(keep).suffix.lower() != ".csv"):
        raise UserError("--keep takes a name that ends in .csv, and lists files.")
    check_different(out=out, keep=keep)
    with ExitStack() as stack:
        file = stack.enter_context(open_rows("audit", out, overwrite, inputs))
        is_default = isinstance(keep, DefaultName)
        kept = stack.enter_context(
            rows_output("keep", Path(keep), overwrite, inputs, is_default) if keep else nullcontext()
        )
        page_file = stack.enter_context(open_page(page, overwrite, inputs, given.is_in_memory))
        items = given.images(for_labels=True)
        earlier = [open_labelled(each, Columns()) for each in sources if not has_no_labels(each, Columns())]
        protect([file, kept, page_file], [items, *earlier])
        embedder = embedder_for(chosen, model_names(model), [items])
        assert embedder is not None
        items = _with_labels_of(earlier, own := embedder.cut(items))
        cache = stack.enter_context(feature_cache(embedder, items))
        assert cache is not None
        found = _Findings(items, left_out_in(sources[0], Columns()) if sources else {}, cache, chosen)
        rows = deliver_rows(lambda _: found.rows(), schema_of(items, COLUMNS), items, out, file, chosen)
        if kept:
            found.write_kept(kept)
        summary = found.summary()
        if page_file:
            page_of = found.page(_in_words(summary), own, earlier, next(iter(sources), None))
            page_of.write(page_file, embedder.decoding, chosen.progress)
    log.info(_in_words(summary))
    summary |= written_to(file, kept, page_file) | {"keep": str(kept.path) if kept else None}
    return summary if rows is None else {"rows": rows, **summary}


def _with_labels_of(earlier: list[Labelled], items: ImageSet) -> ImageSet:
    if not earlier:
        return items
    (given,) = earlier
    if not (places := rows_named(items, list(map(given.name, range(len(given)))))):
        raise UserError("--examples names none of these images.")
    labels = (
        (given.labels[places[row]] if row in places else None) or items.labels[row]
        for row in range(len(items))
    )
    return replace(items, labels=Column.of(labels))


def _in_words(summary: dict[str, Any]) -> str:
    def listed(kinds: tuple[str, ...]) -> str:
        return ", ".join(f"{kind} {count:,}" for kind in kinds if (count := summary["findings"][kind]))

    dropped = listed(_DROPPED)
    doubted = listed(_TO_LOOK_AT)
    return (
        f"Keep {summary['kept']:,} of {counted(summary['images'], 'image')}."
        + (f" Leave out: {dropped}." if dropped else "")
        + (f" Kept, but worth a look: {doubted}." if doubted else "")
    )


def _figure(value: float) -> float | None:
    return None if math.isnan(value) else round(float(value), 4)


class _Findings:
    """Its arrays have a place for each image that could be read."""

    def __init__(
        self, items: ImageSet, left_out: dict[str, bool], cache: FeatureCache, options: Options
    ) -> None:
        embedder = cache.embedder
        read = list[Indices]()
        self._items = items
        self._bad_files = BadFiles(len(items), embedder.decoding)
        with options.progress("Embedding", len(items)) as advance:
            batches = (read.append(each[0]) or each for each in cache.stream(items, advance, self._bad_files))  # type: ignore[func-returns-value]
            embedded = gathered(
                embedder, items, batches, embedder.model.width if embedder.features.pool == "layers" else None
            )
        self._rows = np.concatenate(read)
        self._images = images = items.take(self._rows)
        with options.progress("Measuring", len(images)) as advance:
            self._pixels = PixelFlaws.of(images, embedder.decoding, advance)
        is_out, is_wanted = np.zeros((2, len(images)), bool)  # as a person decided
        choices = list(left_out.values())
        for at, place in rows_named(images, list(left_out)).items():
            is_out[at] = choices[place]
            is_wanted[at] = not choices[place]
        is_junk = (images.labels.recoded([JUNK]) == 0) & ~is_out & ~is_wanted
        is_blank = self._pixels.is_blank & ~is_out & ~is_wanted & ~is_junk
        usable = np.flatnonzero(~(self._pixels.is_blank | is_junk | is_out))
        with options.progress("Comparing", len(usable)) as advance:
            copies = find_copies([Selection(embedded, usable)], options.hardware.device, advance)
        self._closeness = np.full(len(images), math.nan)
        self._originals = dict[int, int]()
        self._closeness[usable] = copies.closeness
        is_copy, is_near, is_across, is_at_odds = np.zeros((4, len(images)), bool)
        for group in copy_groups(copies):
            ranked = sorted(usable[group].tolist(), key=self._reasons_to_keep, reverse=True)
            confirmed = true_copies(images, ranked, embedder.decoding)
            for at in ranked[1:]:
                if not is_wanted[at]:
                    self._originals[at] = confirmed.get(at, ranked[0])
                    is_near[at] = at not in confirmed
        for copy, original in self._originals.items():
            if is_near[copy]:
                continue
            is_copy[copy] = True
            is_across[copy] = images.splits[copy] != images.splits[original]
            is_at_odds[copy] = len({images.labels[copy], images.labels[original]} - {None}) > 1
        self._is_kept = ~(is_blank | is_junk | is_out | is_copy)
        self._off_topic, is_stray = off_topic(embedded.vectors, np.flatnonzero(self._is_kept))
        del embedded
        self._doubt = np.full(len(images), math.nan)
        self._likelier = dict[int, str]()
        self._check_labels(np.flatnonzero(self._is_kept & (images.labels.codes >= 0)), cache, options)
        self._kinds = {
            "left out": is_out,
            JUNK: is_junk,
            "blank": is_blank,
            "copy": is_copy & ~is_across & ~is_at_odds,
            "copy across splits": is_across & ~is_at_odds,
            "copy with another label": is_at_odds,
            "near copy": is_near,
            "blurred": self._pixels.is_blurred & self._is_kept,
            "off-topic": is_stray & self._is_kept,
            "wrong label": np.isin(np.arange(len(images)), list(self._likelier)),
        }

    def _reasons_to_keep(self, at: int) -> tuple[bool, bool, int, int]:
        """The sort key for which copy to keep: held out, labelled, a larger file, and a shorter name."""
        images = self._images
        is_held_out = role_of(images.splits[at] or TRAIN) not in (TRAIN, None)
        size = os.path.getsize(file) if (file := images.file(at)) else 0
        return is_held_out, bool(images.labels[at]), size, -len(images.name(at))

    def _check_labels(self, rows: Indices, cache: FeatureCache, options: Options) -> None:
        """Each label is judged by a classifier that has not seen it."""
        images = self._images
        if len(images.labels.take(rows).counts()) < 2 or why_not_classes(images.labels):
            return
        learned = example_rows(images.labels, rows)
        with options.progress("Embedding", len(learned)) as advance:
            examples = cache.embed_all(images.take(learned), advance)
        classifier = Classifier.fit(
            Selection(examples, np.arange(len(learned))), None, cache.embedder, options
        )
        assert classifier.fitted is not None
        chances = classifier.fitted.held_out
        rest = np.setdiff1d(rows, learned)
        if len(rest):
            with options.progress("Checking the other labels", len(rest)) as advance:
                batches = cache.stream(
                    images.take(rest), advance, BadFiles(len(rest), cache.embedder.decoding)
                )
                more = [classifier.head(torch.tensor(vectors)).values for _, vectors in batches]
            chances = torch.cat([chances, *more])
            rows = np.concatenate([learned, rest])
        labels = torch.from_numpy(images.labels.take(rows).recoded(classifier.names))
        self._doubt[rows] = 1 - chances.gather(1, labels[:, None])[:, 0].numpy()
        for at in is_suspect(chances, labels).nonzero()[:, 0].tolist():
            self._likelier[int(rows[at])] = classifier.names[chances[at].argmax()]

    def _answer(self, at: int) -> Row:
        original = self._originals.get(at)
        figures = (
            self._closeness,
            self._pixels.contrast,
            self._pixels.sharpness,
            self._off_topic,
            self._doubt,
        )
        values = (
            "; ".join(kind for kind, flags in self._kinds.items() if flags[at]) or None,
            bool(self._is_kept[at]),
            None if original is None else self._images.name(original),
            self._images.labels[at],
            self._likelier.get(at),
            *(_figure(each[at]) for each in figures),
        )
        return dict(zip(COLUMNS, values, strict=True))

    def rows(self) -> Iterator[Row]:
        answers = ((int(row), self._answer(at)) for at, row in enumerate(self._rows))
        for row in every_row(self._items, schema_of(self._items, COLUMNS), answers, self._bad_files.reasons):
            yield row | {"findings": "unreadable", "keep": False} if row["error"] else row

    def summary(self) -> dict[str, Any]:
        unreadable = len(self._items) - len(self._images) + len(self._items.uncut)
        return {
            "images": len(self._images) + unreadable,
            "kept": int(self._is_kept.sum()),
            "findings": {"unreadable": unreadable}
            | {kind: int(each.sum()) for kind, each in self._kinds.items()},
        }

    def write_kept(self, out: Output) -> None:
        images = self._images
        every = {"label": images.labels, "split": images.splits, "group": images.groups}
        columns = {name: column for name, column in every.items() if column.used}
        rows = (
            {"path": images.name(at)} | {name: column[at] for name, column in columns.items()}
            for at in np.flatnonzero(self._is_kept).tolist()
        )
        write_rows(out, dict.fromkeys(["path", *columns], str), rows)

    def page(self, line: str, own: ImageSet, earlier: list[Labelled], source: str | None) -> Page:
        images = self._images
        shortlist = Shortlist(_SECTIONS.values())
        ranks = {
            "blurred": self._pixels.sharpness,
            "off-topic": -self._off_topic,
            "wrong label": -self._doubt,
        }

        def card(at: int, note: str) -> Card:
            return Card.of(images, at, note)._replace(is_left_out=not self._is_kept[at])

        for section, kind in enumerate(_SECTIONS):
            copies = defaultdict(list)
            for at in np.flatnonzero(self._kinds[kind]).tolist():
                if "copy" in kind:
                    copies[self._originals[at]].append(at)
                    continue
                likelier = self._likelier.get(at) if kind == "wrong label" else None
                note = f"looks like {likelier}" if likelier else ""
                rank = ranks[kind][at] if kind in ranks else 0
                shortlist.add(section, rank, card(at, note))
            for original, others in copies.items():
                for at, fate in [(original, "the original"), *((each, f"its {kind}") for each in others)]:
                    note = ", ".join(filter(None, (fate, images.splits[at])))
                    shortlist.add(section, 0, card(at, note)._replace(is_original=at == original))
        unreadable = [*map(os.path.basename, [*self._bad_files.reasons, *self._items.uncut])]
        lines = [line, *([f"These cannot be read: {abbreviate(unreadable, 20)}."] if unreadable else [])]
        lines.append(
            "J leaves an image out, and K keeps it. Then save, and audit again with that table as --examples."
        )
        return Page("Audit", lines, shortlist.sections(), earlier, side_by_side=True, own=own, source=source)
