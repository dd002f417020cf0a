"""What a model expects of its input, and bringing whole images to that."""

from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli import distributed
from dinocli.data.decode.decoding import BadFiles, DecodeIssues, decode, open_image, reading
from dinocli.data.image_set import ImageSet, Indices
from dinocli.data.loader import SharedPixels, fixed_sample, map_in_order
from dinocli.errors import log, shown
from dinocli.options import DecodeOptions, Range, Tiling

FITS = ("crop", "squash", "pad")
CROP_SHARE = 224 / 256
# A reduced JPEG keeps this many pixels for each one wanted, so that the final resize sets its look.
_OVERSAMPLING = 1.25
_LONGEST_USEFUL = 16


def usual_share(fit: str) -> float:
    return CROP_SHARE if fit == "crop" else 1


@dataclass(frozen=True)
class Preprocessing:
    """What a model expects of its input. It travels with the weights."""

    size: int = 224
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    range: Range | None = None
    channels: int = 3  # in each file
    bands: tuple[int, ...] | None = None  # those that the model takes, counted from 1
    fit: str = "crop"  # what a weights file without this field means
    crop_share: float | None = None  # of the resized image's side that is kept; None is the fit's usual
    resample: str = "bicubic"
    tile: int | None = None  # with the next three, how its training images were cut
    tile_overlap: int | None = None
    tile_scale: float = 1
    tile_mpp: float | None = None
    deep_only: bool = False  # the range was chosen from files of more than 8 bits, and is for those alone
    # A released model's own fit and crop share, which `--fit crop` asks for. It is not stored.
    published: tuple[str, float | None] | None = field(default=None, compare=False)

    @property
    def is_rgb(self) -> bool:
        return (self.channels, self.bands) == (3, None)

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.tile, self.tile_overlap, self.tile_scale, self.tile_mpp) if self.tile else Tiling()

    def uncropped(self) -> "Preprocessing":
        return replace(self, fit="squash" if self.fit == "crop" else self.fit, crop_share=None)

    def of_released_model(self) -> "Preprocessing":
        """Turns off the publisher's centre crop, since edges matter too. `published` remembers it."""
        return replace(self.uncropped(), published=(self.fit, self.crop_share))

    def resizer(self, height: int, width: int, fit: str | None = None) -> "Resizer":
        if fit == "crop" and self.published:
            fit, share = self.published
        else:
            share = self.crop_share if fit in (None, self.fit) else None
            fit = fit or self.fit
        return Resizer(height, width, fit, self.mean, share, self.resample)

    def resized_side(self, size: int) -> int:
        return round(size / (self.crop_share or usual_share(self.fit)))

    def resizing(self, size: int, resized: int, fit: str, resample: str) -> "Preprocessing":
        share = None if resized == round(size / usual_share(fit)) else size / resized
        return replace(self, size=size, fit=fit, crop_share=share, resample=resample)

    def applied_to(self, decoding: DecodeOptions) -> DecodeOptions:
        if not decoding.range and (self.range or self.deep_only):
            decoding = replace(decoding, range=self.range, deep_only=self.deep_only)
        is_own = decoding.bands in (None, self.bands)
        channels, bands = (self.channels, self.bands) if is_own else (3, decoding.bands)
        tiling = decoding.tiling.or_else(self.tiling)
        return replace(decoding, channels=channels, bands=bands, fill=self.mean, tiling=tiling)

    def tiles_in_words(self) -> str:
        if self.tile and self.tile_mpp:
            return f"tiles that cover {self.tile * self.tile_mpp / self.tile_scale:.4g} µm of a slide"
        return f"tiles that cover {round(self.tile / self.tile_scale):,} px of a file" if self.tile else ""

    def steps_before_normalising(self) -> str:
        """What another program must do to a file's values, in words; empty for ordinary pictures."""
        of = f" of {self.channels}" if self.channels != 3 else ""
        steps = [f"take the bands {shown(self.bands)}{of}, counted from 1"] if self.bands else []
        values = "values of more than 8 bits" if self.deep_only else "the values"
        steps += [f"scale {values} so that {shown(self.range)} is black to white"] if self.range else []
        return ", then ".join(steps)

    def in_words(self) -> str:
        """All that another program must do to an image."""
        size = self.size
        resized = self.resized_side(self.size)
        first = self.steps_before_normalising()
        target = {
            "crop": f"so that its short side is {resized} px",
            "squash": f"to {resized} × {resized} px",
            "pad": f"so that its long side is {size} px",
        }[self.fit]
        steps = [
            f"Cut a large image into {self.tiles_in_words()}." if self.tile else "",
            f"First {first}." if first else "",
            "Take the colours as RGB, not BGR." if self.is_rgb else "",
            f"Resize the image {target}, {self.resample} with antialiasing, as Pillow does.",
            f"Centre it on {size} × {size} px, {'of the mean colour' if self.fit == 'pad' else 'cut to fit'}."
            if (self.fit, resized) != ("squash", size)
            else "",
            f"Scale it from 0 to 1, subtract {shown(self.mean)} and divide by {shown(self.std)}.",
        ]
        return " ".join(filter(None, steps))


