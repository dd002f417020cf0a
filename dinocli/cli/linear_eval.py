from typing import Annotated, Any

import typer

from dinocli.cli import options
from dinocli.cli.console import print_json, progress_bar
from dinocli.cli.score_tables import show_scores
from dinocli.cli.shared import Running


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
    models: options.Models = None,
    size: options.Size = None,
    pool: options.ScoredPool = None,
    fit: options.ScoredFit = None,
    batch_size: options.BatchSize = None,
    as_json: options.Json = False,
    *,
    running: Running,
) -> None:
    """Score features by logistic regression on labelled images."""
    from dinocli.evaluation.comparing import Embedding, compare
    from dinocli.evaluation.embedding import parse_size
    from dinocli.evaluation.linear import FOLDS, linear_ranking
    from dinocli.evaluation.protocol import LEAVE_ONE_OUT, Protocol
    from dinocli.evaluation.scores import Scores
    from dinocli.evaluation.sets import Sets

    embedding = Embedding(
        running.hardware(),
        running.reading(),
        parse_size(size),
        pool and pool.value,
        fit and fit.value,
        batch_size,
    )

    def probe(protocol: Protocol) -> list[tuple[dict[str, Any], Scores]]:
        ranking, c = linear_ranking(protocol, embedding.hardware.device)
        return [({"C": c}, Scores.of(protocol, ranking))]

    result = compare(
        Sets([reference, query] if query else [reference]), models or [], embedding, probe, progress_bar
    )
    if result["protocol"] == LEAVE_ONE_OUT:
        result["protocol"] = f"{FOLDS}-fold cross-validation"
    if as_json:
        print_json(result)
    else:
        show_scores(result, "C")
