"""Example patches in a fixed amount of memory, and the search among them."""

from collections.abc import Mapping

import torch
from torch import Tensor

CAPACITY = 2**15  # 50 MB for ViT-S, and all the patches of 32 images at 448 px
_QUERIES_AT_ONCE = 1024
_COLUMNS = ("vectors", "owners", "notes", "weights", "priorities")


class PatchBank:
    """Once full, it is a sample that favours heavy patches (priority sampling, Duffield et al. 2007)."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._generator = device, torch.Generator().manual_seed(0)
        self._columns: list[Tensor] = []
        self._size, self._cut = 0, 0.0

    def __len__(self) -> int:
        return self._size

    def add(self, vectors: Tensor, owner: int, weights: Tensor, notes: Tensor) -> None:
        """`owner` is a number for the image or its group, and `notes` has a row for each patch."""
        priorities = weights / torch.rand(len(weights), generator=self._generator).clamp(min=1e-9)
        given = vectors, torch.full((len(vectors),), owner), notes, weights, priorities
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

    @property
    def notes(self) -> Tensor:
        return self._columns[2][: self._size]

    @property
    def sampling_weight(self) -> Tensor:
        """For each patch, how many like it there were."""
        return (self._cut / self._columns[3][: self._size]).clamp(min=1)

    def nearest(self, queries: Tensor, k: int, without: int | Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Cosines and places, each [queries, up to k]. The patches of the owners `without` have -inf."""
        vectors, owners = (column[: self._size] for column in self._columns[:2])
        found, barred = [], None
        if without is not None:
            barred = torch.isin(owners, torch.as_tensor(without, device=self._device))
        for part in queries.to(self._device).split(_QUERIES_AT_ONCE):
            cosines = part @ vectors.T
            if barred is not None:
                cosines.masked_fill_(barred, -torch.inf)
            found.append(cosines.topk(min(k, self._size)) if k > 1 else cosines.max(1, keepdim=True))
        cosines, places = map(torch.cat, zip(*found, strict=True))
        return cosines, places
