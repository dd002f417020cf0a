"""Scoring the model during a run: k-NN where there are labels, and the features' effective rank."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import starmap

import numpy as np
from torch import Tensor

from dinocli.analysis.knn import knn_rankings, usable_k
from dinocli.analysis.scores import Scores
from dinocli.analysis.split import report, single_set_rows, single_set_split
from dinocli.data.decode.bad_files import BadFiles
from dinocli.data.sources.image_set import ImageSet, Indices
from dinocli.data.views.fitting import fitted_batches
from dinocli.data.views.randomness import fixed_sample
from dinocli.errors import DinoError
from dinocli.features.embedded import Embedded
from dinocli.features.embedder import Embedder, FeatureSpec, Vectors
from dinocli.plan.plan import RANK_SAMPLE, Plan
from dinocli.run.health import effective_rank
from dinocli.run.progress import NOT_ASKED, Outcomes
from dinocli.weights.model import Model

_CACHE_BYTES = 2**28


def images_to_score(labelled: ImageSet, name: str, most: int | None) -> ImageSet:
    sides = single_set_rows(labelled, name)[:2]
    return labelled.take(np.union1d(*(rows[fixed_sample(len(rows), most or len(rows))] for rows in sides)))


@dataclass(frozen=True)
class Evaluation:
    figures: dict[str, float]
    outcomes: Outcomes | None
    embedder: Embedder
    sample: ImageSet  # of the training images
    sample_vectors: Vectors


class _FixedImages:
    """Images that are embedded again and again, decoded once if they are small enough to keep."""

    def __init__(self, images: ImageSet, bad_files: BadFiles) -> None:
        self.images, self._bad_files = images, bad_files
        self._kept: list[tuple[Indices, Tensor]] | None = None

    def _batches(self, embedder: Embedder) -> Iterator[tuple[Indices, Tensor]]:
        frame, kept = embedder.frame, []
        small = len(self.images) * frame.height * frame.width * len(frame.padding) <= _CACHE_BYTES
        with closing(
            fitted_batches(self.images, frame, embedder.decoding, embedder.batch_size, self._bad_files)
        ) as batches:
            for rows, pixels in batches:
                yield rows, pixels
                if small:
                    kept.append((rows, pixels.clone()))
        self._kept = kept or None

    def embed(self, embedder: Embedder, advance: Callable[[int], None]) -> tuple[Indices, Vectors]:
        all_rows, vectors = [np.empty(0, np.int64)], [np.empty((0, *embedder.shape), np.float32)]
        for rows, batch in starmap(embedder.together, self._kept or self._batches(embedder)):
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
    def __init__(self, plan: Plan, bad_training_files: BadFiles) -> None:
        self._plan = plan
        self._sample = _FixedImages(
            plan.images.take(fixed_sample(len(plan.images), RANK_SAMPLE)), bad_training_files
        )
        self._labelled = plan.labelled and _FixedImages(
            plan.labelled, BadFiles(len(plan.labelled), plan.decoding)
        )
        self._k: int | None = None

    def evaluate(self, model: Model, advance: Callable[[int], None]) -> Evaluation:
        plan = self._plan
        embedder = Embedder(model, FeatureSpec(), plan.hardware, plan.decoding)
        rows, vectors = self._sample.embed(embedder, advance)
        figures, sample = (
            {"effective_rank": effective_rank(vectors)},
            (self._sample.images.take(rows), vectors),
        )
        if not self._labelled:
            return Evaluation(figures, None, embedder, *sample)
        rows, vectors = self._labelled.embed(embedder, advance)
        embedded = Embedded.of(self._labelled.images.take(rows), vectors, {})
        split = single_set_split(embedded, str(plan.recipe.data.eval))
        if self._k is None:
            report(split)
            self._k = usable_k(plan.k, split)
        scores = Scores.of(split, knn_rankings(split, [self._k], plan.hardware.device)[self._k])
        outcomes = np.full(len(self._labelled.images), NOT_ASKED, np.int8)
        outcomes[rows[split.queries.rows]] = scores.hits
        return Evaluation(figures | {"knn_top1": scores.summary()["top1"]}, outcomes, embedder, *sample)
