"""The pictures of `dino visualize`: patch features as colours, attention, and crops."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from dinocli.data.decode.decoding import BadFiles, DecodeIssues, decode
from dinocli.data.decoded import DecodedImages
from dinocli.data.image_set import ImageSet
from dinocli.data.loader import fixed_sample
from dinocli.data.preprocessing import resize
from dinocli.embedding.embedder import Embedder
from dinocli.embedding.patches import Mosaic, mosaics, patch_grids
from dinocli.errors import UserError
from dinocli.hardware import Execution, Hardware
from dinocli.options import Advance, ProgressBar
from dinocli.reports.sheets import (
    CELL,
    as_picture,
    caption,
    default_bands,
    from_unit_range,
    in_heat_colours,
    lay_out,
    scaled,
)
from dinocli.training.augment import Augmenter
from dinocli.training.batches import training_batches
from dinocli.training.plan import Plan
from dinocli.training.recipe.checks import used_bands
from dinocli.training.recipe.schema import Data


def whole_image(image: Tensor, longest: int, patch: int) -> Tensor:
    """All of the image as a batch of one, in the grid of patches nearest to its own shape."""
    height, width = (
        max(1, round(side * longest / max(image.shape[:2]) / patch)) * patch for side in image.shape[:2]
    )
    return resize(image, height, width)[None]


@torch.inference_mode()
def patch_features(embedder: Embedder, image: Tensor, longest: int) -> Tensor:
    """[rows, columns, width]."""
    pixels = whole_image(image, longest, embedder.model.patch_size)
    with embedder.hardware.autocast():
        patches = embedder.ready.backbone.tokens(embedder.normalised(pixels)).patches[0]
    return patches.float().cpu().view(pixels.shape[1] // embedder.model.patch_size, -1, patches.shape[-1])


@torch.inference_mode()
def attention_maps(embedder: Embedder, image: Tensor, longest: int) -> Tensor:
    """[heads, rows, columns]."""
    pixels = whole_image(image, longest, embedder.model.patch_size)
    with embedder.hardware.autocast():
        weights = embedder.ready.vit.cls_attention(embedder.normalised(pixels))[0]
    return weights.float().cpu().view(len(weights), pixels.shape[1] // embedder.model.patch_size, -1)


def _projection(fitted_on: Tensor, count: int) -> Callable[[Tensor], Tensor]:
    """Onto principal axes. An axis has no sign of its own, so each points toward its longer tail."""
    mean = fitted_on.mean(0)
    centred = (fitted_on - mean).double()
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -count:].flip(1)
    axes = (axes * torch.where((centred @ axes).pow(3).sum(0) < 0, -1, 1)).float()
    return lambda points: F.pad((points - mean) @ axes, (0, count - axes.shape[1]))


def principal_scores(points: Tensor, fitted_on: Tensor, count: int) -> Tensor:
    return _projection(fitted_on, count)(points)


def colouring(fitted_on: Tensor) -> Callable[[Tensor], Tensor]:
    """Fit a map from features to red, green and blue, mostly from 0 to 1."""
    project = _projection(fitted_on, 3)
    low, high = project(fitted_on).quantile(torch.tensor([0.01, 0.99]), dim=0)
    return lambda points: (project(points) - low) / (high - low).clamp_min(1e-6)


def _foreground(grids: Sequence[Tensor]) -> Tensor:
    """Split on the first component. The side that holds most of the images' borders is the background."""
    # Each image's own mean is removed, or the component would tell the images apart instead.
    points = torch.cat([grid.flatten(0, 1) - grid.mean((0, 1)) for grid in grids])
    first = principal_scores(points, points, 1)[:, 0]
    inside = torch.cat([_inside(grid) for grid in grids])
    return first > 0 if first[~inside].mean() <= 0 else first < 0


def _inside(grid: Tensor) -> Tensor:
    inside = torch.zeros(grid.shape[:2], dtype=torch.bool)
    inside[1:-1, 1:-1] = True
    return inside.flatten()


def pca_pictures(grids: Sequence[Tensor], foreground_only: bool = False) -> list[Image.Image]:
    """One pixel for each patch. One PCA serves all the images, so that like parts get like colours."""
    grids = [F.normalize(grid, dim=-1) for grid in grids]
    points = torch.cat([grid.flatten(0, 1) for grid in grids])
    shown = _foreground(grids) if foreground_only else torch.ones(len(points), dtype=torch.bool)
    fitted = shown if shown.any() else ~shown
    colours = from_unit_range(colouring(points[fitted])(points) * shown[:, None])
    parts = colours.split([grid.shape[0] * grid.shape[1] for grid in grids])
    return [
        Image.fromarray(part.view(*grid.shape[:2], 3).numpy())
        for part, grid in zip(parts, grids, strict=True)
    ]


def heat_picture(weights: Tensor) -> Image.Image:
    # Scaled by a high percentile, because one or two patches can take most of the attention.
    return in_heat_colours(weights / weights.quantile(0.99).clamp_min(1e-12))


def map_size(embedder: Embedder, size: int | None = None) -> int:
    """The longer side. Twice the model's own gives a map fine enough to read."""
    return size or 2 * embedder.model.size


def _readable(images: ImageSet, embedders: Sequence[Embedder], size: int | None) -> list[list[Tensor]]:
    """Read the images as each model does. One that any model cannot read is left out for all."""
    bad_files = BadFiles(len(images), embedders[0].decoding)
    rows = []
    for row in range(len(images)):
        issues = DecodeIssues()
        decoded = [decode(images, row, each.decoding, map_size(each, size), issues) for each in embedders]
        bad_files.add(issues)
        if not issues.unreadable:
            rows.append([image for image in decoded if image is not None])
    if not rows:
        raise UserError("None of the images can be read.")
    bad_files.report()
    return [list(column) for column in zip(*rows, strict=True)]


