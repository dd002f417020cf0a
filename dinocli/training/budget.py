"""What follows from a run's length and its machine: steps, rates, cadence, micro-batch and threads."""

import math
from dataclasses import replace

import torch

from dinocli import distributed
from dinocli.errors import UserError, bytes_in_words
from dinocli.hardware import (
    Execution,
    Hardware,
    can_compile,
    guessed_seconds,
    repays_compiling,
    usable_memory,
)
from dinocli.launching import ranks_on_this_machine
from dinocli.model.backbone import GROUP
from dinocli.training.methods import peak_rate
from dinocli.training.plan import LEAST_BYTES, PEAK_BYTES, Cadence, Plan, Workload
from dinocli.training.recipe.keys import Resolver, significant
from dinocli.training.recipe.schedules import Duration, Ramp, Schedule, StepBudget
from dinocli.training.recipe.schema import COMMAND_LINE, Recipe

MOST_STEPS = 10**9  # the bound of `train.steps`
# Guesses, as those below are. Ten points draw a curve.
_MOST_EVALUATIONS = 10
# A kill loses five minutes, a quarter of the run or 2,000 steps, whichever is least. A card takes that
# many steps in seconds, and saves a minute apart.
_LEAST_SECONDS_BETWEEN_SAVES = 60
_SHORTEST_STEP = 0.003
_SECONDS_BETWEEN_CHECKPOINTS = 300
_FEWEST_CHECKPOINTS = 4
_MOST_STEPS_UNSAVED = 2000
# A chart has room for about 200 points, and a long run should still show life.
_ROWS = 200
MOST_STEPS_UNLOGGED = 50
# A fresh head stops disturbing the backbone within a few hundred steps.
_SHARE_FOR_HEAD_WARMUP = 0.15
_LONGEST_HEAD_WARMUP = 500


def steps_of(recipe: Recipe, images: int, batch_size: int) -> int | None:
    """The run's steps, or None for a length in minutes, which the clock decides."""
    if not recipe.train.epochs:
        return recipe.train.steps
    steps = math.ceil(recipe.train.epochs * images / batch_size)
    if steps > MOST_STEPS:
        raise UserError(f"train.epochs comes to {steps:,} steps, over the limit of {MOST_STEPS:,}. Lower it.")
    return steps


