"""Several ranks' copies of a network: whole on each, or with the blocks sharded by FSDP2."""

from typing import Any

import torch
from torch import Tensor

from dinocli import ranks
from dinocli.execution import Execution
from dinocli.methods.base import Network
from dinocli.ranks import is_sharded, own_part


def place(network: Network, execution: Execution) -> Network:
    """Move a network to the device. Blocks are sharded on the way, so the device never holds them all."""
    device, is_empty = execution.hardware.device, next(network.parameters()).is_meta
    if execution.sharded:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device.type, (ranks.count(),))
        # The blocks hold nearly all of a large model. The rest stays whole on every rank.
        for block in network.backbone.blocks:
            fully_shard(block, mesh=mesh, reshard_after_forward=True)
    return network.to_empty(device=device) if is_empty else network.to(device)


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
