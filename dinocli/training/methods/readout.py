"""Refine's readout: the directions in a model's layers that tell images apart, and that views agree on."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.hardware import Hardware
from dinocli.model.backbone import Backbone, Tokens
from dinocli.training.methods.bank import POWER_ITERATIONS, principal_components

_TINY = 1e-6  # keeps features that never vary from dividing by zero
_DEPTHS_READ = 4  # evenly spaced: blocks 3, 6, 9 and 12 of twelve
_CENTRE_SIGMA = 0.35  # of the Gaussian that weights the patches, as a share of half the image's side


def _mean_and_cls(tokens: Tokens) -> list[Tensor]:
    return [tokens.patches.mean(1), tokens.cls]


def _five_pools(tokens: Tokens) -> list[Tensor]:
    """A small detail is lost in the patches' mean, but it shows in their extremes, or near the centre."""
    patches = tokens.patches
    side = math.isqrt(patches.shape[1])  # crops are square
    places = (2 * torch.arange(side, device=patches.device) + 1) / side - 1
    weights = (-(places[:, None] ** 2 + places**2) / (2 * _CENTRE_SIGMA**2)).flatten().softmax(0)
    centre = (patches * weights[:, None]).sum(1)
    return [centre, patches.amax(1), patches.amin(1), *_mean_and_cls(tokens)]


@dataclass(frozen=True)
class Readout:
    pools: Callable[[Tokens], list[Tensor]]  # of one depth, with the CLS token last
    has_hard_view: bool
    whitens: bool
    power_iterations: int  # of the randomised PCA

    def read(self, backbone: Backbone, pixels: Tensor, hardware: Hardware) -> Tensor:
        """Pooled tokens at several depths. The last numbers are the model's own output."""
        depth = backbone.arch.depth
        depths = sorted({-(-depth * part // _DEPTHS_READ) for part in range(1, _DEPTHS_READ + 1)})
        layers = backbone.forward_intermediates(pixels, depths, hardware)
        return torch.cat([pool for tokens in layers for pool in self.pools(tokens)], dim=1)

    def solve(self, features: Tensor, components: int, directions: int, ridge: float) -> Tensor:
        """Turn [images, views, features], which is overwritten, into unit targets [images, directions].

        This is linear discriminant analysis with each image as a class of its own.
        """
        images, views, _ = features.shape
        rows = features.flatten(0, 1)
        rows.sub_(rows.mean(0)).div_(rows.std(0) + _TINY)
        scores = principal_components(rows, min(components, images - 1), self.power_iterations)
        scores = scores.unflatten(0, (images, views)).double()
        means = scores.mean(1)
        noise = (scores - means[:, None]).flatten(0, 1)
        within = noise.T @ noise / len(noise)
        within.diagonal().add_(ridge * within.diagonal().mean() + _TINY)
        factor = torch.linalg.cholesky(within).T
        whitened = torch.linalg.solve_triangular(factor, means, upper=True, left=False)
        axes = torch.linalg.eigh(whitened.T @ whitened)[1].flip(1)
        targets = whitened @ axes[:, :directions]
        # Training strengthens the leading directions. Unless all are given one variance, those soon
        # fill the next round's targets, and the student has nothing new to learn.
        return F.normalize(F.normalize(targets, dim=0) if self.whitens else targets, dim=1).float()


READOUTS = {
    "plain": Readout(_mean_and_cls, has_hard_view=False, whitens=False, power_iterations=POWER_ITERATIONS),
    "rich": Readout(_five_pools, has_hard_view=True, whitens=True, power_iterations=1),
}
