"""Checkpoint files: one safetensors file each, with a checksum. The newest two are kept."""

import json
import re
import zlib
from pathlib import Path
from typing import Any

from torch import Tensor

from dinocli.weights import container

FORMAT, VERSION = "checkpoint", 2
KEPT = 2


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """By step, newest first."""
    matches = (re.fullmatch(r"step-([0-9]+)\.safetensors", path.name) for path in folder.glob("step-*"))
    return dict(sorted(((int(match[1]), folder / match[0]) for match in matches if match), reverse=True))


def _checksum(state: dict[str, Any], tensors: dict[str, Tensor]) -> int:
    checksum = zlib.crc32(json.dumps(state).encode())
    for _, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(tensor.numpy().data, checksum)
    return checksum


def read_checkpoint(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    header, tensors = container.load(path, FORMAT, VERSION)
    if header.get("checksum") != _checksum(header.get("state", {}), tensors):
        raise container.Damaged(f"{path} is damaged: its checksum does not match.")
    return header["state"], tensors


def write_checkpoint(folder: Path, step: int, state: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    header = {"state": state, "checksum": _checksum(state, tensors)}
    container.save(folder / f"step-{step:08}.safetensors", FORMAT, VERSION, header, tensors)
    for path in [path for saved, path in checkpoints_in(folder).items() if saved <= step][KEPT:]:
        path.unlink()
