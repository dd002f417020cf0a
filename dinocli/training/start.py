"""Starting from trained weights, and resolving a recipe's bands, range and normalisation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dinocli.data.image_set import ImageSet
from dinocli.data.preprocessing import Preprocessing
from dinocli.data.ranges import measure_moments, measure_range, sample_pixels, with_range
from dinocli.data.seen_examples import TAUGHT, as_record, seen_in_training_by
from dinocli.data.tiles import with_mpp
from dinocli.errors import UserError, as_tuples, log
from dinocli.model.timm_network import TimmArchitecture
from dinocli.options import DecodeOptions, Tiling
from dinocli.training.methods import policy_of
from dinocli.training.recipe.checks import SIZES, check_bands, dimensions, is_deliberate, used_bands
from dinocli.training.recipe.keys import INPUT_KEYS, TILE_KEYS, changed, flatten, from_values
from dinocli.training.recipe.schema import Data, Recipe
from dinocli.weights.model import Model, cut_down, with_input, with_smaller_table


def inherit_inputs(recipe: Recipe, source: Preprocessing, source_key: str = "model.init") -> Recipe:
    """What the recipe does not give is as the starting weights have it, if the bands are the same."""
    if source.tile and "data.tile" not in recipe.given:
        recipe = _with_defaults(
            recipe, {key: getattr(source, key.removeprefix("data.")) for key in TILE_KEYS}, source_key
        )
    elif recipe.data.tile and source.tile_mpp:
        recipe = _with_defaults(recipe, {"data.tile_mpp": source.tile_mpp}, source_key)
    theirs = {key: getattr(source, key.removeprefix("data.")) for key in INPUT_KEYS}
    ours = {key: getattr(recipe.data, key.removeprefix("data.")) for key in INPUT_KEYS}
    layout = [key for key in ("data.channels", "data.bands") if key in recipe.given]
    if layout and (ours["data.channels"], ours["data.bands"]) != (
        theirs["data.channels"],
        theirs["data.bands"],
    ):
        return recipe
    if "data.range" not in recipe.given:
        theirs["data.deep_only"] = source.deep_only
    return _with_defaults(recipe, theirs, source_key)


def _with_defaults(recipe: Recipe, theirs: dict[str, Any], source_key: str) -> Recipe:
    inherited = {key: value for key, value in theirs.items() if key not in recipe.given}
    layer = recipe.given[source_key]
    return from_values(flatten(recipe) | inherited, {**dict.fromkeys(inherited, layer), **recipe.given})


def tiling_of(data: Data, is_inherited: bool = False) -> Tiling:
    if not data.tile:
        return Tiling()
    cut = data.tile, data.tile_overlap, data.tile_scale, data.tile_mpp
    return Tiling(*cut, data.keep_blank, data.min_tissue or None, is_inherited)


def suited_to(recipe: Recipe, requested: Recipe, sets: Sequence[ImageSet], decoding: DecodeOptions) -> Recipe:
    """Fill in the slides' resolution and the range of a new run, where the recipe has none."""
    data = recipe.data
    check_bands(data)
    tiling = with_mpp(tiling_of(data), sets, is_asked=bool(requested.data.tile_mpp))
    values: dict[str, Any] = {"data.tile_mpp": tiling.mpp} if data.tile else {}
    if data.range != "auto":
        layout = replace(decoding, channels=data.channels, bands=data.bands, tiling=tiling)
        chosen = with_range(replace(layout, range=data.range, deep_only=data.deep_only), sets)
        values |= {"data.range": chosen.range, "data.deep_only": chosen.deep_only}
    return changed(recipe, values)


def _is_open(recipe: Recipe, name: str) -> bool:
    """Whether the mean or the std has to be measured."""
    data = recipe.data
    value = getattr(recipe.data, name)
    if value == "auto" or (data.channels, data.bands) == (3, None):
        return bool(value == "auto")
    if f"data.{name}" not in recipe.given:
        return True  # ImageNet's figures mean nothing for other bands
    if len(value) != len(used_bands(data)):  # a printed recipe lists them, whatever the bands
        log.warning(f"data.{name} has ImageNet's three values, which do not fit these bands. It is measured.")
    return len(value) != len(used_bands(data))


