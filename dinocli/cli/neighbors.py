import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table

from dinocli.cli import flags
from dinocli.cli.console import out, print_json, printable, progress_bar
from dinocli.cli.shared import ImageOptions, RuntimeOptions
from dinocli.errors import UserError, counted, log

if TYPE_CHECKING:
    from dinocli.embedding.embeddings import Embedded

_SHOWN_ON_A_TERMINAL = 50


def _cosine(given: str | None) -> float | None:
    if given in (None, "auto"):
        return None
    with suppress(ValueError):
        if 0 < (cosine := float(given or "")) <= 1:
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
    *,
    image_options: ImageOptions,
    runtime: RuntimeOptions,
) -> None:
    """Find the most similar images in an embeddings file, or its duplicates."""
    from dinocli.data.finding import refuse_unused_columns
    from dinocli.embedding.embeddings import check_alike, embed_all
    from dinocli.embedding.neighbors import duplicate_groups, neighbours
    from dinocli.embedding.rows import holds_embeddings, read_embeddings

    if duplicates is not None and (queries or k):
        raise UserError("--duplicates looks within one file, so it takes no QUERY or -k.")
    cosine = _cosine(duplicates)
    from_file = queries is not None and len(queries) == 1 and holds_embeddings(queries[0])
    if from_file or not queries:
        refuse_unused_columns([], runtime.columns)
        image_options.with_runtime(runtime).refuse_without_images(model is not None)
    hardware, collection = runtime.hardware(), read_embeddings(embeddings)
    if duplicates is not None:
        with progress_bar("Comparing", len(collection)) as advance:
            groups = duplicate_groups(collection, cosine, hardware.device, advance)
        _show_groups(groups, len(collection), cosine)
        return
    asked: Embedded | None = None
    if queries and from_file:
        asked = read_embeddings(Path(queries[0]))
        check_alike(collection.made_with, asked.made_with, str(embeddings), queries[0])
    elif queries:
        embedding = image_options.with_runtime(runtime)
        images = runtime.find_images(queries)
        (embedder,) = embedding.embedders([model] if model else [], [images], collection)
        images = embedder.cut(images, keeps_small=True, notes_crop=False)
        with progress_bar("Embedding", len(images)) as advance:
            asked = embed_all(embedder, images, advance)
    _show_neighbours(neighbours(collection, asked, k or 5, hardware.device), len(asked or collection))


def _table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


def _print_table(table: Table, total: int) -> None:
    if total:
        out.print(table)
    if total > _SHOWN_ON_A_TERMINAL:
        log.info(
            f"These are the first {_SHOWN_ON_A_TERMINAL} of {total:,}. A pipe or a file gets them all, "
            "as JSON Lines."
        )


def _named(record: dict[str, Any]) -> str:
    from dinocli.data.image_set import tile_name

    return printable(tile_name(record["path"], record.get("box")))


def _show_neighbours(results: Iterable[dict[str, Any]], total: int) -> None:
    if not sys.stdout.isatty():
        for result in results:
            print_json(result)
        return
    table = _table("Query", "Cosine", "Neighbour")
    for result in islice(results, _SHOWN_ON_A_TERMINAL):
        for index, found in enumerate(result["neighbors"]):
            table.add_row("" if index else _named(result), f"{found['cosine']:.3f}", _named(found))
    _print_table(table, total)


def _show_groups(groups: list[list[str]], images: int, cosine: float | None) -> None:
    if sys.stdout.isatty():
        table = _table("Group", "Image")
        for number, paths in enumerate(groups[:_SHOWN_ON_A_TERMINAL], 1):
            table.add_row(str(number), "\n".join(map(printable, paths)))
        _print_table(table, len(groups))
    else:
        for paths in groups:
            print_json({"paths": paths})
    if cosine is not None:
        log.info(
            f"{counted(len(groups), 'group')} in which every pair has a cosine of {cosine:g} or more. Such "
            "images need not be copies: --duplicates with no number finds those."
        )
        return
    spare = sum(map(len, groups)) - len(groups)
    log.info(
        f"{counted(len(groups), 'group')} of copies. Keeping one of each would drop {spare:,} "
        f"of {images:,} images."
    )
