"""Finding the backbone among the tensors of a file that another program wrote."""

import argparse
import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dinocli.errors import UserError, log, some

# Every layout has one tensor like this, and what stands before it is the backbone's prefix.
_PATCH_FILTERS = re.compile(r"(.*?)(patch_embed\.proj|embeddings\.patch_embeddings(\.projection)?)\.weight")
_TEACHER = re.compile(r"teacher|(?<![a-z])ema(?![a-z])|momentum")
_HEADS = re.compile(r"(\w*head\w*|classifier|pooler|fc|projectors?|local_cls_norm)\.")
_DEEPEST = 8


def unpickle(path: Path) -> Any:
    try:
        # A Namespace only holds values, and DINO's training checkpoints keep their arguments in one.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise UserError(
            f"{path} holds more than plain tensors{f' ({named[1]})' if named else ''}, or is damaged. "
            "Loading it could run code, so it is refused. Save its state dict alone, where it was trained."
        ) from error
    except Exception as error:  # a damaged file fails in the zip reader or anywhere in the unpickler
        raise UserError(f"{path} is damaged or not a PyTorch file ({type(error).__name__}).") from error


def tensors_in(content: Any, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        yield prefix[:-1], content
    elif isinstance(content, Mapping) and len(above) < _DEEPEST and id(content) not in above:
        for key, value in content.items():
            yield from tensors_in(value, f"{prefix}{key}.", (*above, id(content)))


def _prefix_of_the_backbone(names: list[str], source: str) -> str:
    found = [match[1] for name in names if (match := _PATCH_FILTERS.fullmatch(name))]
    if not found:
        raise UserError(
            f"{source} is not a DINO backbone: no tensor is a vision transformer's patch embedding."
        )
    # DINOv3 also keeps a frozen `gram_teacher`, which is an earlier model.
    teachers = [prefix for prefix in found if _TEACHER.search(prefix.lower()) and "gram" not in prefix]
    if len(chosen := teachers or found) > 1:
        raise UserError(
            f"{source} holds several backbones ({some(chosen)}), and no one of them is the teacher. Save the "
            "one that you want alone."
        )
    return chosen[0]


def backbone_in(tensors: Mapping[str, Tensor], source: str) -> dict[str, Tensor]:
    """Its tensors, without their prefix. Says what was taken and what was left."""
    prefix = _prefix_of_the_backbone(list(tensors), source)
    taken, left = {}, set()
    for name, tensor in tensors.items():
        if name.startswith(prefix) and not _HEADS.match(name, len(prefix)):
            taken[name[len(prefix) :]] = tensor
        else:  # named as far as its first part that is not on the way to the backbone
            parts = name.split(".")
            ends = (end for end in range(1, len(parts)) if not prefix.startswith(".".join(parts[:end]) + "."))
            left.add(".".join(parts[: next(ends, len(parts))]))
    if prefix or left:
        rest = f", and left {some(sorted(left), 6)}" if left else ""
        log.info(f"Took {prefix.rstrip('.') or 'the backbone'} from {source}{rest}.")
    return taken