def measure_inputs(recipe: Recipe, images: ImageSet, decoding: DecodeOptions) -> tuple[Recipe, Preprocessing]:
    """The caller sets the size."""
    data = recipe.data
    check_bands(data)
    values: dict[str, Any] = {"range": data.range, "mean": data.mean, "std": data.std}
    wanted = [name for name in ("mean", "std") if _is_open(recipe, name)]
    if wanted or data.range == "auto":
        decoding = replace(decoding, channels=data.channels, bands=data.bands, range=None)
        samples = sample_pixels(images, decoding)
        values["range"] = scale = measure_range(samples, decoding) if data.range == "auto" else data.range
        measured = measure_moments(samples, replace(decoding, range=scale, deep_only=data.deep_only))
        moments = dict(zip(("mean", "std"), as_tuples(measured), strict=True))
        values |= {name: moments[name] for name in wanted}
    preprocessing = Preprocessing(
        channels=data.channels, bands=data.bands, fit=data.fit, deep_only=data.deep_only, **values
    )
    if data.tile:
        preprocessing = replace(
            preprocessing,
            tile=data.tile,
            tile_overlap=data.tile_overlap,
            tile_scale=data.tile_scale,
            tile_mpp=data.tile_mpp,
        )
    return changed(recipe, {f"data.{name}": value for name, value in values.items()}), preprocessing


def channel_places(data: Data, init: Model) -> list[int]:
    """Find each channel of the starting weights among the bands in use."""
    theirs = init.preprocessing
    used = used_bands(data)
    layout = data.channels, data.bands
    if layout == (theirs.channels, theirs.bands) and (data.rgb_bands is None or layout != (3, None)):
        return list(range(len(used)))
    if init.arch.channels != 3:
        raise UserError(
            f"{init.name} takes {init.arch.channels} bands of {theirs.channels}. Set data.channels and "
            "data.bands as it has them."
        )
    if data.rgb_bands is None and len(used) > 3:
        raise UserError(
            f"{init.name} takes red, green and blue. Name those bands in data.rgb_bands, such as [4, 3, 2]."
        )
    return [used.index(band) for band in data.rgb_bands or (used * 3)[:3]]


@dataclass(frozen=True)
class EarlierHeads:
    keys: dict[str, Any]  # the recipe keys that describe them
    tensors: dict[str, Tensor]  # by their names in a checkpoint

    @classmethod
    def of(cls, resolved: dict[str, Any], checkpoint: dict[str, Tensor]) -> "EarlierHeads":
        keys = {
            key: value for key, value in resolved.items() if key.startswith("head.") and key != "head.reuse"
        }
        if not resolved["loss.ibot"]:
            keys["head.patch_prototypes"] = None
        unwanted = ("student.", "optimizer.", "teacher.backbone.")
        return cls(keys, {name: each for name, each in checkpoint.items() if not name.startswith(unwanted)})


@dataclass(frozen=True)
class Start:
    reference_model: (
        Model  # what the user would use instead: the given weights at their own size, or the teacher
    )
    step0_model: Model  # what step 0 scores: the given weights, as anyone would use them at this size
    init_model: Model  # what training begins with
    reused: dict[str, Tensor] | None  # an earlier run's heads and what goes with them
    reference_is_teacher: bool = False

    @property
    def is_shrunk(self) -> bool:
        return self.init_model is not self.step0_model

    def under(self, teacher: Model) -> "Start":
        """The teacher's licence may bind its student too, so its origin goes along."""
        theirs = {
            f"teacher {key}": value
            for key, value in teacher.origin.items()
            if " " not in key and key != TAUGHT
        }
        own = self.step0_model.origin
        if teacher.origin.items() - own.items():
            self.step0_model.origin = own | theirs | as_record(seen_in_training_by(own, teacher.origin))
        return replace(self, reference_model=teacher, reference_is_teacher=True)


def frozen_blocks(recipe: Recipe, init: Model) -> int:
    wanted = recipe.model.frozen_blocks
    has_new_bands = len(set(channel_places(recipe.data, init))) < len(used_bands(recipe.data))
    if wanted == "auto":
        return 0 if has_new_bands else round(init.arch.depth * policy_of(recipe).frozen_share)
    if wanted and has_new_bands:
        raise UserError(
            f"The bands that are new to {init.name} start at zero, and model.frozen_blocks would keep "
            "them there. Set it to 0."
        )
    return wanted


