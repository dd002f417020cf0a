"""Everything that is decided before the first step, and what it will cost."""

import math
from collections.abc import Generator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import nn

from dinocli import distributed
from dinocli.data.decoded import DecodedImages, ShrinkForCrops
from dinocli.data.finding import places_among
from dinocli.data.image_set import ImageSet, Indices
from dinocli.data.preprocessing import CROP_SHARE, Preprocessing
from dinocli.evaluation.splits import is_regression
from dinocli.hardware import Execution, Hardware
from dinocli.model.backbone import ModelSpec
from dinocli.options import DecodeOptions
from dinocli.training.augment import BatchSpec, ViewSpec
from dinocli.training.batches import Batch, training_batches
from dinocli.training.examples import rows_of_round, rows_to_use, with_examples_repeated
from dinocli.training.methods.base import Method, Network
from dinocli.training.recipe.keys import changed, flatten
from dinocli.training.recipe.schedules import Schedule
from dinocli.training.recipe.schema import Recipe
from dinocli.training.start import Start
from dinocli.weights.model import Model

# Bytes for each parameter. A checkpoint has the student, the teacher and AdamW's two moments in float32.
CHECKPOINT_BYTES = 4 * 4
# A step adds the gradient.
LEAST_BYTES = CHECKPOINT_BYTES + 4
# Mixed precision adds 16-bit copies of the student, of the teacher and of one slice's gradient.
PEAK_BYTES = LEAST_BYTES + 3 * 2


@dataclass(frozen=True)
class Workload:
    model: ModelSpec
    method: Method[Any]
    batch_size: int

    @property
    def group(self) -> int:
        """The images that the loss must see together."""
        return math.lcm(*(term.group for term in self.method.terms if term.weight))

    def step_flops(self, trains_backbone: bool = True, step: int | None = None) -> float:
        """The matrix products that this step needs, or the average one. Recomputation does not count."""
        model = self.model

        def of_view(view: ViewSpec) -> float:
            wanted = 1 + view.patches_read(model.arch.patch_size)
            return view.count * model.student_flops(view.size, wanted, trains_backbone)

        student = sum(
            view.mean_over_steps(of_view) if step is None else of_view(view.at(step))
            for view in self.method.views.values()
        )
        return self.batch_size * (student + self.method.flops(model))

    def activation_bytes(self, hardware: Hardware, checkpointing: bool) -> int:
        """What one image keeps alive for the backward pass, in its largest view."""
        arch = self.model.arch
        depth = self.model.arch.depth - self.model.frozen_blocks
        tokens = max(view.count * arch.tokens(view.size) for view in self.method.views.values())
        # In widths, a block keeps 3 in float32 (the norms' inputs, and a spare) and 16 in the working
        # precision: 2 normed inputs, 3 for q, k and v, 8 round the activation, and 3 outputs.
        block = 3 * 4 + 16 * hardware.dtype.itemsize
        return tokens * arch.width * (4 * depth + 2 * block if checkpointing else block * (depth + 1))

    @cached_property
    def parameter_counts(self) -> tuple[int, int]:
        """Count the backbone's parameters, and the heads'."""
        with torch.device("meta"):
            heads = nn.ModuleDict(self.method.heads(self.model.arch.width))
        return self.model.arch.parameter_count(), sum(each.numel() for each in heads.parameters())

    def parameters_on_a_device(self, execution: Execution) -> int:
        backbone, heads = self.parameter_counts
        return backbone // (distributed.world_size() if execution.sharded else 1) + heads


RANK_SAMPLE = 512  # the training images whose features give the effective rank
MASK_SIZE = 224  # a quarter of the work that `knn-eval` gives an image with a mask


@dataclass(frozen=True)
class OptimizerSpec:
    layer_decay: float
    patch_embed_lr_scale: float
    betas: tuple[float, float]
    clip: float | None
    clip_by: str
    muon: bool


@dataclass(frozen=True)
class Cadence:
    """Steps between rows of the record, evaluations, checkpoints and snapshots."""

    log: int
    evaluate: int
    checkpoint: int
    snapshot: int | None


@dataclass(frozen=True)
class StepKind:
    """Steps of one kind do the same work, on other numbers."""

    sizes: tuple[int, ...]  # of each view's crops
    trains_backbone: bool
    example_step: int = field(compare=False)


