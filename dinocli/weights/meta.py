"""Writing a `.pth` for Meta's DINOv2 code."""

import inspect
import json
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dinocli.model.vit.architecture import Architecture
from dinocli.weights.model import Model, describe, tensors_of
from dinocli.weights.processors import NOTE


def write_pth(model: Model, path: Path, size: int) -> None:
    state = OrderedDict(tensors_of(model.backbone))
    header = describe(model)
    header["preprocessing"]["size"] = size
    # Tensors cannot say how many heads there are. `load_state_dict` passes over this attribute's extras.
    state._metadata = {NOTE: {"header": json.dumps(header)}}  # type: ignore[attr-defined]
    torch.save(state, path)


def _constructor_arguments(arch: Architecture, size: int) -> dict[str, Any]:
    arguments = {
        "img_size": arch.grid * arch.patch_size,
        "patch_size": arch.patch_size,
        "in_chans": arch.channels,
        "embed_dim": arch.width,
        "depth": arch.depth,
        "num_heads": arch.heads,
        "ffn_layer": "swiglufused" if arch.ffn == "swiglu" else "mlp",
        "init_values": 1.0 if arch.layerscale else None,
        "block_chunks": 0,
    }
    # Given only where they matter, because Meta's first release lacks them.
    if arch.antialias:
        arguments["interpolate_antialias"] = True
    if arch.registers:
        arguments |= {"num_register_tokens": arch.registers, "interpolate_antialias": True}
    return arguments | ({"interpolate_offset": 0.0} if size != arguments["img_size"] else {})


def snippet(model: Model, path: str, size: int) -> str:
    arguments = "".join(
        f"    {name}={value!r},\n" for name, value in _constructor_arguments(model.vit.arch, size).items()
    )
    return f"""\
import torch
from dinov2.models.vision_transformer import DinoVisionTransformer

model = DinoVisionTransformer(
{arguments}).eval()
model.load_state_dict(torch.load({path!r}, weights_only=True))
# Your images go here, normalised with mean {model.mean} and std {model.std}.
pixels = torch.zeros(1, {model.arch.channels}, {size}, {size})
features = model(pixels)
"""


def run_exported(model: Model, path: Path, pixels: Tensor) -> Tensor:
    from dinov2.models.vision_transformer import DinoVisionTransformer

    arguments = _constructor_arguments(model.vit.arch, pixels.shape[-1])
    if unknown := arguments.keys() - inspect.signature(DinoVisionTransformer).parameters.keys():
        raise ImportError(f"it does not take {', '.join(sorted(unknown))}")
    theirs = DinoVisionTransformer(**arguments).eval()
    theirs.load_state_dict(torch.load(path, weights_only=True))
    tokens = theirs.forward_features(pixels)
    return torch.cat([tokens["x_norm_clstoken"][:, None], tokens["x_norm_patchtokens"]], dim=1)
