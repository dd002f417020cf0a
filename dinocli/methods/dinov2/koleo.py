"""KoLeo, which pushes each image's features away from its nearest neighbour's."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _sum_over_groups(points: Tensor) -> Tensor:
    """[..., images in a group, width], of unit length."""
    with torch.no_grad():
        # From differences: a fresh model's tokens are so alike that their cosines all round to 1.
        offsets = points - points.mean(-2, keepdim=True)
        distances = offsets.square().sum(-1)[..., None, :] - 2 * offsets @ offsets.transpose(-1, -2)
        distances.diagonal(dim1=-2, dim2=-1).fill_(torch.inf)
        nearest = distances.argmin(-1, keepdim=True)
    neighbours = points.gather(-2, nearest.expand_as(points))
    # The norm's gradient is 0 at 0, so equal tokens stay finite.
    gaps: Tensor = torch.linalg.vector_norm(points - neighbours, dim=-1)
    return -(gaps + 1e-8).log().sum()


def koleo_sum(cls: Tensor, group: int) -> Tensor:
    """Summed over images and global crops. `cls` is [images, crops, width] and starts at a group's start."""
    points = F.normalize(cls, dim=-1, eps=1e-8).transpose(0, 1)
    whole = len(cls) // group * group
    total = cls.new_zeros(())
    if group > 1 and whole:
        total = total + _sum_over_groups(points[:, :whole].unflatten(1, (-1, group)))
    if len(cls) - whole > 1:
        total = total + _sum_over_groups(points[:, whole:])
    return total
