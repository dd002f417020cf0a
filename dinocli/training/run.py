"""A whole run, from a recipe to a summary: fresh, resumed or already finished."""

import shutil
import time
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from dinocli import distributed
from dinocli.data.annotations.mask_layouts import with_masks
from dinocli.data.finding import find_training_images, refuse_unused_columns
from dinocli.data.image_set import ImageSet
from dinocli.data.preprocessing import note_lost_detail
from dinocli.data.repeated_frames import has_video, without_repeated_frames
from dinocli.data.seen_examples import as_record, digests_of, seen_in_training_by
from dinocli.errors import UserError, bytes_in_words, log
from dinocli.evaluation.splits import warn_unless_above_guessing
from dinocli.hardware import choose_hardware
from dinocli.options import Columns, DecodeOptions
from dinocli.training.budget import check_schedule, memory_shortfall
from dinocli.training.examples import find_examples, refuse_overlap, with_examples
from dinocli.training.folder import EarlierRun, RunFolder, restore_newest
from dinocli.training.learner import Learner
from dinocli.training.listeners import Listener, MetricsFile, read_metrics
from dinocli.training.loop import Loop, deferred_stop
from dinocli.training.monitor import images_to_score
from dinocli.training.plan import CHECKPOINT_BYTES, Plan
from dinocli.training.planner import Inputs, fresh_planner
from dinocli.training.recipe.keys import flatten
from dinocli.training.recipe.schema import Recipe
from dinocli.training.resuming import check_same_run, follow_a_move, load_index, resumed_plan, save_index
from dinocli.training.verdict import Progress, Summary, summarise
from dinocli.weights.native import KEPT, checkpoints_in

_TRAIN_INDEX = "images-train.npz"
_EVAL_INDEX = "images-eval.npz"


def _sources(recipe: Mapping[str, Any]) -> list[str]:
    """Where the training images come from."""
    return [*recipe["data.train"], *filter(None, [recipe.get("data.examples")])]


