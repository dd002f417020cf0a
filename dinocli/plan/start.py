"""Starting from trained weights."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from dinocli.data.views.fitting import Preprocessing
from dinocli.errors import UserError
from dinocli.plan.inputs import channel_places
from dinocli.recipe.checks import used_bands
from dinocli.recipe.schema import Recipe
from dinocli.weights.model import Model
from dinocli.weights.rebasing import with_input, with_smaller_table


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
    own: Model  # what the user would use instead: the given weights at their own size, or the teacher
    baseline: Model  # what step 0 scores: the given weights, as anyone would use them at this size
    first: Model  # what training begins with
    reused: dict[str, Tensor] | None  # an earlier run's heads and what goes with them
    own_is_teacher: bool = False

    @property
    def is_shrunk(self) -> bool:
        return self.first is not self.baseline

    def under(self, teacher: Model) -> "Start":
        """The teacher's licence may bind its student too, so its origin goes along."""
        theirs = {f"teacher {key}": value for key, value in teacher.origin.items() if " " not in key}
        if teacher.origin.items() - self.baseline.origin.items():
            self.baseline.origin = self.baseline.origin | theirs
        return replace(self, own=teacher, own_is_teacher=True)


def frozen_blocks(recipe: Recipe, init: Model) -> int:
    wanted = recipe.model.frozen_blocks
    has_new_bands = len(set(channel_places(recipe.data, init))) < len(used_bands(recipe.data))
    if wanted == "auto":  # a third: the lowest blocks see edges and textures, which any image has
        return 0 if has_new_bands else round(init.arch.depth / 3)
    if wanted and has_new_bands:
        raise UserError(
            f"The bands that are new to {init.name} start at zero, and model.frozen_blocks would keep "
            "them there. Set it to 0."
        )
    return wanted


def prepare_start(
    recipe: Recipe, preprocessing: Preprocessing, init: Model, earlier: EarlierHeads | None
) -> Start:
    baseline = first = with_input(init, preprocessing, channel_places(recipe.data, init))
    resizing = {name: getattr(init.preprocessing, name) for name in ("size", "fit", "crop_share", "resample")}
    own = Model(baseline.backbone, replace(preprocessing, **resizing), init.source, init.step, init.origin)
    own.name = baseline.name = init.name
    baseline.origin = init.origin
    if recipe.model.shrink_position_table and baseline.size < init.size:
        first = with_smaller_table(baseline, init.size, baseline.size)
    return Start(own, baseline, first, earlier.tensors if earlier else None)
