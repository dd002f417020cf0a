"""`predict`: classes here, and masks through `segmenting`."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dinocli.api.answering import (
    check_something_to_do,
    is_stream,
    open_saving,
    saved_embedder,
    saved_model,
    streamed_rows,
)
from dinocli.api.arguments import (
    Given,
    Images,
    Models,
    PathLike,
    check_different,
    deliver_rows,
    examples_named,
    model_names,
    open_rows,
    protect,
    written_to,
)
from dinocli.api.classifier import COLUMNS, Classifier, examples_of, unlabelled_of, warn_of_empty_classes
from dinocli.api.segmenting import predict_masks
from dinocli.data.annotations.mask_layouts import is_mask_set
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.finding import refuse_unused_columns
from dinocli.data.image_set import ImageSet, row_schema
from dinocli.data.tiles import into_tiles
from dinocli.embedding.cache import FeatureCache, feature_cache
from dinocli.embedding.embeddings import Embedded, Labelled, check_alike, decoding_of, provenance
from dinocli.embedding.rows import Row, holds_embeddings, rows_output, schema_of, stream_rows, write_rows
from dinocli.embedding.setup import embedder_for
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.evaluation.comparing import open_labelled
from dinocli.evaluation.splits import check_references, rows_in_role
from dinocli.files import Output
from dinocli.hardware import torch_settings_restored
from dinocli.heads.calibration import FEWEST_TO_CALIBRATE, Counts
from dinocli.heads.spreading import MOST_UNLABELLED
from dinocli.options import Advance, Columns, Options
from dinocli.reports.geojson import check_tiles, is_geojson
from dinocli.reports.labelling import Card, Page, Shortlist, open_page

_SUSPECTS, _UNFAMILIAR = "Examples whose labels look wrong", "Unlike every example"
_CLASSES_SHOWN = 20


@torch_settings_restored()
def predict(
    images: Images | None = None,
    examples: PathLike | None = None,
    model: Models = None,
    *,
    out: PathLike | None = None,
    counts: PathLike | None = None,
    page: PathLike | None = None,
    outlines: PathLike | None = None,
    unmarked: int | None = None,
    save: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Labels or outlines the images after a few examples, and returns a summary.

    Without `out`, the rows are in the summary as `predictions`. Masks need a folder as `out`. Without
    `examples`, the model is a saved predictor.
    """
    given = None if images is None else Given(images, options)
    chosen, sources = given.options if given else Options(**options), examples_named(examples)
    check_something_to_do(given, save, out=out, counts=counts, page=page, outlines=outlines)
    check_different(out=out, counts=counts)
    if save and not sources:
        raise UserError("--save needs --examples to learn from.")
    names, has_masks = model_names(model), bool(sources) and is_mask_set(sources[0])
    if unmarked is not None and not has_masks:
        raise UserError("--unmarked is for --examples with masks or outlines.")
    if not sources:
        names = [saved := saved_model(model, "predict")]
        has_masks = saved.saved_head is not None and saved.saved_head.task == "masks"
    if (counts or page) and (has_masks or is_stream(given, out)):
        raise UserError(
            "--counts and --page are for classes. The masks' folder has areas.csv and overlays.jpg."
            if has_masks
            else "--counts and --page need all the images, and a stream has no end. Give -o FILE."
        )
    if has_masks:
        return predict_masks(given, sources, names, chosen, out, outlines, unmarked, save, overwrite)
    if outlines:
        raise UserError("--outlines is for masks. For classified tiles, give -o FILE.geojson.")
    streams, inputs = is_stream(given, out), [*(given.paths if given else ()), *sources]
    with ExitStack() as stack:
        file = stack.enter_context(open_rows("predict", out, overwrite, inputs))
        saving = stack.enter_context(open_saving(save, overwrite, inputs))
        table = (
            stack.enter_context(rows_output("counts", Path(counts), overwrite, inputs)) if counts else None
        )
        page_file = stack.enter_context(
            open_page(page, overwrite, inputs, bool(given and given.is_in_memory))
        )
        items = given.unlabelled(sources, with_groups=bool(counts)) if given and not streams else None
        if items is None:
            refuse_unused_columns([name for name in sources if not holds_embeddings(name)], chosen.columns)
        labelled = [open_labelled(source, chosen.columns) for source in sources]
        protect([file, saving, table, page_file], sets := [*labelled, *filter(None, [items])])
        if labelled:
            check_references(
                labelled[0].labels.take(rows_in_role(labelled[0], sources[0], False)), sources[0]
            )
            embedder = embedder_for(chosen, names, sets, is_needed=streams or bool(save))
        else:
            embedder = saved_embedder(saved, chosen, [items] if isinstance(items, ImageSet) else [])
            if isinstance(items, Embedded):
                check_alike(provenance(embedder), items.made_with, "The classifier's examples", "the images")
        bad_files, cache = None, None
        if embedder and isinstance(items, ImageSet):
            bad_files = BadFiles(len(items := embedder.cut(items)), embedder.decoding)
        if items and file and is_geojson(file.path):
            check_tiles(items)  # before the slow work
        if labelled:
            cache = stack.enter_context(feature_cache(embedder, items))
            classifier = _learned(labelled[0], sources[0], items, cache, bad_files, chosen, bool(save))
        else:
            assert embedder is not None
            classifier = Classifier.saved(embedder)
        log.info(promise := expectation_in_words(classifier.facts, is_saved=not labelled))
        _warn_of(suspects := classifier.suspects())
        if saving:
            classifier.save(saving)
        tally, rows = _Tally(classifier, items, bool(table), bool(page_file)), None
        if items:

            def answers(advance: Advance) -> Iterator[Row]:
                work = file.work if file else None
                return map(tally, classifier.rows(items, advance, work, cache, bad_files, tally.observe))

            rows = deliver_rows(answers, schema_of(items, COLUMNS), items, out, file, chosen)
            if table:
                tally.write_counts(table)
            if page_file:
                decoding = decoding_of(items, embedder)
                tally.page(promise, suspects, labelled, next(iter(sources), None), chosen.columns).write(
                    page_file, decoding, chosen.progress
                )
    if saving:
        log.info(f"Saved the classifier as {saving.path}.")
    if streams:
        _stream(classifier, tally)
    summary = tally.summary() | {"suspect_examples": suspects, "saved": str(saving.path) if saving else None}
    if given:
        log.info(tally.in_words())
    summary |= written_to(file, table, page_file)
    return summary if rows is None else {"predictions": rows, **summary}


