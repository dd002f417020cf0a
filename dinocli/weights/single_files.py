"""Reading one file of weights that has no configuration beside it."""

import json
from dataclasses import replace
from pathlib import Path

from dinocli.data.views.fitting import Preprocessing
from dinocli.errors import log
from dinocli.model.vit.architecture import Architecture
from dinocli.recipe.keys import shown
from dinocli.weights.container import read_tensors
from dinocli.weights.finding import backbone_in, tensors_in, unpickle
from dinocli.weights.folders import DINOV3_LICENCE
from dinocli.weights.model import Model, backbone_from, preprocessing_from
from dinocli.weights.processors import NOTE
from dinocli.weights.translating import Known, translate

_DINOV3 = Preprocessing(256, fit="squash", resample="bilinear")
# Only a file's name, such as dinov3_vitl16_pretrain_sat493m, tells the satellite models from the others.
_SATELLITE = replace(_DINOV3, mean=(0.430, 0.411, 0.296), std=(0.213, 0.156, 0.143))


def load_file(path: Path) -> Model:
    content = read_tensors(path)[1] if path.suffix.lower() == ".safetensors" else unpickle(path)
    tensors, source = backbone_in(dict(tensors_in(content)), str(path)), str(path)
    if note := getattr(content, "_metadata", {}).get(NOTE):  # our own export
        header = json.loads(note["header"])
        backbone = backbone_from(Architecture(**header["architecture"]), tensors, source)
        return Model(
            backbone, preprocessing_from(header["preprocessing"]), source, None, header.get("origin")
        )
    # Only timm saves DINOv2 without its mask token, and it antialiases when it resizes the position table.
    is_timms = "blocks.0.ls1.gamma" in tensors and "mask_token" not in tensors
    known = Known(antialias=is_timms or None, size=_DINOV3.size)
    model = Model(translate(tensors, known, source), Preprocessing(), source)
    if model.vit.arch.rotary_base:
        model.preprocessing = _SATELLITE if "sat493m" in path.name.lower() else _DINOV3
        model.origin = {"licence": DINOV3_LICENCE}
    model.preprocessing = model.preprocessing.of_released_model()
    log.info(
        f"{path} does not say how to prepare images. {model.size} px, mean {shown(model.mean)} and std "
        f"{shown(model.std)} are assumed."
    )
    return model
