"""Loading any kind of MODEL."""

import os
from pathlib import Path

from dinocli import DEFAULT_MODEL
from dinocli.errors import UserError, log
from dinocli.weights import onnx
from dinocli.weights.foreign import CONFIG, WEIGHT_FILES, load_file, load_folder
from dinocli.weights.model import Model
from dinocli.weights.native import BEST, LAST, is_ours, load_weights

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
        is_first_choice = path.name == next(
            (each for each in WEIGHT_FILES if path.with_name(each).exists()), ""
        )
        if is_first_choice and path.with_name(CONFIG).exists():
            return load_folder(path.parent, name)
        if path.suffix.lower() not in _SUFFIXES:
            raise UserError(
                f"{name} is not a model. Give a run, a model's folder or id, or a file ending in "
                f"{', '.join(_SUFFIXES)}."
            )
        return onnx.load_onnx(path) if path.suffix.lower() == ".onnx" else load_file(path)
    # `runs/typo` has the form of a hub id too, but is not one, and should not be sent anywhere.
    owner = name.partition("/")[0]
    if (
        name.partition("@")[0].count("/") != 1
        or path.suffix in _SUFFIXES
        or owner == "runs"
        or os.path.isdir(owner)
    ):
        advice = f" A Hugging Face id has the form {DEFAULT_MODEL}." if "/" not in name else ""
        raise UserError(f"There is no model file or folder {name}.{advice}")
    from dinocli.weights.hub import fetch  # the hub client is slow to import

    folder = fetch(name)
    model = load_folder(folder, name)
    model.origin = model.origin | {"model": name.partition("@")[0], "commit": folder.name}
    return model


def _load_from_folder(folder: Path) -> Model:
    for file in (BEST, LAST):
        if (folder / file).exists():
            return load_weights(folder / file)
    if (folder / CONFIG).exists():
        return load_folder(folder, str(folder))
    raise UserError(f"{folder} holds no model: it has none of {BEST}, {LAST} and {CONFIG}.")
