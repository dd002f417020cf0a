"""Everything that is decided before the first step."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import torch

from dinocli import ranks
from dinocli.data.decode.options import DecodeOptions
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.views.batches import Batch, training_batches
from dinocli.data.views.fitting import Preprocessing
from dinocli.data.views.spec import BatchSpec
from dinocli.execution import Execution
from dinocli.hardware import Hardware
from dinocli.methods.base import Method, Network
from dinocli.model.backbone import ModelSpec
from dinocli.plan import cost
from dinocli.plan.start import Start
from dinocli.recipe.keys import flatten
from dinocli.recipe.schedules import Schedule
from dinocli.recipe.schema import Recipe

RANK_SAMPLE = 512  # the training images whose features give the effective rank


@dataclass(frozen=True)
class OptimizerSpec:
    layer_decay: float
    patch_embed_lr_scale: float
    betas: tuple[float, float]
    clip: float | None
    clip_by: str


@dataclass(frozen=True)
class Cadence:
    """Steps between rows of the record, evaluations and checkpoints."""

    log: int
    evaluate: int
    checkpoint: int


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
    k: int
    start: Start | None  # None from scratch, and on a resume

    @property
    def steps(self) -> int:
        return self.schedule.steps

    @property
    def hardware(self) -> Hardware:
        return self.execution.hardware

    @property
    def images_scored(self) -> int:
        return images_scored(self.images, self.labelled)

    @property
    def workload(self) -> cost.Workload:
        return cost.Workload(self.model, self.method, self.batches.size)

    def training_batches(self, first_step: int = 0) -> Generator[Batch, None, None]:
        """This rank's share of each."""
        return training_batches(
            self.images, self.batches, self.decoding, first_step, ranks.share_of(self.batches.size)
        )

    def fresh_network(self) -> Network:
        return Network(self.model.build(), self.method.heads(self.model.arch.width))

    def first_network(self) -> Network:
        """Made on the CPU, so that every device starts from the same weights."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.batches.seed)
            network = self.fresh_network()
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
            "eval_images": len(self.labelled) if self.labelled else 0,
            "steps": self.steps,
            "batch_size": self.batches.size,
            "passes": self.steps * self.batches.size / len(self.images),
            "parameters": {"backbone": backbone, "heads": heads},
            "device": str(self.hardware.device),
            "ranks": ranks.count(),
            "workers": self.decoding.workers,
            "derived": {key: value for key, value in resolved.items() if value not in (requested[key], None)},
        }


def images_scored(images: ImageSet, labelled: ImageSet | None) -> int:
    """In one evaluation."""
    return min(len(images), RANK_SAMPLE) + (len(labelled) if labelled else 0)
