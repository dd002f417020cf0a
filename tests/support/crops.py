"""Cropping one image at a time, as plainly as possible: the judge of the batched crops."""

import math

import torch
import torch.nn.functional as F

from dinocli.data.preprocessing import Preprocessing, resize, to_unit_range
from dinocli.hardware import Execution, Hardware
from dinocli.training.augment import Augmenter

TRIES = 10


def crop_box(draws, height, width, scale, aspect):
    """Top, left, height and width."""
    for attempt in range(TRIES):
        area = height * width * (scale[0] + (scale[1] - scale[0]) * draws[2 * attempt])
        ratio = aspect[0] * (aspect[1] / aspect[0]) ** draws[2 * attempt + 1]
        rows = round(math.sqrt(area / ratio))
        columns = round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            break
    else:
        rows = max(1, min(height, round(width / aspect[0])))
        columns = max(1, min(width, round(height * aspect[1])))
    down, across = draws[2 * TRIES : 2 * TRIES + 2]
    return int(down * (height - rows + 1)), int(across * (width - columns + 1)), rows, columns


def tilted_crop(image, box, degrees, size):
    """The box, turned about its centre. Beyond the image's edge it shows the image's mirror."""
    top, left, rows, columns = box
    down = top + rows / 2
    across = left + columns / 2
    reach = math.hypot(rows, columns) / 2
    top = max(0, math.floor(down - reach))
    left = max(0, math.floor(across - reach))
    near = image[top : math.ceil(down + reach), left : math.ceil(across + reach)]
    height, width, _ = near.shape
    if (shrink := size / math.sqrt(rows * columns)) < 1:
        near = resize(near, math.ceil(height * shrink), math.ceil(width * shrink))
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    transform = [
        [cos * columns / width, -sin * rows / width, 2 * (across - left) / width - 1],
        [sin * columns / height, cos * rows / height, 2 * (down - top) / height - 1],
    ]
    grid = F.affine_grid(torch.tensor([transform]), [1, 1, size, size], align_corners=False)
    crop = F.grid_sample(near.permute(2, 0, 1)[None].float(), grid, "bicubic", "reflection", False)
    return crop[0].permute(1, 2, 0).round_().clamp_(0, 255).byte()


def plain_crops(images, draws, view):
    """From uint8 images and [images, crops, draws] to [images · crops, channels, size, size]."""
    settings = view.augmentation
    crops = []
    for position, (image, rows_of_draws) in enumerate(zip(images, draws.tolist(), strict=True)):
        height, width, _ = image.shape
        shape = width / height if settings.follows_shape else 1
        for row in rows_of_draws:
            box = crop_box(row, height, width, view.scale, [each * shape for each in settings.aspect])
            if settings.rotation and not settings.is_upright(position):
                crops.append(tilted_crop(image, box, (2 * row[-1] - 1) * settings.rotation, view.size))
            else:
                top, left, rows, columns = box
                crops.append(resize(image[top : top + rows, left : left + columns], view.size, view.size))
    return to_unit_range(torch.stack(crops))


def crops_of(batch, view, preprocessing=None):
    """A view's augmented crops. Without `preprocessing` they are from 0 to 1."""
    unit = Preprocessing(mean=(0, 0, 0), std=(1, 1, 1))
    augment = Augmenter(preprocessing or unit, Execution(Hardware(batch.pixels.device, "fp32")))
    return augment(batch.pixels, batch.views[view].spec, batch.crops(view))
