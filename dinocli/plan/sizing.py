"""The sizes that are left on auto in a run from scratch: the largest model that the run can train well."""

from typing import NamedTuple

from dinocli import ranks
from dinocli.data.options import DecodeOptions
from dinocli.data.sources.image_set import ImageSet
from dinocli.hardware import Hardware
from dinocli.plan.architecture import fresh_architecture, with_own_shape
from dinocli.plan.budget import SHORTEST_STEP, flops_a_second
from dinocli.plan.length import steps_of
from dinocli.plan.survey import usual_side
from dinocli.recipe.checks import SIZES, check_geometry
from dinocli.recipe.keys import changed
from dinocli.recipe.schema import Recipe


class _Rung(NamedTuple):
    width: int
    depth: int
    side: int  # the most that an image is given


# The first is from `python -m benchmarks.time_to_quality`. The others are guesses, up to ViT-S at 224 px.
_LADDER = [
    _Rung(96, 2, 32),
    _Rung(128, 3, 48),
    _Rung(192, 4, 64),
    _Rung(256, 6, 96),
    _Rung(384, 8, 128),
    _Rung(384, 12, 224),
]
_HEAD_WIDTH, _SMALLEST_SIDE = 32, 32
_IMAGES_FOR_A_PARAMETER = 1  # seen over the run; a guess
# A guess for a GPU, and the fewest batches in a pass.
_BATCH_ON_A_CPU, _BATCH_ON_A_GPU, _BATCHES_IN_A_PASS = 64, 512, 4


def automatic_batch(images: int, hardware: Hardware) -> int:
    if hardware.device.type == "cpu":
        wanted = min(_BATCH_ON_A_CPU, images)
    else:
        wanted = min(_BATCH_ON_A_GPU, max(images // _BATCHES_IN_A_PASS, _BATCH_ON_A_CPU), images)
    return max(wanted // ranks.count(), 1) * ranks.count()


def _on_rung(recipe: Recipe, rung: _Rung, side: float) -> Recipe:
    model, size, patch = recipe.model, recipe.crops.global_.size, recipe.model.patch_size
    wanted = min(max(side, _SMALLEST_SIDE), rung.side) if size == "auto" else size
    if patch == "auto":
        usual = 16 if wanted > 128 else 8
        # Smaller patches would cost many times as much, so a size that needs them is refused.
        dividing = [n for n in range(usual // 2, 2 * usual + 1) if size != "auto" and size % n == 0]
        patch = min(dividing, key=lambda n: abs(n - usual), default=usual)
    sizes = {"crops.global.size": max(round(wanted / patch), 1) * patch if size == "auto" else size}
    if model.arch == "auto":
        width = rung.width if model.width == "auto" else model.width
        heads = 1 if width % _HEAD_WIDTH else width // _HEAD_WIDTH
        sizes["model.width"] = width
        sizes["model.depth"] = rung.depth if model.depth == "auto" else model.depth
        sizes["model.heads"] = heads if model.heads == "auto" else model.heads
    return with_own_shape(changed(recipe, sizes | {"model.patch_size": patch}))


def with_sizes(
    recipe: Recipe, batch_size: int, images: ImageSet, decoding: DecodeOptions, hardware: Hardware
) -> Recipe:
    size, steps = recipe.crops.global_.size, steps_of(recipe, len(images), batch_size)
    side = usual_side(images, decoding, _LADDER[-1].side) if size == "auto" else size
    chosen = _on_rung(recipe, _LADDER[0], side)
    for rung in _LADDER[1:] if size == "auto" or recipe.model.arch not in SIZES else ():
        larger = _on_rung(recipe, rung, side)
        check_geometry(larger)
        arch = fresh_architecture(larger, decoding.used_bands)
        step_flops = 6 * batch_size * arch.forward_flops(arch.grid * arch.patch_size)  # two views
        fitting = steps or 60 * (recipe.train.minutes or 0) / max(
            step_flops / flops_a_second(hardware), SHORTEST_STEP
        )
        if fitting * batch_size < _IMAGES_FOR_A_PARAMETER * arch.parameter_count():
            break
        chosen = larger
    return chosen
