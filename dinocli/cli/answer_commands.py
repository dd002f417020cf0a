"""The commands that give answers and scores: audit, select, predict, anomalies, knn-eval and linear-eval."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

import dinocli
from dinocli.cli import flags
from dinocli.cli.console import VERDICT_COLOURS, out, plain_table, print_json, printable
from dinocli.errors import counted, log
from dinocli.files import DefaultName

_AreaSize = Annotated[
    str | None, typer.Option(metavar="N", help="Each image gets the area of this square.", show_default="448")
]
_DeepestBlock = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="N", help="The deepest block to read.", show_default="three quarters of the depth"
    ),
]
ANOMALY_FLAGS: flags.Flags = {"size": (_AreaSize, None), "layer": (_DeepestBlock, None), **flags.READING}


_STREAM = "With -, each path on standard input is answered as it arrives."
_Unmarked = Annotated[
    int | None,
    typer.Option(
        min=0,
        metavar="N",
        help="The value of pixels that were not marked: 0 for scribbles.",
        show_default="255, beside class numbers",
    ),
]
_Task = Annotated[
    str | None,
    typer.Option(
        metavar="KIND",
        help="classes, numbers, tags, masks or objects.",
        show_default="what the examples hold",
    ),
]
_ScoredTask = Annotated[
    str | None,
    typer.Option(metavar="KIND", help="classes or numbers.", show_default="numbers for varied decimals"),
]
_Save = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE.safetensors", help="Keep what was learned, as a MODEL that needs no examples."
    ),
]


def predict(
    images: Annotated[
        list[str] | None,
        typer.Argument(metavar="[IMAGES]...", help=f"Images, or a file from dino embed. {_STREAM}"),
    ] = None,
    examples: Annotated[
        str | None,
        typer.Option(
            metavar="LABELLED",
            help="Labelled images, a file from dino embed, or images with masks, outlines, boxes or points.",
        ),
    ] = None,
    model: flags.OneModel = None,
    task: _Task = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="PATH",
            help=".csv, .parquet, .jsonl, or for tiles .geojson. For masks and objects, a folder.",
            show_default="JSON Lines in a pipe, else predictions.csv",
        ),
    ] = None,
    counts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write each class's or tag's count for each group or folder."),
    ] = None,
    page: flags.Page = None,
    outlines: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write each mask's objects here as GeoJSON.")
    ] = None,
    regions: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="In a stream, write each image's mask here.")
    ] = None,
    unmarked: _Unmarked = None,
    pixel_size: Annotated[
        str | None,
        typer.Option(metavar="LENGTH", help="Such as 0.25um, for the areas in files that state no size."),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(
            metavar="CONFIDENCE",
            help="The least confidence of an object.",
            show_default="the best on held-out examples",
        ),
    ] = None,
    save: _Save = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Give images classes, numbers, tags or masks, or count their objects, after a few examples."""
    destination = flags.rows_destination(output, "predictions.csv", options, as_json) if images else output
    summary = dinocli.predict(
        images or None,
        examples,
        model,
        out=destination,
        counts=counts,
        page=page,
        outlines=outlines,
        regions=regions,
        task=task,
        unmarked=unmarked,
        pixel_size=pixel_size,
        threshold=threshold,
        save=save,
        overwrite=overwrite,
        **options,
    )
    if as_json:
        print_json(summary)


