"""What a finished run has to say for itself."""

from dataclasses import asdict
from typing import Any

import numpy as np

from dinocli import ranks
from dinocli.analysis.scores import paired_change
from dinocli.plan.plan import Plan
from dinocli.run.monitor import NOT_ASKED
from dinocli.run.progress import Progress

Summary = dict[str, Any]


def summarise(plan: Plan, progress: Progress, images_per_second: float) -> Summary:
    evaluations = progress.evaluations
    summary: Summary = {
        "steps": plan.steps,
        "ranks": ranks.count(),
        "images_per_second": images_per_second,
        "seconds": progress.seconds,
        "skipped_files": len(progress.unreadable),
        "skipped_steps": progress.skipped_steps,
        "collapse": progress.collapse,
        "effective_rank": {name: evaluations[name]["effective_rank"] for name in ("start", "last")},
    }
    if plan.labelled is None:
        return summary
    summary["knn"] = {name: evaluations[name]["knn_top1"] for name in ("start", "best", "last")}
    summary["best_step"] = evaluations["best"]["step"]
    summary["verdict"] = {}
    for name in ("best", "last"):
        before, after = progress.outcomes["start"], progress.outcomes[name]
        asked = np.flatnonzero((before != NOT_ASKED) & (after != NOT_ASKED))
        groups = plan.labelled.groups
        change = paired_change(
            before[asked] == 1, after[asked] == 1, groups.codes[asked] if groups.used else None
        )
        summary["verdict"][name] = {"result": change.verdict, "queries": len(asked), **asdict(change)}
    return summary


def verdict_sentences(summary: Summary) -> list[str]:
    """The verdict first, then what qualifies it."""
    collapse = [f"The teacher ended collapsed ({summary['collapse']})."] if summary["collapse"] else []
    if "knn" not in summary:
        rank = summary["effective_rank"]
        health = collapse or ["No collapse was seen at the end."]
        return [
            "Without labels, it is not known whether the features got better.",
            f"{health[0]} The features' effective rank went from {rank['start']:.0f} to {rank['last']:.0f}. "
            "These can show a failure, but not a gain, and nor can the loss.",
            "To find out, label a few hundred images and compare the models with dino knn-eval.",
        ]
    knn, last = summary["knn"], summary["verdict"]["last"]
    sentences = [
        f"{last['result'].capitalize()}: k-NN top-1 went from {knn['start']:.1f} to {knn['last']:.1f}, "
        f"{last['points']:+.1f} points (95% interval {last['low']:+.1f} to {last['high']:+.1f}, "
        f"{last['queries']:,} queries)."
    ]
    if summary["best_step"] == 0:
        sentences.append("Nothing beat step 0, so best.safetensors holds the starting weights.")
    else:
        sentences.append(
            "The best step was picked on these same labels, so its score is a little optimistic."
        )
    return sentences + collapse
