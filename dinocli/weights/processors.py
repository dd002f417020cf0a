"""A foreign model's preprocessing, from its image processor or from timm's configuration."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dinocli.data.views.fitting import Preprocessing
from dinocli.errors import UserError, log
from dinocli.recipe.values import as_tuples
from dinocli.weights.model import SINCE_VERSION_4

PILLOW_FILTERS = {"bilinear": 2, "bicubic": 3}
NOTE = "dinocli"  # what only we record, in either library's file
_DEFAULTS: dict[str, dict[str, Any]] = {
    "Bit": {"size": {"shortest_edge": 256}, "do_center_crop": True, "crop_size": 224, "resample": 3},
    "ViT": {"size": 224, "resample": 2, "image_mean": 0.5, "image_std": 0.5},
    "DINOv3": {"size": 224, "resample": 2},
}


class _Reader:
    def __init__(self, source: str, patch_size: int, channels: int) -> None:
        self._source, self._patch_size, self._channels = source, patch_size, channels

    def depart(self, theirs: str, ours: str) -> None:
        log.warning(f"The preprocessing of {self._source} {theirs}. Here {ours}, so features will differ.")

    def _for_each_channel(self, values: Any, scale: float) -> tuple[float, ...]:
        values = [values] * self._channels if isinstance(values, int | float) else values
        if len(values) != self._channels:
            raise UserError(
                f"{self._source} takes {self._channels} channels, and has no mean and std for each."
            )
        return tuple(value / scale for value in values)

    def finish(
        self,
        shape: tuple[int, int],
        resized: int,
        fit: str,
        resample: str,
        mean: Any,
        std: Any,
        scale: float = 1,
    ) -> Preprocessing:
        size = max(self._patch_size, min(shape) // self._patch_size * self._patch_size)
        if shape != (size, size):
            self.depart(
                f"gives {shape[0]} × {shape[1]} pixels", f"it is {size} × {size} unless --size is given"
            )
        if resized < min(shape):
            self.depart("pads the resized image", "it is enlarged")
        if resample not in PILLOW_FILTERS:
            self.depart(f"resamples with the filter {resample}", "it is bicubic")
        mean, std = (self._for_each_channel(each, scale) for each in (mean, std))
        return Preprocessing(mean=mean, std=std, channels=self._channels).resizing(
            size,
            max(size, round(resized * size / min(shape))),
            fit,
            resample if resample in PILLOW_FILTERS else "bicubic",
        )


def _shape(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size["height"], size["width"])


def _with_note(preprocessing: Preprocessing, settings: Mapping[str, Any]) -> Preprocessing:
    """Our own exports keep the fit that they were written with."""
    if NOTE not in settings:
        return preprocessing.of_released_model()
    return replace(preprocessing, **{key: as_tuples(value) for key, value in settings[NOTE].items()})


def note_of(preprocessing: Preprocessing) -> dict[str, Any]:
    names = [
        "range",
        "channels",
        "bands",
        *(("tile", "tile_overlap", "tile_scale") if preprocessing.tile else ()),
        *(name for name in SINCE_VERSION_4 if getattr(preprocessing, name)),
    ]
    return {NOTE: {name: getattr(preprocessing, name) for name in names}}


def from_transformers(
    given: Mapping[str, Any], model_type: str, source: str, patch_size: int, channels: int
) -> Preprocessing:
    """As in `transformers`, a file that names no class has that of the model's type."""
    named = given.get("image_processor_type") or given.get("feature_extractor_type")
    kind = str(named or {"vit": "ViT", "dinov3_vit": "DINOv3"}.get(model_type, "Bit"))
    family = next(
        (name for name in _DEFAULTS if kind.startswith(name)), "Bit" if "crop_size" in given else "ViT"
    )
    settings: dict[str, Any] = {
        "image_mean": Preprocessing.mean,
        "image_std": Preprocessing.std,
        **_DEFAULTS[family],
    }
    settings |= {key: value for key, value in given.items() if value is not None}
    reader, size = _Reader(source, patch_size, channels), settings["size"]
    size = {"shortest_edge": size} if isinstance(size, int) and family == "Bit" else size
    keeps_shape = isinstance(size, dict) and bool(size.get("shortest_edge"))
    shape = resized = _shape(size["shortest_edge"] if keeps_shape else size)
    if settings.get("do_center_crop"):
        shape = _shape(settings["crop_size"])
    elif keeps_shape:
        reader.depart("keeps each image's shape", "images that are not square are cropped")
    if not settings.get("do_resize", True):
        reader.depart("does not resize", "images are resized")
    if not settings.get("do_normalize", True):
        settings |= {"image_mean": 0, "image_std": 1}
    scale = (
        round(255 * settings.get("rescale_factor", 1 / 255), 9) if settings.get("do_rescale", True) else 255
    )
    resample = {code: name for name, code in PILLOW_FILTERS.items()}.get(
        settings["resample"], str(settings["resample"])
    )
    fit, moments = "crop" if keeps_shape else "squash", (settings["image_mean"], settings["image_std"])
    return _with_note(reader.finish(shape, min(resized), fit, resample, *moments, scale), settings)


def from_timm(settings: Mapping[str, Any], source: str, patch_size: int, channels: int) -> Preprocessing:
    reader, (_, height, width) = (
        _Reader(source, patch_size, channels),
        settings.get("input_size", (3, 224, 224)),
    )
    mode, resized = (
        settings.get("crop_mode", "center"),
        int(min(height, width) / (settings.get("crop_pct") or 0.875)),
    )
    if mode not in ("center", "squash"):
        reader.depart(f"has the crop mode {mode}", "the centre is cropped")
    fit, resample = "squash" if mode == "squash" else "crop", settings.get("interpolation", "bicubic")
    moments = settings.get("mean", Preprocessing.mean), settings.get("std", Preprocessing.std)
    return _with_note(reader.finish((height, width), resized, fit, resample, *moments), settings)
