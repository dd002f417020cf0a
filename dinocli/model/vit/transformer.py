"""The vision transformer."""

import copy
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinocli.errors import UserError
from dinocli.execution import Execution
from dinocli.hardware import Hardware, upload
from dinocli.model.backbone import Backbone, Runner, Tokens
from dinocli.model.int8 import Int8Linear, made_up_images
from dinocli.model.stochastic_depth import KeptRows
from dinocli.model.vit.architecture import Architecture
from dinocli.model.vit.inference import finish_in_bf16, pack_blocks, quantise_blocks, warn_unless_faster
from dinocli.model.vit.layers import (
    AutogradBlocks,
    Block,
    BlockStack,
    LayerScale,
    Readout,
    attention_weights,
)
from dinocli.model.vit.mimetic import mimic_trained_attention
from dinocli.model.vit.rotary import angles_of
from dinocli.model.vit.runner import VitRunner, choose_stack, cls_readout

_USUAL_GRID = 16  # a released table is far larger than the images that it is used for


def _follows_transformers(tensor: Tensor) -> bool:
    """In float32 on a CPU, use the same kernels as `transformers`: the blocks magnify any rounding."""
    return tensor.is_cpu and not torch.is_autocast_enabled("cpu")


class PatchEmbed(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        channels, self.size = arch.projected
        self.stem = nn.ModuleList(
            nn.Conv2d(inputs, outputs, 3, stride, padding=1) for inputs, outputs, stride in arch.stem_layers
        )
        self.proj = nn.Conv2d(channels, arch.width, self.size, stride=self.size)

    def forward(self, pixels: Tensor) -> Tensor:
        for convolution in self.stem:
            pixels = F.gelu(convolution(pixels.contiguous(memory_format=torch.channels_last)))
        if _follows_transformers(pixels):
            convolved: Tensor = self.proj(pixels)
            return convolved.flatten(2).transpose(1, 2)
        # The same sum as the convolution, but its backward pass is a plain matrix product too.
        cut = pixels.unflatten(3, (-1, self.size)).unflatten(2, (-1, self.size))
        patches = cut.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
        return F.linear(patches, self.proj.weight.flatten(1), self.proj.bias)


@lru_cache(maxsize=64)
def _resize_matrix(source: int, target: int, antialias: bool, device: torch.device) -> Tensor:
    """Bicubic resizing along one axis. As a product it is repeatable and runs on every device."""
    with torch.inference_mode(False):
        identity = torch.eye(source)[None, None]
        resized = F.interpolate(identity, (target, source), mode="bicubic", antialias=antialias)
        return upload(resized[0, 0], device)


def init_linear(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.02)
        nn.init.zeros_(module.bias)


class VisionTransformer(Backbone):
    arch: Architecture

    def __init__(self, arch: Architecture, layerscale: float = 1.0) -> None:
        super().__init__()
        self.arch = arch
        self.patch_embed = PatchEmbed(arch)
        self.cls_token = nn.Parameter(torch.empty(1, 1, arch.width))
        if not arch.rotary_base:
            self.pos_embed = nn.Parameter(torch.empty(1, 1 + arch.grid**2, arch.width))
        self.mask_token = nn.Parameter(torch.zeros(1, arch.width))
        if arch.registers:
            self.register_tokens = nn.Parameter(torch.empty(1, arch.registers, arch.width))
        self.blocks = nn.ModuleList(Block(arch) for _ in range(arch.depth))
        self.norm = nn.LayerNorm(arch.width, eps=arch.norm_eps)
        if not self.cls_token.is_meta:
            self._initialise(layerscale)

    def _initialise(self, layerscale: float) -> None:
        if not self.arch.rotary_base:
            nn.init.trunc_normal_(self.pos_embed, std=0.02)
        nn.init.normal_(self.cls_token, std=1e-6)
        if self.arch.registers:
            nn.init.normal_(self.register_tokens, std=1e-6)
        self.apply(init_linear)
        for module in self.modules():
            if isinstance(module, LayerScale):
                nn.init.constant_(module.gamma, layerscale)

    def start_mimetic(self) -> None:
        for block in self.blocks:
            assert isinstance(block, Block)
            mimic_trained_attention(block.attn)

    def position_table(self, rows: int, columns: int) -> Tensor:
        """[1, 1 + rows · columns, width], resized as `transformers` does it."""
        grid = self.arch.grid
        if (rows, columns) == (grid, grid):
            return self.pos_embed
        table, antialias = self.pos_embed[0, 1:].view(grid, grid, -1), self.arch.antialiases
        if _follows_transformers(table):
            planes = table[None].permute(0, 3, 1, 2)
            resized = F.interpolate(planes, (rows, columns), mode="bicubic", antialias=antialias).permute(
                0, 2, 3, 1
            )
        else:
            down, across = (_resize_matrix(grid, size, antialias, table.device) for size in (rows, columns))
            with torch.autocast("cpu" if table.is_meta else table.device.type, enabled=False):
                resized = across @ (down @ table.flatten(1)).view(rows, grid, -1)
        return torch.cat([self.pos_embed[:, :1], resized.reshape(1, rows * columns, -1)], dim=1)

    def to_tokens(self, pixels: Tensor, masks: Tensor | None = None) -> Tensor:
        arch = self.arch
        shape = pixels.shape
        if (
            len(shape) != 4
            or shape[1] != arch.channels
            or shape[2] % arch.patch_size
            or shape[3] % arch.patch_size
        ):
            raise UserError(
                f"The model takes [images, {arch.channels}, height, width] with sides that are multiples "
                f"of {arch.patch_size}, not the shape {list(shape)}."
            )
        patches = self.patch_embed(pixels).to(self.cls_token.dtype)
        if masks is not None:
            if masks.shape != patches.shape[:2]:
                raise UserError(
                    f"Masks of shape {list(masks.shape)} do not fit {list(patches.shape[:2])} patches."
                )
            patches = torch.where(masks[..., None], self.mask_token, patches)
        cls: Tensor = self.cls_token
        if not arch.rotary_base:
            table = self.position_table(shape[2] // arch.patch_size, shape[3] // arch.patch_size)
            cls, patches = cls + table[:, :1], patches + table[:, 1:]
        front = [cls, *([self.register_tokens] if arch.registers else [])]
        return torch.cat([*(token.expand(shape[0], -1, -1) for token in front), patches], dim=1)

    def _angles(self, pixels: Tensor) -> Tensor | None:
        rows, columns = (side // self.arch.patch_size for side in pixels.shape[2:])
        return angles_of(self.arch, rows, columns, pixels.device)

    def forward(
        self,
        pixels: Tensor,
        readout: Readout | None = None,
        masks: Tensor | None = None,
        kept_rows: Sequence[KeptRows | None] | None = None,
    ) -> Tensor:
        """Every token as [crops, tokens, width], or only the readout's as [wanted, width]."""
        return self.from_tokens(self.to_tokens(pixels, masks), readout, kept_rows, None, self._angles(pixels))

    def from_tokens(
        self,
        x: Tensor,
        readout: Readout | None = None,
        kept_rows: Sequence[KeptRows | None] | None = None,
        stack: BlockStack | None = None,
        angles: Tensor | None = None,
    ) -> Tensor:
        """`stack` and `kept_rows` may leave out the lowest blocks, if `x` has been through them."""
        branches = kept_rows or [None] * (2 * self.arch.depth)
        x = (stack or AutogradBlocks(self.body_blocks))(x, branches[:-2], angles)
        out: Tensor = self.norm(self.blocks[-1](x, branches[-2], branches[-1], readout, angles))
        return out

    @property
    def body_blocks(self) -> list[Block]:
        return [block for block in self.blocks if isinstance(block, Block)][:-1]

    def runner(self, execution: Execution, frozen_blocks: int, size: int) -> Runner:
        return VitRunner(self, execution, frozen_blocks, self.arch.tokens(size))

    def prepare_for_inference(self, hardware: Hardware) -> None:
        pack_blocks(self.body_blocks, hardware)
        if hardware.precision == "int8" and self.body_blocks:
            plain = copy.deepcopy(self.body_blocks[-1])
            pixels = made_up_images(
                self.arch.channels, min(self.arch.grid, _USUAL_GRID) * self.arch.patch_size
            )
            self.quantise(pixels, Int8Linear)
            finish_in_bf16(self.body_blocks)
            warn_unless_faster(self.body_blocks[-1], plain, self.to_tokens(pixels), self._angles(pixels))

    @torch.no_grad()
    def quantise(self, pixels: Tensor, layer: type[Int8Linear]) -> None:
        """Calibrated on `pixels`. The last block stays as it is: most often, only its CLS row is computed."""
        quantise_blocks(self.body_blocks, layer)
        self.cls_tokens(pixels)

    def tokens(self, pixels: Tensor) -> Tokens:
        x = self(pixels)
        return Tokens(x[:, 0], x[:, self.arch.prefix :])

    def cls_tokens(self, pixels: Tensor) -> Tensor:
        out: Tensor = self(pixels, cls_readout(len(pixels), pixels.device))
        return out

    def tokens_after(self, pixels: Tensor, depths: Sequence[int], hardware: Hardware) -> Iterator[Tokens]:
        x, blocks = self.to_tokens(pixels), [block for block in self.blocks if isinstance(block, Block)]
        for first, last in pairwise([0, *depths]):
            x = choose_stack(blocks[first:last], Execution(hardware), x.shape[1])(
                x, [None] * 2 * (last - first), self._angles(pixels)
            )
            normed = self.norm(x)
            yield Tokens(normed[:, 0], normed[:, self.arch.prefix :])

    def cls_attention(self, pixels: Tensor) -> Tensor:
        """[images, heads, patches]: how much the last block's CLS attends to each patch."""
        last, angles = self.blocks[-1], self._angles(pixels)
        x = AutogradBlocks(self.body_blocks)(self.to_tokens(pixels), [None] * 2 * self.arch.depth, angles)
        assert isinstance(last, Block)
        q, k, _ = last.attn.project(last.norm1(x), angles)
        return attention_weights(q[:, :, :1], k)[:, :, 0, self.arch.prefix :]
