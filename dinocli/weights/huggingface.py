"""Writing a folder that `transformers` loads, as DINOv2 or as DINOv3."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dinocli.errors import UserError
from dinocli.model.vit.architecture import Architecture
from dinocli.weights.container import write_tensors
from dinocli.weights.folders import CONFIG, PROCESSOR, WEIGHTS
from dinocli.weights.model import Model, tensors_of
from dinocli.weights.processors import PILLOW_FILTERS, note_of
from dinocli.weights.rebasing import with_table_for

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
    """With each fused tensor cut into its pieces."""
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
        "key_bias": False,
    }
    theirs = renamed(ours, _V3_PARTS, _V3_FUSED)
    return {name: each for name, each in theirs.items() if not name.endswith("k_proj.bias")}, config


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def write_folder(model: Model, folder: Path, size: int) -> None:
    if model.vit.arch.antialias:  # transformers would resize the table without
        model = with_table_for(model, size)
    arch, ours, inputs = model.vit.arch, tensors_of(model.backbone), model.preprocessing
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


def snippet(model: Model, path: str, size: int) -> str:
    layout = "" if model.arch.channels == 3 else ', input_data_format="channels_first"'
    return f"""\
import torch
from transformers import AutoImageProcessor, AutoModel

processor = AutoImageProcessor.from_pretrained({path!r})
model = AutoModel.from_pretrained({path!r}).eval()
images = [torch.zeros({model.arch.channels}, {size}, {size}, dtype=torch.uint8)]  # or your PIL images
features = model(**processor(images=images, return_tensors="pt"{layout})).pooler_output
"""


def run_exported(model: Model, folder: Path, pixels: Tensor) -> Tensor:
    from transformers import AutoModel
    from transformers.utils import logging

    logging.disable_progress_bar()  # only the command exports, so the process is ours
    tokens: Tensor = AutoModel.from_pretrained(folder).eval()(pixel_values=pixels).last_hidden_state
    return torch.cat([tokens[:, :1], tokens[:, model.vit.arch.prefix :]], dim=1)
