"""A saved predictor as a Python object."""

from functools import cached_property
from typing import Any

from dinocli.api.answering import saved_embedder
from dinocli.api.arguments import Given, PathLike, Pixels
from dinocli.api.classifier import Classifier
from dinocli.api.detector import Detector
from dinocli.api.segmenter import Segmenter
from dinocli.data.tiles import for_stitching, into_tiles
from dinocli.embedding.rows import Row
from dinocli.errors import UserError
from dinocli.hardware import torch_settings_restored
from dinocli.options import Options
from dinocli.weights.model import Model


class Predictor(Model):
    """A model like any other, which also answers for one image."""

    def __init__(self, model: Model) -> None:
        super().__init__(model.backbone, model.preprocessing, model.source, model.step, model.origin)
        self.name, self.saved_head = model.name, model.saved_head

    @cached_property
    def _answerer(self) -> Classifier | Segmenter | Detector:
        assert self.saved_head is not None
        kinds: dict[str, type[Classifier | Segmenter | Detector]] = {
            "classes": Classifier,
            "masks": Segmenter,
            "anomalies": Detector,
        }
        embedder = saved_embedder(self, Options(strict=True))
        return kinds[self.saved_head.task].saved(embedder)

    def __getstate__(self) -> dict[str, Any]:
        """The answerer holds packed weights, which cannot be copied."""
        return {name: value for name, value in vars(self).items() if name != "_answerer"}

    @torch_settings_restored()
    def predict(self, image: PathLike | Pixels) -> Row:
        """The row that the command gives for a path, a PIL image or an array.

        For masks, it has `mask`, an array of class numbers, their names as `classes`, and `unfamiliar`.
        """
        answerer = self._answerer
        embedder, images = answerer.embedder, Given(image, {}).images()
        assert embedder is not None
        if isinstance(answerer, Segmenter):
            return {"path": images.path(0), **answerer.answer(answerer.cut(images, silent=True))}
        decoding = embedder.decoding if isinstance(answerer, Classifier) else for_stitching(embedder.decoding)
        images = into_tiles(images, decoding, silent=True)
        if len(images) > 1:
            function = "anomalies" if isinstance(answerer, Detector) else "predict"
            raise UserError(
                f"That is {len(images):,} images or tiles. dinocli.{function} gives a row for each."
            )
        (row,) = answerer.rows(images)
        return row
