"""DINOv3's rotary positions: queries and keys are turned by angles that follow a patch's place."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.model.vit.architecture import Architecture

ROTARY_BASE = 100.0


def angles_of(arch: Architecture, rows: int, columns: int, device: torch.device) -> Tensor | None:
    """[tokens, half a head's width], or None for a position table. CLS and the registers do not turn."""
    if not arch.rotary_base:
        return None
    count = arch.width // arch.heads // 4
    frequencies = 1 / arch.rotary_base ** (torch.arange(count, device=device) / count)
    down, across = (
        2 * math.pi * (2 * (torch.arange(side, device=device) + 0.5) / side - 1)[:, None] * frequencies
        for side in (rows, columns)
    )
    grid = torch.cat([down[:, None].expand(-1, columns, -1), across.expand(rows, -1, -1)], dim=2)
    return F.pad(grid.flatten(0, 1), (0, 0, arch.prefix, 0))


def turned(heads: Tensor, angles: Tensor) -> Tensor:
    """Each number in a head's first half is paired with the one at its place in the second."""
    (first, second), cos, sin = heads.chunk(2, dim=-1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)
