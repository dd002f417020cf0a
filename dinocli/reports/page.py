"""report.html: one file with no script and no request, which is kept up to date through a run."""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli import __version__
from dinocli.data.decode.decoding import BadFiles, DecodeIssues, decode
from dinocli.embedding.embeddings import top_cosines
from dinocli.errors import UserError, counted, duration_in_words, log
from dinocli.evaluation.intervals import interval_in_words
from dinocli.files import write_text
from dinocli.reports.maps import crop_sheet, map_size, patch_features, pca_pictures, shown_bands
from dinocli.reports.sheets import as_picture, data_uri, scaled, template
from dinocli.training.folder import RunFolder
from dinocli.training.listeners import Listener, read_metrics
from dinocli.training.monitor import Evaluation
from dinocli.training.plan import Plan
from dinocli.training.recipe.keys import MODEL_KEYS, from_values, to_yaml
from dinocli.training.verdict import (
    SCORES,
    Progress,
    baseline_of_classes,
    overall_result,
    score_name,
    start_in_words,
    summarise,
    verdict_sentences,
)

Points = Sequence[tuple[float, float]]
MOST_POINTS = 240
_WIDTH = 340
_HEIGHT = 180
_LEFT = 52
_RIGHT = 16
_TOP = 10
_BOTTOM = 24
BOX = {"width": _WIDTH, "height": _HEIGHT, "left": _LEFT, "right": _WIDTH - _RIGHT}


def thinned(points: Points) -> Points:
    """Means of neighbouring points, so that a chart's size does not grow with the run."""
    size = math.ceil(len(points) / MOST_POINTS)
    groups = (points[first : first + size] for first in range(0, len(points), size))
    return [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]


def _ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    rough = max((high - low) / 4, least_step)
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * number for number in range(math.ceil(low / step), math.floor(high / step) + 1)]


def chart(title: str, series: Mapping[str, Points], steps: int) -> dict[str, Any]:
    """The lines and ticks of one figure, in the pixels of its box. An empty line keeps its colour unused."""
    lines = {name: points and thinned(points) for name, points in series.items()}
    values = [y for points in lines.values() for _, y in points]
    margin = max(0.06 * (max(values) - min(values)), 0.002 * abs(max(values))) or 1
    low = min(values) - margin
    high = max(values) + margin

    def across(x: float) -> float:
        return round(_LEFT + x / steps * (_WIDTH - _LEFT - _RIGHT), 1)

    def down(y: float) -> float:
        return round(_TOP + (high - y) / (high - low) * (_HEIGHT - _TOP - _BOTTOM), 1)

    return {
        "title": title,
        "lines": {name: [(across(x), down(y)) for x, y in points] for name, points in lines.items()},
        "x_ticks": [(across(x), x) for x in _ticks(0, steps, 1)],
        "y_ticks": [(down(y), y) for y in _ticks(low, high)],
    }


SKIPPED_SHOWN = 200
_CLASSES_SHOWN = 200
_NOT_CHARTED = {"step", "epoch", "seconds"}
_CHARTS = {
    **{name: {"": key} for key, name in SCORES.items()},
    "Loss": {"": "loss"},
    "DINO loss": {"": "dino"},
    "iBOT loss": {"": "ibot"},
    "KoLeo loss": {"": "koleo"},
    "Teacher's entropy": {"per image": "teacher_entropy", "of the mean": "mean_entropy", "ln K": "ln_k"},
    "Prototypes in use in a batch": {"": "prototypes_used"},
    "Effective rank of the features": {"": "effective_rank"},
    "Gradient norm": {"": "gradient_norm"},
    "Learning rate": {"": "lr"},
    "Weight decay": {"": "weight_decay"},
    "Teacher momentum": {"": "momentum"},
    "Teacher temperature": {"": "teacher_temperature"},
    "Images a second": {"": "images_per_second"},
    "Share of time waiting for data": {"": "data_wait"},
}


