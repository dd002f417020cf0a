"""The layout of Meta's DINOv2 code, in `.pth` files: reading and writing."""

import inspect
import json
import math
import pickle
import re
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dinocli.data.views.fitting import Preprocessing
from dinocli.errors import UserError
from dinocli.model.vit.architecture import Architecture
from dinocli.weights.model import Model, backbone_from, describe, preprocessing_from, tensors_of

_HEAD_WIDTH = 64
_NOTE = "dinocli"


def _unpickle(path: Path) -> Mapping[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} holds more than plain tensors, or is damaged. Loading it could run code, so it is "
            "refused."
        ) from error
    except Exception as error:  # a damaged file fails in the zip reader or anywhere in the unpickler
        raise UserError(f"{path} is damaged or not a PyTorch file ({type(error).__name__}).") from error
    if isinstance(content, Mapping) and "teacher" in content:
        content = content["teacher"]
    if not isinstance(content, Mapping) or not all(isinstance(value, Tensor) for value in content.values()):
        raise UserError(f"{path} is neither a backbone's state dict nor a teacher checkpoint.")
    return content


def _backbone_tensors(content: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tensors = {}
    for name, tensor in content.items():
        if not str(name).startswith(("dino_head.", "ibot_head.")):
            # Chunked blocks are named blocks.CHUNK.BLOCK, with BLOCK counted over the whole model.
            tensors[re.sub(r"^blocks\.\d+\.(\d+)\.", r"blocks.\1.", str(name).removeprefix("backbone."))] = (
                tensor
            )
    return tensors


def _infer_architecture(tensors: Mapping[str, Tensor], path: Path) -> Architecture:
    for name, dimensions in {
        "patch_embed.proj.weight": 4,
        "pos_embed": 3,
        "blocks.0.norm1.weight": 1,
    }.items():
        if name not in tensors or tensors[name].ndim != dimensions:
            raise UserError(f"{path} is not a DINOv2 backbone in Meta's layout: it lacks {name}.")
    width, channels, patch_size, _ = tensors["patch_embed.proj.weight"].shape
    if width % _HEAD_WIDTH:
        raise UserError(
            f"{path} has width {width}. Meta's heads are 64 wide, so their number cannot be told."
        )
    blocks = [int(match[1]) for name in tensors if (match := re.match(r"blocks\.(\d{1,3})\.", name))]
    return Architecture(
        width=width,
        depth=max(blocks) + 1,
        heads=width // _HEAD_WIDTH,
        patch_size=patch_size,
        grid=math.isqrt(tensors["pos_embed"].shape[1] - 1),
        registers=tensors["register_tokens"].numel() // width if "register_tokens" in tensors else 0,
        ffn="swiglu" if any(".mlp.w12." in name for name in tensors) else "mlp",
        layerscale=any(name.endswith(".gamma") for name in tensors),
        channels=channels,
    )


def load_pth(path: Path) -> Model:
    content = _unpickle(path)
    tensors = _backbone_tensors(content)
    if note := getattr(content, "_metadata", {}).get(_NOTE):
        header = json.loads(note["header"])
        arch, preprocessing = (
            Architecture(**header["architecture"]),
            preprocessing_from(header["preprocessing"]),
        )
    else:
        arch, preprocessing = _infer_architecture(tensors, path), Preprocessing()
    return Model(backbone_from(arch, tensors, str(path)), preprocessing, str(path))


def write_pth(model: Model, path: Path, size: int) -> None:
    state = OrderedDict(tensors_of(model.backbone))
    header = describe(model)
    header["preprocessing"]["size"] = size
    # Tensors cannot say how many heads there are. `load_state_dict` passes over this attribute's extras.
    state._metadata = {_NOTE: {"header": json.dumps(header)}}  # type: ignore[attr-defined]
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
