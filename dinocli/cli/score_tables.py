"""An evaluation's result as tables."""

from typing import Any

from rich.table import Table
from rich.text import Text

from dinocli.cli.console import VERDICT_COLOURS, out, printable
from dinocli.errors import counted

_SHOWN = 5
Entry = dict[str, Any]


def _table(names: list[str], figures: list[str]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in names:
        table.add_column(heading, overflow="fold")
    for heading in figures:
        table.add_column(printable(heading), justify="right", overflow="fold")
    return table


def _scores(models: list[Entry], setting: str) -> Table:
    table = _table(["Model"], ["Size", setting, "Top-1", "Top-5", "Class mean"])
    for entry in models:
        height, width = entry["size"] or ("", "")
        about = [printable(entry["model"]), str(height) if height == width else f"{height}×{width}"]
        for result in entry["results"]:
            top5 = "–" if result["top5"] is None else f"{result['top5']:.2f}"
            top1 = Text(f"{result['top1']:.2f}", "bold")
            table.add_row(*about, f"{result[setting]:g}", top1, top5, f"{result['mean_class_accuracy']:.2f}")
            about = ["", ""]
    return table


def _weakest(models: list[Entry]) -> Table:
    table = _table(
        ["Weakest classes"], [entry["model"] for entry in models] if len(models) > 1 else ["Top-1"]
    )
    classes = sorted(
        models[0]["per_class"], key=lambda name: min(entry["per_class"].get(name, 0) for entry in models)
    )
    for name in classes[:_SHOWN]:
        table.add_row(printable(name), *(f"{entry['per_class'].get(name, 0):.1f}" for entry in models))
    return table


def _confusions(models: list[Entry]) -> Table:
    several = len(models) > 1
    table = _table(["Model"] * several + ["Commonest confusions", "Taken for"], ["Queries"])
    for entry in models:
        for index, pair in enumerate(entry["confusions"][: 3 if several else _SHOWN]):
            owner = ["" if index else printable(entry["model"])] * several
            table.add_row(
                *owner, printable(pair["label"]), printable(pair["predicted"]), f"{pair['count']:,}"
            )
    return table


def show_scores(result: dict[str, Any], setting: str) -> None:
    from dinocli.analysis.change import interval_in_words

    models = result["models"]
    counts = f"{counted(result['queries'], 'query', 'queries')}, {counted(result['references'], 'reference')}"
    grouped = "; no votes within a group" if result["groups"] else ""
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
