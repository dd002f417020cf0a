"""`load_model`, `info` and `export`, which checks an ONNX graph on real images."""

import copy
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli import DEFAULT_MODEL
from dinocli.api.arguments import model_names
from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.finding import find_images
from dinocli.data.image_set import ImageSet
from dinocli.data.tiles import sample_of_tiles
from dinocli.embedding.embedder import Embedder, FeatureSpec, check_side
from dinocli.embedding.setup import decodings_for
from dinocli.embedding.sources import PathLike
from dinocli.errors import DinoError, UserError, log
from dinocli.files import Output, output
from dinocli.hardware import choose_hardware, torch_settings_restored
from dinocli.options import DecodeOptions
from dinocli.training.recipe.recipe_files import load_recipe
from dinocli.weights import loading
from dinocli.weights.export import FORMATS, Deployment, export_model
from dinocli.weights.loading import as_model
from dinocli.weights.model import Model, describe, fingerprint
from dinocli.weights.onnx import INPUT, RAW_INPUT, open_session

_IMAGES = 32
_FOR_CALIBRATION = 16
# Rounding in the resize costs about a ten-thousandth, and another filter or crop several hundredths.
_LOWEST_COSINE = 0.99
# Int8 should average the figure above, and single images fall further. A guess at where it is of no use.
_LOWEST_IN_INT8 = 0.8


def _embedder(model: Model, images: ImageSet, size: int) -> Embedder:
    (decoding,) = decodings_for([model], DecodeOptions(0), [images])
    return Embedder(model, FeatureSpec(size=(size, size)), choose_hardware("cpu", "fp32"), decoding)


def _sample(embedder: Embedder, images: ImageSet, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each image's whole pixels, and what `embed` gives for it."""
    sample = sample_of_tiles(images, embedder.decoding, count)
    whole = replace(embedder.decoding, full_decode=True)
    for rows, vectors in embedder.stream(sample):
        for row, vector in zip(rows.tolist(), torch.from_numpy(vectors), strict=True):
            if (pixels := decode(sample, row, whole, embedder.resizer.height, DecodeIssues())) is not None:
                yield pixels, vector


def calibration_pixels(model: Model, images: ImageSet, size: int) -> Tensor:
    embedder = _embedder(model, images, size)
    fitted = [embedder.resizer(pixels) for pixels, _ in _sample(embedder, images, _FOR_CALIBRATION)]
    return embedder.normalised(torch.stack(fitted))


def agreement(model: Model, images: ImageSet, size: int, is_int8: bool, file: Path) -> dict[str, float]:
    """Compare the CLS tokens of the model and of its export, over a sample of the images."""
    session = open_session(file)
    embedder = _embedder(model, images, size)
    cosines = []
    is_raw = session.get_inputs()[0].name == RAW_INPUT
    for pixels, ours in _sample(embedder, images, _IMAGES):
        given = pixels[None] if is_raw else embedder.normalised(embedder.resizer(pixels)[None])
        (theirs,) = session.run(["cls"], {RAW_INPUT if is_raw else INPUT: given.numpy()})
        cosines.append(F.cosine_similarity(torch.from_numpy(theirs), ours))
    found = torch.cat(cosines)
    if not found.min() >= (_LOWEST_IN_INT8 if is_int8 else _LOWEST_COSINE):
        raise DinoError(
            f"The graph's features have a cosine of as little as {found.min():.3f} with those of embed, so "
            "nothing was written."
        )
    if found.mean() < _LOWEST_COSINE:
        log.warning(f"The mean cosine is under {_LOWEST_COSINE}. For exact features, leave out --int8.")
    return {"images": len(found), "mean_cosine": float(found.mean()), "lowest_cosine": float(found.min())}


def _images_beside(out: Output, *sources: str) -> ImageSet:
    images = find_images(sources, for_labels=False)
    out.protect(images.files())
    return images


def _to_check_on(out: Output, model: Model, source: str | None) -> ImageSet:
    if not source and (
        model.preprocessing.channels not in (1, 3) or max(model.preprocessing.bands or [1]) > 3
    ):
        raise UserError(
            f"The demo's images lack the bands of {model.name}. Give some with --check-on IMAGES."
        )
    return _images_beside(out, *([source] if source else load_recipe("demo").data.train))


def load_model(model: PathLike = DEFAULT_MODEL) -> Model:
    """A run, a weights file, or a Hugging Face id or folder, as a torch module on the CPU.

    A saved predictor also has `predict(image)`.
    """
    loaded = loading.load_model(os.fspath(model))
    if loaded.saved_head is None:
        return loaded
    from dinocli.api.predictor import Predictor  # plain weights need none of the commands' code

    return Predictor(loaded)


def info(model: Model | PathLike = DEFAULT_MODEL) -> dict[str, Any]:
    """A model's architecture, preprocessing and verdict."""
    loaded = as_model(*model_names(model))
    head = loaded.saved_head
    parameters = sum(tensor.numel() for tensor in loaded.parameters())
    facts = {
        "model": loaded.name,
        "file": loaded.source,
        "parameters": parameters,
        "weights": fingerprint(loaded),
    }
    return (
        facts
        | describe(loaded)
        | ({"predictor": {"task": head.task, **head.features, **head.settings}} if head else {})
    )


@torch_settings_restored()
def export(
    model: Model | PathLike,
    format: str,
    out: PathLike,
    *,
    size: int | None = None,
    raw_input: bool = False,
    int8: bool = False,
    calibrate: PathLike | None = None,
    check_on: PathLike | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Writes the model for another library, checks it there, and returns what was found."""
    form = format
    (given,) = model_names(model)
    calibrate, check_on = (None if each is None else os.fspath(each) for each in (calibrate, check_on))
    if form not in FORMATS:
        raise UserError(f"There is no format {form}. Use one of: {', '.join(FORMATS)}.")
    if (raw_input or int8) and form != "onnx":
        raise UserError(f"{'--int8' if int8 else '--raw-input'} is for --format onnx.")
    if int8 != bool(calibrate):
        raise UserError("--int8 and --calibrate IMAGES go together. Give both, or neither.")
    named = [name for name in (given, calibrate, check_on) if isinstance(name, str)]
    with output("export", Path(out), overwrite, is_folder=FORMATS[form].is_folder, inputs=named) as file:
        loaded = as_model(given)
        if loaded.saved_head and form == "onnx":
            if size is not None:
                raise UserError(f"--size is fixed in {loaded.name}.")
            from dinocli.api.deploying import export_predictor

            file.protect([loaded.source])
            typical = _images_beside(file, calibrate) if calibrate else None
            return export_predictor(
                loaded, file.staged, file.path, typical, _to_check_on(file, loaded, check_on or calibrate)
            )
        if check_on and not (raw_input or int8):
            raise UserError("--check-on would apply to --raw-input or --int8. Give one too, or leave it out.")
        if loaded.saved_head:
            log.info(f"The format {form} holds only the backbone. --format onnx holds the whole predictor.")
        if loaded.preprocessing.tile:  # a tile is never cropped, whatever the weights store
            loaded = copy.copy(loaded)
            loaded.preprocessing = loaded.preprocessing.uncropped()
        file.protect(filter(None, [loaded.source]))
        size = loaded.size if size is None else size
        check_side(size, loaded)
        deployment = None
        if raw_input or int8:
            images = _to_check_on(file, loaded, check_on or calibrate)
            pixels = calibration_pixels(loaded, _images_beside(file, calibrate), size) if calibrate else None
            deployment = Deployment(raw_input, pixels, partial(agreement, loaded, images, size, int8))
        return export_model(loaded, form, file, size, deployment)
