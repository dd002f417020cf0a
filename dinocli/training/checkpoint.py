"""Checkpoints: one safetensors file each, with a checksum. The newest two are kept."""

import json
import re
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dinocli.errors import UserError, log
from dinocli.training.learner import Learner
from dinocli.training.progress import Progress
from dinocli.weights import container
from dinocli.weights.model import check_tensors

FORMAT, VERSION = "checkpoint", 1
KEPT = 2
_OUTCOMES = "outcomes."


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """By step, newest first."""
    matches = (re.fullmatch(r"step-([0-9]+)\.safetensors", path.name) for path in folder.glob("step-*"))
    return dict(sorted(((int(match[1]), folder / match[0]) for match in matches if match), reverse=True))


def _checksum(state: dict[str, Any], tensors: dict[str, Tensor]) -> int:
    checksum = zlib.crc32(json.dumps(state).encode())
    for _, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(tensor.numpy().data, checksum)
    return checksum


def save_checkpoint(folder: Path, learner: Learner, progress: Progress) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in learner.state().items()}
    state = asdict(progress)
    tensors |= {_OUTCOMES + name: torch.tensor(values) for name, values in state.pop("outcomes").items()}
    state["loss_scale"] = learner.machinery.loss_scale if learner.hardware.precision == "fp16" else None
    header = {"state": state, "checksum": _checksum(state, tensors)}
    container.save(folder / f"step-{progress.step:08}.safetensors", FORMAT, VERSION, header, tensors)
    earlier = [path for step, path in checkpoints_in(folder).items() if step <= progress.step]
    for path in earlier[KEPT:]:
        path.unlink()


def read_checkpoint(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    header, tensors = container.load(path, FORMAT, VERSION)
    if header.get("checksum") != _checksum(header.get("state", {}), tensors):
        raise container.Damaged(f"{path} is damaged: its checksum does not match.")
    return header["state"], tensors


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
            tensor.copy_(tensors[name])
        loss_scale = state.pop("loss_scale")
        if loss_scale and learner.hardware.precision == "fp16":
            learner.machinery.loss_scale = loss_scale
        return Progress(**state, outcomes=outcomes)
    raise UserError(
        f"No checkpoint in {folder} can be used, so the run cannot go on. Start a new one from its weights "
        "with model.init, or start again with --overwrite."
    )
