"""Resolving a recipe's `data` section: its bands, their range and their normalisation."""

from dataclasses import replace
from typing import Any

from dinocli.data.decode.options import DecodeOptions, as_tuples
from dinocli.data.decode.statistics import measure_moments, measure_range, sample_pixels
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.views.fitting import Preprocessing
from dinocli.errors import UserError
from dinocli.recipe.checks import check_bands, used_bands
from dinocli.recipe.keys import changed
from dinocli.recipe.schedules import resolved
from dinocli.recipe.schema import Data, Recipe
from dinocli.weights.model import Model


def preprocessing_of(recipe: Recipe) -> Preprocessing:
    data = recipe.data
    assert data.range != "auto"
    return Preprocessing(
        recipe.crops.global_.size,
        resolved(data.mean),
        resolved(data.std),
        data.range,
        data.channels,
        data.bands,
    )


def _inherited(data: Data, init: Model) -> dict[str, Any]:
    """What the recipe leaves at its default is as the starting weights have it, if the bands are the same."""
    theirs, default = init.preprocessing, Data()
    if (data.channels, data.bands) not in ((3, None), (theirs.channels, theirs.bands)):
        return {}
    names = ("channels", "bands", "range", "mean", "std")
    return {
        f"data.{name}": getattr(theirs, name)
        for name in names
        if getattr(data, name) == getattr(default, name)
    }


def with_inputs(recipe: Recipe, init: Model | None, images: ImageSet, decoding: DecodeOptions) -> Recipe:
    recipe = changed(recipe, _inherited(recipe.data, init)) if init else recipe
    data, default = recipe.data, Data()
    check_bands(data)
    # ImageNet's figures mean nothing for other bands.
    is_rgb = (data.channels, data.bands) == (3, None)
    wanted = [
        name
        for name in ("mean", "std")
        if getattr(data, name) == "auto" or (not is_rgb and getattr(data, name) == getattr(default, name))
    ]
    if not wanted and data.range != "auto":
        return recipe
    samples = sample_pixels(images, replace(decoding, channels=data.channels, bands=data.bands))
    scale = as_tuples(measure_range(samples)) if data.range == "auto" else data.range
    moments = dict(zip(("mean", "std"), measure_moments(samples, scale), strict=True))
    return changed(recipe, {"data.range": scale} | {f"data.{name}": moments[name] for name in wanted})


def channel_places(data: Data, init: Model) -> list[int]:
    """For each channel of the starting weights, its place among the bands in use."""
    theirs, used = init.preprocessing, used_bands(data)
    layout = data.channels, data.bands
    if layout == (theirs.channels, theirs.bands) and (data.rgb_bands is None or layout != (3, None)):
        return list(range(len(used)))
    if init.arch.channels != 3:
        raise UserError(
            f"{init.name} takes {init.arch.channels} bands of {theirs.channels}. Set data.channels and "
            "data.bands as it has them."
        )
    if data.rgb_bands is None and len(used) not in (1, 3):
        raise UserError(
            f"{init.name} takes red, green and blue. Name those bands in data.rgb_bands, such as [4, 3, 2]."
        )
    return [used.index(band) for band in data.rgb_bands or (used * 3)[:3]]