def anomalies(
    images: Annotated[
        list[str] | None, typer.Argument(metavar="[IMAGES]...", help=f"The images to check. {_STREAM}")
    ] = None,
    normal: Annotated[str | None, typer.Option(metavar="IMAGES", help="Images with no defect.")] = None,
    model: flags.OneModel = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="FILE",
            help=".csv, .parquet or .jsonl.",
            show_default="JSON Lines in a pipe, else anomalies.csv",
        ),
    ] = None,
    page: flags.Page = None,
    maps: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Draw a heat map of each image here.")
    ] = None,
    regions: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Write a black and white mask of each image's faults here."),
    ] = None,
    masks: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="True masks to judge by.", show_default="masks/ or ground_truth/ nearby"
        ),
    ] = None,
    false_alarms: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE", help="The share of normal files that may be flagged.", show_default="0.05"
        ),
    ] = None,
    faulty: Annotated[
        str | None, typer.Option(metavar="IMAGES", help="A few images with defects, to set the threshold by.")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(metavar="SCORE", help="Flag what scores above this.")
    ] = None,
    save: _Save = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Find the images that differ somewhere from normal ones."""
    destination = flags.rows_destination(output, "anomalies.csv", options, as_json) if images else output
    summary = dinocli.anomalies(
        images or None,
        normal,
        model,
        out=destination,
        page=page,
        maps=maps,
        regions=regions,
        masks=masks,
        false_alarms=false_alarms,
        faulty=faulty,
        threshold=threshold,
        save=save,
        overwrite=overwrite,
        **options,
    )
    if as_json:
        print_json(summary)


def select(
    images: flags.ImagesOrFile,
    count: Annotated[int, typer.Option("-n", min=1, metavar="N", help="How many to pick.")],
    model: flags.OneModel = None,
    examples: Annotated[
        str | None,
        typer.Option(metavar="LABELLED", help="The labels so far. It picks what they leave unclear."),
    ] = None,
    task: _Task = None,
    page: flags.Page = None,
    overwrite: flags.Overwrite = False,
    **options: Any,
) -> None:
    """Pick the images most worth labelling next."""
    paths = dinocli.select(
        images, count, model, examples=examples, task=task, page=page, overwrite=overwrite, **options
    )
    for path in [] if page and sys.stdout.isatty() else paths:
        if "\n" in path or "\r" in path:
            log.warning(f"Left out {path}, because a line cannot hold its name.")
        else:
            sys.stdout.buffer.write(os.fsencode(printable(path) if sys.stdout.isatty() else path) + b"\n")


def audit(
    images: Annotated[
        list[str], typer.Argument(metavar="IMAGES...", help="Folders, images, lists or tables.")
    ],
    model: flags.OneModel = None,
    examples: Annotated[
        str | None,
        typer.Option(metavar="LABELLED", help="Labels for some of the images, as a page saves them."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="FILE",
            help="The findings: .csv, .parquet or .jsonl.",
            show_default="JSON Lines in a pipe, else audit.csv",
        ),
    ] = None,
    keep: Annotated[
        Path | None,
        typer.Option(metavar="FILE.csv", help="The table of images to keep.", show_default="keep.csv"),
    ] = None,
    page: flags.Page = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Find unreadable, copied, blank, blurred, off-topic and mislabelled images. It deletes nothing."""
    destination = flags.rows_destination(output, "audit.csv", options, as_json)
    summary = dinocli.audit(
        images,
        model,
        examples=examples,
        out=destination,
        keep=keep or DefaultName("keep.csv"),
        page=page,
        overwrite=overwrite,
        **options,
    )
    if as_json:
        print_json(summary)


_SHOWN = 5
_MASK_CLASSES_SHOWN = 30
_FIGURES = {"top1": "Top-1", "top5": "Top-5", "mean_class_accuracy": "Class mean", "miou": "mIoU"}
_FIGURES |= {"r2": "R² (%)", "mae": "Mean error", "rmse": "RMSE"}
_IN_THE_LABELS_UNIT = ("mae", "rmse")
Entry = dict[str, Any]


def _scores(models: list[Entry], setting: str) -> Table:
    shown = {key: name for key, name in _FIGURES.items() if key in models[0]["results"][0]}
    table = plain_table(["Model"], ["Size", setting, *shown.values()])
    for entry in models:
        height, width = entry["size"] or ("", "")
        about = [printable(entry["model"]), str(height) if height == width else f"{height}×{width}"]
        for result in entry["results"]:
            first, *rest = (
                "–"
                if result[key] is None
                else format(result[key], ".4g" if key in _IN_THE_LABELS_UNIT else ".2f")
                for key in shown
            )
            table.add_row(*about, f"{result[setting]:g}", Text(first, "bold"), *rest)
            about = ["", ""]
    return table


