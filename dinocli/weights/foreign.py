"""Loading other programs' models, from folders or single files, with their preprocessing."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from dinocli.data.preprocessing import Preprocessing
from dinocli.errors import UserError, as_tuples, log, shown
from dinocli.files import parse_json, read_text
from dinocli.model.backbone import Backbone
from dinocli.model.timm_network import TimmArchitecture, create
from dinocli.model.vit.layers import ROTARY_BASE
from dinocli.model.vit.transformer import Architecture
from dinocli.weights.lora import Adapter
from dinocli.weights.model import Model, backbone_from, preprocessing_from
from dinocli.weights.native import read_tensors
from dinocli.weights.translating import Known, backbone_in, renamed_by, tensors_in, translate, unpickle

PILLOW_FILTERS = {"bilinear": 2, "bicubic": 3}
NOTE = "dinocli"  # what only we record, in either library's file
_CONVNEXT = "dinov3_convnext"
_DEFAULTS: dict[str, dict[str, Any]] = {
    "Bit": {"size": {"shortest_edge": 256}, "do_center_crop": True, "crop_size": 224, "resample": 3},
    "ViT": {"size": 224, "resample": 2, "image_mean": 0.5, "image_std": 0.5},
    "DINOv3": {"size": 224, "resample": 2},
}


def _usual_moments(channels: int) -> tuple[tuple[float, ...], ...]:
    """ImageNet's mean and std. For other channels than RGB, each gets the average of the three."""
    usual = Preprocessing.mean, Preprocessing.std
    return usual if channels == 3 else tuple((round(fmean(each), 3),) * channels for each in usual)


