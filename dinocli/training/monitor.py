"""Evaluating the model during a run, and watching for collapse."""

import time
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dinocli import distributed
from dinocli.data.annotations.mask_layouts import find_labelled, find_mask_set, is_mask_set, sides_of
from dinocli.data.annotations.mask_set import MaskSet
from dinocli.data.cropping import whole_images
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.decoded import DecodedImages
from dinocli.data.image_set import ImageSet, Indices
from dinocli.data.loader import fixed_sample
from dinocli.data.preprocessing import Resizer
from dinocli.embedding.embedder import Embedder, FeatureSpec, Vectors, images_a_second
from dinocli.embedding.embeddings import Embedded
from dinocli.embedding.patches import patch_embedder
from dinocli.errors import DinoError, UserError, log
from dinocli.evaluation.iou import MaskSplit, Overlaps, mean_iou
from dinocli.evaluation.scores import NumberScores, Scores, knn_scores, linear_scores, percent, usable_k
from dinocli.evaluation.splits import (
    EvalSplit,
    copies_in,
    is_regression,
    refuse_two_labels,
    sampled_sides,
    single_set_rows,
    single_set_split,
    warn_of_rows_left_out,
    warn_of_the_sets,
    with_copies,
)
from dinocli.options import Advance, Columns
from dinocli.training.budget import usual_log_every
from dinocli.training.plan import MASK_SIZE, RANK_SAMPLE, Plan
from dinocli.training.verdict import CHECKS_IN_A_ROW, COPIES, NOT_ASKED, Outcomes, Progress, score_in
from dinocli.weights.model import Model

# Guesses. A fresh model says the same of every image for some steps, and one bad step proves nothing.
_EARLIEST_CHECK = 20
_BAD_STEPS_IN_A_ROW = 5


def effective_rank(features: Vectors) -> float:
    """RankMe (Garrido et al. 2023): the exponential of the entropy of the singular values."""
    singular = torch.linalg.svdvals(torch.from_numpy(features).double())
    return float(torch.special.entr(singular / singular.sum().clamp_min(1e-30)).sum().exp())


class HealthWatch:
    """Looks for a collapse, however seldom the run logs, and for steps that are not finite."""

    def __init__(self, plan: Plan, progress: Progress) -> None:
        self._plan = plan
        self._progress = progress
        self._has_warned = False
        self._bad_steps = 0

    def is_due(self, step: int) -> bool:
        steps = self._plan.schedule.step_budget.total(step - 1)
        frozen, warmup = self._plan.schedule.warmups(steps)
        return step > max(frozen or warmup, _EARLIEST_CHECK) and (
            step % usual_log_every(steps) == 0 or step == steps
        )

    def record(self, step: int, figures: Mapping[str, float], saved_step: int) -> None:
        """Takes every step's figures in turn, though perhaps some steps later."""
        progress = self._progress
        finite = bool(figures["finite"])
        progress.skipped_steps += not finite
        progress.backbone_steps += finite and self._plan.schedule.trains_backbone(step - 1)
        if finite and self.is_due(step) and self._plan.method.bounds():
            self._check_collapse(step, figures)
        # In fp16, overflow is how the loss scale finds its level.
        self._bad_steps = 0 if finite or figures["loss_scale"] > 1 else self._bad_steps + 1
        if self._bad_steps == _BAD_STEPS_IN_A_ROW:
            raise DinoError(
                f"The loss or gradient was not finite for {_BAD_STEPS_IN_A_ROW} steps in a row, up to step "
                f"{step:,}. The files of step {saved_step:,} are untouched. "
                "Resume with --precision fp32, or start again with a lower optimizer.lr."
            )

    def _check_collapse(self, step: int, figures: Mapping[str, float]) -> None:
        progress = self._progress
        found = self._plan.method.collapse(figures)
        progress.collapse_checks += 1
        progress.collapse_streak = progress.collapse_streak + 1 if found else 0
        progress.collapse = found.kind if found and progress.collapse_streak >= CHECKS_IN_A_ROW else None
        if found and progress.collapse and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"Step {step:,}: the model gives every image the same output ({found.kind}). {found.advice}"
            )

    def check_trained(self) -> None:
        if not self._progress.backbone_steps:
            raise DinoError(
                "No step trained the backbone, because the loss or gradient was never finite. Start again "
                "with --precision fp32 --overwrite, and check that the images are not blank."
            )


def masks_to_score(source: str, most: int | None) -> ImageSet:
    found = find_mask_set(source)
    return sampled_sides(found, sides_of(found), most)


@dataclass(frozen=True)
class MasksScored:
    overlaps: Overlaps
    classes: list[int]

    @property
    def figures(self) -> dict[str, float]:
        return {"miou": mean_iou(self.overlaps)}

    def outcomes(self) -> Overlaps:
        """The outcomes by the class's own number, so that a summary can name it."""
        outcomes = np.zeros((len(self.overlaps), 2, self.classes[-1] + 1), np.int64)
        outcomes[..., self.classes] = self.overlaps
        return outcomes

    def probe(self, device: torch.device) -> None:
        return None


