"""The training methods, each behind the interface in base.py.

Their policies are here, because recipes are checked before torch is imported. Nothing outside this folder
tests a method's name: it asks the policy.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from dinocli.training.recipe.schema import Conflict, Recipe

_TUNED_RATES = {
    "adapt": (6e-5, 32, 1000),
    "refine": (1e-4, 32, 500),
    "distill": (2e-4, 32, 500),
    "scratch": (3e-3, 64, 1000),
}


@dataclass(frozen=True)
class Policy:
    keys: str  # the recipe keys that only this method reads; a final dot means a section
    check: Callable[[Recipe], None] = lambda _: None
    has_prototypes: bool = False  # a head that is warmed up, and that a later run can reuse
    distills: bool = False  # the student's shape and preprocessing follow from `distill.teacher`
    trains_timm_networks: bool = False
    needs_trained_weights: bool = False
    uses_survey: bool = False  # even where the recipe leaves no size or turn open
    keeps_size: bool = False  # an auto size is the starting model's, even in a short run
    takes_examples: bool = False
    frozen_share: float = 1 / 3  # for auto; the lowest blocks see edges and textures, which any image has
    least_batch: int = 2
    usual_batch: int = 64  # for auto
    usual_batch_on_a_gpu: int = 512  # for auto, where the length is not in minutes; a guess


def _check_dinov2(recipe: Recipe) -> None:
    if not recipe.loss.dino and not (recipe.loss.ibot and recipe.masks.probability):
        raise Conflict(
            "with neither the DINO nor the iBOT loss there is nothing to learn. loss.dino=1 would do.",
            "loss.dino",
            "loss.ibot",
            "masks.probability",
        )
    teacher = recipe.teacher.temperature
    student = recipe.student.temperature
    if max(teacher.start, teacher.end) > student:
        raise Conflict(
            f"teacher.temperature reaches {max(teacher.start, teacher.end):g}, above student.temperature "
            f"{student:g}. A teacher that is less sure than its student collapses to a uniform output. "
            f"Lower teacher.temperature: {0.4 * student:g} would do.",
            "teacher.temperature.start",
            "teacher.temperature.end",
            "student.temperature",
        )


def _check_distill(recipe: Recipe) -> None:
    if recipe.model.arch == "auto":
        raise Conflict("model.arch=auto is for a run from scratch, and not for distill.", "model.arch")


POLICIES = {
    "dinov2": Policy(
        "crops.local. masks. head. student. teacher. loss. optimizer.freeze_prototypes",
        _check_dinov2,
        has_prototypes=True,
        least_batch=1,
    ),
    "refine": Policy(
        "refine.",
        takes_examples=True,
        needs_trained_weights=True,
        uses_survey=True,
        keeps_size=True,
        usual_batch=32,
        usual_batch_on_a_gpu=32,
        frozen_share=1 / 2,  # anomalies reads the middle blocks, which the anchor does not hold
    ),
    "distill": Policy(
        "distill.",
        _check_distill,
        distills=True,
        trains_timm_networks=True,
        usual_batch=32,
        usual_batch_on_a_gpu=32,
    ),
    "coding_rate": Policy("coding_rate."),
}


def policy_of(recipe: Recipe) -> Policy:
    return POLICIES[recipe.method]


def peak_rate(rule: str, batch: int, steps: int) -> float:
    """The learning rate that `optimizer.lr.rule` gives."""
    if rule == "dino":  # Caron et al. 2021, section 3.2
        return 0.0005 * batch / 256
    if rule == "dinov2":  # the default in DINOv2's training code
        return 0.004 * math.sqrt(batch / 1024)
    # Each was tuned at one batch and length. A longer run moves the weights further, so its rate is lower.
    rate, tuned_batch, tuned_steps = _TUNED_RATES[rule]
    return rate * math.sqrt(batch / tuned_batch) / math.sqrt(math.sqrt(max(steps / tuned_steps, 1)))
