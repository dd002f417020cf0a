"""Fitting a run to the machine: the micro-batch, compiling, and whether it fits at all."""

import math
import os
import shutil
from dataclasses import replace
from importlib.util import find_spec

import torch

from dinocli import ranks, units
from dinocli.errors import UserError
from dinocli.execution import Execution, can_compile
from dinocli.hardware import Hardware
from dinocli.launching import ranks_on_this_machine
from dinocli.limits import usable_memory
from dinocli.model.stochastic_depth import GROUP
from dinocli.plan import cost
from dinocli.plan.budget import SHORTEST_STEP
from dinocli.plan.cost import Workload
from dinocli.plan.plan import Plan
from dinocli.recipe.resolving import Resolver

# Numbers in one block's input. A CPU is fastest near this, while a slice's activations stay in its cache:
# it gives 4 images in `python -m benchmarks.training`.
_NUMBERS_IN_CACHE = 800_000
# Guesses. The rest of a card's memory is for the loss's tiles and for fragmentation, and Apple's GPU
# shares its memory with every other program.
_SHARE_OF_MEMORY, _SHARE_OF_UNIFIED_MEMORY = 0.7, 0.4
# Compiling takes a minute or two (`python -m benchmarks.gpu` prints it). A guess at when that is repaid.
_SECONDS_THAT_REPAY_COMPILING = 600


def plan_execution(resolver: Resolver, work: Workload, hardware: Hardware, steps: int) -> Execution:
    train = resolver.recipe.train
    execution = Execution(hardware, checkpointing=train.activation_checkpointing, parallel=train.parallel)
    threads, micro_batch = ranks.broadcast((torch.get_num_threads(), _micro_batch(work, execution)))
    resolver.set("train.precision", hardware.precision)
    execution = replace(
        execution,
        threads=resolver.auto("train.threads", train.threads, threads),
        micro_batch=resolver.auto("train.micro_batch_size", train.micro_batch_size, micro_batch),
    )
    step_seconds = max(cost.guessed_seconds(work.step_flops(), hardware, 1), SHORTEST_STEP)
    seconds = 60 * train.minutes if train.minutes else steps * step_seconds
    if train.cuda_graphs:
        _check_graphs(work, execution, train.compile is False)
    is_worth_it = train.cuda_graphs or _worth_compiling(work, execution, seconds)
    wanted = is_worth_it if train.compile == "auto" else train.compile
    compiled = all(ranks.gathered(wanted and can_compile(hardware.device)))
    resolver.set("train.compile", compiled)
    graphed = resolver.set("train.cuda_graphs", train.cuda_graphs and compiled)
    return replace(execution, compiled=compiled, graphed=graphed)


def _shapes_vary(work: Workload, micro_batch: int) -> bool:
    """Each slice then keeps another number of branches, and would be compiled anew."""
    return any(work.model.drop_rates) and micro_batch % GROUP > 0 and micro_batch < work.batch_size


def _check_graphs(work: Workload, execution: Execution, is_uncompiled: bool) -> None:
    for is_so, reason in (
        (execution.hardware.device.type != "cuda", "a CUDA device"),
        (is_uncompiled, "train.compile"),
        (execution.parallel == "fsdp", "train.parallel=ddp"),
        (execution.checkpointing, "train.activation_checkpointing=false"),
        (_shapes_vary(work, execution.micro_batch), f"a train.micro_batch_size that {GROUP} divides"),
    ):
        if is_so:
            raise UserError(f"train.cuda_graphs needs {reason}.")


def _micro_batch(work: Workload, execution: Execution) -> int:
    batch, hardware, arch = max(1, work.batch_size // ranks.count()), execution.hardware, work.model.arch
    is_cpu = hardware.device.type == "cpu"
    memory = hardware.memory() // (ranks_on_this_machine() if is_cpu else 1)
    room = _SHARE_OF_MEMORY * memory - cost.PEAK_BYTES * work.parameters_on_a_device(execution)
    room *= _SHARE_OF_UNIFIED_MEMORY if hardware.device.type == "mps" else 1
    fits = max(1, int(room / work.activation_bytes(hardware, execution.checkpointing)))
    if is_cpu and not arch.mixes_images:
        first = next(iter(work.method.views.values()))
        numbers = first.count * arch.tokens(first.size) * arch.width
        return min(
            batch, 2 ** max(0, min(round(math.log2(_NUMBERS_IN_CACHE / numbers)), fits.bit_length() - 1))
        )
    if fits >= batch or fits < GROUP:
        return batch if fits >= batch else 1 << (fits.bit_length() - 1)
    # Equal slices of whole groups keep every shape the same, so blocks compile once.
    unit = math.lcm(GROUP, work.group)
    sizes = range(unit, fits + 1, unit) or range(GROUP, fits + 1, GROUP)
    return max(sizes, key=lambda size: (batch % size == 0 and 2 * size > sizes[-1], size))


def _worth_compiling(work: Workload, execution: Execution, seconds: float) -> bool:
    if execution.hardware.device.type != "cuda" or execution.sharded or find_spec("triton") is None:
        return False
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return False  # Triton builds its launcher in C
    return seconds >= _SECONDS_THAT_REPAY_COMPILING and not _shapes_vary(work, execution.micro_batch)


def check_shares(work: Workload) -> None:
    batch, count, group = work.batch_size, ranks.count(), work.group
    if count > 1 and batch % (count * group):
        fitting = max(1, round(batch / (count * group))) * count * group
        grouped = [term.name for term in work.method.terms if term.weight and term.group > 1]
        whole = f" of whole groups ({group} images each)" if grouped else ""
        other = f", or loss.{grouped[0]}_group={batch // count}" if grouped and batch % count == 0 else ""
        raise UserError(
            f"A batch of {batch} does not give each of {count} ranks an equal share{whole}. "
            f"train.batch_size={fitting} would do{other}."
        )


def memory_shortfall(plan: Plan) -> str | None:
    """Why the run cannot fit, if a low estimate already says so."""
    work, execution, memory = plan.workload, plan.execution, plan.hardware.memory()
    pixels = sum(view.count * view.size**2 for view in plan.batches.views.values())
    together = min(plan.batches.size, work.group)
    needs = [
        (
            cost.LEAST_BYTES * work.parameters_on_a_device(execution),
            memory,
            "The weights and their optimiser",
            "Choose a smaller model.arch, or fewer head.prototypes.",
        ),
        (
            plan.batches.size * plan.model.arch.channels * pixels // ranks.count(),
            usable_memory(),
            "One batch's crops",
            "Lower train.batch_size or the crop sizes.",
        ),
        (
            # Halved, because the CPU's blocks keep less than autograd does.
            together * work.activation_bytes(plan.hardware, execution.checkpointing) // 2,
            memory,
            f"The activations of the {together} images that the loss takes together",
            "Set train.activation_checkpointing=true, or lower the crop sizes, loss.koleo_group or "
            "train.batch_size.",
        ),
    ]
    for needed, available, what, advice in needs:
        if needed > available:
            return (
                f"{what} need at least {units.size(needed)}, and there is {units.size(available)}. {advice}"
            )
    return None
