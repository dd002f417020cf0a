"""The teacher: a bank with one vector for each image, solved anew in each round."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli import ranks
from dinocli.data.views.spec import ViewSpec
from dinocli.hardware import Hardware, upload
from dinocli.methods.base import LossTerm, Network, Passes, StepContext, Targets, Teacher
from dinocli.methods.refine.readout import nearest_rotation, solve_readout
from dinocli.model.backbone import Backbone, BackboneSpec, Tokens
from dinocli.recipe.schedules import Course

_DEPTHS_READ = 4  # evenly spaced: blocks 3, 6, 9 and 12 of twelve


@dataclass(frozen=True)
class BankSpec:
    images: int
    rounds: int
    look: ViewSpec  # the strong views that the readout is solved from
    components: int
    directions: int
    ridge: float
    keep: float
    temperature: float
    course: Course
    centre_on: int | None  # images

    def look_flops(self, arch: BackboneSpec) -> float:
        return self.images * self.look.count * arch.forward_flops(self.look.size, arch.tokens(self.look.size))

    def centring_flops(self, arch: BackboneSpec) -> float:
        return min(self.images, self.centre_on or 0) * arch.forward_flops(self.look.size)


def read_layers(backbone: Backbone, pixels: Tensor, hardware: Hardware) -> Tensor:
    """The patches' mean and the CLS token at several depths. The last numbers are the model's own output."""
    depth = backbone.arch.depth
    depths = sorted({-(-depth * part // _DEPTHS_READ) for part in range(1, _DEPTHS_READ + 1)})
    layers = backbone.tokens_after(pixels, depths, hardware)
    return torch.cat([part for cls, patches in layers for part in (patches.mean(1), cls)], dim=1)


@dataclass
class BankTargets(Targets):
    bank: "Bank"
    ids: Tensor
    images: int  # in the batch, over all ranks


class Bank(Teacher[BankTargets]):
    def __init__(self, spec: BankSpec, student: Network) -> None:
        super().__init__(student)
        self.spec, width, device = spec, student.backbone.arch.width, next(student.parameters()).device
        # Each row is the readout, then the starting model's features if any are kept. It has length 1.
        self.vectors = torch.zeros(spec.images, spec.directions + (width if spec.keep else 0), device=device)
        # The student's CLS token, once centred, goes through the rotation to meet the bank.
        self.rotation = torch.zeros(width, self.vectors.shape[1], device=device)
        self._rounds_done = torch.zeros((), dtype=torch.int64)

    def is_ready(self, step: int) -> bool:
        done, spec = int(self._rounds_done), self.spec
        return done == spec.rounds or step < done * spec.course.total(step) / spec.rounds

    def flops_to_come(self) -> float:
        spec, arch = self.spec, self.student.backbone.arch
        return (spec.rounds - int(self._rounds_done)) * spec.look_flops(arch) + spec.centring_flops(arch)

    def prepare(self, passes: Passes) -> None:
        spec, done, vectors = self.spec, int(self._rounds_done), self.vectors.to("cpu", copy=True)
        if spec.keep and not done:
            kept = passes.of_start()
            vectors[:, spec.directions :] = spec.keep**0.5 * F.normalize(kept - kept.mean(0), dim=1)
        features = passes.over_views(spec.look, done, read_layers)
        cls = features[..., -len(self.rotation) :].mean(1)
        readout = solve_readout(features, spec.components, spec.directions, spec.ridge)
        vectors[:, : readout.shape[1]] = (1 - spec.keep) ** 0.5 * readout
        # Machines may round differently, and the signs of the directions are arbitrary.
        solved = ranks.broadcast((vectors, nearest_rotation(cls - cls.mean(0), vectors)))
        for live, new in zip((self.vectors, self.rotation), solved, strict=True):
            live.copy_(new)
        self._rounds_done += 1

    def finish(self, passes: Passes) -> None:
        """The loss sees only centred tokens. Left in, their mean can be nearly all of a cosine."""
        if self.spec.centre_on:
            self.student.backbone.offset.detach().copy_(-passes.mean_before_offset(self.spec.centre_on))

    def targets(self, step: StepContext) -> BankTargets:
        ids = upload(step.batch.ids, self.vectors.device)
        return BankTargets(self, ids, step.images)

    def state(self) -> dict[str, Tensor]:
        return {
            "bank.vectors": self.vectors,
            "bank.rotation": self.rotation,
            "bank.rounds": self._rounds_done,
        }


class _Centred(torch.autograd.Function):
    """Less the mean over all ranks' rows. The gradient is centred in the same way."""

    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        return rows - ranks.summed(rows.mean(0)) / ranks.count()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _Centred.forward(context, gradient)


class Neighbours(LossTerm[BankTargets]):
    """The student, from one view, should find the same images near as the image's own vector does."""

    def __call__(self, tokens: Tokens, targets: BankTargets, view: str, rows: slice) -> Tensor:
        # By the batch's own mean: early steps shift all tokens together, faster than a running mean follows.
        bank, cls = targets.bank, _Centred.apply(tokens.cls.float())
        # Scaled before the rotation, so that what it leaves out must shrink: k-NN sees the whole token.
        student = F.normalize(cls, dim=1) @ bank.rotation
        scores, wanted = (
            each @ bank.vectors.T / bank.spec.temperature
            for each in (student, bank.vectors[targets.ids[rows]])
        )
        return F.cross_entropy(scores, wanted.softmax(1), reduction="sum") / targets.images
