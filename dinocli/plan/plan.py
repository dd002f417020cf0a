"""Everything that is decided before the first step."""

import math
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

from dinocli import ranks, units
from dinocli.data.decode.options import DecodeOptions
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.views.fitting import Preprocessing
from dinocli.engine.learner import Learner
from dinocli.engine.network import Network, seeded_network
from dinocli.errors import UserError, log
from dinocli.hardware import Hardware
from dinocli.model.vit.architecture import Architecture
from dinocli.plan import auto, cost
from dinocli.plan.inputs import preprocessing_of, with_inputs
from dinocli.plan.start import Start, earlier_heads, prepare_start
from dinocli.recipe.checks import check_geometry
from dinocli.recipe.keys import changed, flatten
from dinocli.recipe.schedules import in_steps, resolved
from dinocli.recipe.schema import Recipe
from dinocli.weights.model import Model

RANK_SAMPLE = 512
MOST_STEPS = 10**9


@dataclass(frozen=True)
class Plan:
    requested: Recipe
    recipe: Recipe  # with every `auto` resolved, and the length in steps
    arch: Architecture
    hardware: Hardware
    options: DecodeOptions
    images: ImageSet
    labelled: ImageSet | None
    start: Start | None = None  # None from scratch, and on a resume

    @property
    def steps(self) -> int:
        return resolved(self.recipe.train.steps)

    @property
    def decoding(self) -> DecodeOptions:
        workers = self.hardware.automatic_workers() if self.options.workers is None else self.options.workers
        decoding = replace(
            self.options, workers=workers, range=None, full_decode=self.recipe.data.full_decode
        )
        return self.preprocessing.applied_to(decoding)

    @property
    def preprocessing(self) -> Preprocessing:
        return preprocessing_of(self.recipe)

    @property
    def images_scored(self) -> int:
        """In one evaluation."""
        return min(len(self.images), RANK_SAMPLE) + (len(self.labelled) if self.labelled else 0)

    def first_network(self) -> Network:
        network = seeded_network(self.recipe, self.arch)
        if self.start:
            network.backbone.load_state_dict(self.start.first.backbone.state_dict())
        if self.start and self.start.heads:
            network.heads.load_state_dict(
                {name: self.start.heads[f"teacher.heads.{name}"] for name in network.heads.state_dict()}
            )
        return network

    def first_learner(self) -> Learner:
        torch.set_num_threads(resolved(self.recipe.train.threads))
        learner = Learner(self.recipe, self.first_network(), self.hardware)
        if self.start and self.start.heads:
            for kind, center in learner.centers.items():
                if center.shape == self.start.heads[f"center.{kind}"].shape:
                    center.copy_(self.start.heads[f"center.{kind}"])
        return learner

    def with_length(self, steps: int, evaluations: int | None = None) -> "Plan":
        recipe = changed(self.recipe, {"train.steps": steps, "train.epochs": None, "train.minutes": None})
        evaluations = evaluations or auto.evaluations(recipe, self.arch, steps, self.images_scored)
        return replace(self, recipe=auto.for_length(recipe, self.arch, self.hardware, evaluations))

    def describe(self) -> dict[str, Any]:
        backbone, heads = cost.parameter_counts(self.recipe, self.arch)
        requested = flatten(self.requested)
        return {
            "images": len(self.images),
            "eval_images": len(self.labelled) if self.labelled else 0,
            "steps": self.steps,
            "batch_size": self.recipe.train.batch_size,
            "passes": self.steps * self.recipe.train.batch_size / len(self.images),
            "parameters": {"backbone": backbone, "heads": heads},
            "device": str(self.hardware.device),
            "ranks": ranks.count(),
            "workers": self.decoding.workers,
            "derived": {
                key: value
                for key, value in flatten(self.recipe).items()
                if value not in (requested[key], None)
            },
        }


def draft_plan(
    requested: Recipe,
    init: Model | None,
    hardware: Hardware,
    options: DecodeOptions,
    images: ImageSet,
    labelled: ImageSet | None,
) -> Plan:
    """All but the values that follow from the length, which a time budget leaves to be measured."""
    recipe = auto.with_architecture(requested, init)
    check_geometry(recipe)
    recipe, start = with_inputs(recipe, init, images, options), None
    if init:
        head_keys, heads = earlier_heads(init) if recipe.head.reuse else ({}, None)
        recipe = changed(recipe, head_keys)
        start = prepare_start(recipe, init, heads)
    arch = start.first.arch if start else auto.architecture_of(recipe)
    recipe = auto.for_data(recipe, len(images))
    if recipe.train.epochs:
        steps = math.ceil(recipe.train.epochs * len(images) / recipe.train.batch_size)
        if steps > MOST_STEPS:
            raise UserError(
                f"train.epochs comes to {steps:,} steps, over the limit of {MOST_STEPS:,}. Lower it."
            )
        recipe = changed(recipe, {"train.steps": steps})
    plan = Plan(
        requested, auto.for_hardware(recipe, arch, hardware), arch, hardware, options, images, labelled, start
    )
    if init and not recipe.head.reuse and recipe.optimizer.head_warmup in (0, "0%"):
        log.warning(
            "This run starts from trained weights with a fresh head and no head warm-up, which usually "
            "wrecks them. Use `extends: adapt`, or set optimizer.head_warmup."
        )
    return plan


def check_length(plan: Plan) -> None:
    optimizer, steps = plan.recipe.optimizer, plan.steps
    frozen = in_steps(optimizer.head_warmup, steps)
    if frozen >= steps:
        raise UserError(
            f"optimizer.head_warmup covers all {steps:,} steps, so the backbone would never train. 15% "
            "would do."
        )
    if in_steps(optimizer.lr.warmup, steps - frozen) > steps - frozen:
        raise UserError(
            f"optimizer.lr.warmup is longer than the run's {steps - frozen:,} steps of training. 10% "
            "would do."
        )


def memory_shortfall(plan: Plan) -> str | None:
    """Why the run cannot fit, if a low estimate already says so."""
    recipe, hardware = plan.recipe, plan.hardware
    crops, train = recipe.crops, recipe.train
    local_size: int = resolved(crops.local.size)
    pixels = (
        train.batch_size
        * plan.arch.channels
        * (2 * crops.global_.size**2 + crops.local.count * local_size**2)
    )
    together = min(train.batch_size, recipe.loss.koleo_group if recipe.loss.koleo else 1)
    needs = [
        (
            20 * cost.parameters_on_a_device(recipe, plan.arch),
            hardware.memory(),
            "The weights and their optimiser",
            "Choose a smaller model.arch, or fewer head.prototypes.",
        ),
        (
            pixels // ranks.count(),
            psutil.virtual_memory().total,
            "One batch's crops",
            "Lower train.batch_size or the crop sizes.",
        ),
        (
            together * cost.activation_bytes(recipe, plan.arch, hardware) // 2,
            hardware.memory(),
            "One KoLeo group's activations",
            "Set train.activation_checkpointing=true, or lower loss.koleo_group or the crop sizes.",
        ),
    ]
    for needed, available, what, advice in needs:
        if needed > available:
            return (
                f"{what} need at least {units.size(needed)}, and there is {units.size(available)}. {advice}"
            )
    return None
