"""AdamW and Muon, with layer-wise rates and gradient clipping."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from dinocli import distributed
from dinocli.training.methods.base import Network
from dinocli.training.plan import Plan
from dinocli.training.recipe.schedules import Duration

# Those of the paper, and of torch.
_MOMENTUM, _ITERATIONS, _COEFFICIENTS = 0.95, 5, (3.4445, -4.775, 2.0315)
# The size of AdamW's usual step, so that one rate serves both (Liu et al. 2025).
_ROOT_MEAN_SQUARE = 0.2


def orthogonalised(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """[count, rows, columns], with each singular value brought near 1 by Newton-Schulz iterations."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT, dtype).mT
    x: Tensor = (matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)).to(dtype)
    first, second, third = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=second, alpha=third), x, beta=first)
    return x


class Muon:
    def __init__(self, parameters: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        self._parameters, self._dtype = parameters, dtype
        self.momenta = {name: torch.zeros_like(each) for name, each in parameters.items()}

    @torch.no_grad()
    def step(self, rates: Mapping[str, float], decay: float, loss_scale: Tensor, finite: Tensor) -> None:
        """Where `finite` is false, nothing changes."""
        by_shape: dict[torch.Size, dict[str, Tensor]] = defaultdict(dict)
        for name, parameter in self._parameters.items():
            if parameter.grad is not None:
                gradient, momentum = torch.where(finite, parameter.grad / loss_scale, 0), self.momenta[name]
                momentum.lerp_(gradient, finite * (1 - _MOMENTUM))
                by_shape[parameter.shape][name] = gradient.lerp_(momentum, _MOMENTUM).flatten(1)
        for shape, ahead in by_shape.items():
            directions = orthogonalised(torch.stack(list(ahead.values())), self._dtype)
            length = _ROOT_MEAN_SQUARE * max(directions.shape[1:]) ** 0.5
            for name, direction in zip(ahead, directions, strict=True):
                parameter = self._parameters[name]
                change = torch.add(decay * parameter, direction.reshape(shape), alpha=length)
                parameter.sub_(change * finite, alpha=rates[name])


# AdamW's state, by its names in a checkpoint.
_STORED_AS = {"exp_avg": "mean", "exp_avg_sq": "square", "step": "steps"}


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
        self._plan, self._device = plan, plan.hardware.device
        self._parameters = {name: each for name, each in network.named_parameters() if each.requires_grad}
        inner = _inner_matrices(network) if plan.optimizer.muon else set()
        matrices = {name: each for name, each in self._parameters.items() if name in inner}
        self._muon = Muon(matrices, torch.bfloat16 if plan.hardware.precision == "bf16" else torch.float32)
        self._muon_scales = {name: param_group(name, network, plan).lr_scale for name in matrices}
        others = {name: each for name, each in self._parameters.items() if name not in matrices}
        # AdamW works on this rank's part of each parameter, so that sharded and whole ones share a group.
        self._parts = {name: distributed.own_part(each) for name, each in others.items()}
        groups: dict[ParamGroup, list[Tensor]] = defaultdict(list)
        for name, part in self._parts.items():
            groups[param_group(name, network, plan)].append(part)
        self._adamw = torch.optim.AdamW(
            [{"params": members, **asdict(group)} for group, members in groups.items()],
            betas=plan.optimizer.betas,
            fused=True,
        )
        # Made now, so that a checkpoint has the same tensors at every step.
        self._state = {f"optimizer.mean.{name}": each for name, each in self._muon.momenta.items()}
        for name, parameter in others.items():
            for key, stored in _STORED_AS.items():
                zeros = torch.zeros((), device=self._device) if key == "step" else torch.zeros_like(parameter)
                self._state[f"optimizer.{stored}.{name}"] = zeros
                self._adamw.state[self._parts[name]][key] = distributed.own_part(zeros)
        self.scaler = torch.amp.GradScaler(self._device.type, enabled=plan.hardware.precision == "fp16")

    def state(self) -> dict[str, Tensor]:
        return self._state

    def loss_scale(self) -> Tensor:
        return self.scaler.scale(torch.ones((), device=self._device))

    def step(self, step: int, loss: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the gradients' norm before clipping, and whether it and the loss were finite."""
        for name, parameter in self._parameters.items():
            if distributed.is_sharded(parameter):  # FSDP may have moved it
                self._parts[name].data = distributed.own_part(parameter)
                self._parts[name].grad = (
                    None if parameter.grad is None else distributed.own_part(parameter.grad)
                )
        norm = self._clip(loss)
        finite = (loss + norm).isfinite()
        lr, weight_decay = self._plan.schedule.lr(step), self._plan.schedule.weight_decay.at(step)
        for group in self._adamw.param_groups:
            is_held = step < self._plan.schedule.course.steps_in(group["held_for"], step)
            group["lr"] = 0.0 if is_held else lr * group["lr_scale"]
            group["weight_decay"] = weight_decay if group["decays"] else 0.0
        rates = {name: lr * scale for name, scale in self._muon_scales.items()}
        self._muon.step(rates, weight_decay, self.loss_scale(), finite)
        self.scaler.unscale_(self._adamw)
        # On CUDA this flag cancels the step without the host having to read it.
        on_device = self._device.type in ("cuda", "meta")
        self._adamw.found_inf = (~finite).float() if on_device else None  # type: ignore[attr-defined]
        if on_device or finite:
            self._adamw.step()
        self.scaler.update()
        self.scaler.update(self.loss_scale().clamp(min=1))  # below that, gradients would vanish unnoticed
        self._adamw.zero_grad()
        return norm, finite

    def _clip(self, loss: Tensor) -> Tensor:
        """The backbone and each head are clipped apart. The gradients keep the loss scale."""
        parts: dict[str, list[Tensor]] = defaultdict(list)
        for name, parameter in self._parameters.items():
            if parameter.grad is not None:
                parts["backbone" if name.startswith("backbone.") else name.split(".")[1]].append(
                    parameter.grad
                )
        lengths = [_lengths(gradients) / self.loss_scale() for gradients in parts.values()]
        norm = torch.stack([each.norm() for each in lengths]).square().sum().sqrt()
        # Not a number if anything overflowed, so that the scaler sees it in every rank's part.
        limit = (self._plan.optimizer.clip or torch.inf) + 0 * (norm + loss)
        for members, each in zip(parts.values(), lengths, strict=True):
            gradients = list(map(distributed.own_part, members))
            if self._plan.optimizer.clip_by == "tensor":
                torch._foreach_mul_(gradients, (limit * (each + 1e-6).reciprocal()).clamp(max=1).unbind())
            else:
                torch._foreach_mul_(gradients, (limit * (each.norm() + 1e-6).reciprocal()).clamp(max=1))
        return norm


def _lengths(gradients: list[Tensor]) -> Tensor:
    """The norm of each whole tensor, even where ranks hold parts of it."""
    lengths = list(torch._foreach_norm(list(map(distributed.own_part, gradients))))
    if shards := [at for at, gradient in enumerate(gradients) if distributed.is_sharded(gradient)]:
        totals = distributed.all_reduce(torch.stack([lengths[at] for at in shards]).square()).sqrt()
        for at, total in zip(shards, totals, strict=True):
            lengths[at] = total
    return torch.stack(lengths)
