"""How blank, blurred or off-topic each image of a set is."""

import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from scipy.stats import median_abs_deviation
from torch import Tensor

from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.image_set import ImageSet, Indices
from dinocli.data.loader import fixed_sample, map_in_order
from dinocli.embedding.embedder import Vectors
from dinocli.embedding.embeddings import top_cosines
from dinocli.heads.linear import outliers_from
from dinocli.options import Advance, DecodeOptions

Figures = npt.NDArray[np.float64]
Flags = npt.NDArray[np.bool_]
_SIDE = 256
_ROWS_IN_A_TASK = 64
# In grey levels. Open water is nearly as even as a frame with the lens capped, so that alone may be noisy.
_EVEN = 1
_NOISY = 8
_NEAR_BLACK_OR_WHITE = 20
_SHARE_OF_SHARPNESS = 0.7
_DEVIATIONS = 3.5  # the usual limit for outliers (Iglewicz and Hoaglin 1993)
_MOST_COMPARED = 3000
_SHARE_NEAR = 0.1
_FEWEST_COMPARED = 20


@dataclass(frozen=True)
class _PixelReader:
    images: ImageSet
    decoding: DecodeOptions

    def __call__(self, rows: Indices) -> list[tuple[float, float, float]]:
        found = (decode(self.images, row, self.decoding, _SIDE, DecodeIssues()) for row in rows.tolist())
        return [(math.nan,) * 3 if pixels is None else _measured(pixels) for pixels in found]


def _measured(pixels: Tensor) -> tuple[float, float, float]:
    """Brightness, contrast and sharpness, at about the size at which a model sees it."""
    planes = pixels.permute(2, 0, 1)[None]
    scale = min(1, _SIDE / max(pixels.shape[:2]))
    sides = [max(2, round(side * scale)) for side in pixels.shape[:2]]
    planes = F.interpolate(planes, sides, mode="bilinear", antialias=True).float()
    quieter = F.avg_pool2d(planes, min(4, min(sides) // 2)).flatten(2)  # noise is no contrast
    contrast = float((quieter.amax(2) - quieter.amin(2)).max())
    # The finest octave of detail over the next, so that neither contrast nor emptiness counts.
    grey = planes.mean(1, keepdim=True)
    octaves = []
    for _ in range(2):
        half = F.interpolate(
            grey, [(side + 1) // 2 for side in grey.shape[2:]], mode="bilinear", antialias=True
        )
        octaves.append(float((grey - F.interpolate(half, grey.shape[2:], mode="bilinear")).square().mean()))
        grey = half
    return float(planes.mean()), contrast, math.sqrt(octaves[0] / max(octaves[1], 1e-6))


@dataclass(frozen=True)
class PixelFlaws:
    contrast: Figures  # from the darkest part to the brightest, in grey levels
    sharpness: Figures
    is_blank: Flags
    is_blurred: Flags

    @classmethod
    def of(cls, images: ImageSet, decoding: DecodeOptions, advance: Advance) -> "PixelFlaws":
        tasks = np.array_split(np.arange(len(images)), math.ceil(len(images) / _ROWS_IN_A_TASK))
        workers = min(decoding.workers or 0, len(tasks) // 2)
        parts = []
        for part in map_in_order(_PixelReader(images, decoding), tasks, workers, workers + 2):
            parts.append(np.array(part))
            advance(len(part))
        brightness, contrast, sharpness = np.concatenate(parts).T
        is_extreme = np.minimum(brightness, 255 - brightness) <= _NEAR_BLACK_OR_WHITE
        is_blank = contrast <= np.where(is_extreme, _NOISY, _EVEN)
        usual = np.log(sharpness[~is_blank & (sharpness > 0)])
        least = 0.0
        if len(usual) >= _FEWEST_COMPARED:
            deviation = median_abs_deviation(usual, scale="normal")
            least = math.exp(np.median(usual)) * min(math.exp(-_DEVIATIONS * deviation), _SHARE_OF_SHARPNESS)
        return cls(contrast, sharpness, is_blank, ~is_blank & (sharpness < least))


def off_topic(vectors: Vectors, usual_rows: Indices) -> tuple[Figures, Flags]:
    """The cosine distance within which a tenth of the set lies, and whether that is unusually far.

    The nearest neighbours would not tell, since strays often come in numbers.
    """
    rows = usual_rows[fixed_sample(len(usual_rows), _MOST_COMPARED)]
    if len(rows) < _FEWEST_COMPARED:
        return np.full(len(vectors), math.nan), np.zeros(len(vectors), bool)
    others = F.normalize(torch.from_numpy(vectors[rows]), dim=1)
    k = math.ceil(_SHARE_NEAR * len(rows)) + 1
    distances = np.empty(len(vectors))
    for first in range(0, len(vectors), _MOST_COMPARED):
        part = slice(first, first + _MOST_COMPARED)
        distances[part] = (
            1 - top_cosines(F.normalize(torch.from_numpy(vectors[part])), others, k)[0][:, -1].numpy()
        )
    return distances, distances > outliers_from(distances[rows])