def _name(path: str) -> str:
    """The page is passed on, and folders can name users, projects and patients."""
    return os.path.basename(os.path.normpath(path))


def without_folders(recipe: dict[str, Any]) -> dict[str, Any]:
    """A hub id stays whole."""
    paths = {
        key: _name(path)
        for key in ("data.eval", "data.examples", *MODEL_KEYS)
        if os.path.isabs(path := recipe.get(key) or "")
    }
    return recipe | paths | {"data.train": list(map(_name, recipe["data.train"]))}


def read_gallery(folder: RunFolder) -> dict[str, Any]:
    """The pictures and the verdict of the latest evaluation, as `ReportWriter` left them."""
    try:
        return dict(json.loads(folder.gallery.read_bytes()))
    except (OSError, ValueError):
        return {}


class RunState:
    """What a run's folder holds, whether it is finished, running or killed."""

    def __init__(self, folder: RunFolder) -> None:
        record = folder.record() if folder.path.is_dir() else None
        if record is None:
            raise UserError(
                f"{folder.path} is not a run's folder. Give the --out of dino train, such as runs/demo."
            )
        self.rows = read_metrics(folder.metrics)
        self.gallery = read_gallery(folder)
        self.recipe: dict[str, Any] = record["resolved"]
        self.summary = record["summary"]
        self.reached: int = max((row["step"] for row in self.rows), default=0)

    @property
    def latest(self) -> dict[str, Any] | None:
        """The summary at the last evaluation after step 0."""
        return self.summary or (self.gallery.get("summary") if self.gallery.get("step") else None)

    @property
    def in_words(self) -> str:
        steps = self.recipe["train.steps"]
        if self.summary:
            return f"Finished {counted(steps, 'step')} in {duration_in_words(self.summary['seconds'])}"
        return f"Not finished: step {self.reached:,} of {steps:,}"

    def points(self, key: str) -> Points:
        return [(row["step"], row[key]) for row in self.rows if row.get(key) is not None]


def _verdict(summary: dict[str, Any]) -> dict[str, Any]:
    found = {"sentences": verdict_sentences(summary), "result": overall_result(summary)}
    if not (classes := sorted(summary.get("classes", {}).items(), key=lambda item: -abs(item[1]["points"]))):
        return found
    return found | {
        "classes": sorted(classes[:_CLASSES_SHOWN], key=lambda item: -item[1]["points"]),
        "has_more_classes": len(classes) > _CLASSES_SHOWN,
        "score": score_name(summary).removeprefix("m"),
        "baseline": baseline_of_classes(summary),
    }


def _charts(run: RunState) -> list[dict[str, Any]]:
    recipe = run.recipe
    steps = max(recipe["train.steps"], run.reached)

    def points(key: str) -> Points:
        if key == "ln_k":
            return [
                (step, math.log(recipe["head.prototypes"])) for step in (0, steps) if points("mean_entropy")
            ]
        return run.points(key)

    known = _NOT_CHARTED.union(*(keys.values() for keys in _CHARTS.values()))
    others = {key: {"": key} for row in run.rows for key in row if key not in known}
    figures = []
    for title, keys in (_CHARTS | others).items():
        series = {name: points(key) for name, key in keys.items()}
        varies = any(len({value for _, value in line}) > 1 for line in series.values())
        if varies and (title == "Loss" or series != {"": points("loss")}):  # a lone term is the loss again
            figures.append(chart(title, series, steps))
    return figures


