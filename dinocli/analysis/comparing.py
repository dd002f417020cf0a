"""Scoring one or more models on the same sets, as the object that `--json` prints."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from dinocli.analysis.scores import Scores, paired_change
from dinocli.analysis.sets import ProgressBar, Sets, check_alike
from dinocli.analysis.split import EvalSplit, report
from dinocli.data.decode.options import DecodeOptions
from dinocli.errors import UserError
from dinocli.features.embedded import Embedded, provenance
from dinocli.features.embedder import Embedder, FeatureSpec
from dinocli.hardware import Hardware
from dinocli.recipe.values import as_tuples
from dinocli.weights.loading import load_model

# For each setting of a classifier, such as k: that setting, and how it scored.
Classifier = Callable[[EvalSplit], list[tuple[dict[str, Any], Scores]]]


@dataclass(frozen=True)
class EmbedOptions:
    """How to embed images. What is left as None follows a file that they are compared with."""

    hardware: Hardware
    decoding: DecodeOptions
    size: tuple[int, int] | None = None
    pool: str | None = None
    fit: str | None = None
    batch_size: int | None = None

    def embedder(self, model: str | None, like: Embedded | None = None) -> Embedder:
        known = like.made_with if like else {}
        size = self.size or (tuple(known["size"]) if known else None)
        features = FeatureSpec(
            self.pool or known.get("pool", "cls"), size, self.fit or known.get("fit", "crop")
        )
        decoding = replace(self.decoding, range=self.decoding.range or as_tuples(known.get("range")))
        embedder = Embedder(
            load_model(model or known.get("model")), features, self.hardware, decoding, self.batch_size
        )
        check_alike(known, provenance(embedder), "The file", "the images")
        return embedder


def compare(
    sets: Sets, models: Sequence[str], embedding: EmbedOptions, classify: Classifier, progress: ProgressBar
) -> dict[str, Any]:
    if sets.files and len(models) > 1:
        raise UserError(
            "An embeddings file belongs to one model. To compare models, give images for both sets."
        )
    like = sets.files[0] if sets.files else None
    # All are loaded first, so that a mistyped name does not wait behind another model's work.
    names: Sequence[str | None] = models or [None]
    embedders = [embedding.embedder(name, like) if sets.has_images else None for name in names]
    entries: list[dict[str, Any]] = []
    for embedder in embedders:
        split = sets.split(embedder, progress)
        if not entries:
            report(split)
        outcomes = classify(split)
        scores, made_with = outcomes[0][1], split.references.source.made_with
        if not entries:
            baseline = scores
        entry = {
            "model": made_with.get("model", sets.names[0]),
            "step": made_with.get("step"),
            "size": made_with.get("size"),
            "pool": made_with.get("pool"),
            "results": [setting | each.summary() for setting, each in outcomes],
            "per_class": scores.per_class(),
            "confusions": scores.confusions(),
        }
        if entries and len(baseline.hits) == len(scores.hits):
            groups = split.queries.groups
            change = paired_change(baseline.hits, scores.hits, groups.codes if groups.used else None)
            entry["versus_first"] = {"result": change.verdict, **asdict(change)}
        entries.append(entry)
    return {
        "references": len(split.references),
        "queries": len(split.queries),
        "classes": len(split.classes),
        "protocol": split.description,
        "groups": split.queries.groups.used,
        "shared_files": split.shared_files,
        "unknown_classes": split.unknown_classes,
        "models": entries,
    }
