"""What a backbone provides, and the stochastic depth that it may take in training."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from dinocli.errors import UserError
from dinocli.hardware import Execution, Hardware

GROUP = 16
Scales = npt.NDArray[np.float32]


class KeptRows(NamedTuple):
    """The crops for which one branch is computed."""

    rows: Tensor  # [kept crops]
    places: Tensor  # [crops]: where each crop is in `rows`; 0 for a dropped one
    scale: Tensor  # [crops]: one over the share kept; 0 for a dropped one


def draw_scales(rng: np.random.Generator, rates: Sequence[float], images: int, crops: int) -> Scales:
    """[images, crops, branches]: what multiplies each branch. `rates` has one entry for each block."""
    branch_rates = np.repeat(rates, 2)
    groups = []
    for first in range(0, images, GROUP):
        rows = min(GROUP, images - first) * crops
        kept = np.maximum(np.round(rows * (1 - branch_rates)), 1)
        ranks = rng.random((rows, len(branch_rates))).argsort(axis=0)
        groups.append((ranks < kept) * (rows / kept))
    return np.concatenate(groups).reshape(images, crops, len(branch_rates)).astype(np.float32)


def find_kept_rows(scales: Scales, lists_all: bool = False) -> list[KeptRows | None]:
    """One entry for each branch of a micro-batch, on the host; None where the branch is plain.

    With `lists_all`, the dropped crops are computed too, so that the shapes do not follow the draw.
    """
    by_branch = np.ascontiguousarray(scales.reshape(-1, scales.shape[-1]).T)
    alive = by_branch > 0
    rows = torch.from_numpy(np.argsort(~alive, axis=1, kind="stable"))
    places = torch.from_numpy((alive.cumsum(axis=1) - 1) * alive)
    scale = torch.from_numpy(by_branch)
    is_plain = (by_branch == 1).all(axis=1)
    # One row at least, at scale 0, so that every rank's blocks get the same set of gradients.
    counts = (alive | lists_all).sum(axis=1).clip(min=1).tolist()
    return [
        None if is_plain[at] else KeptRows(rows[at, :count], places[at], scale[at])
        for at, count in enumerate(counts)
    ]


class _Take(torch.autograd.Function):
    """Rows are distinct, so the gradient is a gather too, which fuses where a scatter would not."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, places: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(places, scale)
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        places, scale = ctx.saved_tensors
        return grad.index_select(0, places) * (scale > 0)[:, None, None], None, None, None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, branch: Tensor, rows: Tensor, places: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(rows, scale)
        return branch.index_select(0, places) * scale[:, None, None]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        rows, scale = ctx.saved_tensors
        return grad.index_select(0, rows) * scale[rows, None, None], None, None, None


def add_branch(x: Tensor, branch: Callable[[Tensor], Tensor], kept_rows: KeptRows | None) -> Tensor:
    if kept_rows is None:
        return x + branch(x)
    spread: Tensor = _Spread.apply(branch(_Take.apply(x, *kept_rows)), *kept_rows)
    return x + spread


class Readout(NamedTuple):
    """The tokens that the last block must compute."""

    queries: Tensor  # [crops, most wanted in a crop]: token positions, padded with any valid one
    rows: Tensor  # [wanted]: places in the flattened `queries`, in the order of the result


# With "two depths", each patch has its last token and then its token after `middle_depth` blocks.
Wanted = Readout | Literal["cls", "all", "two depths"]


def masked_readout(masks: npt.NDArray[np.bool_], prefix: int, most: npt.NDArray[np.int64]) -> Readout:
    """On the host: every crop's CLS, then the masked patches crop by crop, then padding.

    Its shapes are those of crops that have `most` patches masked, in any order.
    """
    counts = masks.sum(axis=1)
    crop, patch = masks.nonzero()
    slot = 1 + np.arange(len(crop)) - (counts.cumsum() - counts)[crop]
    # Rounded up, because kernels are chosen and cached by shape.
    stride = (most.max() + 8) // 8 * 8 if most.any() else 1
    queries = np.zeros((len(masks), stride), np.int64)
    queries[crop, slot] = prefix + patch
    padding = np.zeros(most.sum() - len(crop), np.int64)
    rows = np.concatenate([np.arange(len(masks)) * stride, crop * stride + slot, padding])
    return Readout(torch.from_numpy(queries), torch.from_numpy(rows))


class Tokens(NamedTuple):
    cls: Tensor  # [images, width]
    patches: Tensor  # [images, rows · columns, width], row by row; from a `Runner`, [wanted patches, width]


class BackboneSpec(ABC):
    """A frozen dataclass of the numbers that define a backbone. It is stored with the weights."""

    width: int
    depth: int
    patch_size: int
    channels: int
    fixed_size: int | None = None  # the only side that it takes

    @abstractmethod
    def build(self, layerscale: float = 1.0) -> "Backbone":
        """Build the network with fresh weights, on the default device."""

    def empty(self) -> "Backbone":
        """Build a network only to take its shapes from, or to assign weights to."""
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
    def middle_depth(self) -> int:
        """The deepest block that `anomalies` reads. Later ones tell what a thing is, and overlook defects."""
        return math.ceil(3 * self.depth / 4)

    @property
    def mixes_images(self) -> bool:
        """Whether, in training, an image's tokens depend on its micro-batch."""
        return False

    @abstractmethod
    def flops(self, size: int, wanted: float) -> tuple[float, float, float]:
        """The cost of one crop's embedding, of a block, and of the last block with `wanted` tokens read."""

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

    def forward_intermediates(
        self, pixels: Tensor, depths: Sequence[int], hardware: Hardware | None = None
    ) -> Iterator[Tokens]:
        """Yield the normed tokens after each of these blocks. Only a ViT gives more than its last.

        With `hardware`, the blocks run by the fastest implementation for it, which cannot be exported.
        """
        yield self.tokens(pixels)

    def mixed_patches(self, pixels: Tensor, blocks: Sequence[Sequence[int]]) -> Tensor:
        """The normed patches after each group of blocks, averaged within a group and then joined."""
        patches = self.tokens(pixels).patches
        return nn.functional.layer_norm(patches, patches.shape[-1:])

    def runner(self, execution: Execution, frozen_blocks: int, size: int) -> "Runner":
        """Build the runner for one step, whose largest crops have this size."""
        if execution.compiled or execution.checkpointing:
            raise UserError("This backbone takes neither train.compile nor train.activation_checkpointing.")
        return Runner(self)

    def compile_for_inference(self) -> None:
        """Called on a copy, before a long job. Inputs of any size may follow."""

    def prepare_for_inference(self, hardware: Hardware) -> None:
        """Called on a copy whose weights will not change."""
        if hardware.precision == "int8":
            raise UserError(f"int8 is for vision transformers, and this is {self.arch.describe()}.")


class Runner:
    """Runs a backbone through one training step. A subclass adds masks, stochastic depth and fast paths."""

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone

    def forward_frozen(self, pixels: Tensor, masks: Tensor | None) -> Tensor:
        """The part before the first block that trains, with the masked patches hidden."""
        return pixels

    def forward_trainable(
        self, x: Tensor, wanted: Wanted, kept_rows: Sequence[KeptRows | None] | None
    ) -> Tokens:
        """Each crop's CLS token, and the wanted patches. `kept_rows` is for the blocks that train."""
        if wanted != "cls" or kept_rows:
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