def _skipped(reasons: Mapping[str, str], sources: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each file is named within its source, so that the owner can still find it."""
    for path, reason in reasons.items():
        within = (os.path.relpath(path, each) for each in sources if path.startswith(os.path.join(each, "")))
        yield next(within, _name(path)), reason.replace(os.path.join(os.path.dirname(path), ""), "")


def report_page(folder: RunFolder) -> str:
    run = RunState(folder)
    gallery = run.gallery
    recipe = run.recipe
    shared = without_folders(recipe)
    sources = [*recipe["data.train"], *filter(None, map(recipe.get, ("data.eval", "data.examples")))]
    return template("report.html.jinja", file_name=_name, interval=interval_in_words).render(
        _verdict(run.latest) if run.latest else {},
        name=folder.path.resolve().name,
        state=run.in_words,
        start=start_in_words(shared),
        version=__version__,
        so_far=not run.summary and gallery.get("step"),
        box=BOX,
        charts=_charts(run),
        moments=[gallery[name] for name in ("start", "now") if name in gallery],
        crops=gallery.get("crops"),
        skipped=list(_skipped(gallery.get("skipped", {}), sources)),
        skipped_count=gallery.get("skipped_count", 0),
        recipe=to_yaml(from_values(shared)),
    )


def write_report(folder: RunFolder) -> None:
    write_text(folder.report, report_page(folder))


_IMAGES = 6
_NEIGHBOURS = 4
_THUMBNAIL = 160
_WIDEST_SHEET = 1600


class ReportWriter(Listener):
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._has_warned = False

    def started(self, plan: Plan, step: int) -> None:
        self._plan = plan
        self._gallery = read_gallery(self._folder)

    def evaluated(self, evaluation: Evaluation, progress: Progress) -> None:
        self._try(lambda: self._draw(evaluation, progress.step))
        self._try(lambda: self._write(progress))

    def finished(self) -> None:
        self._try(lambda: write_report(self._folder))

    def _try(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:  # whatever it was, the run matters more than its report
            if not self._has_warned:
                log.warning(
                    f"The report could not be drawn ({type(error).__name__}: {error}). Training goes on."
                )
            self._has_warned = True

    def _write(self, progress: Progress) -> None:
        self._gallery |= {
            "step": progress.step,
            "summary": summarise(self._plan, progress, 0),
            "skipped": dict(islice(progress.unreadable.items(), SKIPPED_SHOWN)),
            "skipped_count": len(progress.unreadable),
        }
        write_text(self._folder.gallery, json.dumps(self._gallery))
        write_report(self._folder)

    def _draw(self, evaluation: Evaluation, step: int) -> None:
        plan = self._plan
        embedder = evaluation.embedder
        sample = evaluation.sample
        bands = shown_bands(plan.recipe.data)

        def read(row: int) -> Tensor:
            image = decode(sample, row, plan.decoding, max(map_size(embedder), _THUMBNAIL), DecodeIssues())
            return torch.zeros(1, 1, plan.model.arch.channels, dtype=torch.uint8) if image is None else image

        def thumbnail(row: int) -> dict[str, Any]:
            return {
                "path": sample.name(row),
                "uri": data_uri(scaled(as_picture(read(row), bands), _THUMBNAIL)),
            }

        chosen = np.unique(np.linspace(0, len(sample) - 1, _IMAGES).astype(int)).tolist()
        maps = pca_pictures([patch_features(embedder, read(row), map_size(embedder)) for row in chosen])
        vectors = F.normalize(torch.from_numpy(evaluation.sample_vectors), dim=-1)
        itself = torch.tensor(chosen), torch.arange(len(sample))
        nearest = top_cosines(vectors[chosen], vectors, min(_NEIGHBOURS, len(sample) - 1), [itself])[
            1
        ].tolist()
        self._gallery["now" if step else "start"] = {
            "step": step,
            "images": list(map(thumbnail, chosen)),
            "maps": [
                {
                    "path": sample.name(row),
                    "uri": data_uri(picture, "PNG"),
                    "aspect": picture.width / picture.height,
                }
                for row, picture in zip(chosen, maps, strict=True)
            ],
            "neighbours": [list(map(thumbnail, rows)) for rows in nearest],
        }
        if "crops" not in self._gallery:
            sheet = crop_sheet(plan, 4, BadFiles(len(plan.images), plan.decoding, silent=True))
            self._gallery["crops"] = data_uri(scaled(sheet, min(max(sheet.size), _WIDEST_SHEET)))
