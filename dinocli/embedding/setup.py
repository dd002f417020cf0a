"""From options and names of models to embedders that all see the same pixels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dinocli.data.image_set import ImageSet
from dinocli.data.preprocessing import usual_share
from dinocli.data.ranges import IMAGES_MEASURED, measure_range, range_in_words, sample_pixels, with_range
from dinocli.data.tiles import sample_of_tiles, with_mpp
from dinocli.embedding.embedder import Embedder, FeatureSpec
from dinocli.embedding.embeddings import Embedded, Labelled, check_alike, provenance
from dinocli.embedding.patches import patch_embedder
from dinocli.errors import UserError, as_tuples, log
from dinocli.model.vit.transformer import Architecture
from dinocli.options import DecodeOptions, Options, Tiling
from dinocli.weights.loading import Named, as_model, load_model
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
    given = decoding
    tiling = decoding.tiling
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


def load_embedders(
    options: Options,
    names: Sequence[Named],
    sets: Sequence[ImageSet],
    like: Embedded | None = None,
    l2: bool = False,
) -> list[Embedder]:
    """One for each model, for images that will be compared with `like`. The references come first in `sets`.

    All are loaded at once, so that a mistyped name does not wait behind another model's work.
    """
    known = like.made_with if like else {}
    if like and not known and not names:
        raise UserError("The embeddings file does not record its model. Name it with --model.")
    size = options.sides or as_tuples(known.get("size"))
    fit = options.fit or known.get("fit")
    pool = options.pool or known.get("pool", "cls")
    layer = options.layer or known.get("layer")
    features = FeatureSpec(pool, size, fit, known.get("l2", l2), layer)
    if fit and not options.fit:
        features = replace(features, crop_share=known.get("resizing", [None, usual_share(fit)])[1])
    models = [as_model(name) for name in names] or [load_model(known.get("model"))]
    decodings = decodings_for(models, options.decoding, sets, options.range == "auto", known)
    embedders = [
        Embedder(model, features, options.hardware, each, options.batch_size)
        for model, each in zip(models, decodings, strict=True)
    ]
    if like:
        check_alike(known, provenance(embedders[0]), "The file", "the images")
    return embedders


def models_for_patches(
    options: Options, names: Sequence[Named], sets: Sequence[ImageSet]
) -> list[tuple[Model, DecodeOptions]]:
    options.refuse("pool fit", "would have no effect: each image's patches are taken whole.")
    models = [as_model(name) for name in names] or [load_model()]
    return list(
        zip(models, decodings_for(models, options.decoding, sets, options.range == "auto"), strict=True)
    )


def load_patch_embedders(
    options: Options, names: Sequence[Named], sets: Sequence[ImageSet]
) -> list[Embedder]:
    """As `load_embedders`, for `patch_grids`."""
    return [
        patch_embedder(
            model, options.hardware, decoding, options.sides, options.layer, batch_size=options.batch_size
        )
        for model, decoding in models_for_patches(options, names, sets)
    ]


def mixed_patch_embedder(
    options: Options,
    names: Sequence[Named],
    sets: Sequence[ImageSet],
    blocks_of: Callable[[int], tuple[tuple[int, ...], ...]],
    stops_early: bool = False,
) -> Embedder:
    """`blocks_of` chooses a ViT's blocks, up to the deepest that is read. Other networks give their last."""
    ((model, decoding),) = models_for_patches(options, names, sets)
    deepest = options.layer or (model.arch.middle_depth if stops_early else model.arch.depth)
    blocks = blocks_of(deepest) if isinstance(model.arch, Architecture) else ((model.arch.depth,),)
    return patch_embedder(
        model,
        options.hardware,
        decoding,
        options.sides,
        options.layer,
        blocks=blocks,
        batch_size=options.batch_size,
    )


def refuse_without_images(options: Options, names: Sequence[Named]) -> None:
    reason = (
        "would apply to images, and everything here is embedded already. Give such options to dino embed."
    )
    options.refuse("range bands full_decode size pool fit layer", reason)
    options.refuse("tile tile_overlap tile_scale tile_mpp min_tissue keep_blank", reason)
    if names or options.precision not in ("auto", "fp32"):
        raise UserError(f"{'--model' if names else '--precision'} {reason}")


def embedder_for(
    options: Options, names: Sequence[Named], sets: Sequence[Labelled], is_needed: bool = False
) -> Embedder | None:
    """The embedder for classes, unless all is embedded. Images beside an embedding file follow that."""
    files = [each for each in sets if isinstance(each, Embedded)]
    images = [each for each in sets if isinstance(each, ImageSet)]
    if options.pool == "patches" or any(each.vectors.ndim != 2 for each in files):
        raise UserError("This needs one vector for each image. Embed it without --pool patches.")
    if len(files) > 1:
        check_alike(files[0].made_with, files[1].made_with, "The examples", "the images")
    if not files and not options.pool:
        options = replace(options, pool="layers")
    if images or is_needed:
        return load_embedders(options, names, images, files[0] if files else None)[0]
    refuse_without_images(options, names)
    return None
