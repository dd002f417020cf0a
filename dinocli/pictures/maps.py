"""A model's patch features and attention, as colours."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from dinocli.data.views.crops import resize
from dinocli.features.embedder import Embedder
from dinocli.pictures.sheet import from_unit_range

# Dark to light, so that it also reads in grey.
_HEAT = torch.tensor([[0, 0, 10], [70, 15, 110], [185, 50, 85], [250, 140, 15], [255, 255, 175]]) / 255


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
    """From features to red, green and blue, mostly from 0 to 1."""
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


def in_heat_colours(values: Tensor) -> Image.Image:
    level = values.clamp(0, 1) * (len(_HEAT) - 1)
    below = level.long().clamp(max=len(_HEAT) - 2)
    return Image.fromarray(
        from_unit_range(_HEAT[below].lerp(_HEAT[below + 1], (level - below)[..., None])).numpy()
    )
