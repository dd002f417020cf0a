"""A timm network by its name, and what was measured of it."""

import difflib
import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from dinocli.errors import UserError, optional_module
from dinocli.model.backbone import BackboneSpec
from dinocli.model.timm.network import TimmNetwork, has_batch_norm, spatial


def create(name: str, channels: int, **arguments: Any) -> Any:
    """With random weights. Only a plain name is passed on, because a prefix would make timm fetch files."""
    timm = optional_module("timm", f"timm's {name}")
    if not (name.isidentifier() and timm.is_model(name)):
        close = difflib.get_close_matches(name, timm.list_models(), n=1)
        advice = f"Did you mean {close[0]}?" if close else "timm.list_models() names them."
        raise UserError(f"timm {timm.__version__} has no architecture {name}. {advice}")
    return timm.create_model(name, **{"in_chans": channels, "num_classes": 0, **arguments}).eval()


@dataclass(frozen=True)
class TimmArchitecture(BackboneSpec):
    timm: str
    width: int
    patch_size: int  # the stride of its last feature map
    channels: int
    flops_a_pixel: float
    batch_norm: bool
    fixed_size: int | None = None
    depth: int = 1  # it is trained as a whole

    @staticmethod
    @cache
    def named(name: str, channels: int) -> "TimmArchitecture":
        with torch.random.fork_rng(devices=[]):
            network = create(name, channels)
        size, settings = network.pretrained_cfg["input_size"][1], network.pretrained_cfg
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            features = network.forward_features(torch.zeros(1, channels, size, size))
            width = network.forward_head(features).shape[1]
        stride, is_fixed = (
            size / spatial(network, features, size, size).shape[2],
            settings.get("fixed_input_size"),
        )
        if not stride.is_integer():  # unpadded convolutions lose a little at the edge
            stride = 1 if is_fixed else 2 ** round(math.log2(stride))
        return TimmArchitecture(
            name,
            width,
            int(stride),
            channels,
            counter.get_total_flops() / size**2,
            has_batch_norm(network),
            size if is_fixed else None,
        )

    def build(self, layerscale: float = 1.0) -> TimmNetwork:
        return TimmNetwork(self, create(self.timm, self.channels))

    def empty(self) -> TimmNetwork:
        """Not on the meta device, because some networks compute buffers that no file holds."""
        with torch.random.fork_rng(devices=[]):
            return self.build()

    @cache  # noqa: B019  (it holds only a few numbers)
    def parameter_count(self) -> int:
        return super().parameter_count()

    @property
    def mixes_images(self) -> bool:
        return self.batch_norm

    def flops(self, size: int, wanted: float) -> tuple[float, float, float]:
        return 0, 0, self.flops_a_pixel * size**2

    def describe(self) -> str:
        return f"timm's {self.timm}, width {self.width}, stride {self.patch_size}"