class _Reader:
    def __init__(self, source: str, patch_size: int, channels: int) -> None:
        self._source = source
        self._patch_size = patch_size
        self._channels = channels

    def depart(self, theirs: str, ours: str) -> None:
        log.warning(f"The preprocessing of {self._source} {theirs}. Here {ours}, so features will differ.")

    def _for_each_channel(self, values: Any, scale: float) -> tuple[float, ...]:
        values = [values] * self._channels if isinstance(values, int | float) else values
        if len(values) != self._channels:
            raise UserError(
                f"{self._source} takes {self._channels} channels, and gives {len(values)} values for their "
                "mean or std. Give one for each channel in its configuration."
            )
        return tuple(value / scale for value in values)

    def finish(
        self,
        shape: tuple[int, int],
        resized: int,
        fit: str,
        resample: str,
        mean: Any,
        std: Any,
        scale: float = 1,
    ) -> Preprocessing:
        size = max(self._patch_size, min(shape) // self._patch_size * self._patch_size)
        if shape != (size, size):
            self.depart(
                f"gives {shape[0]} × {shape[1]} pixels", f"it is {size} × {size} unless --size is given"
            )
        if resized < min(shape):
            self.depart("pads the resized image", "it is enlarged")
        if resample not in PILLOW_FILTERS:
            self.depart(f"resamples with the filter {resample}", "it is bicubic")
        mean, std = (self._for_each_channel(each, scale) for each in (mean, std))
        return Preprocessing(mean=mean, std=std, channels=self._channels).resizing(
            size,
            max(size, round(resized * size / min(shape))),
            fit,
            resample if resample in PILLOW_FILTERS else "bicubic",
        )


def _shape(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size["height"], size["width"])


def _with_note(preprocessing: Preprocessing, settings: Mapping[str, Any]) -> Preprocessing:
    """Our own exports keep the fit that they were written with."""
    if NOTE not in settings:
        return preprocessing.of_released_model()
    return replace(preprocessing, **{key: as_tuples(value) for key, value in settings[NOTE].items()})


def note_of(preprocessing: Preprocessing) -> dict[str, Any]:
    names = "range", "deep_only", "channels", "bands", "tile", "tile_overlap", "tile_scale", "tile_mpp"
    return {NOTE: {name: getattr(preprocessing, name) for name in names}}


def from_transformers(
    given: Mapping[str, Any], model_type: str, source: str, patch_size: int, channels: int
) -> Preprocessing:
    """Read a processor's file. As in `transformers`, one that names no class has that of the model's type."""
    named = given.get("image_processor_type") or given.get("feature_extractor_type")
    kind = str(named or {"vit": "ViT", "dinov3_vit": "DINOv3", _CONVNEXT: "DINOv3"}.get(model_type, "Bit"))
    family = next(
        (name for name in _DEFAULTS if kind.startswith(name)), "Bit" if "crop_size" in given else "ViT"
    )
    mean, std = _usual_moments(channels)
    settings: dict[str, Any] = {"image_mean": mean, "image_std": std, **_DEFAULTS[family]}
    settings |= {key: value for key, value in given.items() if value is not None}
    reader = _Reader(source, patch_size, channels)
    size = settings["size"]
    size = {"shortest_edge": size} if isinstance(size, int) and family == "Bit" else size
    keeps_shape = isinstance(size, dict) and bool(size.get("shortest_edge"))
    shape = resized = _shape(size["shortest_edge"] if keeps_shape else size)
    if settings.get("do_center_crop"):
        shape = _shape(settings["crop_size"])
    elif keeps_shape:
        reader.depart("keeps each image's shape", "images that are not square are cropped")
    if not settings.get("do_resize", True):
        reader.depart("does not resize", "images are resized")
    if not settings.get("do_normalize", True):
        settings |= {"image_mean": 0, "image_std": 1}
    scale = (
        round(255 * settings.get("rescale_factor", 1 / 255), 9) if settings.get("do_rescale", True) else 255
    )
    resample = {code: name for name, code in PILLOW_FILTERS.items()}.get(
        settings["resample"], str(settings["resample"])
    )
    fit = "crop" if keeps_shape else "squash"
    moments = (settings["image_mean"], settings["image_std"])
    return _with_note(reader.finish(shape, min(resized), fit, resample, *moments, scale), settings)


def from_timm(settings: Mapping[str, Any], source: str, patch_size: int, channels: int) -> Preprocessing:
    reader = _Reader(source, patch_size, channels)
    (_, height, width) = settings.get("input_size", (3, 224, 224))
    mode = settings.get("crop_mode", "center")
    resized = int(min(height, width) / (settings.get("crop_pct") or 0.875))
    if mode not in ("center", "squash"):
        reader.depart(f"has the crop mode {mode}", "the centre is cropped")
    fit = "squash" if mode == "squash" else "crop"
    resample = settings.get("interpolation", "bicubic")
    mean, std = _usual_moments(channels)
    moments = settings.get("mean", mean), settings.get("std", std)
    return _with_note(reader.finish((height, width), resized, fit, resample, *moments), settings)


# timm writes these for any model. Others could name files, or change what the network computes.
_ARGUMENTS = ("in_chans", "num_classes", "global_pool", "img_size")


def architecture_of(config: Mapping[str, Any], source: str) -> TimmArchitecture:
    arguments = config.get("model_args") or {}
    if unknown := [key for key in arguments if key not in _ARGUMENTS]:
        raise UserError(f"{source} sets timm's {unknown[0]}, which is not supported.")
    return TimmArchitecture.named(str(config["architecture"]), arguments.get("in_chans", 3))


def network_from(config: Mapping[str, Any], tensors: Mapping[str, Tensor], source: str) -> Backbone:
    """Loaded with its classifier, which is then dropped."""
    arch = architecture_of(config, source)
    arguments = config.get("model_args") or {}
    with torch.random.fork_rng(devices=[]):
        theirs = create(arch.timm, arch.channels, **{"num_classes": config["num_classes"], **arguments})
        backbone = arch.empty()
        side = arch.fixed_size or theirs.pretrained_cfg["input_size"][1]
        pixels = torch.randn(1, arch.channels, side, side)
    try:
        theirs.load_state_dict(tensors)
        loaded = theirs.state_dict()
        backbone.network.load_state_dict({name: loaded[name] for name in backbone.network.state_dict()})
        with torch.no_grad():
            wanted = theirs.forward_head(theirs.forward_features(pixels), pre_logits=True)
            is_same = torch.allclose(backbone.cls_tokens(pixels), wanted, atol=1e-4)
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"{source} is not a whole {arch.timm}. {' '.join(str(error).split())[:250]}"
        ) from error
    if not is_same:
        raise UserError(f"{source} pools its features otherwise than timm's usual {arch.timm}.")
    return backbone


