"""Working as one of several processes. Alone, each function does the obvious thing, with no process group."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from importlib import import_module
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from dinocli.launching import STORE_VARIABLE, wanted_ranks

T = TypeVar("T")
# The others wait this long while the first rank saves or draws.
_PATIENCE = timedelta(minutes=30)
_BUCKET_ELEMENTS = 2**23  # about what torch's DDP sends at a time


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


def start_sum(tensors: Sequence[Tensor]) -> Callable[[], None]:
    """Send many tensors as one message. The function that it returns waits, and puts the sums in place."""
    flat = torch.cat([each.flatten() for each in tensors])
    work = dist.all_reduce(flat, async_op=True)

    def finish() -> None:
        work.wait()
        totals = flat.split([each.numel() for each in tensors])
        torch._foreach_copy_(
            list(tensors), [total.view_as(each) for total, each in zip(totals, tensors, strict=True)]
        )

    return finish


def _buckets(parameters: Iterable[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    bucket = []
    elements = 0
    for parameter in parameters:
        bucket.append(parameter)
        elements += parameter.numel()
        if elements >= _BUCKET_ELEMENTS:
            yield bucket
            bucket = []
            elements = 0
    if bucket:
        yield bucket


class GradientSum:
    """Sums one step's gradients over the ranks, which must all give gradients to the same parameters.

    The backbone's are sent while its last backward pass goes on, in the same order on every rank.
    """

    def __init__(self, backbone: nn.Module, heads: nn.Module) -> None:
        def trained(module: nn.Module) -> list[nn.Parameter]:
            return [each for each in module.parameters() if each.requires_grad] if world_size() > 1 else []

        top_first = trained(backbone)[::-1]
        self._sharded = list(filter(is_sharded, top_first))
        self._waiting = deque(_buckets(each for each in top_first if not is_sharded(each)))
        self._of_heads = trained(heads)
        self._finishers: list[Callable[[], None]] = []

    def _send(self, bucket: Sequence[nn.Parameter]) -> None:
        if gradients := [each.grad for each in bucket if each.grad is not None]:
            self._finishers.append(start_sum(gradients))

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """Encloses the last backward pass."""
        done = set()

        def note(parameter: Tensor) -> None:
            done.add(id(parameter))
            while self._waiting and all(id(each) in done for each in self._waiting[0]):
                self._send(self._waiting.popleft())

        with ExitStack() as hooks:
            for parameter in chain.from_iterable(self._waiting):
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(note))
            yield

    def finish(self) -> None:
        for bucket in chain(self._waiting, _buckets(self._of_heads)):
            self._send(bucket)
        for finish in self._finishers:
            finish()
        for parameter in self._sharded:
            if parameter.grad is not None:
                own_part(parameter.grad).mul_(world_size())  # FSDP has taken the mean


def largest(number: int) -> int:
    """The largest of the ranks' numbers. It is cheap enough for every step, and waits for no device."""
    if world_size() == 1:
        return number
    held = np.array([number], np.int64)
    dist.all_reduce(torch.from_numpy(held), dist.ReduceOp.MAX)
    return int(held[0])


def log_summed(logarithms: Tensor) -> Tensor:
    if world_size() == 1:
        return logarithms
    peak = logarithms.clone()
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return all_reduce((logarithms - peak).exp()).log() + peak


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


def gather_full(tensor: Any) -> Tensor:
    """Gather a sharded tensor. All ranks must call this in the same order."""
    full: Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()
    return full


def rows_held(tensor: Tensor, full: Tensor) -> Tensor:
    """The rows of `full` that correspond to this rank's part of `tensor`."""
    if not is_sharded(tensor):
        return full
    rows = -(-len(full) // world_size())
    return full[rows * rank() : rows * (rank() + 1)]
