"""Scoring one or more models on the same sets, as the object that `--json` prints."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from dinocli.analysis.cautions import warn_of_the_sets, warn_unless_above_guessing
from dinocli.analysis.change import paired_change
from dinocli.analysis.scores import Scores, largest_class
from dinocli.analysis.sets import ProgressBar, Sets, check_alike
from dinocli.analysis.split import EvalSplit, copies_in, with_copies
from dinocli.data.options import DecodeOptions
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.views.fitting import usual_share
from dinocli.errors import UserError
from dinocli.features.embedded import Embedded, provenance
from dinocli.features.embedder import Embedder, FeatureSpec
from dinocli.features.patches import patch_embedder
from dinocli.features.reading import decodings_for
from dinocli.features.search import Barrier
from dinocli.hardware import Hardware
from dinocli.weights import DEFAULT_MODEL
from dinocli.weights.loading import Named, as_model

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
    measures_range: bool = False
    layer: int | None = None
    names_precision: bool = False  # other than auto or fp32

    def embedders(
        self, names: Sequence[Named], sets: Sequence[ImageSet], like: Embedded | None = None
    ) -> list[Embedder]:
        """All are loaded first, so that a mistyped name does not wait behind another model's work.

        The references come first in `sets`.
        """
        known = like.made_with if like else {}
        if like and not known and not names:
            raise UserError("The embeddings file does not record its model. Name it with --model.")
        size = self.size or (tuple(known["size"]) if known else None)
        pool, fit = self.pool or known.get("pool", "cls"), self.fit or known.get("fit")
        features = FeatureSpec(pool, size, fit, known.get("l2", False), self.layer or known.get("layer"))
        if fit and not self.fit:
            features = replace(features, crop_share=known.get("resizing", [None, usual_share(fit)])[1])
        models = [as_model(name) for name in names or [known.get("model", DEFAULT_MODEL)]]
        decodings = decodings_for(models, self.decoding, sets, self.measures_range, known)
        embedders = [
            Embedder(model, features, self.hardware, each, self.batch_size)
            for model, each in zip(models, decodings, strict=True)
        ]
        if like:
            check_alike(known, provenance(embedders[0]), "The file", "the images")
        return embedders

    def for_patches(self, names: Sequence[Named], sets: Sequence[ImageSet]) -> list[Embedder]:
        """For `patch_grids`."""
        given = {"--pool": self.pool, "--fit": self.fit, "--batch-size": self.batch_size}
        if unused := [name for name, value in given.items() if value]:
            raise UserError(
                f"{', '.join(unused)} would have no effect: each image's patches are taken whole."
            )
        models = [as_model(name) for name in names or [DEFAULT_MODEL]]
        decodings = decodings_for(models, self.decoding, sets, self.measures_range)
        return [
            patch_embedder(model, self.hardware, decoding, self.size, self.layer)
            for model, decoding in zip(models, decodings, strict=True)
        ]

    def refuse_without_images(self, has_model: bool) -> None:
        given: dict[str, object] = {"model": has_model, "range": self.decoding.range or self.measures_range}
        given |= {
            "full-decode": self.decoding.full_decode,
            "bands": self.decoding.bands,
            "size": self.size,
            "pool": self.pool,
            "fit": self.fit,
        }
        given |= {"layer": self.layer, "precision": self.names_precision}
        tiling = self.decoding.tiling
        given |= {
            "tile": tiling.size,
            "tile-overlap": tiling.overlap,
            "tile-scale": tiling.scale,
            "tile-mpp": tiling.mpp,
            "min-tissue": tiling.min_tissue,
            "keep-blank": tiling.keeps_blank,
        }
        if names := [f"--{name}" for name, value in given.items() if value]:
            raise UserError(
                f"{', '.join(names)} would apply to images, and everything here is embedded already. "
                "Give such options to dino embed."
            )


def compare(
    sets: Sets, models: Sequence[Named], embedding: EmbedOptions, classify: Classifier, progress: ProgressBar
) -> dict[str, Any]:
    if not sets.images:
        embedding.refuse_without_images(bool(models))
    if sets.files and len(models) > 1:
        raise UserError(
            "An embeddings file belongs to one model. To compare models, give images for both sets."
        )
    like = sets.files[0] if sets.files else None
    embedders = embedding.embedders(models, sets.images, like) if sets.images else [None]
    if embedders[0]:
        sets.cut_for(embedders[0])
    entries: list[dict[str, Any]] = []
    copies: Barrier = np.empty(0, np.int64), np.empty(0, np.int64)
    for embedder in embedders:
        split = sets.split(embedder, progress)
        # Found once, so that the models are scored alike, unless one could read other files.
        if tuple(map(len, copies)) != (len(split.queries), len(split.references)):
            with progress("Looking for copies", 2 * len(split.queries)) as advance:
                copies = copies_in(split, embedding.hardware.device, advance)
        split = with_copies(split, copies, says=not entries)
        if not entries:
            warn_of_the_sets(split)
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
        warn_unless_above_guessing(entry["model"], scores.summary()["top1"], largest_class(scores.truth))
        if entries and len(baseline.hits) == len(scores.hits):
            change = paired_change(baseline.hits, scores.hits, split.query_units)
            entry["versus_first"] = {"result": change.verdict, **asdict(change)}
        entries.append(entry)
    sources = {id(side.source): side.source.skipped_files for side in (split.references, split.queries)}
    return {
        "references": len(split.references),
        "queries": len(split.queries),
        "classes": len(split.classes),
        "largest_class": largest_class(split.query_classes),
        "protocol": split.description,
        "groups": split.queries.groups.used,
        "copies": int((split.copies[0] >= 0).sum()),
        "skipped_files": sum(sources.values()),
        "shared_files": split.shared_files,
        "unknown_classes": split.unknown_classes,
        "models": entries,
    }
