"""A predictor as one ONNX graph from pixels to the answer, checked against the command."""

import copy
import json
import math
import shlex
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dinocli.api.answering import saved_embedder
from dinocli.api.classifier import Classifier
from dinocli.api.detector import Detector
from dinocli.api.segmenter import Segmenter
from dinocli.data.annotations.mask_values import Mask
from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.image_set import ImageSet
from dinocli.data.preprocessing import Resizer
from dinocli.data.tiles import sample_of_tiles
from dinocli.embedding.embedder import Embedder
from dinocli.embedding.patches import patch_grid
from dinocli.errors import DinoError, UserError, log, optional_module
from dinocli.heads.masks import Votes, joined, mask_blocks
from dinocli.model.vit.int8 import OnnxInt8Linear
from dinocli.options import Options
from dinocli.weights import onnx
from dinocli.weights.model import Model

_CHECKED, _FOR_CALIBRATION, _FOR_THE_THRESHOLD = 32, 16, 32
# How far a probability, a score as a share of itself, or a mask as a share of its pixels may be from the
# command's on average. Rounding in the resize stays far below the first, and another filter far above it.
_TOLERANCE, _TOLERANCE_IN_INT8 = 0.01, 0.1


class _ClassGraph(nn.Module):
    def __init__(self, classifier: Classifier, embedder: Embedder) -> None:
        super().__init__()
        self.model, self.head, self._pooled = embedder.ready, classifier.head, embedder.pooled

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        guesses = self.head(self._pooled(pixels))
        return guesses.probabilities, guesses.unfamiliar


