"""`knn-eval`, by labels or by masks."""

from collections.abc import Sequence
from typing import Any

from dinocli.api.predicting import score_masks
from dinocli.data.annotations import is_mask_set
from dinocli.data.finding import refuse_unused_columns
from dinocli.embedding.embedder import ProgressBar
from dinocli.embedding.setup import EmbedOptions
from dinocli.errors import UserError
from dinocli.evaluation.comparing import Sets, compare
from dinocli.evaluation.scores import (
    NEIGHBOURS,
    TEMPERATURE,
    Scores,
    check_temperature,
    knn_rankings,
    usable_k,
)
from dinocli.evaluation.splits import EvalSplit
from dinocli.heads import masks
from dinocli.options import Columns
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
    usual = masks.PATCH_TEMPERATURE if has_masks else TEMPERATURE
    check_temperature(used := usual if temperature is None else temperature)
    if min(ks, default=1) < 1 or (has_masks and len(ks) > 1):
        raise UserError("k must be 1 or more, and masks are scored with one k at a time.")
    if has_masks:
        refuse_unused_columns([], columns)
        k = ks[0] if ks else masks.PATCH_NEIGHBOURS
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