def _weakest(models: list[Entry]) -> Table:
    has_masks = "miou" in models[0]["results"][0]
    figures = [entry["model"] for entry in models] if len(models) > 1 else ["IoU" if has_masks else "Top-1"]
    table = plain_table(["Weakest classes"], figures)
    classes = sorted(
        models[0]["per_class"], key=lambda name: min(entry["per_class"].get(name, 0) for entry in models)
    )
    for name in classes[: _MASK_CLASSES_SHOWN if has_masks else _SHOWN]:
        table.add_row(printable(name), *(f"{entry['per_class'].get(name, 0):.1f}" for entry in models))
    return table


def _confusions(models: list[Entry]) -> Table:
    several = len(models) > 1
    headings = ["Commonest confusions", "Taken for"]
    table = plain_table(["Model", *headings] if several else headings, ["Queries"])
    for entry in models:
        for index, pair in enumerate(entry.get("confusions", [])[: 3 if several else _SHOWN]):
            owner = ["" if index else printable(entry["model"])] if several else []
            table.add_row(
                *owner, printable(pair["label"]), printable(pair["predicted"]), f"{pair['count']:,}"
            )
    return table


def show_scores(result: dict[str, Any], setting: str) -> None:
    from dinocli.evaluation.intervals import interval_in_words

    models = result["models"]
    counts = f"{counted(result['queries'], 'query', 'queries')}, {counted(result['references'], 'reference')}"
    grouped = "; no votes within a group" if result.get("groups") else ""
    labels = counted(result["classes"], "class", "classes") if result["classes"] else "numbers as labels"
    out.print(f"{counts}, {labels} ({result['protocol']}{grouped})")
    out.print("", _scores(models, setting))
    for entry in models:
        if change := entry.get("versus_first"):
            line = Text.assemble(
                printable(f"{entry['model']} against {models[0]['model']}: "),
                (change["result"], VERDICT_COLOURS[change["result"]]),
                f", {change['points']:+.1f} points ({interval_in_words(change, '95% interval ')})",
            )
            if entry is models[1]:
                out.print()
            out.print(line, soft_wrap=True)
    for table in (_weakest(models), _confusions(models)) if result["classes"] else ():
        if table.row_count:
            out.print("", table)


def knn_eval(
    reference: Annotated[
        str | None,
        typer.Argument(
            metavar="[REFERENCE]",
            help="Labelled images, or a file from dino embed. Without it, dino embed's output is read "
            "from a pipe.",
        ),
    ] = None,
    query: flags.Query = None,
    models: flags.Models = None,
    ks: Annotated[
        list[int] | None,
        typer.Option(
            "-k",
            min=1,
            metavar="N",
            help="Neighbours that vote. May be repeated.",
            show_default="20, or fewer for a small class; 30 for masks",
        ),
    ] = None,
    temperature: Annotated[
        float | None,
        typer.Option(metavar="T", help="A vote weighs exp(cosine / T).", show_default="0.07; 0.02 for masks"),
    ] = None,
    unmarked: _Unmarked = None,
    task: _ScoredTask = None,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Score features by a nearest-neighbour vote on labelled images, or on images with masks."""
    result = dinocli.knn_eval(
        reference,
        query,
        models=models,
        k=ks or (),
        temperature=temperature,
        unmarked=unmarked,
        task=task,
        **options,
    )
    if as_json:
        print_json(result)
    else:
        show_scores(result, "k")


def linear_eval(
    reference: Annotated[
        str, typer.Argument(metavar="REFERENCE", help="Labelled images, or a file from dino embed.")
    ],
    query: Annotated[
        str | None,
        typer.Argument(
            metavar="[QUERY]",
            help="The set to score. Without it, the first set is scored by its splits, or by "
            "cross-validation.",
        ),
    ] = None,
    models: flags.Models = None,
    task: _ScoredTask = None,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Score features by a linear probe on labelled images."""
    result = dinocli.linear_eval(reference, query, models=models, task=task, **options)
    if as_json:
        print_json(result)
    else:
        show_scores(result, "C")