class MaskMonitor:
    def __init__(self, plan: Plan, labelled: ImageSet) -> None:
        (whole,) = MaskSet.checked([labelled], plan.decoding)
        self._plan = plan
        self._split = MaskSplit(*map(whole.take, sides_of(labelled)))
        self._split.check()

    def score(self, model: Model, advance: Advance) -> MasksScored:
        embedder = patch_embedder(model, self._plan.hardware, self._plan.decoding, usual=MASK_SIZE)
        return MasksScored(self._split.overlaps(embedder, advance), self._split.classes)


_PIXELS_SIDE = 32
_ROOM_FOR_LABELLED = 0.25  # as a share of the room for the training images


Batches = Generator[tuple[Indices, Tensor], None, None]


def _embed(
    batches: Batches, images: ImageSet, embedder: Embedder, advance: Advance
) -> tuple[Indices, Vectors]:
    all_rows = [np.empty(0, np.int64)]
    vectors = [np.empty((0, *embedder.shape), np.float32)]
    advice = "The run stops. Start again with a lower optimizer.lr."
    with closing(batches):
        for rows, batch in embedder.embed_batches(batches, images, advice):
            all_rows.append(rows)
            vectors.append(batch)
            advance(len(rows))
    return np.concatenate(all_rows), np.concatenate(vectors)


def images_to_score(name: str, columns: Columns, most: int | None, task: str | None) -> ImageSet:
    if not task and is_mask_set(name):
        return masks_to_score(name, most)
    labelled = find_labelled(name, columns, task)
    refuse_two_labels(labelled, name)
    is_regression(labelled.labels, task, name)  # refuses labels that cannot be scored
    sides = single_set_rows(labelled, name)[:2]
    warn_of_rows_left_out(labelled, np.union1d(*sides), name)
    return sampled_sides(labelled, sides, most)


@dataclass(frozen=True)
class Scored:
    """One model on the labelled images."""

    split: EvalSplit
    queries: Indices  # their places among the labelled images
    images: int
    knn: Scores | NumberScores

    @property
    def figures(self) -> dict[str, float]:
        return {"knn_r2" if self.split.is_regression else "knn_top1": percent(self.knn.outcomes)}

    def outcomes(self, scores: Scores | NumberScores | None = None) -> Outcomes:
        outcomes: Outcomes = np.full(self.images, NOT_ASKED, np.int8)
        if self.split.is_regression:
            outcomes = np.full(self.images, np.nan)
        outcomes[self.queries] = (scores or self.knn).outcomes
        return outcomes

    def probe(self, device: torch.device) -> Outcomes | None:
        """Score a linear probe, unless there are too few images or groups to hold some out."""
        try:
            return self.outcomes(linear_scores(self.split, device)[0])
        except UserError:
            return None


@dataclass(frozen=True)
class Evaluation:
    figures: dict[str, float]
    scored: Scored | MasksScored | None
    embedder: Embedder
    sample: ImageSet  # of the training images
    sample_vectors: Vectors


