"""A predictor as one ONNX graph from pixels to the answer, checked against the command."""

import copy
import math
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dinocli.api.answering import saved_embedder, task_of
from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.image_set import ImageSet
from dinocli.data.tiles import sample_of_tiles
from dinocli.embedding.embedder import Embedder
from dinocli.errors import DinoError, UserError, log, optional_module
from dinocli.model.vit.int8 import OnnxInt8Linear
from dinocli.options import Options
from dinocli.tasks.task import Check, Task
from dinocli.weights import onnx
from dinocli.weights.model import Model

_CHECKED = 32
_FOR_CALIBRATION = 16
_FOR_CORRECTION = 32
# How far the graph may be from the command on average, by `Check.difference`. Rounding in the resize stays
# far below the first, and another filter far above it.
_TOLERANCE = 0.01
_TOLERANCE_IN_INT8 = 0.1


def _sample(embedder: Embedder, images: ImageSet, count: int, side: float = math.inf) -> Iterator[Tensor]:
    """A JPEG may come reduced, down to `side`."""
    sample = sample_of_tiles(images, embedder.decoding, count)
    found = (decode(sample, row, embedder.decoding, side, DecodeIssues()) for row in range(len(sample)))
    readable = (pixels for pixels in found if pixels is not None)
    if (first := next(readable, None)) is None:
        raise UserError(
            f"None of the images beside {images.path(0)} can be read as the predictor reads them."
        )
    yield first
    yield from readable


def _to_check(
    embedder: Embedder, images: ImageSet, largest: float, side: float = math.inf
) -> Iterator[Tensor]:
    """Every fourth is cut to another shape, since a graph may go wrong only there."""
    for number, pixels in enumerate(_sample(embedder, images, _CHECKED, side)):
        pixels = pixels[: int(min(largest, len(pixels))), : int(min(largest, pixels.shape[1]))]
        height, width = (math.ceil(each * 2 / 3) for each in pixels.shape[:2])
        yield {1: pixels[:height], 5: pixels[:, :width]}.get(number % 8, pixels).contiguous()


def _for_export(embedder: Embedder, calibration: ImageSet | None) -> Embedder:
    if calibration is None:
        return embedder
    pixels = torch.stack(list(map(embedder.resizer, _sample(embedder, calibration, _FOR_CALIBRATION))))
    quantised = copy.deepcopy(embedder)
    quantised.ready.vit.quantise(embedder.normalised(pixels), OnnxInt8Linear)
    return quantised


def _checks(task: Task, usual: Embedder, path: Path, images: ImageSet) -> list[Check]:
    assert task.embedder is not None
    run = onnx.raw_input_runner(path)
    by_default = task.saved(usual)
    exact = _to_check(task.embedder, images, task.largest_side)
    pairs = zip(exact, _to_check(usual, images, task.largest_side, task.decoded_side), strict=True)
    return [task.check_onnx(run(pixels), pixels, by_default, as_read) for pixels, as_read in pairs]


@torch.no_grad()
def export_predictor(
    model: Model, staged: Path, path: Path, calibration: ImageSet | None, images: ImageSet
) -> dict[str, Any]:
    """With `calibration`, the blocks are in int8. The graph is kept only if it agrees on `images`."""
    assert model.saved_head is not None
    embedder = saved_embedder(model, Options(device="cpu", precision="fp32"), [images])
    usual = saved_embedder(model, Options(), [images])
    task = task_of(model).saved(embedder)
    if steps := model.preprocessing.steps_before_normalising():
        log.warning(f"The graph takes 8-bit pixels. First {steps}.")
    if calibration:
        optional_module("onnxruntime", "Exporting in int8")
    typical = _sample(embedder, calibration, _FOR_CORRECTION) if calibration else ()
    task.write_onnx(staged, _for_export(embedder, calibration), typical)
    found = _checks(task, usual, staged, images) if find_spec("onnxruntime") else []
    differences = [difference for difference, _ in found]
    if found and not np.mean(differences) <= (_TOLERANCE_IN_INT8 if calibration else _TOLERANCE):
        raise DinoError(
            f"The graph's answers differ from the command's by {np.mean(differences):.1%} on average, so "
            "nothing was written."
        )
    return {
        "model": model.name,
        "format": "onnx",
        "path": str(path),
        "size": model.saved_head.features["size"][0],
        "checked_with": "onnxruntime" if found else None,
        "max_difference": max(differences, default=None),
        "agreement": {"images": len(found), **task.agreement([same for _, same in found])} if found else None,
        "snippet": task.onnx_snippet(str(path)),
    }