# timm's name for each of DINOv3's ConvNeXts, by the blocks in its third stage and the width of its first.
_CONVNEXTS = {(9, 96): "tiny", (27, 96): "small", (27, 128): "base", (27, 192): "large"}
# From the names in `transformers` to timm's. Applied in turn.
_CONVNEXT_NAMES = {
    r"^model\.": "",
    r"^stages\.0\.downsample_layers\.": "stem.",
    r"\.downsample_layers\.": ".downsample.",
    r"\.layers\.": ".blocks.",
    r"\.depthwise_conv\.": ".conv_dw.",
    r"\.pointwise_conv": ".mlp.fc",
    r"\.layer_norm\.": ".norm.",
    r"^layer_norm\.": "head.norm.",
}


def _convnext_config(config: Mapping[str, Any], source: str) -> dict[str, Any]:
    """The configuration that timm would have for the same network."""
    size = _CONVNEXTS.get((config["depths"][2], config["hidden_sizes"][0]))
    if not size or (config.get("hidden_act", "gelu"), config.get("layer_norm_eps", 1e-6)) != ("gelu", 1e-6):
        raise UserError(f"{source} is not one of DINOv3's four ConvNeXts: tiny, small, base and large.")
    arguments = {"in_chans": config.get("num_channels", 3)}
    return {"architecture": f"convnext_{size}", "num_classes": 0, "model_args": arguments}


def _convnext_from(config: Mapping[str, Any], tensors: Mapping[str, Tensor], source: str) -> Backbone:
    renamed = {renamed_by(_CONVNEXT_NAMES, name): each for name, each in tensors.items()}
    return network_from(_convnext_config(config, source), renamed, source)


CONFIG = "config.json"
WEIGHTS = "model.safetensors"
PROCESSOR = "preprocessor_config.json"
CARD = "README.md"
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
        return dict(parse_json(read_text(path)))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}).") from error


def is_timms(config: Mapping[str, Any]) -> bool:
    return "architecture" in config


def known_from(config: Mapping[str, Any], source: str) -> Known | None:
    """Refuses what we would compute wrongly, before any weights are fetched. None leaves it to timm."""
    if is_timms(config):
        name = str(config["architecture"])
        arguments = config.get("model_args") or {}
        if not _PLAIN_TIMM_VIT.fullmatch(name):
            architecture_of(config, source)
            return None
        if unknown := [key for key in arguments if not _TIMM_ARGUMENTS.fullmatch(key)]:
            raise UserError(f"{source} sets timm's {unknown[0]}, which is not supported.")
        base = arguments.get("rope_temperature", ROTARY_BASE) if "dinov3" in name else None
        return Known(arguments.get("num_heads"), rotary_base=base, antialias=True)
    kind = config.get("model_type")
    if kind == _CONVNEXT:
        architecture_of(_convnext_config(config, source), source)
        return None
    if kind not in _EPSILONS:
        found = f"a {kind} model" if kind else "neither a transformers nor a timm model"
        raise UserError(f"{source} is {found}. The models of DINO, DINOv2 and DINOv3 can be loaded.")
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


def weights_in(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)


def read_parts(weights: Path) -> dict[str, Tensor]:
    parts = (read_any(weights.with_name(part)) for part in parts_of(weights))
    return {name: each for part in parts for name, each in part.items()}


def _licence(folder: Path, config: Mapping[str, Any]) -> str | None:
    card = (folder / CARD).read_text("utf-8", "replace") if (folder / CARD).is_file() else ""
    front = card.partition("\n---")[0] if card.startswith("---") else ""
    names: dict[str, str] = dict(
        re.findall(r"""^(license|license_name): *["']?([\w.+-]+)""", front, re.MULTILINE)
    )
    timms: str | None = config.get("pretrained_cfg", {}).get("license")
    return names.get("license_name") or names.get("license") or timms


