"""Our weights file: a backbone under Meta's tensor names, with its architecture and preprocessing."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dinocli.errors import UserError
from dinocli.model.backbone import BackboneSpec
from dinocli.model.timm.architecture import TimmArchitecture
from dinocli.model.vit.architecture import Architecture
from dinocli.weights import container
from dinocli.weights.model import (
    LATER_FIELDS,
    SINCE_VERSION_4,
    Model,
    backbone_from,
    describe,
    preprocessing_from,
    tensors_of,
)

FORMAT, VERSION = "weights", 4
_SINCE_VERSION_2 = {"timm", "rotary_base", "ffn_width", "antialias", *LATER_FIELDS}
BEST, LAST = "best.safetensors", "last.safetensors"


def architecture_from(stored: Mapping[str, Any]) -> BackboneSpec:
    """From a weights file or a run's record."""
    return TimmArchitecture(**stored) if "timm" in stored else Architecture(**stored)


def save_weights(model: Model, path: Path) -> None:
    """In the oldest version that holds it, so that earlier releases read what they can."""
    header = describe(model)
    version = 2 if _SINCE_VERSION_2 & {*header["architecture"], *header["preprocessing"]} else 1
    version = 3 if "stem" in header["architecture"] else version
    version = 4 if header["preprocessing"].keys() & SINCE_VERSION_4 else version
    container.save(path, FORMAT, version, header, tensors_of(model.backbone))


def load_weights(path: Path) -> Model:
    header, tensors = container.load(path, FORMAT, VERSION)
    try:
        arch, preprocessing = (
            architecture_from(header["architecture"]),
            preprocessing_from(header["preprocessing"]),
        )
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} has a damaged header ({error}).") from error
    backbone = backbone_from(arch, tensors, str(path))
    model = Model(backbone, preprocessing, str(path), header.get("step"), header.get("origin"))
    model.verdict = header.get("verdict")
    return model
