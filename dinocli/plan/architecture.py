"""Resolving a recipe's `model` section, from its own keys or from the starting weights."""

from dinocli.errors import UserError, log
from dinocli.model.backbone import BackboneSpec, ModelSpec
from dinocli.model.timm.architecture import TimmArchitecture
from dinocli.model.vit.architecture import Architecture
from dinocli.model.vit.rotary import ROTARY_BASE
from dinocli.recipe.checks import SIZES, dimensions, used_bands
from dinocli.recipe.keys import changed, flatten, shown
from dinocli.recipe.schema import Recipe
from dinocli.recipe.unused import is_deliberate, overruled
from dinocli.weights.model import Model


def with_own_shape(recipe: Recipe) -> Recipe:
    model = recipe.model
    ffn = ("swiglu" if model.arch == "giant" else "mlp") if model.ffn == "auto" else model.ffn
    shape = dict(zip(("model.width", "model.depth", "model.heads"), dimensions(model), strict=True))
    return changed(recipe, shape | {"model.ffn": ffn})


def _with_shape_of_network(recipe: Recipe, arch: TimmArchitecture, name: str) -> Recipe:
    """The keys that only our own transformer reads are refused."""
    switch, defaults = "model.init" if recipe.model.init else "model.arch", flatten(Recipe())
    if recipe.method != "distill":
        raise UserError(f"{name} is {arch.describe()}, which only distill can train as model.init.")
    unread = ["model.positions", "model.registers", "model.ffn", "model.norm_eps", "model.stem"]
    unread += ["train.parallel", "train.cuda_graphs", "optimizer.muon"]
    facts = {key: defaults[key] for key in unread} | {
        **{f"model.{key}": getattr(arch, key) for key in ("width", "depth", "patch_size")},
        **dict.fromkeys(("model.heads", "optimizer.layer_decay", "optimizer.patch_embed_lr_scale"), 1),
        **dict.fromkeys(("model.drop_path", "model.frozen_blocks"), 0),
        **dict.fromkeys(
            ("model.shrink_position_table", "train.compile", "train.activation_checkpointing"), False
        ),
        "model.arch": f"timm/{arch.timm}",
        "distill.centre_on": None,  # it has no last bias to move
    }
    return overruled(recipe, facts, switch, name)


def with_shape_of(recipe: Recipe, init: Model, switch: str = "model.init") -> Recipe:
    if isinstance(init.arch, TimmArchitecture):
        return _with_shape_of_network(recipe, init.arch, init.name)
    arch, model = init.vit.arch, recipe.model
    names = ("width", "depth", "heads", "patch_size", "registers", "ffn", "norm_eps")
    facts = {f"model.{name}": getattr(arch, name) for name in names}
    facts["model.layerscale"] = (model.layerscale or 1.0) if arch.layerscale else None
    facts["model.stem"] = arch.stem or 0
    if arch.stem and recipe.method != "distill" and len(used_bands(recipe.data)) == arch.channels:
        # Its padding stands for the mean, so no other normalisation can be folded into its weights.
        facts |= {"data.mean": list(init.mean), "data.std": list(init.std)}
    facts["model.positions"] = "rotary" if arch.rotary_base else "table"
    if recipe.method != "distill" and is_deliberate(recipe, "model.arch", switch):  # a student is cut to fit
        # A stored recipe has every size written out, and the name that the run was started with.
        is_stored = "auto" not in (model.width, model.depth, model.heads) and (
            recipe.given["model.arch"] <= recipe.given.get("model.width", -1)
        )
        if (
            not is_stored
            and model.arch != "auto"
            and SIZES[model.arch] != (arch.width, arch.depth, arch.heads)
        ):
            raise UserError(
                f"model.arch is {model.arch}, but model.init decides the architecture, and {init.name} has "
                f"{arch.describe()}. Give model.init other weights, such as facebook/dinov2-base, or set it "
                "to null to train from scratch."
            )
    followed = overruled(recipe, facts, switch, init.name)
    values, defaults = flatten(recipe), flatten(Recipe())
    for key, fact in facts.items():
        if values[key] not in (fact, defaults[key], "auto"):
            log.info(f"{key} is {shown(fact)}, as in {init.name}, and not the recipe's {shown(values[key])}.")
    if arch.rotary_base:  # there is no table
        return overruled(followed, {"model.shrink_position_table": False}, switch, init.name)
    return followed


def fresh_architecture(recipe: Recipe, channels: int) -> Architecture:
    model, size = recipe.model, recipe.crops.global_.size
    assert model.patch_size != "auto" and size != "auto"
    return Architecture(
        *dimensions(model),
        patch_size=model.patch_size,
        grid=size // model.patch_size,
        registers=model.registers,
        ffn="swiglu" if model.ffn == "swiglu" else "mlp",
        layerscale=model.layerscale is not None,
        norm_eps=model.norm_eps,
        channels=channels,
        rotary_base=ROTARY_BASE if model.positions == "rotary" else None,
        stem=model.stem or None,
    )


def model_spec(recipe: Recipe, arch: BackboneSpec, frozen: int) -> ModelSpec:
    model, depth = recipe.model, arch.depth
    rate, rising = model.drop_path, model.drop_path_shape == "rising"
    rates = [rate * index / max(depth - 1, 1) if rising else rate for index in range(depth)]
    mimetic = model.attention_init == "mimetic"
    return ModelSpec(arch, frozen, (0.0,) * frozen + tuple(rates[frozen:]), model.layerscale or 1.0, mimetic)
