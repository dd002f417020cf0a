"""The teacher: a bank with one vector for each image, solved anew in each round."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.views.spec import ViewSpec
from dinocli.hardware import Hardware
from dinocli.methods.bank import Bank
from dinocli.methods.base import Network, Passes
from dinocli.methods.refine.readout import solve_readout
from dinocli.model.backbone import Backbone, BackboneSpec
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


class ReadoutBank(Bank):
    """Each row is the readout, then the starting model's features if any are kept."""

    def __init__(self, spec: BankSpec, student: Network) -> None:
        numbers = spec.directions + (student.backbone.arch.width if spec.keep else 0)
        super().__init__(student, (spec.images, numbers), spec.temperature, spec.centre_on)
        self.spec = spec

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
        self._fill(vectors, cls)