def prepare_start(
    recipe: Recipe, preprocessing: Preprocessing, init: Model, earlier: EarlierHeads | None
) -> Start:
    step0_model = init_model = with_input(init, preprocessing, channel_places(recipe.data, init))
    resizing = {name: getattr(init.preprocessing, name) for name in ("size", "fit", "crop_share", "resample")}
    reference_model = Model(
        step0_model.backbone, replace(preprocessing, **resizing), init.source, init.step, init.origin
    )
    reference_model.name = step0_model.name = init.name
    step0_model.origin = init.origin
    if recipe.model.shrink_position_table and step0_model.size < init.size:
        init_model = with_smaller_table(step0_model, init.size, step0_model.size)
    return Start(reference_model, step0_model, init_model, earlier.tensors if earlier else None)


# Of the teacher's, for about a third of its work. Losing blocks costs more k-NN than losing pixels.
_SHARE_OF_BLOCKS = 2 / 3
_SHARE_OF_SIDE = 3 / 4
# The last blocks tell what a photo shows, so its student keeps them all and saves on pixels alone.
_SHARE_OF_A_PHOTOS_SIDE = 1 / 2


def same_bands(first: Preprocessing, second: Preprocessing) -> bool:
    return (first.channels, first.bands) == (second.channels, second.bands)


def teacher_for(recipe: Recipe, teacher: Model, inputs: Preprocessing) -> Model:
    """The teacher as it is, but reading the files as the student does."""
    theirs = replace(teacher.preprocessing, range=inputs.range, deep_only=inputs.deep_only)
    if not same_bands(theirs, inputs):
        theirs = replace(
            theirs, mean=inputs.mean, std=inputs.std, channels=inputs.channels, bands=inputs.bands
        )
    ready = with_input(teacher, theirs, channel_places(recipe.data, teacher))
    ready.name = teacher.name
    ready.origin = teacher.origin
    return ready


def _fresh_network(recipe: Recipe, inputs: Preprocessing, size: int) -> Model:
    arch = TimmArchitecture.named(recipe.model.arch.removeprefix("timm/"), len(inputs.mean))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.train.seed)
        model = Model(
            arch.build(), replace(inputs, size=arch.fixed_size or whole_patches(size, arch.patch_size))
        )
    model.name = recipe.model.arch
    return model


def whole_patches(size: int, patch_size: int) -> int:
    return -(-size // patch_size) * patch_size


def student_side(recipe: Recipe, side: int, patch_size: int, like_photos: bool) -> int:
    """An `auto` size, from the side that the run can afford and that the teacher sees."""
    is_cut_from_teacher = recipe.model.init is None and recipe.model.arch in SIZES
    share = _SHARE_OF_A_PHOTOS_SIDE if like_photos else _SHARE_OF_SIDE
    return whole_patches(round(side * (share if is_cut_from_teacher else 1)), patch_size)


def student_start(
    recipe: Recipe, teacher: Model, init: Model | None, inputs: Preprocessing, like_photos: bool
) -> Model:
    model = recipe.model
    source = init or teacher
    if init is None and model.arch not in SIZES:
        return _fresh_network(recipe, inputs, teacher.size)
    if isinstance(source.arch, TimmArchitecture):
        if init is None:
            raise UserError(
                f"{teacher.name} is {teacher.arch.describe()}, and has no first blocks to make a student of. "
                "Name one with model.init or model.arch."
            )
        return init
    if model.arch not in SIZES:
        raise UserError(
            f"model.arch is {model.arch}, but model.init is {source.name}. Leave one of them out."
        )
    whole = source.vit.arch
    if is_deliberate(recipe, "model.arch", "method"):
        width, depth, heads = dimensions(model)
    else:
        size = recipe.crops.global_.size
        keeps_blocks = init or (like_photos and (size == "auto" or size < teacher.size))
        usual = whole.depth if keeps_blocks else max(1, round(_SHARE_OF_BLOCKS * whole.depth))
        width = whole.width if model.width == "auto" else model.width
        depth = usual if model.depth == "auto" else model.depth
        heads = max(1, width * whole.heads // whole.width) if model.heads == "auto" else model.heads
    for key, wanted, most in (("width", width, whole.width), ("depth", depth, whole.depth)):
        if wanted > most:
            raise UserError(
                f"model.{key} comes to {wanted}, but the student is cut from {source.name}, with {most}. "
                f"Lower model.{key} or model.arch, or start from larger weights with model.init."
            )
    if width % heads:
        raise UserError(f"{heads} heads do not divide a model.width of {width}. Change it, or model.heads.")
    return cut_down(source, width, depth, heads)
