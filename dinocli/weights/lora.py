"""Merging a LoRA adapter, as PEFT saves it, into its base model's tensors."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from dinocli.errors import UserError
from dinocli.weights.translating import our_name

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_MERGE_IT = "Merge it with PEFT's merge_and_unload(), and save that model."
# What comes before the backbone's own names: PEFT's wrapper, and a classifier's name for its backbone.
_WRAPPERS = re.compile(r"^base_model\.model\.((dinov2\w*|dinov3\w*|vit|backbone|timm_model)\.)?")
_CLASSIFIERS = ("classifier.", "head.", "pooler.")
# Each changes what the adapter adds. PEFT leaves them empty by default.
_UNSUPPORTED = ("alpha_pattern", "fan_in_fan_out", "layer_replication", "target_parameters")
# Other ways to start, such as PiSSA, change the base model's weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Adapter:
    source: str
    config: Mapping[str, Any]
    tensors: Mapping[str, Tensor]

    def __post_init__(self) -> None:
        config = self.config
        others = [key for key in _UNSUPPORTED if config.get(key)]
        if config.get("peft_type") != "LORA":
            others.append("peft_type")
        if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
            others.append("init_lora_weights")
        if others:
            setting = f"{others[0]} = {config.get(others[0])}"
            raise UserError(f"{self.source} has {setting}, which is not supported. {_MERGE_IT}")
        if not self.base:
            raise UserError(
                f"{self.source} does not name its base model. Set base_model_name_or_path in its "
                f"{ADAPTER_CONFIG}."
            )

    @property
    def base(self) -> str:
        return str(self.config.get("base_model_name_or_path") or "")

    def merged_into(self, base: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Both sides are matched by our names, since `transformers` has renamed its layers over time."""
        theirs = {our_name(name): name for name in base}
        own = {our_name(_WRAPPERS.sub("", name)): each for name, each in self.tensors.items()}
        changed = {}
        for layer in [name.removesuffix(".lora_A.weight") for name in own if name.endswith(".lora_A.weight")]:
            weight = self._fitting(f"{layer}.weight", theirs)
            try:
                changed[weight] = self._merged(base[weight].float(), layer, own)
            except (RuntimeError, KeyError) as error:
                raise UserError(
                    f"{self.source} does not fit its base model {self.base}, at {layer}."
                ) from error
        for name, tensor in own.items():  # biases, and layers that were trained whole
            if not name.startswith(_CLASSIFIERS):
                changed[self._fitting(name.replace(".base_layer.", "."), theirs)] = tensor
        return {**base, **changed}

    def _fitting(self, name: str, theirs: Mapping[str, str]) -> str:
        if name not in theirs:
            raise UserError(f"{self.source} changes {name}, which {self.base} does not have. {_MERGE_IT}")
        return theirs[name]

    def _merged(self, weight: Tensor, layer: str, own: dict[str, Tensor]) -> Tensor:
        """Takes the layer's tensors out of `own`."""
        down, up = (own.pop(f"{layer}.lora_{side}.weight").float().flatten(1) for side in "AB")
        rank = len(down)
        scale = self.config["lora_alpha"] / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        merged: Tensor = weight.flatten(1) + scale * up @ down
        if self.config.get("use_dora"):
            merged = F.normalize(merged) * own.pop(f"{layer}.lora_magnitude_vector").reshape(-1, 1)
        return merged.view_as(weight)
