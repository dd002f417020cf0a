"""Writing a `.pth` for Meta's DINOv2 code."""

import inspect
import json
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dinocli import __version__
from dinocli.data.seen_examples import TAUGHT, seen_in_training_by
from dinocli.errors import DinoError, UserError, log
from dinocli.files import Output
from dinocli.model.vit.transformer import Architecture
from dinocli.weights import onnx
from dinocli.weights.export_folders import (
    run_timm,
    run_transformers,
    timm_snippet,
    transformers_snippet,
    write_timm,
    write_transformers,
)
from dinocli.weights.foreign import NOTE
from dinocli.weights.model import Model, describe, tensors_of
from dinocli.weights.onnx import add_raw_input, check_raw_input, raw_input_snippet


def write_pth(model: Model, path: Path, size: int) -> None:
    state = OrderedDict(tensors_of(model.backbone))
    header = describe(model)
    header["preprocessing"]["size"] = size
    # Tensors cannot say how many heads there are. `load_state_dict` passes over this attribute's extras.
    state._metadata = {NOTE: {"header": json.dumps(header)}}  # type: ignore[attr-defined]
    torch.save(state, path)


def _constructor_arguments(arch: Architecture, size: int) -> dict[str, Any]:
    arguments = {
        "img_size": arch.grid * arch.patch_size,
        "patch_size": arch.patch_size,
        "in_chans": arch.channels,
        "embed_dim": arch.width,
        "depth": arch.depth,
        "num_heads": arch.heads,
        "ffn_layer": "swiglufused" if arch.ffn == "swiglu" else "mlp",
        "init_values": 1.0 if arch.layerscale else None,
        "block_chunks": 0,
    }
    # Given only where they matter, because Meta's first release lacks them.
    if arch.antialias:
        arguments["interpolate_antialias"] = True
    if arch.registers:
        arguments |= {"num_register_tokens": arch.registers, "interpolate_antialias": True}
    return arguments | ({"interpolate_offset": 0.0} if size != arguments["img_size"] else {})


def meta_snippet(model: Model, path: str, size: int) -> str:
    arguments = "".join(
        f"    {name}={value!r},\n" for name, value in _constructor_arguments(model.vit.arch, size).items()
    )
    return f"""\
import torch
from dinov2.models.vision_transformer import DinoVisionTransformer

model = DinoVisionTransformer(
{arguments}).eval()
model.load_state_dict(torch.load({path!r}, weights_only=True))
# Your images go here, normalised with mean {model.mean} and std {model.std}.
pixels = torch.zeros(1, {model.arch.channels}, {size}, {size})
features = model(pixels)
"""


def run_meta(model: Model, path: Path, pixels: Tensor) -> Tensor:
    from dinov2.models.vision_transformer import DinoVisionTransformer

    arguments = _constructor_arguments(model.vit.arch, pixels.shape[-1])
    if unknown := arguments.keys() - inspect.signature(DinoVisionTransformer).parameters.keys():
        raise ImportError(f"it does not take {', '.join(sorted(unknown))}")
    theirs = DinoVisionTransformer(**arguments).eval()
    theirs.load_state_dict(torch.load(path, weights_only=True))
    tokens = theirs.forward_features(pixels)
    return torch.cat([tokens["x_norm_clstoken"][:, None], tokens["x_norm_patchtokens"]], dim=1)


# Of the largest feature. Rounding stays far below it, and a misplaced tensor far above.
_TOLERANCE = 1e-3
_LISTED_LICENCES = ("apache-2.0", "mit", "cc-by", "cc0", "bsd", "gpl", "agpl", "other")


@dataclass(frozen=True)
class Format:
    library: str
    is_folder: bool
    write: Callable[[Model, Path, int], None]
    run_exported: Callable[[Model, Path, Tensor], Tensor]
    snippet: Callable[[Model, str, int], str]
    fixed_eps: bool = False


FORMATS = {
    "hf": Format("transformers", True, write_transformers, run_transformers, transformers_snippet),
    "timm": Format("timm", True, write_timm, run_timm, timm_snippet, fixed_eps=True),
    "dinov2": Format("dinov2", False, write_pth, run_meta, meta_snippet, fixed_eps=True),
    "onnx": Format("onnxruntime", False, onnx.write_onnx, onnx.run_onnx, onnx.onnx_snippet),
}


@dataclass(frozen=True)
class Deployment:
    """Changes to an ONNX graph that move its features, and so are judged on real images."""

    raw_input: bool
    calibration: Tensor | None  # normalised pixels, for int8
    judge: Callable[[Path], dict[str, float]]  # the file is kept unless this raises


