"""Masks from examples: each patch takes the vote of its nearest example patches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.answers.patch_bank import PatchBank
from dinocli.data.decode.decoding import DecodeIssues, reading
from dinocli.data.decode.masks import UNMARKED, Mask, read_mask
from dinocli.data.decode.scenes import open_scene
from dinocli.data.options import DecodeOptions
from dinocli.data.sources.image_set import ImageSet, Indices
from dinocli.data.sources.mask_sets import masks_of
from dinocli.data.tiles import for_stitching, into_tiles
from dinocli.errors import UserError, log, some
from dinocli.features.mosaic import Mosaic
from dinocli.features.patches import Patches

NEIGHBOURS, TEMPERATURE, BLOCK = 30, 0.02, 256
# The bank favours rare classes. 1 would undo that in the vote, and small classes would be outvoted. On
# surface defects, 0 to 0.75 score within about a point of mIoU.
_UNDONE = 0.5
_MOST_VALUES_BESIDE_255 = 64  # a guess; more are the soft edges of a black and white mask


@dataclass(frozen=True)
class MaskSet:
    images: ImageSet
    files: list[Path]
    pixels: npt.NDArray[np.int64]  # [images, 256]: of each class, and last the unmarked
    is_binary: bool  # so that 255 is class 1
    decoding: DecodeOptions

    @classmethod
    def checked(cls, images: ImageSet, decoding: DecodeOptions) -> "MaskSet":
        """Reads every file once, so that a mistake shows before the slow work."""
        files, pixels = masks_of(images), np.zeros((len(images), UNMARKED + 1), np.int64)
        for row, file in enumerate(files):
            mask, size = read_mask(file), None
            with reading("", DecodeIssues()):  # a bad image is named when it is used
                scene = open_scene(images, row, decoding)
                size = scene.height, scene.width
            if size and mask.shape != size:
                raise UserError(
                    f"The mask {file} is {mask.shape[1]} × {mask.shape[0]} pixels, and {images.path(row)} is "
                    f"{size[1]} × {size[0]} when upright. They must be the same."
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
        return cls(images, files, pixels, is_binary, decoding)

    def take(self, rows: Indices) -> "MaskSet":
        files = [self.files[row] for row in rows]
        return replace(self, images=self.images.take(rows), files=files, pixels=self.pixels[rows])

    @cached_property
    def tiles(self) -> ImageSet:
        """The images themselves, if they are not to be cut."""
        return into_tiles(self.images, for_stitching(self.decoding), keeps_small=True)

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
        mask_of = lru_cache(1)(examples.mask)
        for _, _, grid, file, _, (left, top, right, bottom) in grids:
            mask = torch.from_numpy(mask_of(file)[top:bottom, left:right])
            shape = grid.shape[0], grid.shape[1]
            planes = (F.adaptive_avg_pool2d((mask == each)[None].float(), shape) for each in self.classes)
            shares = torch.cat(list(planes)).flatten(1).T
            marked = shares.any(1)
            if marked.any():
                weights = ((shares > 0) * rarity).amax(1)
                self._bank.add(grid.flatten(0, 1)[marked], file, weights[marked], shares[marked])
        if not len(self._bank):
            raise UserError("None of the examples that can be read has a marked pixel.")

    def votes(self, image: Patches, without: int | None = None) -> Tensor:
        """[classes, rows, columns]. The example in the row `without` does not vote."""
        bank = self._bank
        cosines, places = bank.nearest(image.grid.flatten(0, 1), self._k, without)
        weights = (cosines / self._temperature + _UNDONE * bank.stands_for.log()[places]).softmax(1)
        return (weights[..., None] * bank.notes[places]).sum(1).T.view(-1, *image.grid.shape[:2]).cpu()

    def winners(self, votes: Tensor) -> Mask:
        most, places = votes.max(0)
        return torch.tensor(self.classes).byte()[places].masked_fill_(most.isnan(), UNMARKED).numpy()

    def blocks(self, mosaic: Mosaic) -> Iterator[tuple[tuple[slice, slice], Mask]]:
        """The mask at the file's own size, in squares, row by row. An image may be huge."""
        for top, left in product(range(0, mosaic.height, BLOCK), range(0, mosaic.width, BLOCK)):
            right, bottom = min(left + BLOCK, mosaic.width), min(top + BLOCK, mosaic.height)
            votes = mosaic.render((left, top, right, bottom), bottom - top, right - left)
            yield (slice(top, bottom), slice(left, right)), self.winners(votes)

    def mask(self, mosaic: Mosaic) -> Mask:
        whole = np.empty((mosaic.height, mosaic.width), np.uint8)
        for place, block in self.blocks(mosaic):
            whole[place] = block
        return whole
