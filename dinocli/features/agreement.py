"""An ONNX graph on real images: pixels to calibrate it with, and how well it agrees with `embed`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.options import DecodeOptions
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.tiles import sample_of_tiles
from dinocli.errors import DinoError, log
from dinocli.features.embedder import Embedder, FeatureSpec
from dinocli.features.reading import decodings_for
from dinocli.hardware import choose_hardware
from dinocli.weights.model import Model
from dinocli.weights.onnx import INPUT, open_session
from dinocli.weights.raw_input import RAW_INPUT

_IMAGES, _FOR_CALIBRATION = 32, 16
# Rounding in the resize costs about a ten-thousandth, and another filter or crop several hundredths.
_LOWEST_COSINE = 0.99
# Int8 should average the figure above, and single images fall further. A guess at where it is of no use.
_LOWEST_IN_INT8 = 0.8


def _embedder(model: Model, images: ImageSet, size: int) -> Embedder:
    (decoding,) = decodings_for([model], DecodeOptions(0), [images])
    return Embedder(model, FeatureSpec(size=(size, size)), choose_hardware("cpu", "fp32"), decoding)


def _sample(embedder: Embedder, images: ImageSet, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each image's whole pixels, and what `embed` gives for it."""
    sample, whole = (
        sample_of_tiles(images, embedder.decoding, count),
        replace(embedder.decoding, full_decode=True),
    )
    for rows, vectors in embedder.stream(sample):
        for row, vector in zip(rows.tolist(), torch.from_numpy(vectors), strict=True):
            if (pixels := decode(sample, row, whole, embedder.frame.height, DecodeIssues())) is not None:
                yield pixels, vector


def calibration_pixels(model: Model, images: ImageSet, size: int) -> Tensor:
    embedder = _embedder(model, images, size)
    fitted = [embedder.frame(pixels) for pixels, _ in _sample(embedder, images, _FOR_CALIBRATION)]
    return embedder.normalised(torch.stack(fitted))


def agreement(model: Model, images: ImageSet, size: int, is_int8: bool, file: Path) -> dict[str, float]:
    """Of the CLS tokens, over a sample of the images."""
    session, embedder, cosines = open_session(file), _embedder(model, images, size), []
    is_raw = session.get_inputs()[0].name == RAW_INPUT
    for pixels, ours in _sample(embedder, images, _IMAGES):
        given = pixels[None] if is_raw else embedder.normalised(embedder.frame(pixels)[None])
        (theirs,) = session.run(["cls"], {RAW_INPUT if is_raw else INPUT: given.numpy()})
        cosines.append(F.cosine_similarity(torch.from_numpy(theirs), ours))
    found = torch.cat(cosines)
    if not found.min() >= (_LOWEST_IN_INT8 if is_int8 else _LOWEST_COSINE):
        raise DinoError(
            f"The graph's features have a cosine of as little as {found.min():.3f} with those of embed, so "
            "nothing was written."
        )
    if found.mean() < _LOWEST_COSINE:
        log.warning(
            f"The mean cosine is under {_LOWEST_COSINE}. Check the graph's answers before you use it."
        )
    return {"images": len(found), "mean_cosine": float(found.mean()), "lowest_cosine": float(found.min())}
