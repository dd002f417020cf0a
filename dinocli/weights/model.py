"""A backbone with its preprocessing, and carrying it over to other bands, sizes and widths."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinocli.data.preprocessing import Preprocessing
from dinocli.errors import UserError, abbreviate, as_tuples
from dinocli.model.backbone import Backbone, BackboneSpec, Tokens
from dinocli.model.vit.transformer import Architecture, VisionTransformer


@dataclass(frozen=True)
class SavedHead:
    """What a predictor's file holds beside the backbone and its preprocessing."""

    task: str  # its name
    features: dict[str, Any]  # those that the head takes
    reading: dict[str, Any]  # the options for reading images that are not in the preprocessing
    settings: dict[str, Any]  # class names, the threshold, and held-out scores
    tensors: dict[str, Tensor]


class Model(nn.Module):
    """Call it on normalised pixels, [images, channels, height, width], for `cls` and `patches`."""

    def __init__(
        self,
        backbone: Backbone,
        preprocessing: Preprocessing,
        source: str = "",
        step: int | None = None,
        origin: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.preprocessing = preprocessing
        self.source = source  # the file that was read
        self.step = step  # None for weights that were not trained here
        self.name = source  # what the user called it
        self.origin = dict(origin or {})  # what is known of the released weights: model, commit, licence
        self.verdict: dict[str, Any] | None = None  # of the run that made these weights
        self.saved_head: SavedHead | None = None

    @property
    def arch(self) -> BackboneSpec:
        return self.backbone.arch

    @property
    def vit(self) -> VisionTransformer:
        """The backbone, for code that knows only this family."""
        if not isinstance(self.backbone, VisionTransformer):
            raise UserError(f"This needs a vision transformer, and {self.name} is not one.")
        return self.backbone

    @property
    def width(self) -> int:
        return self.arch.width

    @property
    def patch_size(self) -> int:
        return self.arch.patch_size

    @property
    def size(self) -> int:
        return self.preprocessing.size

    @property
    def mean(self) -> tuple[float, ...]:
        return self.preprocessing.mean

    @property
    def std(self) -> tuple[float, ...]:
        return self.preprocessing.std

    def forward(self, pixels: Tensor) -> Tokens:
        return self.backbone.tokens(pixels)


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach().cpu().contiguous() for name, tensor in module.state_dict().items()}


def fingerprint(model: Model) -> str:
    """The same for the same weights, whichever file they came from."""
    digest = hashlib.sha256()
    for _, tensor in sorted(tensors_of(model.backbone).items()):
        digest.update(tensor.numpy().data)
    return digest.hexdigest()[:16]


def describe(model: Model) -> dict[str, Any]:
    """The header of a weights file or an export."""
    preprocessing = asdict(model.preprocessing)
    del preprocessing["published"]
    return {
        "architecture": model.arch.as_dict(),
        "preprocessing": preprocessing,
        "step": model.step,
        **({"origin": model.origin} if model.origin else {}),
        **({"verdict": model.verdict} if model.verdict else {}),
    }


def preprocessing_from(values: Mapping[str, Any]) -> Preprocessing:
    return Preprocessing(**{key: as_tuples(value) for key, value in values.items()})


def shapes_of(arch: BackboneSpec) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in arch.empty().state_dict().items()}


def check_tensors(
    tensors: Mapping[str, Tensor], expected: Mapping[str, tuple[int, ...]], source: str
) -> None:
    problems = []
    if missing := [name for name in expected if name not in tensors]:
        problems.append(f"it lacks {abbreviate(missing)}")
    if extra := [name for name in tensors if name not in expected]:
        problems.append(f"it has the unexpected {abbreviate(extra)}")
    for name, shape in expected.items():
        if name in tensors and tuple(tensors[name].shape) != shape:
            problems.append(f"{name} has the shape {list(tensors[name].shape)}, not {list(shape)}")
            break
    if problems:
        raise UserError(f"{source} is not a whole DINO backbone: {'; '.join(problems)}.")


def backbone_from(arch: BackboneSpec, tensors: Mapping[str, Tensor], source: str) -> Backbone:
    if arch.depth > len(tensors):  # building that many blocks first could take hours
        raise UserError(f"{source} states {arch.depth:,} blocks, and holds only {len(tensors):,} tensors.")
    backbone = arch.empty()
    expected = backbone.state_dict()
    check_tensors(tensors, {name: tuple(tensor.shape) for name, tensor in expected.items()}, source)
    # Copied, so that the model does not depend on a memory-mapped file staying as it is.
    copies = {name: tensor.to(expected[name].dtype, copy=True) for name, tensor in tensors.items()}
    backbone.load_state_dict(copies, assign=True)
    return backbone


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
    old = tensors["patch_embed.proj.weight"]
    bias = tensors["patch_embed.proj.bias"].clone()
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
    own = own_size // model.patch_size
    grid = size // model.patch_size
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
    grid = size // model.patch_size
    tensors = tensors_of(model.backbone)
    if "pos_embed" in tensors:
        tensors["pos_embed"] = model.vit.position_table(grid, grid).detach()
    arch = replace(model.arch, grid=grid) if isinstance(model.arch, Architecture) else model.arch
    backbone = backbone_from(arch, tensors, model.name)
    baked = Model(backbone, replace(model.preprocessing, size=size), "", model.step, model.origin)
    baked.verdict = model.verdict
    return baked.eval()


def cut_down(model: Model, width: int, depth: int, heads: int) -> Model:
    """Its first blocks, and evenly spaced slices of each weight (Xu et al. 2024, weight selection)."""
    old = model.vit.arch
    whole = tensors_of(model.backbone)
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
