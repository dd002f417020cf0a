"""A run's optimiser: AdamW and Muon, with layer-wise rates and gradient clipping."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from dinocli import distributed
from dinocli.distributed import own_part
from dinocli.model.muon import Muon
from dinocli.training.methods.base import Network
from dinocli.training.plan import Plan
from dinocli.training.recipe.schedules import Duration

# Those of torch's GradScaler.
_FIRST_SCALE = 2.0**16
_STEPS_BEFORE_DOUBLING = 2000


class LossScale:
    """Multiplies the loss in fp16, so that small gradients do not vanish. Otherwise it stays 1.

    Torch's GradScaler would do the same, but it needs an optimiser object and can fall below 1.
    """

    def __init__(self, device: torch.device, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self.value = torch.full((), _FIRST_SCALE if is_enabled else 1.0, device=device)
        self.finite_steps = torch.zeros((), device=device)  # in a row, since it last changed

    def update(self, finite: Tensor) -> None:
        if self._is_enabled:
            self.finite_steps.add_(1).mul_(finite)
            doubles = self.finite_steps >= _STEPS_BEFORE_DOUBLING
            self.value.mul_(torch.where(finite, 1 + doubles, 0.5)).clamp_(1, 2.0**100)
            self.finite_steps.mul_(~doubles)

    def state_dict(self) -> dict[str, float]:
        """By GradScaler's names, which checkpoints have."""
        if not self._is_enabled:
            return {}
        return {"scale": self.value.item(), "_growth_tracker": int(self.finite_steps)}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        if self._is_enabled and state:
            self.value.fill_(state["scale"])
            self.finite_steps.fill_(state.get("_growth_tracker", 0))


class Rates(NamedTuple):
    """One step's scheduled numbers, for each group of parameters."""

    lr: Tensor
    decay: Tensor  # the share of each weight that it takes away


@dataclass(frozen=True)
class ParamGroup:
    lr_scale: float
    decays: bool
    held_for: Duration = 0


def param_group(name: str, network: Network, plan: Plan) -> ParamGroup:
    part, _, rest = name.partition(".")
    decays = network.get_parameter(name).ndim > 1  # not biases, norms or LayerScale
    if part == "heads":
        return ParamGroup(1.0, decays, plan.method.held_for(rest))
    layers_above = plan.model.arch.depth + 1 - network.backbone.layer_of(rest)
    further = plan.optimizer.patch_embed_lr_scale if rest.startswith("patch_embed.") else 1.0
    return ParamGroup(plan.optimizer.layer_decay**layers_above * further, decays)


def _inner_matrices(network: Network) -> set[str]:
    """Embeddings, heads and the layer that meets the pixels do better under AdamW."""
    matrices = [name for name, each in network.named_parameters() if each.ndim > 1]
    after_the_first = [name for name in matrices if name.startswith("backbone.patch_embed.")][1:]
    return {*after_the_first, *(name for name in matrices if name.startswith("backbone.blocks."))}


