"""The one range of pixel values, and the one tiling, by which a command's models read its images."""

from collections.abc import Sequence
from dataclasses import replace

from dinocli.data.decode.options import DecodeOptions
from dinocli.data.decode.statistics import IMAGES_MEASURED, measure_range, sample_pixels
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.tiles import sample_of_tiles
from dinocli.errors import log, some
from dinocli.recipe.keys import shown
from dinocli.weights.model import Model


def decodings_for(
    models: Sequence[Model], decoding: DecodeOptions, measured_on: ImageSet | None
) -> list[DecodeOptions]:
    """One for each model. Those that take the same bands see the same pixels, so a comparison is fair."""
    tiled = [model for model in models if model.preprocessing.tile]
    if tiled:
        decoding = replace(decoding, tiling=decoding.tiling.or_else(tiled[0].preprocessing.tiling))
    families: dict[object, list[Model]] = {}
    for model in models:
        families.setdefault((model.preprocessing.channels, model.preprocessing.bands), []).append(model)
    chosen: dict[Model, DecodeOptions] = {}
    for family in families.values():
        first = next((model for model in family if model.preprocessing.range), family[0])
        options = first.preprocessing.applied_to(decoding)
        if measured_on is not None:
            sample = sample_of_tiles(measured_on, options, IMAGES_MEASURED)
            options = replace(options, range=measure_range(sample_pixels(sample, options), options))
            ends = dict.fromkeys(f"{black:g} to {white:g}" for black, white in options.range or ())
            log.info(f"Measured the range from black to white: {some(ends)}.")
        elif not decoding.range and any(model.preprocessing.range != options.range for model in family):
            log.warning(
                f"The models were saved with different ranges. All get that of {first.name}, "
                f"{shown(options.range)}, so that they see the same pixels. --range sets another."
            )
        chosen |= dict.fromkeys(family, replace(decoding, range=options.range))
    return [chosen[model] for model in models]
