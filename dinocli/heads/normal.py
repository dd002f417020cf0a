"""Learning what is normal: a bounded bank of patches, and the scores of normal images without themselves."""

import copy
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from dinocli.data.decode.decoding import BadFiles, DecodeIssues, decode
from dinocli.data.finding import places_among
from dinocli.data.image_set import ImageSet, Indices
from dinocli.data.loader import fixed_sample
from dinocli.embedding.copies import find_copies
from dinocli.embedding.embedder import Embedder
from dinocli.embedding.embeddings import Embedded, Selection
from dinocli.embedding.journal import still_unreadable
from dinocli.embedding.kept import KeptWork, digest, settings_of, stamp_of
from dinocli.embedding.patches import patch_grid, patch_grids
from dinocli.errors import log
from dinocli.heads.anomalies import FEWEST_NORMAL, AnomalyHead, lengths
from dinocli.options import Advance, ProgressBar

CAPACITY = 2**14  # 25 MB for ViT-S, and all the patches of 16 images at 448 px
_SEARCH_WIDTH = 128
_PATCHES_AT_ONCE = 1024
_RIDGE = 1  # in mean eigenvalues; from 0.3 to 3, the AUROC is the same within half a point
_ROUNDING = 1e-4  # of the features' mean square. Identical normal images would give a covariance of 0.
# Files that are scored, of which fewer are taken if they have many tiles.
_MOST_HELD_OUT = 200
_FEWEST_HELD_OUT = 39
_TILES_HELD_OUT = 2000
_MOST_NAMED_ALIKE = 5  # on each side of a file, in the order of their names
# A mirror or not, and then quarter turns. One is learned if it raises normal scores by at most this factor.
_TURNS = ((True, 0), (True, 2), (False, 2), (False, 1), (False, 3))
_MOST_TURNED = 8
_AS_NORMAL = 1.1
_PLAINLY_WORSE = 0.5  # summed over the images so far, beyond that factor. Then the rest are not tried.
_SHARE_FOR_A_COPY = 0.8  # of an image's score without the supposed copy, that it may have with it
_SECONDS_BETWEEN_SAVES = 30


class Coreset:
    """The patches that were furthest from all before them. A random sample would lose the rare ones."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.columns: dict[str, Tensor] = {}

    def add(self, grid: Tensor, owner: int) -> None:
        projection = torch.randn(grid.shape[-1], _SEARCH_WIDTH, generator=torch.Generator().manual_seed(0))
        for patches in grid.flatten(0, 1).to(self._device).split(_PATCHES_AT_ONCE):
            keys = patches.float() @ projection.to(self._device)
            old = self.columns
            apart = torch.cdist(keys, keys)
            novelty = apart.masked_fill_(torch.ones_like(apart, dtype=torch.bool).triu(), torch.inf).amin(1)
            if old:
                novelty = novelty.minimum(torch.cdist(keys, old["keys"]).amin(1))
            owners = torch.full((len(keys),), owner, device=self._device)
            new = {"patches": patches.half(), "owners": owners, "keys": keys, "novelty": novelty}
            joined = {name: torch.cat([old[name], each]) if old else each for name, each in new.items()}
            kept = joined["novelty"].argsort(descending=True, stable=True)[:CAPACITY]
            self.columns = {name: each[kept] for name, each in joined.items()}


class Calibration:
    """A head, and the distances that it gives a normal image when all that is related to it is left out."""

    def __init__(
        self, bank: Coreset, grids: Mapping[int, Tensor], units: list[Indices], area: int, files: Indices
    ) -> None:
        """`files` numbers each normal row's file, in the order of their names. Rows that share a number in
        any of `units` are related too.
        """
        patches = bank.columns["patches"]
        self._owners = bank.columns["owners"]
        self.units = units
        self._files = files
        rows = patches.float()
        self._floor = _ROUNDING * float(rows.square().mean())
        mean = rows.mean(0)
        rows -= mean
        axes = torch.linalg.eigh((rows.T @ rows).cpu())[1][:, -_SEARCH_WIDTH:].contiguous().to(rows)
        tensors = {"patches": patches, "mean": mean, "axes": axes, "whitening": torch.empty(0)}
        self.head = AnomalyHead(tensors | {"held_out": torch.empty(0, dtype=torch.float64)}, area)
        self._residuals = {
            row: self._sample(row, grid, CAPACITY // len(grids)) for row, grid in grids.items()
        }
        self._scatter = sum(each.T @ each for each in self._residuals.values())
        self.head.whitening = self._whitening(np.zeros(len(files), bool))

    def related(self, row: int) -> npt.NDArray[np.bool_]:
        """Shots of one object are named alike. Of a few files, all but one are needed for a fair score."""
        reach = min(int(self._files.max()) // 8, _MOST_NAMED_ALIKE)
        is_near = np.abs(self._files - self._files[row]) <= reach
        return np.asarray(np.any([is_near, *(codes == codes[row] for codes in self.units)], axis=0))

    def barred(self, row: int) -> Tensor | None:
        """The bank's patches that are related to a row, or None if there are no others."""
        is_barred = torch.from_numpy(self.related(row)).to(self._owners.device)[self._owners]
        return None if is_barred.all() else is_barred

    def _sample(self, row: int, grid: Tensor, count: int) -> Tensor:
        patches = grid.flatten(0, 1)
        chosen = fixed_sample(len(patches), count)
        if (is_barred := self.barred(row)) is None:  # each patch's neighbour stands in for another image's
            return (patches[chosen].float() - patches[chosen - 1]).to(self.head.mean)
        return self.head.residuals(patches[chosen], is_barred)

    def _whitening(self, is_left_out: npt.NDArray[np.bool_]) -> Tensor:
        left_out = [each for row, each in self._residuals.items() if is_left_out[row]]
        count = sum(map(len, self._residuals.values())) - sum(map(len, left_out))
        if not count:
            return self.head.whitening
        covariance = torch.as_tensor((self._scatter - sum(each.T @ each for each in left_out)) / count).cpu()
        identity = torch.eye(len(covariance))
        ridge = _RIDGE * covariance.diagonal().mean() + self._floor
        factor = torch.linalg.cholesky(covariance + ridge * identity)
        whitening = torch.linalg.solve_triangular(factor, identity, upper=False).T
        typical = max(float(len(identity) - ridge * whitening.square().sum()), 1) ** 0.5
        return torch.div(whitening, typical).contiguous().to(self.head.mean)

    def distances(self, grid: Tensor, row: int) -> Tensor:
        residuals = self.head.residuals(grid.flatten(0, 1), self.barred(row))
        return lengths(residuals @ self._whitening(self.related(row))).view(grid.shape[:2]).cpu()

    def score(self, grid: Tensor, row: int) -> float:
        return self.head.score(self.distances(grid, row))


