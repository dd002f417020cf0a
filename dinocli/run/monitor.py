"""Scoring the model during a run: k-NN where there are labels, and the features' effective rank."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import starmap

import numpy as np
import torch
from torch import Tensor

from dinocli import ranks
from dinocli.analysis.cautions import warn_of_rows_left_out, warn_of_the_sets
from dinocli.analysis.knn import knn_rankings, usable_k
from dinocli.analysis.linear import linear_ranking
from dinocli.analysis.scores import Scores
from dinocli.analysis.split import (
    EvalSplit,
    copies_in,
    refuse_two_labels,
    sampled_sides,
    single_set_rows,
    single_set_split,
    with_copies,
)
from dinocli.data.decode.bad_files import BadFiles
from dinocli.data.sources.columns import Columns
from dinocli.data.sources.finding import find_images
from dinocli.data.sources.image_set import ImageSet, Indices
from dinocli.data.sources.mask_sets import is_mask_set
from dinocli.data.views.fitting import Frame, fitted_batches
from dinocli.data.views.randomness import fixed_sample
from dinocli.errors import DinoError, UserError
from dinocli.features.embedded import Embedded
from dinocli.features.embedder import Embedder, FeatureSpec, Vectors
from dinocli.plan.plan import RANK_SAMPLE, Plan
from dinocli.run.health import effective_rank
from dinocli.run.mask_scores import MaskMonitor, MasksScored, masks_to_score
from dinocli.run.progress import COPIES, NOT_ASKED, Outcomes, Progress
from dinocli.weights.model import Model

_CACHE_BYTES, _PIXELS_SIDE = 2**28, 32


def images_to_score(name: str, columns: Columns, most: int | None) -> ImageSet:
    if is_mask_set(name):
        return masks_to_score(name, most)
    labelled = find_images([name], columns)
    refuse_two_labels(labelled, name)
    sides = single_set_rows(labelled, name)[:2]
    warn_of_rows_left_out(labelled, np.union1d(*sides), name)
    return sampled_sides(labelled, sides, most)


@dataclass(frozen=True)
class Scored:
    """One model on the labelled images."""

    split: EvalSplit
    queries: Indices  # their places among the labelled images
    images: int
    knn: Scores

    @property
    def figures(self) -> dict[str, float]:
        return {"knn_top1": self.knn.summary()["top1"]}

    def outcomes(self, scores: Scores | None = None) -> Outcomes:
        outcomes = np.full(self.images, NOT_ASKED, np.int8)
        outcomes[self.queries] = (scores or self.knn).hits
        return outcomes

    def probe(self, device: torch.device) -> Outcomes | None:
        """None where there are too few images or groups to hold some out."""
        try:
            return self.outcomes(Scores.of(self.split, linear_ranking(self.split, device)[0]))
        except UserError:
            return None


@dataclass(frozen=True)
class Evaluation:
    figures: dict[str, float]
    scored: Scored | MasksScored | None
    embedder: Embedder
    sample: ImageSet  # of the training images
    sample_vectors: Vectors


class _FixedImages:
    """Images that are embedded again and again, decoded once if they are small enough to keep."""

    def __init__(self, images: ImageSet, bad_files: BadFiles) -> None:
        self.images, self._bad_files = images, bad_files
        self._kept: dict[Frame, list[tuple[Indices, Tensor]]] = {}

    def fitted(self, frame: Frame, embedder: Embedder) -> Iterator[tuple[Indices, Tensor]]:
        if self._kept.get(frame):
            yield from self._kept[frame]
            return
        kept = []
        small = len(self.images) * frame.height * frame.width * len(frame.padding) <= _CACHE_BYTES
        with closing(
            fitted_batches(self.images, frame, embedder.decoding, embedder.batch_size, self._bad_files)
        ) as batches:
            for rows, pixels in batches:
                yield rows, pixels
                if small:
                    kept.append((rows, pixels.clone()))
        self._kept = {frame: kept}

    def embed(self, embedder: Embedder, advance: Callable[[int], None]) -> tuple[Indices, Vectors]:
        all_rows, vectors = [np.empty(0, np.int64)], [np.empty((0, *embedder.shape), np.float32)]
        for rows, batch in starmap(embedder.together, self.fitted(embedder.frame, embedder)):
            all_rows.append(rows)
            vectors.append(batch)
            advance(len(rows))
        embedded = np.concatenate(vectors)
        if not np.isfinite(embedded).all():
            raise DinoError(
                "The model's features are not finite, so the run stops. Start again with a lower "
                "optimizer.lr."
            )
        return np.concatenate(all_rows), embedded


class Monitor:
    def __init__(self, plan: Plan, bad_training_files: BadFiles, progress: Progress) -> None:
        self._plan, images = plan, plan.used_images
        self._sample = _FixedImages(images.take(fixed_sample(len(images), RANK_SAMPLE)), bad_training_files)
        labelled = plan.labelled
        bad_files, self._progress = BadFiles(len(labelled or ()), plan.decoding), progress
        self._labelled = _FixedImages(labelled, bad_files) if labelled else None
        self.unreadable = bad_files.reasons  # of the labelled images
        self._masks = MaskMonitor(plan, labelled) if labelled and plan.scores_masks else None
        self._k: int | None = None

    def embedder(self, model: Model) -> Embedder:
        return Embedder(model, FeatureSpec(), self._plan.hardware, self._plan.decoding)

    def evaluate(self, model: Model, advance: Callable[[int], None]) -> Evaluation:
        embedder = self.embedder(model)
        rows, vectors = self._sample.embed(embedder, advance)
        scored = self.score(model, advance) if self._labelled else None
        figures = {"effective_rank": effective_rank(vectors), **(scored.figures if scored else {})}
        return Evaluation(figures, scored, embedder, self._sample.images.take(rows), vectors)

    def score(self, model: Model, advance: Callable[[int], None]) -> Scored | MasksScored:
        if self._masks:
            return self._masks.score(model, advance)
        assert self._labelled is not None
        return self._scored(*self._labelled.embed(self.embedder(model), advance))

    def score_pixels(self, embedder: Embedder) -> Scored:
        """Whole images, with their values as the features."""
        assert self._labelled is not None
        side = min(embedder.model.size, _PIXELS_SIDE)
        frame = embedder.model.preprocessing.frame(side, side, "squash")
        parts = [(rows, pixels.flatten(1).float()) for rows, pixels in self._labelled.fitted(frame, embedder)]
        rows, vectors = zip(*(each for turn in map(ranks.gathered, parts) for each in turn), strict=True)
        return self._scored(np.concatenate(rows), torch.cat(vectors).numpy())

    def _scored(self, rows: Indices, vectors: Vectors) -> Scored:
        plan, labelled = self._plan, self._labelled
        assert labelled is not None
        split = single_set_split(
            Embedded.of(labelled.images.take(rows), vectors, plan.decoding, {}), str(plan.recipe.data.eval)
        )
        places = rows[split.references.rows], rows[split.queries.rows]
        if COPIES not in self._progress.outcomes:  # found once, so that every step is scored alike
            copies = np.full(len(labelled.images), -1)
            copies[places[1]], copies[places[0]] = copies_in(split, plan.hardware.device)
            self._progress.outcomes[COPIES] = copies
        copies = self._progress.outcomes[COPIES].astype(np.int64)
        split = with_copies(split, (copies[places[1]], copies[places[0]]), says=self._k is None)
        if self._k is None:
            warn_of_the_sets(split)
            self._k = usable_k(plan.k, split)
        ranking = knn_rankings(split, [self._k], plan.hardware.device, fits_classes=plan.k is None)[self._k]
        return Scored(split, rows[split.queries.rows], len(labelled.images), Scores.of(split, ranking))
