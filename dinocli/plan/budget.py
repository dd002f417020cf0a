"""A first estimate of the steps that fit into `train.minutes`. The run corrects it as it goes."""

import math
import time
from functools import cache

import torch

from dinocli import ranks
from dinocli.hardware import Hardware
from dinocli.plan.length import MOST_STEPS
from dinocli.plan.plan import Plan

_PROBE_SECONDS = 0.2
# The share of the matrix products' rate that a step reaches, from `python -m benchmarks.profile_step`
# on a CPU and `python -m benchmarks.gpu`.
_EFFICIENCY_IN_FP32, _EFFICIENCY_IN_16_BITS, _EFFICIENCY_ON_A_GPU = 0.85, 0.6, 0.3
# A guess at what a step takes however small the model: Python, and launching its kernels.
SHORTEST_STEP = 0.05
# Guesses, for a budget that the other work nearly fills. It takes a few steps to time them.
_LEAST_SHARE_FOR_STEPS, _FEWEST_STEPS = 0.1, 4


@cache
def flops_a_second(hardware: Hardware) -> float:
    """Of all ranks together, from timing matrix products for a moment."""
    on_cpu = hardware.device.type == "cpu"
    side = 768 if on_cpu else 4096
    square = torch.ones(side, side, device=hardware.device, dtype=hardware.dtype)
    times: list[float] = []
    deadline = time.monotonic() + _PROBE_SECONDS
    while len(times) < 2 or time.monotonic() < deadline:
        start = time.perf_counter()
        (square @ square)[0, 0].item()
        times.append(time.perf_counter() - start)
    cpu_share = _EFFICIENCY_IN_FP32 if hardware.precision == "fp32" else _EFFICIENCY_IN_16_BITS
    rate = 2 * side**3 / min(times) * (cpu_share if on_cpu else _EFFICIENCY_ON_A_GPU)
    return ranks.broadcast(rate) * ranks.count()


def first_estimate(seconds: float, plan: Plan) -> int:
    """The steps that fit beside this plan's other work."""
    arch, rate = plan.model.arch, flops_a_second(plan.hardware)
    evaluations = 1 + math.ceil(plan.steps / plan.cadence.evaluate)
    other = evaluations * plan.images_scored * arch.forward_flops(plan.preprocessing.size)
    other += sum(
        len(plan.labelled or ()) * model.arch.forward_flops(model.size)
        for model in plan.other_baselines().values()
    )
    other += plan.method.preparation_flops(plan.model)
    for_steps = max(seconds - other / rate, _LEAST_SHARE_FOR_STEPS * seconds)
    steps = int(for_steps / max(plan.workload.step_flops() / rate, SHORTEST_STEP))
    return ranks.broadcast(min(max(steps, _FEWEST_STEPS), MOST_STEPS))