class Optimizer:
    def __init__(self, network: Network, plan: Plan) -> None:
        self._plan = plan
        self._device = plan.hardware.device
        self._parameters = {name: each for name, each in network.named_parameters() if each.requires_grad}
        self._groups: dict[ParamGroup, list[str]] = defaultdict(list)
        for name in self._parameters:
            self._groups[param_group(name, network, plan)].append(name)
        inner = _inner_matrices(network) if plan.optimizer.muon else set()
        matrices = {name: each for name, each in self._parameters.items() if name in inner}
        self._muon = Muon(matrices, torch.bfloat16 if plan.hardware.precision == "bf16" else torch.float32)
        # Made now, so that a checkpoint has the same tensors at every step.
        self._state = {f"optimizer.mean.{name}": each for name, each in self._muon.momenta.items()}
        for name, parameter in self._parameters.items():
            if name not in matrices:
                self._state[f"optimizer.mean.{name}"] = torch.zeros_like(parameter)
                self._state[f"optimizer.square.{name}"] = torch.zeros_like(parameter)
                self._state[f"optimizer.steps.{name}"] = torch.zeros((), device=self._device)
        self.loss_scale = LossScale(self._device, plan.hardware.precision == "fp16")

    def state(self) -> dict[str, Tensor]:
        return self._state

    def rates(self, step: int) -> Rates:
        """They are on the host."""
        schedule = self._plan.schedule
        lr = schedule.lr(step)
        weight_decay = schedule.weight_decay.at(step)
        rates = np.empty((2, len(self._groups)), np.float32)
        for at, group in enumerate(self._groups):
            is_held = step < schedule.step_budget.steps_in(group.held_for, step)
            own = 0 if is_held else lr * group.lr_scale
            rates[:, at] = own, own * weight_decay * group.decays
        return Rates(*map(torch.from_numpy, rates))

    @torch.no_grad()
    def step(self, rates: Rates, loss: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the gradients' norm before clipping, and whether it and the loss were finite."""
        norm = self._unscale_and_clip()
        finite = (loss + norm).isfinite()
        # The fused AdamW takes its weight decay only as a Python number, which a CUDA graph would freeze.
        kept = 1 - rates.decay * finite
        overflowed = (~finite).float()
        rates_by_name: dict[str, Tensor] = {}
        for (group, members), lr, share in zip(self._groups.items(), rates.lr, kept, strict=True):
            names = [name for name in members if self._parameters[name].grad is not None]
            if names and group.decays:
                torch._foreach_mul_([own_part(self._parameters[name]) for name in names], share)
            self._adam([name for name in names if name not in self._muon.momenta], lr, overflowed)
            rates_by_name |= dict.fromkeys(names, lr)
        self._muon.step(rates_by_name, finite)
        self.loss_scale.update(finite)
        return norm, finite

    def _adam(self, names: list[str], lr: Tensor, overflowed: Tensor) -> None:
        """It works on this rank's part of each parameter, so that sharded and whole ones share a call."""
        is_mps = self._device.type == "mps"  # only there does the kernel not read the flag itself
        if not names or (is_mps and overflowed):
            return
        means, squares, steps = (
            [own_part(self._state[f"optimizer.{kind}.{name}"]) for name in names]
            for kind in ("mean", "square", "steps")
        )
        beta1, beta2 = self._plan.optimizer.betas
        adam(
            [own_part(self._parameters[name]) for name in names],
            [own_part(self._parameters[name].grad) for name in names],
            means,
            squares,
            [],
            steps,
            fused=True,
            found_inf=None if is_mps else overflowed,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=lr,
            weight_decay=0,
            eps=1e-8,
            maximize=False,
        )

    def _unscale_and_clip(self) -> Tensor:
        """The backbone and each head are clipped apart."""
        parts: dict[str, list[Tensor]] = defaultdict(list)
        for name, parameter in self._parameters.items():
            if parameter.grad is not None:
                part = "backbone" if name.startswith("backbone.") else name.split(".")[1]
                parts[part].append(parameter.grad)
        scale = self.loss_scale.value
        limit = self._plan.optimizer.clip or torch.inf
        lengths = [_lengths(gradients) / scale for gradients in parts.values()]
        for members, each in zip(parts.values(), lengths, strict=True):
            gradients = list(map(own_part, members))
            if self._plan.optimizer.clip_by == "tensor":
                torch._foreach_mul_(gradients, ((limit / (each + 1e-6)).clamp(max=1) / scale).unbind())
            else:
                torch._foreach_mul_(gradients, (limit / (each.norm() + 1e-6)).clamp(max=1) / scale)
        norm: Tensor = torch.cat(lengths).norm()
        return norm


def _lengths(gradients: list[Tensor]) -> Tensor:
    """The norm of each whole tensor, even where ranks hold parts of it."""
    lengths = list(torch._foreach_norm(list(map(own_part, gradients))))
    if shards := [at for at, gradient in enumerate(gradients) if distributed.is_sharded(gradient)]:
        totals = distributed.all_reduce(torch.stack([lengths[at] for at in shards]).square()).sqrt()
        for at, total in zip(shards, totals, strict=True):
            lengths[at] = total
    return torch.stack(lengths)
