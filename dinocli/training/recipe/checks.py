"""Rules that span several keys, and refusing keys that a run could not follow."""

from collections.abc import Iterator, Mapping
from typing import Any

from dinocli.errors import UserError, abbreviate, nearest_multiples, shown
from dinocli.training.methods import POLICIES, policy_of
from dinocli.training.recipe.keys import LENGTH_KEYS, changed, flatten, keys_of_other_methods
from dinocli.training.recipe.schema import COMMAND_LINE, Conflict, Data, Model, Recipe

# width, depth, heads
SIZES = {
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
    "giant": (1536, 40, 24),
}
_NEED_TRAINED_WEIGHTS = {"model.frozen_blocks": "auto", "crops.quarter_turns": "auto"}


def dimensions(model: Model) -> tuple[int, int, int]:
    width, depth, heads = SIZES.get(model.arch, (0, 0, 0))  # a timm network's are written in
    return (
        width if model.width == "auto" else model.width,
        depth if model.depth == "auto" else model.depth,
        heads if model.heads == "auto" else model.heads,
    )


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
    patch = recipe.model.patch_size
    crops = recipe.crops
    sizes = {"crops.global.size": crops.global_.size, "refine.small_size": recipe.refine.small_size or "auto"}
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
    used = used_bands(data)
    default = Data()
    if max(used) > data.channels != 3 or len(set(used)) < len(used):
        raise Conflict(
            f"data.bands must be different numbers from 1 to data.channels, which is {data.channels}.",
            "data.bands",
        )
    if not set(data.rgb_bands or ()) <= set(used):
        raise Conflict(
            f"data.rgb_bands must be among the bands in use: {abbreviate(used, 16)}.", "data.rgb_bands"
        )
    for name in ("mean", "std", "range"):
        value = getattr(data, name)
        if value in ("auto", getattr(default, name)) or (name == "range" and not isinstance(value[0], tuple)):
            continue
        if len(value) != len(used):
            raise Conflict(
                f"data.{name} has {len(value)} entries for {len(used)} bands. auto would do.", f"data.{name}"
            )


def _is_from_scratch(recipe: Recipe) -> bool:
    """A student starts from part of its teacher."""
    return not recipe.model.init and not policy_of(recipe).distills


def check_recipe(recipe: Recipe) -> None:
    if recipe.data.examples and not policy_of(recipe).takes_examples:
        raise Conflict(
            f"method={recipe.method} learns from no labels. Use the recipe refine, or drop data.examples.",
            "data.examples",
        )
    if recipe.model.arch.startswith("timm/") and not policy_of(recipe).trains_timm_networks:
        raise Conflict(
            f"model.arch={recipe.model.arch} can be trained only by distill.", "model.arch", "method"
        )
    # Otherwise the weights decide, and they are not loaded yet.
    if _is_from_scratch(recipe):
        check_geometry(recipe)
        check_bands(recipe.data)
        if recipe.head.reuse:
            raise Conflict("head.reuse needs an earlier run as model.init.", "head.reuse")
        if policy_of(recipe).needs_trained_weights:
            raise Conflict(
                f"method={recipe.method} needs trained weights as model.init.", "method", "model.init"
            )
        values = flatten(recipe)
        for key, value in _NEED_TRAINED_WEIGHTS.items():
            if values[key] == value:
                raise Conflict(f"{key}={value} needs trained weights as model.init.", key, "model.init")
    if not policy_of(recipe).has_prototypes and (
        recipe.head.reuse or recipe.optimizer.head_warmup not in (0, "0%")
    ):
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
    policy_of(recipe).check(recipe)


def _layer(recipe: Recipe, *keys: str) -> int:
    return max(recipe.given.get(key, -1) for key in keys)


