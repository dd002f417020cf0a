"""`anomalies`: scoring images against normal ones."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dinocli.api.arguments import (
    Given,
    Images,
    Models,
    PathLike,
    deliver_rows,
    model_names,
    open_rows,
    written_to,
)
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.finding import find_normal_images, places_among
from dinocli.data.image_set import ImageSet
from dinocli.data.stacks import with_pages_as_bands
from dinocli.data.tiles import for_stitching, into_tiles
from dinocli.embedding.copies import find_copies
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
from dinocli.embedding.setup import load_patch_embedders
from dinocli.errors import UserError, counted, log
from dinocli.files import Output, output
from dinocli.hardware import torch_settings_restored
from dinocli.heads.anomalies import FALSE_ALARMS, NormalPatches, check_normal, fit_anomalies, score_of
from dinocli.options import Advance, Options
from dinocli.reports.sheets import LONGEST_MAP, anomaly_picture, picture_names, save_picture
from dinocli.weights.loading import Named
from dinocli.weights.native import read_tensors, write_tensors

COLUMNS = {"score": float, "anomalous": bool}
_SECONDS_BETWEEN_SAVES = 30


@torch_settings_restored()
def anomalies(
    images: Images,
    normal: PathLike,
    model: Models = None,
    *,
    out: PathLike | None = None,
    maps: PathLike | None = None,
    false_alarms: float = FALSE_ALARMS,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Scores each image, draws heat maps into `maps`, and returns a summary.

    Without `out`, the rows are in the summary as `scores`.
    """
    if not 0 < false_alarms <= 0.5:
        raise UserError("--false-alarms is a share above 0 and up to 0.5, such as 0.05.")
    given, source = Given(images, options), os.fspath(normal)
    with ExitStack() as stack:
        drawn = stack.enter_context(output("maps", Path(maps), overwrite, is_folder=True)) if maps else None
        file = stack.enter_context(open_rows("anomalies", out, overwrite, [*given.paths, source]))
        found, good = (
            given.unlabelled([source], takes_embeddings=False),
            find_normal_images(source, given.options.columns),
        )
        assert isinstance(found, ImageSet)
        targets = [each for each in (drawn, file) if each]
        for target in targets:
            target.protect(chain(found.files(), good.files()))
        # Maps are kept after a stop only beside a journal. Arrays get none: they may have changed.
        work = targets[0].work if targets and not given.is_in_memory else None
        inspection = _Inspection(found, good, false_alarms, drawn, work, model_names(model), given.options)
        rows = deliver_rows(inspection.rows, inspection.schema, inspection.images, out, file, given.options)
    summary, kind = inspection.summary() | written_to(file), "tile" if inspection.images.tiles else "image"
    log.info(
        f"Flagged {summary['anomalous']:,} of {counted(summary['images'], kind)}. They score above "
        f"{summary['threshold']:.3g}, as about {summary['false_alarms']:.1%} of normal ones would."
        + (f" {summary['skipped_files']:,} more could not be checked." if summary["skipped_files"] else "")
        + (f" The heat maps are in {maps}." if maps else "")
    )
    return summary if rows is None else {"scores": rows, **summary}


class _Inspection:
    """The normal images are learned at once, and the others are scored as `rows` is read."""

    def __init__(
        self,
        images: ImageSet,
        normal: ImageSet,
        false_alarms: float,
        maps: Output | None,
        work: Path | None,
        models: Sequence[Named],
        options: Options,
    ) -> None:
        self._maps, self._work = maps, work
        # By name, so that the order of a table's rows changes neither the bank nor the threshold.
        normal = normal.take(np.array(sorted(range(len(normal)), key=normal.path)))
        (self._embedder,) = load_patch_embedders(options, models, [normal, images])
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
        with options.progress("Reading the normal images", len(normal)) as advance:
            patches = self._learned(normal, advance)
        self._learned_rows, rows = patches.rows, np.array(patches.rows)
        self._learned_paths = np.array(list(map(normal.path, rows)))
        means = Embedded.of(normal.take(rows), torch.stack(patches.means).numpy(), decoding, {})
        copies = find_copies([Selection(means, np.arange(len(rows)))], options.hardware.device).codes
        self._head = fit_anomalies(patches, means.groups, copies, false_alarms)
        if self._head.false_alarms > false_alarms:
            log.warning(
                f"With {self._head.held_out} normal images held out, false alarms cannot be kept under "
                f"{self._head.false_alarms:.1%}."
            )
        self._skipped_normal = len(normal) - len(rows) + len(normal.uncut)
        self._scored = self._flagged = 0

    def _learned(self, normal: ImageSet, advance: Advance) -> NormalPatches:
        """Saved now and then, so that a stop loses little."""
        embedder, saved = self._embedder, self._work and self._work / "normal.safetensors"
        patches, bad_files = (
            NormalPatches(len(normal), embedder.hardware.device),
            BadFiles(len(normal), embedder.decoding),
        )
        start, saved_at = 0, time.monotonic()
        if saved and saved.exists():
            metadata, state = read_tensors(saved)
            read = state["rows"].tolist()
            skipped = sorted({*range(read[-1])} - {*read})
            if metadata["key"] == self._key and still_unreadable(embedder, normal, skipped, bad_files):
                patches.load_state(state)
                advance(start := read[-1] + 1)
                log.info(f"Resuming: {start:,} of {len(normal):,} normal images were read before.")
        for image in patch_grids(embedder, normal, advance, bad_files, start):
            patches.add(image)
            if saved and (
                image.row == len(normal) - 1 or time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES
            ):
                write_tensors(saved, patches.state(), {"key": self._key})
                saved_at = time.monotonic()
        return patches

    def _left_out(self, row: int) -> Tensor | None:
        """A normal image would match itself, whatever it shows."""
        if (place := int(self._among_normal[row])) < 0:
            return None
        return self._head.related_to(self._learned_paths == self._normal.path(place))

    def _scores(self, tiles: Iterator[Patches]) -> list[float]:
        mosaic, scores = None, []
        for tile in tiles:
            distances = self._head(tile.grid, self._left_out(tile.row))
            scores.append(score_of(distances))
            if self._maps:
                mosaic = mosaic or Mosaic(tile, LONGEST_MAP)
                mosaic.add(tile, distances[None])
        if self._maps and mosaic:
            picture = anomaly_picture(mosaic, float(self._head.threshold))
            save_picture(picture, self._maps.staged / self._names[mosaic.file])
        return scores

    def _answers(self, advance: Advance) -> Iterator[tuple[int, Row]]:
        images, maps, names, drawn = self.images, self._maps, self._names, []
        threshold = float(self._head.threshold)
        settings = self._key, self._learned_rows, threshold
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
            "normal": len(self._learned_rows),
            "skipped_files": len(self._bad_files.reasons) + len(self.images.uncut),
            "skipped_normal": self._skipped_normal,
            "anomalous": self._flagged,
            "threshold": float(self._head.threshold),
            "false_alarms": self._head.false_alarms,
        }