class _DistanceGraph(nn.Module):
    def __init__(self, detector: Detector, embedder: Embedder) -> None:
        super().__init__()
        self.model, self.head, self._blocks = embedder.ready, detector.head, embedder.features.blocks

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.model.backbone.mixed_patches(pixels, self._blocks)[0]
        return self.head.as_graph(patches).view(
            1, 1, *(side // self.model.patch_size for side in pixels.shape[2:])
        )


class _MaskGraph(nn.Module):
    def __init__(self, segmenter: Segmenter, embedder: Embedder) -> None:
        super().__init__()
        self.model, self.head, self._blocks = embedder.ready, segmenter.head, embedder.features.blocks

    def forward(self, pixels: Tensor) -> Tensor:
        sides = [side // self.model.patch_size for side in pixels.shape[2:]]
        grid = self.model.backbone.mixed_patches(pixels, self._blocks).view(1, *sides, -1)
        logits: Tensor = self.head(pixels, grid)
        return logits.softmax(1)


def _mask_text(classes: list[int]) -> str:
    """From the classes' probabilities to their numbers, at the image's own size."""
    count = len(classes)
    return f"""
        choose (float[1, {count}, rows, columns] probabilities, int64[2] sides)
            => (uint8[1, height, width] mask)
        <int64[2] front = {{1, {count}}}, uint8[{count}] numbers = {{{", ".join(map(str, classes))}}}>
        {{
            shape = Concat<axis=0>(front, sides)
            enlarged = Resize<mode="linear">(probabilities, , , shape)
            places = ArgMax<axis=1, keepdims=0>(enlarged)
            mask = Gather(numbers, places)
        }}"""


def _verdict_text(detector: Detector, threshold: float, noise: float) -> str:
    """From the patches' distances to the answers. `noise` is what int8 adds to a distance's square."""
    return f"""
        judge (float[1, 1, rows, columns] distances, int64[2] sides)
            => (float[1] score, bool[1] anomalous, float[1, height, width] map)
        <float noise = {{{noise:.6f}}}, float threshold = {{{threshold:.6f}}}, int64[2] front = {{1, 1}},
         int64[1] worst = {{{detector.head.worst}}}, int64[1] second = {{1}}>
        {{
            squares = Mul(distances, distances)
            quieter = Sub(squares, noise)
            positive = Relu(quieter)
            corrected = Sqrt(positive)
            flat = Flatten(corrected)
            furthest, places = TopK(flat, worst)
            score = ReduceMean<keepdims=0>(furthest, second)
            anomalous = Greater(score, threshold)
            shape = Concat<axis=0>(front, sides)
            enlarged = Resize<mode="linear">(corrected, , , shape)
            map = Squeeze(enlarged, second)
        }}"""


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


def _to_check(embedder: Embedder, images: ImageSet, side: float = math.inf) -> Iterator[Tensor]:
    """Every fourth is cut to another shape, since a graph may go wrong only there."""
    for number, pixels in enumerate(_sample(embedder, images, _CHECKED, side)):
        height, width = (math.ceil(each * 2 / 3) for each in pixels.shape[:2])
        yield {1: pixels[:height], 5: pixels[:, :width]}.get(number % 8, pixels).contiguous()


class _Check(NamedTuple):
    """Of the graph on one image."""

    difference: float  # from the predictor in fp32, which shows a fault of the graph itself
    agreement: float  # with the command as it runs by default: 1 or 0, or a mask's share of pixels


def _for_export(embedder: Embedder, calibration: ImageSet | None) -> Embedder:
    if calibration is None:
        return embedder
    pixels = torch.stack(list(map(embedder.frame, _sample(embedder, calibration, _FOR_CALIBRATION))))
    quantised = copy.deepcopy(embedder)
    quantised.ready.vit.quantise(embedder.normalised(pixels), OnnxInt8Linear)
    return quantised


def _answers(session: Any, name: str, pixels: Tensor) -> Any:
    return session.run([name], {onnx.RAW_INPUT: pixels[None].numpy()})[0][0]


def _export_classifier(
    classifier: Classifier, usual: Embedder, path: Path, calibration: ImageSet | None, images: ImageSet | None
) -> list[_Check]:
    embedder = classifier.embedder
    assert embedder is not None
    frame, model = embedder.frame, embedder.model
    example = torch.zeros(1, model.arch.channels, frame.height, frame.width)
    graph = _ClassGraph(classifier, _for_export(embedder, calibration))
    notes = {"task": "classes", "classes": json.dumps(classifier.classes)}
    onnx.save_with_raw_input(
        model, onnx.traced(graph, example, ["probabilities", "unfamiliar"]), path, frame, notes
    )
    if images is None:
        return []
    session, found = onnx.open_session(path), []
    as_read = _to_check(usual, images, frame.decoded_side)
    for pixels, reduced in zip(_to_check(embedder, images), as_read, strict=True):
        exact = classifier.head(torch.from_numpy(embedder(frame(pixels)[None]))).probabilities[0].numpy()
        command = classifier.head(torch.from_numpy(usual(frame(reduced)[None])))
        theirs, unfamiliar = (_answers(session, name, pixels) for name in ("probabilities", "unfamiliar"))
        is_same = (
            int(command.probabilities.argmax()) == theirs.argmax() and bool(command.unfamiliar) == unfamiliar
        )
        found.append(_Check(float(np.abs(exact - theirs).max()), int(is_same)))
    return found


def _traced_for_any_shape(graph: nn.Module, embedder: Embedder) -> tuple[Any, Resizer | int]:
    """A graph on the whole image's patches, and how the image is resized for it."""
    model, (rows, columns) = embedder.model, embedder.grid
    is_fixed = bool(model.arch.fixed_size)
    # An odd shape, so that the trace cannot take the two sides for one, or for the position table's.
    sides = (rows, columns) if is_fixed else (rows + 1, 2 * columns + 3)
    example = torch.zeros(1, model.arch.channels, *(model.patch_size * side for side in sides))
    squashed = replace(embedder.frame, fit="squash", crop_share=None, resample="bicubic")
    return onnx.traced(graph, example, ["planes"], not is_fixed), squashed if is_fixed else rows * columns


def _export_segmenter(
    segmenter: Segmenter, usual: Embedder, path: Path, calibration: ImageSet | None, images: ImageSet | None
) -> list[_Check]:
    embedder = segmenter.embedder
    traced, sizing = _traced_for_any_shape(
        _MaskGraph(segmenter, _for_export(embedder, calibration)), embedder
    )
    notes = {"task": "masks", "classes": json.dumps(segmenter.names)}
    onnx.save_with_raw_input(embedder.model, traced, path, sizing, notes, _mask_text(list(segmenter.names)))
    if images is None:
        return []

    def mask(by: Segmenter, pixels: Tensor) -> Mask:
        size = pixels.shape[1], pixels.shape[0]
        votes = Votes((0, 0, *size), by.probabilities(pixels, patch_grid(by.embedder, pixels)))
        return joined(size, mask_blocks(size, [votes], list(by.names)))

    session, command, found = onnx.open_session(path), Segmenter.saved(usual), []
    for pixels in _to_check(embedder, images):
        theirs = _answers(session, "mask", pixels)
        exact, default = (float(np.mean(mask(each, pixels) == theirs)) for each in (segmenter, command))
        found.append(_Check(1 - exact, default))
    return found


def _export_detector(
    detector: Detector, usual: Embedder, path: Path, calibration: ImageSet | None, images: ImageSet | None
) -> list[_Check]:
    embedder, threshold, model = detector.embedder, detector.cut_off, detector.embedder.model
    if threshold is None:
        raise UserError(
            f"{model.name} has no threshold. Save it again with one: dino anomalies -m "
            f"{shlex.quote(model.name)} "
            "--threshold SCORE --save FILE.safetensors"
        )
    traced, sizing = _traced_for_any_shape(
        _DistanceGraph(detector, _for_export(embedder, calibration)), embedder
    )
    notes = {"task": "anomalies", "threshold": str(threshold)}

    def write(noise: float) -> None:
        onnx.save_with_raw_input(
            model, traced, path, sizing, notes, _verdict_text(detector, threshold, noise)
        )

    def score(by: Detector, pixels: Tensor) -> float:
        return by.head.score(by.head(patch_grid(by.embedder, pixels)))

    write(0)
    if calibration:
        session = onnx.open_session(path)
        sample = _sample(embedder, calibration, _FOR_THE_THRESHOLD)
        write(
            float(
                np.median(
                    [_answers(session, "score", each) ** 2 - score(detector, each) ** 2 for each in sample]
                )
            )
        )
    if images is None:
        return []
    session, command, found = onnx.open_session(path), Detector.saved(usual), []
    for pixels in _to_check(embedder, images):
        exact, theirs = score(detector, pixels), float(_answers(session, "score", pixels))
        is_same = (score(command, pixels) > threshold) == (theirs > threshold)
        found.append(_Check(abs(theirs - exact) / max(exact, 1), int(is_same)))
    return found


@torch.no_grad()
def export_predictor(
    model: Model, staged: Path, path: Path, calibration: ImageSet | None, images: ImageSet
) -> dict[str, Any]:
    """With `calibration`, the blocks are in int8. The graph is kept only if it agrees on `images`."""
    assert model.saved_head is not None
    embedder = saved_embedder(model, Options(device="cpu", precision="fp32"), [images])
    usual = saved_embedder(model, Options(), [images])
    task = model.saved_head.task
    if steps := model.preprocessing.steps_before_normalising():
        log.warning(f"The graph takes 8-bit pixels. First {steps}.")
    if calibration:
        optional_module("onnxruntime", "Exporting in int8")
    checked = images if find_spec("onnxruntime") else None
    if task == "classes":
        found = _export_classifier(Classifier.saved(embedder), usual, staged, calibration, checked)
    elif task == "masks":
        found = _export_segmenter(Segmenter.saved(embedder), usual, staged, calibration, checked)
    else:
        found = _export_detector(Detector.saved(embedder), usual, staged, calibration, checked)
    differences = [difference for difference, _ in found]
    if found and not np.mean(differences) <= (_TOLERANCE_IN_INT8 if calibration else _TOLERANCE):
        raise DinoError(
            f"The graph's answers differ from the command's by {np.mean(differences):.1%} on average, so "
            "nothing was written."
        )
    agreement: dict[str, float] = {"same_decisions": sum(same for _, same in found)}
    if task == "masks" and found:
        agreement = {"same_pixels": float(np.mean([each.agreement for each in found]))}
    return {
        "model": model.name,
        "format": "onnx",
        "path": str(path),
        "size": model.saved_head.features["size"][0],
        "checked_with": "onnxruntime" if found else None,
        "max_difference": max(differences, default=None),
        "agreement": {"images": len(found), **agreement} if found else None,
        "snippet": _snippet(model, task, str(path)),
    }


def _snippet(model: Model, task: str, path: str) -> str:
    if task == "masks":
        return onnx.raw_input_snippet(model, path, "(mask,)")
    if task == "anomalies":
        return onnx.raw_input_snippet(model, path, "score, anomalous, distances")
    label = 'json.loads(session.get_modelmeta().custom_metadata_map["classes"])[probabilities.argmax()]'
    return f"import json\n{onnx.raw_input_snippet(model, path, 'probabilities, unfamiliar')}label = {label}\n"
