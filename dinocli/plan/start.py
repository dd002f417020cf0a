"""Starting from trained weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from dinocli.errors import UserError
from dinocli.plan.inputs import channel_places, preprocessing_of
from dinocli.recipe.checks import used_bands
from dinocli.recipe.schema import Recipe
from dinocli.run.folder import RunFolder
from dinocli.weights.checkpoint_files import checkpoints_in, read_checkpoint
from dinocli.weights.model import Model
from dinocli.weights.native import LAST
from dinocli.weights.rebasing import with_input, with_smaller_table


@dataclass(frozen=True)
class Start:
    baseline: Model  # what step 0 scores: the given weights, as anyone would use them at this size
    first: Model  # what training begins with
    heads: dict[str, Tensor] | None  # with the centres, by their names in a checkpoint


def prepare_start(recipe: Recipe, init: Model, heads: dict[str, Tensor] | None) -> Start:
    places = channel_places(recipe.data, init)
    if recipe.model.frozen_blocks and len(set(places)) < len(used_bands(recipe.data)):
        raise UserError(
            f"The bands that are new to {init.name} start at zero, and model.frozen_blocks would keep "
            "them there. Set it to 0."
        )
    baseline = first = with_input(init, preprocessing_of(recipe), places)
    if recipe.model.shrink_position_table and baseline.size < init.size:
        first = with_smaller_table(baseline, init.size, baseline.size)
    return Start(baseline, first, heads)


def earlier_heads(init: Model) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The recipe keys that describe an earlier run's heads, and its teacher's heads and centres."""
    folder = RunFolder(Path(init.source).parent)
    record, checkpoints = folder.record(), checkpoints_in(folder.checkpoints)
    if record is None or not checkpoints:
        raise UserError(
            f"head.reuse needs one of our runs with its checkpoints, and {init.name} is not one. Set "
            "it to false."
        )
    if init.step is None or init.step not in checkpoints:
        raise UserError(
            f"The heads of step {init.step} are no longer kept. For head.reuse, start from "
            f"{folder.path / LAST}."
        )
    _, tensors = read_checkpoint(checkpoints[init.step])
    keys = {
        key: value
        for key, value in record["resolved"].items()
        if key.startswith("head.") and key != "head.reuse"
    }
    if not record["resolved"]["loss.ibot"]:
        keys["head.patch_prototypes"] = None
    return keys, {
        name: tensor for name, tensor in tensors.items() if name.startswith(("teacher.heads.", "center."))
    }
