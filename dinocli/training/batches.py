"""Training batches: random crops and iBOT's masks, made by workers."""

import math
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.image_set import ImageSet, Indices
from dinocli.data.loader import ImageOrder, SharedPixels, Stream, generator, map_in_order
from dinocli.data.preprocessing import resize
from dinocli.hardware import upload
from dinocli.options import DecodeOptions
from dinocli.training.augment import AugmentParams, BatchSpec, ViewSpec, draw_params
from dinocli.training.recipe.schema import Masks

_TRIES = 10
# A crop's uniform draws: area and aspect for each try, then top and left.
DRAWS = 2 * _TRIES + 2


def crop_box(
    draws: Sequence[float], height: int, width: int, scale: tuple[float, float], aspect: tuple[float, float]
) -> tuple[int, int, int, int]:
    """Top, left, height and width."""
    for attempt in range(_TRIES):
        area = height * width * (scale[0] + (scale[1] - scale[0]) * draws[2 * attempt])
        ratio = aspect[0] * (aspect[1] / aspect[0]) ** draws[2 * attempt + 1]
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            break
    else:  # a very long or very small image: the largest box of an allowed shape
        rows = max(1, min(height, round(width / aspect[0])))
        columns = max(1, min(width, round(height * aspect[1])))
    down, across = draws[2 * _TRIES], draws[2 * _TRIES + 1]
    return int(down * (height - rows + 1)), int(across * (width - columns + 1)), rows, columns


def tilted_crop(image: Tensor, box: tuple[int, int, int, int], degrees: float, size: int) -> Tensor:
    """The box, turned about its centre. Beyond the image's edge it shows the image's mirror."""
    top, left, rows, columns = box
    down, across, reach = top + rows / 2, left + columns / 2, math.hypot(rows, columns) / 2
    top, left = max(0, math.floor(down - reach)), max(0, math.floor(across - reach))
    near = image[top : math.ceil(down + reach), left : math.ceil(across + reach)]
    height, width, _ = near.shape
    if (shrink := size / math.sqrt(rows * columns)) < 1:  # sampling alone would alias
        near = resize(near, math.ceil(height * shrink), math.ceil(width * shrink))
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    transform = [
        [cos * columns / width, -sin * rows / width, 2 * (across - left) / width - 1],
        [sin * columns / height, cos * rows / height, 2 * (down - top) / height - 1],
    ]
    grid = F.affine_grid(torch.tensor([transform]), [1, 1, size, size], align_corners=False)
    crop = F.grid_sample(near.permute(2, 0, 1)[None].float(), grid, "bicubic", "reflection", False)
    return crop[0].permute(1, 2, 0).round_().clamp_(0, 255).byte()


def cut_crops(
    image: Tensor,
    draws: npt.NDArray[np.float64],
    view: ViewSpec,
    rng: np.random.Generator,
    out: Tensor,
    is_upright: bool = False,
) -> None:
    """Fill `out`, [crops, size, size, channels], with one crop for each row of `draws`."""
    size, crops, (height, width, _) = view.size, view.augmentation, image.shape
    most, shape = 0 if is_upright else crops.rotation, width / height if crops.follows_shape else 1
    aspect = crops.aspect[0] * shape, crops.aspect[1] * shape
    for index, row in enumerate(draws.tolist()):
        top, left, rows, columns = box = crop_box(row, height, width, view.scale, aspect)
        if most:
            out[index] = tilted_crop(image, box, rng.uniform(-most, most), size)
        else:
            out[index] = resize(image[top : top + rows, left : left + columns], size, size)


def smallest_useful_side(view: ViewSpec) -> float:
    """The side of a square image whose smallest crop still needs no enlarging."""
    narrowest, widest = view.augmentation.aspect
    return view.size / math.sqrt(view.scale[0]) * math.sqrt(max(widest, 1 / narrowest))


SMALLEST_BLOCK = 4
_LOG_ASPECT = math.log(1 / 0.3)
_RECTANGLE_TRIES = 64