def _learned(
    labelled: Labelled,
    source: str,
    items: Labelled | None,
    cache: FeatureCache | None,
    bad_files: BadFiles | None,
    options: Options,
    is_saved: bool,
) -> Classifier:
    embedder, progress = cache.embedder if cache else None, options.progress
    if embedder and embedder.model.saved_head:
        log.info(f"Only the backbone of {embedder.model.name} is used. The classes are learned afresh.")
    examples = examples_of(labelled, source, cache, progress)
    warn_of_empty_classes(source, examples)
    others = (
        unlabelled_of(items, examples.names(), cache, progress, MOST_UNLABELLED, bad_files) if items else None
    )
    return Classifier.learned(examples, others, embedder, options, for_others=is_saved)


def _warn_of(suspects: list[dict[str, Any]]) -> None:
    if named := [f"{each['path']} ({each['label']}, or {each['likelier_label']}?)" for each in suspects]:
        log.warning(f"{counted(len(named), 'label looks', 'labels look')} wrong: {abbreviate(named)}.")


def expectation_in_words(facts: dict[str, Any], is_saved: bool) -> str:
    unlabelled, ends = facts.get("unlabelled"), facts.get("accuracy_interval")  # version 1 has neither
    others = f" and {counted(unlabelled, 'unlabelled image')}" if unlabelled else ""
    opening, accuracy = (
        f"Learned from {counted(facts['examples'], 'example')}{others}.",
        facts["expected_accuracy"],
    )
    if facts["trained_on"]:
        opening += f" The backbone was trained on {facts['trained_on']:,} of the examples,"
        opening += " so only the others can test it."
    if accuracy is None:
        return (
            f"{opening} Fewer than {FEWEST_TO_CALIBRATE} can be held out, so its accuracy is not known "
            "and its confidence is not calibrated."
        )
    interval = f" (95% interval {ends[0]:.0f} to {ends[1]:.0f})" if ends else ""
    scope = "" if unlabelled and not is_saved else ", on images that are mixed as those were"
    return f"{opening} Expect about {accuracy:.0f}% of the guesses to be right{interval}{scope}."


