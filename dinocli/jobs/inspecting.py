"""`anomalies`: images against normal ones."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dinocli.analysis.comparing import EmbedOptions
from dinocli.analysis.sets import ProgressBar
from dinocli.answers.anomalies import Detector, check_normal, score_of
from dinocli.data.sources.image_set import ImageSet
from dinocli.errors import UserError, counted, log, some
from dinocli.features.embedder import Advance
from dinocli.features.patches import patch_grids
from dinocli.jobs.picture_folders import picture_names
from dinocli.jobs.rows import Row
from dinocli.pictures.overlays import anomaly_picture
from dinocli.pictures.sheet import save_picture

SCHEMA = {"path": str, "score": float, "anomalous": bool}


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
        check_normal(len(normal))
        if len(classes := normal.labels.counts()) > 1:
            log.warning(f"All of {some(classes)} are taken as normal.")
        known = set(map(os.path.realpath, normal.paths()))
        if shared := sum(os.path.realpath(path) in known for path in images.paths()):
            log.warning(
                f"{counted(shared, 'image')} to score will score low for being among the normal ones."
            )
        self._images, self._maps, self._names = images, maps, picture_names(images) if maps else []
        (self._embedder,) = embedding.for_patches([model] if model else [], normal)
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
        threshold = self._detector.threshold
        for row, pixels, grid in patch_grids(self._embedder, self._images, advance):
            distances = self._detector.distances(grid)
            if self._maps:
                save_picture(anomaly_picture(pixels, distances, threshold), self._maps / self._names[row])
            score = score_of(distances)
            self._scored, self._flagged = self._scored + 1, self._flagged + (score > threshold)
            yield {"path": self._images.path(row), "score": score, "anomalous": score > threshold}

    def summary(self) -> dict[str, Any]:
        return {
            "images": self._scored,
            "normal": self._normal,
            "anomalous": self._flagged,
            "threshold": self._detector.threshold,
            "false_alarms": self._detector.false_alarms,
        }
