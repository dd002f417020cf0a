"""Safetensors files with a versioned JSON header. Weights and checkpoints are both stored this way."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dinocli.errors import DinoError, UserError
from dinocli.files import atomic_write, check_version

_KEY = "dinocli"


class Damaged(UserError):
    pass


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    with atomic_write(path) as staged:
        try:
            save_file(tensors, staged, metadata)
        except SafetensorError as error:
            raise DinoError(f"Cannot write {path}: {error}.") from error


def save(path: Path, kind: str, version: int, header: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
    # One metadata key, because safetensors writes several in no fixed order.
    write_tensors(path, tensors, {_KEY: json.dumps({"format": kind, "format_version": version, **header})})


def read_tensors(path: Path) -> tuple[dict[str, str], dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise Damaged(f"{path} is damaged or not a safetensors file ({error}).") from error


def load(path: Path, kind: str, version: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    metadata, tensors = read_tensors(path)
    try:
        header = json.loads(metadata[_KEY])
        found, found_version = header["format"], header["format_version"]
    except (KeyError, TypeError, ValueError) as error:
        raise Damaged(f"{path} was not written by dino.") from error
    if found != kind:
        raise UserError(f"{path} is a {found} file, not a {kind} file. Give the run's folder.")
    check_version(path, found_version, version)
    return header, tensors


def is_ours(path: Path) -> bool:
    """A damaged file counts as ours, so that `load` says what is wrong with it."""
    try:
        with safe_open(path, "pt") as file:
            return _KEY in (file.metadata() or {})
    except (SafetensorError, OSError):
        return True
