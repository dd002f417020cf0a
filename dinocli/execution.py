"""How a step is carried out. None of it changes the mathematics."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from dinocli import ranks
from dinocli.errors import log
from dinocli.hardware import Hardware


@dataclass(frozen=True)
class Execution:
    hardware: Hardware
    micro_batch: int = 1
    threads: int = 1
    compiled: bool = False
    checkpointing: bool = False
    parallel: str = "ddp"
    graphed: bool = False  # all blocks compiled as one graph, which CUDA replays

    @property
    def sharded(self) -> bool:
        return self.parallel == "fsdp" and ranks.count() > 1

    def compiler_settings(self) -> AbstractContextManager[Any]:
        # One graph for each shape serves every block. Shapes are few, but more than torch's default of 8.
        return torch._dynamo.config.patch(recompile_limit=64) if self.compiled else nullcontext()


@cache
def can_compile(device: torch.device) -> bool:
    """Found by trying, since compilers, headers and Triton can each be missing."""
    try:
        torch.compile(lambda x: x.sin() + 1, dynamic=False)(torch.ones(8, device=device))
    except Exception as error:  # each missing piece raises its own kind
        cause = str(error).strip().splitlines()[0]
        log.warning(f"torch cannot compile here, so the run goes on with train.compile=false. ({cause})")
        return False
    return True
