"""How far an image's worst patches are from those of normal images, and how far is too far."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from dinocli.data.image_set import Column, Indices
from dinocli.data.loader import fixed_sample
from dinocli.embedding.patches import Patches
from dinocli.errors import UserError, counted
from dinocli.heads.patch_bank import PatchBank, PatchIndex

FALSE_ALARMS = 0.05
FEWEST_NORMAL = 5  # with which one normal image in six is flagged
_WORST_SHARE, _FOLDS, _MOST_HELD_OUT = 0.01, 10, 200


def check_normal(count: int, copies: int = 0) -> None:
    if count < FEWEST_NORMAL:
        besides = f" and {counted(copies, 'copy', 'copies')}" if copies else ""
        raise UserError(
            f"{counted(count, 'normal image')}{besides} cannot set a threshold. Give {FEWEST_NORMAL} at "
            f"least, and {round(1 / FALSE_ALARMS) - 1} or more to keep false alarms at {FALSE_ALARMS:.0%}."
        )


def folds_of(groups: Column) -> Indices:
    """Runs of rows, sorted by name, since shots of one object are named alike. A group stays whole."""
    count = len(groups.codes)
    units = np.where(groups.codes >= 0, groups.codes, -1 - np.arange(count))
    _, first, inverse = np.unique(units, return_index=True, return_inverse=True)
    # Of a few images, a tenth would be too short a run.
    return np.asarray(first[inverse] * min(_FOLDS, max(count // 4, FEWEST_NORMAL)) // count)


def score_of(distances: Tensor) -> float:
    worst = distances.flatten().topk(math.ceil(_WORST_SHARE * distances.numel())).values
    return round(float(worst.mean()), 5)  # below that is rounding, which would tell identical images apart


class NormalPatches:
    """Collects the patches of the normal images one image at a time, and can be saved on the way."""

    def __init__(self, images: int, device: torch.device) -> None:
        self.bank, self._wanted = PatchBank(device), set(fixed_sample(images, _MOST_HELD_OUT).tolist())
        self.held_out: dict[int, Tensor] = {}
        self.rows: list[int] = []  # those learned
        self.means: list[Tensor] = []  # of each one's patches, by which copies are found

    def add(self, image: Patches) -> None:
        patches = image.grid.flatten(0, 1)
        self.bank.add(patches, image.row, torch.ones(len(patches)), patches[:, :0])
        self.rows.append(image.row)
        self.means.append(patches.mean(0))
        if image.row in self._wanted:
            self.held_out[image.row] = image.grid.half()

    def state(self) -> dict[str, Tensor]:
        grids = {f"grid.{row}": grid for row, grid in self.held_out.items()}
        return self.bank.state() | grids | {"rows": torch.tensor(self.rows), "means": torch.stack(self.means)}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.bank.load_state(state)
        self.rows, self.means = state["rows"].tolist(), list(state["means"])
        self.held_out = {row: state[f"grid.{row}"] for row in self.rows if row in self._wanted}


class AnomalyHead(nn.Module):
    threshold: Tensor
    false_alarms: float  # the share of new normal images that will score above the threshold
    held_out: int  # the normal images that set the threshold

    def __init__(self, index: PatchIndex, rows: Sequence[int], folds: Indices, copies: Indices) -> None:
        super().__init__()
        self.index, self._rows, self._folds, self._copies = index, np.array(rows), folds, copies
        self.threshold = nn.Buffer(torch.tensor(math.inf, dtype=torch.float64))

    def forward(self, grid: Tensor, without: Tensor | None = None) -> Tensor:
        """[rows, columns]: one minus each patch's cosine with its nearest normal patch."""
        cosines: Tensor = self.index(grid.flatten(0, 1), 1, without)[0]
        return (1 - cosines.cpu()).clamp(0, 2).view(grid.shape[:2])

    def related_to(self, chosen: npt.NDArray[np.bool_]) -> Tensor:
        """The normal images to leave out when the chosen ones are scored: their folds and their copies."""
        related = np.isin(self._folds, self._folds[chosen]) | np.isin(self._copies, self._copies[chosen])
        if related.all():
            raise UserError("The normal images are all of one group, so none can be held out for a score.")
        return torch.from_numpy(self._rows[related])


def fit_anomalies(normal: NormalPatches, groups: Column, copies: Indices, false_alarms: float) -> AnomalyHead:
    """The threshold comes from scoring normal images without their own folds and copies.

    `groups` and `copies` have an entry for each of `normal.rows`.
    """
    head = AnomalyHead(normal.bank.index(), normal.rows, folds_of(groups), copies)
    originals = {copies[at]: at for at, row in enumerate(normal.rows) if row in normal.held_out}
    check_normal(len(originals), len(normal.held_out) - len(originals))
    scores = []
    for at in originals.values():
        without = head.related_to(np.arange(len(normal.rows)) == at)
        scores.append(score_of(head(normal.held_out[normal.rows[at]].float(), without)))
    # A new normal image is as likely to fall in any gap between these scores.
    above = max(math.floor(false_alarms * (len(scores) + 1)), 1)
    head.threshold.fill_(sorted(scores)[-above])
    head.false_alarms, head.held_out = above / (len(scores) + 1), len(scores)
    return head
