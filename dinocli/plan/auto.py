"""What each `auto` in a recipe stands for."""

import math
import os
import shutil
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch

from dinocli import ranks
from dinocli.engine.sharding import is_sharded_run
from dinocli.errors import log
from dinocli.hardware import Hardware
from dinocli.model.stochastic_depth import GROUP
from dinocli.model.vit.architecture import Architecture
from dinocli.plan import cost
from dinocli.recipe.checks import dimensions, used_bands
from dinocli.recipe.keys import changed, flatten, shown
from dinocli.recipe.schedules import in_steps, resolved
from dinocli.recipe.schema import Recipe
from dinocli.weights.model import Model

_SECONDS_THAT_REPAY_COMPILING = 600
_SECONDS_BETWEEN_CHECKPOINTS = 300
_MOST_EVALUATIONS = 10


def _fill(recipe: Recipe, choices: Mapping[str, Any]) -> Recipe:
    given = flatten(recipe)
    return changed(recipe, {key: value for key, value in choices.items() if given[key] == "auto"})


def _significant(value: float) -> float:
    return float(f"{value:.4g}")


def with_architecture(recipe: Recipe, init: Model | None) -> Recipe:
    if init is None:
        width, depth, heads = dimensions(recipe.model)
        ffn = "swiglu" if recipe.model.arch == "giant" else "mlp"
        return _fill(
            recipe, {"model.width": width, "model.depth": depth, "model.heads": heads, "model.ffn": ffn}
        )
    names = ("width", "depth", "heads", "patch_size", "registers", "ffn", "norm_eps")
    facts = {f"model.{name}": getattr(init.arch, name) for name in names}
    facts["model.layerscale"] = (recipe.model.layerscale or 1.0) if init.arch.layerscale else None
    given, defaults = flatten(recipe), flatten(Recipe())
    for key, value in facts.items():
        if given[key] not in (value, defaults[key]):
            log.warning(
                f"{key} is {shown(value)}, as in {init.name}, and not the recipe's {shown(given[key])}."
            )
    return changed(recipe, facts)


def architecture_of(recipe: Recipe) -> Architecture:
    model = recipe.model
    return Architecture(
        width=resolved(model.width),
        depth=resolved(model.depth),
        heads=resolved(model.heads),
        patch_size=model.patch_size,
        grid=recipe.crops.global_.size // model.patch_size,
        registers=model.registers,
        ffn="swiglu" if model.ffn == "swiglu" else "mlp",
        layerscale=model.layerscale is not None,
        norm_eps=model.norm_eps,
        channels=len(used_bands(recipe.data)),
    )


