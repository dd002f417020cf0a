"""Masks from examples: each patch takes the vote of its nearest example patches."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinocli.data.annotations import UNMARKED, Mask, MaskSet
from dinocli.embedding.patches import Mosaic, Patches
from dinocli.errors import UserError
from dinocli.heads.patch_bank import PatchBank

PATCH_NEIGHBOURS, PATCH_TEMPERATURE, BLOCK = 30, 0.02, 256
# The bank oversamples rare classes. Votes are weighted by sampling_weight ** this: 0 keeps the bias, and 1
# removes it. On surface defects, 0 to 0.75 score within about a point of mIoU.
_WEIGHT_POWER = 0.5


class MaskHead(nn.Module):
    class_fractions: Tensor  # [example patches, classes]
    log_weights: Tensor

    def __init__(self, bank: PatchBank, classes: list[int], k: int, temperature: float) -> None:
        super().__init__()
        self.index, self.classes, self.k, self.temperature = bank.index(), classes, k, temperature
        self.class_fractions = nn.Buffer(bank.class_fractions)
        self.log_weights = nn.Buffer(_WEIGHT_POWER * bank.sampling_weight.log())

    def forward(self, grid: Tensor, without: int | None = None) -> Tensor:
        """Votes, [classes, rows, columns], for a grid of patches. The example `without` does not vote."""
        cosines, places = self.index(grid.flatten(0, 1), self.k, without)
        weights = (cosines / self.temperature + self.log_weights[places]).softmax(1)
        votes: Tensor = (weights[..., None] * self.class_fractions[places]).sum(1)
        return votes.T.view(-1, *grid.shape[:2]).cpu()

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


def fit_masks(
    examples: MaskSet,
    grids: Iterable[Patches],
    device: torch.device,
    k: int = PATCH_NEIGHBOURS,
    temperature: float = PATCH_TEMPERATURE,
) -> MaskHead:
    """`grids` are the patch features of `examples.tiles`."""
    bank, totals = PatchBank(device), torch.from_numpy(examples.pixels.sum(0)[examples.classes])
    rarity, mask_of = (totals.max() / totals).float(), lru_cache(1)(examples.mask)
    for _, _, grid, file, _, (left, top, right, bottom) in grids:
        mask, shape = torch.from_numpy(mask_of(file)[top:bottom, left:right]), (grid.shape[0], grid.shape[1])
        planes = [F.adaptive_avg_pool2d((mask == each)[None].float(), shape) for each in examples.classes]
        fractions = torch.cat(planes).flatten(1).T
        if (marked := fractions.any(1)).any():
            weights = ((fractions > 0) * rarity).amax(1)
            bank.add(grid.flatten(0, 1)[marked], file, weights[marked], fractions[marked])
    if not len(bank):
        raise UserError("None of the examples that can be read has a marked pixel.")
    return MaskHead(bank, examples.classes, k, temperature)
