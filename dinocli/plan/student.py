"""The weights that a student starts from: part of its teacher, other weights, or a fresh timm network."""

from dataclasses import replace

import torch

from dinocli.data.views.fitting import Preprocessing
from dinocli.errors import UserError
from dinocli.model.timm.architecture import TimmArchitecture
from dinocli.plan.inputs import channel_places
from dinocli.recipe.checks import SIZES, dimensions
from dinocli.recipe.schema import Recipe
from dinocli.recipe.unused import is_deliberate
from dinocli.weights.model import Model
from dinocli.weights.rebasing import cut_down, with_input

# Of the teacher's, for about a third of its work. Losing blocks costs more k-NN than losing pixels.
_SHARE_OF_BLOCKS, _SHARE_OF_SIDE = 2 / 3, 3 / 4


def same_bands(first: Preprocessing, second: Preprocessing) -> bool:
    return (first.channels, first.bands) == (second.channels, second.bands)


def teacher_for(recipe: Recipe, teacher: Model, inputs: Preprocessing) -> Model:
    """As it is, but reading the files as the student does."""
    theirs = replace(teacher.preprocessing, range=inputs.range, deep_only=inputs.deep_only)
    if not same_bands(theirs, inputs):
        theirs = replace(
            theirs, mean=inputs.mean, std=inputs.std, channels=inputs.channels, bands=inputs.bands
        )
    ready = with_input(teacher, theirs, channel_places(recipe.data, teacher))
    ready.name, ready.origin = teacher.name, teacher.origin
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


def largest_side(recipe: Recipe, teacher: Model, patch_size: int) -> int:
    """For `auto`. More pixels than the teacher saw have nothing to learn."""
    is_cut_from_teacher = recipe.model.init is None and recipe.model.arch in SIZES
    return whole_patches(round(teacher.size * (_SHARE_OF_SIDE if is_cut_from_teacher else 1)), patch_size)


def student_start(recipe: Recipe, teacher: Model, init: Model | None, inputs: Preprocessing) -> Model:
    model, source = recipe.model, init or teacher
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
        usual = whole.depth if init else max(1, round(_SHARE_OF_BLOCKS * whole.depth))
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
