"""A run's summary in words, for the terminal and the report alike."""

from collections.abc import Mapping
from typing import Any

from dinocli import units
from dinocli.analysis.change import interval_in_words
from dinocli.errors import counted, some
from dinocli.plan.plan import Plan
from dinocli.run.progress import SCORES, Progress
from dinocli.run.summary import Summary, compare, summarise

_CLASSES_NAMED = 3
_NOT_KNOWN = "Without labels, it is not known whether the features got better."


def _change(change: dict[str, Any]) -> str:
    return f"{change['points']:+.1f} points, {interval_in_words(change, '95% interval ')}"


def score_name(summary: Summary) -> str:
    return SCORES[summary.get("score", "knn_top1")]


def _short_name(summary: Summary) -> str:
    return score_name(summary).removesuffix(" top-1")


def overall_result(summary: Summary) -> str:
    """Empty without labels."""
    if versus := summary.get("versus_start") or summary.get("versus_teacher"):
        return str(versus["result"] or "")
    verdict = summary.get("verdict", {})
    return str(verdict.get("training", verdict.get("last", {})).get("result", ""))


def _without_labels(summary: Summary) -> list[str]:
    rank = summary["effective_rank"]
    health = ""
    if summary.get("collapse_checked") is not None and not summary["collapse"]:
        unsure = "The run was too short, or ended too unsettled, to rule out a collapse. "
        health = "No collapse was seen at the end. " if summary["collapse_checked"] else unsure
    return [
        _NOT_KNOWN,
        f"{health}The features' effective rank went from {rank['start']:.0f} to {rank['last']:.0f}. "
        "That can show a failure, but not a gain, and nor can the loss.",
        "To find out, sort about a hundred images into a folder for each class, and compare the models "
        "on them with dino knn-eval. A hundred can show a change of about ten points.",
    ]


def _against(other: str, versus: dict[str, Any], score: str) -> str:
    scores = [
        f"{name} {change['before']:.1f} to {change['after']:.1f} ({_change(change)})"
        for name, change in ((score, versus["knn"]), ("linear probe", versus["linear"]))
        if change
    ]
    opening = {"better": "Better than", "worse": "Worse than", "mixed": "Mixed, against"}.get(
        versus["result"], "No clear change from"
    )
    return f"{opening} {other}: {'; '.join(scores)}."


def _against_the_teacher(versus: dict[str, Any], score: str) -> list[str]:
    theirs, ours = (versus[name]["images_per_second"] for name in ("teacher", "student"))
    theirs_holds, ours_holds = (units.millions(versus[name]["parameters"]) for name in ("teacher", "student"))
    scores = "Without labels, it is not known how much of its teacher's score the student kept."
    return [
        _against("its teacher", versus, score) if versus["knn"] else scores,
        f"The student is {ours / theirs:.1f} times as fast: {ours:,.1f} images/s here against {theirs:,.1f}, "
        f"without reading files. It has {ours_holds} parameters against {theirs_holds}.",
    ]


def _against_the_start(versus: dict[str, Any], score: str) -> list[str]:
    sentences = [_against(f"the starting model as it is, at {versus['start_size']} px", versus, score)]
    if versus["size"] != versus["start_size"]:
        ratio, way = max((versus["cheaper_by"], "cheaper"), (1 / versus["cheaper_by"], "dearer"))
        sentences.append(f"At {versus['size']} px, this model is {ratio:.1f} times {way} to run.")
    return sentences


def _against_pixels(summary: Summary) -> list[str]:
    if not (change := summary.get("versus_pixels")):
        return []
    return [_against("raw pixels", {"result": change["result"], "knn": change, "linear": None}, "k-NN")]


def baseline_of_classes(summary: Summary) -> str:
    if "versus_teacher" in summary:
        return "the teacher"
    return "the starting model as it is" if "versus_start" in summary else "step 0"