class AnomalyFitter:
    """Learns from the images at once. With a `work` folder, it goes on after a stop."""

    def __init__(
        self, images: ImageSet, embedder: Embedder, progress: ProgressBar, work: Path | None
    ) -> None:
        self.images = images
        self._embedder = embedder
        self._kept = KeptWork(work and work / "normal.sqlite")
        self.key = digest([settings_of(embedder), [stamp_of(images, row) for row in range(len(images))]])
        self._files = np.unique(list(map(images.file_of, range(len(images)))), return_inverse=True)[1]
        files = int(self._files.max()) + 1
        most = min(max(_TILES_HELD_OUT * files // len(images), _FEWEST_HELD_OUT), _MOST_HELD_OUT)
        self._held_out = np.flatnonzero(np.isin(self._files, fixed_sample(files, most)))
        self._bank = Coreset(embedder.hardware.device)
        self._bad_files = BadFiles(len(images), embedder.decoding)
        self.rows: list[int] = []  # those that could be read
        self._means: list[Tensor] = []  # of each one's patches, by which copies are found
        self._grids: dict[int, Tensor] = {}  # of some of those held out; the others are read again
        self._done: dict[str, Tensor] = {}  # what the later stages have found
        self._saved_at = time.monotonic()
        self._resume()
        with progress("Reading the normal images", len(images)) as advance:
            self._read(advance)
        self._units = self._find_units()
        self.calibration = self._calibrated()
        with progress("Turning the normal images", len(_TURNS)) as advance:
            self._learn_turns(advance)
        self._part_false_copies()
        if "scores" not in self._done:
            with progress("Scoring the normal images", len(self._held_out)) as advance:
                self._done["scores"] = torch.tensor(self._scores(advance), dtype=torch.float64)
            self._save(is_due=True)
        self.head = self.calibration.head
        self.head.held_out = self._done["scores"]

    def _resume(self) -> None:
        if not (state := self._kept.tensors(self.key)):
            return
        rows = state["rows"].tolist()
        skipped = sorted({*range(len(self.images) if "done.turns" in state else rows[-1])} - {*rows})
        if still_unreadable(self._embedder, self.images, skipped, self._bad_files):

            def part(prefix: str) -> dict[str, Tensor]:
                return {
                    name.removeprefix(prefix): each for name, each in state.items() if name.startswith(prefix)
                }

            self.rows = rows
            self._means = list(state["means"])
            self._done = part("done.")
            self._grids = dict(sorted((int(row), grid) for row, grid in part("grid.").items()))
            device = self._embedder.hardware.device
            self._bank.columns = {name: each.to(device) for name, each in part("bank.").items()}
            log.info(f"Resuming: {rows[-1] + 1:,} of {len(self.images):,} normal images were read before.")

    def _save(self, is_due: bool = False) -> None:
        if self._kept.path and (is_due or time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES):
            parts: dict[str, Mapping[Any, Tensor]] = {
                "bank": self._bank.columns,
                "grid": self._grids,
                "done": self._done,
            }
            state = {
                f"{part}.{name}": each.cpu() for part, named in parts.items() for name, each in named.items()
            }
            state |= {"rows": torch.tensor(self.rows), "means": torch.stack(self._means)}
            self._kept.put_tensors(self.key, state)
            self._saved_at = time.monotonic()

    def _read(self, advance: Advance) -> None:
        wanted = set(self._held_out[fixed_sample(len(self._held_out), _MOST_HELD_OUT)].tolist())
        advance(start := self.rows[-1] + 1 if self.rows else 0)
        for image in patch_grids(self._embedder, self.images, advance, self._bad_files, start):
            self._bank.add(image.grid, image.row)
            self.rows.append(image.row)
            self._means.append(image.grid.mean((0, 1)))
            if image.row in wanted or not self._grids:
                self._grids[image.row] = image.grid.half()
            self._save()

    def _find_units(self) -> list[Indices]:
        """Each row's group, and its picture. Files are copies only if all their tiles are."""
        rows = np.array(self.rows)
        groups = self.images.groups.codes.astype(np.int64)
        count = len(self.images)
        vectors = torch.stack(self._means).numpy()
        decoding = self._embedder.decoding
        means = Selection(Embedded.of(self.images.take(rows), vectors, decoding, {}), np.arange(len(rows)))
        copies = np.full(count, -1)
        copies[rows] = find_copies([means], self._embedder.hardware.device).codes
        seen: dict[bytes, int] = {}
        of_files = np.split(copies, np.flatnonzero(np.diff(self._files)) + 1)
        pictures = np.array([seen.setdefault(codes.tobytes(), file) for file, codes in enumerate(of_files)])
        return [np.where(groups >= 0, groups, -1 - np.arange(count)), pictures[self._files]]

    def _calibrated(self) -> Calibration:
        rows, columns = self._embedder.grid
        return Calibration(self._bank, self._grids, self._units, rows * columns, self._files)

    def _turned(self, rows: list[int], is_mirrored: bool, quarters: int) -> Iterator[tuple[int, Tensor]]:
        for row in rows:
            if (
                pixels := decode(self.images, row, self._embedder.decoding, np.inf, DecodeIssues())
            ) is not None:
                yield (
                    row,
                    patch_grid(self._embedder, (pixels.flip(1) if is_mirrored else pixels).rot90(quarters)),
                )

    def _as_normal(self, rows: list[int], turn: tuple[bool, int]) -> dict[int, Tensor]:
        """The rows' turned grids, or none if they score clearly higher than they do unturned."""
        scorer = self.calibration
        grids = {}
        excess = 0.0
        for row, grid in self._turned(rows, *turn):
            turned, plain = (scorer.score(each, row) for each in (grid, self._grids[row]))
            grids[row] = grid
            excess = excess + turned / max(plain, 1e-6) - _AS_NORMAL
            if excess > _PLAINLY_WORSE:
                break
        return grids if excess <= 0 else {}

    def _learn_turns(self, advance: Advance) -> None:
        """Only turns that would pass as normal anyway are added, so a part that lies askew stays a fault."""
        rows = [row for row in self._grids if self.calibration.barred(row) is not None]
        rows = [rows[at] for at in fixed_sample(len(rows), _MOST_TURNED)]
        advance(done := int(self._done.get("turns", 0)))
        for number, turn in enumerate(_TURNS[done:], done + 1):
            if grids := self._as_normal(rows, turn):
                for row, grid in grids.items():
                    self._bank.add(grid, row)
                self.calibration = self._calibrated()
            self._done["turns"] = torch.tensor(number)
            self._save()
            advance(1)

    def _part_false_copies(self) -> None:
        """A fixed camera gives all parts one thumbnail. Only a true copy matches the worst patches too."""
        (groups, pictures) = self._units
        cautious = self.calibration
        bold = copy.copy(cautious)
        scores = dict[int, Tensor]()
        bold.units = [groups]
        for row, grid in self._grids.items():
            has_copies = len({*self._files[pictures == pictures[row]]}) > 1
            if has_copies and cautious.barred(row) is not None:
                pair = torch.tensor([each.score(grid, row) for each in (bold, cautious)])
                scores[self._files[row]] = pair.maximum(scores.get(self._files[row], pair))
        if distinct := [file for file, (near, far) in scores.items() if near > _SHARE_FOR_A_COPY * far]:
            self._units = [groups, np.where(np.isin(self._files, distinct), -1 - self._files, pictures)]
            self.calibration = self._calibrated()

    def _scores(self, advance: Advance) -> list[float]:
        """One for each held-out picture: that of its worst tile. There are none if they are too few."""
        scorer = self.calibration
        pictures = self._units[1]
        scores = dict[int, float]()
        first: dict[int, int] = {}
        for row in np.intersect1d(self._held_out, self.rows).tolist():
            file = first.setdefault(pictures[row], self._files[row])
            if file == self._files[row] and scorer.barred(row) is not None:
                grid = self._grids.get(row)
                for _, each in self._turned([row], False, 0) if grid is None else [(row, grid)]:
                    scores[file] = max(scores.get(file, 0), scorer.score(each.half(), row))
            advance(1)
        return list(scores.values()) if len(scores) >= FEWEST_NORMAL else []

    def rows_of(self, images: ImageSet) -> Indices:
        """Each image's row among the normal ones, or -1."""
        return places_among(images, self.images)
