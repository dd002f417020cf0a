"""Options that several commands share."""

import os
from enum import StrEnum
from typing import Annotated, Any

import typer

from dinocli import DEFAULT_MODEL
from dinocli.cli.console import mode
from dinocli.options import LARGEST_TILE, MOST_WORKERS

_HARDWARE, _IMAGES, _TILES, _OUTPUT = "Hardware", "Reading images", "Large images", "Messages"


class Precisions(StrEnum):
    auto = "auto"
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"
    int8 = "int8"


Pools = StrEnum("Pools", {"cls": "cls", "mean": "mean", "both": "cls+mean", "patches": "patches"})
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

POOL_HELP = "cls, mean (of the patches), cls+mean, or patches (the whole grid)."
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
    Pools | None, typer.Option(metavar="KIND", help="cls, mean or cls+mean.", show_default="cls")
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
