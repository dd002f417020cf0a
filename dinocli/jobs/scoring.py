"""`knn-eval`, by labels or by masks."""

from collections.abc import Sequence
from typing import Any

from dinocli.analysis.comparing import EmbedOptions, compare
from dinocli.analysis.knn import NEIGHBOURS, TEMPERATURE, check_temperature, knn_rankings, usable_k
from dinocli.analysis.scores import Scores
from dinocli.analysis.sets import ProgressBar, Sets
from dinocli.analysis.split import EvalSplit
from dinocli.answers import masks
from dinocli.data.sources.columns import Columns
from dinocli.data.sources.finding import refuse_unused_columns
from dinocli.data.sources.mask_sets import is_mask_set
from dinocli.errors import UserError
from dinocli.jobs.segmenting import score_masks
from dinocli.weights.loading import Named


def score_by_neighbours(
    sources: Sequence[str],
    models: Sequence[Named],
    ks: Sequence[int],
    temperature: float | None,
    embedding: EmbedOptions,
    columns: Columns,
    progress: ProgressBar,
) -> dict[str, Any]:
    has_masks = any(map(is_mask_set, sources))
    usual = masks.TEMPERATURE if has_masks else TEMPERATURE
    check_temperature(used := usual if temperature is None else temperature)
    if min(ks, default=1) < 1 or (has_masks and len(ks) > 1):
        raise UserError("k must be 1 or more, and masks are scored with one k at a time.")
    if has_masks:
        refuse_unused_columns([], columns)
        k = ks[0] if ks else masks.NEIGHBOURS
        return {"temperature": used, **score_masks(sources, models, k, used, embedding, progress)}
    asked: Sequence[int | None] = ks or [None]
    usable: dict[int | None, int] = {}

    def vote(split: EvalSplit) -> list[tuple[dict[str, Any], Scores]]:
        usable.update({k: usable_k(k, split) for k in asked if k not in usable})
        with progress("Searching", len(split.queries)) as advance:
            rankings = knn_rankings(
                split, list(usable.values()), embedding.hardware.device, used, advance, not ks
            )
        return [({"k": k or NEIGHBOURS}, Scores.of(split, rankings[each])) for k, each in usable.items()]

    return {"temperature": used, **compare(Sets(sources, columns), models, embedding, vote, progress)}
