"""Clipping and AdamW, with each parameter's own rate and decay."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from dinocli import ranks
from dinocli.engine.network import Network
from dinocli.engine.sharding import is_sharded, own_part
from dinocli.recipe import schema
from dinocli.recipe.schedules import StepValues


@dataclass(frozen=True)
class ParamGroup:
    lr_scale: float
    decays: bool
    is_prototype: bool


def param_group(name: str, depth: int, settings: schema.Optimizer) -> ParamGroup:
    parts = name.split(".")
    decays = parts[-1] not in ("bias", "gamma") and not parts[-2].startswith("norm")
    if parts[0] == "heads" or parts[1] == "norm":
        return ParamGroup(1.0, decays, parts[-1] in ("prototypes", "gain"))
    layer = int(parts[2]) + 1 if parts[1] == "blocks" else 0
    further = settings.patch_embed_lr_scale if parts[1] == "patch_embed" else 1.0
    return ParamGroup(settings.layer_decay ** (depth + 1 - layer) * further, decays, False)


class Optimizer:
    def __init__(self, network: Network, settings: schema.Optimizer) -> None:
        self._settings = settings
        self._parameters = {
            name: tensor for name, tensor in network.named_parameters() if tensor.requires_grad
        }
        self._groups: dict[ParamGroup, list[str]] = defaultdict(list)
        self.state: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            self._groups[param_group(name, network.backbone.arch.depth, settings)].append(name)
            self.state[f"mean.{name}"] = torch.zeros_like(parameter)
            self.state[f"square.{name}"] = torch.zeros_like(parameter)
            self.state[f"steps.{name}"] = torch.zeros((), device=parameter.device)

    def clip(self, loss_scale: float = 1.0) -> Tensor:
        """Unscale and clip the gradients. Returns their whole norm before clipping."""
        parts: dict[str, list[Tensor]] = defaultdict(list)
        for name, parameter in self._parameters.items():
            if parameter.grad is not None:
                part = "backbone" if name.startswith("backbone.") else name.split(".")[1]
                parts[part].append(parameter.grad)
        limit, norms = self._settings.clip or torch.inf, []
        for members in parts.values():
            gradients = list(map(own_part, members))
            lengths = list(torch._foreach_norm(gradients))
            if shards := [at for at, gradient in enumerate(members) if is_sharded(gradient)]:
                totals = ranks.summed(torch.stack([lengths[at] for at in shards]).square()).sqrt()
                for at, total in zip(shards, totals, strict=True):
                    lengths[at] = total
            each = torch.stack(lengths) / loss_scale
            norms.append(each.norm())
            if self._settings.clip_by == "tensor":
                torch._foreach_mul_(gradients, ((limit / (each + 1e-6)).clamp(max=1) / loss_scale).unbind())
            else:
                torch._foreach_mul_(gradients, (limit / (norms[-1] + 1e-6)).clamp(max=1) / loss_scale)
        return torch.stack(norms).square().sum().sqrt()

    @torch.no_grad()
    def step(self, values: StepValues, skip: Tensor | None = None) -> None:
        """`skip`, a flag on the device, cancels the step without the host having to read it."""
        for how, members in self._groups.items():
            gradients = {name: grad for name in members if (grad := self._parameters[name].grad) is not None}
            means, squares, steps = (
                [own_part(self.state[f"{kind}.{name}"]) for name in gradients]
                for kind in ("mean", "square", "steps")
            )
            adamw(
                [own_part(self._parameters[name]) for name in gradients],
                list(map(own_part, gradients.values())),
                means,
                squares,
                [],
                steps,
                fused=True,
                found_inf=skip,
                amsgrad=False,
                beta1=self._settings.betas[0],
                beta2=self._settings.betas[1],
                lr=(values.prototype_lr if how.is_prototype else values.lr) * how.lr_scale,
                weight_decay=values.weight_decay if how.decays else 0.0,
                eps=1e-8,
                maximize=False,
            )
