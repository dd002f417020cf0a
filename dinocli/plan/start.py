"""Starting from trained weights."""

from dataclasses import dataclass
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
    baseline: Model  # what step 0 scores: the given weights, as anyone would use them at this size
    first: Model  # what training begins with
    reused: dict[str, Tensor] | None  # an earlier run's heads and what goes with them

    @property
    def is_shrunk(self) -> bool:
        return self.first is not self.baseline


def prepare_start(
    recipe: Recipe, preprocessing: Preprocessing, init: Model, earlier: EarlierHeads | None
) -> Start:
    places = channel_places(recipe.data, init)
    if recipe.model.frozen_blocks and len(set(places)) < len(used_bands(recipe.data)):
        raise UserError(
            f"The bands that are new to {init.name} start at zero, and model.frozen_blocks would keep "
            "them there. Set it to 0."
        )
    baseline = first = with_input(init, preprocessing, places)
    if recipe.model.shrink_position_table and baseline.size < init.size:
        first = with_smaller_table(baseline, init.size, baseline.size)
    return Start(baseline, first, earlier.tensors if earlier else None)
