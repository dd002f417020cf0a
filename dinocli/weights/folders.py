"""Reading a model's folder, as `transformers` or timm saves it."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from dinocli.errors import UserError, log
from dinocli.files import read_text
from dinocli.model.vit.rotary import ROTARY_BASE
from dinocli.weights import processors, timm_networks
from dinocli.weights.container import read_tensors
from dinocli.weights.finding import backbone_in, tensors_in, unpickle
from dinocli.weights.model import Model
from dinocli.weights.translating import Known, translate

CONFIG, WEIGHTS, PROCESSOR, CARD = "config.json", "model.safetensors", "preprocessor_config.json", "README.md"
# In order of preference.
WEIGHT_FILES = (WEIGHTS, f"{WEIGHTS}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
DINOV3_LICENCE = "dinov3-license"
_EPSILONS = {"dinov2": 1e-6, "dinov2_with_registers": 1e-6, "dinov3_vit": 1e-5, "vit": 1e-12}
# The architectures that our own transformer computes. timm runs all others.
_PLAIN_TIMM_VIT = re.compile(
    r"vit_[a-z0-9]+(_plus)?_patch\d+(_36x1|_plus|_reg\d)?_(\d+(_miil)?|dinov2|dinov3(_qkvb)?|tipsv2)"
)
# timm's arguments that are followed, show in the tensors, or matter only in its own training.
_TIMM_ARGUMENTS = re.compile(
    r"img_size|patch_size|in_chans|embed_dim|depth|num_heads|mlp_ratio|init_values|(num_)?reg_tokens|qkv_bias"
    r"|no_embed_class|num_classes|global_pool|dynamic_img_(size|pad)|swiglu_\w+|rope_temperature|\w*drop\w*"
)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}).") from error


def is_timms(config: Mapping[str, Any]) -> bool:
    return "architecture" in config


def known_from(config: Mapping[str, Any], source: str) -> Known | None:
    """Refuses what we would compute wrongly, before any weights are fetched. None leaves it to timm."""
    if is_timms(config):
        name, arguments = str(config["architecture"]), config.get("model_args") or {}
        if not _PLAIN_TIMM_VIT.fullmatch(name):
            timm_networks.architecture_of(config, source)
            return None
        if unknown := [key for key in arguments if not _TIMM_ARGUMENTS.fullmatch(key)]:
            raise UserError(f"{source} sets timm's {unknown[0]}, which is not supported.")
        base = arguments.get("rope_temperature", ROTARY_BASE) if "dinov3" in name else None
        return Known(arguments.get("num_heads"), rotary_base=base, antialias=True)
    kind = config.get("model_type")
    if kind not in _EPSILONS:
        found = f"a {kind} model" if kind else "neither a transformers nor a timm model"
        raise UserError(
            f"{source} is {found}. The vision transformers of DINO, DINOv2 and DINOv3 can be loaded."
        )
    wanted = "silu" if config.get("use_gated_mlp") else "gelu"
    if not config.get("use_swiglu_ffn") and (given := config.get("hidden_act", "gelu")) != wanted:
        raise UserError(f"{source} has hidden_act = {given}, and only {wanted} is supported.")
    base = config.get("rope_theta", ROTARY_BASE) if kind == "dinov3_vit" else None
    return Known(config["num_attention_heads"], config.get("layer_norm_eps", _EPSILONS[kind]), base)


def parts_of(weights: Path) -> list[str]:
    """The files that hold the tensors: the one given, or those that an index lists."""
    if weights.suffix != ".json":
        return [weights.name]
    parts = sorted(set(map(str, read_json(weights).get("weight_map", {}).values())))
    if any(Path(part).name != part for part in parts):
        raise UserError(f"{weights} names files outside its own folder.")
    return parts


def read_any(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise UserError(f"{path} is missing. Copy or download the model again.")
    return read_tensors(path)[1] if path.suffix == ".safetensors" else dict(tensors_in(unpickle(path)))


def _licence(folder: Path, config: Mapping[str, Any]) -> str | None:
    card = (folder / CARD).read_text("utf-8", "replace") if (folder / CARD).is_file() else ""
    front = card.partition("\n---")[0] if card.startswith("---") else ""
    names: dict[str, str] = dict(
        re.findall(r"""^(license|license_name): *["']?([\w.+-]+)""", front, re.MULTILINE)
    )
    timms: str | None = config.get("pretrained_cfg", {}).get("license")
    return names.get("license_name") or names.get("license") or timms


def load_folder(folder: Path, source: str) -> Model:
    config = read_json(folder / CONFIG)
    try:
        known = known_from(config, source)
        weights = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
        if weights is None:
            raise UserError(f"{source} has neither {WEIGHTS} nor pytorch_model.bin, whole or in shards.")
        tensors = {name: each for part in parts_of(weights) for name, each in read_any(folder / part).items()}
        if known is None:
            backbone = timm_networks.network_from(config, tensors, source)
            about = source, backbone.arch.patch_size, backbone.arch.channels
        else:
            tensors = backbone_in(tensors, source)
            filters = next(each for name, each in tensors.items() if "patch_embed" in name and each.ndim == 4)
            about = source, filters.shape[2], filters.shape[1]
        if is_timms(config):
            preprocessing = processors.from_timm(config | config.get("pretrained_cfg", {}), *about)
        elif (folder / PROCESSOR).exists():
            preprocessing = processors.from_transformers(
                read_json(folder / PROCESSOR), config["model_type"], *about
            )
        else:
            log.info(f"{source} has no {PROCESSOR}, so its family's usual preprocessing is assumed.")
            usual = {"image_processor_type": "DINOv3" if known and known.rotary_base else "Bit"}
            preprocessing = processors.from_transformers(usual, config["model_type"], *about)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError, StopIteration) as error:
        raise UserError(f"The configuration of {source} has a missing or wrong value ({error}).") from error
    if known:
        backbone = translate(tensors, replace(known, size=preprocessing.size), source)
    if (depth := config.get("num_hidden_layers", backbone.arch.depth)) != backbone.arch.depth:
        raise UserError(f"{source} should have {depth} blocks, and its weights have {backbone.arch.depth}.")
    model = Model(backbone, preprocessing, str(weights))
    if "dinocli_origin" in config:
        model.origin = config["dinocli_origin"]
    elif licence := _licence(folder, config) or (known and known.rotary_base and DINOV3_LICENCE):
        model.origin = {"licence": licence}
    return model