def _classes(summary: Summary) -> list[str]:
    classes = summary.get("classes", {})
    ordered = sorted(classes, key=lambda name: -abs(classes[name]["points"]))
    sentences, baseline = [], baseline_of_classes(summary)
    for result, verb in (("better", "Gained"), ("worse", "Lost")):
        names = [
            f"{name} ({classes[name]['points']:+.0f})"
            for name in ordered
            if classes[name]["result"] == result
        ]
        if names:
            score = _short_name(summary).removeprefix("m")
            sentences.append(f"{verb} in {score}: {some(names, _CLASSES_NAMED)}, against {baseline}.")
    if "largest_class" in summary:
        sentences.append(f"Always naming the largest class would score {summary['largest_class']:.1f}.")
    return [" ".join(sentences)] if sentences else []


def _training(summary: Summary) -> list[str]:
    knn, verdict = summary["knn"], summary["verdict"]
    change, before = verdict.get("training", verdict["last"]), knn.get("shrunk", knn["start"])
    sentence = (
        f"{change['result'].capitalize()}: training took {score_name(summary)} from {before:.1f} "
        f"to {knn['last']:.1f} ({_change(change)}, {change['queries']:,} queries)."
    )
    if "shrunk" in knn:
        sentence += (
            f" Before that, shrinking the position table took it from {knn['start']:.1f} to {before:.1f}."
        )
    return [sentence]


def _trained_on(summary: Summary) -> list[str]:
    if not (count := summary.get("trained_on")):
        return []
    return [
        f"{counted(count, 'scored image was', 'scored images were')} also trained on, without labels, so new "
        "images may score lower."
    ]


def _which_file(summary: Summary) -> str:
    if summary["best_step"] == summary["steps"]:
        return "The run's folder stands for best.safetensors, which is the same as last.safetensors."
    if summary["best_step"] == 0:
        size = f" at {summary['best_size']} px" if "best_size" in summary else ""  # older runs lack it
        holds = f"which holds the starting weights{size}, because nothing beat them"
    else:
        holds = f"from step {summary['best_step']:,}, picked on these labels, so it scores a little high"
    return f"The verdict is on last.safetensors. The run's folder stands for best.safetensors, {holds}."


def verdict_sentences(summary: Summary) -> list[str]:
    """The verdict first, then what qualifies it."""
    collapse = [f"The model ended collapsed ({summary['collapse']})."] if summary["collapse"] else []
    versus = (
        _against_the_teacher(summary["versus_teacher"], _short_name(summary))
        if "versus_teacher" in summary
        else []
    )
    if "knn" not in summary:
        unknown, *advice = _without_labels(summary)
        return [*(versus or [unknown]), *advice, *collapse, "The run's folder stands for last.safetensors."]
    versus = (
        _against_the_start(summary["versus_start"], _short_name(summary))
        if "versus_start" in summary
        else versus
    )
    return [
        *versus,
        *_training(summary),
        *_trained_on(summary),
        *_against_pixels(summary),
        *_classes(summary),
        *collapse,
        _which_file(summary),
    ]


def stored_verdict(plan: Plan, progress: Progress, name: str) -> dict[str, Any]:
    """What travels with the weights of `best` or `last`. It has no timings, so that a run repeats."""
    if plan.labelled is None:
        return {"result": None, "text": _NOT_KNOWN}
    summary = summarise(plan, progress, 0)
    if name == "best" and not summary["best_step"]:
        return {"result": None, "text": "These are the starting weights. No step of training scored higher."}
    is_last = name == "last" or summary["best_step"] == plan.steps
    first, other = ("own", "its teacher") if "versus_teacher" in summary else ("start", "step 0")
    if "versus_start" in summary:
        first, other = "own", f"the starting model as it is, at {summary['versus_start']['start_size']} px"
    change = compare(plan.labelled, progress, first, "last" if is_last else "best")
    sentences = [
        _against(other, change, _short_name(summary)),
        f"It was scored on {counted(change['knn']['queries'], 'image')}.",
        *([] if is_last else ["This step was picked on their labels, so it scores a little high."]),
        *_trained_on(summary),
    ]
    return change | {"trained_on": summary["trained_on"], "text": " ".join(sentences)}


def start_in_words(recipe: Mapping[str, Any]) -> str:
    """`recipe` is by dotted keys."""
    teacher = recipe.get("method") == "distill" and recipe["distill.teacher"]
    if teacher and not recipe["model.init"] and not recipe["model.arch"].startswith("timm/"):
        return f"part of its teacher, {teacher}"
    return (recipe["model.init"] or "scratch") + (f", taught by {teacher}" if teacher else "")
