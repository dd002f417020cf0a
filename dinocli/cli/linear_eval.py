from typing import Annotated, Any

import typer

from dinocli.cli import flags
from dinocli.cli.console import print_json, progress_bar
from dinocli.cli.score_tables import show_scores
from dinocli.cli.shared import ImageOptions, RuntimeOptions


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
    as_json: flags.Json = False,
    *,
    image_options: ImageOptions,
    runtime: RuntimeOptions,
) -> None:
    """Score features by logistic regression on labelled images."""
    from dinocli.evaluation.comparing import Sets, compare
    from dinocli.evaluation.scores import Scores, fits_needed, linear_ranking
    from dinocli.evaluation.splits import LEAVE_ONE_OUT, EvalSplit
    from dinocli.heads.probe import FOLDS

    embedding = image_options.with_runtime(runtime)

    def probe(split: EvalSplit) -> list[tuple[dict[str, Any], Scores]]:
        with progress_bar("Fitting", fits_needed(split)) as advance:
            ranking, c = linear_ranking(split, embedding.hardware.device, advance)
        return [({"C": c}, Scores.of(split, ranking))]

    sets = Sets([reference, query] if query else [reference], runtime.columns)
    result = compare(sets, models or [], embedding, probe, progress_bar)
    if result["protocol"] == LEAVE_ONE_OUT:
        result["protocol"] = f"{FOLDS}-fold cross-validation"
    if as_json:
        print_json(result)
    else:
        show_scores(result, "C")
