"""Cutting and resizing a whole batch of crops on the device, as Pillow's antialiased bicubic filter does."""

import math
from collections.abc import Generator
from contextlib import closing

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli import distributed
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.decoded import DecodedBatch, DecodedImages
from dinocli.data.image_set import Indices
from dinocli.data.preprocessing import Resizer, resize
from dinocli.hardware import upload

# [images, crops, 6, 2]. The last axis is (down, across), in the pixels of the image's slot.
CropBoxes = npt.NDArray[np.float32]
# A crop shows only the LENGTH pixels from START on: its own box or, if it is tilted, the whole image.
CENTRE, SPACING, START, LENGTH = range(4)
TILT = slice(4, 6)  # a matrix from a crop's (across, down) to the same on an untilted canvas
_SUPPORT = 2  # of the cubic, on each side


def crop_boxes(
    batch: DecodedBatch, centres: np.ndarray, sides: np.ndarray, radians: np.ndarray, size: int
) -> CropBoxes:
    """`centres` and `sides` are [images, crops, 2], in `batch.shapes`. A box is tilted about its centre."""
    cos = np.cos(radians)
    sin = np.sin(radians)
    rows = sides[..., 0] / size
    columns = sides[..., 1] / size
    boxes = np.empty((*radians.shape, 6, 2), np.float32)
    tilt = boxes[:, :, TILT]
    tilt[..., 0, 0] = cos * columns
    tilt[..., 0, 1] = -sin * rows
    tilt[..., 1, 0] = sin * columns
    tilt[..., 1, 1] = cos * rows
    # The canvas is as coarse as the crop is along each of the image's axes, so tilting it does not alias.
    spacing = np.hypot(tilt[..., 0], tilt[..., 1])
    tilt /= spacing[..., None]
    squeeze = (batch.sizes / batch.shapes)[:, None]
    boxes[:, :, CENTRE] = centres * squeeze
    boxes[:, :, SPACING] = spacing[..., ::-1] * squeeze
    reach = np.where(radians[..., None] == 0, sides / 2, np.inf)
    start = np.floor((centres - reach) * squeeze).clip(min=0)
    boxes[:, :, START] = start
    boxes[:, :, LENGTH] = np.minimum(np.ceil((centres + reach) * squeeze), batch.sizes[:, None]) - start
    return boxes


def _from_the_middle(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device) - (count - 1) / 2


def _taps(axis: Tensor, count: int, widest: float) -> tuple[Tensor, Tensor]:
    """[crops, count, taps]: along one side, the pixels that make each of a crop's, and their weights."""
    centre, spacing, start, length = axis[:, : TILT.start, None, None].unbind(1)
    places = centre - start + spacing * _from_the_middle(count, axis.device)[:, None]
    places = length - (places % (2 * length) - length).abs()  # beyond its edge, an image shows its mirror
    width = spacing.clamp(1, widest)
    taps = torch.arange(math.ceil(2 * _SUPPORT * widest), device=axis.device)
    rows = (places - _SUPPORT * width + 0.5).floor() + taps
    x = ((rows + 0.5 - places) / width).abs().clamp(max=_SUPPORT)
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    inside = torch.minimum(rows.clamp(min=0), length - 1)
    weights = weights * (inside == rows)
    return (inside + start).long(), weights / weights.sum(2, keepdim=True)


