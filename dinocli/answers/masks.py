"""Masks from examples: each patch takes the vote of its nearest example patches."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.answers.patch_bank import PatchBank
from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.decode.masks import UNMARKED, Mask, read_mask
from dinocli.data.decode.options import DecodeOptions
from dinocli.data.sources.image_set import ImageSet, Indices
from dinocli.data.sources.mask_sets import masks_of
from dinocli.errors import UserError, log, some
from dinocli.features.patches import Patches

NEIGHBOURS, TEMPERATURE = 30, 0.02
# The bank favours rare classes. 1 would undo that in the vote, and small classes would be outvoted.
_UNDONE = 0.5
_MOST_VALUES_BESIDE_255 = 64  # a guess; more are the soft edges of a black and white mask


@dataclass(frozen=True)
class MaskSet:
    images: ImageSet
    files: list[Path]
    pixels: npt.NDArray[np.int64]  # [images, 256]: of each class, and last the unmarked
    is_binary: bool  # so that 255 is class 1

    @classmethod
    def checked(cls, images: ImageSet, decoding: DecodeOptions) -> "MaskSet":
        """Reads every file once, so that a mistake shows before the slow work."""
        files, pixels = masks_of(images), np.zeros((len(images), UNMARKED + 1), np.int64)
        for row, file in enumerate(files):
            mask, image = read_mask(file), decode(images, row, decoding, math.inf, DecodeIssues())
            if image is not None and mask.shape != image.shape[:2]:
                raise UserError(
                    f"The mask {file} is {mask.shape[1]} × {mask.shape[0]} pixels, and {images.path(row)} is "
                    f"{image.shape[1]} × {image.shape[0]} when upright. They must be the same."
                )
            pixels[row] = np.bincount(mask.ravel(), minlength=UNMARKED + 1)
        used = np.flatnonzero(pixels.sum(0))
        if used[-1] == UNMARKED and len(used) > _MOST_VALUES_BESIDE_255 and used[-2] > UNMARKED - 32:
            raise UserError(
                f"The masks in {files[0].parent} have {len(used)} grey values, as soft edges do. Make each "
                "pixel 0 or 255, or its class's number."
            )
        if is_binary := set(used) <= {0, UNMARKED}:
            pixels[:, [1, UNMARKED]] = pixels[:, [UNMARKED, 1]]
        return cls(images, files, pixels, is_binary)

    def take(self, rows: Indices) -> "MaskSet":
        files = [self.files[row] for row in rows]
        return replace(self, images=self.images.take(rows), files=files, pixels=self.pixels[rows])

    @property
    def classes(self) -> list[int]:
        return np.flatnonzero(self.pixels.sum(0)[:UNMARKED]).tolist()

    def mask(self, row: int) -> Mask:
        mask = read_mask(self.files[row])
        return mask // UNMARKED if self.is_binary else mask

    def check_as_examples(self) -> None:
        classes, folder = self.classes, self.files[0].parent
        if len(classes) < 2:
            raise UserError(
                f"The masks in {folder} mark fewer than two classes, so there is nothing to tell apart."
            )
        gaps = sorted(set(range(classes[0], classes[-1])) - set(classes))
        if 0 < len(gaps) < len(classes):  # many gaps are only a sparse numbering
            log.warning(f"No mask in {folder} has a pixel of class {some(gaps)}, so it is never predicted.")


class Segmenter:
    def __init__(
        self,
        examples: MaskSet,
        grids: Iterable[Patches],
        device: torch.device,
        k: int = NEIGHBOURS,
        temperature: float = TEMPERATURE,
    ) -> None:
        self.classes, self._k, self._temperature = examples.classes, k, temperature
        self._bank, totals = PatchBank(device), torch.from_numpy(examples.pixels.sum(0)[self.classes])
        rarity = (totals.max() / totals).float()
        for row, _, grid in grids:
            mask, shape = torch.from_numpy(examples.mask(row)), (grid.shape[0], grid.shape[1])
            planes = (F.adaptive_avg_pool2d((mask == each)[None].float(), shape) for each in self.classes)
            shares = torch.cat(list(planes)).flatten(1).T
            marked = shares.any(1)
            if marked.any():
                weights = ((shares > 0) * rarity).amax(1)
                self._bank.add(grid.flatten(0, 1)[marked], row, weights[marked], shares[marked])
        if not len(self._bank):
            raise UserError("None of the examples that can be read has a marked pixel.")

    def __call__(self, image: Patches, without: int | None = None) -> Mask:
        """At the image's own size. The example in the row `without` does not vote."""
        bank, size = self._bank, image.pixels.shape[:2]
        cosines, places = bank.nearest(image.grid.flatten(0, 1), self._k, without)
        weights = (cosines / self._temperature + _UNDONE * bank.stands_for.log()[places]).softmax(1)
        votes = (weights[..., None] * bank.notes[places]).sum(1).T.view(-1, 1, 1, *image.grid.shape[:2]).cpu()
        mask, most = torch.zeros(size, dtype=torch.uint8), torch.full(size, -1.0)
        for each, plane in zip(self.classes, votes, strict=True):  # one at a time, as an image may be huge
            enlarged: Tensor = F.interpolate(plane, size, mode="bilinear")[0, 0]
            mask.masked_fill_(enlarged > most, each)
            torch.maximum(most, enlarged, out=most)
        return mask.numpy()
