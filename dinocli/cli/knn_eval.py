from typing import Annotated

import typer

from dinocli.cli import flags
from dinocli.cli.console import print_json, progress_bar
from dinocli.cli.score_tables import show_scores
from dinocli.cli.shared import ImageOptions, RuntimeOptions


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
    as_json: flags.Json = False,
    *,
    image_options: ImageOptions,
    runtime: RuntimeOptions,
) -> None:
    """Score features by a nearest-neighbour vote on labelled images, or on images with masks."""
    from dinocli.api.scoring import score_by_neighbours

    sources, embedding = (
        [name for name in (reference, query) if name is not None],
        image_options.with_runtime(runtime),
    )
    result = score_by_neighbours(
        sources, models or [], ks or [], temperature, embedding, runtime.columns, progress_bar
    )
    if as_json:
        print_json(result)
    else:
        show_scores(result, "k")
