"""Saving and restoring all that a resume needs."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from dinocli import ranks
from dinocli.engine.learner import Learner
from dinocli.engine.sharding import fill, whole
from dinocli.errors import DinoError, UserError, log
from dinocli.run.progress import CHECKS_IN_A_ROW, Progress
from dinocli.weights import container
from dinocli.weights.checkpoint_files import checkpoints_in, read_checkpoint, write_checkpoint
from dinocli.weights.model import check_tensors

_OUTCOMES = "outcomes."


def save_checkpoint(folder: Path, learner: Learner, progress: Progress) -> None:
    """The file is the same for any number of ranks. They all help to gather it, and the first writes."""
    joined = ((name, whole(tensor)) for name, tensor in learner.state().items())
    tensors = {name: tensor.cpu().contiguous() for name, tensor in joined if ranks.is_first()}
    if not ranks.is_first():
        return
    if not all(tensor.isfinite().all() for name, tensor in tensors.items() if name.startswith("student.")):
        raise DinoError(
            "The weights are no longer finite, so nothing was saved. Start again with a lower optimizer.lr."
        )
    state = asdict(progress)
    tensors |= {_OUTCOMES + name: torch.tensor(values) for name, values in state.pop("outcomes").items()}
    state["scaler"] = learner.optimizer.scaler.state_dict()  # empty except in fp16
    write_checkpoint(folder, progress.step, state, tensors)


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    scale = state.pop("loss_scale")
    return state | {
        "scaler": {"scale": scale} if scale else {},
        "backbone_steps": state["step"] - state["skipped_steps"],
        "collapse_streak": CHECKS_IN_A_ROW if state["collapse"] else 0,
    }


def restore_newest(folder: Path, learner: Learner) -> Progress:
    """Load the newest sound checkpoint into the learner."""
    for path in checkpoints_in(folder).values():
        try:
            state, tensors = read_checkpoint(path)
        except container.Damaged as error:
            log.warning(f"{error} Trying the checkpoint before it.")
            continue
        names = [name for name in tensors if name.startswith(_OUTCOMES)]
        outcomes = {name.removeprefix(_OUTCOMES): tensors.pop(name).numpy().copy() for name in names}
        live = learner.state()
        check_tensors(tensors, {name: tuple(tensor.shape) for name, tensor in live.items()}, str(path))
        for name, tensor in live.items():
            fill(tensor, tensors[name])
        scaler, state = learner.optimizer.scaler, state if "scaler" in state else _from_version_1(state)
        scaler.load_state_dict(scaler.state_dict() | state.pop("scaler"))
        return Progress(**state, outcomes=outcomes)
    raise UserError(
        f"No checkpoint in {folder} can be used, so the run cannot go on. Start a new one from its weights "
        "with model.init, or start again with --overwrite."
    )
