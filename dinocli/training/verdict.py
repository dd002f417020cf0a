"""A run's scores so far, their summary, and the verdict in words."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from dinocli import distributed
from dinocli.data.annotations.mask_layouts import sides_of
from dinocli.data.image_set import ImageSet
from dinocli.errors import abbreviate, counted, millions
from dinocli.evaluation.intervals import independent_units, interval_in_words, paired_change
from dinocli.evaluation.iou import miou_change
from dinocli.evaluation.scores import largest_class, percent
from dinocli.training.methods import POLICIES
from dinocli.training.plan import MASK_SIZE, Plan
from dinocli.weights.native import BEST, LAST

# For each labelled image: 1 right, 0 wrong, or NOT_ASKED. For numbers, its share of R², or NaN if it was
# not asked. For masks, each query's overlaps.
Outcomes = npt.NDArray[Any]
# An evaluation has one of these scores, or without labels none.
SCORES = {"knn_top1": "k-NN top-1", "knn_r2": "k-NN R²", "miou": "mIoU"}
NOT_ASKED = -1
COPIES = "copies"
CHECKS_IN_A_ROW = 5  # that make a collapse; a guess, so that one odd batch does not


def score_in(figures: Mapping[str, float]) -> float:
    return next((figures[key] for key in SCORES if key in figures), -math.inf)


def _is_asked(outcomes: Outcomes) -> npt.NDArray[np.bool_]:
    return np.asarray(~np.isnan(outcomes) if outcomes.dtype.kind == "f" else outcomes != NOT_ASKED)


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    steady_steps: int = 0
    steady_seconds: float = 0.0
    skipped_steps: int = 0
    backbone_steps: int = 0  # those that changed it
    collapse: str | None = None
    collapse_checks: int = 0
    collapse_streak: int = 0
    course: list[tuple[int, int]] = field(default_factory=list)  # only while the clock decides the length
    durations: dict[str, float] = field(default_factory=dict)  # of the latest evaluation, probe and save
    costs: dict[str, dict[str, float]] = field(default_factory=dict)  # of a "teacher" and its "student"
    unreadable: dict[str, str] = field(default_factory=dict)
    # Each by "start" and "last", and with labels by "best" and the plan's other baselines. The linear
    # probe's outcomes have ".linear" after the name. COPIES has a code for each labelled image, which its
    # copies share, or -1.
    evaluations: dict[str, dict[str, float]] = field(default_factory=dict)
    outcomes: dict[str, Outcomes] = field(default_factory=dict)

    @property
    def is_evaluated(self) -> bool:
        return self.evaluations.get("last", {}).get("step") == self.step

    @property
    def collapse_checked(self) -> bool:
        """Whether there is an answer: a collapse, or enough checks with a healthy last one."""
        return bool(self.collapse) or (self.collapse_checks >= CHECKS_IN_A_ROW and not self.collapse_streak)

    def keep(self, name: str, figures: Mapping[str, float], outcomes: Outcomes | None) -> None:
        self.evaluations[name] = {"step": self.step, **figures}
        if outcomes is not None:
            self.outcomes[name] = outcomes

    def record(self, figures: dict[str, float], outcomes: Outcomes | None) -> bool:
        """Returns whether it is the best so far."""
        is_best = score_in(figures) > score_in(self.evaluations.get("best", {}))
        for name, applies in (("start", self.step == 0), ("best", is_best), ("last", True)):
            if applies:
                self.keep(name, figures, outcomes)
        return is_best


Summary = dict[str, Any]


def _compared(
    labelled: ImageSet, outcomes: dict[str, Outcomes], first: str, second: str, label: int | None = None
) -> dict[str, Any]:
    """Compare two models over the queries that both were asked, or over those of one class."""
    before = outcomes[first]
    after = outcomes[second]
    if before.ndim > 1:
        classes = slice(None) if label is None else slice(label, label + 1)
        return miou_change(*(each[..., classes].astype(np.int64) for each in (before, after)))
    is_asked = _is_asked(before) & _is_asked(after)
    asked = np.flatnonzero(is_asked if label is None else is_asked & (labelled.labels.codes == label))
    before, after = (each[asked] if each.dtype.kind == "f" else each[asked] == 1 for each in (before, after))
    copies = outcomes.get(COPIES, np.full(len(labelled), -1))
    units = independent_units(labelled.groups.codes[asked], copies[asked].astype(np.int64))
    change = paired_change(before, after, units)
    scores = {"before": percent(before), "after": percent(after)}
    return {"result": change.verdict, "queries": len(asked), **asdict(change), **scores}


def compare(
    labelled: ImageSet, progress: Progress, first: str = "own", second: str = "last"
) -> dict[str, Any]:
    """Compare two models by k-NN, and by the probe where both had one."""
    outcomes = progress.outcomes
    knn = _compared(labelled, outcomes, first, second)
    linear = None
    if {f"{first}.linear", f"{second}.linear"} <= outcomes.keys():
        linear = _compared(labelled, outcomes, f"{first}.linear", f"{second}.linear")
    clear = {change["result"] for change in (knn, linear) if change} - {"no clear change"}
    result = "mixed" if len(clear) > 1 else next(iter(clear), "no clear change")
    return {"result": result, "knn": knn, "linear": linear}


def _sizes(plan: Plan, progress: Progress) -> dict[str, Any]:
    size = plan.preprocessing.size
    start_size = int(progress.evaluations["own"]["size"])
    if plan.scores_masks:
        size = start_size = MASK_SIZE
    cheaper_by = plan.model.arch.forward_flops(start_size) / plan.model.arch.forward_flops(size)
    return {"size": size, "start_size": start_size, "cheaper_by": cheaper_by}


def summarise(plan: Plan, progress: Progress, images_per_second: float) -> Summary:
    evaluations = progress.evaluations
    outcomes = progress.outcomes
    labelled = plan.labelled
    summary: Summary = {
        "steps": progress.step,
        "ranks": distributed.world_size(),
        "images_per_second": images_per_second,
        "seconds": progress.seconds,
        "skipped_files": len(progress.unreadable),
        "skipped_steps": progress.skipped_steps,
        "collapse": progress.collapse,
        "collapse_checked": progress.collapse_checked if plan.method.bounds() else None,
        "effective_rank": {name: evaluations[name]["effective_rank"] for name in ("start", "last")},
        "stands_for": LAST if labelled is None else BEST,
    }
    if plan.examples:
        summary["examples"] = len(plan.examples)
    if progress.costs:
        scores = compare(labelled, progress) if labelled else dict.fromkeys(("result", "knn", "linear"))
        summary["versus_teacher"] = scores | progress.costs
    if labelled is None:
        return summary
    names = [name for name in ("start", "shrunk", "best", "last") if name in evaluations]
    summary["score"] = plan.score
    summary["knn"] = {name: score_in(evaluations[name]) for name in names}
    summary["best_step"] = evaluations["best"]["step"]
    summary["best_size"] = int(evaluations["best"].get("size", plan.preprocessing.size))
    is_asked = _is_asked(outcomes["last"]) if outcomes["last"].ndim == 1 else sides_of(labelled)[1]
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
    if plan.scores_numbers:
        return summary
    baseline = "own" if "own" in outcomes else "start"
    before = outcomes[baseline]
    after = outcomes["last"]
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


_CLASSES_NAMED = 3
_NOT_KNOWN = "Without labels, it is not known whether the features got better."
_NOT_SCORED = "To measure its accuracy, give dino predict examples that it was not trained on."


def _change(change: dict[str, Any]) -> str:
    return f"{change['points']:+.1f} points, {interval_in_words(change, '95% interval ')}"


def score_name(summary: Summary) -> str:
    return SCORES[summary.get("score", "knn_top1")]


def _short_name(summary: Summary) -> str:
    return score_name(summary).removesuffix(" top-1")


def overall_result(summary: Summary) -> str:
    """The run's result in a word, which is empty without labels."""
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
    if "examples" in summary:
        return [f"It learned from the labels of {counted(summary['examples'], 'example')}. {_NOT_SCORED}"]
    return [
        _NOT_KNOWN,
        f"{health}The features' effective rank went from {rank['start']:.0f} to {rank['last']:.0f}. "
        "A steep fall would be a failure. Neither that figure nor the loss can show a gain.",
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
    theirs_holds, ours_holds = (millions(versus[name]["parameters"]) for name in ("teacher", "student"))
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
    sentences = []
    baseline = baseline_of_classes(summary)
    for result, verb in (("better", "Gained"), ("worse", "Lost")):
        names = [
            f"{name} ({classes[name]['points']:+.0f})"
            for name in ordered
            if classes[name]["result"] == result
        ]
        if names:
            score = _short_name(summary).removeprefix("m")
            sentences.append(f"{verb} in {score}: {abbreviate(names, _CLASSES_NAMED)}, against {baseline}.")
    if "largest_class" in summary:
        sentences.append(f"Always naming the largest class would score {summary['largest_class']:.1f}.")
    return [" ".join(sentences)] if sentences else []


def _training(summary: Summary) -> list[str]:
    knn = summary["knn"]
    verdict = summary["verdict"]
    change = verdict.get("training", verdict["last"])
    before = knn.get("shrunk", knn["start"])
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
        return "Other commands will use best.safetensors, which is the same as last.safetensors."
    if summary["best_step"] == 0:
        size = f" at {summary['best_size']} px" if "best_size" in summary else ""  # older runs lack it
        origin_of_best = f"which holds the starting weights{size}, because nothing beat them"
    else:
        origin_of_best = (
            f"from step {summary['best_step']:,}, picked on these labels, so it scores a little high"
        )
    return f"The verdict is on last.safetensors. Other commands will use best.safetensors, {origin_of_best}."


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
        return [*(versus or [unknown]), *advice, *collapse, "Other commands will use last.safetensors."]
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
        return {"result": None, "text": _NOT_SCORED if plan.examples else _NOT_KNOWN}
    summary = summarise(plan, progress, 0)
    if name == "best" and not summary["best_step"]:
        return {"result": None, "text": "These are the starting weights. No step of training scored higher."}
    is_last = name == "last" or summary["best_step"] == plan.steps
    first, other = ("own", "its teacher") if "versus_teacher" in summary else ("start", "step 0")
    if "versus_start" in summary:
        first = "own"
        other = f"the starting model as it is, at {summary['versus_start']['start_size']} px"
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
    teacher = "method" in recipe and POLICIES[recipe["method"]].distills and recipe["distill.teacher"]
    if teacher and not recipe["model.init"] and not recipe["model.arch"].startswith("timm/"):
        return f"part of its teacher, {teacher}"
    return (recipe["model.init"] or "scratch") + (f", taught by {teacher}" if teacher else "")
