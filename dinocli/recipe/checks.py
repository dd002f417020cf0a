"""Rules that span several keys. They run on a loaded recipe, and again once `auto` is resolved."""

from dinocli.errors import UserError, some
from dinocli.recipe.keys import LENGTH_KEYS, flatten
from dinocli.recipe.schema import Data, Model, Recipe

# width, depth, heads
SIZES = {
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
    "giant": (1536, 40, 24),
}
_NEED_TRAINED_WEIGHTS = {
    "method": "refine",
    "model.frozen_blocks": "auto",
    "crops.quarter_turns": "auto",
}


class Conflict(UserError):
    def __init__(self, message: str, *keys: str) -> None:
        super().__init__(message)
        self.keys = keys


def dimensions(model: Model) -> tuple[int, int, int]:
    width, depth, heads = SIZES.get(model.arch, (0, 0, 0))  # a timm network's are written in
    return (
        width if model.width == "auto" else model.width,
        depth if model.depth == "auto" else model.depth,
        heads if model.heads == "auto" else model.heads,
    )


def nearest_multiples(size: int, patch: int) -> str:
    below = size // patch * patch
    return f"{below} or {below + patch}" if below else str(patch)


def _check_blocks(model: Model) -> None:
    width, depth, heads = dimensions(model)
    if model.frozen_blocks != "auto" and model.frozen_blocks >= depth:
        raise Conflict(
            f"model.frozen_blocks is {model.frozen_blocks}, which leaves none of the {depth} blocks "
            f"to train. {depth // 2} would do.",
            "model.frozen_blocks",
        )
    if width % heads:
        fitting = min((n for n in range(1, width + 1) if width % n == 0), key=lambda n: abs(n - heads))
        raise Conflict(
            f"model.heads is {heads}, which does not divide model.width {width}. {fitting} would do.",
            "model.heads",
            "model.width",
        )


def check_geometry(recipe: Recipe) -> None:
    if recipe.model.arch != "auto" or all(dimensions(recipe.model)):
        _check_blocks(recipe.model)
    patch, crops = recipe.model.patch_size, recipe.crops
    sizes = {"crops.global.size": crops.global_.size}
    if crops.local.count:
        sizes["crops.local.size"] = crops.local.size
    for key, size in sizes.items():
        if size != "auto" and patch != "auto" and size % patch:
            raise Conflict(
                f"{key} is {size}, which the patch size {patch} does not divide. "
                f"{nearest_multiples(size, patch)} would do.",
                key,
                "model.patch_size",
            )


def used_bands(data: Data) -> list[int]:
    return list(data.bands or range(1, data.channels + 1))


def check_bands(data: Data) -> None:
    used, default = used_bands(data), Data()
    if max(used) > data.channels != 3 or len(set(used)) < len(used):
        raise Conflict(
            f"data.bands must be different numbers from 1 to data.channels, which is {data.channels}.",
            "data.bands",
        )
    if not set(data.rgb_bands or ()) <= set(used):
        raise Conflict(f"data.rgb_bands must be among the bands in use: {some(used, 16)}.", "data.rgb_bands")
    for name in ("mean", "std", "range"):
        value = getattr(data, name)
        if value in ("auto", getattr(default, name)) or (name == "range" and not isinstance(value[0], tuple)):
            continue
        if len(value) != len(used):
            raise Conflict(
                f"data.{name} has {len(value)} entries for {len(used)} bands. auto would do.", f"data.{name}"
            )


def check_recipe(recipe: Recipe) -> None:
    if recipe.model.arch == "auto" and recipe.method == "distill":
        raise Conflict("model.arch=auto is for a run from scratch, and not for distill.", "model.arch")
    if recipe.optimizer.muon and recipe.train.parallel == "fsdp":
        raise Conflict(
            "optimizer.muon needs whole matrices, and train.parallel=fsdp cuts them up.",
            "optimizer.muon",
            "train.parallel",
        )
    if recipe.model.arch.startswith("timm/") and recipe.method != "distill":
        raise Conflict(
            f"model.arch={recipe.model.arch} can be trained only by distill.", "model.arch", "method"
        )
    # Otherwise the weights decide, and they are not loaded yet.
    if recipe.model.init is None and recipe.method != "distill":
        check_geometry(recipe)
        check_bands(recipe.data)
        if recipe.head.reuse:
            raise Conflict("head.reuse needs an earlier run as model.init.", "head.reuse")
        values = flatten(recipe)
        for key, value in _NEED_TRAINED_WEIGHTS.items():
            if values[key] == value:
                raise Conflict(f"{key}={value} needs trained weights as model.init.", key, "model.init")
    if recipe.method != "dinov2" and (recipe.head.reuse or recipe.optimizer.head_warmup not in (0, "0%")):
        raise Conflict(
            f"method={recipe.method} has no prototypes, so it takes no head.reuse or optimizer.head_warmup.",
            "method",
            "head.reuse",
            "optimizer.head_warmup",
        )
    if recipe.train.course and recipe.train.course[-1][1] != recipe.train.steps:
        raise Conflict("train.course does not end at train.steps. Remove it.", "train.course")
    if not (recipe.train.epochs or recipe.train.steps or recipe.train.minutes):
        raise Conflict("the run has no length. Set train.epochs, train.steps or train.minutes.", *LENGTH_KEYS)
    if not recipe.loss.dino and not (recipe.loss.ibot and recipe.masks.probability):
        raise Conflict(
            "with neither the DINO nor the iBOT loss there is nothing to learn. loss.dino=1 would do.",
            "loss.dino",
            "loss.ibot",
            "masks.probability",
        )
    teacher, student = recipe.teacher.temperature, recipe.student.temperature
    if max(teacher.start, teacher.end) > student:
        raise Conflict(
            f"teacher.temperature reaches {max(teacher.start, teacher.end):g}, above student.temperature "
            f"{student:g}. A teacher that is less sure than its student collapses to a uniform output. "
            f"Lower teacher.temperature: {0.4 * student:g} would do.",
            "teacher.temperature.start",
            "teacher.temperature.end",
            "student.temperature",
        )
