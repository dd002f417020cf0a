"""Settings that a run cannot follow, because another key switches them off or overrules them.

An inherited setting gives way in silence: that is how one recipe extends another. One that was written
after its switch shows a wrong belief about the run, so it is refused.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from dinocli.errors import UserError
from dinocli.recipe.keys import changed, flatten, keys_of_other_methods, shown
from dinocli.recipe.schema import COMMAND_LINE, Recipe


def _layer(recipe: Recipe, *keys: str) -> int:
    return max(recipe.given.get(key, -1) for key in keys)


def _switched_off(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """The keys that have no effect, each with the keys that make it so. A final dot means a section."""
    model, crops, optimizer, values = recipe.model, recipe.crops, recipe.optimizer, flatten(recipe)
    yield keys_of_other_methods(recipe), "method"
    for switch, keys in {
        "loss.dino": "crops.local.",
        "loss.ibot": "masks. head.patch_prototypes",
        "loss.koleo": "loss.koleo_group",
        "masks.probability": "masks.ratio loss.ibot head.patch_prototypes",
        "crops.local.count": "crops.local.",
        "crops.jitter.probability": "crops.jitter. refine.student_jitter",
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
        yield (
            "data.tile_overlap data.tile_mpp data.min_tissue data.keep_blank"
            + " data.tile_scale" * (recipe.data.tile_scale < 1),
            "data.tile",
        )
    elif recipe.data.fit == "crop":
        yield "data.fit", "data.tile"
    if not model.init and recipe.method != "distill":
        yield "model.shrink_position_table", "model.init"
    if model.init or recipe.method == "distill":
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
    if optimizer.lr.peak != "auto":
        yield "optimizer.lr.rule", "optimizer.lr.peak"
    if recipe.teacher.balance != "centering":
        yield "teacher.center_momentum", "teacher.balance"


def check_unused(recipe: Recipe) -> None:
    values = flatten(recipe)
    for keys, switch_keys in _switched_off(recipe):
        switches, names = switch_keys.split(), keys.split()
        switched_at = _layer(recipe, *switches)
        for key, layer in recipe.given.items():
            is_named = key in names or any(name.endswith(".") and key.startswith(name) for name in names)
            # A value that itself means "off" agrees with what happens.
            if not is_named or values[key] in (0, None, "auto") or key in switches:
                continue
            reason = " and ".join(f"{switch} is {shown(values[switch])}" for switch in switches)
            if layer == COMMAND_LINE or layer > switched_at:
                raise UserError(f"{key} has no effect while {reason}. Change that too, or leave {key} out.")


def is_deliberate(recipe: Recipe, key: str, switch: str) -> bool:
    """Whether `key` was set with `switch` in view. A printed recipe lists defaults that nobody chose."""
    layer, switched_at = _layer(recipe, key), _layer(recipe, switch)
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
