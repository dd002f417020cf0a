"""Exporting a folder for `transformers` or for timm."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dinocli.errors import UserError
from dinocli.model.timm_network import TimmArchitecture
from dinocli.model.vit.transformer import Architecture, VisionTransformer, resize_matrix
from dinocli.weights.foreign import CONFIG, PILLOW_FILTERS, PROCESSOR, WEIGHTS, note_of
from dinocli.weights.model import Model, tensors_of, with_table_for
from dinocli.weights.native import write_tensors

_CLASSES = {
    "dinov2": "Dinov2Model",
    "dinov2_with_registers": "Dinov2WithRegistersModel",
    "dinov3_vit": "DINOv3ViTModel",
}
_PARTS = {
    "cls_token": "embeddings.cls_token",
    "mask_token": "embeddings.mask_token",
    "register_tokens": "embeddings.register_tokens",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed.proj.": "embeddings.patch_embeddings.projection.",
    "blocks.": "encoder.layer.",
    "attn.proj.": "attention.output.dense.",
    "ls1.gamma": "layer_scale1.lambda1",
    "ls2.gamma": "layer_scale2.lambda1",
    "mlp.w12.": "mlp.weights_in.",
    "mlp.w3.": "mlp.weights_out.",
    "norm.": "layernorm.",
}
_V3_PARTS = {
    **{
        name: _PARTS[name]
        for name in ("cls_token", "mask_token", "register_tokens", "ls1.gamma", "ls2.gamma")
    },
    "patch_embed.proj.": "embeddings.patch_embeddings.",
    "blocks.": "layer.",
    "attn.proj.": "attention.o_proj.",
    "mlp.fc1.": "mlp.up_proj.",
    "mlp.fc2.": "mlp.down_proj.",
    "mlp.w3.": "mlp.down_proj.",
}
_FUSED = {"attn.qkv": [f"attention.attention.{part}" for part in ("query", "key", "value")]}
_V3_FUSED = {
    "attn.qkv": [f"attention.{part}_proj" for part in "qkv"],
    "mlp.w12": ["mlp.gate_proj", "mlp.up_proj"],
}


def renamed(
    tensors: Mapping[str, Tensor], parts: Mapping[str, str], fused: Mapping[str, list[str]]
) -> dict[str, Tensor]:
    """Rename the tensors, and cut each fused one into its pieces."""
    theirs: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        for ours, replacement in parts.items():
            name = name.replace(ours, replacement)
        names = next(
            ([name.replace(key, each) for each in fused[key]] for key in fused if key in name), [name]
        )
        theirs |= {each: piece.clone() for each, piece in zip(names, tensor.chunk(len(names)), strict=True)}
    return theirs


def _as_dinov2(ours: dict[str, Tensor], arch: Architecture) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if arch.ffn_width and (arch.ffn == "swiglu" or arch.hidden % arch.width):
        raise UserError(
            f"transformers' DINOv2 has no feed-forward width of {arch.hidden}. Use --format timm or onnx."
        )
    config = {
        "model_type": "dinov2_with_registers" if arch.registers else "dinov2",
        "mlp_ratio": arch.hidden // arch.width if arch.ffn_width else 4,
        "hidden_act": "gelu",
        "qkv_bias": True,
        "use_swiglu_ffn": arch.ffn == "swiglu",
    }
    return renamed(ours, _PARTS, _FUSED), config


def _as_dinov3(ours: dict[str, Tensor], arch: Architecture) -> tuple[dict[str, Tensor], dict[str, Any]]:
    ours = {"register_tokens": torch.zeros(1, 0, arch.width), **ours, "mask_token": ours["mask_token"][None]}
    config = {
        "model_type": "dinov3_vit",
        "intermediate_size": arch.hidden,
        "hidden_act": "silu" if arch.ffn == "swiglu" else "gelu",
        "use_gated_mlp": arch.ffn == "swiglu",
        "rope_theta": float(arch.rotary_base or 0),
        "key_bias": bool(arch.key_bias),
    }
    theirs = renamed(ours, _V3_PARTS, _V3_FUSED)
    unused = () if arch.key_bias else ("k_proj.bias",)
    return {name: each for name, each in theirs.items() if not name.endswith(unused)}, config


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def write_transformers(model: Model, folder: Path, size: int) -> None:
    if model.vit.arch.antialias:  # transformers would resize the table without
        model = with_table_for(model, size)
    arch = model.vit.arch
    ours = tensors_of(model.backbone)
    inputs = model.preprocessing
    if not arch.layerscale:  # transformers always has it, and ones change nothing
        ours |= {f"blocks.{i}.ls{n}.gamma": torch.ones(arch.width) for i in range(arch.depth) for n in (1, 2)}
    theirs, config = (_as_dinov3 if arch.rotary_base else _as_dinov2)(ours, arch)
    write_tensors(folder / WEIGHTS, theirs, {"format": "pt"})
    config |= {
        "architectures": [_CLASSES[config["model_type"]]],
        "hidden_size": arch.width,
        "num_hidden_layers": arch.depth,
        "num_attention_heads": arch.heads,
        "patch_size": arch.patch_size,
        "image_size": arch.grid * arch.patch_size,
        "num_channels": arch.channels,
        "layer_norm_eps": arch.norm_eps,
        "dinocli_origin": model.origin,
    }
    write_json(folder / CONFIG, config | ({"num_register_tokens": arch.registers} if arch.registers else {}))
    side = inputs.resized_side(size)
    processor = {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": arch.channels == 3,
        "do_resize": True,
        "size": {"shortest_edge": side} if inputs.fit == "crop" else {"height": side, "width": side},
        "resample": PILLOW_FILTERS[inputs.resample],
        "do_center_crop": True,
        "crop_size": {"height": size, "width": size},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": model.mean,
        "image_std": model.std,
    }
    write_json(folder / PROCESSOR, processor | note_of(inputs))


def transformers_snippet(model: Model, path: str, size: int) -> str:
    layout = "" if model.arch.channels == 3 else ', input_data_format="channels_first"'
    return f"""\