def _originals(images: Sequence[Tensor], longest: int) -> list[Image.Image]:
    return [scaled(as_picture(image, default_bands(image.shape[2])), longest) for image in images]


def pca_sheet(
    images: ImageSet, embedders: Sequence[Embedder], size: int | None, foreground_only: bool
) -> Image.Image:
    decoded = _readable(images, embedders, size)
    columns = [originals := _originals(decoded[0], CELL)]
    for embedder, own in zip(embedders, decoded, strict=True):
        grids = [patch_features(embedder, image, map_size(embedder, size)) for image in own]
        maps = zip(pca_pictures(grids, foreground_only), originals, strict=True)
        columns.append([scaled(picture, CELL, original) for picture, original in maps])
    headings = ["image", *(embedder.model.name for embedder in embedders)]
    across = max(1, 6 // len(columns))
    return lay_out(
        list(zip(*columns, strict=True)), headings, 2 if (across, len(originals)) == (3, 4) else across
    )


def attention_sheet(images: ImageSet, embedders: Sequence[Embedder], size: int | None) -> Image.Image:
    decoded = _readable(images, embedders, size)
    cell = CELL * 3 // 4
    most_heads = max(embedder.model.vit.arch.heads for embedder in embedders)
    rows = []
    for index, original in enumerate(_originals(decoded[0], cell)):
        for embedder, own in zip(embedders, decoded, strict=True):
            heads = attention_maps(embedder, own[index], map_size(embedder, size))
            maps = [scaled(heat_picture(weights), cell, original) for weights in (heads.mean(0), *heads)]
            blanks = [Image.new("RGB", (1, 1), "white")] * (most_heads - len(heads))
            name = [caption(embedder.model.name, cell)] if len(embedders) > 1 else []
            rows.append([*name, original, *maps, *blanks])
    headings = (["model"] if len(embedders) > 1 else []) + ["image", "mean of the heads"]
    return lay_out(rows, headings + [f"head {number + 1}" for number in range(most_heads)])


_FITTED_ON = 32
_LONGEST = 1024


def _coloured(tiles: ImageSet, embedder: Embedder, advance: Advance) -> dict[int, Mosaic]:
    """One PCA, of a sample of the tiles, serves them all."""
    rows = fixed_sample(len(tiles), _FITTED_ON)
    unnamed = BadFiles(len(rows), embedder.decoding, silent=True)
    sample = [tile.grid for tile in patch_grids(embedder, tiles.take(rows), advance, unnamed)]
    colour = colouring(torch.cat([grid.flatten(0, 1) for grid in sample]))
    found = mosaics(
        patch_grids(embedder, tiles, advance), lambda tile: colour(tile.grid).permute(2, 0, 1), _LONGEST
    )
    return {mosaic.file: mosaic for mosaic in found}


def stitched_pca_sheet(tiles: ImageSet, embedders: Sequence[Embedder], progress: ProgressBar) -> Image.Image:
    """Tiles that were left out stay white."""
    with progress("Drawing", len(embedders) * (len(tiles) + min(len(tiles), _FITTED_ON))) as advance:
        columns = [_coloured(tiles, embedder, advance) for embedder in embedders]
    rows = []
    for file, first in columns[0].items():
        maps = [
            from_unit_range(column[file].over_preview().nan_to_num(1)).permute(1, 2, 0) for column in columns
        ]
        rows.append([as_picture(each, default_bands(each.shape[2])) for each in (first.preview, *maps)])
    return lay_out(rows, ["image", *(embedder.model.name for embedder in embedders)])


_GLOBAL_CELL = 176
_MASK_GREY = 128


def shown_bands(data: Data) -> list[int]:
    used = used_bands(data)
    return [used.index(band) for band in data.rgb_bands] if data.rgb_bands else default_bands(len(used))


def crop_sheet(plan: Plan, count: int, bad_files: BadFiles) -> Image.Image:
    images = plan.used_images.take(fixed_sample(len(plan.used_images), count))
    decoding = replace(plan.decoding, workers=0)
    count = len(images)
    cpu = torch.device("cpu")
    spec = replace(plan.batches, size=count)
    preprocessing = plan.preprocessing
    batch = next(training_batches(DecodedImages(images, decoding, plan.shrink, cpu), spec))
    for issues in batch.issues:
        bad_files.add(issues)
    augment = Augmenter(preprocessing, Execution(Hardware(cpu, "fp32")))
    bands = shown_bands(plan.recipe.data)

    def seen(name: str) -> Tensor:
        view = batch.views[name]
        augmented = augment(batch.pixels, view.spec, batch.crops(name)).permute(0, 2, 3, 1)
        augmented = augmented * torch.tensor(preprocessing.std) + torch.tensor(preprocessing.mean)
        pixels = torch.unflatten(from_unit_range(augmented), 0, (count, -1))
        patch = spec.patch_size
        if view.masks is not None:
            masks = torch.from_numpy(view.masks).unflatten(2, (pixels.shape[2] // patch, -1))
            pixels[masks.repeat_interleave(patch, 2).repeat_interleave(patch, 3)] = _MASK_GREY
        return pixels

    views = list(map(seen, batch.views))
    rows = []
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
