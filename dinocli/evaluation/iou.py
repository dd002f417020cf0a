"""Scoring masks by intersection over union, and whether two models' scores really differ."""

import os
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

import numpy as np
import numpy.typing as npt

from dinocli.data.annotations.mask_set import MaskSet
from dinocli.data.annotations.mask_values import UNMARKED, Mask
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.loader import Stream, generator
from dinocli.embedding.embedder import Embedder
from dinocli.embedding.patches import patch_grids
from dinocli.errors import UserError, abbreviate, log
from dinocli.evaluation.intervals import FEWEST_GROUPS, Change
from dinocli.heads.masks import Votes, mask_blocks
from dinocli.heads.patch_vote import PATCH_NEIGHBOURS, PATCH_TEMPERATURE, fit_vote
from dinocli.options import Advance

# [queries, 2, classes]: the pixels in the intersection and in the union; 0 for a query that was not read.
Overlaps = npt.NDArray[np.int64]
_RESAMPLES = 1000


def overlap(truth: Mask, guess: Mask, classes: list[int]) -> npt.NDArray[np.int64]:
    marked = truth != UNMARKED
    truth = truth[marked]
    guess = guess[marked]
    both, wanted, given = (
        np.bincount(each, minlength=UNMARKED + 1) for each in (truth[truth == guess], truth, guess)
    )
    return np.stack([both, wanted + given - both])[:, classes]


def ious(totals: npt.NDArray[Any]) -> npt.NDArray[np.float64]:
    """Percent, from [..., 2, classes]. Not a number for a class that is neither there nor predicted."""
    with np.errstate(invalid="ignore"):
        return np.asarray(100 * totals[..., 0, :] / totals[..., 1, :])


def mean_iou(overlaps: Overlaps) -> float:
    return float(np.nanmean(ious(overlaps.sum(0))))


def miou_change(before: Overlaps, after: Overlaps) -> dict[str, Any]:
    """The change of mIoU, with a 95% interval from resampling the images."""
    count = len(before)
    scores = {"before": mean_iou(before), "after": mean_iou(after)}
    ends = [-100.0, 100.0]
    rng = generator(0, Stream.SAMPLES)
    if count >= FEWEST_GROUPS:
        changes = []
        pair = np.stack([before, after], axis=1).astype(np.float64)
        for _ in range(_RESAMPLES):
            drawn = ious(np.tensordot(np.bincount(rng.integers(count, size=count), minlength=count), pair, 1))
            changes += [] if np.isnan(drawn).all() else [float(np.diff(np.nanmean(drawn, axis=1))[0])]
        ends = np.quantile(changes, [0.025, 0.975]).tolist()
    change = Change(scores["after"] - scores["before"], ends[0], ends[1], count)
    return {"result": change.verdict, "queries": count, **asdict(change), **scores}


@dataclass(frozen=True)
class MaskSplit:
    examples: MaskSet
    queries: MaskSet

    def check(self) -> None:
        self.examples.check_as_examples()
        if len(self.examples.images) == 1 and self.shared():
            raise UserError("There is one image with a mask, so there is nothing to compare it with.")
        if unknown := sorted(set(self.queries.classes) - set(self.examples.classes)):
            names = abbreviate(self.queries.names[each] for each in unknown)
            log.warning(f"No example has a pixel of class {names}, so its IoU is 0.")

    @property
    def classes(self) -> list[int]:
        """Those of the queries. A stray guess of another class costs only the class that it replaces."""
        return self.queries.classes

    def shared(self) -> dict[int, int]:
        """The queries that are examples too, each with its row there."""
        rows = {os.path.realpath(path): row for row, path in enumerate(self.examples.images.paths())}
        files = enumerate(map(os.path.realpath, self.queries.images.paths()))
        return {query: rows[file] for query, file in files if file in rows}

    def overlaps(
        self,
        embedder: Embedder,
        advance: Advance,
        k: int = PATCH_NEIGHBOURS,
        temperature: float = PATCH_TEMPERATURE,
        skipped: set[str] | None = None,
    ) -> Overlaps:
        """The files that cannot be read are added to `skipped`."""
        bad_files = [BadFiles(len(side.tiles), embedder.decoding) for side in (self.examples, self.queries)]
        grids = patch_grids(embedder, self.examples.tiles, advance, bad_files[0])
        head = fit_vote(self.examples, grids, embedder.hardware.device, k, temperature)
        shared = self.shared()
        found = np.zeros((len(self.queries.images), 2, len(self.classes)), np.int64)
        tiles = patch_grids(embedder, self.queries.tiles, advance, bad_files[1])
        for file, own in groupby(tiles, lambda tile: tile.file):
            votes = (Votes(tile.box, head(tile.grid, shared.get(file))) for tile in own)
            for box, guess in mask_blocks(self.queries.masks[file].size, votes, self.examples.classes):
                found[file] += overlap(self.queries.mask(file, box), guess, self.classes)
        if skipped is not None:
            skipped.update(*(each.reasons for each in bad_files))
        return found