class _Tally:
    """Counts the rows that pass through it, and keeps the most doubtful for a page."""

    def __init__(
        self, classifier: Classifier, items: Labelled | None, by_group: bool, for_page: bool
    ) -> None:
        self._classifier, self._items, self._by_group = classifier, items, by_group
        self._labels, self._counts = dict.fromkeys(classifier.classes, 0), Counts(classifier.head.odds)
        self._bad = items.skipped_files if isinstance(items, Embedded) else 0
        self._unfamiliar = 0
        self._shortlist = Shortlist([_SUSPECTS, _UNFAMILIAR, *classifier.classes]) if for_page else None

    def __call__(self, row: Row) -> Row:
        self._bad += bool(row["error"])
        return row

    def observe(self, row: int, answer: Row, probabilities: list[float]) -> None:
        self._labels[answer["label"]] += 1
        self._unfamiliar += answer["unfamiliar"]
        items, group = self._items, ""
        if items and self._by_group:
            group = items.groups[row] or os.path.dirname(items.name(row)) or "."
        self._counts.add(group, probabilities, answer["unfamiliar"])
        if items and self._shortlist and not answer["given"]:
            note = f"{answer['confidence']:.0%}, or {answer['runner_up']}"
            section = 1 if answer["unfamiliar"] else 2 + self._classifier.classes.index(answer["label"])
            self._shortlist.add(section, answer["confidence"], Card.of(items, row, note, answer["label"]))

    def _counted(self, group: str | None = None) -> dict[str, dict[str, int | None]]:
        is_known = self._classifier.facts["calibrated"]
        return {
            name: {"count": count, "low": low if is_known else None, "high": high if is_known else None}
            for name, (count, low, high) in zip(self._classifier.classes, self._counts.of(group), strict=True)
        }

    def write_counts(self, out: Output) -> None:
        def row(group: str) -> Row:
            figures = self._counted(group)
            cells = {f"{key}_{name}": value for name, own in figures.items() for key, value in own.items()}
            familiar, unfamiliar = self._counts.images(group)
            return {"group": group, "images": familiar + unfamiliar, "unfamiliar": unfamiliar} | cells

        groups = self._counts.groups()
        write_rows(out, dict.fromkeys(row(groups[0]), int) | {"group": str}, map(row, groups))

    def summary(self) -> dict[str, Any]:
        sizes = {"images": sum(self._labels.values()), "skipped_files": self._bad}
        found = {"labels": self._labels, "counts": self._counted(), "unfamiliar": self._unfamiliar}
        return sizes | self._classifier.facts | found

    def _count_in_words(self) -> dict[str, str]:
        commonest = sorted(self._counted().items(), key=lambda item: -(item[1]["count"] or 0))
        return {
            name: f"{own['count']:,}"
            + ("" if own["low"] is None else f" ({own['low']:,} to {own['high']:,})")
            for name, own in commonest
        }

    def in_words(self) -> str:
        texts = list(self._count_in_words().items())
        widest = max(len(name) for name, _ in texts[:_CLASSES_SHOWN])
        lines = [f"  {name:{widest}}  {text}" for name, text in texts[:_CLASSES_SHOWN]]
        lines += [f"  and {len(texts) - _CLASSES_SHOWN:,} more"] if len(texts) > _CLASSES_SHOWN else []
        intervals = ", with 95% intervals" if self._classifier.facts["calibrated"] else ""
        if self._unfamiliar:
            lines.append(f"Not counted, because they are unlike every example: {self._unfamiliar:,}.")
        return "\n".join([f"Estimated counts{intervals}:", *lines])

    def page(
        self,
        promise: str,
        suspects: list[dict[str, Any]],
        labelled: list[Labelled],
        source: str | None,
        columns: Columns,
    ) -> Page:
        shortlist, classes, counts = self._shortlist, self._classifier.classes, self._count_in_words()
        assert shortlist is not None
        for rank, each in enumerate(suspects):
            shortlist.add(0, rank, Card(each["path"], f"looks like {each['likelier_label']}"))
        shortlist.titles[2:] = [f"{name}: about {counts[name]}" for name in classes]
        lines = [promise, "Each class starts with its most doubtful guesses. Correct them, or accept them."]
        return Page(
            "Predicted classes",
            lines,
            shortlist.sections(),
            labelled,
            classes,
            source=source,
            columns=columns,
        )


def _stream(classifier: Classifier, tally: _Tally) -> None:
    embedder = classifier.embedder
    assert embedder is not None

    def answer(images: ImageSet) -> Iterator[Row]:
        return classifier.rows(into_tiles(images, embedder.decoding, silent=True), observe=tally.observe)

    at_once = 1 if embedder.decoding.tiling.size else embedder.batch_size
    stream_rows(
        sys.stdout,
        map(tally, streamed_rows(answer, row_schema(None, COLUMNS | {"error": str}), embedder, at_once)),
    )
