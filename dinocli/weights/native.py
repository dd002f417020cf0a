"""Our own files of weights and checkpoints: safetensors, with a versioned JSON header."""

import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dinocli.errors import DinoError, UserError
from dinocli.files import atomic_write, check_version, parse_json
from dinocli.model.backbone import BackboneSpec
from dinocli.model.timm_network import TimmArchitecture
from dinocli.model.vit.transformer import Architecture
from dinocli.weights.model import Model, SavedHead, backbone_from, describe, preprocessing_from, tensors_of

_KEY = "dinocli"


class Damaged(UserError):
    pass


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    with atomic_write(path) as staged:
        try:
            save_file(tensors, staged, metadata)
        except SafetensorError as error:
            raise DinoError(f"Cannot write {path}: {error}.") from error


def save_container(
    path: Path, kind: str, version: int, header: Mapping[str, Any], tensors: dict[str, Tensor]
) -> None:
    # One metadata key, because safetensors writes several in no fixed order.
    write_tensors(path, tensors, {_KEY: json.dumps({"format": kind, "format_version": version, **header})})


def read_tensors(path: Path) -> tuple[dict[str, str], dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise Damaged(f"{path} is damaged or not a safetensors file ({error}).") from error


def load_container(path: Path, versions: Mapping[str, int]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """`versions` has the newest of each format that will do."""
    metadata, tensors = read_tensors(path)
    try:
        header = parse_json(metadata[_KEY])
        found = header["format"]
        found_version = header["format_version"]
    except (KeyError, TypeError, ValueError) as error:
        raise Damaged(f"{path} was not written by dino.") from error
    if found not in versions:
        raise UserError(
            f"{path} is a {found} file, not a {next(iter(versions))} file. Give the run's folder."
        )
    check_version(path, found_version, versions[found])
    return header, tensors


def is_ours(path: Path) -> bool:
    """A damaged file counts as ours, so that `load` says what is wrong with it."""
    try:
        with safe_open(path, "pt") as file:
            return _KEY in (file.metadata() or {})
    except (SafetensorError, OSError):
        return True


WEIGHTS_FORMAT = "weights"
WEIGHTS_VERSION = 5
PREDICTOR_FORMAT = "predictor"
PREDICTOR_VERSION = 4
_HEAD = "head."
BEST = "best.safetensors"
LAST = "last.safetensors"


def architecture_from(stored: Mapping[str, Any]) -> BackboneSpec:
    """Read the architecture that a weights file or a run's record holds."""
    return TimmArchitecture(**stored) if "timm" in stored else Architecture(**stored)


def save_weights(model: Model, path: Path) -> None:
    save_container(path, WEIGHTS_FORMAT, WEIGHTS_VERSION, describe(model), tensors_of(model.backbone))


def save_predictor(model: Model, head: SavedHead, path: Path) -> None:
    header = describe(model) | {"head": {key: value for key, value in vars(head).items() if key != "tensors"}}
    # Copied, because safetensors refuses two names for one tensor.
    tensors = tensors_of(model.backbone) | {_HEAD + name: each.clone() for name, each in head.tensors.items()}
    save_container(path, PREDICTOR_FORMAT, PREDICTOR_VERSION, header, tensors)


def load_weights(path: Path) -> Model:
    """Weights, or a predictor."""
    header, tensors = load_container(
        path, {WEIGHTS_FORMAT: WEIGHTS_VERSION, PREDICTOR_FORMAT: PREDICTOR_VERSION}
    )
    head = None
    try:
        arch = architecture_from(header["architecture"])
        preprocessing = preprocessing_from(header["preprocessing"])
        if header["format"] == PREDICTOR_FORMAT:
            names = [name for name in tensors if name.startswith(_HEAD)]
            head = SavedHead(
                **header["head"],
                tensors={name.removeprefix(_HEAD): tensors.pop(name).clone() for name in names},
            )
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} has a damaged header ({error}).") from error
    backbone = backbone_from(arch, tensors, str(path))
    model = Model(backbone, preprocessing, str(path), header.get("step"), header.get("origin"))
    model.verdict = header.get("verdict")
    model.saved_head = head
    return model


CHECKPOINT = "checkpoint"
CHECKPOINT_VERSION = 2
KEPT = 2


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """Map steps to checkpoints, newest first."""
    matches = (re.fullmatch(r"step-([0-9]+)\.safetensors", path.name) for path in folder.glob("step-*"))
    return dict(sorted(((int(match[1]), folder / match[0]) for match in matches if match), reverse=True))


def _checksum(state: dict[str, Any], tensors: dict[str, Tensor]) -> int:
    checksum = zlib.crc32(json.dumps(state).encode())
    for _, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(tensor.numpy().data, checksum)
    return checksum


def read_checkpoint(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    header, tensors = load_container(path, {CHECKPOINT: CHECKPOINT_VERSION})
    if header.get("checksum") != _checksum(header.get("state", {}), tensors):
        raise Damaged(f"{path} is damaged: its checksum does not match.")
    return header["state"], tensors


def write_checkpoint(folder: Path, step: int, state: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    header = {"state": state, "checksum": _checksum(state, tensors)}
    save_container(folder / f"step-{step:08}.safetensors", CHECKPOINT, CHECKPOINT_VERSION, header, tensors)
    for path in [path for saved, path in checkpoints_in(folder).items() if saved <= step][KEPT:]:
        path.unlink()