@dataclass(frozen=True)
class Plan:
    # These two are stored and shown. The run follows the typed fields below them.
    requested: Recipe
    recipe: Recipe  # with every `auto` resolved, and the length in steps

    model: ModelSpec
    method: Method[Any]
    batches: BatchSpec
    schedule: Schedule
    optimizer: OptimizerSpec
    cadence: Cadence
    execution: Execution
    preprocessing: Preprocessing
    decoding: DecodeOptions
    images: ImageSet
    labelled: ImageSet | None
    k: int | None
    scores_pixels: bool
    minutes: float | None  # while the clock decides the length
    start: Start | None  # None from scratch, and on a resume
    origin: dict[str, str]  # of the starting weights, and of a teacher

    @property
    def steps(self) -> int:
        return self.schedule.step_budget.steps

    @property
    def hardware(self) -> Hardware:
        return self.execution.hardware

    @property
    def teacher(self) -> Model | None:
        """The frozen model that a fresh run learns from, if there is one."""
        return self.start.reference_model if self.start and self.start.reference_is_teacher else None

    @property
    def scores_masks(self) -> bool:
        return self.labelled is not None and self.labelled.masks is not None

    @cached_property
    def scores_numbers(self) -> bool:
        if self.labelled is None or self.scores_masks:
            return False
        return is_regression(self.labelled.labels, self.recipe.eval.task, str(self.recipe.data.eval))

    @property
    def score(self) -> str:
        """The key of the score among an evaluation's figures."""
        return "miou" if self.scores_masks else "knn_r2" if self.scores_numbers else "knn_top1"

    def kind_of(self, step: int) -> StepKind:
        sizes = tuple(view.size_at(step) for view in self.batches.views.values())
        return StepKind(sizes, self.schedule.trains_backbone(step), step)

    def classes_of(self, images: ImageSet) -> Indices:
        """The class of each example among these training images, and -1 for the others."""
        return images.labels.codes.astype(np.int64) if self.recipe.data.examples else np.full(len(images), -1)

    @cached_property
    def used_images(self) -> ImageSet:
        used = self.method.images_used(len(self.images))
        if used == len(self.images):
            return self.images
        return self.images.take(rows_to_use(self.classes_of(self.images), used))

    @property
    def shrink(self) -> ShrinkForCrops:
        """Keeps all the detail that the run can see. It follows from the recipe alone, as a resume needs."""
        views = [*self.batches.views.values(), *self.method.views_of_passes()]
        whole = max(self.preprocessing.size, self.method.whole_size)
        return ShrinkForCrops(
            max(whole / CROP_SHARE, *(view.smallest_useful_side() for view in views)), whole
        )

    @cached_property
    def decoded(self) -> DecodedImages:
        """The images that the steps draw from now. `turn_to_round` replaces them."""
        return DecodedImages(self._images_of_round(0), self.decoding, self.shrink, self.hardware.device)

    @property
    def draws_anew(self) -> bool:
        """Whether each of the teacher's rounds has its own sample of the images."""
        return self.method.images_in_a_round(len(self.used_images)) < len(self.used_images)

    def _images_of_round(self, number: int) -> ImageSet:
        used = self.used_images
        if not self.draws_anew:
            return used
        count = self.method.images_in_a_round(len(used))
        return used.take(rows_of_round(self.classes_of(used), count, number))

    def turn_to_round(self, number: int) -> None:
        if self.draws_anew:
            self.decoded.replace(self._images_of_round(number))

    @cached_property
    def examples(self) -> ImageSet:
        """Those whose labels are trained on."""
        return self.used_images.take(np.flatnonzero(self.classes_of(self.used_images) >= 0))

    @cached_property
    def is_trained_on(self) -> npt.NDArray[np.bool_]:
        """Whether each labelled image is among the training images."""
        assert self.labelled is not None
        return places_among(self.labelled, self.used_images) >= 0

    @property
    def images_scored(self) -> int:
        return images_scored(len(self.used_images), self.labelled)

    @property
    def workload(self) -> Workload:
        return Workload(self.model, self.method, self.batches.size)

    def other_baselines(self) -> dict[str, Model]:
        """The models that are scored beside step 0: the reference model, and that with a shrunk table."""
        if self.start is None or self.labelled is None:
            return {}
        differs = self.teacher or (
            self.start.reference_model.preprocessing != self.preprocessing and not self.scores_masks
        )
        own = {"own": self.start.reference_model} if differs else {}
        return own | ({"shrunk": self.start.init_model} if self.start.is_shrunk else {})

    def recipe_as_run(self) -> Recipe:
        """The recipe with the course so far, so that it repeats a run in minutes."""
        step_budget = self.schedule.step_budget
        return changed(
            self.recipe,
            {
                "train.steps": step_budget.steps,
                "train.course": step_budget.entries if step_budget.is_timed else [],
            },
        )

    def training_batches(self, first_step: int = 0) -> Generator[Batch, None, None]:
        """This rank's share of each."""
        one_pass = None
        if self.recipe.data.examples:
            one_pass = with_examples_repeated(self.classes_of(self.decoded.images), self.method.example_share)
        share = distributed.share_of(self.batches.size)
        return training_batches(self.decoded, self.batches, first_step, share, one_pass)

    def fresh_network(self) -> Network:
        return Network(self.model.build(), self.method.heads(self.model.arch.width))

    def first_network(self) -> Network:
        """Made on the CPU, so that every device starts from the same weights."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.batches.seed)
            network = self.fresh_network()
            if self.model.mimetic and not self.start:
                network.backbone.start_mimetic()
        if self.start:
            network.backbone.load_state_dict(self.start.init_model.backbone.state_dict())
        if self.start and self.start.reused:
            reused = self.start.reused
            network.heads.load_state_dict(
                {name: reused[f"teacher.heads.{name}"] for name in network.heads.state_dict()}
            )
        return network

    def describe(self) -> dict[str, Any]:
        backbone, heads = self.workload.parameter_counts
        requested = flatten(self.requested)
        resolved = flatten(self.recipe)
        return {
            "images": len(self.images),
            "images_used": len(self.used_images),
            "examples": len(self.examples),
            "eval_images": len(self.labelled) if self.labelled else 0,
            "steps": self.steps,
            "batch_size": self.batches.size,
            "passes": self.steps * self.batches.size / len(self.used_images),
            "parameters": {"backbone": backbone, "heads": heads},
            "device": str(self.hardware.device),
            "ranks": distributed.world_size(),
            "workers": self.decoding.workers,
            "derived": {key: value for key, value in resolved.items() if value not in (requested[key], None)},
        }


def images_scored(images: int, labelled: ImageSet | None) -> int:
    """How many images one evaluation embeds."""
    return min(images, RANK_SAMPLE) + (len(labelled) if labelled else 0)
