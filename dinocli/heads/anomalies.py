"""How far an image's patches are from those of normal images, how far is too far, and where that is."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinocli.data.image_set import Box
from dinocli.embedding.embeddings import top_cosines
from dinocli.embedding.patches import Stitched

FALSE_ALARMS = 0.05
FEWEST_NORMAL = 5  # with which one normal image in six is flagged
_ROUNDING_SHARE = 0.02  # by which bf16 may move a score
_WORST_SHARE = 1 / 256  # four patches at 448 px


def blocks_to_read(deepest: int) -> tuple[tuple[int, ...], ...]:
    """The middle third of the blocks up to `deepest`, which shows texture, and the last third."""
    thirds = (range(deepest * part // 3 + 1, deepest * (part + 1) // 3 + 1) for part in (1, 2))
    return tuple(tuple(third) for third in thirds if third)


def lengths(rows: Tensor) -> Tensor:
    return rows.square().sum(1).sqrt()


@dataclass(frozen=True)
class Threshold:
    score: float  # an image above it is anomalous
    false_alarms: float | None  # the share of new normal images that will be, where that is known


class AnomalyHead(nn.Module):
    """The Mahalanobis distance of each patch from its nearest normal patch.

    The covariance is that of such differences among the normal images, whose typical distance is 1.
    """

    patches: Tensor  # [normal patches, width], in float16
    mean: Tensor
    axes: Tensor  # [width, a few]: the principal axes, along which the nearest patch is sought
    whitening: Tensor  # [width, width]
    held_out: Tensor  # the scores of normal images, each without itself; empty if there are too few
    keys: Tensor

    def __init__(self, tensors: Mapping[str, Tensor], area: int) -> None:
        """`tensors` has the buffers but `keys`, and `area` is the usual number of an image's patches."""
        super().__init__()
        for name in ("patches", "mean", "axes", "whitening", "held_out"):
            self.register_buffer(name, tensors[name])
        self.keys = nn.Buffer(self._keys(self.patches.float()), persistent=False)
        self.worst = math.ceil(_WORST_SHARE * area)

    def on(self, device: torch.device) -> "AnomalyHead":
        """The held-out scores stay on the host, since Apple's GPU has no float64."""
        for name, buffer in self.named_buffers():
            if name != "held_out":
                setattr(self, name, buffer.to(device))
        return self

    def _keys(self, patches: Tensor) -> Tensor:
        return F.normalize((patches - self.mean) @ self.axes, dim=1)

    def residuals(self, patches: Tensor, is_barred: Tensor | None = None) -> Tensor:
        patches = patches.to(self.mean)
        barriers = [] if is_barred is None else [(is_barred.new_ones(len(patches)), is_barred)]
        nearest = top_cosines(self._keys(patches), self.keys, 1, barriers)[1]
        return patches - self.patches[nearest[:, 0]]

    def forward(self, grid: Tensor) -> Tensor:
        """[rows, columns, width] → [rows, columns]"""
        return lengths(self.residuals(grid.flatten(0, 1)) @ self.whitening).view(grid.shape[:2]).cpu()

    def as_graph(self, patches: Tensor) -> Tensor:
        """The same for [patches, width], with no loop over slices, so that their number may vary in ONNX."""
        nearest = (self._keys(patches) @ self.keys.T).argmax(1)
        return lengths((patches - self.patches[nearest].float()) @ self.whitening)

    def score(self, distances: Tensor) -> float:
        # Further digits are rounding, which would tell identical images apart.
        return round(float(distances.flatten().topk(self.worst).values.mean()), 4)

    def threshold_for(self, false_alarms: float) -> Threshold | None:
        """A new normal image is as likely to fall in any gap between the held-out scores."""
        if not (scores := sorted(self.held_out.tolist())):
            return None
        above = max(math.floor(false_alarms * (len(scores) + 1)), 1)
        return Threshold(cut_above(scores[-above], scores), above / (len(scores) + 1))

    def threshold_at(self, score: float) -> Threshold:
        count = len(self.held_out)
        above = int((self.held_out >= score).sum())
        return Threshold(score, max(above, 1) / (count + 1) if count else None)

    def threshold_between(self, anomalous: Sequence[float]) -> Threshold:
        return self.threshold_at(best_cut(self.held_out.cpu().numpy(), np.array(anomalous)))


def cut_above(score: float, scores: Sequence[float]) -> float:
    """A threshold that lets this score pass on any machine, and flags the next higher one."""
    higher = min((each for each in scores if each > score), default=None)
    cut = (score + higher) / 2 if higher else score + max(_ROUNDING_SHARE * score, 1e-4)
    return round(float(cut), 5)


def best_cut(normal: npt.NDArray[np.float64], anomalous: npt.NDArray[np.float64]) -> float:
    """The middle of the gap with the least sum of the shares missed and falsely flagged (Youden's J)."""
    scores = np.unique(np.concatenate([normal, anomalous]))
    cuts = np.append((scores[:-1] + scores[1:]) / 2, cut_above(scores[-1], ()))
    passed, missed = (
        np.searchsorted(np.sort(each), cuts, "right") / len(each) for each in (normal, anomalous)
    )
    return round(float(cuts[::-1][np.argmax((passed - missed)[::-1])]), 5)  # of equals, the highest


class Region(NamedTuple):
    area: int
    box: Box


# A region reaches a little below the threshold, or one mark would fall apart into specks.
_EDGE = 0.9
_MOST_PIXELS = 2**25


def mask_shape(width: int, height: int) -> tuple[int, int]:
    """The mask of a huge file is smaller than the file."""
    scale = min(math.sqrt(_MOST_PIXELS / (width * height)), 1)
    return max(round(height * scale), 1), max(round(width * scale), 1)


def outline(distances: Stitched, threshold: float) -> tuple[npt.NDArray[np.bool_], list[Region]]:
    """A mask of what is too far, and its regions from the largest down, in the file's own pixels.

    A glaring mark raises the distances all around it, so each is cut at half of its own peak.
    """
    from scipy import ndimage

    height, width = mask_shape(distances.width, distances.height)
    values = (
        distances.render((0, 0, distances.width, distances.height), height, width)[0].nan_to_num_().numpy()
    )
    touching = np.ones((3, 3))
    threshold = min(threshold, values.max())  # enlarging lowers the peaks, and there must be one region
    blobs, _ = ndimage.label(values > _EDGE * threshold, touching)
    mask = np.zeros(values.shape, bool)
    for number, place in enumerate(ndimage.find_objects(blobs), 1):
        inside = blobs[place] == number
        if (peak := values[place][inside].max()) >= threshold:
            mask[place] |= inside & (values[place] > peak / 2)
    blobs, _ = ndimage.label(mask, touching)
    across = distances.width / width
    down = distances.height / height
    regions = []
    for number, (rows, columns) in enumerate(ndimage.find_objects(blobs), 1):
        area = round(np.count_nonzero(blobs[rows, columns] == number) * across * down)
        left, right, top, bottom = (
            round(each)
            for each in (columns.start * across, columns.stop * across, rows.start * down, rows.stop * down)
        )
        regions.append(Region(area, (left, top, right, bottom)))
    return mask, sorted(regions, key=lambda region: -region.area)
