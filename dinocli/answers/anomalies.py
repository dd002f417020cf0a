"""How far an image's worst patches are from those of normal images, and how far is too far."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from dinocli.answers.patch_bank import PatchBank
from dinocli.data.sources.image_set import Column, Indices
from dinocli.data.views.randomness import fixed_sample
from dinocli.errors import UserError, counted
from dinocli.features.patches import Patches

FALSE_ALARMS = 0.05
FEWEST_NORMAL = 5  # with which one normal image in six is flagged
_WORST_SHARE, _FOLDS, _MOST_HELD_OUT = 0.01, 10, 200


def check_normal(count: int) -> None:
    if count < FEWEST_NORMAL:
        raise UserError(
            f"{counted(count, 'normal image')} cannot set a threshold. Give {FEWEST_NORMAL} at least, and "
            f"{round(1 / FALSE_ALARMS) - 1} or more to keep false alarms at {FALSE_ALARMS:.0%}."
        )


def folds_of(groups: Column) -> Indices:
    """Runs of neighbouring files, since shots of one object are mostly named alike. A group stays whole."""
    count = len(groups.codes)
    units = np.where(groups.codes >= 0, groups.codes, -1 - np.arange(count))
    _, first, inverse = np.unique(units, return_index=True, return_inverse=True)
    # Of a few images, a tenth would be too short a run.
    return np.asarray(first[inverse] * min(_FOLDS, max(count // 4, FEWEST_NORMAL)) // count)


def score_of(distances: Tensor) -> float:
    worst = distances.flatten().topk(math.ceil(_WORST_SHARE * distances.numel())).values
    return round(float(worst.mean()), 5)  # below that is rounding, which would tell identical images apart


class Detector:
    def __init__(
        self, normal: Iterable[Patches], groups: Column, device: torch.device, false_alarms: float
    ) -> None:
        self._bank, folds, held_out = PatchBank(device), folds_of(groups), []
        wanted = set(fixed_sample(len(folds), _MOST_HELD_OUT).tolist())
        for row, _, grid, *_ in normal:
            patches = grid.flatten(0, 1)
            self._bank.add(patches, int(folds[row]), torch.ones(len(patches)), patches[:, :0])
            held_out += [(grid.half(), int(folds[row]))] if row in wanted else []
        check_normal(len(held_out))
        if len({fold for _, fold in held_out}) < 2:
            raise UserError(
                "The normal images are all of one group, so none can be held out for a threshold."
            )
        scores = sorted(score_of(self.distances(grid.float(), fold)) for grid, fold in held_out)
        # A new normal image is as likely to fall in any gap between these scores.
        above = max(math.floor(false_alarms * (len(scores) + 1)), 1)
        self.threshold, self.false_alarms = scores[-above], above / (len(scores) + 1)
        self.held_out = len(scores)

    def distances(self, grid: Tensor, without: int | None = None) -> Tensor:
        """[rows, columns]: one minus each patch's cosine with its nearest normal patch."""
        cosines = self._bank.nearest(grid.flatten(0, 1), 1, without)[0]
        return (1 - cosines.cpu()).clamp(0, 2).view(grid.shape[:2])
