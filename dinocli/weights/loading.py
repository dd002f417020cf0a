"""Loading any kind of MODEL."""

import os
from pathlib import Path

from dinocli import DEFAULT_MODEL
from dinocli.errors import UserError, log
from dinocli.weights import onnx
from dinocli.weights.foreign import (
    CONFIG,
    from_bare_tensors,
    load_file,
    load_folder,
    read_any,
    read_json,
    read_parts,
    weights_in,
)
from dinocli.weights.lora import ADAPTER_CONFIG, ADAPTER_FILES, Adapter
from dinocli.weights.model import Model
from dinocli.weights.native import BEST, LAST, is_ours, load_weights
from dinocli.weights.sharded_checkpoint import METADATA, read_backbones
from dinocli.weights.translating import backbone_in

_SUFFIXES = (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".tar", ".onnx")
Named = Model | str


def as_model(model: Named) -> Model:
    return model if isinstance(model, Model) else load_model(model)


def load_model(name: str | None = None) -> Model:
    if name is None:
        name = DEFAULT_MODEL
        log.info(f"No model was given, so {name} is used.")
    model = _load(name).eval()
    model.name = name
    step = "" if model.step is None else f" (step {model.step:,})"
    # A hub model's file is deep in the cache, and its id says more.
    is_local = os.path.exists(os.path.expanduser(name))
    file = model.source if is_local else f"{name}/{Path(model.source).name}"
    log.info(f"Loaded {file}{step}.")
    return model


def _load(name: str) -> Model:
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return _load_from_folder(path)
    if os.path.isfile(path):
        if path.suffix.lower() == ".safetensors" and is_ours(path):
            return load_weights(path)
        if path.name in ADAPTER_FILES:
            return _load_adapted(path.parent)
        if path == weights_in(path.parent) and path.with_name(CONFIG).exists():
            return load_folder(path.parent, name)
        if path.suffix.lower() not in _SUFFIXES:
            raise UserError(
                f"{name} is not a model. Give a run, a model's folder or id, or a file ending in "
                f"{', '.join(_SUFFIXES)}."
            )
        return onnx.load_onnx(path) if path.suffix.lower() == ".onnx" else load_file(path)
    return _load_from_hub(name)


def _load_from_hub(name: str, adapter: Adapter | None = None) -> Model:
    # `runs/typo` has the form of a hub id too, but is not one, and should not be sent anywhere.
    owner = name.partition("/")[0]
    if (
        name.partition("@")[0].count("/") != 1
        or Path(name).suffix in _SUFFIXES
        or owner == "runs"
        or os.path.isdir(owner)
    ):
        advice = f" A Hugging Face id has the form {DEFAULT_MODEL}." if "/" not in name else ""
        if adapter:
            advice = f" Correct base_model_name_or_path in {adapter.source}/{ADAPTER_CONFIG}."
        raise UserError(f"There is no model file or folder {name}.{advice}")
    from dinocli.weights.hub import fetch  # the hub client is slow to import

    folder = fetch(name)
    model = load_folder(folder, name, adapter)
    model.origin = model.origin | {"model": name.partition("@")[0], "commit": folder.name}
    return model


def _load_from_folder(folder: Path) -> Model:
    for file in (BEST, LAST):
        if (folder / file).exists():
            return load_weights(folder / file)
    if (folder / ADAPTER_CONFIG).exists() and not weights_in(folder):
        return _load_adapted(folder)
    if (folder / CONFIG).exists():
        return load_folder(folder, str(folder))
    if weights := weights_in(folder):
        return from_bare_tensors(backbone_in(read_parts(weights), str(weights)), weights)
    if (folder / METADATA).exists():
        return from_bare_tensors(backbone_in(read_backbones(folder), str(folder)), folder)
    if any(folder.glob("*.distcp")):
        raise UserError(f"{folder} lacks the hidden file {METADATA}, which lists its shards. Copy that too.")
    raise UserError(
        f"{folder} holds no model: it has none of {BEST}, {LAST} and {CONFIG}. If it has weights under "
        "another name, give that file."
    )


def _load_adapted(folder: Path) -> Model:
    weights = next((folder / name for name in ADAPTER_FILES if (folder / name).exists()), None)
    if weights is None or not (folder / ADAPTER_CONFIG).exists():
        raise UserError(f"{folder} is not a whole adapter. It needs {ADAPTER_CONFIG} and {ADAPTER_FILES[0]}.")
    adapter = Adapter(str(folder), read_json(folder / ADAPTER_CONFIG), read_any(weights))
    base = adapter.base
    log.info(f"{folder} is a LoRA adapter, and is merged into its base model {base}.")
    if os.path.isdir(base):
        model = load_folder(Path(base), base, adapter)
    else:
        revision = adapter.config.get("revision")
        model = _load_from_hub(f"{base}@{revision}" if revision else base, adapter)
    model.source = str(weights)
    return model
