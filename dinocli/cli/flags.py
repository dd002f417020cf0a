"""The flags that several commands share, and parsing them."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from enum import StrEnum
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from dinocli import DEFAULT_MODEL
from dinocli.cli.console import mode, progress_bar
from dinocli.errors import UserError
from dinocli.files import STANDARD_OUTPUT, DefaultName
from dinocli.launching import keep_freed_memory, launch, must_launch
from dinocli.options import DEFAULT_MAX_BAD_SHARE, DEFAULT_MAX_PIXELS, LARGEST_TILE, MOST_WORKERS

_HARDWARE = "Hardware"
_IMAGES = "Reading images"
_TILES = "Large images"
_OUTPUT = "Messages"


class Precisions(StrEnum):
    auto = "auto"
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"
    int8 = "int8"


Pools = StrEnum(
    "Pools", {"cls": "cls", "mean": "mean", "both": "cls+mean", "layers": "layers", "patches": "patches"}
)
Fits = StrEnum("Fits", ["crop", "squash", "pad"])


def _set_quiet(value: bool) -> None:
    if value:
        mode.quiet = True
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _set_debug(value: bool) -> None:
    mode.debug |= value


Quiet = Annotated[
    bool,
    typer.Option(
        "--quiet",
        "-q",
        callback=_set_quiet,
        help="Only results, warnings and errors.",
        rich_help_panel=_OUTPUT,
    ),
]
Debug = Annotated[
    bool,
    typer.Option(
        "--debug", callback=_set_debug, help="Show the traceback of an error.", rich_help_panel=_OUTPUT
    ),
]
Json = Annotated[
    bool, typer.Option("--json", help="Print the result as one JSON object.", rich_help_panel=_OUTPUT)
]

Device = Annotated[
    str,
    typer.Option(
        "--device", metavar="DEVICE", help="auto, cpu, cuda, cuda:N or mps.", rich_help_panel=_HARDWARE
    ),
]
Precision = Annotated[
    Precisions,
    typer.Option(
        metavar="KIND",
        help="auto, fp32, bf16, fp16, or int8 to embed on a CPU. Auto is bf16 where the hardware has it.",
        rich_help_panel=_HARDWARE,
    ),
]
Workers = Annotated[
    int | None,
    typer.Option(
        min=0,
        max=MOST_WORKERS,
        metavar="N",
        help="Processes that decode images.",
        show_default="auto",
        rich_help_panel=_HARDWARE,
    ),
]
BatchSize = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="N", help="Images at a time.", show_default="auto", rich_help_panel=_HARDWARE
    ),
]

Strict = Annotated[
    bool, typer.Option("--strict", help="Stop at a bad file, rather than skip it.", rich_help_panel=_IMAGES)
]
Range = Annotated[
    tuple[str, str] | None,
    typer.Option(
        "--range",
        metavar="LO HI|auto",
        help="The pixel values that mean black and white. Auto stretches each band.",
        show_default="to suit the images",
        rich_help_panel=_IMAGES,
    ),
]
Bands = Annotated[
    str | None,
    typer.Option(
        metavar="R,G,B",
        help="The bands or channels to use, counted from 1, such as 4,3,2.",
        rich_help_panel=_IMAGES,
    ),
]


def _column(holding: str) -> Any:
    return typer.Option(metavar="NAME", help=f"A table's column of {holding}.", rich_help_panel=_IMAGES)


PathColumn = Annotated[str | None, _column("images")]
LabelColumn = Annotated[str | None, _column("labels")]
SplitColumn = Annotated[str | None, _column("splits: train, val or test")]
GroupColumn = Annotated[str | None, _column("groups, such as patients")]
FullDecode = Annotated[
    bool,
    typer.Option(
        "--full-decode", help="Never decode large JPEGs at a reduced scale.", rich_help_panel=_IMAGES
    ),
]
MaxPixels = Annotated[
    int, typer.Option(min=1, metavar="N", help="Larger images count as bad files.", rich_help_panel=_IMAGES)
]
MaxBadShare = Annotated[
    float,
    typer.Option(
        min=0,
        max=1,
        metavar="SHARE",
        help="Stop when more of the files than this are bad.",
        rich_help_panel=_IMAGES,
    ),
]
Fps = Annotated[
    float | None,
    typer.Option(
        metavar="N",
        help="Frames to take from each second of video.",
        show_default="1",
        rich_help_panel=_IMAGES,
    ),
]
Tile = Annotated[
    int | None,
    typer.Option(
        min=0,
        max=LARGEST_TILE,
        metavar="N",
        help="Cut each file into tiles of N × N pixels. 0 takes files whole.",
        show_default="the model's own",
        rich_help_panel=_TILES,
    ),
]
TileOverlap = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help="Pixels that neighbouring tiles share.",
        show_default="0; a quarter of a tile for masks and maps",
        rich_help_panel=_TILES,
    ),
]
TileScale = Annotated[
    float | None,
    typer.Option(
        metavar="SHARE",
        help="The resolution to cut at. At 0.25 a tile covers four times its side.",
        show_default="1",
        rich_help_panel=_TILES,
    ),
]
TileMpp = Annotated[
    float | None,
    typer.Option(
        metavar="MICRONS",
        help="Microns per pixel at which to cut slides: about 0.5 at 20×.",
        show_default="the model's own, or the coarser slides'",
        rich_help_panel=_TILES,
    ),
]
MinTissue = Annotated[
    float | None,
    typer.Option(
        metavar="SHARE",
        help="Leave out tiles with less tissue or data than this, such as 0.25.",
        rich_help_panel=_TILES,
    ),
]
KeepBlank = Annotated[
    bool, typer.Option("--keep-blank", help="Keep tiles of bare glass or no data.", rich_help_panel=_TILES)
]

POOL_HELP = "cls, mean (of the patches), cls+mean, layers (what predict takes), or patches (the whole grid)."
FIT_HELP = "squash the whole image, pad it, or crop as the model's publisher does."
MODEL_HELP = "A run, a weights or checkpoint file, or a Hugging Face or timm id or folder."
ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
OneModel = Annotated[
    str | None, typer.Option("--model", "-m", metavar="MODEL", help=MODEL_HELP, show_default=DEFAULT_MODEL)
]
Models = Annotated[
    list[str] | None,
    typer.Option(
        "--model", "-m", metavar="MODEL", help=MODEL_HELP + " Repeat to compare.", show_default=DEFAULT_MODEL
    ),
]
Size = Annotated[
    str | None,
    typer.Option(metavar="N|HxW", help="The input size in pixels.", show_default="the model's own"),
]
Query = Annotated[
    str | None,
    typer.Argument(
        metavar="[QUERY]",
        help="The set to score. Without it, the first set is scored by its splits, or leave-one-out.",
    ),
]
ScoredPool = Annotated[
    Pools | None, typer.Option(metavar="KIND", help="cls, mean, cls+mean or layers.", show_default="cls")
]
PoolForClasses = Annotated[
    Pools | None, typer.Option(metavar="KIND", help="cls, mean, cls+mean or layers.", show_default="layers")
]
Fit = Annotated[
    Fits | None, typer.Option(metavar="KIND", help=FIT_HELP, show_default="squash, or as a run stored")
]

Layer = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Take the features after block N.", show_default="the last"),
]
ImagesOrFile = Annotated[
    list[str],
    typer.Argument(metavar="IMAGES...", help="Folders, images, lists or tables; or a file from dino embed."),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace an output that exists. An input is never replaced.")
]

Page = Annotated[
    Path | None,
    typer.Option(metavar="FILE.html", help="Write a page on which to see the images and label them."),
]

Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a recipe key. May be repeated.")
]
Ranks = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=256,
        metavar="N",
        help="Processes to start on this machine, one for each device.",
        show_default="1",
        rich_help_panel=_HARDWARE,
    ),
]


# The options that several commands share: for each field of `Options`, its flag and its default in a shell.
Flags = Mapping[str, tuple[Any, Any]]
READING: Flags = {
    "device": (Device, "auto"),
    "precision": (Precision, Precisions.auto),
    "workers": (Workers, None),
    "strict": (Strict, False),
    "range": (Range, None),
    "bands": (Bands, None),
    "full_decode": (FullDecode, False),
    "max_pixels": (MaxPixels, DEFAULT_MAX_PIXELS),
    "max_bad_share": (MaxBadShare, DEFAULT_MAX_BAD_SHARE),
    "path_column": (PathColumn, None),
    "label_column": (LabelColumn, None),
    "split_column": (SplitColumn, None),
    "group_column": (GroupColumn, None),
    "fps": (Fps, None),
    "tile": (Tile, None),
    "tile_overlap": (TileOverlap, None),
    "tile_scale": (TileScale, None),
    "tile_mpp": (TileMpp, None),
    "min_tissue": (MinTissue, None),
    "keep_blank": (KeepBlank, False),
}
FEATURES: Flags = {
    "size": (Size, None),
    "pool": (ScoredPool, None),
    "fit": (Fit, None),
    "layer": (Layer, None),
    "batch_size": (BatchSize, None),
}
Command = Callable[..., None]


def _parsed(name: str, value: Any) -> Any:
    """Turn a flag's text into what `Options` takes."""
    if value is None or name not in _HOW_TO_WRITE:
        return str(value) if isinstance(value, StrEnum) else value
    try:
        if name == "range":
            return "auto" if value == ("auto", "auto") else tuple(map(float, value))
        if name == "bands":
            return tuple(map(int, value.split(",")))
        height, width = (re.split("[x×]", value.lower(), maxsplit=1) * 2)[:2]
        return int(height), int(width)
    except ValueError as error:
        raise UserError(f"--{name} takes {_HOW_TO_WRITE[name]}.") from error


