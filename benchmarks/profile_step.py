"""Where a CPU step's time goes, for the work that `benchmarks.training` measures.

Usage, from the project's root: python -m benchmarks.profile_step IMAGE_FOLDER
"""

import re
import sys
from collections import Counter

import torch

from benchmarks.tools import alternate
from dinocli.launching import keep_freed_memory
from dinocli.training.learner import Learner
from tests.helpers import make_plan

KINDS = {
    "linear layers and prototypes": r"::(mm|addmm|_linear_pointwise)$",
    "attention's products": r"::bmm$",
    "copies and casts": r"copy|::cat|index|gather|::empty",
    "softmax and exp": r"softmax|::exp",
    "GELU": r"gelu",
    "LayerNorm": r"layer_norm",
    "everything else": r"",
}


def main(images):
    keep_freed_memory()  # as the command does
    plan = make_plan(images, "train.batch_size=16", "head.prototypes=65536", recipe="dinov2-vits14")
    learner, batches = Learner(plan), plan.training_batches()
    square = torch.randn(2048, 2048).to(plan.hardware.dtype)
    seconds = alternate(
        {
            "step": lambda: learner.step(next(batches)),
            "products": lambda: [square @ square for _ in range(40)],
        },
        2,
    )
    flops, rate = plan.workload.step_flops(), 40 * 2 * 2048**3 / seconds["products"]
    print(
        f"{flops / 1e12:.2f} TFLOP in {seconds['step']:.1f} s: {flops / seconds['step'] / rate:.0%} of "
        f"{rate / 1e9:.0f} GFLOP/s"
    )
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        learner.step(next(batches))
    times = Counter()
    for event in profiler.key_averages():
        times[next(kind for kind, pattern in KINDS.items() if re.search(pattern, event.key))] += (
            event.self_cpu_time_total
        )
    for kind, time in times.most_common():
        print(f"{time / times.total():4.0%}  {kind}")


if __name__ == "__main__":
    main(sys.argv[1])
