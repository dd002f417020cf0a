"""An evaluation's result as tables."""

from typing import Any

from rich.table import Table
from rich.text import Text

from dinocli.cli.console import VERDICT_COLOURS, out, printable
from dinocli.errors import counted

_SHOWN, _MASK_CLASSES_SHOWN = 5, 30
_FIGURES = {"top1": "Top-1", "top5": "Top-5", "mean_class_accuracy": "Class mean", "miou": "mIoU"}
Entry = dict[str, Any]


def _table(names: list[str], figures: list[str]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in names:
        table.add_column(heading, overflow="fold")
    for heading in figures:
        table.add_column(printable(heading), justify="right", overflow="fold")
    return table


def _scores(models: list[Entry], setting: str) -> Table:
    shown = {key: name for key, name in _FIGURES.items() if key in models[0]["results"][0]}
    table = _table(["Model"], ["Size", setting, *shown.values()])
    for entry in models:
        height, width = entry["size"] or ("", "")
        about = [printable(entry["model"]), str(height) if height == width else f"{height}×{width}"]
        for result in entry["results"]:
            first, *rest = ("–" if result[key] is None else f"{result[key]:.2f}" for key in shown)
            table.add_row(*about, f"{result[setting]:g}", Text(first, "bold"), *rest)
            about = ["", ""]
    return table


def _weakest(models: list[Entry]) -> Table:
    has_masks = "miou" in models[0]["results"][0]
    figures = [entry["model"] for entry in models] if len(models) > 1 else ["IoU" if has_masks else "Top-1"]
    table = _table(["Weakest classes"], figures)
    classes = sorted(
        models[0]["per_class"], key=lambda name: min(entry["per_class"].get(name, 0) for entry in models)
    )
    for name in classes[: _MASK_CLASSES_SHOWN if has_masks else _SHOWN]:
        table.add_row(printable(name), *(f"{entry['per_class'].get(name, 0):.1f}" for entry in models))
    return table


def _confusions(models: list[Entry]) -> Table:
    several = len(models) > 1
    table = _table(["Model"] * several + ["Commonest confusions", "Taken for"], ["Queries"])
    for entry in models:
        for index, pair in enumerate(entry.get("confusions", [])[: 3 if several else _SHOWN]):
            owner = ["" if index else printable(entry["model"])] * several
            table.add_row(
                *owner, printable(pair["label"]), printable(pair["predicted"]), f"{pair['count']:,}"
            )
    return table


def show_scores(result: dict[str, Any], setting: str) -> None:
    from dinocli.evaluation.intervals import interval_in_words

    models = result["models"]
    counts = f"{counted(result['queries'], 'query', 'queries')}, {counted(result['references'], 'reference')}"
    grouped = "; no votes within a group" if result.get("groups") else ""
    out.print(f"{counts}, {counted(result['classes'], 'class', 'classes')} ({result['protocol']}{grouped})")
    out.print("", _scores(models, setting))
    for entry in models:
        if change := entry.get("versus_first"):
            line = Text.assemble(
                printable(f"{entry['model']} against {models[0]['model']}: "),
                (change["result"], VERDICT_COLOURS[change["result"]]),
                f", {change['points']:+.1f} points ({interval_in_words(change, '95% interval ')})",
            )
            out.print(*[""] * (entry is models[1]), line, sep="\n", soft_wrap=True)
    for table in (_weakest(models), _confusions(models)):
        if table.row_count:
            out.print("", table)
