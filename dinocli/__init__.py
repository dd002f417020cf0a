"""Self-supervised DINOv2 pretraining. The names in `__all__` are the whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dinocli.errors import DinoError

if TYPE_CHECKING:
    from dinocli.api.auditing import audit
    from dinocli.api.features import embed, neighbors
    from dinocli.api.listing_recipes import recipes
    from dinocli.api.models import export, info, load_model
    from dinocli.api.predicting import anomalies, predict
    from dinocli.api.runs import report, train, visualize
    from dinocli.api.scoring import knn_eval, linear_eval
    from dinocli.api.selecting import select

__version__ = "0.2.0"
DEFAULT_MODEL = "facebook/dinov2-small"  # here, so that `--help` can name it without importing torch
__all__ = [
    "DinoError",
    "anomalies",
    "audit",
    "embed",
    "export",
    "info",
    "knn_eval",
    "linear_eval",
    "load_model",
    "neighbors",
    "predict",
    "recipes",
    "report",
    "select",
    "train",
    "visualize",
]
_MODULES = {
    "auditing": ("audit",),
    "features": ("embed", "neighbors"),
    "listing_recipes": ("recipes",),
    "models": ("export", "info", "load_model"),
    "predicting": ("anomalies", "predict"),
    "runs": ("report", "train", "visualize"),
    "scoring": ("knn_eval", "linear_eval"),
    "selecting": ("select",),
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `dino --help` does not wait for torch, nor `predict` for the trainer.
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"dinocli.api.{module}"), name)
    raise AttributeError(f"module 'dinocli' has no attribute {name!r}")
