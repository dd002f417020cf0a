"""A saved predictor as a Python object."""

from functools import cached_property
from typing import Any

from dinocli.api.answering import saved_embedder, task_of
from dinocli.embedding.rows import Row
from dinocli.embedding.sources import ImagesArgument, PathLike, Pixels
from dinocli.hardware import torch_settings_restored
from dinocli.options import Options
from dinocli.tasks.task import Task
from dinocli.weights.model import Model


class Predictor(Model):
    """A model like any other, which also answers for one image."""

    def __init__(self, model: Model) -> None:
        super().__init__(model.backbone, model.preprocessing, model.source, model.step, model.origin)
        self.name = model.name
        self.saved_head = model.saved_head

    @cached_property
    def _task(self) -> Task:
        return task_of(self).saved(saved_embedder(self, Options(strict=True)))

    def __getstate__(self) -> dict[str, Any]:
        """The task holds packed weights, which cannot be copied."""
        return {name: value for name, value in vars(self).items() if name != "_task"}

    @torch_settings_restored()
    def predict(self, image: PathLike | Pixels) -> Row:
        """The row that the command gives for a path, a PIL image or an array.

        For masks, it has `mask`, an array of class numbers, their names as `classes`, and `unfamiliar`.
        """
        return self._task.predict_one(ImagesArgument(image, {}).images())