def _switched_off(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """The keys that have no effect, each with the keys that make it so. A final dot means a section."""
    model = recipe.model
    crops = recipe.crops
    optimizer = recipe.optimizer
    values = flatten(recipe)
    yield keys_of_other_methods(recipe), "method"
    for switch, keys in {
        "loss.dino": "crops.local.",
        "loss.ibot": "masks. head.patch_prototypes",
        "loss.koleo": "loss.koleo_group",
        "masks.probability": "masks.ratio loss.ibot head.patch_prototypes",
        "crops.local.count": "crops.local.",
        "crops.jitter.probability": "crops.jitter. refine.student_jitter",
        "data.examples": "refine.example_share refine.class_weight refine.bank_weight data.use_every_label",
        "refine.anchor": "refine.anchor_middle",
        "refine.small_size": "refine.full_size_every",
        "model.drop_path": "model.drop_path_shape",
        "optimizer.head_warmup": "optimizer.head_lr",
        "optimizer.lr.warmup": "optimizer.lr.start",
        "optimizer.clip": "optimizer.clip_by",
    }.items():
        if values[switch] in (0, None, "0%"):
            yield keys, switch
    for ramp in ("teacher.temperature", "teacher.momentum", "optimizer.weight_decay"):
        if values[f"{ramp}.end"] in (values[f"{ramp}.start"], "auto"):
            yield f"{ramp}.over {ramp}.shape", f"{ramp}.start {ramp}.end"
    if not (any(crops.global_.blur) or (crops.local.count and crops.local.blur)):
        yield "crops.blur_sigma", "crops.global.blur crops.local.blur crops.local.count"
    if (recipe.data.channels, recipe.data.bands) != (3, None):
        yield "crops.jitter.saturation crops.jitter.hue crops.greyscale", "data.channels data.bands"
    if not recipe.data.tile:
        scale = " data.tile_scale" if recipe.data.tile_scale < 1 else ""
        yield f"data.tile_overlap data.tile_mpp data.min_tissue data.keep_blank{scale}", "data.tile"
    elif recipe.data.fit == "crop":
        yield "data.fit", "data.tile"
    if _is_from_scratch(recipe):
        yield "model.shrink_position_table", "model.init"
    if not _is_from_scratch(recipe):
        yield "model.layerscale model.attention_init", "model.init" if model.init else "method"
    elif "auto" not in (model.width, model.depth, model.heads) and (model.arch, model.ffn) != (
        "giant",
        "auto",
    ):
        yield "model.arch", "model.width model.depth model.heads"
    if model.frozen_blocks not in (0, "auto"):
        yield "optimizer.patch_embed_lr_scale", "model.frozen_blocks"
    if not recipe.data.eval:
        yield "eval.pixels", "data.eval"
        yield "eval.task", "data.eval"
    if optimizer.lr.peak != "auto":
        yield "optimizer.lr.rule", "optimizer.lr.peak"
    if recipe.teacher.balance != "centering":
        yield "teacher.center_momentum", "teacher.balance"


def check_unused(recipe: Recipe) -> None:
    values = flatten(recipe)
    for keys, switch_keys in _switched_off(recipe):
        switches = switch_keys.split()
        names = keys.split()
        switched_at = _layer(recipe, *switches)
        for key, layer in recipe.given.items():
            is_named = key in names or any(name.endswith(".") and key.startswith(name) for name in names)
            # A value that itself means "off" agrees with what happens.
            if not is_named or values[key] in (0, None, "auto") or key in switches:
                continue
            reason = " and ".join(f"{switch} is {shown(values[switch])}" for switch in switches)
            if layer == COMMAND_LINE or layer > switched_at:
                remedy = f"Change that too, or leave {key} out."
                if switches == ["method"] and key.startswith(tuple(POLICIES["dinov2"].keys.split())):
                    remedy += " The recipes adapt and demo-dinov2 have DINOv2's loss."
                raise UserError(f"{key} has no effect while {reason}. {remedy}")


def is_deliberate(recipe: Recipe, key: str, switch: str) -> bool:
    """Whether `key` was set with `switch` in view. A printed recipe lists defaults that nobody chose."""
    layer = _layer(recipe, key)
    switched_at = _layer(recipe, switch)
    is_default = flatten(recipe)[key] == flatten(Recipe())[key]
    return layer > switched_at or layer == COMMAND_LINE or (layer == switched_at and not is_default)


def overruled(recipe: Recipe, facts: Mapping[str, Any], switch: str, source: str) -> Recipe:
    """The recipe with `facts`, which `switch` brings from `source`."""
    values = flatten(recipe)
    for key, fact in facts.items():
        if values[key] not in (fact, "auto") and is_deliberate(recipe, key, switch):
            raise UserError(
                f"{key} is {shown(values[key])}, but {switch} takes it from {source}, where it is "
                f"{shown(fact)}. Leave {key} out, or change {switch}."
            )
    return changed(recipe, facts)