def _check_possible(model: Model, format_name: str) -> None:
    form = FORMATS[format_name]
    arch = model.arch
    if not isinstance(arch, Architecture):
        if format_name not in ("timm", "onnx"):
            raise UserError(f"{model.name} is {arch.describe()}. Use --format timm or onnx.")
        return
    if arch.stem and format_name != "onnx":
        raise UserError(
            f"{model.name} has a convolutional stem, for which {form.library} has no place. Use --format "
            "onnx, or train with model.stem=0."
        )
    if format_name == "dinov2" and (arch.rotary_base or arch.ffn_width):
        raise UserError(f"Meta's DINOv2 code has no model like {model.name}. Use --format hf, timm or onnx.")
    if format_name == "timm" and arch.key_bias:
        raise UserError(f"{model.name} has a bias on its keys, which timm has not. Use --format hf or onnx.")
    if form.fixed_eps and arch.norm_eps != (theirs := 1e-5 if arch.rotary_base else 1e-6):
        raise UserError(
            f"{model.name} has a LayerNorm ε of {arch.norm_eps:g}, and {form.library} always uses "
            f"{theirs:g} for its kind. Use --format hf or onnx."
        )


def export_model(
    model: Model, format_name: str, out: Output, size: int, deployment: Deployment | None = None
) -> dict[str, Any]:
    form = FORMATS[format_name]
    is_raw = deployment is not None and deployment.raw_input
    _check_possible(model, format_name)
    path = out.path
    staged = out.staged
    if is_raw:
        check_raw_input(model)
    if steps := model.preprocessing.steps_before_normalising():
        log.warning(f"{form.library} will not scale pixels for you. First {steps}.")
    difference = None
    can_check = find_spec(form.library) is not None
    if deployment and deployment.calibration is not None:
        onnx.write_onnx(model, staged, size, deployment.calibration)
    else:
        form.write(model, staged, size)
        difference = _largest_difference(model, form, staged, size) if can_check else None
        can_check = difference is not None
    if form.is_folder:
        (staged / "README.md").write_text(_model_card(model, form, path.name, size), encoding="utf-8")
    if is_raw:
        add_raw_input(model, staged, size)
    agreement = deployment.judge(staged) if deployment and can_check else None
    snippet = raw_input_snippet(model, str(path)) if is_raw else form.snippet(model, str(path), size)
    return {
        "model": model.name,
        "format": format_name,
        "path": str(path),
        "size": size,
        "checked_with": form.library if can_check else None,
        "max_difference": difference,
        "agreement": agreement,
        "snippet": snippet,
    }


@torch.no_grad()
def _largest_difference(model: Model, form: Format, staged: Path, size: int) -> float | None:
    pixels = torch.randn(3, model.arch.channels, size, size, generator=torch.Generator().manual_seed(0))
    cls, patches = model(pixels)
    ours = torch.cat([cls[:, None], patches], dim=1)
    try:
        theirs = form.run_exported(model, staged, pixels)
    except ImportError as error:
        log.warning(f"The installed {form.library} is broken or too old, so the export is unchecked: {error}")
        return None
    except Exception as error:  # as likely a fault in the file as in the library
        raise DinoError(
            f"{form.library} could not run the exported model, so nothing was written. "
            f"{type(error).__name__}: {error}"
        ) from error
    difference = float((theirs - ours[:, : theirs.shape[1]]).abs().max())  # some libraries give no patches
    if not difference <= _TOLERANCE * float(ours.abs().max()):
        raise DinoError(
            f"In {form.library} the exported model's features differ by up to {difference:.3g}, so "
            "nothing was written."
        )
    return difference


def _model_card(model: Model, form: Format, name: str, size: int) -> str:
    seen_in_training = seen_in_training_by(model.origin)
    labels = (
        f"with the labels of {len(seen_in_training):,} examples" if seen_in_training else "without labels"
    )
    origin = "converted" if not model.step else f"trained {labels} for {model.step:,} steps"
    steps = model.preprocessing.steps_before_normalising()
    tiles = model.preprocessing.tiles_in_words()
    scaling = (steps and f" Before that, {steps}.") + (tiles and f" It was trained on {tiles}.")
    family = "DINO"
    kind = "A network"
    licence = model.origin.get("licence")
    if isinstance(model.arch, Architecture):
        family = "DINOv3" if model.arch.rotary_base else "DINOv2"
        kind = "A vision transformer"
    front = ""
    if licence:
        front = f"license: {json.dumps(licence)}\n"
        if not licence.startswith(_LISTED_LICENCES):  # the hub takes only names from its list
            front = f"license: other\nlicense_name: {json.dumps(licence)}\n"
    facts = ", ".join(f"{key} `{value}`" for key, value in model.origin.items() if key != TAUGHT)
    source = f"It comes from other weights, whose licence applies to it ({facts}).\n" if facts else ""
    verdict = f"\n## Verdict\n\n{model.verdict['text']}\n" if model.verdict else ""
    return f"""\
---
{front}library_name: {form.library}
pipeline_tag: image-feature-extraction
tags: [{family.lower()}, self-supervised]
---

# A {family} backbone

{kind} ({model.arch.describe()}), {origin} with dinocli {__version__}.
It gives {model.width} numbers for an image, and as many for each patch. It has no classifier.
{source}
It takes {size} × {size} pixels, normalised with mean {model.mean} and std {model.std}.{scaling}

```python
{form.snippet(model, name, size)}```
{verdict}
If you publish it, add the images it was trained on, the weights it started from, and their licences.
"""