def _weighted_rows(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """One pass over the few rows that count, where a matrix product would take them all."""
    weights = weights.expand_as(rows).flatten(0, -2)
    return F.embedding_bag(rows.flatten(0, -2), table, per_sample_weights=weights, mode="sum")


def _tilted(canvas: Tensor, tilt: Tensor, size: int) -> Tensor:
    line = _from_the_middle(size, canvas.device) * (2 / canvas.shape[-1])
    grid = tilt[:, None, None, :, 0] * line[:, None] + tilt[:, None, None, :, 1] * line[:, None, None]
    mode = "bilinear" if canvas.is_mps else "bicubic"  # torch 2.11 has no bicubic sampler there
    return F.grid_sample(canvas, grid, mode, align_corners=False)


def cut_crops(images: Tensor, boxes: Tensor, size: int, tilts: bool = False, reach: float = 1) -> Tensor:
    """uint8 [images, height, width, channels] → [images · crops, channels, size, size], from 0 to 1.

    No shape depends on a value. Without `tilts`, the boxes must be upright. None may be longer than the
    share `reach` of the slots' long side, which sets the filter's number of taps.
    """
    _, height, width, channels = images.shape
    crops = torch.arange(boxes.shape[0] * boxes.shape[1], device=images.device)
    owners = crops // boxes.shape[1]
    boxes = boxes.flatten(0, 1)
    # The canvas holds the crop at any angle, and the sampler's reach beyond it.
    side = size + 2 * (math.ceil(size * (math.sqrt(2) - 1) / 2) + _SUPPORT) if tilts else size
    widest = max(reach * max(height, width) / size, 1)

    rows, weights = _taps(boxes[..., 0], side, widest)
    x = images.float().view(-1, width * channels)
    x = _weighted_rows(x, rows + height * owners[:, None, None], weights)
    # Transposed as one matrix, which a CPU does five times as fast as a batch of them.
    x = x.T.contiguous().view(-1, side)  # a row for each column, channel and crop
    columns, weights = _taps(boxes[..., 1], side, widest)
    planes = columns[:, None] * channels + torch.arange(channels, device=x.device)[:, None, None]
    x = _weighted_rows(x, planes * len(crops) + crops[:, None, None, None], weights[:, None])
    x = x.view(-1, channels, side, side).mT
    if tilts:
        x = _tilted(x, boxes[:, TILT], size)
    return (x / 255).clamp_(0, 1).contiguous()


def framed_on_the_host(batch: DecodedBatch, resizer: Resizer) -> Tensor:
    """What the frame gives for each image."""
    framed = []
    for slot, size, shape in zip(batch.slots, batch.sizes.tolist(), batch.shapes.tolist(), strict=True):
        image = batch.pixels[slot, : size[0], : size[1]]
        framed.append(resizer(image if size == shape else resize(image, *shape)))
    return torch.stack(framed)


def framed_on_the_device(batch: DecodedBatch, resizer: Resizer) -> Tensor:
    """The same to within a level, for a square frame, without bringing the pixels back."""
    assert resizer.height == resizer.width
    shapes = batch.shapes[:, None]
    sides = {
        "squash": resizer.share * shapes,
        "crop": resizer.share * shapes.min(2, keepdims=True).repeat(2, 2),
        "pad": shapes.max(2, keepdims=True).repeat(2, 2),
    }[resizer.fit]
    boxes = crop_boxes(batch, shapes / 2, sides, np.zeros((len(shapes), 1)), resizer.height)
    boxes[:, :, START] = 0  # a frame resizes first and cuts afterwards, so its filter sees beyond the box
    boxes[:, :, LENGTH] = batch.sizes[:, None]
    device = batch.pixels.device
    crops = cut_crops(batch.pixels[upload(batch.slots, device)], upload(boxes, device), resizer.height)
    if resizer.fit == "pad":
        halves = upload((shapes / sides * resizer.height / 2).astype(np.float32), device)
        down, across = (_from_the_middle(resizer.height, device).abs() < halves[..., None]).unbind(2)
        padding = upload(torch.tensor(resizer.padding), device)[:, None, None]
        crops = torch.where(down[..., None] & across[:, :, None], crops, padding)
    return crops.mul_(255).round_().byte().permute(0, 2, 3, 1)


def whole_images(
    decoded: DecodedImages, rows: Indices, resizer: Resizer, batch_size: int, bad_files: BadFiles
) -> Generator[tuple[Indices, Tensor], None, None]:
    """As `resized_batches`, from images that are decoded once. It gives places in `rows`."""
    resizer = resizer.uncropped() if decoded.images.tiles else resizer
    batch_size = min(batch_size, len(rows))
    rounds = range(0, len(rows), batch_size * distributed.world_size())
    firsts = [first + distributed.rank() * batch_size for first in rounds]
    with closing(decoded.batches((rows[at : at + batch_size] for at in firsts), batch_size)) as batches:
        for first, batch in zip(firsts, batches, strict=True):
            bad_files.add_from_all_ranks(batch.issues)
            good = np.flatnonzero(batch.ids == rows[first : first + batch_size])
            batch = batch._replace(
                slots=batch.slots[good], sizes=batch.sizes[good], shapes=batch.shapes[good]
            )
            if decoded.shrink == resizer or not len(good):
                slots = upload(batch.slots, batch.pixels.device)
                yield first + good, batch.pixels[slots, : resizer.height, : resizer.width]
            else:
                framed = framed_on_the_host if batch.pixels.is_cpu else framed_on_the_device
                yield first + good, framed(batch, resizer)