import torch
from transformers import AutoImageProcessor, AutoModel

processor = AutoImageProcessor.from_pretrained({path!r})
model = AutoModel.from_pretrained({path!r}).eval()
images = [torch.zeros({model.arch.channels}, {size}, {size}, dtype=torch.uint8)]  # or your PIL images
features = model(**processor(images=images, return_tensors="pt"{layout})).pooler_output
"""


def run_transformers(model: Model, folder: Path, pixels: Tensor) -> Tensor:
    from transformers import AutoModel
    from transformers.utils import logging

    logging.disable_progress_bar()  # only the command exports, so the process is ours
    tokens: Tensor = AutoModel.from_pretrained(folder).eval()(pixel_values=pixels).last_hidden_state
    return torch.cat([tokens[:, :1], tokens[:, model.vit.arch.prefix :]], dim=1)


_TIMM_V3_PARTS = {
    "register_tokens": "reg_token",
    "ls1.gamma": "gamma_1",
    "ls2.gamma": "gamma_2",
    ".w3.": ".fc2.",
}
_TIMM_V3_FUSED = {"qkv.bias": ["q_bias", "k_bias", "v_bias"], "mlp.w12": ["mlp.fc1_g", "mlp.fc1_x"]}


@torch.no_grad()
def _table_for_timm(vit: VisionTransformer, grid: int) -> Tensor:
    """The whole position table, so that the model can be loaded at a larger size too.

    timm always resizes it with antialiasing. So it gets the least change that makes that give ours at `grid`.
    """
    wanted = vit.position_table(grid, grid).detach()
    side = vit.arch.grid
    if grid >= side:
        return wanted

    def resized(matrix: Tensor, rows: Tensor) -> Tensor:
        square = rows.unflatten(0, (matrix.shape[1], -1))
        return torch.einsum("ai,ijw,bj->abw", matrix, square, matrix).flatten(0, 1)

    theirs = resize_matrix(side, grid, True, wanted.device)
    table = vit.pos_embed.clone()
    table[0, 1:] += resized(torch.linalg.pinv(theirs), wanted[0, 1:] - resized(theirs, table[0, 1:]))
    return table


def _timm_tensors(model: Model, size: int) -> dict[str, Tensor]:
    if model.vit.arch.rotary_base:
        theirs = renamed(tensors_of(model.backbone), _TIMM_V3_PARTS, _TIMM_V3_FUSED)
        return {name: each for name, each in theirs.items() if not name.endswith(("mask_token", "k_bias"))}
    tensors = {
        name.replace(".w12.", ".fc1.").replace(".w3.", ".fc2."): value
        for name, value in tensors_of(model.backbone).items()
    }
    del tensors["mask_token"]
    table = _table_for_timm(model.vit, size // model.patch_size)
    if not model.vit.arch.registers:
        return tensors | {"pos_embed": table.contiguous()}
    # timm gives registers no position only if CLS has none either, so CLS takes its row along.
    tensors["reg_token"] = tensors.pop("register_tokens")
    return tensors | {
        "cls_token": tensors["cls_token"] + table[:, :1],
        "pos_embed": table[:, 1:].contiguous(),
    }


def _timm_config(model: Model, size: int) -> dict[str, Any]:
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


def write_timm(model: Model, folder: Path, size: int) -> None:
    arch = model.arch
    inputs = model.preprocessing
    if isinstance(arch, TimmArchitecture):
        network: Any = model.backbone.network
        config: dict[str, Any] = {"architecture": arch.timm, "model_args": {"in_chans": arch.channels}}
        tensors = tensors_of(network)
        theirs = network.pretrained_cfg
    else:
        config = _timm_config(model, size)
        tensors = _timm_tensors(model, size)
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


def timm_snippet(model: Model, path: str, size: int) -> str:
    return f"""\
import timm
import torch

model = timm.create_model({"local-dir:" + path!r}, pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
image = torch.zeros({model.arch.channels}, {size}, {size})  # or your own, from 0 to 1, or a PIL image
features = model(transform(image)[None])
"""


def run_timm(model: Model, folder: Path, pixels: Tensor) -> Tensor:
    import timm

    theirs: Any = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    if isinstance(model.arch, TimmArchitecture):
        return torch.unsqueeze(theirs(pixels), 1)
    tokens = theirs.forward_features(pixels)
    return torch.cat([tokens[:, :1], tokens[:, model.vit.arch.prefix :]], dim=1)
