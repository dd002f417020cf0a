"""Any of timm's networks as a backbone. Its pooled output is the CLS token, and its last map the patches."""

import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.flop_counter import FlopCounterMode

from dinocli import distributed
from dinocli.errors import UserError, optional_module
from dinocli.hardware import Execution, Hardware
from dinocli.model.backbone import Backbone, BackboneSpec, KeptRows, Runner, Tokens, Wanted


def has_batch_norm(network: nn.Module) -> bool:
    return any(isinstance(module, _BatchNorm) for module in network.modules())


def spatial(network: Any, features: Tensor, height: int, width: int) -> Tensor:
    """[images, numbers, rows, columns], from any of the three layouts of `forward_features`."""
    if features.ndim == 3:
        patches = features[:, getattr(network, "num_prefix_tokens", 0) :]
        count = patches.shape[1]
        rows = math.isqrt(count * height // width) or 1
        columns = math.isqrt(count * width // height) or 1
        return torch.unflatten(patches[:, -rows * columns :].mT, 2, (rows, columns))
    is_channels_first = features.shape[1] == network.num_features
    return features if is_channels_first else features.permute(0, 3, 1, 2)


class TimmNetwork(Backbone):
    def __init__(self, arch: BackboneSpec, network: Any) -> None:
        super().__init__()
        self.arch = arch
        self.network = network

    def layer_of(self, parameter: str) -> int:
        return self.arch.depth + 1

    def _features(self, pixels: Tensor) -> Tensor:
        for side in pixels.shape[2:]:
            self.arch.check_size(side)
        features: Tensor = self.network.forward_features(pixels)
        return features

    def cls_tokens(self, pixels: Tensor) -> Tensor:
        pooled: Tensor = self.network.forward_head(self._features(pixels))
        return pooled.float()

    def tokens(self, pixels: Tensor) -> Tokens:
        features = self._features(pixels)
        maps = spatial(self.network, features, *pixels.shape[2:])
        grid = tuple(side // self.arch.patch_size for side in pixels.shape[2:])
        patches = (
            (maps if maps.shape[2:] == grid else F.interpolate(maps, grid, mode="bilinear")).flatten(2).mT
        )
        if patches.shape[2] != self.arch.width:  # the head widens what it pools, and so it does each place
            is_channels_first = features.shape[1] == patches.shape[2]
            places = patches.reshape(
                -1, *((patches.shape[2], 1, 1) if is_channels_first else (1, 1, patches.shape[2]))
            )
            patches = self.network.forward_head(places).unflatten(0, patches.shape[:2])
        return Tokens(self.network.forward_head(features).float(), patches.float())

    def runner(self, execution: Execution, frozen_blocks: int, size: int) -> Runner:
        return _TimmRunner(self)

    def prepare_for_inference(self, hardware: Hardware) -> None:
        super().prepare_for_inference(hardware)
        self.eval()


class _TimmRunner(Runner):
    """The network is in training mode only within a step."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone)
        norms = [module for module in backbone.modules() if isinstance(module, _BatchNorm)]
        self._statistics = [
            each for norm in norms for each in norm.buffers(False) if each.is_floating_point()
        ]
        self._before = [each.clone() for each in self._statistics]

    def forward_trainable(
        self, x: Tensor, wanted: Wanted, kept_rows: Sequence[KeptRows | None] | None
    ) -> Tokens:
        for module in self._backbone.train().modules():
            if "Drop" in type(module).__name__:  # it draws from a stream that a resume cannot repeat
                module.eval()
        try:
            return super().forward_trainable(x, wanted, kept_rows)
        finally:
            self._backbone.eval()

    def finish(self) -> None:
        """Every rank gets the same running statistics, and a step that overflowed leaves none."""
        if distributed.world_size() > 1 and self._statistics:
            distributed.start_sum(self._statistics)()
        for new, old in zip(self._statistics, self._before, strict=True):
            new.copy_(torch.where(new.isfinite(), new / distributed.world_size(), old))


def create(name: str, channels: int, **arguments: Any) -> Any:
    """Build a network with random weights. timm gets only a plain name, since a prefix fetches files."""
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
        size = network.pretrained_cfg["input_size"][1]
        settings = network.pretrained_cfg
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            features = network.forward_features(torch.zeros(1, channels, size, size))
            width = network.forward_head(features).shape[1]
        stride = size / spatial(network, features, size, size).shape[2]
        is_fixed = settings.get("fixed_input_size")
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
        """Avoid the meta device, because some networks compute buffers that no file holds."""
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
