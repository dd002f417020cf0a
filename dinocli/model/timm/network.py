"""A timm network: its pooled output is the CLS token, and its last feature map gives the patches."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dinocli import ranks
from dinocli.execution import Execution
from dinocli.hardware import Hardware
from dinocli.model.backbone import Backbone, BackboneSpec, PatchMasks, Runner, Tokens
from dinocli.model.stochastic_depth import Scales


def has_batch_norm(network: nn.Module) -> bool:
    return any(isinstance(module, _BatchNorm) for module in network.modules())


def spatial(network: Any, features: Tensor, height: int, width: int) -> Tensor:
    """[images, numbers, rows, columns], from any of the three layouts of `forward_features`."""
    if features.ndim == 3:
        patches = features[:, getattr(network, "num_prefix_tokens", 0) :]
        count = patches.shape[1]
        rows, columns = math.isqrt(count * height // width) or 1, math.isqrt(count * width // height) or 1
        return torch.unflatten(patches[:, -rows * columns :].mT, 2, (rows, columns))
    is_channels_first = features.shape[1] == network.num_features
    return features if is_channels_first else features.permute(0, 3, 1, 2)


class TimmNetwork(Backbone):
    def __init__(self, arch: BackboneSpec, network: Any) -> None:
        super().__init__()
        self.arch, self.network = arch, network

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

    def rest(self, x: Tensor, masks: PatchMasks | None, scales: Scales | None) -> Tokens:
        for module in self._backbone.train().modules():
            if "Drop" in type(module).__name__:  # it draws from a stream that a resume cannot repeat
                module.eval()
        try:
            return super().rest(x, masks, scales)
        finally:
            self._backbone.eval()

    def finish(self) -> None:
        """Every rank gets the same running statistics, and a step that overflowed leaves none."""
        if ranks.count() > 1 and self._statistics:
            ranks.sum_each(self._statistics)
        for new, old in zip(self._statistics, self._before, strict=True):
            new.copy_(torch.where(new.isfinite(), new / ranks.count(), old))
