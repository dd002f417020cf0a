"""What the student sees, from the batches and the colouring that training itself uses."""

from dataclasses import replace

import torch
from PIL import Image
from torch import Tensor

from dinocli.data.decode.bad_files import BadFiles
from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.views.augmenter import Augmenter
from dinocli.data.views.batches import View, training_batches
from dinocli.pictures.sheet import as_picture, default_bands, from_unit_range, lay_out, scaled
from dinocli.plan.plan import Plan
from dinocli.recipe.checks import used_bands
from dinocli.recipe.schema import Data

_GLOBAL_CELL, _MASK_GREY = 176, 128


def shown_bands(data: Data) -> list[int]:
    used = used_bands(data)
    return [used.index(band) for band in data.rgb_bands] if data.rgb_bands else default_bands(len(used))


def crop_sheet(plan: Plan, count: int, bad_files: BadFiles) -> Image.Image:
    images, decoding = plan.used_images, replace(plan.decoding, workers=0)
    count = min(count, len(images))
    spec, preprocessing = replace(plan.batches, size=count), plan.preprocessing
    batch = next(training_batches(images, spec, decoding))
    for issues in batch.issues:
        bad_files.add(issues)
    augment, bands = Augmenter(preprocessing, torch.device("cpu")), shown_bands(plan.recipe.data)

    def seen(view: View) -> Tensor:
        augmented = augment(view.pixels, view.params).permute(0, 2, 3, 1)
        augmented = augmented * torch.tensor(preprocessing.std) + torch.tensor(preprocessing.mean)
        pixels, patch = from_unit_range(augmented).reshape(view.pixels.shape), spec.patch_size
        if view.masks is not None:
            masks = torch.from_numpy(view.masks).unflatten(2, (pixels.shape[2] // patch, -1))
            pixels[masks.repeat_interleave(patch, 2).repeat_interleave(patch, 3)] = _MASK_GREY
        return pixels

    views, rows = list(map(seen, batch.views.values())), []
    for index, row in enumerate(batch.ids.tolist()):
        if (image := decode(images, row, decoding, _GLOBAL_CELL, DecodeIssues())) is not None:
            crops = [as_picture(crop, bands) for pixels in views for crop in pixels[index]]
            sized = [
                scaled(crop, _GLOBAL_CELL * crop.width // crops[0].width, crop if crop.width < 64 else None)
                for crop in crops
            ]
            rows.append([scaled(as_picture(image, bands), _GLOBAL_CELL), *sized])
    names = [f"{name} {number + 1}" for name, view in spec.views.items() for number in range(view.count)]
    return lay_out(rows, ["image", *names])
