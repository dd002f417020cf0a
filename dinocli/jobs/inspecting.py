"""`anomalies`: images against normal ones."""

import os
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from dinocli.analysis.comparing import EmbedOptions
from dinocli.analysis.sets import ProgressBar
from dinocli.answers.anomalies import Detector, check_normal, score_of
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.sources.places import located, row_schema
from dinocli.data.tiles import for_stitching, into_tiles
from dinocli.errors import UserError, counted, log, some
from dinocli.features.embedder import Advance
from dinocli.features.mosaic import Mosaic
from dinocli.features.patches import cut_for_stitching, patch_grids
from dinocli.jobs.picture_folders import picture_names
from dinocli.jobs.rows import Row
from dinocli.pictures.overlays import LONGEST_MAP, anomaly_picture
from dinocli.pictures.sheet import save_picture

COLUMNS = {"score": float, "anomalous": bool}


class Inspection:
    """The normal images are learned at once, and the others are scored as `rows` is read."""

    def __init__(
        self,
        images: ImageSet,
        normal: ImageSet,
        false_alarms: float,
        maps: Path | None,
        model: str | None,
        embedding: EmbedOptions,
        progress: ProgressBar,
    ) -> None:
        if not 0 < false_alarms <= 0.5:
            raise UserError("--false-alarms is a share above 0 and up to 0.5, such as 0.05.")
        if len(classes := normal.labels.counts()) > 1:
            log.warning(f"All of {some(classes)} are taken as normal.")
        known = set(map(os.path.realpath, normal.paths()))
        if shared := sum(os.path.realpath(path) in known for path in images.paths()):
            log.warning(
                f"{counted(shared, 'image')} to score will score low for being among the normal ones."
            )
        self._maps, self._names = maps, picture_names(images) if maps else []
        (self._embedder,) = embedding.for_patches([model] if model else [], normal)
        self.images = cut_for_stitching(self._embedder, images)
        self.schema = row_schema(self.images.places, COLUMNS)
        normal = into_tiles(normal, for_stitching(self._embedder.decoding), keeps_small=True)
        check_normal(len(normal))
        with progress("Reading the normal images", len(normal)) as advance:
            grids = patch_grids(self._embedder, normal, advance)
            self._detector = Detector(grids, normal.groups, embedding.hardware.device, false_alarms)
        if self._detector.false_alarms > false_alarms:
            log.warning(
                f"With {self._detector.held_out} normal images held out, false alarms cannot be kept under "
                f"{self._detector.false_alarms:.1%}."
            )
        self._normal, self._scored, self._flagged = len(normal), 0, 0

    def rows(self, advance: Advance) -> Iterator[Row]:
        images, threshold = self.images, self._detector.threshold
        for file, tiles in groupby(patch_grids(self._embedder, images, advance), lambda tile: tile.file):
            mosaic = None
            for tile in tiles:
                distances = self._detector.distances(tile.grid)
                if self._maps:
                    mosaic = mosaic or Mosaic(tile, LONGEST_MAP)
                    mosaic.add(tile, distances[None])
                score, record = score_of(distances), located(images.path(tile.row), images.places, tile.row)
                self._scored, self._flagged = self._scored + 1, self._flagged + (score > threshold)
                yield record | {"score": score, "anomalous": score > threshold}
            if self._maps and mosaic:
                save_picture(anomaly_picture(mosaic, threshold), self._maps / self._names[file])

    def summary(self) -> dict[str, Any]:
        return {
            "images": self._scored,
            "normal": self._normal,
            "anomalous": self._flagged,
            "threshold": self._detector.threshold,
            "false_alarms": self._detector.false_alarms,
        }