@dataclass(frozen=True)
class Resizer:
    height: int
    width: int
    fit: str
    padding: tuple[float, ...]  # the model's mean, which it sees as zero
    crop_share: float | None = None
    resample: str = "bicubic"

    @property
    def share(self) -> float:
        return self.crop_share or usual_share(self.fit)

    @property
    def decoded_side(self) -> float:
        """The short side down to which a JPEG may be reduced while it is decoded."""
        return _OVERSAMPLING * max(self.height, self.width) / min(self.share, CROP_SHARE)

    def uncropped(self) -> "Resizer":
        return replace(self, fit="squash" if self.fit == "crop" else self.fit, crop_share=None)

    def __call__(self, image: Tensor) -> Tensor:
        if self.fit == "squash":
            height = round(self.height / self.share)
            width = round(self.width / self.share)
            return _centre(resize(image, height, width, self.resample), self.height, self.width)
        return self._crop(image) if self.fit == "crop" else self._pad(image)

    def _crop(self, image: Tensor) -> Tensor:
        rows, columns = image.shape[:2]
        # The ends of a very long strip are cut first; enlarged, they could fill the memory.
        reach = _LONGEST_USEFUL * max(self.height, self.width) // min(self.height, self.width)
        image = _centre(image, min(rows, reach * columns), min(columns, reach * rows))
        rows, columns = image.shape[:2]
        height = round(self.height / self.share)
        width = round(self.width / self.share)
        covering = max(height, rows * width // columns), max(width, columns * height // rows)
        return _centre(resize(image, *covering, self.resample), self.height, self.width)

    def _pad(self, image: Tensor) -> Tensor:
        scale = min(self.height / image.shape[0], self.width / image.shape[1])
        rows, columns = (max(1, round(side * scale)) for side in image.shape[:2])
        canvas = (torch.tensor(self.padding) * 255).round().byte().repeat(self.height, self.width, 1)
        _centre(canvas, rows, columns).copy_(resize(image, rows, columns, self.resample))
        return canvas


def _centre(image: Tensor, rows: int, columns: int) -> Tensor:
    top = (image.shape[0] - rows) // 2
    left = (image.shape[1] - columns) // 2
    return image[top : top + rows, left : left + columns]


@dataclass(frozen=True)
class _Fitter:
    images: ImageSet
    resizer: Resizer
    decoding: DecodeOptions
    batch_size: int
    pixels: SharedPixels
    start: int

    def __call__(self, task: tuple[int, int]) -> tuple[list[int], DecodeIssues]:
        number, first = task
        out = self.pixels.slot(number)
        issues = DecodeIssues()
        rows: list[int] = []
        for row in range(max(first, self.start), min(first + self.batch_size, len(self.images))):
            image = decode(self.images, row, self.decoding, self.resizer.decoded_side, issues)
            if image is not None:
                out[len(rows)] = self.resizer(image)
                rows.append(row)
        return rows, issues


def resized_batches(
    images: ImageSet,
    resizer: Resizer,
    decoding: DecodeOptions,
    batch_size: int,
    bad_files: BadFiles,
    start: int = 0,
) -> Generator[tuple[Indices, Tensor], None, None]:
    """This rank's batches: the rows that could be read, and uint8 pixels that last until the next batch.

    The ranks take batches in turn, and each yields the same number, of which some may be empty. Rows before
    `start` are passed over, and the rest keep their batches, so that they are rounded as without it.
    """
    batch_size = min(batch_size, len(images))
    resizer = resizer.uncropped() if images.tiles else resizer
    in_a_round = batch_size * distributed.world_size()
    firsts = range(start - start % in_a_round, len(images), in_a_round)
    workers = min(decoding.workers or 0, max(len(firsts) - 1, 0))
    ahead = workers + 2 if workers else 0
    shape = (batch_size, resizer.height, resizer.width, len(resizer.padding))
    fitter = _Fitter(
        images, resizer, decoding, batch_size, SharedPixels(ahead + 1, shape, workers > 0), start
    )
    tasks = enumerate(first + distributed.rank() * batch_size for first in firsts)
    with closing(map_in_order(fitter, tasks, workers, ahead)) as results:
        for number, (rows, issues) in enumerate(results):
            bad_files.add_from_all_ranks([issues] if issues else [])
            yield np.array(rows, np.int64), fitter.pixels.slot(number)[: len(rows)]


def resize(image: Tensor, height: int, width: int, mode: str = "bicubic") -> Tensor:
    """[height, width, channels] uint8. Torch's bicubic is fastest in this layout, and matches Pillow's."""
    batch = image[None].permute(0, 3, 1, 2)
    return F.interpolate(batch, (height, width), mode=mode, antialias=True)[0].permute(1, 2, 0)


def to_unit_range(pixels: Tensor) -> Tensor:
    """uint8 [crops, height, width, channels] → float32 [crops, channels, height, width]."""
    return pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format).div_(255)


