"""What the student sees, from the batches and the colouring that training itself uses."""

import math
from dataclasses import replace

import torch
from PIL import Image
from torch import Tensor

from dinocli.data.decode.bad_files import BadFiles
from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.views.augment_params import AugmentParams
from dinocli.data.views.augmenter import Augmenter
from dinocli.data.views.batches import training_batches
from dinocli.data.views.randomness import ImageOrder
from dinocli.pictures.sheet import as_picture, default_bands, from_unit_range, lay_out, scaled
from dinocli.plan.plan import Plan
from dinocli.recipe.checks import used_bands
from dinocli.recipe.keys import changed
from dinocli.recipe.schema import Data

_GLOBAL_CELL, _MASK_GREY = 176, 128


def shown_bands(data: Data) -> list[int]:
    used = used_bands(data)
    return [used.index(band) for band in data.rgb_bands] if data.rgb_bands else default_bands(len(used))


def crop_sheet(plan: Plan, count: int, bad_files: BadFiles) -> Image.Image:
    images, decoding = plan.images, replace(plan.decoding, workers=0)
    count = min(count, len(images))
    recipe = changed(plan.recipe, {"train.batch_size": count})
    batch = next(training_batches(images, recipe, decoding))
    for issues in batch.issues:
        bad_files.add(issues)
    augment, bands = Augmenter(recipe.data, torch.device("cpu")), shown_bands(recipe.data)

    def seen(pixels: Tensor, params: AugmentParams) -> Tensor:
        if not pixels.numel():
            return pixels
        augmented = augment(pixels, params).permute(0, 2, 3, 1) * torch.tensor(
            recipe.data.std
        ) + torch.tensor(recipe.data.mean)
        return from_unit_range(augmented).reshape(pixels.shape)

    large, small = seen(batch.global_pixels, batch.global_looks), seen(batch.local_pixels, batch.local_looks)
    grid, patch = math.isqrt(batch.masks.shape[2]), recipe.model.patch_size
    masks = torch.from_numpy(batch.masks).view(count, 2, grid, grid)
    large[masks.repeat_interleave(patch, 2).repeat_interleave(patch, 3)] = _MASK_GREY

    rows = []
    for index, row in enumerate(
        ImageOrder(recipe.train.seed, len(images), count, images.blocks()).batch(0).tolist()
    ):
        image = decode(images, row, decoding, _GLOBAL_CELL, DecodeIssues())
        if image is not None:  # a bad file's crops are another image's
            crops = [as_picture(crop, bands) for crop in (*large[index], *small[index])]
            sized = [
                scaled(crop, _GLOBAL_CELL * crop.width // crops[0].width, crop if crop.width < 64 else None)
                for crop in crops
            ]
            rows.append([scaled(as_picture(image, bands), _GLOBAL_CELL), *sized])
    return lay_out(
        rows, ["image", "global 1", "global 2", *(f"local {number + 1}" for number in range(small.shape[1]))]
    )
