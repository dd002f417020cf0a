"""How well an ONNX graph with raw input agrees with `embed`, on real images."""

from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F

from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.decode.options import DecodeOptions
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.views.randomness import fixed_sample
from dinocli.errors import DinoError
from dinocli.features.embedder import Embedder, FeatureSpec
from dinocli.hardware import choose_hardware
from dinocli.weights.model import Model
from dinocli.weights.onnx import open_session
from dinocli.weights.raw_input import RAW_INPUT

_IMAGES = 32
# Rounding in the resize costs about a ten-thousandth, and another filter or crop several hundredths.
_LOWEST_COSINE = 0.99


def agreement(model: Model, images: ImageSet, size: int, file: Path) -> dict[str, float]:
    """Of the CLS tokens, over a sample of the images."""
    session, sample, cosines = open_session(file), images.take(fixed_sample(len(images), _IMAGES)), []
    features, hardware = FeatureSpec(size=(size, size)), choose_hardware("cpu", "fp32")
    embedder = Embedder(model, features, hardware, DecodeOptions(0))
    whole = replace(embedder.decoding, full_decode=True)
    for rows, vectors in embedder.stream(sample):
        for row, ours in zip(rows.tolist(), torch.from_numpy(vectors), strict=True):
            if (pixels := decode(sample, row, whole, size, DecodeIssues())) is not None:
                (theirs,) = session.run(["cls"], {RAW_INPUT: pixels[None].numpy()})
                cosines.append(F.cosine_similarity(torch.from_numpy(theirs), ours))
    found = torch.cat(cosines)
    if not found.min() >= _LOWEST_COSINE:
        raise DinoError(
            f"The graph's features have a cosine of as little as {found.min():.3f} with those of embed, so "
            "nothing was written."
        )
    return {"images": len(found), "mean_cosine": float(found.mean()), "lowest_cosine": float(found.min())}
