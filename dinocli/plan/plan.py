"""Everything that is decided before the first step."""

from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from dinocli import ranks
from dinocli.data.options import DecodeOptions
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.sources.same_files import places_among
from dinocli.data.views.batches import Batch, training_batches
from dinocli.data.views.fitting import Preprocessing
from dinocli.data.views.randomness import fixed_sample
from dinocli.data.views.spec import BatchSpec
from dinocli.execution import Execution
from dinocli.hardware import Hardware
from dinocli.methods.base import Method, Network
from dinocli.model.backbone import ModelSpec
from dinocli.plan import cost
from dinocli.plan.start import Start
from dinocli.recipe.keys import changed, flatten
from dinocli.recipe.schedules import Schedule
from dinocli.recipe.schema import Recipe
from dinocli.weights.model import Model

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
        return self.schedule.course.steps

    @property
    def hardware(self) -> Hardware:
        return self.execution.hardware

    @property
    def teacher(self) -> Model | None:
        """The frozen model that a fresh run learns from, if there is one."""
        return self.start.own if self.start and self.start.own_is_teacher else None

    @property
    def scores_masks(self) -> bool:
        return self.labelled is not None and not self.labelled.labels.used

    @cached_property
    def used_images(self) -> ImageSet:
        used = self.method.images_used(len(self.images))
        return (
            self.images
            if used == len(self.images)
            else self.images.take(fixed_sample(len(self.images), used))
        )

    @cached_property
    def is_trained_on(self) -> npt.NDArray[np.bool_]:
        """For each labelled image."""
        assert self.labelled is not None
        return places_among(self.labelled, self.used_images) >= 0

    @property
    def images_scored(self) -> int:
        return images_scored(len(self.used_images), self.labelled)

    @property
    def workload(self) -> cost.Workload:
        return cost.Workload(self.model, self.method, self.batches.size)

    def other_baselines(self) -> dict[str, Model]:
        """What is scored beside step 0: `Start.own`, and the starting weights with a shrunk table."""
        if self.start is None or self.labelled is None:
            return {}
        differs = self.teacher or (
            self.start.own.preprocessing != self.preprocessing and not self.scores_masks
        )
        own = {"own": self.start.own} if differs else {}
        return own | ({"shrunk": self.start.first} if self.start.is_shrunk else {})

    def recipe_as_run(self) -> Recipe:
        """With the course so far, so that it repeats a run in minutes."""
        course = self.schedule.course
        return changed(
            self.recipe,
            {"train.steps": course.steps, "train.course": course.entries if course.is_timed else []},
        )

    def training_batches(self, first_step: int = 0) -> Generator[Batch, None, None]:
        """This rank's share of each."""
        return training_batches(
            self.used_images, self.batches, self.decoding, first_step, ranks.share_of(self.batches.size)
        )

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
            network.backbone.load_state_dict(self.start.first.backbone.state_dict())
        if self.start and self.start.reused:
            reused = self.start.reused
            network.heads.load_state_dict(
                {name: reused[f"teacher.heads.{name}"] for name in network.heads.state_dict()}
            )
        return network

    def describe(self) -> dict[str, Any]:
        backbone, heads = self.workload.parameter_counts
        requested, resolved = flatten(self.requested), flatten(self.recipe)
        return {
            "images": len(self.images),
            "images_used": len(self.used_images),
            "eval_images": len(self.labelled) if self.labelled else 0,
            "steps": self.steps,
            "batch_size": self.batches.size,
            "passes": self.steps * self.batches.size / len(self.used_images),
            "parameters": {"backbone": backbone, "heads": heads},
            "device": str(self.hardware.device),
            "ranks": ranks.count(),
            "workers": self.decoding.workers,
            "derived": {key: value for key, value in resolved.items() if value not in (requested[key], None)},
        }


def images_scored(images: int, labelled: ImageSet | None) -> int:
    """In one evaluation."""
    return min(images, RANK_SAMPLE) + (len(labelled) if labelled else 0)
