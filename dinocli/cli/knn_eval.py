from typing import Annotated, Any

import typer

from dinocli.cli import options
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
    query: options.Query = None,
    models: options.Models = None,
    ks: Annotated[
        list[int] | None,
        typer.Option(
            "-k", min=1, metavar="N", help="Neighbours that vote. May be repeated.", show_default="20"
        ),
    ] = None,
    temperature: Annotated[float, typer.Option(metavar="T", help="A vote weighs exp(cosine / T).")] = 0.07,
    as_json: options.Json = False,
    *,
    image_options: ImageOptions,
    runtime: RuntimeOptions,
) -> None:
    """Score features by a nearest-neighbour vote on labelled images."""
    from dinocli.analysis.comparing import compare
    from dinocli.analysis.knn import check_temperature, knn_rankings, usable_k
    from dinocli.analysis.scores import Scores
    from dinocli.analysis.sets import Sets
    from dinocli.analysis.split import EvalSplit

    check_temperature(temperature)
    embedding = image_options.with_runtime(runtime)
    usable: dict[int, int] = {}

    def vote(split: EvalSplit) -> list[tuple[dict[str, Any], Scores]]:
        usable.update({k: usable_k(k, split) for k in ks or [20] if k not in usable})
        with progress_bar("Searching", len(split.queries)) as advance:
            rankings = knn_rankings(
                split, list(usable.values()), embedding.hardware.device, temperature, advance
            )
        return [({"k": k}, Scores.of(split, rankings[used])) for k, used in usable.items()]

    sets = Sets([name for name in (reference, query) if name is not None], runtime.columns)
    if not sets.images:
        image_options.refuse_without_images(runtime, bool(models))
    result = {"temperature": temperature, **compare(sets, models or [], embedding, vote, progress_bar)}
    if as_json:
        print_json(result)
    else:
        show_scores(result, "k")
