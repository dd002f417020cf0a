"""A folder that `timm.create_model("local-dir:…")` loads."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dinocli.model.timm.architecture import TimmArchitecture
from dinocli.weights.container import write_tensors
from dinocli.weights.folders import CONFIG, WEIGHTS
from dinocli.weights.huggingface import renamed, write_json
from dinocli.weights.model import Model, tensors_of
from dinocli.weights.processors import note_of

_V3_PARTS = {"register_tokens": "reg_token", "ls1.gamma": "gamma_1", "ls2.gamma": "gamma_2", ".w3.": ".fc2."}
_V3_FUSED = {"qkv.bias": ["q_bias", "k_bias", "v_bias"], "mlp.w12": ["mlp.fc1_g", "mlp.fc1_x"]}


def _tensors(model: Model, size: int) -> dict[str, Tensor]:
    if model.vit.arch.rotary_base:
        theirs = renamed(tensors_of(model.backbone), _V3_PARTS, _V3_FUSED)
        return {name: each for name, each in theirs.items() if not name.endswith(("mask_token", "k_bias"))}
    tensors = {
        name.replace(".w12.", ".fc1.").replace(".w3.", ".fc2."): value
        for name, value in tensors_of(model.backbone).items()
    }
    del tensors["mask_token"]
    # Resized here, because timm would always antialias.
    table = model.vit.position_table(size // model.patch_size, size // model.patch_size).detach()
    if not model.vit.arch.registers:
        return tensors | {"pos_embed": table.contiguous()}
    # timm gives registers no position only if CLS has none either, so CLS takes its row along.
    tensors["reg_token"] = tensors.pop("register_tokens")
    return tensors | {
        "cls_token": tensors["cls_token"] + table[:, :1],
        "pos_embed": table[:, 1:].contiguous(),
    }


def _transformer(model: Model, size: int) -> dict[str, Any]:
    arch = model.vit.arch
    # The name only brings the kind of feed-forward layer; the arguments set every size.
    name = "vit_giant_patch14_dinov2" if arch.ffn == "swiglu" else "vit_small_patch14_dinov2"
    inner = arch.hidden * (2 if arch.ffn == "swiglu" and not arch.rotary_base else 1)
    arguments: dict[str, Any] = {
        "img_size": size,
        "patch_size": arch.patch_size,
        "in_chans": arch.channels,
        "embed_dim": arch.width,
        "depth": arch.depth,
        "num_heads": arch.heads,
        # timm truncates width · ratio, so a ratio that rounds down would lose a unit.
        "mlp_ratio": (inner + 0.5 * bool(inner % arch.width)) / arch.width,
        "init_values": 1e-5 if arch.layerscale else None,
    }
    if arch.rotary_base:
        name = f"vit_small{'_plus' * (arch.ffn == 'swiglu')}_patch16_dinov3_qkvb"
        arguments |= {"num_reg_tokens": arch.registers, "rope_temperature": arch.rotary_base}
        # Its default is the patches' mean, and it rounds a gated layer's width up.
        arguments |= {"global_pool": "token", **({"swiglu_align_to": 1} if arch.ffn == "swiglu" else {})}
    else:
        arguments |= {"reg_tokens": arch.registers, "no_embed_class": arch.registers > 0}
    return {"architecture": name, "global_pool": "token", "model_args": arguments}


def write_folder(model: Model, folder: Path, size: int) -> None:
    arch, inputs = model.arch, model.preprocessing
    if isinstance(arch, TimmArchitecture):
        network: Any = model.backbone.network
        config: dict[str, Any] = {"architecture": arch.timm, "model_args": {"in_chans": arch.channels}}
        tensors, theirs = tensors_of(network), network.pretrained_cfg
    else:
        config, tensors = _transformer(model, size), _tensors(model, size)
        theirs = {"fixed_input_size": True, "first_conv": "patch_embed.proj", "classifier": "head"}
    preprocessing = {
        "input_size": [arch.channels, size, size],
        "interpolation": inputs.resample,
        "crop_pct": size / (inputs.resized_side(size) + 1e-6),  # timm floors size / crop_pct
        "crop_mode": "center" if inputs.fit == "crop" else "squash",
        "mean": model.mean,
        "std": model.std,
        "num_classes": 0,
        **{key: theirs.get(key) for key in ("fixed_input_size", "first_conv", "classifier")},
    }
    config |= {"num_classes": 0, "num_features": arch.width}
    config |= {"pretrained_cfg": preprocessing, "dinocli_origin": model.origin}
    write_json(folder / CONFIG, config | note_of(inputs))
    write_tensors(folder / WEIGHTS, tensors, {"format": "pt"})


def snippet(model: Model, path: str, size: int) -> str:
    return f"""\
import timm
import torch

model = timm.create_model({"local-dir:" + path!r}, pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
image = torch.zeros({model.arch.channels}, {size}, {size})  # or your own, from 0 to 1, or a PIL image
features = model(transform(image)[None])
"""


def run_exported(model: Model, folder: Path, pixels: Tensor) -> Tensor:
    import timm

    theirs: Any = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    if isinstance(model.arch, TimmArchitecture):
        return torch.unsqueeze(theirs(pixels), 1)
    tokens = theirs.forward_features(pixels)
    return torch.cat([tokens[:, :1], tokens[:, model.vit.arch.prefix :]], dim=1)