_HOW_TO_WRITE = {
    "range": "two numbers, such as 0 4095, or the word auto",
    "bands": "numbers with commas between them, such as 4,3,2",
    "size": "one number, such as 224, or HEIGHTxWIDTH, such as 224x448",
}


def with_flags(command: Command, shared: Flags) -> Command:
    """Shows Typer the shared flags, with --quiet and --debug. The command gets them as `**options`."""

    @wraps(command)
    def run(quiet: bool, debug: bool, **given: Any) -> None:
        if shared:
            keep_freed_memory()  # it cannot be undone, so the library leaves it to the command
            given |= {name: _parsed(name, given[name]) for name in shared} | {"progress": progress_bar}
        command(**given)

    own = {
        name: (each.annotation, each.default)
        for name, each in inspect.signature(command).parameters.items()
        if each.kind != each.VAR_KEYWORD
    }
    every = {**own, **shared, "quiet": (Quiet, False), "debug": (Debug, False)}
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=kind, default=default)
        for name, (kind, default) in every.items()
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {name: kind for name, (kind, _) in every.items()}
    return run


def hand_over_to_ranks(count: int | None, reads_input: bool) -> None:
    """With --ranks N, run this command in N processes and end this one with their status."""
    if must_launch(count):
        raise typer.Exit(launch(count or 1, sys.argv[1:], reads_input))


def rows_destination(
    out: Path | None, usual: str, options: dict[str, Any], as_json: bool = False
) -> str | Path:
    """A pipe gets JSON Lines, and a terminal a file of the usual name."""
    if out == Path(STANDARD_OUTPUT) and as_json:
        raise UserError("--json and -o - would both write to standard output. Give -o a file.")
    if out != Path(STANDARD_OUTPUT) and (out or as_json or sys.stdout.isatty()):
        return out or DefaultName(usual)
    # The next command in a pipeline may be writing to the same terminal, so no bar is drawn over it.
    options["progress"] = partial(progress_bar, live=False)
    return STANDARD_OUTPUT