@dataclass
class Run:
    requested: Recipe
    path: Path
    device: str = "auto"
    decoding: DecodeOptions = field(default_factory=DecodeOptions)
    overwrite: bool = False
    began: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if not self.requested.data.train:
            raise UserError(
                "There are no images to train on. Give --data IMAGES, or set data.train in the recipe."
            )
        self.folder = RunFolder(self.path)
        self.folder.check_usable()
        self._replaced = EarlierRun(self.folder)

    def preview(self) -> Plan:
        """The plan, with nothing written."""
        record = self._earlier_run()
        resumable = record is not None and self.folder.checkpoints.exists()
        return (
            self._resumed_plan(record, may_write=False)
            if record and resumable
            else self._fresh_plan(must_fit=False)
        )

    def train(self, listeners: Sequence[Listener] = ()) -> Summary:
        # A fresh run is planned before its folder exists, so that a mistake leaves nothing behind.
        plan = None if distributed.broadcast(self.path.exists()) else self._fresh_plan()
        writes = distributed.is_main()
        with ExitStack() as stack:
            if writes:
                stack.enter_context(self.folder.locked())
                stack.enter_context(self._replaced.guarded())
            record, self.requested = distributed.broadcast(
                (self._earlier_run() if writes else None, self.requested)
            )
            if record and record["summary"]:
                return {
                    "run": str(self.path),
                    "resumed_from": record["summary"]["steps"],
                    **record["summary"],
                }
            learner, progress = self._resume(record) if record else self._begin(plan or self._fresh_plan())
            plan = learner.plan
            first_step = progress.step
            listeners = (
                [self._replaced, MetricsFile(self.folder.metrics, progress.is_evaluated), *listeners]
                if writes
                else []
            )
            loop = Loop(learner, progress, self.folder, listeners, self.began)
            loop.run()
            stack.enter_context(deferred_stop())  # the rest takes a moment, and leaves a finished run
            summary = summarise(plan, progress, loop.pace.images_per_second())
            if "largest_class" in summary:
                warn_unless_above_guessing(
                    "The trained model", summary["knn"]["last"], summary["largest_class"]
                )
            self._write_record(plan, summary)
            if writes:  # only `head.reuse` reads a finished run's checkpoints
                self.folder.drop_checkpoints(
                    (plan.steps, summary.get("best_step", plan.steps)) if learner.student.heads else ()
                )
            for listener in listeners:
                listener.finished()
        return {"run": str(self.path), "resumed_from": first_step, **summary}

    def _earlier_run(self) -> dict[str, Any] | None:
        record = None if self.overwrite else self.folder.record()
        if record is None:
            return None
        # A run that ended before its first step has nothing to keep.
        if not (
            record["summary"]
            or checkpoints_in(self.folder.checkpoints)
            or self.folder.last.exists()
            or any(row["step"] for row in read_metrics(self.folder.metrics))
        ):
            return None
        self.requested, record = follow_a_move(self.requested, record, self.path)
        check_same_run(self.requested, record, self.folder)
        return record

    @property
    def _columns(self) -> Columns:
        data = self.requested.data
        return Columns(data.path_column, data.label_column, data.split_column, data.group_column, data.fps)

    @cached_property
    def _examples(self) -> ImageSet | None:
        source = self.requested.data.examples
        return find_examples(source, self._columns) if source else None

    def _training_images(self) -> ImageSet:
        data = self.requested.data
        columns = Columns(path=data.path_column, split=data.split_column, fps=data.fps)
        labelled = [data.eval, data.examples]
        refuse_unused_columns([*data.train, *filter(None, labelled)], columns)
        for_labels = Columns(label=data.label_column, group=data.group_column)
        refuse_unused_columns(list(filter(None, labelled)), for_labels, "as data.eval or data.examples")
        images = without_repeated_frames(find_training_images(data.train, columns), self.decoding)
        return with_examples(images, self._examples, not data.use_every_label) if self._examples else images

    def _labelled_images(self) -> ImageSet:
        settings = self.requested.eval
        return images_to_score(
            str(self.requested.data.eval), self._columns, settings.max_images, settings.task
        )

    def _fresh_plan(self, must_fit: bool = True) -> Plan:
        train = self.requested.train
        hardware = choose_hardware(self.device, train.precision)
        images = self._training_images()
        labelled = self._labelled_images() if self.requested.data.eval else None
        if self.requested.data.fps and not any(has_video(each) for each in (images, labelled) if each):
            raise UserError("data.fps samples video, and there is none among the images. Leave it out.")
        planner = fresh_planner(self.requested, Inputs(hardware, self.decoding, images, labelled))
        if len(set(distributed.all_gather(zlib.crc32(images.text)))) > 1:
            raise UserError(
                "The ranks see different images. Every machine needs the same files at the same paths."
            )
        plan = planner.plan(time.monotonic() - self.began)
        if plan.labelled:
            refuse_overlap(plan.labelled, str(self.requested.data.eval), self._examples, plan.origin)
        plan = replace(
            plan,
            origin=plan.origin | as_record([*seen_in_training_by(plan.origin), *digests_of(plan.examples)]),
        )
        if "data.tile" not in self.requested.given:
            side = plan.preprocessing.size
            note_lost_detail(plan.images, plan.decoding, plan.preprocessing.resizer(side, side))
        if shortfall := memory_shortfall(plan):
            if must_fit:
                raise UserError(shortfall)
            log.warning(shortfall)
        check_schedule(plan.schedule)
        if plan.scores_pixels and plan.scores_masks:
            raise UserError("eval.pixels needs classes, and data.eval has masks. Set it to false.")
        if plan.model.arch.mixes_images and (seen := plan.execution.micro_batch) < plan.batches.size:
            log.warning(
                f"This backbone has BatchNorm, which will see {seen} of a batch's images at a time. Another "
                "train.micro_batch_size, or another number of ranks, would give another result."
            )
        return plan

    def _resumed_plan(self, record: dict[str, Any], may_write: bool) -> Plan:
        indexes = self.folder.checkpoints
        data = self.requested.data
        then = record["paths_were"]
        sources = _sources(then), _sources(flatten(self.requested))
        images = load_index(indexes / _TRAIN_INDEX, *sources, self._training_images, may_write)
        labelled = None
        if data.eval:
            sources = [then["data.eval"]], [data.eval]
            labelled = load_index(indexes / _EVAL_INDEX, *sources, self._labelled_images, may_write)
            if not labelled.labels.used:  # the stored list has no column for masks
                labelled = with_masks(labelled, data.eval)
        return resumed_plan(self.requested, record, self.device, self.decoding, images, labelled)

    def _begin(self, plan: Plan) -> tuple[Learner, Progress]:
        given = {"model.init": plan.start.init_model} if plan.start else {}
        for role, model in (({"The teacher": plan.teacher} if plan.teacher else {}) | given).items():
            if model.source and Path(model.source).resolve().parent == self.path.resolve():
                raise UserError(
                    f"{role} is in {self.path}, which this run would overwrite. Give --out another folder."
                )
        learner = Learner(plan)
        if distributed.is_main():
            self._check_disk(plan)
            self._replaced.set_aside()
            self._write_record(plan)
            save_index(self.folder.checkpoints / _TRAIN_INDEX, plan.images, _sources(flatten(plan.recipe)))
            if plan.labelled:
                save_index(self.folder.checkpoints / _EVAL_INDEX, plan.labelled, [str(plan.recipe.data.eval)])
        return learner, Progress()

    def _resume(self, record: dict[str, Any]) -> tuple[Learner, Progress]:
        learner = Learner(self._resumed_plan(record, may_write=distributed.is_main()))
        progress = restore_newest(self.folder.checkpoints, learner)
        if progress.course:
            learner.plan.schedule.step_budget.entries = [(step, total) for step, total in progress.course]
        log.info(f"Resuming {self.path} from step {progress.step:,} of {learner.plan.steps:,}.")
        self._write_record(learner.plan)
        return learner, progress

    def _write_record(self, plan: Plan, summary: Summary | None = None) -> None:
        if distributed.is_main():
            self.folder.write_record(plan, summary)

    def _check_disk(self, plan: Plan) -> None:
        backbone, heads = plan.workload.parameter_counts
        # One more checkpoint, and one more weights file, exist while they are written.
        needed = (KEPT + 1) * CHECKPOINT_BYTES * (backbone + heads) + 3 * 4 * backbone
        reclaimed = sum(path.stat().st_size for path in checkpoints_in(self.folder.checkpoints).values())
        free = shutil.disk_usage(self.path).free + reclaimed
        if needed > free:
            raise UserError(
                f"The run needs {bytes_in_words(needed)} in {self.path}, and {bytes_in_words(free)} is free. "
                "Give --out another place."
            )
