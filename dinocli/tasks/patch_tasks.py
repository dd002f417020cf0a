"""What the tasks share that read every patch: finding their images, keeping a fit, and the ONNX graph."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dinocli.data.annotations.mask_layouts import one_side
from dinocli.data.annotations.mask_set import annotation_files
from dinocli.data.finding import refuse_unused_columns
from dinocli.data.image_set import ImageSet
from dinocli.data.stacks import with_pages_as_bands
from dinocli.embedding.embedder import Embedder
from dinocli.embedding.embeddings import Labelled
from dinocli.embedding.kept import KeptWork, digest, settings_of, stamp_of
from dinocli.embedding.patches import Patches
from dinocli.errors import UserError
from dinocli.files import STANDARD_OUTPUT, DefaultName, Output, file_stamp
from dinocli.heads.masks import ExamplePatches
from dinocli.reports.measurements import Scale
from dinocli.reports.sheets import picture_names
from dinocli.tasks.task import Job, Request, T
from dinocli.weights import onnx

_BARE = 5  # grey levels of standard deviation, under which a tile shows nothing


def check_folder_request(request: Request, answers: str) -> Scale | None:
    """Refuse an output that is no folder. Returns the size of a pixel, if that was given."""
    out = request.out
    size = request.settings["pixel_size"]
    scale = None if size is None else Scale.of_pixel_size(size)
    if size and not request.images:
        raise UserError("--pixel-size would apply to IMAGES, and none are given. A predictor stores none.")
    is_for_rows = out is None or out == STANDARD_OUTPUT or isinstance(out, DefaultName)
    is_for_rows = is_for_rows or Path(out or "").suffix in (".csv", ".parquet", ".jsonl", ".geojson")
    if request.images and not request.is_stream and is_for_rows:
        raise UserError(f"This predicts {answers}. Give -o FOLDER for them.")
    return scale


class MarkedJob(Job[T]):
    """A job that learns from places marked in images, and answers whole files into a folder."""

    writes_a_folder = True
    queries: ImageSet | None
    _examples: ImageSet | None = None
    _images = _skipped = 0

    def _find(
        self, find_examples: Callable[[str, ImageSet | None], ImageSet], with_groups: bool = False
    ) -> list[Labelled]:
        request = self.request
        refuse_unused_columns(request.images.paths if request.images else [], request.options.columns)
        if request.images and not request.is_stream:
            found = request.images.unlabelled(with_groups=with_groups)
            if not isinstance(found, ImageSet):
                raise UserError(
                    f"This predicts {self.kind.name}. Give the images themselves, and not their embeddings."
                )
            self.queries = found
        if request.examples:
            self._examples = one_side(find_examples(request.examples, self.queries), as_queries=False)
        return list(filter(None, (self._examples, self.queries)))

    def other_inputs(self) -> list[Path]:
        return annotation_files(self._examples) if self._examples else []

    def prepare(self, embedder: Embedder | None) -> None:
        assert embedder is not None
        if self.queries:
            self.queries = self._files = with_pages_as_bands(self.queries, embedder.decoding)
            self._names = picture_names(self._files)


def kept_fit(
    kind: type[T],
    embedder: Embedder,
    images: ImageSet,
    out: Output | None,
    more: object,
    fit: Callable[[], T],
) -> T:
    """The fit is kept beside `out`, so that a command that was stopped does not learn again."""
    kept = KeptWork(out.work / "head.sqlite" if out else None)
    stamps = [stamp_of(images, row) for row in range(len(images))]
    stamps += map(file_stamp, annotation_files(images))
    key = digest([kind.name, settings_of(embedder), stamps, more])
    if (stored := kept.get([f"{key} settings"])) and (tensors := kept.tensors(key)):
        return kind.restore(embedder, tensors, json.loads(*stored.values()))
    task = fit()
    tensors, settings = task.state()
    kept.put_tensors(key, tensors)
    kept.put({f"{key} settings": json.dumps(settings).encode()})
    return task


class Likeness(NamedTuple):
    """Of a tile to the examples."""

    distance: float
    is_bare: bool

    @classmethod
    def of(cls, tile: Patches, patches: ExamplePatches | None) -> "Likeness":
        distance = patches.distance(tile.grid) if patches else math.nan
        return cls(distance, float(tile.pixels[::4, ::4].float().std(correction=0)) < _BARE)

    @staticmethod
    def is_unfamiliar(tiles: "Sequence[Likeness]", patches: ExamplePatches | None) -> bool | None:
        """Bare tiles count only if there are no others, since most of a slide may be glass."""
        judged = [each for each in tiles if not each.is_bare] or tiles
        return patches.is_unfamiliar([each.distance for each in judged]) if patches else None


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
    embedder: Embedder,
    head: nn.Module,
    planes: Callable[[Tensor, Tensor], Tensor],
    zoom: onnx.Zoom | None = None,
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
    sizing = squashed if is_fixed else zoom or rows * columns
    return lambda path, notes, after: onnx.save_with_raw_input(model, traced, path, sizing, notes, after)
