"""A student or a teacher: a backbone and its heads."""

import torch
from torch import nn

from dinocli.methods.dinov2.head import Head
from dinocli.model.vit.architecture import Architecture
from dinocli.model.vit.transformer import Backbone
from dinocli.recipe.schedules import resolved
from dinocli.recipe.schema import Recipe

CLS, PATCH = "cls", "patch"


class Network(nn.Module):
    def __init__(self, recipe: Recipe, arch: Architecture) -> None:
        super().__init__()
        head = recipe.head
        self.backbone = Backbone(arch, recipe.model.layerscale or 1.0)
        self.backbone.freeze_lowest(recipe.model.frozen_blocks)
        counts = {CLS: resolved(head.prototypes), PATCH: head.patch_prototypes if recipe.loss.ibot else None}
        self.heads = nn.ModuleDict(
            {
                name: Head(arch.width, head.width, head.bottleneck, count, head.gain)
                for name, count in counts.items()
                if count
            }
        )

    def head_name(self, tokens: str) -> str:
        return tokens if tokens in self.heads else CLS

    def head(self, tokens: str) -> Head:
        head = self.heads[self.head_name(tokens)]
        assert isinstance(head, Head)
        return head


def seeded_network(recipe: Recipe, arch: Architecture) -> Network:
    """Made on the CPU, so that every device starts from the same weights."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.train.seed)
        return Network(recipe, arch)


def drop_rates(recipe: Recipe, depth: int) -> list[float]:
    rate, rising = recipe.model.drop_path, recipe.model.drop_path_shape == "rising"
    rates = [rate * index / max(depth - 1, 1) if rising else rate for index in range(depth)]
    frozen = recipe.model.frozen_blocks
    return [0.0] * frozen + rates[frozen:]
