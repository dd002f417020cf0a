"""`anomalies`: images against normal ones."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dinocli.data.decode.decoding import BadFiles
from dinocli.data.finding import places_among
from dinocli.data.image_set import ImageSet
from dinocli.data.stacks import with_pages_as_bands
from dinocli.data.tiles import for_stitching, into_tiles
from dinocli.embedding.copies import find_copies
from dinocli.embedding.embedder import Advance, ProgressBar
from dinocli.embedding.embeddings import Embedded, Selection
from dinocli.embedding.journal import (
    digest,
    image_journal,
    journalled_patches,
    settings_of,
    stamp_of,
    still_unreadable,
)
from dinocli.embedding.patches import Mosaic, Patches, cut_for_stitching, patch_grids
from dinocli.embedding.rows import Row, every_row, schema_of
from dinocli.embedding.setup import EmbedOptions
from dinocli.errors import counted, log
from dinocli.files import Output
from dinocli.heads.anomalies import Detector, check_normal, score_of
from dinocli.reports.sheets import LONGEST_MAP, anomaly_picture, picture_names, save_picture
from dinocli.weights.native import read_tensors, write_tensors

COLUMNS = {"score": float, "anomalous": bool}
_SECONDS_BETWEEN_SAVES = 30


class Inspection:
    """The normal images are learned at once, and the others are scored as `rows` is read."""

    def __init__(
        self,
        images: ImageSet,
        normal: ImageSet,
        false_alarms: float,
        maps: Output | None,
        work: Path | None,
        model: str | None,
        embedding: EmbedOptions,
        progress: ProgressBar,
    ) -> None:
        self._maps, self._work = maps, work
        # By name, so that the order of a table's rows changes neither the bank nor the threshold.
        normal = normal.take(np.array(sorted(range(len(normal)), key=normal.path)))
        (self._embedder,) = embedding.for_patches([model] if model else [], [normal, images])
        decoding = self._embedder.decoding
        images = with_pages_as_bands(images, decoding)
        self._names = picture_names(images) if maps else []
        self.images = cut_for_stitching(self._embedder, images)
        self.schema, self._bad_files = schema_of(self.images, COLUMNS), BadFiles(len(self.images), decoding)
        normal = into_tiles(normal, for_stitching(decoding), keeps_small=True)
        check_normal(len(normal))
        self._normal, self._among_normal = normal, places_among(self.images, normal)
        if shared := len({*self.images.take(np.flatnonzero(self._among_normal >= 0)).paths()}):
            files = counted(shared, "file is", "files are")
            log.info(f"{files} also among the normal ones, and scored against the rest of those.")
        self._key = digest(
            [settings_of(self._embedder), [stamp_of(normal, row) for row in range(len(normal))]]
        )
        with progress("Reading the normal images", len(normal)) as advance:
            self._detector = self._learned(normal, advance)
        rows = np.array(self._detector.rows)
        self._learned_paths = np.array(list(map(normal.path, rows)))
        means = Embedded.of(normal.take(rows), torch.stack(self._detector.means).numpy(), decoding, {})
        copies = find_copies([Selection(means, np.arange(len(rows)))], embedding.hardware.device).codes
        self._threshold = self._detector.calibrate(means.groups, copies, false_alarms)
        if self._threshold.false_alarms > false_alarms:
            log.warning(
                f"With {self._threshold.held_out} normal images held out, false alarms cannot be kept under "
                f"{self._threshold.false_alarms:.1%}."
            )
        self._skipped_normal = len(normal) - len(rows) + len(normal.uncut)
        self._scored = self._flagged = 0

    def _learned(self, normal: ImageSet, advance: Advance) -> Detector:
        """Saved now and then, so that a stop loses little."""
        embedder, saved = self._embedder, self._work and self._work / "normal.safetensors"
        detector, bad_files = (
            Detector(len(normal), embedder.hardware.device),
            BadFiles(len(normal), embedder.decoding),
        )
        start, saved_at = 0, time.monotonic()
        if saved and saved.exists():
            metadata, state = read_tensors(saved)
            read = state["rows"].tolist()
            skipped = sorted({*range(read[-1])} - {*read})
            if metadata["key"] == self._key and still_unreadable(embedder, normal, skipped, bad_files):
                detector.load_state(state)
                advance(start := read[-1] + 1)
                log.info(f"Resuming: {start:,} of {len(normal):,} normal images were read before.")
        for image in patch_grids(embedder, normal, advance, bad_files, start):
            detector.learn(image)
            if saved and (
                image.row == len(normal) - 1 or time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES
            ):
                write_tensors(saved, detector.state(), {"key": self._key})
                saved_at = time.monotonic()
        return detector

    def _left_out(self, row: int) -> Tensor | None:
        """A normal image would match itself, whatever it shows."""
        if (place := int(self._among_normal[row])) < 0:
            return None
        return self._detector.related_to(self._learned_paths == self._normal.path(place))

    def _scores(self, tiles: Iterator[Patches]) -> list[float]:
        mosaic, scores = None, []
        for tile in tiles:
            distances = self._detector.distances(tile.grid, self._left_out(tile.row))
            scores.append(score_of(distances))
            if self._maps:
                mosaic = mosaic or Mosaic(tile, LONGEST_MAP)
                mosaic.add(tile, distances[None])
        if self._maps and mosaic:
            picture = anomaly_picture(mosaic, self._threshold.score)
            save_picture(picture, self._maps.staged / self._names[mosaic.file])
        return scores

    def _answers(self, advance: Advance) -> Iterator[tuple[int, Row]]:
        images, maps, names, threshold, drawn = (
            self.images,
            self._maps,
            self._names,
            self._threshold.score,
            [],
        )
        settings = self._key, self._detector.rows, threshold
        journal = image_journal(self._work and self._work / "journal", self._embedder, images, settings)
        has_map = (lambda file: (maps.staged / names[file]).exists()) if maps else None
        for rows, scores in journalled_patches(
            journal, self._embedder, images, self._bad_files, advance, self._scores, has_map
        ):
            if maps:
                drawn.append(names[images.file_of(rows[0])])
            for row, score in zip(rows, scores, strict=True):
                self._scored, self._flagged = self._scored + 1, self._flagged + (score > threshold)
                yield row, {"score": score, "anomalous": score > threshold}
        if maps:
            maps.mark(drawn)

    def rows(self, advance: Advance) -> Iterator[Row]:
        return every_row(self.images, self.schema, self._answers(advance), self._bad_files.reasons)

    def summary(self) -> dict[str, Any]:
        return {
            "images": self._scored,
            "normal": len(self._detector.rows),
            "skipped_files": len(self._bad_files.reasons) + len(self.images.uncut),
            "skipped_normal": self._skipped_normal,
            "anomalous": self._flagged,
            "threshold": self._threshold.score,
            "false_alarms": self._threshold.false_alarms,
        }
