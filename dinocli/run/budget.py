"""Turning `train.minutes` into steps, by timing a few on a scratch copy of the model."""

import time
from contextlib import closing
from dataclasses import replace
from statistics import median

from dinocli import ranks, units
from dinocli.data.decode.bad_files import BadFiles
from dinocli.data.views.fitting import fitted_batches
from dinocli.data.views.randomness import fixed_sample
from dinocli.engine.learner import Learner
from dinocli.errors import log
from dinocli.features.embedder import Embedder, FeatureSpec
from dinocli.plan import length
from dinocli.plan.plan import Plan
from dinocli.plan.planner import Planner
from dinocli.weights.model import Model

# All guesses. The first steps pay for compiling and for first touching the memory.
_WARM_STEPS, _FEWEST_TIMED, _MOST_TIMED = 2, 3, 30
_SHARE_FOR_TIMING = 0.015
_CHECKPOINT_BYTES_A_SECOND = 4e8  # a modest SSD, with the checksum
_LEAST_SHARE_FOR_TRAINING = 0.25
TRIAL_STEPS = 1000  # any length gives the same time for a step


def fit_to_budget(planner: Planner, minutes: float, began: float) -> Plan:
    budget, recipe = 60 * minutes, planner.recipe
    log.info(f"Timing a few steps, to fit the run into {units.duration(budget)}.")
    trial = planner.plan(TRIAL_STEPS)
    learner, work = Learner(replace(trial, schedule=replace(trial.schedule, head_warmup=0))), trial.workload
    step = _seconds_a_step(learner, _SHARE_FOR_TIMING * budget)
    evaluation = _seconds_an_image(learner) * trial.images_scored
    saving = sum(tensor.nbytes for tensor in learner.state().values()) / _CHECKPOINT_BYTES_A_SECOND

    steps = max(1, int(budget / step))
    frozen_share = min(length.head_warmup(recipe, steps) / steps, 1)
    step *= 1 - frozen_share * (1 - work.step_flops(trains_backbone=False) / work.step_flops())
    left = budget - (time.monotonic() - began)
    left -= evaluation if trial.start and trial.start.is_shrunk and trial.labelled else 0
    least = _LEAST_SHARE_FOR_TRAINING * budget
    evaluations = 1
    for _ in range(5):  # the steps and the evaluations depend on each other, and soon settle
        evaluations = length.evaluations(recipe, work, steps, trial.images_scored)
        training = left - (evaluations + 1) * evaluation - (evaluations + 3) * saving
        steps = min(max(1, (steps + 3 * int(max(training, least) / step)) // 4), length.MOST_STEPS)
    if training < least:
        log.warning(
            f"Starting up and evaluating take about {units.duration(budget - training)}, so the run will "
            "overrun train.minutes. Raise it, or set eval.max_images."
        )
    return planner.plan(*ranks.broadcast((steps, evaluations)))


def _seconds_a_step(learner: Learner, allowance: float) -> float:
    times: list[float] = []
    with closing(learner.plan.training_batches()) as batches:
        while True:
            start = time.monotonic()
            learner.step(next(batches))
            times.append(time.monotonic() - start)
            timed = times[_WARM_STEPS:]
            if ranks.broadcast(
                len(timed) >= _MOST_TIMED or (len(timed) >= _FEWEST_TIMED and sum(timed) > allowance)
            ):
                return median(timed)


def _seconds_an_image(learner: Learner) -> float:
    plan = learner.plan
    model = Model(learner.result(), plan.preprocessing)
    embedder = Embedder(model, FeatureSpec(), plan.hardware, plan.decoding)
    sample = plan.images.take(fixed_sample(len(plan.images), embedder.batch_size * ranks.count()))
    start = time.monotonic()
    quiet = BadFiles(len(plan.images), plan.decoding, silent=True)
    batches = list(fitted_batches(sample, embedder.frame, plan.decoding, embedder.batch_size, quiet))
    decoding = (time.monotonic() - start) / max(plan.decoding.workers or 0, 1)
    times = [0.0]
    for rows, pixels in batches * 3:
        start = time.monotonic()
        embedder.together(rows, pixels)
        times.append(time.monotonic() - start)
    return (decoding + median(times)) / len(sample)
