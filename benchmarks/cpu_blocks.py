"""The CPU's hand-written blocks against autograd, in turns, on the step that `benchmarks.training` measures.

Usage, from the project's root: python -m benchmarks.cpu_blocks IMAGE_FOLDER [ROUNDS]
"""

import json
import sys
import time
from collections import defaultdict
from contextlib import nullcontext
from statistics import median

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.tools import run_measured
from dinocli.hardware import cpu_has_bf16
from dinocli.launching import keep_freed_memory
from dinocli.model.vit import cpu_blocks
from dinocli.training.learner import Learner
from tests.helpers import make_plan

STEPS = 3  # the first is not timed


class ProductsInFloat32(TorchDispatchMode):
    """Without bf16 instructions a step would take many minutes. Every kept tensor is still bf16."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("mm", "addmm", "bmm") and args[0].dtype == torch.bfloat16:
            return function(*(each.float() for each in args), **kwargs or {}).bfloat16()
        return function(*args, **kwargs or {})


def time_steps(images, precision, kind):
    keep_freed_memory()  # as the command does
    if kind == "autograd":
        cpu_blocks.suits = lambda *_: False
    settings = "train.batch_size=16", "head.prototypes=65536", f"train.precision={precision}"
    plan = make_plan(images, *settings, recipe="dinov2-vits14")
    learner, batches, times = Learner(plan), plan.training_batches(), []
    with ProductsInFloat32() if precision == "bf16" and not cpu_has_bf16() else nullcontext():
        for _ in range(STEPS):
            start = time.perf_counter()
            learner.step(next(batches))
            times.append(time.perf_counter() - start)
    print(json.dumps(times[1:]))


def main(images, rounds="2"):
    for precision in ("fp32", "bf16"):
        seconds, peaks = defaultdict(list), {}
        for kind in ("by hand", "autograd") * int(rounds):
            command = [sys.executable, "-m", "benchmarks.cpu_blocks", "--child", images, precision, kind]
            output, peaks[kind] = run_measured(command)
            seconds[kind] += json.loads(output)
        is_timed = precision == "fp32" or cpu_has_bf16()
        for kind, peak in peaks.items():
            speed = f"{median(seconds[kind]):.1f} s a step" if is_timed else "not timed on this CPU"
            print(f"{precision}, {kind}: {speed}, {peak / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    time_steps(*sys.argv[2:]) if sys.argv[1] == "--child" else main(*sys.argv[1:])
