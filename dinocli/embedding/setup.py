"""The one range of values, choice of bands and tiling by which a command's models read its images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dinocli import DEFAULT_MODEL
from dinocli.data.image_set import ImageSet
from dinocli.data.preprocessing import usual_share
from dinocli.data.ranges import IMAGES_MEASURED, measure_range, range_in_words, sample_pixels, with_range
from dinocli.data.tiles import sample_of_tiles, with_mpp
from dinocli.embedding.embedder import Embedder, FeatureSpec
from dinocli.embedding.embeddings import Embedded, check_alike, provenance
from dinocli.embedding.patches import patch_embedder
from dinocli.errors import UserError, as_tuples, log
from dinocli.hardware import Hardware
from dinocli.options import DecodeOptions, Tiling
from dinocli.weights.loading import Named, as_model
from dinocli.weights.model import Model


def decodings_for(
    models: Sequence[Model],
    decoding: DecodeOptions,
    sets: Sequence[ImageSet],
    measures_range: bool = False,
    like: Mapping[str, Any] | None = None,
) -> list[DecodeOptions]:
    """One for each model. Those that take the same bands see the same pixels, so a comparison is fair.

    What neither the options, the embedding file of `like` nor a model says is decided on the first of `sets`.
    """
    given, tiling = decoding, decoding.tiling
    if like:
        tiling = tiling.or_else(Tiling(*like.get("tile", ())))
        decoding = replace(decoding, bands=decoding.bands or as_tuples(like.get("bands")))
        if not decoding.range:
            decoding = replace(
                decoding, range=as_tuples(like.get("range")), deep_only=like.get("deep_only", False)
            )
    if tiled := [model for model in models if model.preprocessing.tile]:
        tiling = tiling.or_else(tiled[0].preprocessing.tiling)
    decoding = replace(decoding, tiling=with_mpp(tiling, sets, is_asked=bool(given.tiling.mpp)))
    # Files of earlier releases scaled each image by its type, and their queries must be scaled so too.
    follows_type = bool(like) and "deep_only" not in (like or ())
    families: dict[object, list[Model]] = {}
    for model in models:
        families.setdefault((model.preprocessing.channels, model.preprocessing.bands), []).append(model)
    chosen: dict[Model, DecodeOptions] = {}
    for family in families.values():
        first = next((model for model in family if model.preprocessing.range), family[0])
        options = first.preprocessing.applied_to(replace(decoding, bands=_bands_for(first, decoding.bands)))
        if measures_range and not decoding.range:
            sample = sample_pixels(sample_of_tiles(sets[0], options, IMAGES_MEASURED), options)
            options = replace(options, range=measure_range(sample, options), deep_only=False)
            log.info(f"Measured the range from black to white: {range_in_words(options.range)}.")
        elif not follows_type:
            options = with_range(options, sets)
        if not decoding.range and len({model.preprocessing.range for model in family} - {None}) > 1:
            log.warning(
                f"The models were saved with different ranges. All get {range_in_words(options.range)}, "
                "so that they see the same pixels. --range sets another."
            )
        chosen |= dict.fromkeys(family, options)
    return [chosen[model] for model in models]


def _bands_for(model: Model, bands: tuple[int, ...] | None) -> tuple[int, ...] | None:
    """One band is shown to a model of colour as grey, and two as magenta and green."""
    wanted = model.arch.channels
    if bands and wanted == 3 > len(bands):
        return (bands * 3)[:3]
    if bands and len(bands) != wanted:
        raise UserError(f"--bands names {len(bands)} bands, and {model.name} takes {wanted}.")
    return bands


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
