"""Self-training: guess the other images' classes from a few examples, and learn the surer guesses."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli import distributed
from dinocli.data.loader import fixed_sample
from dinocli.errors import UserError
from dinocli.heads.classes import class_learner
from dinocli.heads.linear import TrainingSet, ridge
from dinocli.heads.spreading import MOST_UNLABELLED
from dinocli.model.backbone import Tokens
from dinocli.training.methods.bank import BankTargets, centred
from dinocli.training.methods.base import LossTerm

UNKNOWN = -1
# The share of each class's guesses that is trained on in the last round. It rises from none, because the
# starting model's wrong guesses would be learned by heart.
_LAST_SHARE = 0.8
_TEMPERATURE = 0.1
_SMOOTHING = 0.1


def class_scores(features: Tensor, labels: Tensor, classes: int, width: int) -> Tensor:
    """[images, classes], by the learner of `predict`. A row of `features` ends with the CLS token."""
    vectors = features.roll(width, 1)
    examples = (labels != UNKNOWN).nonzero()[:, 0]
    others = (labels == UNKNOWN).nonzero()[:, 0]
    rows = torch.cat([examples, others[fixed_sample(len(others), MOST_UNLABELLED)]])
    data = TrainingSet.of_independent(vectors[rows], width, len(examples))
    learner = class_learner(data, labels[examples], classes)
    weights, bias = data.sample.layer(*learner(torch.arange(len(examples))))
    return F.normalize(vectors, dim=1) @ weights + bias


def surer_guesses(scores: Tensor, share: float) -> Tensor:
    """Each class keeps the same share of its guesses, or the easy ones would crowd out the rest."""
    best, guesses = scores.topk(2)
    margins = best[:, 0] - best[:, 1]
    kept = torch.full((len(scores),), UNKNOWN)
    for code in guesses[:, 0].unique():
        rows = (guesses[:, 0] == code).nonzero()[:, 0]
        kept[rows[margins[rows].topk(int(share * len(rows))).indices]] = code
    return kept


class ClassGuesses:
    """A class or UNKNOWN for each image of the bank, and a direction among the CLS tokens for each class."""

    def __init__(self, images: int, width: int, classes: int, device: torch.device) -> None:
        self.labels = torch.full((images,), UNKNOWN, device=device)
        self.directions = torch.zeros(width, classes, device=device)

    def state(self) -> dict[str, Tensor]:
        return {"classes.labels": self.labels, "classes.directions": self.directions}

    def renew(self, features: Tensor, given: Tensor, progress: float) -> None:
        """A row of `features` ends with the CLS token, and is 0 for a bad file."""
        (width, classes) = self.directions.shape
        was_read = features.any(1)
        features = features[was_read]
        given = given[was_read]
        if len(given[given != UNKNOWN].unique()) < 2:
            raise UserError("The examples in use are of one class. Mend their files, or raise refine.images.")
        guessed = surer_guesses(class_scores(features, given, classes, width), _LAST_SHARE * progress)
        labels = torch.where(given == UNKNOWN, guessed, given)
        cls = features[:, -width:]
        targets = F.one_hot(labels[labels != UNKNOWN], classes).float()
        rows = F.normalize(cls - cls.mean(0), dim=1)[labels != UNKNOWN]
        directions = ridge(rows, targets, [1])[0][0]
        of_all = torch.full((len(was_read),), UNKNOWN).masked_scatter(was_read, labels)
        solved = distributed.broadcast((of_all, F.normalize(directions, dim=0)))
        for live, new in zip((self.labels, self.directions), solved, strict=True):
            live.copy_(new)


@dataclass(kw_only=True)
class ClassTargets(BankTargets):
    guesses: ClassGuesses


class Classes(LossTerm[BankTargets]):
    """The directions are fixed within a round, so the backbone itself has to part the classes."""

    def __call__(self, tokens: Tokens, targets: BankTargets, view: str, rows: slice) -> Tensor:
        assert isinstance(targets, ClassTargets)
        logits = F.normalize(centred(tokens.cls), dim=1) @ targets.guesses.directions / _TEMPERATURE
        labels = targets.guesses.labels[targets.ids[rows]]
        loss = F.cross_entropy(
            logits, labels, ignore_index=UNKNOWN, label_smoothing=_SMOOTHING, reduction="sum"
        )
        return loss / targets.images
