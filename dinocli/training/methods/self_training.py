"""Self-training: guess the other images' classes from a few examples, and learn the surer guesses."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli import distributed
from dinocli.errors import UserError
from dinocli.model.backbone import Tokens
from dinocli.training.methods.bank import BankTargets, centred, principal_components
from dinocli.training.methods.base import LossTerm

UNKNOWN = -1
# Chosen on frozen features of six sets, where self-training adds four points to the examples' own ridge.
_COMPONENTS, _WHITENING_RIDGE, _PENALTY = 512, 3, 0.3
_REFITS, _WEIGHT_OF_A_GUESS, _SHARPNESS = 5, 0.3, 2
# The share of each class's guesses that is trained on in the last round. It rises from none, because the
# starting model's wrong guesses would be learned by heart.
_LAST_SHARE = 0.8
_TEMPERATURE, _SMOOTHING = 0.1, 0.1


def _partly_whitened(features: Tensor) -> Tensor:
    standard = (features - features.mean(0)) / (features.std(0) + 1e-6)
    scores = principal_components(standard, min(_COMPONENTS, len(features) - 1))
    variances = scores.square().mean(0)
    return F.normalize(scores / (variances + _WHITENING_RIDGE * variances.mean()) ** 0.25, dim=1)


def _ridge(rows: Tensor, targets: Tensor, weights: Tensor, penalty: float) -> Tensor:
    """The coefficients, for rows and targets that are centred already."""
    weighted = rows.T * weights
    solved: Tensor = torch.linalg.solve(
        weighted @ rows + penalty * torch.eye(rows.shape[1]), weighted @ targets
    )
    return solved


def fitted(rows: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Ridge regression's own values. Without an intercept, it would miss a class that most images are of."""
    rows, mean = rows - weights @ rows / weights.sum(), weights @ targets / weights.sum()
    return rows @ _ridge(rows, targets - mean, weights, _PENALTY) + mean


def class_scores(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    """[images, classes]: a fit to the examples, fitted again a few times to its own guesses."""
    rows, is_example = _partly_whitened(features), labels != UNKNOWN
    given = F.one_hot(labels.clamp(min=0), classes).float()
    scores = fitted(rows, given, is_example.float())
    for _ in range(_REFITS):
        guesses = (_SHARPNESS * scores / (scores.std() + 1e-6)).softmax(1)
        targets = torch.where(is_example[:, None], given, guesses)
        scores = fitted(rows, targets, is_example.float().clamp(min=_WEIGHT_OF_A_GUESS))
    return scores


def surer_guesses(scores: Tensor, share: float) -> Tensor:
    """Each class keeps the same share of its guesses, or the easy ones would crowd out the rest."""
    best, guesses = scores.topk(2)
    margins, kept = best[:, 0] - best[:, 1], torch.full((len(scores),), UNKNOWN)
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
        (width, classes), was_read = self.directions.shape, features.any(1)
        features, given = features[was_read], given[was_read]
        if len(given[given != UNKNOWN].unique()) < 2:
            raise UserError("The examples in use are of one class. Mend their files, or raise refine.images.")
        guessed = surer_guesses(class_scores(features, given, classes), _LAST_SHARE * progress)
        labels = torch.where(given == UNKNOWN, guessed, given)
        cls, targets = features[:, -width:], F.one_hot(labels[labels != UNKNOWN], classes).float()
        rows = F.normalize(cls - cls.mean(0), dim=1)[labels != UNKNOWN]
        directions = _ridge(rows, targets - targets.mean(0), torch.ones(len(rows)), 1)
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
