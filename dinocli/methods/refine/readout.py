"""The readout: the directions in which features differ between images, and not between views of one."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Spare directions and passes for the randomised PCA (Halko, Martinsson and Tropp 2011).
_OVERSAMPLING, _POWER_ITERATIONS = 32, 3
_TINY = 1e-6  # keeps features that never vary from dividing by zero


def principal_components(rows: Tensor, count: int) -> Tensor:
    """[rows, count] scores of rows that are centred already. The same for the same rows."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        axes = torch.svd_lowrank(rows, min(count + _OVERSAMPLING, *rows.shape), _POWER_ITERATIONS)[2]
    return rows @ axes[:, :count]


def solve_readout(features: Tensor, components: int, directions: int, ridge: float) -> Tensor:
    """[images, views, numbers], which it overwrites → each image's mean readout at unit length.

    This is linear discriminant analysis with each image as a class of its own.
    """
    images, views, _ = features.shape
    rows = features.flatten(0, 1)
    rows.sub_(rows.mean(0)).div_(rows.std(0) + _TINY)
    scores = principal_components(rows, min(components, images - 1)).unflatten(0, (images, views)).double()
    means = scores.mean(1)
    noise = (scores - means[:, None]).flatten(0, 1)
    within = noise.T @ noise / len(noise)
    within.diagonal().add_(ridge * within.diagonal().mean() + _TINY)
    whitened = torch.linalg.solve_triangular(torch.linalg.cholesky(within).T, means, upper=True, left=False)
    axes = torch.linalg.eigh(whitened.T @ whitened)[1].flip(1)
    return F.normalize(whitened @ axes[:, :directions], dim=1).float()


def nearest_rotation(features: Tensor, bank: Tensor) -> Tensor:
    """The map with orthonormal columns that brings centred features closest to the bank (Procrustes)."""
    left, _, right = torch.linalg.svd(features.double().T @ bank.double(), full_matrices=False)
    rotation: Tensor = (left @ right).float()
    return rotation
