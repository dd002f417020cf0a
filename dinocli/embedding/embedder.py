"""From images to feature vectors, a batch at a time."""

import copy
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinocli import distributed
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.image_set import ImageSet, Indices
from dinocli.data.preprocessing import FITS, note_lost_detail, resized_batches, to_unit_range
from dinocli.data.tiles import into_tiles
from dinocli.errors import DinoError, UserError, first_line, log, nearest_multiples
from dinocli.hardware import (
    Hardware,
    download,
    guessed_seconds,
    queued_ahead,
    repays_compiling,
    upload,
    upload_ahead,
)
from dinocli.model.vit.transformer import Architecture
from dinocli.options import Advance, DecodeOptions
from dinocli.weights.model import Model, cut_down

POOLS = ("cls", "mean", "cls+mean", "layers", "patches")
# `layers` is the CLS token and the patches' mean, maximum and minimum, at three depths, last first.
STATISTICS = 4
_SHARES_OF_DEPTH = (1 / 2, 3 / 4, 1)
NOT_FINITE = "Try --precision fp32; if that fails too, the weights are broken."
MAX_SIDE = 4096
_SECONDS_THAT_REPAY_COMPILING = 60  # a guess
Vectors = npt.NDArray[np.float32]


@dataclass(frozen=True)
class FeatureSpec:
    """Which features to take, and how to fit the images for them."""

    pool: str = "cls"
    size: tuple[int, int] | None = None  # height, width; None is the model's own
    fit: str | None = None  # None is the model's own
    l2: bool = False
    layer: int | None = None  # blocks to go through; None is all
    crop_share: float | None = None  # with `fit`, exactly as an embedding file records them
    blocks: tuple[tuple[int, ...], ...] = ()  # for `patch_grids`, as `Backbone.mixed_patches` takes them

    def __post_init__(self) -> None:
        for name, value, known in (("pool", self.pool, POOLS), ("fit", self.fit, FITS)):
            if value is not None and value not in known:
                raise UserError(f"There is no {name} {value}. Use one of: {', '.join(known)}.")


def check_side(side: int, model: Model) -> None:
    if side > MAX_SIDE:
        raise UserError(f"A size of {side} is over the limit of {MAX_SIDE}.")
    if side < 1 or side % model.patch_size:
        raise UserError(
            f"The size {side} is not a multiple of {model.name}'s patch size, {model.patch_size}. "
            f"{nearest_multiples(max(side, 0), model.patch_size)} would do."
        )
    model.arch.check_size(side)


def up_to(model: Model, layer: int | None) -> Model:
    """Its first blocks, then its final norm."""
    if layer is None:
        return model
    arch = model.vit.arch
    if not 1 <= layer <= arch.depth:
        raise UserError(f"There is no layer {layer}: {model.name} has blocks 1 to {arch.depth}.")
    return cut_down(model, arch.width, layer, arch.heads)


def ready_for_inference(model: Model, hardware: Hardware) -> Model:
    """A copy on the device, with its large weights already in the working precision."""
    ready = copy.deepcopy(model).requires_grad_(False).to(hardware.device)
    for module in ready.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            module.to(hardware.dtype)
    ready.backbone.prepare_for_inference(hardware)
    return ready


