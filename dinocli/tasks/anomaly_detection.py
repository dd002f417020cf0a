"""Anomalies: how far each image is from the normal ones, where, and whether that is too far."""

import math
import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dinocli.data.decode.decoding import BadFiles
from dinocli.data.finding import (
    find_faulty_images,
    find_normal_images,
    has_table,
    places_among,
    refuse_unused_columns,
)
from dinocli.data.image_set import Box, Column, ImageSet, row_schema
from dinocli.data.labels_file import newest_download
from dinocli.data.stacks import with_pages_as_bands
from dinocli.data.tiles import for_stitching, into_tiles
from dinocli.embedding.embedder import Embedder
from dinocli.embedding.embeddings import Labelled
from dinocli.embedding.journal import image_journal, journalled_patches
from dinocli.embedding.patches import Mosaic, Patches, Stitched, cut_for_stitching, patch_grid
from dinocli.embedding.rows import Row, Schema, every_row, schema_of
from dinocli.embedding.setup import mixed_patch_embedder
from dinocli.embedding.sources import ImagesArgument
from dinocli.errors import UserError, counted, log
from dinocli.evaluation.detection import AnomalyMetrics, judgement_in_words
from dinocli.heads.anomalies import (
    FALSE_ALARMS,
    FEWEST_NORMAL,
    AnomalyHead,
    Region,
    Threshold,
    blocks_to_read,
    mask_shape,
    outline,
)
from dinocli.heads.normal import AnomalyFitter
from dinocli.options import Advance, Columns, Options, ProgressBar
from dinocli.reports.heat_maps import LONGEST_MAP, PictureFolder, heat_map, heat_of
from dinocli.reports.labelling import MOST_CARDS, Card, Page, Section, Shortlist
from dinocli.tasks.patch_tasks import graph_writer
from dinocli.tasks.task import Check, GraphOutputs, Job, Task
from dinocli.weights import onnx
from dinocli.weights.loading import Named
from dinocli.weights.model import SavedHead, tensors_of

COLUMNS = {
    "score": float,
    "anomalous": bool,
    "regions": int,
    "region_areas": list[int],
    "region_boxes": list[list[int]],
}
VERDICTS = ("good", "faulty")  # the classes on a page; `--normal` takes the first from its table
_OF_TILES = {"file_score": float, "file_anomalous": bool}


class _Scored(NamedTuple):
    """A tile or a whole image, as a journal holds it."""

    score: float
    file_size: Sequence[int]
    box: Box
    distances: list[list[float]] | None  # kept only if they are needed, since a slide has very many


def _stitched(tiles: Sequence[_Scored], above: float = -math.inf) -> Stitched:
    chosen = (tile for tile in tiles if tile.distances and tile.score > above)
    return Stitched(tiles[0].file_size, ((tile.box, torch.tensor([tile.distances])) for tile in chosen))


def embedder_to_learn_with(names: Sequence[Named], options: Options, sets: Sequence[ImageSet]) -> Embedder:
    return mixed_patch_embedder(options, names, sets, blocks_to_read, stops_early=True)


def _verdict_text(worst: int, threshold: float, noise: float) -> str:
    """From the patches' distances to the answers. `noise` is what int8 adds to a distance's square."""
    return f"""
        judge (float[batch, 1, rows, columns] distances, int64[2] sides)
            => (float[batch] score, bool[batch] anomalous, float[batch, height, width] map)
        <float noise = {{{noise:.6f}}}, float threshold = {{{threshold:.6f}}},
         int64[1] worst = {{{worst}}}, int64[1] second = {{1}}>
        {{
            squares = Mul(distances, distances)
            quieter = Sub(squares, noise)
            positive = Relu(quieter)
            corrected = Sqrt(positive)
            flat = Flatten(corrected)
            furthest, places = TopK(flat, worst)
            score = ReduceMean<keepdims=0>(furthest, second)
            anomalous = Greater(score, threshold)
            front = Shape<end=2>(distances)
            shape = Concat<axis=0>(front, sides)
            enlarged = Resize<mode="linear">(corrected, , , shape)
            map = Squeeze(enlarged, second)
        }}"""


