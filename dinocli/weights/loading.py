"""Loading any kind of MODEL."""

import os
from pathlib import Path

from dinocli.errors import UserError, log
from dinocli.weights import DEFAULT_MODEL
from dinocli.weights.huggingface import CONFIG, load_folder
from dinocli.weights.meta import load_pth
from dinocli.weights.model import Model
from dinocli.weights.native import BEST, LAST, load_weights

_READERS = {".safetensors": load_weights, ".pth": load_pth, ".pt": load_pth}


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
        if path.suffix.lower() not in _READERS:
            raise UserError(
                f"{name} is not a model. Give a run, a .safetensors or .pth file, or a Hugging Face model."
            )
        return _READERS[path.suffix.lower()](path)
    # `runs/typo` has the form of a hub id too, but is not one, and should not be sent anywhere.
    owner = name.partition("/")[0]
    if name.count("/") != 1 or path.suffix in _READERS or owner == "runs" or os.path.isdir(owner):
        advice = f" A Hugging Face id has the form {DEFAULT_MODEL}." if "/" not in name else ""
        raise UserError(f"There is no model file or folder {name}.{advice}")
    from dinocli.weights.hub import fetch  # the hub client is slow to import

    return load_folder(fetch(name), name)


def _load_from_folder(folder: Path) -> Model:
    for file in (BEST, LAST):
        if (folder / file).exists():
            return load_weights(folder / file)
    if (folder / CONFIG).exists():
        return load_folder(folder, str(folder))
    raise UserError(f"{folder} holds no model: it has none of {BEST}, {LAST} and {CONFIG}.")
