"""Several ranks' copies of a network: whole on each, or with the blocks sharded by FSDP2."""

from typing import Any

import torch
from torch import Tensor

from dinocli import ranks
from dinocli.engine.network import Network
from dinocli.errors import UserError
from dinocli.recipe.schema import Recipe


def is_sharded_run(recipe: Recipe) -> bool:
    return recipe.train.parallel == "fsdp" and ranks.count() > 1


def check_shares(recipe: Recipe) -> None:
    batch, count = recipe.train.batch_size, ranks.count()
    group = recipe.loss.koleo_group if recipe.loss.koleo else 1
    if count > 1 and batch % (count * group):
        fitting = max(1, round(batch / (count * group))) * count * group
        other = f", or loss.koleo_group={batch // count}" if batch % count == 0 else ""
        raise UserError(
            f"A batch of {batch} does not give each of {count} ranks an equal share of whole KoLeo groups "
            f"({group} images each). train.batch_size={fitting} would do{other}."
        )


def shard_blocks(network: Network, device: torch.device) -> None:
    """The blocks hold nearly all of a large model. The rest stays whole on every rank."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (ranks.count(),))
    for block in network.backbone.blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=True)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def own_part(tensor: Any) -> Tensor:
    part: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return part


def whole(tensor: Any) -> Tensor:
    """Every rank must ask, in the same order."""
    joined: Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()
    return joined


def fill(tensor: Tensor, values: Tensor) -> None:
    """Set a tensor, or this rank's part of it, from the whole."""
    if is_sharded(tensor):
        rows = -(-len(values) // ranks.count())
        values = values[rows * ranks.index() : rows * (ranks.index() + 1)]
    own_part(tensor).detach().copy_(values)


def sum_gradients(network: Network) -> None:
    """Each rank's loss is its part of the whole batch's, so the gradients add."""
    if ranks.count() == 1:
        return
    parameters = list(network.parameters())
    # A rank's share may have dropped a branch, or held no mask, where another's did not.
    users = ranks.summed(torch.tensor([parameter.grad is not None for parameter in parameters]).int())
    plain = []
    for parameter in (parameter for parameter, used in zip(parameters, users.tolist(), strict=True) if used):
        if is_sharded(parameter):
            own_part(parameter.grad).mul_(ranks.count())  # FSDP has taken the mean
            continue
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        plain.append(parameter.grad)
    ranks.sum_each(plain)
