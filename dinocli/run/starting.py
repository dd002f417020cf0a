"""Loading what a fresh run starts from: its weights, its teacher, and an earlier run's heads."""

from pathlib import Path

from dinocli.errors import UserError
from dinocli.plan.planner import Inputs, Planner
from dinocli.plan.start import EarlierHeads
from dinocli.recipe.schema import Recipe
from dinocli.run.folder import RunFolder
from dinocli.weights.checkpoint_files import checkpoints_in, read_checkpoint
from dinocli.weights.loading import load_model
from dinocli.weights.model import Model
from dinocli.weights.native import LAST


def fresh_planner(requested: Recipe, inputs: Inputs) -> Planner:
    init = load_model(requested.model.init) if requested.model.init else None
    if requested.method == "distill":
        if requested.distill.teacher is None:
            raise UserError("distill needs a teacher. Give --teacher MODEL, such as a run of refine.")
        return Planner.with_teacher(requested, inputs, load_model(requested.distill.teacher), init)
    earlier = _earlier_heads(init) if init and requested.head.reuse else None
    return Planner.fresh(requested, inputs, init, earlier)


def _earlier_heads(init: Model) -> EarlierHeads:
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
    return EarlierHeads.of(record["resolved"], read_checkpoint(checkpoints[init.step])[1])
