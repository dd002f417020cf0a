"""`anomalies`: scoring images against normal ones, or by a saved detector."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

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
    deliver_rows,
    model_names,
    open_rows,
    protect,
    written_to,
)
from dinocli.api.detector import COLUMNS, VERDICTS, Detector, embedder_to_learn_with
from dinocli.data.finding import (
    find_images,
    find_normal_images,
    has_table,
    is_sound,
    places_among,
    refuse_unused_columns,
)
from dinocli.data.image_set import Column, ImageSet, row_schema
from dinocli.data.labels_file import is_table, newest_download
from dinocli.data.stacks import with_pages_as_bands
from dinocli.data.tiles import for_stitching, into_tiles
from dinocli.embedding.rows import Row, stream_rows
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.evaluation.detection import Judge, judgement_in_words
from dinocli.files import output
from dinocli.hardware import torch_settings_restored
from dinocli.heads.anomalies import (
    FALSE_ALARMS,
    FEWEST_NORMAL,
)
from dinocli.options import Advance, Columns, Options
from dinocli.reports.heat_maps import PictureFolder
from dinocli.reports.labelling import MOST_CARDS, Page, Section, Shortlist, open_page


@torch_settings_restored()
def anomalies(
    images: Images | None = None,
    normal: PathLike | None = None,
    model: Models = None,
    *,
    out: PathLike | None = None,
    page: PathLike | None = None,
    maps: PathLike | None = None,
    regions: PathLike | None = None,
    masks: PathLike | None = None,
    false_alarms: float | None = None,
    faulty: PathLike | None = None,
    threshold: float | None = None,
    save: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Scores each image, draws heat maps into `maps` and masks into `regions`, and returns a summary.

    Without `out`, the rows are in the summary as `scores`. Without `normal`, the model is a saved detector.
    """
    given = None if images is None else Given(images, options)
    chosen = given.options if given else Options(**options)
    check_something_to_do(given, save, out=out, page=page, maps=maps, regions=regions, masks=masks)
    _check_choices(false_alarms, faulty, threshold)
    if chosen.precision == "int8" and (save or not normal):
        raise UserError(
            "int8 moves the scores, so a saved threshold would not hold. dino export --int8 corrects that."
        )
    streams, sources = is_stream(given, out), [os.fspath(each) for each in (normal, faulty) if each]
    inputs = [*(given.paths if given else ()), *sources]
    if streams and masks:
        raise UserError("--masks is for judging, and a stream has no labels.")
    if streams and page:
        raise UserError("--page needs all the images, and a stream has no end. Give -o FILE.")
    folders = {name: Path(path) for name, path in {"maps": maps, "regions": regions}.items() if path}
    if len({path.resolve() for path in folders.values()}) < len(folders):
        raise UserError("--maps and --regions name their pictures alike. Give each its own folder.")
    with ExitStack() as stack:
        drawn = {
            name: stack.enter_context(output(name, path, overwrite, is_folder=True))
            for name, path in folders.items()
        }
        file = stack.enter_context(open_rows("anomalies", out, overwrite, inputs))
        saving = stack.enter_context(open_saving(save, overwrite, inputs))
        shown = stack.enter_context(open_page(page, overwrite, inputs, bool(given and given.is_in_memory)))
        refuse_unused_columns(inputs, chosen.columns)
        found = _queries(given, has_table(sources)) if given and not streams else None
        good = find_normal_images(newest_download(sources[0]), chosen.columns) if normal else None
        bad = _faulty_images(sources[-1], chosen.columns) if faulty else None
        sets, targets = (
            list(filter(None, (good, found, bad))),
            list(filter(None, (*drawn.values(), file, saving, shown))),
        )
        protect(targets, sets)
        # Maps are kept after a stop only beside a journal. Arrays get none: they may have changed.
        work = targets[0].work if targets and not streams and not (given and given.is_in_memory) else None
        if good:
            embedder = embedder_to_learn_with(model_names(model), chosen, sets)
        else:
            embedder = saved_embedder(saved_model(model, "anomalies"), chosen, sets)
        judge, pictures = None, {}
        if found:  # before the slow work, since these may refuse
            found = with_pages_as_bands(found, embedder.decoding)
            is_used = places_among(found, bad) >= 0 if bad else np.zeros(len(found), bool)
            judge = Judge(found, is_used, Path(masks) if masks else None)
            for target in targets:
                target.protect(judge.masks.values())
            pictures = {name: PictureFolder(each, found) for name, each in drawn.items()}
        detector = (
            Detector.learned(good, embedder, chosen.progress, work) if good else Detector.saved(embedder)
        )
        _set_threshold(detector, false_alarms, bad, threshold, chosen)
        if regions and not detector.threshold:
            raise UserError("--regions needs a threshold. Give more normal images, or set --threshold.")
        if saving:
            detector.save(saving)
        tally, rows, judged = _Tally(), None, None
        if found:
            tiles = detector.cut(found)
            worst = Shortlist([""], MOST_CARDS // 2) if shown else None  # each has two pictures

            def answers(advance: Advance) -> Iterator[Row]:
                return map(tally, detector.rows(tiles, advance, work, judge, worst=worst, **pictures))

            rows = deliver_rows(answers, detector.schema(tiles), tiles, out, file, chosen)
            judged = judge.result(detector.cut_off) if judge else None
            if shown and worst:
                earlier = list(filter(None, [_as(VERDICTS[0], good), _as(VERDICTS[1], bad)]))
                _page(detector, tally, worst, earlier, judged).write(
                    shown, embedder.decoding, chosen.progress
                )
    if saving:
        log.info(f"Saved the detector as {saving.path}.")
    if streams:  # only now, so that the saved file and the folder of maps are in their places
        _stream(detector, tally, folders)
    summary = (
        tally.summary(detector)
        | {"judged": judged, "saved": str(saving.path) if saving else None}
        | written_to(file, shown)
    )
    for line in [
        tally.in_words(detector, folders, with_expectation=not judged),
        *(judgement_in_words(judged) if judged else ()),
    ]:
        log.info(line)
    return summary if rows is None else {"scores": rows, **summary}


def _page(
    detector: Detector,
    tally: "_Tally",
    worst: Shortlist,
    earlier: list[ImageSet],
    judged: dict[str, Any] | None,
) -> Page:
    sections, cut_off = worst.sections(), detector.cut_off
    lines = [tally.in_words(detector, {}, with_expectation=not judged)]
    if cut_off is not None:
        cards = sections[0].cards
        sections = [
            Section(f"Flagged: above {cut_off:g}", [card for card in cards if card.guess == VERDICTS[1]]),
            Section(f"Passed: {cut_off:g} or less", [card for card in cards if card.guess != VERDICTS[1]]),
        ]
        if judged:
            in_use = judged["thresholds"][0]
            lines.append(
                f"It flags {in_use['false_alarms']:,} of the {counted(judged['sound'], 'sound image')}, and "
                f"misses {in_use['misses']:,} of the {judged['faulty']:,} faulty."
            )
    lines.append(
        "The worst come first, each beside its heat map. Label the false alarms good, save, and run again "
        "with the saved table as --normal. To move the line instead, give --threshold."
    )
    return Page("Anomalies", lines, sections, earlier, VERDICTS, has_heat_maps=True)


def _as(label: str, images: ImageSet | None) -> ImageSet | None:
    return images and replace(images, labels=Column.of([label] * len(images)))


def _check_choices(false_alarms: float | None, faulty: PathLike | None, threshold: float | None) -> None:
    if sum(each is not None for each in (false_alarms, faulty, threshold)) > 1:
        raise UserError("--false-alarms, --faulty and --threshold each set the threshold. Give one of them.")
    if false_alarms is not None and not 0 < false_alarms <= 0.5:
        raise UserError("--false-alarms is a share above 0 and up to 0.5, such as 0.05.")
    if threshold is not None and not 0 <= threshold < math.inf:
        raise UserError("--threshold is a score of 0 or more, such as 2.5.")


def _faulty_images(source: str, columns: Columns) -> ImageSet:
    images = find_images([source], Columns(columns.path), for_labels=False)
    if sound := list(filter(is_sound, images.labels.counts())):
        raise UserError(
            f"--faulty {source} holds the sound images of {abbreviate(sound)}. Give only faulty ones."
        )
    labelled = np.flatnonzero(images.labels.codes >= 0)
    if is_table(source) and 0 < len(labelled) < len(images):
        log.info(f"Of {source}, only the {len(labelled):,} with a label are faulty.")
        return images.take(labelled)
    return images


def _queries(given: Given, has_other_table: bool) -> ImageSet:
    """A label column that was named may be meant for the other table alone."""
    columns = given.options.columns
    if has_other_table and columns.label:
        with suppress(UserError):
            return given.listed(Columns(columns.path, columns.label))
    return given.listed(Columns(columns.path) if has_other_table else columns)


def _set_threshold(
    detector: Detector,
    false_alarms: float | None,
    faulty: ImageSet | None,
    score: float | None,
    options: Options,
) -> None:
    head, held_out = detector.head, len(detector.head.held_out)
    too_few = f"A threshold takes {FEWEST_NORMAL} normal files that are neither copies nor of one group"
    if not held_out and (faulty or false_alarms):
        raise UserError(f"{too_few}. Give more, or set one with --threshold.")
    if score is not None:
        detector.threshold = head.threshold_at(score)
    elif faulty:
        tiles, worst = detector.cut(faulty), dict[str, float]()
        with options.progress("Scoring the faulty images", len(tiles)) as advance:
            for row in replace(detector, threshold=None).rows(tiles, advance):
                if not row["error"]:
                    worst[row["path"]] = row["file_score" if tiles.tiles else "score"]
        chosen = head.threshold_between(list(worst.values()))
        detector.threshold = chosen
        caught = sum(each > chosen.score for each in worst.values())
        log.info(
            f"The threshold flags {caught:,} of the {counted(len(worst), 'faulty example')} that set it."
        )
    elif false_alarms or detector.normal:
        detector.threshold = head.threshold_for(wanted := false_alarms or FALSE_ALARMS)
        if detector.threshold is None:
            log.warning(f"{too_few}, so there are scores but no verdicts. Give more, or set --threshold.")
        elif (stated := detector.threshold.false_alarms) and stated > wanted:
            log.warning(
                f"With {held_out} normal files held out, false alarms cannot be kept under {stated:.1%}."
            )


def _stream(detector: Detector, tally: "_Tally", folders: dict[str, Path]) -> None:
    def answer(images: ImageSet) -> Iterator[Row]:
        images = with_pages_as_bands(images, detector.embedder.decoding)
        tiles = into_tiles(images, for_stitching(detector.embedder.decoding), silent=True)
        maps, regions = (folders.get(name) for name in ("maps", "regions"))
        return detector.rows(
            tiles,
            maps=PictureFolder(maps, images) if maps else None,
            regions=PictureFolder(regions, images) if regions else None,
        )

    rows = streamed_rows(answer, row_schema(None, COLUMNS | {"error": str}), detector.embedder, at_once=1)
    stream_rows(sys.stdout, map(tally, rows))


class _Tally:
    """Counts the rows that pass through it."""

    def __init__(self) -> None:
        self._rows = self._flagged = self._bad = self._files = self._flagged_files = 0
        self._last_path: str | None = None

    def __call__(self, row: Row) -> Row:
        if row["error"]:
            self._bad += 1
            return row
        self._rows, self._flagged = self._rows + 1, self._flagged + bool(row["anomalous"])
        if "box" not in row or row["path"] != self._last_path:
            self._files += 1
            self._flagged_files += bool(row.get("file_anomalous", row["anomalous"]))
        self._last_path = row["path"]
        return row

    def summary(self, detector: Detector) -> dict[str, Any]:
        normal, threshold = detector.normal, detector.threshold
        return {
            "images": self._rows,
            "files": self._files,
            "normal": detector.learned_from,
            "skipped_files": self._bad,
            "skipped_normal": len(normal.images) - len(normal.rows) + len(normal.images.uncut)
            if normal
            else 0,
            "anomalous": threshold and self._flagged,
            "anomalous_files": threshold and self._flagged_files,
            "threshold": detector.cut_off,
            "false_alarms": threshold and threshold.false_alarms,
        }

    def in_words(self, detector: Detector, folders: dict[str, Path], with_expectation: bool) -> str:
        threshold, is_cut = detector.threshold, self._rows > self._files
        files, sentences = counted(self._files, "file" if is_cut else "image"), []
        if self._files:
            tiles = f", in {self._flagged:,} of their {self._rows:,} tiles" if is_cut else ""
            sentences.append(
                f"Flagged {self._flagged_files:,} of {files}{tiles}." if threshold else f"Scored {files}."
            )
        if threshold:
            rate = threshold.false_alarms if with_expectation else None
            share = "" if rate is None else f", which about {rate:.1%} of normal files exceed"
            sentences.append(f"The threshold is {threshold.score:g}{share}.")
        sentences += [f"{self._bad:,} more could not be checked."] if self._bad else []
        sentences += [
            f"The {'heat maps' if name == 'maps' else 'masks'} are in {path}."
            for name, path in folders.items()
        ]
        return " ".join(sentences) or f"Learned from {counted(detector.learned_from, 'normal image')}."
