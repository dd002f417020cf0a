"""Scoring a run by masks, where `data.eval` has them."""

from dataclasses import dataclass

import numpy as np
import torch

from dinocli.analysis.split import sampled_sides
from dinocli.answers.masks import MaskSet
from dinocli.answers.overlap import MaskSplit, Overlaps, mean_iou, sides_of
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.sources.mask_sets import find_mask_set
from dinocli.features.embedder import Advance
from dinocli.features.patches import patch_embedder
from dinocli.plan.plan import MASK_SIZE, Plan
from dinocli.weights.model import Model


def masks_to_score(source: str, most: int | None) -> ImageSet:
    found = find_mask_set(source)
    return sampled_sides(found, sides_of(found), most)


@dataclass(frozen=True)
class MasksScored:
    overlaps: Overlaps
    classes: list[int]

    @property
    def figures(self) -> dict[str, float]:
        return {"miou": mean_iou(self.overlaps)}

    def outcomes(self) -> Overlaps:
        """By the class's own number, so that a summary can name it."""
        outcomes = np.zeros((len(self.overlaps), 2, self.classes[-1] + 1), np.int64)
        outcomes[..., self.classes] = self.overlaps
        return outcomes

    def probe(self, device: torch.device) -> None:
        return None


class MaskMonitor:
    def __init__(self, plan: Plan, labelled: ImageSet) -> None:
        whole = MaskSet.checked(labelled, plan.decoding)
        self._plan, self._split = plan, MaskSplit(*map(whole.take, sides_of(labelled)))
        self._split.check()

    def score(self, model: Model, advance: Advance) -> MasksScored:
        embedder = patch_embedder(model, self._plan.hardware, self._plan.decoding, usual=MASK_SIZE)
        return MasksScored(self._split.overlaps(embedder, advance), self._split.classes)
