"""The vote by which features are scored on masks: each patch asks its nearest example patches."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinocli.data.annotations.mask_set import MaskSet
from dinocli.embedding.embeddings import top_cosines
from dinocli.embedding.patches import Patches
from dinocli.errors import UserError

PATCH_NEIGHBOURS = 30
PATCH_TEMPERATURE = 0.02
# The bank oversamples rare classes. Votes are weighted by sampling_weight ** this: 0 keeps the bias, and 1
# removes it. On surface defects, 0 to 0.75 score within about a point of mIoU.
_WEIGHT_POWER = 0.5
CAPACITY = 2**15  # 50 MB for ViT-S, and all the patches of 32 images at 448 px


class PatchBank:
    """Once full, it is a sample that favours heavy patches (priority sampling, Duffield et al. 2007)."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._generator = torch.Generator().manual_seed(0)
        self._columns: list[Tensor] = []
        self._size = 0
        self._cut = 0.0

    def __len__(self) -> int:
        return self._size

    def add(self, vectors: Tensor, owner: int, weights: Tensor, class_fractions: Tensor) -> None:
        """`owner` is a number for the image or its group, and the tensors have a row for each patch."""
        priorities = weights / torch.rand(len(weights), generator=self._generator).clamp(min=1e-9)
        given = vectors, torch.full((len(vectors),), owner), class_fractions, weights, priorities
        new = [each.to(self._device) for each in given]
        self._columns = self._columns or [each.new_empty(CAPACITY, *each.shape[1:]) for each in new]
        joined = torch.cat([self._columns[-1][: self._size], new[-1]])
        is_kept = torch.zeros_like(joined, dtype=torch.bool)
        is_kept[joined.topk(min(CAPACITY, len(joined))).indices] = True
        self._cut = max(self._cut, float((joined * ~is_kept).max()))
        size = int(is_kept.sum())
        enters = is_kept[self._size :]
        is_free = torch.cat([~is_kept[: self._size], is_kept.new_ones(size - self._size)])
        for column, each in zip(self._columns, new, strict=True):
            column[:size][is_free] = each[enters]
        self._size = size

    @property
    def vectors(self) -> Tensor:
        return self._columns[0][: self._size]

    @property
    def owners(self) -> Tensor:
        return self._columns[1][: self._size]

    @property
    def class_fractions(self) -> Tensor:
        return self._columns[2][: self._size]

    @property
    def sampling_weight(self) -> Tensor:
        """How many patches of the examples each kept patch stands for."""
        return (self._cut / self._columns[3][: self._size]).clamp(min=1)


class PatchVote(nn.Module):
    def __init__(self, bank: PatchBank, k: int, temperature: float) -> None:
        super().__init__()
        self.k = k
        self.temperature = temperature
        self.vectors = nn.Buffer(bank.vectors)
        self.owners = nn.Buffer(bank.owners)
        self.class_fractions = nn.Buffer(bank.class_fractions)
        self.log_weights = nn.Buffer(_WEIGHT_POWER * bank.sampling_weight.log())

    def forward(self, grid: Tensor, without: int | None = None) -> Tensor:
        """Votes, [classes, rows, columns], for a grid of patches. The example `without` does not vote."""
        queries = grid.flatten(0, 1).to(self.vectors.device)
        barriers = (
            []
            if without is None
            else [(queries.new_ones(len(queries), dtype=torch.bool), self.owners == without)]
        )
        cosines, places = top_cosines(queries, self.vectors, self.k, barriers)
        weights = (cosines / self.temperature + self.log_weights[places]).softmax(1)
        votes: Tensor = (weights[..., None] * self.class_fractions[places]).sum(1)
        return votes.T.view(-1, *grid.shape[:2]).cpu()


def fit_vote(
    examples: MaskSet,
    grids: Iterable[Patches],
    device: torch.device,
    k: int = PATCH_NEIGHBOURS,
    temperature: float = PATCH_TEMPERATURE,
) -> PatchVote:
    """`grids` are the patch features of `examples.tiles`."""
    bank = PatchBank(device)
    totals = torch.from_numpy(examples.pixels.sum(0)[examples.classes])
    rarity = (totals.max() / totals).float()
    for _, _, grid, file, _, box, _ in grids:
        mask = torch.from_numpy(examples.mask(file, box))
        shape = (grid.shape[0], grid.shape[1])
        planes = [F.adaptive_avg_pool2d((mask == each)[None].float(), shape) for each in examples.classes]
        fractions = torch.cat(planes).flatten(1).T
        if (marked := fractions.any(1)).any():
            weights = ((fractions > 0) * rarity).amax(1)
            bank.add(grid.flatten(0, 1)[marked], file, weights[marked], fractions[marked])
    if not len(bank):
        raise UserError("None of the examples that can be read has a marked pixel.")
    return PatchVote(bank, k, temperature)
