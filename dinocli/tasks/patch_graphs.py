"""The ONNX graph of a task that reads every patch of an image, whatever its shape."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from dinocli.embedding.embedder import Embedder
from dinocli.weights import onnx


class _Graph(nn.Module):
    def __init__(
        self, embedder: Embedder, head: nn.Module, planes: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.model = embedder.ready
        self.head = head
        self._blocks = embedder.features.blocks
        self._planes = planes

    def forward(self, pixels: Tensor) -> Tensor:
        sides = [side // self.model.patch_size for side in pixels.shape[2:]]
        patches = self.model.backbone.mixed_patches(pixels, self._blocks)
        return self._planes(pixels, patches.unflatten(1, sides))


def graph_writer(
    embedder: Embedder, head: nn.Module, planes: Callable[[Tensor, Tensor], Tensor]
) -> Callable[[Path, dict[str, str], str], None]:
    """Trace `planes`, which maps normalised pixels and their grid to [images, planes, height, width].

    The result writes the file, given its notes and the text of a graph from the planes to the answers.
    """
    model = embedder.model
    rows, columns = embedder.grid
    is_fixed = bool(model.arch.fixed_size)
    # An odd shape, so that the trace cannot take the two sides for one, or for the position table's.
    sides = (rows, columns) if is_fixed else (rows + 1, 2 * columns + 3)
    example = torch.zeros(2, model.arch.channels, *(model.patch_size * side for side in sides))
    traced = onnx.traced(_Graph(embedder, head, planes), example, ["planes"], not is_fixed)
    squashed = replace(embedder.resizer, fit="squash", crop_share=None, resample="bicubic")
    sizing = squashed if is_fixed else rows * columns
    return lambda path, notes, after: onnx.save_with_raw_input(model, traced, path, sizing, notes, after)
