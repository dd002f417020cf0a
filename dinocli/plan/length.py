"""What follows from a run's length: its rates, and how often it logs, evaluates and saves."""

import math

from dinocli import ranks
from dinocli.errors import UserError
from dinocli.execution import Execution
from dinocli.plan import cost
from dinocli.plan.cost import Workload
from dinocli.plan.plan import Cadence
from dinocli.recipe.resolving import Resolver, significant
from dinocli.recipe.schedules import Ramp, Schedule, in_steps
from dinocli.recipe.schema import COMMAND_LINE, Recipe

MOST_STEPS = 10**9  # the bound of `train.steps`
# Guesses, as those below are: evaluations may take a tenth of a run's work, and ten points draw a curve.
_SHARE_FOR_EVALUATIONS, _MOST_EVALUATIONS = 0.1, 10
# A kill loses five minutes, a quarter of the run or 2,000 steps, whichever is least.
_SECONDS_BETWEEN_CHECKPOINTS, _FEWEST_CHECKPOINTS, _MOST_STEPS_UNSAVED = 300, 4, 2000
# A chart has room for about 200 points, and a long run should still show life.
_ROWS, _MOST_STEPS_UNLOGGED = 200, 50
# A fresh head stops disturbing the backbone within a few hundred steps.
_SHARE_FOR_HEAD_WARMUP, _LONGEST_HEAD_WARMUP = 0.15, 500


def steps_of(recipe: Recipe, images: int) -> int | None:
    """None for a length in minutes, which has to be measured."""
    if not recipe.train.epochs:
        return recipe.train.steps
    steps = math.ceil(recipe.train.epochs * images / recipe.train.batch_size)
    if steps > MOST_STEPS:
        raise UserError(f"train.epochs comes to {steps:,} steps, over the limit of {MOST_STEPS:,}. Lower it.")
    return steps


def usual_log_every(steps: int) -> int:
    return min(max(steps // _ROWS, 1), _MOST_STEPS_UNLOGGED)


def head_warmup(recipe: Recipe, steps: int) -> int:
    if recipe.optimizer.head_warmup == "auto":
        return 0 if recipe.head.reuse else min(round(_SHARE_FOR_HEAD_WARMUP * steps), _LONGEST_HEAD_WARMUP)
    return in_steps(recipe.optimizer.head_warmup, steps)


def _peak_rate(rule: str, batch: int, steps: int) -> float:
    if rule == "dino":  # Caron et al. 2021, section 3.2
        return 0.0005 * batch / 256
    if rule == "adapt":  # tuned on EuroSAT at batch 32; in a long run a given rate moves the weights further
        return 6e-5 * math.sqrt(batch / 32) / math.sqrt(math.sqrt(max(steps / 1000, 1)))
    return 0.004 * math.sqrt(batch / 1024)  # the default in DINOv2's training code


def plan_schedule(resolver: Resolver, steps: int) -> Schedule:
    recipe = resolver.recipe
    optimizer, rate, decay = recipe.optimizer, recipe.optimizer.lr, recipe.optimizer.weight_decay
    automatic = significant(_peak_rate(rate.rule, recipe.train.batch_size, steps))
    peak = resolver.auto("optimizer.lr.peak", rate.peak, automatic)
    if rate.end > peak and recipe.given.get("optimizer.lr.end") == COMMAND_LINE:
        raise UserError(f"optimizer.lr.end is {rate.end:g}, above the peak of {peak:g}. Lower it.")
    frozen = head_warmup(recipe, steps)
    resolver.auto("optimizer.head_warmup", optimizer.head_warmup, frozen)
    warmup = in_steps(rate.warmup, steps - frozen)
    return Schedule(
        steps,
        frozen,
        optimizer.head_lr,
        rate.start,
        warmup,
        Ramp(peak, min(rate.end, peak), steps - frozen - warmup, rate.shape),
        Ramp(decay.start, decay.end, in_steps(decay.over, steps), decay.shape),
    )


def check_schedule(schedule: Schedule) -> None:
    training = schedule.steps - schedule.head_warmup
    if training <= 0:
        raise UserError(
            f"optimizer.head_warmup covers all {schedule.steps:,} steps, so the backbone would never train. "
            "15% would do."
        )
    if schedule.warmup > training:
        raise UserError(
            f"optimizer.lr.warmup is longer than the run's {training:,} steps of training. 10% would do."
        )


def evaluations(recipe: Recipe, work: Workload, steps: int, images_scored: int) -> int:
    """How many follow the one at step 0."""
    if recipe.train.eval_every != "auto":
        return math.ceil(steps / recipe.train.eval_every)
    each = images_scored * work.model.arch.forward_flops(recipe.crops.global_.size)
    return min(max(round(_SHARE_FOR_EVALUATIONS * steps * work.step_flops() / each), 1), _MOST_EVALUATIONS)


def plan_cadence(resolver: Resolver, work: Workload, execution: Execution, steps: int, count: int) -> Cadence:
    """`count` is the number of evaluations."""
    train = resolver.recipe.train
    step_seconds = (
        cost.guessed_seconds(work.step_flops(), execution.hardware, execution.threads) / ranks.count()
    )
    unsaved = min(
        _SECONDS_BETWEEN_CHECKPOINTS / step_seconds, steps / _FEWEST_CHECKPOINTS, _MOST_STEPS_UNSAVED
    )
    return Cadence(
        resolver.auto("train.log_every", train.log_every, usual_log_every(steps)),
        resolver.auto("train.eval_every", train.eval_every, math.ceil(steps / count)),
        resolver.auto("train.checkpoint_every", train.checkpoint_every, math.ceil(unsaved)),
    )