def draw_mask_sizes(
    rng: np.random.Generator, masks: Masks, images: int, crops: int, patches: int
) -> npt.NDArray[np.int64]:
    """[images, crops]: how many patches to mask in each crop, spread evenly over the batch."""
    masked = round(crops * images * masks.probability)
    low, high = masks.ratio
    shares = low + (high - low) * (np.arange(masked) + rng.random(masked)) / max(masked, 1)
    sizes = np.zeros(crops * images, np.int64)
    sizes[:masked] = np.maximum(np.round(shares * patches), 1)
    return rng.permutation(sizes).reshape(images, crops)


def draw_mask(rng: np.random.Generator, grid: int, size: int) -> npt.NDArray[np.bool_]:
    """A union of rectangles that covers `size` patches, or very nearly, flattened row by row."""
    mask = np.zeros((grid, grid), bool)
    left = size
    for area, aspect, down, across in (
        rng.random((_RECTANGLE_TRIES, 4)).tolist() if size >= SMALLEST_BLOCK else ()
    ):
        area = SMALLEST_BLOCK + area * max(left - SMALLEST_BLOCK, 0)
        stretch = math.exp((aspect - 0.5) * _LOG_ASPECT)
        height, width = round(math.sqrt(area) * stretch), round(math.sqrt(area) / stretch)
        if height > grid or width > grid:
            continue
        top, start = int(down * (grid - height + 1)), int(across * (grid - width + 1))
        block = mask[top : top + height, start : start + width]
        new = block.size - np.count_nonzero(block)
        if new <= left:
            block[:] = True
            left -= int(new)
        if left == 0:
            break
    flat = mask.ravel()
    if left == size:
        flat[rng.choice(grid * grid, size, replace=False)] = True
    return flat


_BATCHES_AHEAD = 2
_STAND_IN_TRIES = 1000


@dataclass(frozen=True)
class View:
    pixels: Tensor  # uint8 [images, crops, size, size, channels]
    params: AugmentParams  # [images, crops, columns]
    masks: npt.NDArray[np.bool_] | None = None  # [images, crops, patches]


@dataclass(frozen=True)
class Batch:
    """Its pixels may be overwritten once the next batch is asked for."""

    step: int
    ids: Indices  # the images really used, after any bad file was replaced
    views: dict[str, View]
    issues: Sequence[DecodeIssues] = ()
    first: int = 0  # where this rank's share starts in the step's whole batch

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class _Task:
    step: int
    first: int  # position in the batch
    rows: Indices
    mask_sizes: dict[str, npt.NDArray[np.int64]]  # by view


class _Cropper:
    """A worker's share: decode, cut and resize into the shared buffers, and draw the masks."""

    def __init__(self, images: ImageSet, spec: BatchSpec, decoding: DecodeOptions, share: slice) -> None:
        self.images, self.spec, self.decoding, self.first = images, spec, decoding, share.start
        self.side = max(map(smallest_useful_side, spec.views.values()))
        shared, count = bool(decoding.workers), share.stop - share.start
        self.pixels = {
            name: SharedPixels(
                1 + _BATCHES_AHEAD * shared,
                (count, view.count, view.size, view.size, decoding.used_bands),
                shared,
            )
            for name, view in spec.views.items()
        }

    def crops(self, view: str, step: int) -> Tensor:
        """The step's buffer. Small crops fill only its beginning."""
        slot, size = self.pixels[view].slot(step), self.spec.views[view].at(step).size
        shape = (*slot.shape[:2], size, size, slot.shape[-1])
        return slot.flatten()[: math.prod(shape)].view(shape)

    def grid(self, view: str) -> int:
        return self.spec.views[view].size // self.spec.patch_size

    def __call__(self, task: _Task) -> tuple[list[int], dict[str, npt.NDArray[np.uint8]], DecodeIssues]:
        ids, issues, views = [], DecodeIssues(), self.spec.views
        masks = {
            name: np.zeros((*sizes.shape, self.grid(name) ** 2), bool)
            for name, sizes in task.mask_sizes.items()
        }
        for index, row in enumerate(task.rows.tolist()):
            position = task.first + index
            rng = generator(self.spec.seed, Stream.GEOMETRY, task.step, position)
            draws = {name: rng.random((view.count, DRAWS)) for name, view in views.items()}
            for name, sizes in task.mask_sizes.items():
                for crop in np.flatnonzero(sizes[index]):
                    masks[name][index, crop] = draw_mask(rng, self.grid(name), int(sizes[index, crop]))
            row, image = self._decode_or_replace(row, rng, issues)
            ids.append(row)
            for name, view in views.items():
                out = self.crops(name, task.step)[position - self.first]
                is_upright = view.augmentation.is_upright(position)
                cut_crops(image, draws[name], view.at(task.step), rng, out, is_upright)
        return ids, {name: np.packbits(each, axis=-1) for name, each in masks.items()}, issues

    def _decode_or_replace(
        self, row: int, rng: np.random.Generator, issues: DecodeIssues
    ) -> tuple[int, Tensor]:
        """A bad file's place goes to an image that the seed picks, so the run stays repeatable."""
        for _ in range(_STAND_IN_TRIES):
            if self.images.name(row) not in issues.unreadable:
                image = decode(self.images, row, self.decoding, self.side, issues)
                if image is not None:
                    return row, image
            row = int(rng.integers(len(self.images)))
        return row, torch.zeros(1, 1, 1, dtype=torch.uint8)  # never used: so many bad files stop the run