def load_folder(folder: Path, source: str, adapter: Adapter | None = None) -> Model:
    config = read_json(folder / CONFIG)
    try:
        known = known_from(config, source)
        is_dinov3 = bool(known and known.rotary_base) or config.get("model_type") == _CONVNEXT
        if (weights := weights_in(folder)) is None:
            raise UserError(f"{source} has neither {WEIGHTS} nor pytorch_model.bin, whole or in shards.")
        tensors = read_parts(weights) if known is None else backbone_in(read_parts(weights), source)
        tensors = adapter.merged_into(tensors) if adapter else tensors
        if known is None:
            backbone = (network_from if is_timms(config) else _convnext_from)(config, tensors, source)
            about = source, backbone.arch.patch_size, backbone.arch.channels
        else:
            filters = next(each for name, each in tensors.items() if "patch_embed" in name and each.ndim == 4)
            about = source, filters.shape[2], filters.shape[1]
        processor = folder / PROCESSOR
        if adapter and Path(adapter.source, PROCESSOR).exists():  # it was tuned with its own
            processor = Path(adapter.source, PROCESSOR)
        if is_timms(config):
            preprocessing = from_timm(config | config.get("pretrained_cfg", {}), *about)
        elif processor.exists():
            preprocessing = from_transformers(read_json(processor), config["model_type"], *about)
        else:
            log.info(f"{source} has no {PROCESSOR}, so its family's usual preprocessing is assumed.")
            usual = {"image_processor_type": "DINOv3" if is_dinov3 else "Bit"}
            preprocessing = from_transformers(usual, config["model_type"], *about)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError, StopIteration) as error:
        raise UserError(f"The configuration of {source} has a missing or wrong value ({error}).") from error
    if known:
        backbone = translate(tensors, replace(known, size=preprocessing.size), source)
    if (depth := config.get("num_hidden_layers", backbone.arch.depth)) != backbone.arch.depth:
        raise UserError(f"{source} should have {depth} blocks, and its weights have {backbone.arch.depth}.")
    model = Model(backbone, preprocessing, str(weights))
    if "dinocli_origin" in config:
        model.origin = config["dinocli_origin"]
    elif licence := _licence(folder, config) or (is_dinov3 and DINOV3_LICENCE):
        model.origin = {"licence": licence}
    return model


_DINOV3 = Preprocessing(256, fit="squash", resample="bilinear")
# Only a file's name, such as dinov3_vitl16_pretrain_sat493m, tells the satellite models from the others.
_SATELLITE = replace(_DINOV3, mean=(0.430, 0.411, 0.296), std=(0.213, 0.156, 0.143))


def load_file(path: Path) -> Model:
    content = read_tensors(path)[1] if path.suffix.lower() == ".safetensors" else unpickle(path)
    tensors = backbone_in(dict(tensors_in(content)), str(path))
    source = str(path)
    if note := getattr(content, "_metadata", {}).get(NOTE):  # our own export
        header = parse_json(note["header"])
        backbone = backbone_from(Architecture(**header["architecture"]), tensors, source)
        return Model(
            backbone, preprocessing_from(header["preprocessing"]), source, None, header.get("origin")
        )
    return from_bare_tensors(tensors, path)


def from_bare_tensors(tensors: Mapping[str, Tensor], path: Path) -> Model:
    """A backbone that has no configuration. What its tensors cannot say is assumed, and named."""
    source = str(path)
    # Only timm saves DINOv2 without its mask token, and it antialiases when it resizes the position table.
    is_timms = "blocks.0.ls1.gamma" in tensors and "mask_token" not in tensors
    known = Known(antialias=is_timms or None, size=_DINOV3.size)
    model = Model(translate(tensors, known, source), Preprocessing(), source)
    if model.vit.arch.rotary_base:
        model.preprocessing = _SATELLITE if "sat493m" in path.name.lower() else _DINOV3
        model.origin = {"licence": DINOV3_LICENCE}
    if (channels := model.arch.channels) != 3:
        mean, std = _usual_moments(channels)
        model.preprocessing = replace(model.preprocessing, mean=mean, std=std, channels=channels)
    model.preprocessing = model.preprocessing.of_released_model()
    log.info(
        f"{path} does not say how to prepare images. {model.size} px, mean {shown(model.mean)} and std "
        f"{shown(model.std)} are assumed."
    )
    return model
