"""The `transformers` layout of DINOv2, with and without registers: reading and writing."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dinocli.data.views.fitting import CROP_SHARE, Preprocessing
from dinocli.errors import UserError
from dinocli.files import read_text
from dinocli.model.vit.architecture import Architecture
from dinocli.weights.container import read_tensors, write_tensors
from dinocli.weights.model import (
    Model,
    backbone_from,
    check_tensors,
    preprocessing_from,
    shapes_of,
    tensors_of,
)

CONFIG, WEIGHTS, PROCESSOR = "config.json", "model.safetensors", "preprocessor_config.json"
_CLASSES = {"dinov2": "Dinov2Model", "dinov2_with_registers": "Dinov2WithRegistersModel"}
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


def _their_names(name: str) -> list[str]:
    """One name, or three for the fused query-key-value projection."""
    for ours, theirs in _PARTS.items():
        name = name.replace(ours, theirs)
    if "attn.qkv" not in name:
        return [name]
    return [name.replace("attn.qkv", f"attention.attention.{part}") for part in ("query", "key", "value")]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}).") from error


def read_architecture(folder: Path, source: str) -> Architecture:
    config = _read_json(folder / CONFIG)
    kind = config.get("model_type")
    if kind not in _CLASSES:
        found = f"a {kind} model" if kind else "not a transformers model"
        raise UserError(f"{source} is {found}. Only DINOv2 models, with or without registers, can be loaded.")
    for key, wanted in {"hidden_act": "gelu", "mlp_ratio": 4, "qkv_bias": True}.items():
        if config.get(key, wanted) != wanted:
            raise UserError(f"{source} has {key} = {config[key]}, and only {wanted} is supported.")
    try:
        return Architecture(
            width=config["hidden_size"],
            depth=config["num_hidden_layers"],
            heads=config["num_attention_heads"],
            patch_size=config["patch_size"],
            grid=config["image_size"] // config["patch_size"],
            registers=config["num_register_tokens"] if kind == "dinov2_with_registers" else 0,
            ffn="swiglu" if config.get("use_swiglu_ffn") else "mlp",
            norm_eps=config.get("layer_norm_eps", 1e-6),
            channels=config.get("num_channels", 3),
        )
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise UserError(f"The {CONFIG} of {source} has a missing or wrong value ({error}).") from error


def _read_preprocessing(folder: Path, channels: int) -> Preprocessing:
    processor = _read_json(folder / PROCESSOR) if (folder / PROCESSOR).exists() else {}
    crop, default = processor.get("crop_size") or Preprocessing.size, Preprocessing()
    settings = {
        "size": crop["height"] if isinstance(crop, dict) else crop,
        "mean": processor.get("image_mean", default.mean),
        "std": processor.get("image_std", default.std),
        "channels": channels,
    }
    if len(settings["mean"]) != channels:
        raise UserError(
            f"The model in {folder} takes {channels} channels, and its {PROCESSOR} has no mean for each."
        )
    return preprocessing_from(settings | processor.get("dinocli", {}))


def load_folder(folder: Path, source: str) -> Model:
    arch = read_architecture(folder, source)
    if not (folder / WEIGHTS).exists():
        raise UserError(f"{source} has no {WEIGHTS}. Save the model again with save_pretrained, in one file.")
    _, theirs = read_tensors(folder / WEIGHTS)
    shapes = shapes_of(arch)
    names = {name: _their_names(name) for name in shapes}
    expected = {
        part: (shapes[name][0] // len(parts), *shapes[name][1:])
        for name, parts in names.items()
        for part in parts
    }
    check_tensors(theirs, expected, source)
    tensors = {name: torch.cat([theirs[part] for part in parts]) for name, parts in names.items()}
    return Model(
        backbone_from(arch, tensors, source),
        _read_preprocessing(folder, arch.channels),
        str(folder / WEIGHTS),
    )


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def write_folder(model: Model, folder: Path, size: int) -> None:
    arch, ours = model.vit.arch, tensors_of(model.backbone)
    if not arch.layerscale:  # transformers always has it, and ones change nothing
        ours |= {f"blocks.{i}.ls{n}.gamma": torch.ones(arch.width) for i in range(arch.depth) for n in (1, 2)}
    theirs: dict[str, Tensor] = {}
    for name, tensor in ours.items():
        names = _their_names(name)
        theirs |= {part: piece.clone() for part, piece in zip(names, tensor.chunk(len(names)), strict=True)}
    write_tensors(folder / WEIGHTS, theirs, {"format": "pt"})
    kind = "dinov2_with_registers" if arch.registers else "dinov2"
    config = {
        "architectures": [_CLASSES[kind]],
        "model_type": kind,
        "hidden_size": arch.width,
        "num_hidden_layers": arch.depth,
        "num_attention_heads": arch.heads,
        "patch_size": arch.patch_size,
        "image_size": arch.grid * arch.patch_size,
        "num_channels": arch.channels,
        "mlp_ratio": 4,
        "hidden_act": "gelu",
        "qkv_bias": True,
        "use_swiglu_ffn": arch.ffn == "swiglu",
        "layer_norm_eps": arch.norm_eps,
    }
    write_json(folder / CONFIG, config | ({"num_register_tokens": arch.registers} if arch.registers else {}))
    processor = {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": arch.channels == 3,
        "do_resize": True,
        "size": {"shortest_edge": round(size / CROP_SHARE)},
        "resample": 3,
        "do_center_crop": True,
        "crop_size": {"height": size, "width": size},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": model.mean,
        "image_std": model.std,
    }
    ours_alone = {name: getattr(model.preprocessing, name) for name in ("range", "channels", "bands")}
    write_json(folder / PROCESSOR, processor | {"dinocli": ours_alone})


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
