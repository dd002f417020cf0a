"""What a finished run has to say for itself."""

from dataclasses import asdict
from typing import Any

import numpy as np

from dinocli import ranks
from dinocli.analysis.scores import paired_change
from dinocli.plan.plan import Plan
from dinocli.run.progress import NOT_ASKED, Progress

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
        "collapse_checked": progress.collapse_checked,
        "effective_rank": {name: evaluations[name]["effective_rank"] for name in ("start", "last")},
    }
    if plan.labelled is None:
        return summary
    names = [name for name in ("start", "shrunk", "best", "last") if name in evaluations]
    summary["knn"] = {name: evaluations[name]["knn_top1"] for name in names}
    summary["best_step"] = evaluations["best"]["step"]
    summary["verdict"] = {}
    pairs = {"best": ("start", "best"), "last": ("start", "last")}
    if "shrunk" in evaluations:
        pairs |= {"table": ("start", "shrunk"), "training": ("shrunk", "last")}
    for name, (first, second) in pairs.items():
        before, after = progress.outcomes[first], progress.outcomes[second]
        asked = np.flatnonzero((before != NOT_ASKED) & (after != NOT_ASKED))
        groups = plan.labelled.groups
        change = paired_change(
            before[asked] == 1, after[asked] == 1, groups.codes[asked] if groups.used else None
        )
        summary["verdict"][name] = {"result": change.verdict, "queries": len(asked), **asdict(change)}
    return summary


def headline_change(summary: Summary) -> dict[str, Any]:
    """What training itself did. Empty without labels."""
    verdict = summary.get("verdict", {})
    return dict(verdict.get("training", verdict.get("last", {})))


def verdict_sentences(summary: Summary) -> list[str]:
    """The verdict first, then what qualifies it."""
    collapse = [f"The teacher ended collapsed ({summary['collapse']})."] if summary["collapse"] else []
    if "knn" not in summary:
        rank = summary["effective_rank"]
        unsure = "The run was too short, or ended too unsettled, to rule out a collapse."
        health = collapse or [
            "No collapse was seen at the end." if summary.get("collapse_checked") else unsure
        ]
        return [
            "Without labels, it is not known whether the features got better.",
            f"{health[0]} The features' effective rank went from {rank['start']:.0f} to {rank['last']:.0f}. "
            "These can show a failure, but not a gain, and nor can the loss.",
            "To find out, label a few hundred images and compare the models with dino knn-eval.",
        ]
    knn, verdict = summary["knn"], summary["verdict"]
    change = headline_change(summary)
    subject = "training took k-NN top-1" if "shrunk" in knn else "k-NN top-1 went"
    sentences = [
        f"{change['result'].capitalize()}: {subject} from {knn.get('shrunk', knn['start']):.1f} to "
        f"{knn['last']:.1f}, {change['points']:+.1f} points (95% interval {change['low']:+.1f} to "
        f"{change['high']:+.1f}, {change['queries']:,} queries)."
    ]
    if "shrunk" in knn:
        sentences.append(
            f"Before any training, shrinking the position table took it from {knn['start']:.1f} to "
            f"{knn['shrunk']:.1f}. Together that is {verdict['last']['points']:+.1f} points."
        )
    if summary["best_step"] == 0:
        sentences.append("Nothing beat step 0, so best.safetensors holds the starting weights.")
    else:
        sentences.append(
            "The best step was picked on these same labels, so its score is a little optimistic."
        )
    return sentences + collapse
