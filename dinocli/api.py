"""The public Python functions. docs/interface.md describes them."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from dinocli.data.decode.options import DecodeOptions
from dinocli.data.sources.columns import Columns
from dinocli.data.sources.finding import find_images, refuse_unused_columns
from dinocli.features.embedded import embed_all
from dinocli.features.embedder import Embedder, FeatureSpec, Vectors
from dinocli.features.ranges import decodings_for
from dinocli.hardware import choose_hardware, torch_settings_restored
from dinocli.pictures.report_writer import ReportWriter
from dinocli.recipe.loading import load_recipe
from dinocli.run.run import Run, default_folder
from dinocli.weights import DEFAULT_MODEL, loading
from dinocli.weights.model import Model

PathLike = str | os.PathLike[str]


class Embeddings(NamedTuple):
    embeddings: Vectors
    paths: list[str]
    labels: list[str | None]


def _names(paths: PathLike | Sequence[PathLike]) -> list[str]:
    return [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(path) for path in paths]


def load_model(model: PathLike = DEFAULT_MODEL) -> Model:
    """A run, a weights file, or a Hugging Face id or folder, as a torch module on the CPU."""
    return loading.load_model(os.fspath(model))


@torch_settings_restored()
def embed(
    images: PathLike | Sequence[PathLike],
    model: Model | PathLike = DEFAULT_MODEL,
    *,
    pool: str = "cls",
    size: int | tuple[int, int] | None = None,
    fit: str | None = None,
    l2: bool = False,
    batch_size: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    workers: int = 0,
    strict: bool = False,
    range: tuple[float, float] | Literal["auto"] | None = None,
    full_decode: bool = False,
    path_column: str | None = None,
    label_column: str | None = None,
) -> Embeddings:
    """What `dino embed` writes, in memory. Files that cannot be read are left out of all three fields."""
    features = FeatureSpec(pool, (size, size) if isinstance(size, int) else size, fit, l2)
    decoding = DecodeOptions(workers, strict, None if range == "auto" else range, full_decode)
    columns = Columns(path_column, label_column)
    refuse_unused_columns(_names(images), columns)
    hardware, found = choose_hardware(device, precision), find_images(_names(images), columns)
    loaded = model if isinstance(model, Model) else load_model(model)
    (decoding,) = decodings_for([loaded], decoding, found if range == "auto" else None)
    embedded = embed_all(Embedder(loaded, features, hardware, decoding, batch_size), found)
    return Embeddings(
        embedded.vectors, list(embedded.paths), [embedded.labels[row] for row, _ in enumerate(embedded.paths)]
    )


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
