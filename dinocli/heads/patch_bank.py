"""Example patches in a fixed amount of memory, from which the heads for masks and anomalies are made."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dinocli.embedding.embeddings import top_cosines

CAPACITY = 2**15  # 50 MB for ViT-S, and all the patches of 32 images at 448 px
_COLUMNS = ("vectors", "owners", "class_fractions", "weights", "priorities")


class PatchBank:
    """Once full, it is a sample that favours heavy patches (priority sampling, Duffield et al. 2007)."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._generator = device, torch.Generator().manual_seed(0)
        self._columns: list[Tensor] = []
        self._size, self._cut = 0, 0.0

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
        size, enters = int(is_kept.sum()), is_kept[self._size :]
        is_free = torch.cat([~is_kept[: self._size], is_kept.new_ones(size - self._size)])
        for column, each in zip(self._columns, new, strict=True):
            column[:size][is_free] = each[enters]
        self._size = size

    def state(self) -> dict[str, Tensor]:
        columns = {
            name: column[: self._size].cpu() for name, column in zip(_COLUMNS, self._columns, strict=True)
        }
        return columns | {"cut": torch.tensor(self._cut), "generator": self._generator.get_state()}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self._size, self._cut = len(state["owners"]), float(state["cut"])
        self._generator.set_state(state["generator"])
        self._columns = [
            state[name].new_empty(CAPACITY, *state[name].shape[1:], device=self._device) for name in _COLUMNS
        ]
        for name, column in zip(_COLUMNS, self._columns, strict=True):
            column[: self._size] = state[name]

    def index(self) -> "PatchIndex":
        return PatchIndex(*(column[: self._size] for column in self._columns[:2]))

    @property
    def class_fractions(self) -> Tensor:
        return self._columns[2][: self._size]

    @property
    def sampling_weight(self) -> Tensor:
        """How many patches of the examples each kept patch stands for."""
        return (self._cut / self._columns[3][: self._size]).clamp(min=1)


class PatchIndex(nn.Module):
    """Finds each query's nearest example patches."""

    vectors: Tensor
    owners: Tensor

    def __init__(self, vectors: Tensor, owners: Tensor) -> None:
        super().__init__()
        self.vectors, self.owners = nn.Buffer(vectors), nn.Buffer(owners)

    def forward(self, queries: Tensor, k: int, without: int | Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Cosines and places, each [queries, up to k]. The patches of the owners `without` have -inf."""
        queries, barriers = queries.to(self.vectors.device), []
        if without is not None:
            is_barred = torch.isin(self.owners, torch.as_tensor(without, device=queries.device))
            barriers.append((is_barred.new_ones(len(queries)), is_barred))
        return top_cosines(queries, self.vectors, k, barriers)