class Embedder:
    def __init__(
        self,
        model: Model,
        features: FeatureSpec,
        hardware: Hardware,
        decoding: DecodeOptions,
        batch_size: int | None = None,
    ) -> None:
        height, width = features.size or (model.size, model.size)
        for side in (height, width):
            check_side(side, model)
        self.model = model
        self.features = features
        self.hardware = hardware
        self.grid = (height // model.patch_size, width // model.patch_size)
        workers = hardware.automatic_workers() if decoding.workers is None else decoding.workers
        self.decoding = model.preprocessing.applied_to(replace(decoding, workers=workers))
        self.resizer = model.preprocessing.resizer(height, width, features.fit)
        if features.fit and features.crop_share:
            self.resizer = replace(self.resizer, fit=features.fit, crop_share=features.crop_share)
        if self.decoding.tiling.size:
            if features.fit == "crop" and not features.crop_share:
                raise UserError(
                    "--fit crop would cut off each tile's border. Leave it out, or give --tile 0."
                )
            self.resizer = self.resizer.uncropped()
        # A CPU is fastest while a batch's activations stay in its cache.
        numbers = 2**20 if hardware.device.type == "cpu" else 2**23
        self.batch_size = batch_size or min(
            256, max(1, numbers // (self.grid[0] * self.grid[1] * model.width))
        )
        self.ready = ready_for_inference(up_to(model, features.layer), hardware)
        self._may_compile = True
        self._mean, self._std = (
            upload(torch.tensor(v), hardware.device)[:, None, None] for v in (model.mean, model.std)
        )
        width = model.width
        depth = self.ready.arch.depth
        shares = _SHARES_OF_DEPTH if isinstance(model.arch, Architecture) else (1,)
        self._depths = sorted({math.ceil(share * depth) for share in shares})
        shapes = {
            "cls+mean": (2 * width,),
            "layers": (len(self._depths) * STATISTICS * width,),
            "patches": (*self.grid, width),
        }
        self.shape: tuple[int, ...] = shapes.get(features.pool, (width,))  # of one image's embedding

    def cut(self, images: ImageSet, keeps_small: bool = False, notes_crop: bool = True) -> ImageSet:
        """Cut the images into tiles, if the options or the model ask for them."""
        images = into_tiles(images, self.decoding, keeps_small)
        note_lost_detail(images, self.decoding, self.resizer, notes_crop and not self.features.fit)
        return images

    def expect(self, images: int) -> None:
        """Compiles the model, if so many images repay that."""
        arch = self.ready.arch
        side = math.isqrt(math.prod(self.grid)) * arch.patch_size
        seconds = guessed_seconds(
            images * arch.forward_flops(side) / distributed.world_size(), self.hardware, 1
        )
        if self._may_compile and repays_compiling(self.hardware, seconds, _SECONDS_THAT_REPAY_COMPILING):
            self._may_compile = False
            self.ready.backbone.compile_for_inference()

    def normalised(self, pixels: Tensor) -> Tensor:
        return to_unit_range(upload_ahead(pixels, self.hardware.device)).sub_(self._mean).div_(self._std)

    def start(self, pixels: Tensor, read: Callable[[Tensor], Tensor]) -> Callable[[], Tensor]:
        """Queue `read` on the normalised pixels. The function that it returns waits for the result.

        `pixels` is uint8 [images, height, width, channels].
        """
        try:
            with torch.inference_mode(), self.hardware.autocast():
                return download(read(self.normalised(pixels)))
        except Exception as error:
            # Asked only now, because naming the class imports the compiler, which takes a second.
            if self._may_compile or not isinstance(error, torch._dynamo.exc.TorchDynamoException):
                raise
            log.warning(f"torch could not compile the model, so it runs uncompiled. ({first_line(error)})")
        self.ready = ready_for_inference(up_to(self.model, self.features.layer), self.hardware)
        return self.start(pixels, read)

    def _vectors(self, pixels: Tensor) -> Tensor:
        vectors = self.pooled(pixels)
        return F.normalize(vectors, dim=-1) if self.features.l2 else vectors

    def __call__(self, pixels: Tensor) -> Vectors:
        return self.start(pixels, self._vectors)().numpy()

    def embed_batches(
        self, batches: Iterable[tuple[Indices, Tensor]], images: ImageSet, advice: str
    ) -> Iterator[tuple[Indices, Vectors]]:
        """The one embedding loop. Each rank gives its own batches, and gets those of all in order."""
        started = (
            (rows, self.start(pixels, self._vectors) if len(rows) else None) for rows, pixels in batches
        )
        for own_rows, result in queued_ahead(started, self.hardware.device):
            own = result().numpy() if result else np.empty((0, *self.shape), np.float32)
            rows, vectors = map(np.concatenate, zip(*distributed.all_gather((own_rows, own)), strict=True))
            if not np.isfinite(vectors).all():
                name = self.model.name or "The model"
                raise DinoError(
                    f"{name} gave features that are not finite, from {images.name(rows[0])} on. {advice}"
                )
            if len(rows):
                yield rows, vectors

    def pooled(self, pixels: Tensor) -> Tensor:
        pool = self.features.pool
        backbone = self.ready.backbone
        if pool == "cls":
            return backbone.cls_tokens(pixels)
        if pool == "layers":
            parts = [
                part.float()
                for cls, patches in reversed([*backbone.forward_intermediates(pixels, self._depths)])
                for part in (cls, patches.mean(1), patches.amax(1), patches.amin(1))
            ]
            return torch.cat(parts, dim=1)
        cls, patches = backbone.tokens(pixels)
        if pool == "patches":
            return patches.reshape(len(pixels), *self.grid, -1)
        return patches.mean(1) if pool == "mean" else torch.cat([cls, patches.mean(1)], dim=-1)

    def stream(
        self,
        images: ImageSet,
        advance: Advance | None = None,
        bad_files: BadFiles | None = None,
        start: int = 0,
    ) -> Generator[tuple[Indices, Vectors], None, None]:
        """The rows from `start` on of the images that could be read, in order, with their embeddings."""
        bad_files = bad_files or BadFiles(len(images), self.decoding)
        done = start
        self.expect(len(images) - start)
        with closing(
            resized_batches(images, self.resizer, self.decoding, self.batch_size, bad_files, start)
        ) as batches:
            for rows, vectors in self.embed_batches(batches, images, NOT_FINITE):
                yield rows, vectors
                if advance:
                    advance(int(rows[-1]) + 1 - done)
                done = int(rows[-1]) + 1
        if not done:
            raise UserError("None of the images can be read.")
        bad_files.report()


_ROUNDS = 5
_ENOUGH_SECONDS = 3


def images_a_second(embedders: Sequence[Embedder]) -> list[float]:
    """Each one's best batch, without reading files. They take turns, so that slow spells fall on all."""
    best = [0.0] * len(embedders)
    began = time.monotonic()
    for number in range(_ROUNDS):
        if number > 1 and time.monotonic() - began > _ENOUGH_SECONDS:
            break
        for at, embedder in enumerate(embedders):
            shape = (
                embedder.batch_size,
                embedder.resizer.height,
                embedder.resizer.width,
                embedder.model.arch.channels,
            )
            pixels = torch.zeros(shape, dtype=torch.uint8)
            start = time.perf_counter()
            embedder(pixels)
            best[at] = max(best[at], len(pixels) / (time.perf_counter() - start))
    return best
