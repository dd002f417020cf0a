"""A backbone together with what it expects of its input."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor, nn

from dinocli.data.views.fitting import Preprocessing
from dinocli.errors import UserError, some
from dinocli.model.backbone import Backbone, BackboneSpec, Tokens
from dinocli.model.vit.transformer import VisionTransformer
from dinocli.recipe.values import as_tuples

SINCE_VERSION_4 = ("tile_mpp", "deep_only")
LATER_FIELDS = ("fit", "crop_share", "resample", "tile", "tile_overlap", "tile_scale", *SINCE_VERSION_4)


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
    """What version 1 of the weights has no field for is left out where it is the default."""
    values, defaults = asdict(model.preprocessing), asdict(Preprocessing())
    unset = ["published", *(name for name in LATER_FIELDS if values[name] == defaults[name])]
    return {
        "architecture": model.arch.as_dict(),
        "preprocessing": {name: value for name, value in values.items() if name not in unset},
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
        problems.append(f"it lacks {some(missing)}")
    if extra := [name for name in tensors if name not in expected]:
        problems.append(f"it has the unexpected {some(extra)}")
    for name, shape in expected.items():
        if name in tensors and tuple(tensors[name].shape) != shape:
            problems.append(f"{name} has the shape {list(tensors[name].shape)}, not {list(shape)}")
            break
    if problems:
        raise UserError(f"{source} is not a whole DINO backbone: {'; '.join(problems)}.")


def backbone_from(arch: BackboneSpec, tensors: Mapping[str, Tensor], source: str) -> Backbone:
    backbone = arch.empty()
    expected = backbone.state_dict()
    check_tensors(tensors, {name: tuple(tensor.shape) for name, tensor in expected.items()}, source)
    # Copied, so that the model does not depend on a memory-mapped file staying as it is.
    copies = {name: tensor.to(expected[name].dtype, copy=True) for name, tensor in tensors.items()}
    backbone.load_state_dict(copies, assign=True)
    return backbone
