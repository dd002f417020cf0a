"""Self-supervised DINOv2 pretraining. The names in `__all__` are the whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dinocli.errors import DinoError

if TYPE_CHECKING:
    from dinocli.api.library import embed, export, knn_eval, load_model, predict, train

__version__ = "0.1.0"
DEFAULT_MODEL = "facebook/dinov2-small"  # here, so that `--help` can name it without importing torch
__all__ = ["DinoError", "embed", "export", "knn_eval", "load_model", "predict", "train"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `dino --help` does not wait for torch.
    if name in __all__:
        return getattr(import_module("dinocli.api.library"), name)
    raise AttributeError(f"module 'dinocli' has no attribute {name!r}")
