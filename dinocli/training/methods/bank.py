"""A teacher that is a bank with one vector for each image, and the loss that goes with it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli import distributed
from dinocli.errors import UserError
from dinocli.model.backbone import Backbone, Tokens
from dinocli.training.methods.base import (
    LossTerm,
    MethodContext,
    Network,
    Passes,
    StepContext,
    Targets,
    Teacher,
)
from dinocli.training.recipe.keys import Resolver

_FEWEST_CHOSEN = 512  # a guess; fewer images are soon learned by heart
# Every step compares its images with the whole bank.
_MOST_CHOSEN = 2**14
_MOST_IN_A_BANK = 2**16
_FEWEST_IMAGES = 8  # a guess; the covariances of fewer say nothing
# Spare directions and passes for the randomised PCA (Halko, Martinsson and Tropp 2011).
_OVERSAMPLING = 32
POWER_ITERATIONS = 3


def bank_images(
    resolver: Resolver, given: Any, affordable: int, context: MethodContext, bank_size: int | None = None
) -> int:
    """Resolve the method's `images` key. With a `bank_size` they take turns, so there may be any number."""
    method = resolver.recipe.method
    automatic = max(affordable if bank_size else min(affordable, _MOST_CHOSEN), _FEWEST_CHOSEN)
    automatic = min(max(automatic, context.batch_size), context.images)
    images: int = resolver.auto(f"{method}.images", given, automatic)
    key, in_bank = ("bank_size", bank_size) if bank_size and bank_size < images else ("images", images)
    if not max(_FEWEST_IMAGES, context.batch_size) <= in_bank <= _MOST_IN_A_BANK:
        raise UserError(
            f"{method} takes {_FEWEST_IMAGES} to {_MOST_IN_A_BANK:,} images at a time, and no fewer than "
            f"train.batch_size. {method}.{key} comes to {in_bank:,}."
        )
    return images


def principal_components(rows: Tensor, count: int, iterations: int = POWER_ITERATIONS) -> Tensor:
    """[rows, count] scores of rows that are centred already. The same for the same rows."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        axes = torch.svd_lowrank(rows, min(count + _OVERSAMPLING, *rows.shape), iterations)[2]
    return rows @ axes[:, :count]


def nearest_rotation(features: Tensor, bank: Tensor) -> Tensor:
    """The map with orthonormal columns that brings centred features closest to the bank (Procrustes)."""
    left, _, right = torch.linalg.svd(features.double().T @ bank.double(), full_matrices=False)
    rotation: Tensor = (left @ right).float()
    return rotation


@dataclass
class BankTargets(Targets):
    bank: "Bank"
    ids: Tensor
    images: int  # in the batch, over all ranks
    patches: Tensor | None = None  # [images, patches, width], from a frozen copy of the starting model


class Bank(Teacher[BankTargets]):
    def __init__(
        self, student: Network, shape: tuple[int, int], temperature: float, centre_on: int | None
    ) -> None:
        super().__init__(student)
        self.temperature = temperature
        self._centre_on = centre_on
        self.vectors = torch.zeros(shape, device=next(student.parameters()).device)  # each of length 1
        # The student's CLS token, once centred, goes through the rotation to meet the bank.
        self.rotation = self.vectors.new_zeros(student.backbone.arch.width, shape[1])
        self._rounds_done = np.zeros((), np.int64)  # on the host, where the loop asks for it at every step

    @property
    def rounds_done(self) -> int:
        return int(self._rounds_done)

    def _fill(self, vectors: Tensor, cls: Tensor) -> None:
        """Begins a round. `cls` is the student's token for each image."""
        # All take rank 0's result, since rounding and the eigenvectors' signs can differ between ranks.
        solved = distributed.broadcast((vectors, nearest_rotation(cls - cls.mean(0), vectors)))
        for live, new in zip((self.vectors, self.rotation), solved, strict=True):
            live.copy_(new)
        self._rounds_done += 1

    def finish(self, backbone: Backbone, passes: Passes) -> None:
        """Shifts the final bias so that the mean CLS token is 0. That mean would dominate every cosine."""
        if self._centre_on:
            backbone.offset.detach().copy_(-passes.mean_before_offset(self._centre_on))

    def targets(self, step: StepContext) -> BankTargets:
        return BankTargets(self, step.ids, step.images)

    def state(self) -> dict[str, Tensor]:
        return {
            "bank.vectors": self.vectors,
            "bank.rotation": self.rotation,
            "bank.rounds": torch.from_numpy(self._rounds_done),
        }


class _Centred(torch.autograd.Function):
    """Less the mean over all ranks' rows. The gradient is centred in the same way."""

    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        return rows - distributed.all_reduce(rows.mean(0)) / distributed.world_size()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _Centred.forward(context, gradient)


def centred(cls: Tensor) -> Tensor:
    """By the batch's own mean: early steps shift all tokens together, faster than a running mean follows."""
    rows: Tensor = _Centred.apply(cls.float())
    return rows


class Neighbours(LossTerm[BankTargets]):
    """The student, from one view, should find the same images near as the image's own vector does."""

    def __call__(self, tokens: Tokens, targets: BankTargets, view: str, rows: slice) -> Tensor:
        bank = targets.bank
        cls = centred(tokens.cls)
        # Normalised before the projection, so that the dimensions which it drops shrink: k-NN sees them.
        student = F.normalize(cls, dim=1) @ bank.rotation
        scores, wanted = (
            each @ bank.vectors.T / bank.temperature for each in (student, bank.vectors[targets.ids[rows]])
        )
        return F.cross_entropy(scores, wanted.softmax(1), reduction="sum") / targets.images


def neighbours_term(method: str, view: str, batch_size: int) -> Neighbours:
    if batch_size < 2:
        raise UserError(
            f"{method} centres each batch on its own mean, so train.batch_size must be 2 or more."
        )
    return Neighbours("neighbours", 1.0, (view,), group=distributed.even_share(batch_size))
