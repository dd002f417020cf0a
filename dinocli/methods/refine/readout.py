"""The readout: the directions in which features differ between images, and not between views of one."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.methods.bank import principal_components

_TINY = 1e-6  # keeps features that never vary from dividing by zero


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