def _queries(given: ImagesArgument, has_other_table: bool) -> ImageSet:
    """A label column that was named may be meant for the other table alone."""
    columns = given.options.columns
    if has_other_table and columns.label:
        with suppress(UserError):
            return given.listed(Columns(columns.path, columns.label, fps=columns.fps))
    return given.listed(columns.for_paths if has_other_table else columns)


class AnomalyJob(Job["AnomalyDetector"]):
    rows_key = "scores"
    queries: ImageSet | None
    _metrics: AnomalyMetrics | None = None
    _worst: Shortlist | None = None
    _rows = _flagged = _bad = _files = _flagged_files = 0
    _last_path: str | None = None

    def check(self) -> None:
        request = self.request
        false_alarms = request.settings["false_alarms"]
        threshold = request.settings["threshold"]
        if sum(each is not None for each in (false_alarms, request.settings["faulty"], threshold)) > 1:
            raise UserError(
                "--false-alarms, --faulty and --threshold each set the threshold. Give one of them."
            )
        if false_alarms is not None and not 0 < false_alarms <= 0.5:
            raise UserError("--false-alarms is a share above 0 and up to 0.5, such as 0.05.")
        if threshold is not None and not 0 <= threshold < math.inf:
            raise UserError("--threshold is a score of 0 or more, such as 2.5.")
        if request.options.precision == "int8" and (request.save or not request.examples):
            raise UserError(
                "int8 moves the scores, so a saved threshold would not hold. "
                "dino export --int8 corrects that."
            )
        if request.settings["masks"] and not request.images:
            raise UserError("--masks would apply to IMAGES, and none are given.")

    def find_images(self) -> list[Labelled]:
        request = self.request
        columns = request.options.columns
        faulty = request.settings["faulty"]
        sources = [os.fspath(each) for each in (request.examples, faulty) if each]
        refuse_unused_columns([*(request.images.paths if request.images else ()), *sources], columns)
        if request.images and not request.is_stream:
            self.queries = _queries(request.images, has_table(sources))
        self._normal = find_normal_images(newest_download(sources[0]), columns) if request.examples else None
        self._faulty = find_faulty_images(sources[-1], columns) if faulty else None
        return list(filter(None, (self._normal, self.queries, self._faulty)))

    def new_embedder(self, sets: Sequence[Any]) -> Embedder:
        return embedder_to_learn_with(self.request.models, self.request.options, sets)

    def prepare(self, embedder: Embedder | None) -> None:
        assert embedder is not None
        if not self.queries:
            return
        self.queries = images = with_pages_as_bands(self.queries, embedder.decoding)
        is_used = places_among(images, self._faulty) >= 0 if self._faulty else np.zeros(len(images), bool)
        masks = self.request.settings["masks"]
        self._metrics = AnomalyMetrics(images, is_used, Path(masks) if masks else None)
        self._pictures = self._picture_folders(images)

    def other_inputs(self) -> list[Path]:
        return list(self._metrics.masks.values()) if self._metrics else []

    def _picture_folders(self, images: ImageSet) -> dict[str, Any]:
        return {
            name: PictureFolder(out, images) for name in ("maps", "regions") if (out := self.folder(name))
        }

    @property
    def _work(self) -> Path | None:
        """Maps are kept after a stop only beside a journal. Arrays get none, since they may have changed."""
        first = next(iter(self.outputs.values()), None)
        return first.work if first and not self.request.is_stream and not self.request.is_in_memory else None

    def fit(self, embedder: Embedder | None) -> "AnomalyDetector":
        assert embedder is not None and self._normal is not None
        return AnomalyDetector.fit(self._normal, embedder, self.request.options.progress, self._work)

    def start(self) -> None:
        settings = self.request.settings
        detector = self.task
        detector.set_threshold(
            settings["false_alarms"], self._faulty, settings["threshold"], self.request.options.progress
        )
        if settings["regions"] and not detector.threshold:
            raise UserError("--regions needs a threshold. Give more normal images, or set --threshold.")
        if self.queries:
            self.queries = cut_for_stitching(detector.embedder, self.queries)
        if "page" in self.outputs:
            self._worst = Shortlist([""], MOST_CARDS // 2)  # each card has two pictures

    def schema(self, items: Labelled | None) -> Schema:
        return _schema(items) if isinstance(items, ImageSet) else row_schema(None, COLUMNS | {"error": str})

    def rows(self, advance: Advance) -> Iterator[Row]:
        assert self.queries is not None
        return self.task.rows(
            self.queries, advance, self._work, self._metrics, worst=self._worst, **self._pictures
        )

    def _judged(self) -> dict[str, Any] | None:
        return self._metrics.result(self.task.cut_off) if self._metrics else None

    def page(self) -> Page:
        assert self._worst is not None
        sections = self._worst.sections()
        judged = self._judged()
        lines = [self._in_words(with_expectation=not judged)]
        if (cut_off := self.task.cut_off) is not None:
            cards = sections[0].cards
            sections = [
                Section(f"Flagged: above {cut_off:g}", [card for card in cards if card.guess == VERDICTS[1]]),
                Section(
                    f"Passed: {cut_off:g} or less", [card for card in cards if card.guess != VERDICTS[1]]
                ),
            ]
            if judged:
                in_use = judged["thresholds"][0]
                lines.append(
                    f"It flags {in_use['false_alarms']:,} of the {counted(judged['sound'], 'normal image')}, "
                    f"and misses {in_use['misses']:,} of the {judged['faulty']:,} with a defect."
                )
        lines.append(
            "The worst come first, each beside its heat map. Label the false alarms good, save, and run "
            "again with the saved table as --normal. To move the line instead, give --threshold."
        )
        earlier = [
            replace(images, labels=Column.of([label] * len(images)))
            for label, images in zip(VERDICTS, (self._normal, self._faulty), strict=True)
            if images
        ]
        return Page("Anomalies", lines, sections, earlier, VERDICTS, has_heat_maps=True)

    def streamed(self, images: ImageSet) -> Iterator[Row]:
        images = with_pages_as_bands(images, self.task.embedder.decoding)
        return self.task.rows(self.task.cut(images), **self._picture_folders(images))

    def count(self, row: Row) -> None:
        if row["error"]:
            self._bad += 1
            return
        self._rows += 1
        self._flagged += bool(row["anomalous"])
        if "box" not in row or row["path"] != self._last_path:
            self._files += 1
            self._flagged_files += bool(row.get("file_anomalous", row["anomalous"]))
        self._last_path = row["path"]

    def _in_words(self, with_expectation: bool) -> str:
        threshold = self.task.threshold
        is_cut = self._rows > self._files
        files = counted(self._files, "file" if is_cut else "image")
        sentences = []
        if self._files:
            tiles = f", in {self._flagged:,} of their {self._rows:,} tiles" if is_cut else ""
            sentences.append(
                f"Flagged {self._flagged_files:,} of {files}{tiles}." if threshold else f"Scored {files}."
            )
        if threshold:
            rate = threshold.false_alarms if with_expectation else None
            share = "" if rate is None else f", which about {rate:.1%} of normal files exceed"
            sentences.append(f"The threshold is {threshold.score:g}{share}.")
        if self._bad:
            sentences.append(f"{self._bad:,} more could not be checked.")
        return " ".join(sentences)

    def finish(self) -> dict[str, Any]:
        detector = self.task
        normal = detector.normal
        threshold = detector.threshold
        judged = self._judged()
        folders = [
            f"The {noun} are in {self.outputs[name].path}."
            for name, noun in (("maps", "heat maps"), ("regions", "masks"))
            if name in self.outputs
        ]
        log.info(" ".join([self._in_words(with_expectation=not judged), *folders]))
        for line in judgement_in_words(judged) if judged else ():
            log.info(line)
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
            "judged": judged,
        }