def usual_log_every(steps: int) -> int:
    return min(max(steps // _ROWS, 1), MOST_STEPS_UNLOGGED)


def _head_warmup(recipe: Recipe, step_budget: StepBudget) -> Duration:
    steps = (
        0
        if recipe.head.reuse
        else min(round(_SHARE_FOR_HEAD_WARMUP * step_budget.steps), _LONGEST_HEAD_WARMUP)
    )
    # A share follows the clock's corrections, and can never outlast the run.
    return f"{100 * steps / step_budget.steps:.3g}%" if step_budget.is_timed and steps else steps


def plan_schedule(
    resolver: Resolver, step_budget: StepBudget, batch_size: int, rate_scale: float
) -> Schedule:
    recipe = resolver.recipe
    optimizer = recipe.optimizer
    rate = recipe.optimizer.lr
    decay = recipe.optimizer.weight_decay
    automatic = significant(rate_scale * peak_rate(rate.rule, batch_size, step_budget.steps))
    peak = resolver.auto("optimizer.lr.peak", rate.peak, automatic)
    if rate.end > peak and recipe.given.get("optimizer.lr.end") == COMMAND_LINE:
        raise UserError(f"optimizer.lr.end is {rate.end:g}, above the peak of {peak:g}. Lower it.")
    return Schedule(
        step_budget,
        resolver.auto("optimizer.head_warmup", optimizer.head_warmup, _head_warmup(recipe, step_budget)),
        optimizer.head_lr,
        (rate.start, peak, min(rate.end, peak)),
        rate.warmup,
        rate.shape,
        Ramp(decay.start, decay.end, decay.over, decay.shape, step_budget),
    )


def check_schedule(schedule: Schedule) -> None:
    steps = schedule.step_budget.total(0)
    frozen, warmup = schedule.warmups(steps)
    if frozen >= steps:
        raise UserError(
            f"optimizer.head_warmup covers all {steps:,} steps, so the backbone would never train. "
            "15% would do."
        )
    if warmup > steps - frozen:
        raise UserError(
            f"optimizer.lr.warmup is longer than the run's {steps - frozen:,} steps of training. "
            "10% would do."
        )


def evaluations(recipe: Recipe, work: Workload, steps: int, flops_each: float) -> int:
    """How many follow the one at step 0."""
    if recipe.train.eval_every != "auto":
        return math.ceil(steps / recipe.train.eval_every)
    affordable = work.method.share_for_evaluations * steps * work.step_flops() / flops_each
    return min(max(round(affordable), 1), _MOST_EVALUATIONS)


def plan_cadence(resolver: Resolver, work: Workload, execution: Execution, steps: int, count: int) -> Cadence:
    """`count` is the number of evaluations."""
    train = resolver.recipe.train
    step_seconds = (
        guessed_seconds(work.step_flops(), execution.hardware, execution.threads) / distributed.world_size()
    )
    most_steps = _MOST_STEPS_UNSAVED
    if execution.graphed:
        most_steps = max(most_steps, int(_LEAST_SECONDS_BETWEEN_SAVES / max(step_seconds, _SHORTEST_STEP)))
    unsaved = min(_SECONDS_BETWEEN_CHECKPOINTS / step_seconds, steps / _FEWEST_CHECKPOINTS, most_steps)
    return Cadence(
        resolver.auto("train.log_every", train.log_every, usual_log_every(steps)),
        resolver.auto("train.eval_every", train.eval_every, math.ceil(steps / count)),
        resolver.auto("train.checkpoint_every", train.checkpoint_every, math.ceil(unsaved)),
        train.keep_every,
    )


# Guesses, for a budget that the other work nearly fills. It takes a few steps to time them.
_LEAST_SHARE_FOR_STEPS = 0.1
_FEWEST_STEPS = 4


def first_estimate(seconds: float, plan: Plan, rate: float) -> int:
    """The steps that fit beside this plan's other work, at so many FLOP/s."""
    arch = plan.model.arch
    evaluations = 1 + math.ceil(plan.steps / plan.cadence.evaluate)
    other = evaluations * plan.images_scored * arch.forward_flops(plan.preprocessing.size)
    other += sum(
        len(plan.labelled or ()) * model.arch.forward_flops(model.size)
        for model in plan.other_baselines().values()
    )
    other += plan.method.preparation_flops(plan.model)
    for_steps = max(seconds - other / rate, _LEAST_SHARE_FOR_STEPS * seconds)
    steps = int(for_steps * rate / plan.workload.step_flops())
    return distributed.broadcast(min(max(steps, _FEWEST_STEPS), MOST_STEPS))


# Numbers in one block's input. A CPU is fastest near this, while a slice's activations stay in its cache:
# it gives 4 images in `python -m benchmarks.training`.
_NUMBERS_IN_CACHE = 800_000
# Guesses. The rest of a card's memory is for the decoded images, the loss's tiles and the evaluations.
# Apple's GPU shares its memory with every other program.
_SHARE_OF_MEMORY = 0.6
_SHARE_OF_UNIFIED_MEMORY = 0.4
# Compiling takes a minute or two (`python -m benchmarks.gpu` prints it). A guess at when that is repaid.
_SECONDS_THAT_REPAY_COMPILING = 600


def plan_execution(resolver: Resolver, work: Workload, hardware: Hardware, steps: int) -> Execution:
    train = resolver.recipe.train
    execution = Execution(hardware, checkpointing=train.activation_checkpointing, parallel=train.parallel)
    threads, micro_batch = distributed.broadcast((torch.get_num_threads(), _micro_batch(work, execution)))
    resolver.set("train.precision", hardware.precision)
    execution = replace(
        execution,
        threads=resolver.auto("train.threads", train.threads, threads),
        micro_batch=resolver.auto("train.micro_batch_size", train.micro_batch_size, micro_batch),
    )
    seconds = 60 * train.minutes if train.minutes else steps * guessed_seconds(work.step_flops(), hardware, 1)
    is_worth_it = repays_compiling(hardware, seconds, _SECONDS_THAT_REPAY_COMPILING) and not execution.sharded
    wanted = is_worth_it if train.compile == "auto" else train.compile
    compiled = all(distributed.all_gather(wanted and can_compile(hardware.device)))
    resolver.set("train.compile", compiled)
    # A CPU's micro-batch is small for the sake of its cache. Elsewhere it is small only to save memory.
    is_cramped = hardware.device.type != "cpu" or _images_that_fit(work, execution) < work.group
    return replace(
        execution,
        compiled=compiled,
        graphed=hardware.device.type == "cuda" and not execution.sharded,
        caches_gradients=distributed.broadcast(is_cramped),
    )


def _images_that_fit(work: Workload, execution: Execution) -> int:
    hardware = execution.hardware
    memory = hardware.memory() // (ranks_on_this_machine() if hardware.device.type == "cpu" else 1)
    room = _SHARE_OF_MEMORY * memory - PEAK_BYTES * work.parameters_on_a_device(execution)
    room *= _SHARE_OF_UNIFIED_MEMORY if hardware.device.type == "mps" else 1
    if hardware.device.type == "cuda" and any(
        view.size_at(0) < view.size for view in work.method.views.values()
    ):
        room /= 2  # one size's graph keeps its memory while the other size takes its plain steps
    return max(1, int(room / work.activation_bytes(hardware, execution.checkpointing)))


def _micro_batch(work: Workload, execution: Execution) -> int:
    batch = max(1, work.batch_size // distributed.world_size())
    arch = work.model.arch
    fits = _images_that_fit(work, execution)
    if execution.hardware.device.type == "cpu" and not arch.mixes_images:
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


def check_shares(work: Workload) -> None:
    batch = work.batch_size
    count = distributed.world_size()
    group = work.group
    if count > 1 and batch % (count * group):
        fitting = max(1, round(batch / (count * group))) * count * group
        grouped = [term.name for term in work.method.terms if term.weight and term.group > 1]
        whole = f" of whole groups ({group} images each)" if grouped else ""
        other = f", or loss.{grouped[0]}_group={batch // count}" if grouped and batch % count == 0 else ""
        raise UserError(
            f"A batch of {batch} does not give each of {count} ranks an equal share{whole}. "
            f"train.batch_size={fitting} would do{other}. A batch needs that many images."
        )


def memory_shortfall(plan: Plan) -> str | None:
    """Why the run cannot fit, if a low estimate already says so."""
    work = plan.workload
    execution = plan.execution
    memory = plan.hardware.memory()
    pixels = sum(view.count * view.size**2 for view in plan.batches.views.values())
    together = min(plan.batches.size, execution.micro_batch)
    needs = [
        (
            LEAST_BYTES * work.parameters_on_a_device(execution),
            memory,
            "The weights and their optimiser",
            "Choose a smaller model.arch, or fewer head.prototypes.",
        ),
        (
            plan.batches.size * plan.model.arch.channels * pixels // distributed.world_size(),
            usable_memory(),
            "One batch's crops",
            "Lower train.batch_size or the crop sizes.",
        ),
        (
            # Halved, because the CPU's blocks keep less than autograd does.
            together * work.activation_bytes(plan.hardware, execution.checkpointing) // 2,
            memory,
            f"The activations of a micro-batch of {together}",
            "Set train.activation_checkpointing=true, or lower the crop sizes or train.micro_batch_size.",
        ),
    ]
    for needed, available, what, advice in needs:
        if needed > available:
            least = bytes_in_words(needed)
            there = bytes_in_words(available)
            return f"{what} need at least {least}, and there is {there}. {advice}"
    return None