_IMAGES = 7
_MOST_DROPPED = 1 / 3
_MOST_SHRINKING = 8


def _sizes(images: ImageSet, options: DecodeOptions) -> list[tuple[float, float]]:
    """The heights and widths of a few of the files."""
    sizes: list[tuple[float, float]] = []
    for row in fixed_sample(len(images), _IMAGES).tolist():
        with reading("", DecodeIssues()), ExitStack() as stack:
            scene = open_image(images, row, options, 64, stack)
            factor = scene.read((0, 0, 1, 1), 1).reduced_by
            sizes.append((scene.height * factor, scene.width * factor))
    return sizes


def note_lost_detail(
    images: ImageSet, options: DecodeOptions, resizer: Resizer, of_the_crop: bool = False
) -> None:
    if images.tiles or not (sizes := _sizes(images, options)):
        return
    shrinking = median((height * width / (resizer.height * resizer.width)) ** 0.5 for height, width in sizes)
    if shrinking > _MOST_SHRINKING and options.tiling.size is None:
        tile = max(resizer.height, 224)
        fits = median(map(min, sizes)) > tile
        log.info(
            f"A typical image is shrunk {shrinking:.0f} times, to {resizer.height} px. If its fine detail "
            f"matters, {f'--tile {tile} takes it in parts' if fits else 'a larger size keeps more of it'}."
        )
    ratios = [height * resizer.width / (width * resizer.height) for height, width in sizes]
    dropped = 1 - resizer.share**2 * median(min(ratio, 1 / ratio) for ratio in ratios)
    if of_the_crop and resizer.fit == "crop" and dropped > _MOST_DROPPED:
        log.info(f"The centre crop drops {dropped:.0%} of a typical image. --fit squash or pad keeps it all.")
