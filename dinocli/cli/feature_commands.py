"""The commands that give or show features: embed, neighbors and visualize."""

import sys
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

import dinocli
from dinocli.cli import flags
from dinocli.cli.console import out, plain_table, print_json, printable
from dinocli.errors import UserError, log


def embed(
    images: Annotated[
        list[str],
        typer.Argument(
            metavar="IMAGES...", help="Folders, images, lists or tables; - reads paths from standard input."
        ),
    ],
    model: flags.OneModel = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="FILE",
            help=".npz, .npy, .parquet, .csv or .jsonl.",
            show_default="JSON Lines in a pipe, else embeddings.npz",
        ),
    ] = None,
    pool: Annotated[flags.Pools, typer.Option(metavar="KIND", help=flags.POOL_HELP)] = flags.Pools.cls,
    l2: Annotated[bool, typer.Option("--l2", help="Scale each vector to length 1.")] = False,
    ranks: flags.Ranks = None,
    overwrite: flags.Overwrite = False,
    **options: Any,
) -> None:
    """Turn images into feature vectors."""
    flags.hand_over_to_ranks(ranks, reads_input="-" in images)
    destination = flags.rows_destination(output, "embeddings.npz", options)
    dinocli.embed(images, model, out=destination, overwrite=overwrite, pool=pool.value, l2=l2, **options)


_SHOWN_ON_A_TERMINAL = 50


def _duplicates(given: str | None) -> bool | float:
    if given is None or given == "auto":
        return bool(given)
    with suppress(ValueError):
        if 0 < (cosine := float(given)) <= 1:
            return cosine
    raise UserError("--duplicates takes no number, or a cosine above 0 and up to 1.")


def neighbors(
    embeddings: Annotated[Path, typer.Argument(metavar="EMBEDDINGS", help="A file from dino embed.")],
    queries: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[QUERY]...",
            help="Images, or another such file. Without it, each of the file's own rows.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option("--model", "-m", metavar="MODEL", help=flags.MODEL_HELP, show_default="the file's"),
    ] = None,
    k: Annotated[
        int | None, typer.Option("-k", min=1, metavar="N", help="Neighbours of each query.", show_default="5")
    ] = None,
    duplicates: Annotated[
        str | None,
        typer.Option(
            metavar="[COSINE]",
            help="List the copies of each picture instead. With a number, list images that are so alike.",
        ),
    ] = None,
    page: flags.Page = None,
    overwrite: flags.Overwrite = False,
    **options: Any,
) -> None:
    """Find the most similar images in an embeddings file, or its duplicates."""
    rows = dinocli.neighbors(
        embeddings,
        queries or (),
        model,
        k=k,
        duplicates=_duplicates(duplicates),
        page=page,
        overwrite=overwrite,
        **options,
    )
    if not sys.stdout.isatty():
        for row in rows:
            print_json(row)
        return
    if page:
        return
    if shown := list(islice(rows, _SHOWN_ON_A_TERMINAL)):
        out.print(_groups_table(shown) if duplicates else _neighbours_table(shown))
    if next(rows, None):
        log.info(
            f"These are the first {_SHOWN_ON_A_TERMINAL}. A pipe or a file gets them all, as JSON Lines."
        )


def _neighbours_table(rows: list[dict[str, Any]]) -> Table:
    from dinocli.data.image_set import tile_name

    table = plain_table(["Query", "Cosine", "Neighbour"])
    for row in rows:
        query, *names = (
            printable(tile_name(each["path"], each.get("box"))) for each in (row, *row["neighbors"])
        )
        for place, (found, name) in enumerate(zip(row["neighbors"], names, strict=True)):
            table.add_row("" if place else query, f"{found['cosine']:.3f}", name)
    return table


def _groups_table(rows: list[dict[str, Any]]) -> Table:
    table = plain_table(["Group", "Image"])
    for number, row in enumerate(rows, 1):
        table.add_row(str(number), "\n".join(map(printable, row["paths"])))
    return table


Images = Annotated[list[str], typer.Argument(metavar="IMAGES...", help="Folders, images, lists or tables.")]
Output = Annotated[
    Path, typer.Option("--out", "-o", metavar="PATH", help="The picture to write: .png, .jpg or .webp.")
]
Limit = Annotated[
    int, typer.Option(min=1, max=64, metavar="N", help="Draw at most this many images, picked evenly.")
]
LongerSide = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=2048,
        metavar="N",
        help="The longer side that the model sees.",
        show_default="twice the model's own",
    ),
]


def pca(
    images: Images,
    output: Output,
    models: flags.Models = None,
    foreground: Annotated[
        bool,
        typer.Option("--foreground", help="Black out the background, and spend the colours on the objects."),
    ] = False,
    size: LongerSide = None,
    limit: Limit = 12,
    overwrite: flags.Overwrite = False,
    **options: Any,
) -> None:
    """Patch features as colour. Like parts get like colours across the images."""
    dinocli.visualize(
        "pca",
        images,
        output,
        models,
        size=size,
        limit=limit,
        foreground=foreground,
        overwrite=overwrite,
        **options,
    )


def attention(
    images: Images,
    output: Output,
    models: flags.Models = None,
    size: LongerSide = None,
    limit: Limit = 6,
    overwrite: flags.Overwrite = False,
    **options: Any,
) -> None:
    """Where the last block's CLS token looks, head by head."""
    dinocli.visualize(
        "attention", images, output, models, size=size, limit=limit, overwrite=overwrite, **options
    )


def crops(
    images: Images,
    output: Output,
    recipe: Annotated[
        str, typer.Option("--recipe", metavar="RECIPE", help="A YAML file, or a name from `dino recipes`.")
    ] = "adapt",
    overrides: flags.Overrides = None,
    limit: Annotated[int, typer.Option(min=1, max=64, metavar="N", help="Draw this many images.")] = 6,
    overwrite: flags.Overwrite = False,
    **options: Any,
) -> None:
    """What a recipe's student sees: crops, colours and masks."""
    dinocli.visualize(
        "crops",
        images,
        output,
        recipe=recipe,
        overrides=overrides or (),
        limit=limit,
        overwrite=overwrite,
        **options,
    )
