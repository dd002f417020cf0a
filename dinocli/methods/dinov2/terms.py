"""The three terms of the loss."""

import numpy as np
from torch import Tensor

from dinocli.hardware import upload
from dinocli.methods.base import LossTerm
from dinocli.methods.dinov2.koleo import koleo_sum
from dinocli.methods.dinov2.teacher import CLS, GLOBAL, PATCH, DinoTargets
from dinocli.model.backbone import Tokens


class Dino(LossTerm[DinoTargets]):
    """Each crop's CLS token learns from the teacher's view of the other global crops."""

    def __call__(self, tokens: Tokens, targets: DinoTargets, view: str, rows: slice) -> Tensor:
        batch, images = targets.step.batch, rows.stop - rows.start
        teacher = targets.rows[CLS].view(len(batch), 2, -1)[rows]
        pairs = 2 * sum(each.pixels.shape[1] for each in batch.views.values()) - 2
        if view == GLOBAL:
            student, teacher, pairs_each = tokens.cls[:, None], teacher.flip(1).flatten(0, 1)[:, None], 1
        else:
            student, pairs_each = tokens.cls.unflatten(0, (images, -1)), 2
        shares = teacher.new_full((len(student),), pairs_each / (targets.step.images * pairs))
        return targets.cross_entropy(CLS, student, teacher, shares, self.weight)


class Ibot(LossTerm[DinoTargets]):
    """Each masked patch learns from the teacher's view of that patch. Every crop counts the same."""

    def __call__(self, tokens: Tokens, targets: DinoTargets, view: str, rows: slice) -> Tensor:
        masks = targets.step.batch.views[view].masks
        if masks is None or not len(tokens.patches):
            return tokens.patches.sum()  # zero, but in the graph: all ranks must run the same backward pass
        counts, first = masks[rows].sum(axis=2).ravel(), int(masks[: rows.start].sum())
        shares = (1 / (2 * targets.step.images * np.repeat(counts, counts))).astype(np.float32)
        teacher = targets.rows[PATCH][first : first + len(shares), None]
        return targets.cross_entropy(
            PATCH, tokens.patches[:, None], teacher, upload(shares, teacher.device), self.weight
        )


class KoLeo(LossTerm[DinoTargets]):
    def __call__(self, tokens: Tokens, targets: DinoTargets, view: str, rows: slice) -> Tensor:
        return koleo_sum(tokens.cls.unflatten(0, (-1, 2)), self.group) / targets.step.images
