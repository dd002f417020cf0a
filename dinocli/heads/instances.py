"""Which pixels are each object's: those inside any outline, parted by the centres that they point to."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.decode.raster import Values
from dinocli.data.image_set import Box
from dinocli.heads.objects import INSIDE, voted_centres

_REACH = 0.6  # of an object's size. A cell that points further from every centre is of one that was missed.
_SURE = 4  # a logit


class Instance(NamedTuple):
    box: Box  # in the file's pixels
    bitmap: Values


class Instances:
    """Of one tile, given its planes and its detections in cells."""

    def __init__(self, planes: Tensor, found: Tensor, usual_size: Tensor, box: Box) -> None:
        from scipy.spatial import KDTree

        self._found = found.numpy()
        self._box = box
        self._inside = planes[INSIDE].clamp(-_SURE, _SURE)
        votes = voted_centres(planes[None], usual_size)[0].permute(1, 2, 0).numpy()
        distances, nearest = KDTree(self._found[:, :2]).query(votes)
        reach = _REACH * self._found[:, 2:4].max(1)
        self._owners = torch.from_numpy(np.where(distances <= reach[nearest], nearest, -1))
        self._cell = np.subtract(box[2:], box[:2]) / self._inside.shape[::-1]

    def of(self, number: int) -> Instance:
        """One connected area without holes, at the file's own resolution."""
        from scipy import ndimage

        centre, size = self._found[number, :4].reshape(2, 2)
        ends = np.stack([centre - 0.75 * size - 1, centre + 0.75 * size + 1]) * self._cell
        start = np.floor(ends[0]).clip(0, np.subtract(self._box[2:], self._box[:2]) - 1).astype(int)
        end = np.ceil(ends[1]).clip(start + 1, np.subtract(self._box[2:], self._box[:2])).astype(int)
        xs, ys = (
            (torch.arange(start[axis], end[axis]) + 0.5) * 2 / (self._box[axis + 2] - self._box[axis]) - 1
            for axis in (0, 1)
        )
        places = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), 2)
        # Another object's cells count against this one as much as they count for their own.
        logits = torch.where(self._owners == number, self._inside, -self._inside.abs())
        scores = F.grid_sample(logits[None, None], places[None], "bilinear", "border", False)[0, 0].numpy()
        if scores.max() <= 0:  # a faint object has a centre and a size all the same
            rows, columns = np.ogrid[start[1] : end[1], start[0] : end[0]]
            x, y, width, height = self._found[number, :4] * np.tile(self._cell, 2)
            scores = 0.5 - np.hypot((columns + 0.5 - x) / width, (rows + 0.5 - y) / height)
        areas, _ = ndimage.label((scores > 0) | (scores == scores.max()))
        bitmap = ndimage.binary_fill_holes(areas == 1 + np.bincount(areas.ravel())[1:].argmax())
        ((down, across),) = ndimage.find_objects(bitmap.view(np.uint8))
        left, top = (start + self._box[:2]).tolist()
        box = left + across.start, top + down.start, left + across.stop, top + down.stop
        return Instance(box, bitmap[down, across])
