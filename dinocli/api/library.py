"""The public Python functions. docs/interface.md describes them."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy.typing as npt
from PIL import Image

from dinocli import DEFAULT_MODEL
from dinocli.api import models, predicting
from dinocli.api.predicting import predict_masks
from dinocli.api.scoring import score_by_neighbours
from dinocli.data.annotations import is_mask_set
from dinocli.data.finding import find_images, refuse_unused_columns
from dinocli.data.image_set import InMemory
from dinocli.embedding.embedder import Advance, Embedder, FeatureSpec, Vectors
from dinocli.embedding.embeddings import embed_all
from dinocli.embedding.rows import rows_output, write_rows
from dinocli.embedding.setup import EmbedOptions, decodings_for
from dinocli.errors import as_tuples
from dinocli.hardware import choose_hardware, torch_settings_restored
from dinocli.options import Columns, DecodeOptions, Range, Tiling
from dinocli.reports.page import ReportWriter
from dinocli.training.recipe.recipe_files import load_recipe
from dinocli.training.run import Run, default_folder
from dinocli.weights import loading
from dinocli.weights.model import Model

PathLike = str | os.PathLike[str]
Pixels = Image.Image | npt.NDArray[Any]
Images = PathLike | Pixels | Iterable[PathLike] | Iterable[Pixels]


class _Fields(NamedTuple):
    embeddings: Vectors
    paths: list[str]
    labels: list[str | None]


class Embeddings(_Fields):
    """It unpacks as three, with tiles too."""

    boxes: npt.NDArray[Any] | None = None
    range: Range | None = None


def _names(paths: PathLike | Sequence[PathLike]) -> list[str]:
    return [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(path) for path in paths]


def _sources(images: Any) -> list[str] | InMemory:
    if isinstance(images, Image.Image) or (hasattr(images, "ndim") and images.ndim > 1):
        return InMemory.of(images)
    items = [images] if isinstance(images, str | os.PathLike) else list(images)
    return _names(items) if all(isinstance(each, str | os.PathLike) for each in items) else InMemory.of(items)


def _named(model: Model | PathLike) -> loading.Named:
    return model if isinstance(model, Model) else os.fspath(model)


def _sides(size: int | tuple[int, int] | None) -> tuple[int, int] | None:
    return (size, size) if isinstance(size, int) else size


def _embedding(
    size: int | tuple[int, int] | None,
    layer: int | None,
    device: str,
    precision: str,
    bands: Sequence[int] | None,
    tiling: Tiling,
    strict: bool = False,
) -> EmbedOptions:
    hardware, is_named = choose_hardware(device, precision), precision not in ("auto", "fp32")
    return EmbedOptions(
        hardware,
        DecodeOptions(0, strict, bands=as_tuples(bands), tiling=tiling),
        _sides(size),
        layer=layer,
        names_precision=is_named,
    )


def _no_bar(description: str, total: int) -> AbstractContextManager[Advance]:
    return nullcontext(lambda _: None)


def load_model(model: PathLike = DEFAULT_MODEL) -> Model:
    """A run, a weights file, or a Hugging Face id or folder, as a torch module on the CPU."""
    return loading.load_model(os.fspath(model))


@torch_settings_restored()
def embed(
    images: Images,
    model: Model | PathLike = DEFAULT_MODEL,
    *,
    pool: str = "cls",
    size: int | tuple[int, int] | None = None,
    fit: str | None = None,
    l2: bool = False,
    layer: int | None = None,
    batch_size: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    workers: int = 0,
    strict: bool = False,
    range: Range | Literal["auto"] | None = None,
    full_decode: bool = False,
    path_column: str | None = None,
    label_column: str | None = None,
    bands: Sequence[int] | None = None,
    tile: int | None = None,
    tile_overlap: int | None = None,
    tile_scale: float | None = None,
    tile_mpp: float | None = None,
    min_tissue: float | None = None,
    keep_blank: bool = False,
) -> Embeddings:
    """What `dino embed` writes, in memory. Files that cannot be read are left out of all three fields."""
    features, columns = FeatureSpec(pool, _sides(size), fit, l2, layer), Columns(path_column, label_column)
    hardware, given = choose_hardware(device, precision), _sources(images)
    refuse_unused_columns(given if isinstance(given, list) else [], columns)
    found, loaded = (
        find_images(given, columns) if isinstance(given, list) else given,
        loading.as_model(_named(model)),
    )
    strict |= isinstance(found, InMemory)  # a row that is left out would shift the others unseen
    tiling = Tiling(tile, tile_overlap, tile_scale, tile_mpp, keep_blank, min_tissue)
    decoding = DecodeOptions(
        workers,
        strict,
        None if range == "auto" else range,
        full_decode,
        bands=as_tuples(bands),
        tiling=tiling,
    )
    (decoding,) = decodings_for([loaded], decoding, [found], range == "auto")
    embedder = Embedder(loaded, features, hardware, decoding, batch_size)
    embedded = embed_all(embedder, embedder.cut(found))
    labels = [embedded.labels[row] for row, _ in enumerate(embedded.paths)]
    result = Embeddings(embedded.vectors, list(embedded.paths), labels)
    result.boxes = embedded.places.boxes if embedded.places else None
    result.range = decoding.range
    return result


@torch_settings_restored()
def train(
    recipe: PathLike,
    data: PathLike | Sequence[PathLike] | None = None,
    *,
    eval_data: PathLike | None = None,
    teacher: PathLike | None = None,
    out: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    device: str = "auto",
    workers: int | None = None,
    overwrite: bool = False,
    strict: bool = False,
) -> dict[str, Any]:
    """Run or resume what `dino train` would, and return the object that its `--json` prints."""
    settings = [
        f"{key}={json.dumps(value, default=os.fspath, ensure_ascii=False)}"
        for key, value in (overrides or {}).items()
    ]
    given = {"data.train": data and _names(data), "data.eval": eval_data and os.fspath(eval_data)}
    given["distill.teacher"] = teacher and os.fspath(teacher)
    requested = load_recipe(
        os.fspath(recipe), settings, {key: value for key, value in given.items() if value}
    )
    folder = Path(out) if out else default_folder(os.fspath(recipe))
    run = Run(requested, folder, device, DecodeOptions(workers, strict), overwrite)
    return run.train([ReportWriter(run.folder)])


@torch_settings_restored()
def predict(
    images: Images,
    examples: PathLike,
    model: Model | PathLike | None = None,
    *,
    out: PathLike | None = None,
    overwrite: bool = False,
    size: int | tuple[int, int] | None = None,
    layer: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    bands: Sequence[int] | None = None,
    tile: int | None = None,
    tile_overlap: int | None = None,
    tile_scale: float | None = None,
    tile_mpp: float | None = None,
    min_tissue: float | None = None,
    keep_blank: bool = False,
) -> dict[str, Any]:
    """What `dino predict --json` prints. Without `out`, the rows are in it as `predictions`."""
    given, source, path = _sources(images), os.fspath(examples), Path(out) if out else None
    found = predicting.open_images(given, Columns()) if isinstance(given, list) else given
    tiling = Tiling(tile, tile_overlap, tile_scale, tile_mpp, keep_blank, min_tissue)
    embedding = _embedding(size, layer, device, precision, bands, tiling, isinstance(found, InMemory))
    named = None if model is None else _named(model)
    if is_mask_set(source):
        return predict_masks(found, source, path, overwrite, named, embedding, _no_bar)
    if path is None:
        prediction = predicting.Prediction(found, source, named, embedding, Columns(), _no_bar)
        return {"predictions": list(prediction.rows(lambda _: None)), **prediction.summary(), "file": None}
    are_files = isinstance(given, list)
    with rows_output(
        "predict", path, overwrite, [source, *(given if isinstance(given, list) else [])]
    ) as target:
        prediction = predicting.Prediction(found, source, named, embedding, Columns(), _no_bar, target)
        write_rows(target, prediction.schema, prediction.rows(lambda _: None), are_files)
    return prediction.summary() | {"file": str(path)}


@torch_settings_restored()
def knn_eval(
    reference: PathLike,
    query: PathLike | None = None,
    *,
    models: Model | PathLike | Sequence[Model | PathLike] = (),
    k: int | Sequence[int] = (),
    temperature: float | None = None,
    size: int | tuple[int, int] | None = None,
    layer: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    bands: Sequence[int] | None = None,
    tile: int | None = None,
    tile_overlap: int | None = None,
    tile_scale: float | None = None,
    tile_mpp: float | None = None,
    min_tissue: float | None = None,
    keep_blank: bool = False,
) -> dict[str, Any]:
    """What `dino knn-eval --json` prints."""
    sources = _names([reference, query] if query else [reference])
    named = list(map(_named, [models] if isinstance(models, Model | str | os.PathLike) else models))
    tiling = Tiling(tile, tile_overlap, tile_scale, tile_mpp, keep_blank, min_tissue)
    embedding, ks = (
        _embedding(size, layer, device, precision, bands, tiling),
        [k] if isinstance(k, int) else k,
    )
    return score_by_neighbours(sources, named, ks, temperature, embedding, Columns(), _no_bar)


@torch_settings_restored()
def export(
    model: Model | PathLike,
    format: str,
    out: PathLike,
    *,
    size: int | None = None,
    raw_input: bool = False,
    int8: bool = False,
    calibrate: PathLike | None = None,
    check_on: PathLike | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """What `dino export --json` prints."""
    images = (None if each is None else os.fspath(each) for each in (calibrate, check_on))
    return models.export(
        _named(model), format, Path(out), size, raw_input, int8, next(images), next(images), overwrite
    )
