"""report.html: one file, with no script and no request, built from what a run's folder holds."""

import json
import math
import os
import re
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from dinocli import __version__, units
from dinocli.analysis.change import interval_in_words
from dinocli.errors import UserError, counted
from dinocli.files import read_text, write_text
from dinocli.pictures.charts import chart
from dinocli.recipe.keys import MODEL_KEYS, from_values, to_yaml
from dinocli.run.folder import RunFolder
from dinocli.run.listeners import Row, read_metrics
from dinocli.run.progress import SCORES
from dinocli.run.verdict import (
    baseline_of_classes,
    overall_result,
    score_name,
    start_in_words,
    verdict_sentences,
)

SKIPPED_SHOWN, _CLASSES_SHOWN = 200, 200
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


def _text(value: object) -> str:
    return escape(
        re.sub(r"[\x00-\x09\x0b-\x1f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], str(value))
    )


def _name(path: str) -> str:
    """The page is passed on, and folders can name users, projects and patients."""
    return os.path.basename(os.path.normpath(path))


def _without_folders(recipe: dict[str, Any]) -> dict[str, Any]:
    """A hub id stays whole."""
    paths = {
        key: _name(path) for key in ("data.eval", *MODEL_KEYS) if os.path.isabs(path := recipe.get(key) or "")
    }
    return recipe | paths | {"data.train": list(map(_name, recipe["data.train"]))}


def read_gallery(folder: RunFolder) -> dict[str, Any]:
    """The pictures and the verdict of the latest evaluation, as `ReportWriter` left them."""
    try:
        return dict(json.loads(folder.gallery.read_bytes()))
    except (OSError, ValueError):
        return {}


def _verdict(summary: dict[str, Any] | None, finished: bool, step: int) -> str:
    if summary is None or not step:
        return '<div class="verdict"><p><b>No verdict yet: only step 0 has been evaluated.</b></p></div>'
    verdict, *remarks = verdict_sentences(summary)
    tone = overall_result(summary).replace(" ", "-")
    when = "" if finished else f"So far, at step {step:,}. "
    words = f"<p><b>{when}{_text(verdict)}</b></p>" + "".join(f"<p>{_text(remark)}</p>" for remark in remarks)
    return f'<div class="verdict {_text(tone)}">{words}</div>'


def _classes(summary: dict[str, Any]) -> str:
    classes = sorted(summary.get("classes", {}).items(), key=lambda item: -abs(item[1]["points"]))
    if not classes:
        return ""
    rows = "".join(
        f'<tr class="{_text(each["result"].replace(" ", "-"))}"><td>{_text(name)}</td>'
        f"<td>{each['queries']:,}</td>"
        f"<td>{each['before']:.1f}</td><td>{each['after']:.1f}</td><td>{each['points']:+.1f}</td>"
        f"<td>{interval_in_words(each)}</td></tr>"
        for name, each in sorted(classes[:_CLASSES_SHOWN], key=lambda item: -item[1]["points"])
    )
    before = baseline_of_classes(summary)
    score = score_name(summary).removeprefix("m")
    most = f" These {_CLASSES_SHOWN} changed most." if len(classes) > _CLASSES_SHOWN else ""
    headings = "".join(
        f"<th>{word}</th>" for word in ("Class", "Queries", "Before", "After", "Change", "95% interval")
    )
    return (
        f'<h2>Classes</h2><p class="soft">{score} of {before}, and of the last weights. '
        f"A clear change is in colour.{most}</p><table><tr>{headings}</tr>{rows}</table>"
    )


def _charts(rows: Sequence[Row], recipe: dict[str, Any]) -> str:
    steps = max(recipe["train.steps"], max((row["step"] for row in rows), default=0))

    def points(key: str) -> list[tuple[float, float]]:
        if key == "ln_k":
            return [
                (step, math.log(recipe["head.prototypes"])) for step in (0, steps) if points("mean_entropy")
            ]
        return [(row["step"], row[key]) for row in rows if row.get(key) is not None]

    known = _NOT_CHARTED.union(*(keys.values() for keys in _CHARTS.values()))
    others = {key: {"": key} for row in rows for key in row if key not in known}
    figures = []
    for title, keys in (_CHARTS | others).items():
        series = {name: points(key) for name, key in keys.items()}
        varies = any(len({value for _, value in line}) > 1 for line in series.values())
        if varies and (title == "Loss" or series != {"": points("loss")}):  # a lone term is the loss again
            figures.append(chart(title, series, steps))
    return f'<h2>Curves</h2><p class="soft">By step.</p><div class="charts">{"".join(figures)}</div>'


def _image(picture: dict[str, Any], style: str = "") -> str:
    name = _text(_name(picture["path"]))
    return f'<img src="{_text(picture["uri"])}" alt="{name}" title="{name}"{style}>'


def _strip(cells: Sequence[str]) -> str:
    return f'<div class="strip" style="--cells:{len(cells)}">{"".join(cells)}</div>'


def _features(gallery: dict[str, Any]) -> str:
    moments = [gallery[name] for name in ("start", "now") if name in gallery]
    if not moments:
        return ""
    originals, names = moments[0]["images"], [f"<span>step {moment['step']:,}</span>" for moment in moments]
    maps = _strip(["<span>image</span>", *map(_image, originals)])
    for name, moment in zip(names, moments, strict=True):
        maps += _strip(
            [
                name,
                *(
                    _image(each, f' class="map" style="aspect-ratio:{float(each["aspect"])}"')
                    for each in moment["maps"]
                ),
            ]
        )
    neighbours = "".join(
        "<div>"
        + "".join(
            _strip([name, _image(original), "<span>→</span>", *map(_image, moment["neighbours"][index])])
            for name, moment in zip(names, moments, strict=True)
        )
        + "</div>"
        for index, original in enumerate(originals)
    )
    return (
        '<h2>Patch features</h2><p class="soft">The first three principal components as colour. '
        f"Each row has its own PCA, so compare shapes between rows, and colours within one.</p>{maps}"
        "<h2>Nearest neighbours, before and after</h2>"
        '<p class="soft">Among a fixed sample of the training images, nearest first.</p>'
        f'<div class="pairs">{neighbours}</div>'
    )


def _skipped(gallery: dict[str, Any], sources: Sequence[str]) -> str:
    count, reasons = gallery.get("skipped_count", 0), gallery.get("skipped", {})
    if not count:
        return "<h2>Skipped files</h2><p>None.</p>"
    items = ""
    for path, reason in reasons.items():
        # Within its source, so that the owner can still find it.
        within = (os.path.relpath(path, each) for each in sources if path.startswith(os.path.join(each, "")))
        name, folder = next(within, _name(path)), os.path.join(os.path.dirname(path), "")
        items += f"<li><code>{_text(name)}</code>: {_text(reason.replace(folder, ''))}</li>"
    more = f"<li>and {count - len(reasons):,} more</li>" if count > len(reasons) else ""
    return f"<h2>Skipped files</h2><p>{counted(count, 'image')} could not be read.</p><ul>{items}{more}</ul>"


def report_page(folder: RunFolder) -> str:
    record = folder.record() if folder.path.is_dir() else None
    if record is None:
        raise UserError(
            f"{folder.path} is not a run's folder. Give the --out of dino train, such as runs/demo."
        )
    rows, gallery, recipe, summary = (
        read_metrics(folder.metrics),
        read_gallery(folder),
        record["resolved"],
        record["summary"],
    )
    steps, reached = recipe["train.steps"], max((row["step"] for row in rows), default=0)
    state = (
        f"Finished {counted(steps, 'step')} in {units.duration(summary['seconds'])}"
        if summary
        else f"Not finished: step {reached:,} of {steps:,}"
    )
    crops = (
        '<h2>What the student sees</h2><p class="soft">Masked patches are grey.</p>'
        f'<img class="sheet" alt="Images and their crops" src="{_text(gallery["crops"])}">'
        if "crops" in gallery
        else ""
    )
    latest, evaluated = summary or gallery.get("summary"), steps if summary else gallery.get("step", 0)
    shared, sources = _without_folders(recipe), [*recipe["data.train"], *filter(None, [recipe["data.eval"]])]
    name = _text(folder.path.resolve().name)
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,"><title>{name}: dino report</title>
<style>{read_text(Path(__file__).with_name("report.css"))}</style>
<h1>{name}</h1>
<p class="soft">{state}. Started from {_text(start_in_words(shared))}. dino {__version__}.</p>
{_verdict(latest, bool(summary), evaluated)}
{_classes(latest) if latest and evaluated else ""}
{_charts(rows, recipe)}
{_features(gallery)}
{crops}
{_skipped(gallery, sources)}
<h2>Recipe</h2><details><summary>Every value, with paths cut to their last names</summary>
<pre>{_text(to_yaml(from_values(shared)))}</pre></details>
</html>
"""


def write_report(folder: RunFolder) -> None:
    write_text(folder.report, report_page(folder))