class Monitor:
    def __init__(self, plan: Plan, bad_training_files: BadFiles, progress: Progress) -> None:
        self._plan = plan
        self._progress = progress
        self._bad_training_files = bad_training_files
        labelled = plan.labelled
        self._bad_labelled_files = BadFiles(len(labelled or ()), plan.decoding)
        self.unreadable = self._bad_labelled_files.reasons
        self._decoded: DecodedImages | None = None  # the labelled images, in the latest model's frame
        self._masks = MaskMonitor(plan, labelled) if labelled and plan.scores_masks else None
        self._k: int | None = None

    def _labelled_batches(self, resizer: Resizer, embedder: Embedder) -> Batches:
        """They are kept exactly as `embed` fits them, so that a run's scores are those of `knn-eval`."""
        labelled = self._plan.labelled
        assert labelled is not None
        resizer = resizer.uncropped() if labelled.tiles else resizer
        if self._decoded is None or self._decoded.shrink != resizer:
            self._decoded = None  # which frees its memory first
            device = self._plan.hardware.device
            self._decoded = DecodedImages(labelled, embedder.decoding, resizer, device, _ROOM_FOR_LABELLED)
        rows = np.arange(len(labelled))
        return whole_images(self._decoded, rows, resizer, embedder.batch_size, self._bad_labelled_files)

    def embedder(self, model: Model) -> Embedder:
        return Embedder(model, FeatureSpec(), self._plan.hardware, self._plan.decoding)

    def evaluate(self, model: Model, advance: Callable[[int], None]) -> Evaluation:
        embedder = self.embedder(model)
        plan = self._plan
        picked = fixed_sample(len(plan.decoded.images), RANK_SAMPLE)
        sample = plan.decoded.images.take(picked)
        batches = whole_images(
            plan.decoded, picked, embedder.resizer, embedder.batch_size, self._bad_training_files
        )
        rows, vectors = _embed(batches, sample, embedder, advance)
        scored = self.score(model, advance) if plan.labelled else None
        figures = {"effective_rank": effective_rank(vectors), **(scored.figures if scored else {})}
        return Evaluation(figures, scored, embedder, sample.take(rows), vectors)

    def score(self, model: Model, advance: Callable[[int], None]) -> Scored | MasksScored:
        if self._masks:
            return self._masks.score(model, advance)
        assert self._plan.labelled is not None
        embedder = self.embedder(model)
        batches = self._labelled_batches(embedder.resizer, embedder)
        return self._scored(*_embed(batches, self._plan.labelled, embedder, advance))

    def score_pixels(self, embedder: Embedder) -> Scored:
        """Whole images, with their values as the features."""
        side = min(embedder.model.size, _PIXELS_SIDE)
        resizer = embedder.model.preprocessing.resizer(side, side, "squash")
        parts = [
            (rows, each.flatten(1).float().cpu()) for rows, each in self._labelled_batches(resizer, embedder)
        ]
        rows, vectors = zip(
            *(each for turn in map(distributed.all_gather, parts) for each in turn), strict=True
        )
        return self._scored(np.concatenate(rows), torch.cat(vectors).numpy())

    def _scored(self, rows: Indices, vectors: Vectors) -> Scored:
        plan = self._plan
        labelled = plan.labelled
        assert labelled is not None
        split = single_set_split(
            Embedded.of(labelled.take(rows), vectors, plan.decoding, {}),
            str(plan.recipe.data.eval),
            plan.scores_numbers,
        )
        places = rows[split.references.rows], rows[split.queries.rows]
        if COPIES not in self._progress.outcomes:  # found once, so that every step is scored alike
            copies = np.full(len(labelled), -1)
            copies[places[1]], copies[places[0]] = copies_in(split, plan.hardware.device)
            self._progress.outcomes[COPIES] = copies
        copies = self._progress.outcomes[COPIES].astype(np.int64)
        split = with_copies(split, (copies[places[1]], copies[places[0]]), says=self._k is None)
        if self._k is None:
            warn_of_the_sets(split)
            self._k = usable_k(plan.k, split)
        scores = knn_scores(split, [self._k], plan.hardware.device, fits_classes=plan.k is None)[self._k]
        return Scored(split, rows[split.queries.rows], len(labelled), scores)


def evaluate(
    plan: Plan, monitor: Monitor, progress: Progress, model: Model, report: Callable[[int, int], None]
) -> tuple[Evaluation, Model | None]:
    """Returns the evaluation, and the model if it is the best so far. A stop on the way changes nothing."""
    start = plan.start if progress.step == 0 else None
    baselines = plan.other_baselines() if start else {}
    done = 0
    total = plan.images_scored + len(baselines) * len(plan.labelled or ())

    def advance(images: int) -> None:
        nonlocal done
        done += images
        report(min(done, total), total)  # masks without splits are read twice

    others = {name: monitor.score(baseline, advance) for name, baseline in baselines.items()}
    # First, because the first scoring looks for copies, and to a fresh model all images look alike.
    if progress.step == 0 and plan.labelled and plan.scores_pixels:
        others["pixels"] = monitor.score_pixels(monitor.embedder(model))
    model = (
        Model(start.step0_model.backbone, model.preprocessing, step=0, origin=plan.origin) if start else model
    )
    began = time.monotonic()
    evaluation = monitor.evaluate(model, advance)
    progress.durations["evaluation"] = time.monotonic() - began
    scored = evaluation.scored
    if start and plan.teacher:
        pair = {"teacher": monitor.embedder(plan.teacher), "student": evaluation.embedder}
        for (name, each), speed in zip(pair.items(), images_a_second(list(pair.values())), strict=True):
            arch = (plan.model if name == "student" else each.model).arch  # with the positions that are saved
            facts = {"size": each.model.size, "parameters": arch.parameter_count()}
            progress.costs[name] = facts | {"images_per_second": speed}
    if start and scored:
        own = others.pop("own", scored)
        progress.keep("own", own.figures | {"size": start.reference_model.size}, own.outcomes())
        _probe(own, "own", plan, progress)
    elif scored and progress.step == plan.steps and "own" in progress.evaluations:
        _probe(scored, "last", plan, progress)
    for name, other in others.items():
        progress.keep(name, other.figures, other.outcomes())
    is_best = progress.record(evaluation.figures, scored.outcomes() if scored else None)
    # A run must beat what the user would use instead. A teacher is not that: its student is for speed.
    if start and scored and not plan.teacher and score_in(own.figures) >= score_in(scored.figures):
        progress.keep("best", own.figures | {"size": start.reference_model.size}, own.outcomes())
        return evaluation, Model(
            start.reference_model.backbone, start.reference_model.preprocessing, step=0, origin=plan.origin
        )
    return evaluation, model if is_best else None


def _probe(scored: Scored | MasksScored, name: str, plan: Plan, progress: Progress) -> None:
    began = time.monotonic()
    if (outcomes := scored.probe(plan.hardware.device)) is not None:
        progress.outcomes[f"{name}.linear"] = outcomes
    progress.durations["probe"] = time.monotonic() - began
