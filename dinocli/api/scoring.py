"""`knn_eval` and `linear_eval`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dinocli.api.arguments import Models, model_names
from dinocli.data.annotations.mask_layouts import find_mask_set, is_mask_set, one_side
from dinocli.data.annotations.mask_set import MaskSet
from dinocli.data.finding import refuse_unused_columns
from dinocli.data.preprocessing import note_lost_detail
from dinocli.embedding.setup import load_patch_embedders
from dinocli.embedding.sources import PathLike, path_names
from dinocli.errors import UserError
from dinocli.evaluation.comparing import Sets, compare
from dinocli.evaluation.iou import MaskSplit, ious, mean_iou, miou_change
from dinocli.evaluation.scores import (
    NEIGHBOURS,
    TEMPERATURE,
    NumberScores,
    Scores,
    check_temperature,
    fits_needed,
    knn_scores,
    linear_scores,
    usable_k,
)
from dinocli.evaluation.splits import LEAVE_ONE_OUT, EvalSplit
from dinocli.hardware import torch_settings_restored
from dinocli.heads.patch_vote import PATCH_NEIGHBOURS, PATCH_TEMPERATURE
from dinocli.heads.probe import FOLDS
from dinocli.options import Options
from dinocli.weights.loading import Named


@torch_settings_restored()
def knn_eval(
    reference: PathLike | None,
    query: PathLike | None = None,
    *,
    models: Models = None,
    k: int | Sequence[int] = (),
    temperature: float | None = None,
    unmarked: int | None = None,
    task: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Scores each model by a nearest-neighbour vote, on labels or masks. No `reference` reads a pipe."""
    sources = path_names([each for each in (reference, query) if each is not None])
    settings = Options(**options)
    names = model_names(models)
    ks = [k] if isinstance(k, int) else k
    has_masks = not task and any(map(is_mask_set, sources))
    usual = PATCH_TEMPERATURE if has_masks else TEMPERATURE
    check_temperature(used := usual if temperature is None else temperature)
    if min(ks, default=1) < 1 or (has_masks and len(ks) > 1):
        raise UserError("k must be 1 or more, and masks are scored with one k at a time.")
    if has_masks:
        refuse_unused_columns([], settings.columns)
        k = ks[0] if ks else PATCH_NEIGHBOURS
        return {"temperature": used, **_score_masks(sources, names, k, used, unmarked, settings)}
    if unmarked is not None:
        raise UserError("--unmarked is for masks, and this set has none.")
    asked: Sequence[int | None] = ks or [None]
    usable: dict[int | None, int] = {}

    def vote(split: EvalSplit) -> list[tuple[dict[str, Any], Scores | NumberScores]]:
        usable.update({k: usable_k(k, split) for k in asked if k not in usable})
        with settings.progress("Searching", len(split.queries)) as advance:
            scores = knn_scores(split, list(usable.values()), settings.hardware.device, used, advance, not ks)
        return [({"k": k or NEIGHBOURS}, scores[each]) for k, each in usable.items()]

    return {"temperature": used, **compare(Sets(sources, settings.columns, task), names, settings, vote)}


@torch_settings_restored()
def linear_eval(
    reference: PathLike,
    query: PathLike | None = None,
    *,
    models: Models = None,
    task: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Scores each model by logistic regression on its features, or by ridge regression for numbers."""
    settings = Options(**options)

    def probe(split: EvalSplit) -> list[tuple[dict[str, Any], Scores | NumberScores]]:
        with settings.progress("Fitting", fits_needed(split)) as advance:
            scores, c = linear_scores(split, settings.hardware.device, advance)
        return [({"C": c}, scores)]

    sets = Sets(path_names([reference, query] if query else [reference]), settings.columns, task)
    result = compare(sets, model_names(models), settings, probe)
    if result["protocol"] == LEAVE_ONE_OUT:
        result["protocol"] = f"{FOLDS}-fold cross-validation"
    return result


def _score_masks(
    sources: Sequence[str],
    models: Sequence[Named],
    k: int,
    temperature: float,
    unmarked: int | None,
    options: Options,
) -> dict[str, Any]:
    if not all(map(is_mask_set, sources)):
        raise UserError("Only one of the sets has masks. Give two that are labelled alike.")
    sets = [find_mask_set(source) for source in sources]
    sides = one_side(sets[0], as_queries=False), one_side(sets[-1], as_queries=True)
    embedders = load_patch_embedders(options, models, sides)
    split = MaskSplit(*MaskSet.checked(sides, embedders[0].decoding, unmarked))
    split.check()
    entries: list[dict[str, Any]] = []
    skipped = {*split.examples.tiles.uncut, *split.queries.tiles.uncut}
    total = len(split.examples.tiles) + len(split.queries.tiles)
    note_lost_detail(split.queries.tiles, embedders[0].decoding, embedders[0].resizer)
    for embedder in embedders:
        with options.progress(f"Scoring {embedder.model.name}", total) as advance:
            found = split.overlaps(embedder, advance, k, temperature, skipped)
        per_class = zip(split.queries.names.values(), np.nan_to_num(ious(found.sum(0))).tolist(), strict=True)
        entry = {
            "model": embedder.model.name,
            "step": embedder.model.step,
            "size": [embedder.resizer.height, embedder.resizer.width],
            "pool": "patches",
            "results": [{"k": k, "miou": mean_iou(found)}],
            "per_class": dict(per_class),
        }
        if not entries:
            first = found
        entries.append(entry | ({"versus_first": miou_change(first, found)} if entries else {}))
    protocol = LEAVE_ONE_OUT if split.shared() else f"train against {sides[1].splits[0]}"
    return {
        "references": len(sides[0]),
        "queries": len(sides[1]),
        "classes": len(split.classes),
        "skipped_files": len(skipped),
        "protocol": "two sets" if len(sets) > 1 else protocol,
        "models": entries,
    }
