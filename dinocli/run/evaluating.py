"""An evaluation in a run: what is scored at this step, and what is kept of it."""

import time
from collections.abc import Callable

from dinocli.features.speed import images_a_second
from dinocli.plan.plan import Plan
from dinocli.run.mask_scores import MasksScored
from dinocli.run.monitor import Evaluation, Monitor, Scored
from dinocli.run.progress import Progress, score_in
from dinocli.weights.model import Model


def evaluate(
    plan: Plan, monitor: Monitor, progress: Progress, model: Model, report: Callable[[int, int], None]
) -> tuple[Evaluation, Model | None]:
    """Returns the evaluation, and the model if it is the best so far. A stop on the way changes nothing."""
    start = plan.start if progress.step == 0 else None
    baselines = plan.other_baselines() if start else {}
    done, total = 0, plan.images_scored + len(baselines) * len(plan.labelled or ())

    def advance(images: int) -> None:
        nonlocal done
        done += images
        report(min(done, total), total)  # masks without splits are read twice

    others = {name: monitor.score(baseline, advance) for name, baseline in baselines.items()}
    # First, because the first scoring looks for copies, and to a fresh model all images look alike.
    if progress.step == 0 and plan.labelled and plan.scores_pixels:
        others["pixels"] = monitor.score_pixels(monitor.embedder(model))
    model = (
        Model(start.baseline.backbone, model.preprocessing, step=0, origin=plan.origin) if start else model
    )
    began = time.monotonic()
    evaluation = monitor.evaluate(model, advance)
    progress.durations["evaluation"], scored = time.monotonic() - began, evaluation.scored
    if start and plan.teacher:
        pair = {"teacher": monitor.embedder(plan.teacher), "student": evaluation.embedder}
        for (name, each), speed in zip(pair.items(), images_a_second(list(pair.values())), strict=True):
            arch = (plan.model if name == "student" else each.model).arch  # with the positions that are saved
            facts = {"size": each.model.size, "parameters": arch.parameter_count()}
            progress.costs[name] = facts | {"images_per_second": speed}
    if start and scored:
        own = others.pop("own", scored)
        progress.keep("own", own.figures | {"size": start.own.size}, own.outcomes())
        _probe(own, "own", plan, progress)
    elif scored and progress.step == plan.steps and "own" in progress.evaluations:
        _probe(scored, "last", plan, progress)
    for name, other in others.items():
        progress.keep(name, other.figures, other.outcomes())
    is_best = progress.record(evaluation.figures, scored.outcomes() if scored else None)
    # A run must beat what the user would use instead. A teacher is not that: its student is for speed.
    if start and scored and not plan.teacher and score_in(own.figures) >= score_in(scored.figures):
        progress.keep("best", own.figures | {"size": start.own.size}, own.outcomes())
        return evaluation, Model(start.own.backbone, start.own.preprocessing, step=0, origin=plan.origin)
    return evaluation, model if is_best else None


def _probe(scored: Scored | MasksScored, name: str, plan: Plan, progress: Progress) -> None:
    began = time.monotonic()
    if (outcomes := scored.probe(plan.hardware.device)) is not None:
        progress.outcomes[f"{name}.linear"] = outcomes
    progress.durations["probe"] = time.monotonic() - began
