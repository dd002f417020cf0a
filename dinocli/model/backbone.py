"""What training and embedding ask of a backbone. A family of backbones subclasses these three."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from dinocli.errors import UserError
from dinocli.execution import Execution
from dinocli.hardware import Hardware
from dinocli.model.stochastic_depth import Scales

PatchMasks = npt.NDArray[np.bool_]  # [crops, patches], on the host


class Tokens(NamedTuple):
    cls: Tensor  # [images, width]
    patches: Tensor  # [images, rows · columns, width], row by row; from a `Runner`, [masked patches, width]


class BackboneSpec(ABC):
    """A frozen dataclass of the numbers that define a backbone. It is stored with the weights."""

    width: int
    depth: int
    patch_size: int
    channels: int
    fixed_size: int | None = None  # the only side that it takes

    @abstractmethod
    def build(self, layerscale: float = 1.0) -> "Backbone":
        """With fresh weights, on the default device."""

    def empty(self) -> "Backbone":
        """To take its shapes from, or to assign weights to."""
        with torch.device("meta"):
            return self.build()

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.empty().parameters())

    def check_size(self, size: int) -> None:
        if self.fixed_size not in (None, size):
            raise UserError(
                f"The model ({self.describe()}) takes a size of {self.fixed_size} only, not {size}."
            )

    @property
    def mixes_images(self) -> bool:
        """Whether, in training, an image's tokens depend on its micro-batch."""
        return False

    @abstractmethod
    def flops(self, size: int, wanted: float) -> tuple[float, float, float]:
        """For one crop: the embedding, a block, and the last block with `wanted` tokens read from it."""

    def forward_flops(self, size: int, wanted: float = 1) -> float:
        embedding, block, last = self.flops(size, wanted)
        return embedding + (self.depth - 1) * block + last

    def tokens(self, size: int) -> int:
        return (size // self.patch_size) ** 2

    def as_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def describe(self) -> str:
        return f"width {self.width}, depth {self.depth}"


class Backbone(nn.Module):
    arch: BackboneSpec
    blocks: nn.ModuleList  # the units that are frozen and sharded

    def tokens(self, pixels: Tensor) -> Tokens:
        """`pixels` is normalised [images, channels, height, width]."""
        raise NotImplementedError

    def layer_of(self, parameter: str) -> int:
        """0 for the embeddings, then the blocks from 1, then depth + 1 for the final norm."""
        module, *rest = parameter.split(".")
        return int(rest[0]) + 1 if module == "blocks" else self.arch.depth + 1 if module == "norm" else 0

    @property
    def offset(self) -> Tensor:
        """The parameter that is added to every token last."""
        return self.get_parameter("norm.bias")

    def start_mimetic(self) -> None:
        raise UserError("This backbone does not take model.attention_init.")

    def cls_tokens(self, pixels: Tensor) -> Tensor:
        return self.tokens(pixels).cls

    def tokens_after(self, pixels: Tensor, depths: Sequence[int], hardware: Hardware) -> Iterator[Tokens]:
        """After so many blocks, each through the final norm. The last of `depths` is the whole depth."""
        yield self.tokens(pixels)

    def runner(self, execution: Execution, frozen_blocks: int, size: int) -> "Runner":
        """For one step, whose largest crops have this size."""
        if execution.compiled or execution.checkpointing:
            raise UserError("This backbone takes neither train.compile nor train.activation_checkpointing.")
        return Runner(self)

    def prepare_for_inference(self, hardware: Hardware) -> None:
        """Called on a copy whose weights will not change."""
        if hardware.precision == "int8":
            raise UserError(f"int8 is for vision transformers, and this is {self.arch.describe()}.")


class Runner:
    """Runs a backbone through one training step. A subclass adds masks, stochastic depth and fast paths."""

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone

    def lowest(self, pixels: Tensor, masks: PatchMasks | None) -> Tensor:
        """The part before the first block that trains, with the masked patches hidden."""
        return pixels

    def rest(self, x: Tensor, masks: PatchMasks | None, scales: Scales | None) -> Tokens:
        """Each crop's CLS token, and the tokens at `masks`. `scales` drops branches."""
        if masks is not None or (scales is not None and (scales != 1).any()):
            raise UserError("This backbone takes neither masks nor model.drop_path.")
        cls = self._backbone.cls_tokens(x)
        return Tokens(cls, cls[:0])

    def finish(self) -> None:
        """Called after the step's last backward pass."""


@dataclass(frozen=True)
class ModelSpec:
    """A backbone as a run trains it."""

    arch: BackboneSpec
    frozen_blocks: int
    drop_rates: tuple[float, ...]  # of each block
    layerscale: float = 1.0
    mimetic: bool = False  # for fresh weights

    def build(self) -> Backbone:
        backbone = self.arch.build(self.layerscale)
        if self.frozen_blocks:  # the embeddings too, so that no gradient has to pass through those blocks
            for name, parameter in backbone.named_parameters():
                parameter.requires_grad_(backbone.layer_of(name) > self.frozen_blocks)
        return backbone

    def frozen_flops(self, size: int) -> float:
        embedding, block, _ = self.arch.flops(size, 1)
        return embedding + self.frozen_blocks * block if self.frozen_blocks else 0

    def student_flops(self, size: int, wanted: float, trains: bool) -> float:
        """One crop. A backward pass costs two forward ones, and dropped branches cost nothing."""
        embedding, block, last = self.arch.flops(size, wanted)
        kept = sum(1 - rate for rate in self.drop_rates[self.frozen_blocks : -1])
        above = (0 if self.frozen_blocks else embedding) + kept * block + last
        return self.frozen_flops(size) + (3 if trains else 1) * above
