"""One page that compares runs: their verdicts, the settings in which they differ, and their curves."""

import os
from collections.abc import Sequence
from typing import Any

from dinocli import __version__
from dinocli.errors import UserError, shown
from dinocli.reports.page import BOX, RunState, chart, without_folders
from dinocli.reports.sheets import template
from dinocli.training.folder import RunFolder
from dinocli.training.verdict import SCORES, verdict_sentences

_MOST_RUNS = 8  # that colours can tell apart
_CHARTS = SCORES | {
    "loss": "Loss",
    "effective_rank": "Effective rank of the features",
    "lr": "Learning rate",
    "images_per_second": "Images a second",
}
# These decide which images are scored, and how.
_SCORING_KEYS = (
    "data.eval",
    "data.label_column",
    "data.group_column",
    "data.split_column",
    "eval.max_images",
)


def _names(folders: Sequence[RunFolder]) -> list[str]:
    """Each folder's own name, with as little of its path as tells it from the others."""
    paths = [folder.path.resolve() for folder in folders]
    if len(set(paths)) < len(paths):
        raise UserError("A run is given twice. Give each once.")
    if len({path.name for path in paths}) == len(paths):
        return [path.name for path in paths]
    return [os.path.relpath(path, os.path.commonpath([each.parent for each in paths])) for path in paths]


def _differences(runs: Sequence[RunState]) -> dict[str, list[str]]:
    """Paths are compared whole, and shown by their last names."""
    shared = [without_folders(run.recipe) for run in runs]
    keys = dict.fromkeys(key for run in runs for key in run.recipe)
    return {
        key: [shown(recipe[key]) if key in recipe else "" for recipe in shared]
        for key in keys
        if len({shown(run.recipe[key]) for run in runs if key in run.recipe}) > 1
    }


def _charts(runs: dict[str, RunState]) -> list[dict[str, Any]]:
    steps = max(max(run.recipe["train.steps"], run.reached) for run in runs.values())
    figures = []
    for key, title in _CHARTS.items():
        series = {name: run.points(key) for name, run in runs.items()}
        if any(series.values()):
            figures.append(chart(title, series, steps))
    return figures


def comparison_page(folders: Sequence[RunFolder]) -> str:
    if len(folders) > _MOST_RUNS:
        raise UserError(f"A page compares up to {_MOST_RUNS} runs, and {len(folders)} were given.")
    runs = dict(zip(_names(folders), map(RunState, folders), strict=True))
    scored = [run for run in runs.values() if run.recipe.get("data.eval")]
    return template("comparison.html.jinja").render(
        runs=runs,
        verdicts={name: verdict_sentences(run.latest)[0] for name, run in runs.items() if run.latest},
        unlike=[key for key in _SCORING_KEYS if key in _differences(scored)],
        differences=_differences(list(runs.values())),
        charts=_charts(runs),
        box=BOX,
        version=__version__,
    )
