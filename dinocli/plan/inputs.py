"""Resolving a recipe's `data` section: its bands, their range and their normalisation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dinocli.data.options import DecodeOptions, Tiling
from dinocli.data.ranges import measure_moments, measure_range, sample_pixels, with_range
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.tiles import with_mpp
from dinocli.data.views.fitting import Preprocessing
from dinocli.errors import UserError, log
from dinocli.recipe.checks import check_bands, used_bands
from dinocli.recipe.keys import INPUT_KEYS, TILE_KEYS, changed, flatten, from_values
from dinocli.recipe.schema import Data, Recipe
from dinocli.recipe.values import as_tuples
from dinocli.weights.model import Model


def inherit_inputs(recipe: Recipe, source: Preprocessing, source_key: str = "model.init") -> Recipe:
    """What the recipe does not give is as the starting weights have it, if the bands are the same."""
    if source.tile and "data.tile" not in recipe.given:
        recipe = _with_defaults(
            recipe, {key: getattr(source, key.removeprefix("data.")) for key in TILE_KEYS}, source_key
        )
    elif recipe.data.tile and source.tile_mpp:
        recipe = _with_defaults(recipe, {"data.tile_mpp": source.tile_mpp}, source_key)
    theirs = {key: getattr(source, key.removeprefix("data.")) for key in INPUT_KEYS}
    ours = {key: getattr(recipe.data, key.removeprefix("data.")) for key in INPUT_KEYS}
    layout = [key for key in ("data.channels", "data.bands") if key in recipe.given]
    if layout and (ours["data.channels"], ours["data.bands"]) != (
        theirs["data.channels"],
        theirs["data.bands"],
    ):
        return recipe
    if "data.range" not in recipe.given:
        theirs["data.deep_only"] = source.deep_only
    return _with_defaults(recipe, theirs, source_key)


def _with_defaults(recipe: Recipe, theirs: dict[str, Any], source_key: str) -> Recipe:
    inherited = {key: value for key, value in theirs.items() if key not in recipe.given}
    layer = recipe.given[source_key]
    return from_values(flatten(recipe) | inherited, {**dict.fromkeys(inherited, layer), **recipe.given})


def tiling_of(data: Data, is_inherited: bool = False) -> Tiling:
    if not data.tile:
        return Tiling()
    cut = data.tile, data.tile_overlap, data.tile_scale, data.tile_mpp
    return Tiling(*cut, data.keep_blank, data.min_tissue or None, is_inherited)


def suited_to(recipe: Recipe, requested: Recipe, sets: Sequence[ImageSet], decoding: DecodeOptions) -> Recipe:
    """With the slides' resolution and the range of a new run, where it has none."""
    data = recipe.data
    check_bands(data)
    tiling = with_mpp(tiling_of(data), sets, is_asked=bool(requested.data.tile_mpp))
    values: dict[str, Any] = {"data.tile_mpp": tiling.mpp} if data.tile else {}
    if data.range != "auto":
        layout = replace(decoding, channels=data.channels, bands=data.bands, tiling=tiling)
        chosen = with_range(replace(layout, range=data.range, deep_only=data.deep_only), sets)
        values |= {"data.range": chosen.range, "data.deep_only": chosen.deep_only}
    return changed(recipe, values)


def _is_open(recipe: Recipe, name: str) -> bool:
    """Whether the mean or the std has to be measured."""
    data, value = recipe.data, getattr(recipe.data, name)
    if value == "auto" or (data.channels, data.bands) == (3, None):
        return bool(value == "auto")
    if f"data.{name}" not in recipe.given:
        return True  # ImageNet's figures mean nothing for other bands
    if len(value) != len(used_bands(data)):  # a printed recipe lists them, whatever the bands
        log.warning(f"data.{name} has ImageNet's three values, which do not fit these bands. It is measured.")
    return len(value) != len(used_bands(data))


def measure_inputs(recipe: Recipe, images: ImageSet, decoding: DecodeOptions) -> tuple[Recipe, Preprocessing]:
    """The caller sets the size."""
    data = recipe.data
    check_bands(data)
    values: dict[str, Any] = {"range": data.range, "mean": data.mean, "std": data.std}
    wanted = [name for name in ("mean", "std") if _is_open(recipe, name)]
    if wanted or data.range == "auto":
        decoding = replace(decoding, channels=data.channels, bands=data.bands, range=None)
        samples = sample_pixels(images, decoding)
        values["range"] = scale = measure_range(samples, decoding) if data.range == "auto" else data.range
        measured = measure_moments(samples, replace(decoding, range=scale, deep_only=data.deep_only))
        moments = dict(zip(("mean", "std"), as_tuples(measured), strict=True))
        values |= {name: moments[name] for name in wanted}
    preprocessing = Preprocessing(
        channels=data.channels, bands=data.bands, fit=data.fit, deep_only=data.deep_only, **values
    )
    if data.tile:
        preprocessing = replace(
            preprocessing,
            tile=data.tile,
            tile_overlap=data.tile_overlap,
            tile_scale=data.tile_scale,
            tile_mpp=data.tile_mpp,
        )
    return changed(recipe, {f"data.{name}": value for name, value in values.items()}), preprocessing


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
    if data.rgb_bands is None and len(used) > 3:
        raise UserError(
            f"{init.name} takes red, green and blue. Name those bands in data.rgb_bands, such as [4, 3, 2]."
        )
    return [used.index(band) for band in data.rgb_bands or (used * 3)[:3]]
