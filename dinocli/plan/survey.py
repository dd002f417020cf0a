"""What a few of the images, seen by the starting model, say about how to train on them."""

from dataclasses import dataclass, replace
from statistics import median

import torch
import torch.nn.functional as F

from dinocli import ranks
from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.options import DecodeOptions
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.views.randomness import fixed_sample
from dinocli.errors import UserError
from dinocli.features.embedder import Embedder, FeatureSpec
from dinocli.hardware import Hardware
from dinocli.plan.budget import flops_a_second
from dinocli.plan.length import steps_of
from dinocli.recipe.schema import Recipe
from dinocli.weights.model import Model

_IMAGES = 64
# The released model's features spread by 0.76 on everyday photos, and 0.08 to 0.36 on cells, radar and skin.
_SPREAD_AT_HOME = 0.6
# How far a quarter turn may move the mean feature, squared, over the features' variance. It is about 0.003
# for cells and skin, and 0.08 for radar images with shadows and for everyday photos.
_MOST_SHIFT = 0.025
# A side of 8 patches is a quarter of the work of 16. A guess at when more steps gain less than more pixels.
_SMALL_GRID, _STEPS_FOR_OWN_SIZE = 8, 4000
_LEAST_SPREAD = 1e-5  # above what bf16's rounding gives for one image twice


@dataclass(frozen=True)
class Survey:
    at_home: float  # one minus the mean cosine between images, or 0 unless they are like photos
    has_an_up: bool


def _sample(images: ImageSet, decoding: DecodeOptions, side: int) -> list[torch.Tensor]:
    """Bad files are left for the run to name. Each image is thinned, so that large ones take no memory."""
    issues, found = DecodeIssues(), []
    for row in fixed_sample(len(images), _IMAGES).tolist():
        if (image := decode(images, row, decoding, side, issues)) is not None:
            stride = max(1, min(image.shape[:2]) // (4 * side))
            found.append(image[::stride, ::stride].clone())
    if not found:
        path, reason = issues.unreadable.popitem()
        raise UserError(f"None of the images can be read. The last was {path}: {reason}.")
    return found


def usual_side(images: ImageSet, decoding: DecodeOptions, most: int) -> float:
    """The median short side. Above `most`, it may come out too low."""
    return median(min(image.shape[:2]) for image in _sample(images, decoding, most))


def small_size(init: Model) -> int:
    return init.arch.fixed_size or min(_SMALL_GRID * init.patch_size, init.size)


def size_for_length(
    recipe: Recipe,
    batch_size: int,
    init: Model,
    images: ImageSet,
    decoding: DecodeOptions,
    hardware: Hardware,
) -> int:
    small, seconds = small_size(init), 60 * (recipe.train.minutes or 0)
    step_flops = 3 * batch_size * init.arch.forward_flops(init.size)
    steps = steps_of(recipe, len(images), batch_size) or seconds * flops_a_second(hardware) / step_flops
    if steps < _STEPS_FOR_OWN_SIZE:
        return small
    return init.size if usual_side(images, decoding, init.size) >= (small + init.size) / 2 else small


def survey(model: Model, images: ImageSet, decoding: DecodeOptions, hardware: Hardware) -> Survey:
    embedder = Embedder(model, FeatureSpec(), hardware, replace(decoding, range=None))
    pixels = torch.stack([embedder.frame(image) for image in _sample(images, embedder.decoding, model.size)])
    plain, turned = (
        F.normalize(
            torch.cat([torch.from_numpy(embedder(part)) for part in each.split(embedder.batch_size)]), dim=1
        )
        for each in (pixels, pixels.rot90(1, (1, 2)))
    )
    if len(plain) < 2:
        raise UserError("There is only one image to train on. Give more, or cut a large one with --tile.")
    spread = float(plain.var(0).sum())
    if not spread > _LEAST_SPREAD:
        raise UserError(
            "The images all look the same to the starting model, so there is nothing to "
            "learn. Check them with dino visualize pca."
        )
    moves = turned - plain
    # Less what chance alone would give so small a sample.
    shift = float(moves.mean(0).square().sum() - moves.var(0).sum() / len(moves))
    has_an_up = shift / spread > _MOST_SHIFT
    # Released models learned from upright photos. Satellite tiles spread as widely, but have much to gain.
    return ranks.broadcast(Survey(spread if has_an_up and spread > _SPREAD_AT_HOME else 0, has_an_up))
