"""The one range of values, choice of bands and tiling by which a command's models read its images."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dinocli.data.options import DecodeOptions, Tiling
from dinocli.data.ranges import IMAGES_MEASURED, measure_range, range_in_words, sample_pixels, with_range
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.tiles import sample_of_tiles, with_mpp
from dinocli.errors import UserError, log
from dinocli.recipe.values import as_tuples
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
