"""Working as one of several processes. Alone, each function does the obvious thing, with no process group."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from dinocli.launching import STORE_VARIABLE, wanted_ranks

T = TypeVar("T")
# The others wait this long while the first rank saves or draws.
_PATIENCE = timedelta(minutes=30)
_BUCKET_ELEMENTS = 2**25


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def is_main() -> bool:
    return rank() == 0


def share_of(total: int) -> slice:
    return slice(total * rank() // world_size(), total * (rank() + 1) // world_size())


def even_share(total: int) -> int:
    """1 if the shares would differ, which the planner then refuses."""
    return 1 if total % world_size() else total // world_size()


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join the other ranks, if a launcher started any."""
    if wanted_ranks() == 1:
        yield
        return
    # Imported later, it would keep the group in its default arguments. Gloo's threads would then
    # outlive the interpreter, and now and then abort a rank that has finished.
    import_module("torch.distributed.nn")
    store = os.environ.get(STORE_VARIABLE)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        init_method=f"file://{store}" if store else "env://",
        world_size=wanted_ranks(),
        rank=int(os.environ["RANK"]),
        timeout=_PATIENCE,
    )
    try:
        yield
    except Exception:
        # Gloo's threads would abort a rank that ends so, but NCCL would wait for the ranks that go on.
        # A later rank that failed stays, or the first would report the lost connection and not the cause.
        if device.type != "cuda" and is_main():
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def all_reduce(tensor: Tensor) -> Tensor:
    """Reduce the tensor over the ranks, in place."""
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def sum_each(tensors: Sequence[Tensor]) -> None:
    """The same for many tensors, in a few large messages."""
    bucket: list[Tensor] = []
    for number, tensor in enumerate(tensors, 1):
        bucket.append(tensor)
        sizes = [each.numel() for each in bucket]
        if sum(sizes) >= _BUCKET_ELEMENTS or number == len(tensors):
            flat = all_reduce(torch.cat([each.flatten() for each in bucket]))
            for each, total in zip(bucket, flat.split(sizes), strict=True):
                each.copy_(total.view_as(each))
            bucket = []


def log_summed(logarithms: Tensor) -> Tensor:
    if world_size() == 1:
        return logarithms
    largest = logarithms.clone()
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return all_reduce((logarithms - largest).exp()).log() + largest


def all_gather(value: T) -> list[T]:
    """Every rank's value, in rank order."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def broadcast(value: T) -> T:
    """The first rank's value."""
    return all_gather(value)[0]


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def own_part(tensor: Any) -> Tensor:
    """This rank's part of a sharded tensor, or the tensor itself."""
    part: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return part
