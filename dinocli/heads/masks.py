"""Masks from examples: each patch takes the vote of its nearest example patches."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.annotations import UNMARKED, Mask, MaskSet
from dinocli.embedding.patches import Mosaic, Patches
from dinocli.errors import UserError
from dinocli.heads.patch_bank import PatchBank

PATCH_NEIGHBOURS, PATCH_TEMPERATURE, BLOCK = 30, 0.02, 256
# The bank favours rare classes. 1 would undo that in the vote, and small classes would be outvoted. On
# surface defects, 0 to 0.75 score within about a point of mIoU.
_WEIGHT_POWER = 0.5


class Segmenter:
    def __init__(
        self,
        examples: MaskSet,
        grids: Iterable[Patches],
        device: torch.device,
        k: int = PATCH_NEIGHBOURS,
        temperature: float = PATCH_TEMPERATURE,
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
        weights = (cosines / self._temperature + _WEIGHT_POWER * bank.sampling_weight.log()[places]).softmax(
            1
        )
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
