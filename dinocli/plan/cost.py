"""What a run costs in arithmetic and memory, by counting."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from dinocli import ranks
from dinocli.execution import Execution
from dinocli.hardware import Hardware
from dinocli.methods.base import Method
from dinocli.model.backbone import ModelSpec

# Bytes for each parameter. A checkpoint has the student, the teacher and AdamW's two moments in float32.
CHECKPOINT_BYTES = 4 * 4
# A step adds the gradient.
LEAST_BYTES = CHECKPOINT_BYTES + 4
# Mixed precision adds 16-bit copies of the student, of the teacher and of one slice's gradient.
PEAK_BYTES = LEAST_BYTES + 3 * 2

# FLOP/s in 16 bits, of a device or of one CPU thread. Guesses: float32 is taken as a third of that.
_RATES = {"cuda": 1e14, "mps": 3e12, "cpu": 2e11}


def guessed_seconds(flops: float, hardware: Hardware, threads: int) -> float:
    """Right to within a small factor, and the same every time. It only guides defaults."""
    kind = hardware.device.type
    rate = _RATES[kind] * (threads if kind == "cpu" else 1)
    return flops / rate * (3 if hardware.precision == "fp32" else 1)


@dataclass(frozen=True)
class Workload:
    model: ModelSpec
    method: Method[Any]
    batch_size: int

    @property
    def group(self) -> int:
        """The images that the loss must see together."""
        return math.lcm(*(term.group for term in self.method.terms if term.weight))

    def step_flops(self, trains_backbone: bool = True) -> float:
        """The matrix products that a step needs. Recomputation does not count."""
        model, patch = self.model, self.model.arch.patch_size
        student = sum(
            view.count * model.student_flops(view.size, 1 + view.masked_patches(patch), trains_backbone)
            for view in self.method.views.values()
        )
        return self.batch_size * (student + self.method.flops(model))

    def activation_bytes(self, hardware: Hardware, checkpointing: bool) -> int:
        """What one image keeps alive for the backward pass, in its largest view."""
        arch, depth = self.model.arch, self.model.arch.depth - self.model.frozen_blocks
        tokens = max(view.count * arch.tokens(view.size) for view in self.method.views.values())
        # In widths, a block keeps 3 in float32 (the norms' inputs, and a spare) and 16 in the working
        # precision: 2 normed inputs, 3 for q, k and v, 8 round the activation, and 3 outputs.
        block = 3 * 4 + 16 * hardware.dtype.itemsize
        return tokens * arch.width * (4 * depth + 2 * block if checkpointing else block * (depth + 1))

    @cached_property
    def parameter_counts(self) -> tuple[int, int]:
        """Of the backbone, and of the heads."""
        with torch.device("meta"):
            heads = nn.ModuleDict(self.method.heads(self.model.arch.width))
        return self.model.arch.parameter_count(), sum(each.numel() for each in heads.parameters())

    def parameters_on_a_device(self, execution: Execution) -> int:
        backbone, heads = self.parameter_counts
        return backbone // (ranks.count() if execution.sharded else 1) + heads