def for_data(recipe: Recipe, images: int) -> Recipe:
    if recipe.train.batch_size > images:
        log.warning(
            f"train.batch_size is {recipe.train.batch_size:,}, more than there are images. Using {images:,}."
        )
        recipe = changed(recipe, {"train.batch_size": images})
    size, patch = recipe.crops.global_.size, recipe.model.patch_size
    choices = {
        "crops.local.size": -(-3 * size // (7 * patch)) * patch,
        "crops.blur_sigma": [
            max(_significant(sigma * size / 224), 0.001) for sigma in (0.1, min(2, 22400 / size))
        ],
        "head.prototypes": 2 ** min(max(round(math.log2(images / 8)), 10), 16),
    }
    return _fill(recipe, choices)


def for_hardware(recipe: Recipe, arch: Architecture, hardware: Hardware) -> Recipe:
    choices = {
        "train.precision": hardware.precision,
        "train.threads": torch.get_num_threads(),
        "train.micro_batch_size": _micro_batch(recipe, arch, hardware),
    }
    recipe = _fill(recipe, ranks.broadcast(choices))
    return _fill(recipe, {"train.compile": _worth_compiling(recipe, arch, hardware)})


def _micro_batch(recipe: Recipe, arch: Architecture, hardware: Hardware) -> int:
    batch = max(1, recipe.train.batch_size // ranks.count())
    numbers = 2 * arch.tokens(recipe.crops.global_.size) * arch.width
    if hardware.device.type == "cpu":  # fastest while a slice's activations stay in the cache
        return min(batch, 2 ** max(0, round(math.log2(800_000 / numbers))))
    room = 0.7 * hardware.memory() - cost.BYTES_PER_PARAMETER * cost.parameters_on_a_device(recipe, arch)
    room *= 0.4 if hardware.device.type == "mps" else 1  # shared with everything else
    fits = max(1, int(room / cost.activation_bytes(recipe, arch, hardware)))
    if fits >= batch or fits < GROUP:
        return batch if fits >= batch else 1 << (fits.bit_length() - 1)
    # Equal slices of whole groups keep every shape the same, so blocks compile once.
    unit = math.lcm(GROUP, recipe.loss.koleo_group)
    sizes = range(unit, fits + 1, unit) or range(GROUP, fits + 1, GROUP)
    return max(sizes, key=lambda size: (batch % size == 0 and 2 * size > sizes[-1], size))


def _worth_compiling(recipe: Recipe, arch: Architecture, hardware: Hardware) -> bool:
    if hardware.device.type != "cuda" or find_spec("triton") is None or is_sharded_run(recipe):
        return False
    if not (
        os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    ):  # Triton builds a launcher in C
        return False
    train = recipe.train
    micro_batch: int = resolved(train.micro_batch_size)
    if recipe.model.drop_path and micro_batch % GROUP and micro_batch < train.batch_size:
        return False  # how many branches survive would differ from slice to slice, each a new compilation
    if train.minutes:
        return 60 * train.minutes >= _SECONDS_THAT_REPAY_COMPILING
    # However small the model, launching a step's kernels takes about this long.
    step = max(cost.guessed_seconds(cost.step_flops(recipe, arch), hardware, 1), 0.05)
    return step * (train.steps or 0) >= _SECONDS_THAT_REPAY_COMPILING


def evaluations(recipe: Recipe, arch: Architecture, steps: int, images_scored: int) -> int:
    """How many follow the one at step 0."""
    if recipe.train.eval_every != "auto":
        return math.ceil(steps / recipe.train.eval_every)
    each = images_scored * cost.forward_flops(arch, recipe.crops.global_.size)
    return min(max(round(0.1 * steps * cost.step_flops(recipe, arch) / each), 1), _MOST_EVALUATIONS)


def _peak_rate(recipe: Recipe, steps: int) -> float:
    batch = recipe.train.batch_size
    if recipe.optimizer.lr.rule == "dino":
        return 0.0005 * batch / 256
    if recipe.optimizer.lr.rule == "adapt":  # the longer the run, the further a given rate moves the weights
        return 6e-5 * math.sqrt(batch / 32) / math.sqrt(math.sqrt(max(steps / 1000, 1)))
    return 0.004 * math.sqrt(batch / 1024)


def _momentum(steps: int) -> float:
    """The teacher averages over about a fifteenth of the run."""
    return _significant(1 - min(max(15 / steps, 0.004), 0.15))


def head_warmup(recipe: Recipe, steps: int) -> int:
    if recipe.optimizer.head_warmup == "auto":
        return 0 if recipe.head.reuse else min(round(0.15 * steps), 500)
    return in_steps(recipe.optimizer.head_warmup, steps)


def for_length(recipe: Recipe, arch: Architecture, hardware: Hardware, evaluation_count: int) -> Recipe:
    steps: int = resolved(recipe.train.steps)
    step_seconds = cost.guessed_seconds(
        cost.step_flops(recipe, arch), hardware, resolved(recipe.train.threads)
    )
    step_seconds /= ranks.count()
    between_saves = min(_SECONDS_BETWEEN_CHECKPOINTS / step_seconds, steps / 4, 2000)
    choices = {
        "optimizer.lr.peak": _significant(_peak_rate(recipe, steps)),
        "optimizer.head_warmup": head_warmup(recipe, steps),
        "teacher.momentum.start": _momentum(steps),
        "train.log_every": min(max(steps // 200, 1), 50),
        "train.eval_every": math.ceil(steps / evaluation_count),
        "train.checkpoint_every": math.ceil(between_saves),
    }
    recipe = _fill(recipe, choices)
    return _fill(recipe, {"teacher.momentum.end": recipe.teacher.momentum.start})
