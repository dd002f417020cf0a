"""What a run has to say for itself, as the object that `--json` prints."""

from dataclasses import asdict
from typing import Any

import numpy as np

from dinocli import ranks
from dinocli.analysis.change import independent_units, paired_change
from dinocli.analysis.scores import largest_class, percent
from dinocli.answers import overlap
from dinocli.data.sources.image_set import ImageSet
from dinocli.plan.plan import MASK_SIZE, Plan
from dinocli.run.progress import COPIES, NOT_ASKED, Outcomes, Progress, score_in
from dinocli.weights.native import BEST, LAST

Summary = dict[str, Any]


def _compared(
    labelled: ImageSet, outcomes: dict[str, Outcomes], first: str, second: str, label: int | None = None
) -> dict[str, Any]:
    """Over the queries that both were asked, or over those of one class."""
    before, after = outcomes[first], outcomes[second]
    if before.ndim > 1:
        classes = slice(None) if label is None else slice(label, label + 1)
        return overlap.compared(*(each[..., classes].astype(np.int64) for each in (before, after)))
    asked = (before != NOT_ASKED) & (after != NOT_ASKED)
    asked = np.flatnonzero(asked if label is None else asked & (labelled.labels.codes == label))
    hits, copies = (before[asked] == 1, after[asked] == 1), outcomes.get(COPIES, np.full(len(before), -1))
    change = paired_change(
        *hits, independent_units(labelled.groups.codes[asked], copies[asked].astype(np.int64))
    )
    scores = {"before": percent(hits[0]), "after": percent(hits[1])}
    return {"result": change.verdict, "queries": len(asked), **asdict(change), **scores}


def compare(
    labelled: ImageSet, progress: Progress, first: str = "own", second: str = "last"
) -> dict[str, Any]:
    """By k-NN, and by the probe where both had one."""
    outcomes = progress.outcomes
    knn, linear = _compared(labelled, outcomes, first, second), None
    if {f"{first}.linear", f"{second}.linear"} <= outcomes.keys():
        linear = _compared(labelled, outcomes, f"{first}.linear", f"{second}.linear")
    clear = {change["result"] for change in (knn, linear) if change} - {"no clear change"}
    result = "mixed" if len(clear) > 1 else next(iter(clear), "no clear change")
    return {"result": result, "knn": knn, "linear": linear}


def _sizes(plan: Plan, progress: Progress) -> dict[str, Any]:
    size, start_size = plan.preprocessing.size, int(progress.evaluations["own"]["size"])
    if plan.scores_masks:
        size = start_size = MASK_SIZE
    cheaper_by = plan.model.arch.forward_flops(start_size) / plan.model.arch.forward_flops(size)
    return {"size": size, "start_size": start_size, "cheaper_by": cheaper_by}


def summarise(plan: Plan, progress: Progress, images_per_second: float) -> Summary:
    evaluations, outcomes, labelled = progress.evaluations, progress.outcomes, plan.labelled
    summary: Summary = {
        "steps": progress.step,
        "ranks": ranks.count(),
        "images_per_second": images_per_second,
        "seconds": progress.seconds,
        "skipped_files": len(progress.unreadable),
        "skipped_steps": progress.skipped_steps,
        "collapse": progress.collapse,
        "collapse_checked": progress.collapse_checked if plan.method.bounds() else None,
        "effective_rank": {name: evaluations[name]["effective_rank"] for name in ("start", "last")},
        "stands_for": LAST if labelled is None else BEST,
    }
    if progress.costs:
        scores = compare(labelled, progress) if labelled else dict.fromkeys(("result", "knn", "linear"))
        summary["versus_teacher"] = scores | progress.costs
    if labelled is None:
        return summary
    names = [name for name in ("start", "shrunk", "best", "last") if name in evaluations]
    summary["score"] = "miou" if plan.scores_masks else "knn_top1"
    summary["knn"] = {name: score_in(evaluations[name]) for name in names}
    summary["best_step"] = evaluations["best"]["step"]
    summary["best_size"] = int(evaluations["best"].get("size", plan.preprocessing.size))
    is_asked = outcomes["last"] != NOT_ASKED if outcomes["last"].ndim == 1 else overlap.sides_of(labelled)[1]
    summary["trained_on"] = int(plan.is_trained_on[is_asked].sum())
    pairs = {"best": ("start", "best"), "last": ("start", "last")}
    if "shrunk" in evaluations:
        pairs |= {"table": ("start", "shrunk"), "training": ("shrunk", "last")}
    summary["verdict"] = {
        name: _compared(labelled, outcomes, first, second) for name, (first, second) in pairs.items()
    }
    if "own" in evaluations and not progress.costs:
        summary["versus_start"] = compare(labelled, progress) | _sizes(plan, progress)
    if "pixels" in evaluations:
        summary["versus_pixels"] = _compared(labelled, outcomes, "pixels", "last")
    baseline = "own" if "own" in outcomes else "start"
    before, after = outcomes[baseline], outcomes["last"]
    if plan.scores_masks:
        classes = np.flatnonzero(after[:, 1].sum(0)).tolist()
        return summary | {
            "classes": {str(code): _compared(labelled, outcomes, baseline, "last", code) for code in classes}
        }
    truth = labelled.labels.codes[(before != NOT_ASKED) & (after != NOT_ASKED)].astype(np.int64)
    summary["largest_class"] = largest_class(truth)
    summary["classes"] = {
        labelled.labels.names[code]: _compared(labelled, outcomes, baseline, "last", code)
        for code in np.unique(truth)
    }
    return summary