def training_batches(
    images: ImageSet,
    spec: BatchSpec,
    decoding: DecodeOptions,
    first_step: int = 0,
    share: slice | None = None,
    one_pass: Indices | None = None,
) -> Generator[Batch, None, None]:
    """The batches from one step on, without end; or one share of each. `one_pass` may repeat some rows."""
    workers, share = decoding.workers or 0, share or slice(0, spec.size)
    cropper = _Cropper(images, spec, decoding, share)
    each = -(-(share.stop - share.start) // max(workers, 1))
    firsts = range(share.start, share.stop, each)
    blocks = images.blocks() if one_pass is None else images.take(one_pass).blocks()
    order = ImageOrder(spec.seed, len(images if one_pass is None else one_pass), spec.size, blocks)
    bands = 0 if (decoding.channels, decoding.bands) == (3, None) else decoding.used_bands

    def tasks() -> Iterator[_Task]:
        for step in count(first_step):
            rows, rng = order.batch(step)[: share.stop], generator(spec.seed, Stream.MASK_SIZES, step)
            rows = rows if one_pass is None else one_pass[rows]
            sizes = {
                name: draw_mask_sizes(rng, view.masks, spec.size, view.count, cropper.grid(name) ** 2)
                for name, view in spec.views.items()
                if view.masks
            }
            for at in firsts:
                part = slice(at, min(at + each, share.stop))
                yield _Task(step, at, rows[part], {name: whole[part] for name, whole in sizes.items()})

    with closing(map_in_order(cropper, tasks(), workers, _BATCHES_AHEAD * len(firsts))) as results:
        for step in count(first_step):
            ids, packed, issues = zip(*(next(results) for _ in firsts), strict=True)
            rng, views = generator(spec.seed, Stream.COLOUR, step), {}
            for name, view in spec.views.items():
                masks = None
                if view.masks:
                    bits = np.concatenate([part[name] for part in packed])
                    masks = np.unpackbits(bits, axis=-1, count=cropper.grid(name) ** 2).astype(bool)
                params = draw_params(rng, view.at(step), spec.size, bands)[share]
                views[name] = View(cropper.crops(name, step), params, masks)
            yield Batch(step, np.concatenate(ids), views, issues, share.start)


def prefetch_to_device(
    batches: Generator[Batch, None, None], device: torch.device
) -> Generator[Batch, None, None]:
    """On CUDA, send each batch over on a stream of its own while the one before is in use."""
    if device.type != "cuda":
        yield from batches
        return
    stream = torch.cuda.Stream(device)

    def send() -> tuple[Batch, torch.cuda.Event]:
        batch = next(batches)
        with torch.cuda.stream(stream):
            views = {
                name: replace(view, pixels=upload(view.pixels, device)) for name, view in batch.views.items()
            }
        return replace(batch, views=views), stream.record_event()

    with closing(batches), ThreadPoolExecutor(1) as thread:
        batch, arrived = send()
        while True:
            following = thread.submit(send)
            working = torch.cuda.current_stream(device)
            working.wait_event(arrived)
            for view in batch.views.values():
                view.pixels.record_stream(working)
            yield batch
            batch, arrived = following.result()
