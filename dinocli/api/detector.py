"""An anomaly detector, learned or saved, and the rows and pictures that it gives for images."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from dinocli.api.answering import refusing_damage, save_to
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.image_set import Box, ImageSet
from dinocli.data.tiles import for_stitching, into_tiles
from dinocli.embedding.embedder import Embedder
from dinocli.embedding.journal import image_journal, journalled_patches
from dinocli.embedding.patches import Mosaic, Patches, Stitched, cut_for_stitching
from dinocli.embedding.rows import Row, Schema, every_row, schema_of
from dinocli.embedding.setup import mixed_patch_embedder
from dinocli.errors import counted, log
from dinocli.evaluation.detection import Judge
from dinocli.files import Output
from dinocli.heads.anomalies import (
    AnomalyHead,
    Region,
    Threshold,
    blocks_to_read,
    mask_shape,
    outline,
)
from dinocli.heads.normal import Normal
from dinocli.options import Advance, Options, ProgressBar
from dinocli.reports.heat_maps import LONGEST_MAP, PictureFolder, heat_map, heat_of
from dinocli.reports.labelling import Card, Shortlist
from dinocli.weights.loading import Named
from dinocli.weights.model import tensors_of

COLUMNS = {
    "score": float,
    "anomalous": bool,
    "regions": int,
    "region_areas": list[int],
    "region_boxes": list[list[int]],
}
VERDICTS = ("good", "faulty")  # the classes on a page; `--normal` takes the first from its table
_OF_TILES = {"file_score": float, "file_anomalous": bool}
_SHARE_OF_DEPTH = 3 / 4  # the last blocks tell what a thing is, and overlook small faults in it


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
    return mixed_patch_embedder(options, names, sets, blocks_to_read, _SHARE_OF_DEPTH)


@dataclass
class Detector:
    embedder: Embedder
    head: AnomalyHead
    threshold: Threshold | None  # None gives scores, and no verdicts
    learned_from: int  # normal images or tiles
    normal: Normal | None = None  # unless it was saved

    @classmethod
    def learned(
        cls, images: ImageSet, embedder: Embedder, progress: ProgressBar, work: Path | None = None
    ) -> "Detector":
        # By name, so that the order of a table's rows changes neither the bank nor the threshold.
        images = images.take(np.array(sorted(range(len(images)), key=images.path)))
        tiles = into_tiles(images, for_stitching(embedder.decoding), keeps_small=True)
        normal = Normal(tiles, embedder, progress, work)
        return cls(embedder, normal.head, None, len(normal.rows), normal)

    @classmethod
    def saved(cls, embedder: Embedder) -> "Detector":
        saved = embedder.model.saved_head
        assert saved is not None
        settings = saved.settings
        with refusing_damage(embedder.model):
            head = AnomalyHead(saved.tensors, math.prod(embedder.grid)).on(embedder.hardware.device)
            head(torch.zeros(1, 1, len(embedder.features.blocks) * embedder.model.width))
            threshold = settings["threshold"] and Threshold(**settings["threshold"])
            return cls(embedder, head, threshold, settings["normal"])

    def save(self, out: Output) -> None:
        settings = {"threshold": self.threshold and asdict(self.threshold), "normal": self.learned_from}
        save_to(out, self.embedder, "anomalies", tensors_of(self.head), settings)

    @property
    def cut_off(self) -> float | None:
        return self.threshold.score if self.threshold else None

    def cut(self, images: ImageSet) -> ImageSet:
        return cut_for_stitching(self.embedder, images)

    def schema(self, images: ImageSet) -> Schema:
        return schema_of(images, COLUMNS | (_OF_TILES if images.tiles else {}))

    def _scored(
        self,
        images: ImageSet,
        advance: Advance,
        bad_files: BadFiles,
        work: Path | None,
        maps: PictureFolder | None,
        keeps_all: bool,
    ) -> Iterator[tuple[int, _Scored]]:
        normal, cut_off = self.normal, math.inf if self.cut_off is None else self.cut_off
        own_rows = normal.rows_of(images) if normal else np.full(len(images), -1)
        if shared := len({*images.take(np.flatnonzero(own_rows >= 0)).paths()}):
            files = counted(shared, "file is", "files are")
            log.info(f"{files} also among the normal ones, and scored against the rest of those.")

        def scored(tiles: Iterator[Patches]) -> list[_Scored]:
            mosaic, found = None, []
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
        score, cut_off = max(tile.score for tile in tiles), self.cut_off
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
        judge: Judge | None = None,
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
                score, mask, found = max(tile.score for tile in tiles), None, list[Region]()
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

        return every_row(images, self.schema(images), answers(), bad_files.reasons)
