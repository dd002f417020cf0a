"""Carrying trained weights over to other bands, another normalisation, a smaller image or a smaller model."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F

from dinocli.data.views.fitting import Preprocessing
from dinocli.errors import UserError
from dinocli.model.vit.architecture import Architecture
from dinocli.weights.model import Model, backbone_from, shapes_of, tensors_of


def with_input(model: Model, preprocessing: Preprocessing, places: Sequence[int]) -> Model:
    """The same function of the pixels. `places` has each old channel's new place; others count for 0."""
    if (model.mean, model.std) == (preprocessing.mean, preprocessing.std) and list(places) == list(
        range(len(places))
    ):
        return Model(model.backbone, preprocessing, model.source, model.step)
    if not isinstance(model.arch, Architecture) or model.arch.stem:
        raise UserError(
            f"{model.name} is {model.arch.describe()}, whose weights cannot be carried over to other bands, "
            "data.mean or data.std. Leave those keys out, or train it from scratch."
        )
    tensors = tensors_of(model.backbone)
    old, bias = tensors["patch_embed.proj.weight"], tensors["patch_embed.proj.bias"].clone()
    new = old.new_zeros(len(old), len(preprocessing.mean), *old.shape[2:])
    for channel, place in enumerate(places):
        new[:, place] += old[:, channel] * (preprocessing.std[place] / model.std[channel])
        bias += old[:, channel].sum((1, 2)) * (
            (preprocessing.mean[place] - model.mean[channel]) / model.std[channel]
        )
    tensors |= {"patch_embed.proj.weight": new, "patch_embed.proj.bias": bias}
    backbone = backbone_from(replace(model.vit.arch, channels=new.shape[1]), tensors, model.source)
    return Model(backbone, preprocessing, model.source, model.step)


@torch.no_grad()
def with_smaller_table(model: Model, own_size: int, size: int) -> Model:
    """Shrink the position table that the model uses at its own size, with antialiasing.

    Sampled straight at a coarse grid, a released table gives positions that the model never saw.
    """
    own, grid = own_size // model.patch_size, size // model.patch_size
    table = model.vit.position_table(own, own)
    planes = table[:, 1:].unflatten(1, (own, own)).permute(0, 3, 1, 2)
    planes = F.interpolate(planes, (grid, grid), mode="bicubic", antialias=True)
    tensors = tensors_of(model.backbone) | {
        "pos_embed": torch.cat([table[:, :1], planes.flatten(2).mT], dim=1)
    }
    backbone = backbone_from(replace(model.vit.arch, grid=grid), tensors, model.source)
    return Model(backbone, model.preprocessing, model.source, model.step)


def with_table_for(model: Model, size: int) -> Model:
    """The same function at this size, with no table left to resize."""
    grid, tensors = size // model.patch_size, tensors_of(model.backbone)
    if "pos_embed" in tensors:
        tensors["pos_embed"] = model.vit.position_table(grid, grid).detach()
    arch = replace(model.arch, grid=grid) if isinstance(model.arch, Architecture) else model.arch
    backbone = backbone_from(arch, tensors, model.name)
    baked = Model(backbone, replace(model.preprocessing, size=size), "", model.step, model.origin)
    baked.verdict = model.verdict
    return baked.eval()


def cut_down(model: Model, width: int, depth: int, heads: int) -> Model:
    """Its first blocks, and evenly spaced slices of each weight (Xu et al. 2024, weight selection)."""
    old, whole = model.vit.arch, tensors_of(model.backbone)
    arch = replace(old, width=width, depth=depth, heads=heads, ffn_width=None)
    arch = arch.with_hidden(max(old.hidden * width // old.width, 1)) if old.ffn_width else arch
    tensors = {}
    for name, shape in shapes_of(arch).items():
        tensors[name] = whole[name]
        for axis, (have, want) in enumerate(zip(whole[name].shape, shape, strict=True)):
            tensors[name] = tensors[name].index_select(axis, torch.arange(want) * have // want)
    cut = Model(
        backbone_from(arch, tensors, model.name), model.preprocessing, model.source, None, model.origin
    )
    cut.name = model.name
    return cut
