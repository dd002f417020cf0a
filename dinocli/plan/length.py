"""What follows from a run's length: its rates, and how often it logs, evaluates and saves."""

import math

from dinocli import ranks
from dinocli.errors import UserError
from dinocli.execution import Execution
from dinocli.plan import cost
from dinocli.plan.cost import Workload
from dinocli.plan.plan import Cadence
from dinocli.recipe.resolving import Resolver, significant
from dinocli.recipe.schedules import Course, Duration, Ramp, Schedule
from dinocli.recipe.schema import COMMAND_LINE, Recipe

MOST_STEPS = 10**9  # the bound of `train.steps`
# Guesses, as those below are. Ten points draw a curve.
_MOST_EVALUATIONS = 10
# A kill loses five minutes, a quarter of the run or 2,000 steps, whichever is least.
_SECONDS_BETWEEN_CHECKPOINTS, _FEWEST_CHECKPOINTS, _MOST_STEPS_UNSAVED = 300, 4, 2000
# A chart has room for about 200 points, and a long run should still show life.
_ROWS, _MOST_STEPS_UNLOGGED = 200, 50
# A fresh head stops disturbing the backbone within a few hundred steps.
_SHARE_FOR_HEAD_WARMUP, _LONGEST_HEAD_WARMUP = 0.15, 500


def steps_of(recipe: Recipe, images: int, batch_size: int) -> int | None:
    """None for a length in minutes, which the clock decides."""
    if not recipe.train.epochs:
        return recipe.train.steps
    steps = math.ceil(recipe.train.epochs * images / batch_size)
    if steps > MOST_STEPS:
        raise UserError(f"train.epochs comes to {steps:,} steps, over the limit of {MOST_STEPS:,}. Lower it.")
    return steps


def usual_log_every(steps: int) -> int:
    return min(max(steps // _ROWS, 1), _MOST_STEPS_UNLOGGED)


def _scaled(rate: float, batch_ratio: float, length_ratio: float) -> float:
    """From a rate that was tuned at one batch and length. A long run moves the weights further."""
    return rate * math.sqrt(batch_ratio) / math.sqrt(math.sqrt(max(length_ratio, 1)))


def _peak_rate(rule: str, batch: int, steps: int) -> float:
    if rule == "dino":  # Caron et al. 2021, section 3.2
        return 0.0005 * batch / 256
    if rule == "adapt":  # tuned on EuroSAT
        return _scaled(6e-5, batch / 32, steps / 1000)
    if rule == "refine":  # 0.0001 serves runs of a few hundred steps
        return _scaled(1e-4, batch / 32, steps / 500)
    if rule == "distill":  # a student has further to go than a model that is refined
        return 2 * _peak_rate("refine", batch, steps)
    if rule == "scratch":  # from `python -m benchmarks.time_to_quality`
        return _scaled(3e-3, batch / 64, steps / 1000)
    return 0.004 * math.sqrt(batch / 1024)  # the default in DINOv2's training code


def _head_warmup(recipe: Recipe, course: Course) -> Duration:
    steps = (
        0 if recipe.head.reuse else min(round(_SHARE_FOR_HEAD_WARMUP * course.steps), _LONGEST_HEAD_WARMUP)
    )
    # A share follows the clock's corrections, and can never outlast the run.
    return f"{100 * steps / course.steps:.3g}%" if course.is_timed and steps else steps


def plan_schedule(resolver: Resolver, course: Course, batch_size: int, rate_scale: float) -> Schedule:
    recipe = resolver.recipe
    optimizer, rate, decay = recipe.optimizer, recipe.optimizer.lr, recipe.optimizer.weight_decay
    automatic = significant(rate_scale * _peak_rate(rate.rule, batch_size, course.steps))
    peak = resolver.auto("optimizer.lr.peak", rate.peak, automatic)
    if rate.end > peak and recipe.given.get("optimizer.lr.end") == COMMAND_LINE:
        raise UserError(f"optimizer.lr.end is {rate.end:g}, above the peak of {peak:g}. Lower it.")
    return Schedule(
        course,
        resolver.auto("optimizer.head_warmup", optimizer.head_warmup, _head_warmup(recipe, course)),
        optimizer.head_lr,
        (rate.start, peak, min(rate.end, peak)),
        rate.warmup,
        rate.shape,
        Ramp(decay.start, decay.end, decay.over, decay.shape, course),
    )


def check_schedule(schedule: Schedule) -> None:
    steps = schedule.course.total(0)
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
        cost.guessed_seconds(work.step_flops(), execution.hardware, execution.threads) / ranks.count()
    )
    unsaved = min(
        _SECONDS_BETWEEN_CHECKPOINTS / step_seconds, steps / _FEWEST_CHECKPOINTS, _MOST_STEPS_UNSAVED
    )
    return Cadence(
        resolver.auto("train.log_every", train.log_every, usual_log_every(steps)),
        resolver.auto("train.eval_every", train.eval_every, math.ceil(steps / count)),
        resolver.auto("train.checkpoint_every", train.checkpoint_every, math.ceil(unsaved)),
        train.keep_every,
    )
