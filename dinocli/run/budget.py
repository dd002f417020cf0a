"""Turning `train.minutes` into steps, by timing a few on a scratch copy of the model."""

import time
from contextlib import closing
from dataclasses import replace
from statistics import median

from dinocli import ranks, units
from dinocli.data.decode.bad_files import BadFiles
from dinocli.data.views.batches import training_batches
from dinocli.data.views.fitting import fitted_batches
from dinocli.data.views.randomness import fixed_sample
from dinocli.engine.learner import Learner
from dinocli.errors import log
from dinocli.features.embedder import Embedder, FeatureSpec
from dinocli.plan import auto, cost
from dinocli.plan.plan import MOST_STEPS, Plan
from dinocli.recipe.keys import changed
from dinocli.weights.model import Model

_WARM_STEPS, _FEWEST_TIMED, _MOST_TIMED = 2, 3, 30
_SHARE_FOR_TIMING = 0.015
_CHECKPOINT_BYTES_A_SECOND = 4e8


def fit_to_budget(draft: Plan, minutes: float, began: float) -> Plan:
    budget = 60 * minutes
    log.info(f"Timing a few steps, to fit the run into {units.duration(budget)}.")
    trial = draft.with_length(1000)
    trial = replace(trial, recipe=changed(trial.recipe, {"optimizer.head_warmup": 0}))
    learner = trial.first_learner()
    step = _seconds_a_step(trial, learner, _SHARE_FOR_TIMING * budget)
    evaluation = _seconds_an_image(trial, learner) * draft.images_scored
    saving = sum(tensor.nbytes for tensor in learner.state().values()) / _CHECKPOINT_BYTES_A_SECOND

    recipe, arch = draft.recipe, draft.arch
    steps = max(1, int(budget / step))
    frozen_share = min(auto.head_warmup(recipe, steps) / steps, 1)
    step *= 1 - frozen_share * (1 - cost.step_flops(recipe, arch, True) / cost.step_flops(recipe, arch))
    left = budget - (time.monotonic() - began)
    evaluations = 1
    for _ in range(5):  # the steps and the evaluations depend on each other, and soon settle
        evaluations = auto.evaluations(recipe, arch, steps, draft.images_scored)
        training = left - (evaluations + 1) * evaluation - (evaluations + 3) * saving
        steps = min(max(1, (steps + 3 * int(max(training, budget / 4) / step)) // 4), MOST_STEPS)
    if training < budget / 4:
        log.warning(
            f"Starting up and evaluating take about {units.duration(budget - training)}, so the run will "
            "overrun train.minutes. Raise it, or set eval.max_images."
        )
    return draft.with_length(*ranks.broadcast((steps, evaluations)))


def _seconds_a_step(plan: Plan, learner: Learner, allowance: float) -> float:
    times: list[float] = []
    with closing(
        training_batches(
            plan.images, plan.recipe, plan.decoding, 0, ranks.share_of(plan.recipe.train.batch_size)
        )
    ) as batches:
        while True:
            start = time.monotonic()
            learner.step(next(batches))
            times.append(time.monotonic() - start)
            timed = times[_WARM_STEPS:]
            if ranks.broadcast(
                len(timed) >= _MOST_TIMED or (len(timed) >= _FEWEST_TIMED and sum(timed) > allowance)
            ):
                return median(timed)


def _seconds_an_image(plan: Plan, learner: Learner) -> float:
    model = Model(learner.teacher_backbone(), plan.preprocessing)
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