def _schema(images: ImageSet) -> Schema:
    return schema_of(images, COLUMNS | (_OF_TILES if images.tiles else {}))


@dataclass
class AnomalyDetector(Task):
    name = "anomalies"
    command = "anomalies"
    job = AnomalyJob
    settings = frozenset({"page", "maps", "regions", "masks", "false_alarms", "faulty", "threshold"})
    has_fixed_tiles = True

    embedder: Embedder
    head: AnomalyHead
    threshold: Threshold | None  # None gives scores, and no verdicts
    learned_from: int  # normal images or tiles
    normal: AnomalyFitter | None = None  # unless it was saved

    @classmethod
    def fit(
        cls, images: ImageSet, embedder: Embedder, progress: ProgressBar, work: Path | None = None
    ) -> Self:
        # By name, so that the order of a table's rows changes neither the bank nor the threshold.
        images = images.take(np.array(sorted(range(len(images)), key=images.path)))
        tiles = into_tiles(images, for_stitching(embedder.decoding), keeps_small=True)
        normal = AnomalyFitter(tiles, embedder, progress, work)
        return cls(embedder, normal.head, None, len(normal.rows), normal)

    def set_threshold(
        self, false_alarms: float | None, faulty: ImageSet | None, score: float | None, progress: ProgressBar
    ) -> None:
        """At most one is given. With none, a saved detector keeps its own threshold."""
        head = self.head
        held_out = len(head.held_out)
        too_few = f"A threshold takes {FEWEST_NORMAL} normal files that are neither copies nor of one group"
        if not held_out and (faulty or false_alarms):
            raise UserError(f"{too_few}. Give more, or set one with --threshold.")
        if score is not None:
            self.threshold = head.threshold_at(score)
        elif faulty:
            tiles = cut_for_stitching(self.embedder, faulty)
            worst: dict[str, float] = {}
            with progress("Scoring the faulty images", len(tiles)) as advance:
                for row in replace(self, threshold=None).rows(tiles, advance):
                    if not row["error"]:
                        worst[row["path"]] = row["file_score" if tiles.tiles else "score"]
            chosen = head.threshold_between(list(worst.values()))
            self.threshold = chosen
            caught = sum(each > chosen.score for each in worst.values())
            log.info(
                f"The threshold flags {caught:,} of the {counted(len(worst), 'faulty example')} that set it."
            )
        elif false_alarms or self.normal:
            self.threshold = head.threshold_for(wanted := false_alarms or FALSE_ALARMS)
            if self.threshold is None:
                log.warning(f"{too_few}, so there are scores but no verdicts. Give more, or set --threshold.")
            elif (stated := self.threshold.false_alarms) and stated > wanted:
                log.warning(
                    f"With {held_out} normal files, false alarms cannot be kept under {stated:.1%}. "
                    "Give more to lower that."
                )

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        settings = {"threshold": self.threshold and asdict(self.threshold), "normal": self.learned_from}
        return tensors_of(self.head), settings

    @classmethod
    def restore(cls, embedder: Embedder, tensors: dict[str, Tensor], settings: dict[str, Any]) -> Self:
        head = AnomalyHead(tensors, math.prod(embedder.grid)).on(embedder.hardware.device)
        head(torch.zeros(1, 1, len(embedder.features.blocks) * embedder.model.width))
        threshold = settings["threshold"] and Threshold(**settings["threshold"])
        return cls(embedder, head, threshold, settings["normal"])

    @classmethod
    def describe(cls, head: SavedHead) -> dict[str, object]:
        height, width = head.features["size"]
        threshold = head.settings["threshold"] or {}
        held_out = head.tensors["held_out"]
        rate = threshold.get("false_alarms")
        return {
            "Predictor": f"for dino anomalies, at the area of {height} × {width} px",
            "Normal images": f"{head.settings['normal']:,}",
            "Their scores": len(held_out)
            and f"{held_out.min():g} to {held_out.max():g}, on {len(held_out)} held out",
            "Threshold": str(threshold.get("score", "none"))
            + (f", with about {rate:.1%} false alarms" if rate else ""),
        }

    @property
    def cut_off(self) -> float | None:
        return self.threshold.score if self.threshold else None

    def cut(self, images: ImageSet) -> ImageSet:
        return into_tiles(images, for_stitching(self.embedder.decoding), silent=True)

    def predict_one(self, image: ImageSet) -> Row:
        if len(tiles := self.cut(image)) > 1:
            raise UserError(
                f"That is {len(tiles):,} images or tiles. dinocli.anomalies gives a row for each."
            )
        (row,) = self.rows(tiles)
        return row

    def _scored(
        self,
        images: ImageSet,
        advance: Advance,
        bad_files: BadFiles,
        work: Path | None,
        maps: PictureFolder | None,
        keeps_all: bool,
    ) -> Iterator[tuple[int, _Scored]]:
        normal = self.normal
        cut_off = math.inf if self.cut_off is None else self.cut_off
        own_rows = normal.rows_of(images) if normal else np.full(len(images), -1)
        if shared := len({*images.take(np.flatnonzero(own_rows >= 0)).paths()}):
            files = counted(shared, "file is", "files are")
            log.info(f"{files} also among the normal ones, and scored against the rest of those.")

        def scored(tiles: Iterator[Patches]) -> list[_Scored]:
            mosaic = None
            found = []
            for tile in tiles:
                # A normal image would match itself, whatever it shows.
                own = int(own_rows[tile.row])
                distances = (
                    normal.calibration.distances(tile.grid, own)
                    if normal and own >= 0
                    else self.head(tile.grid)
                )
                score = self.head.score(distances)
                kept = distances.double().round(decimals=4).tolist() if keeps_all or score > cut_off else None
                found.append(_Scored(score, tile.file_size, tile.box, kept))
                if maps:
                    mosaic = mosaic or Mosaic(tile, LONGEST_MAP)
                    mosaic.add(tile, distances[None])
            if maps and mosaic:
                score = max(each.score for each in found)
                mask = outline(_stitched(found, cut_off), cut_off)[0] if score > cut_off else None
                maps.save(mosaic.file, heat_map(mosaic, score, self.cut_off, mask))
            return found

        key = (
            normal.key if normal else float(self.head.whitening.sum()),
            self.learned_from,
            cut_off,
            keeps_all,
        )
        journal = image_journal(work, self.embedder, images, key)
        for rows, tiles in journalled_patches(
            journal, self.embedder, images, bad_files, advance, scored, maps.has if maps else None
        ):
            yield from zip(rows, map(_Scored._make, tiles), strict=True)

    def _answers(self, tiles: Sequence[_Scored], is_cut: bool, regions: Sequence[Region]) -> list[Row]:
        """For one file. Each region is in the row of the flagged tile whose centre is nearest."""
        score = max(tile.score for tile in tiles)
        cut_off = self.cut_off
        rows: list[Row] = [
            {"score": tile.score} | ({"file_score": score} if is_cut else {}) for tile in tiles
        ]
        if cut_off is None:
            return rows
        for row in rows:
            row |= {"anomalous": row["score"] > cut_off, "regions": 0, "region_areas": [], "region_boxes": []}
            row |= {"file_anomalous": score > cut_off} if is_cut else {}
        if regions:
            flagged = [at for at, row in enumerate(rows) if row["anomalous"]]
            centres = np.array([tiles[at].box for at in flagged]).reshape(-1, 2, 2).mean(1)
            for area, box in regions:
                row = rows[flagged[np.square(centres - np.reshape(box, (2, 2)).mean(0)).sum(1).argmin()]]
                row["regions"] += 1
                row["region_areas"].append(area)
                row["region_boxes"].append(list(box))
        return rows

    def _shortlisted(self, worst: Shortlist, images: ImageSet, row: int, tile: _Scored) -> None:
        heat = partial(heat_of, torch.tensor(tile.distances), tile.score, self.cut_off)
        guess = None if self.cut_off is None else VERDICTS[tile.score > self.cut_off]
        worst.add(
            0, -tile.score, Card.of(images, row, f"score {tile.score:.2f}", guess)._replace(overlay=heat)
        )

    def rows(
        self,
        images: ImageSet,
        advance: Advance = lambda _: None,
        work: Path | None = None,
        judge: AnomalyMetrics | None = None,
        maps: PictureFolder | None = None,
        regions: PictureFolder | None = None,
        worst: Shortlist | None = None,
    ) -> Iterator[Row]:
        bad_files = BadFiles(len(images), self.embedder.decoding)

        def answers() -> Iterator[tuple[int, Row]]:
            scored = self._scored(
                images, advance, bad_files, work, maps, bool(worst or (judge and judge.masks))
            )
            for file, parts in groupby(scored, lambda pair: images.file_of(pair[0])):
                rows, tiles = zip(*parts, strict=True)
                score = max(tile.score for tile in tiles)
                mask = None
                found = list[Region]()
                if judge:
                    judge.add(file, score, _stitched(tiles))
                if self.cut_off is not None and score > self.cut_off:
                    mask, found = outline(_stitched(tiles, self.cut_off), self.cut_off)
                if worst:
                    for row, tile in zip(rows, tiles, strict=True):
                        self._shortlisted(worst, images, row, tile)
                if regions:
                    mask = np.zeros(mask_shape(*tiles[0].file_size), bool) if mask is None else mask
                    regions.save(file, Image.fromarray(mask).convert("L"))
                for folder in filter(None, (maps, regions)):
                    folder.keep(file)
                yield from zip(rows, self._answers(tiles, bool(images.tiles), found), strict=True)
            for folder in filter(None, (maps, regions)):
                folder.finish()

        return every_row(images, _schema(images), answers(), bad_files.reasons)

    def _score(self, pixels: Tensor) -> float:
        return self.head.score(self.head(patch_grid(self.embedder, pixels)))

    def write_onnx(self, path: Path, exported: Embedder, typical: Iterable[Tensor]) -> None:
        if (threshold := self.cut_off) is None:
            name = self.embedder.model.name
            raise UserError(
                f"{name} has no threshold. Save it again with one: dino anomalies -m {shlex.quote(name)} "
                "--threshold SCORE --save FILE.safetensors"
            )

        def distances(pixels: Tensor, grid: Tensor) -> Tensor:
            return self.head.as_graph(grid.flatten(0, 2)).view(grid.shape[:3])[:, None]

        write = graph_writer(exported, self.head, distances)
        notes = {"task": self.name, "threshold": str(threshold)}
        write(path, notes, _verdict_text(self.head.worst, threshold, 0))
        if exported is not self.embedder:
            run = onnx.raw_input_runner(path)
            noise = np.median([run(each)["score"] ** 2 - self._score(each) ** 2 for each in typical])
            write(path, notes, _verdict_text(self.head.worst, threshold, float(noise)))

    def check_onnx(self, outputs: GraphOutputs, pixels: Tensor, usual: Self, as_read: Tensor) -> Check:
        exact = self._score(pixels)
        is_same = (usual._score(as_read) > (self.cut_off or 0)) == outputs["anomalous"]
        return Check(abs(float(outputs["score"]) - exact) / max(exact, 1), int(is_same))

    def onnx_snippet(self, path: str) -> str:
        return onnx.raw_input_snippet(self.embedder.model, path, "score, anomalous, heat_map")
