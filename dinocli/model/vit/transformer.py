"""The vision transformer as a backbone: its `BackboneSpec`, its `Backbone` and its `Runner`."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce
from itertools import chain, pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinocli.errors import UserError, counted
from dinocli.hardware import Execution, Hardware, upload
from dinocli.model.backbone import (
    Backbone,
    BackboneSpec,
    KeptRows,
    Readout,
    Runner,
    Tokens,
    Wanted,
)
from dinocli.model.vit.execution import autograd_stack, choose_stack, cls_readout
from dinocli.model.vit.int8 import (
    Int8Linear,
    finish_in_bf16,
    made_up_images,
    pack_blocks,
    quantise_blocks,
    warn_unless_faster,
)
from dinocli.model.vit.layers import (
    AutogradBlocks,
    Block,
    BlockStack,
    LayerScale,
    RotaryKeys,
    UnbiasedKeys,
    attention_weights,
    mimic_trained_attention,
)


@dataclass(frozen=True)
class Architecture(BackboneSpec):
    width: int
    depth: int
    heads: int
    patch_size: int
    grid: int  # rows, and columns, of the stored position table; with rotary positions, of the own size
    registers: int = 0
    ffn: Literal["mlp", "swiglu"] = "mlp"
    layerscale: bool = True
    norm_eps: float = 1e-6
    channels: int = 3
    rotary_base: float | None = None  # None for a position table
    ffn_width: int | None = None  # None for DINOv2's
    antialias: bool | None = None  # in resizing the table; None is as `transformers` does it
    stem: int | None = None  # channels of the first convolution; None if the patches are cut from the pixels
    key_bias: bool | None = None  # true where rotary positions have one

    def __post_init__(self) -> None:
        for name in ("width", "depth", "heads", "patch_size", "grid", "channels", "norm_eps"):
            if getattr(self, name) <= 0:
                raise UserError(f"A model's {name} must be above 0, not {getattr(self, name)}.")
        if self.width % self.heads:
            raise UserError(f"{self.heads} heads do not divide a width of {self.width}.")
        if self.rotary_base and self.width % (4 * self.heads):
            raise UserError(
                f"Rotary positions need heads whose width 4 divides, and {self.heads} heads in {self.width} "
                f"are {self.width // self.heads} wide."
            )

    def as_dict(self) -> dict[str, Any]:
        """Leave out the unset fields, which version 1 of the weights does not have."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def with_hidden(self, hidden: int) -> "Architecture":
        return self if hidden == self.hidden else replace(self, ffn_width=hidden)

    @property
    def antialiases(self) -> bool:
        return self.registers > 0 if self.antialias is None else self.antialias

    @property
    def hidden(self) -> int:
        """The feed-forward layer's inner width."""
        if self.ffn_width:
            return self.ffn_width
        if self.ffn == "mlp":
            return 4 * self.width
        return (8 * self.width // 3 + 7) // 8 * 8

    @property
    def stem_layers(self) -> list[tuple[int, int, int]]:
        """The inputs, outputs and stride of each 3 × 3 convolution: one for each halving of a patch."""
        if not self.stem:
            return []
        halvings = (self.patch_size & -self.patch_size).bit_length() - 1
        outputs = [self.stem * 2**index for index in range(halvings or 1)]
        return [(*pair, 2 if halvings else 1) for pair in pairwise([self.channels, *outputs])]

    @property
    def projected(self) -> tuple[int, int]:
        """The channels and the side of what is projected to one token."""
        layers = self.stem_layers
        side = self.patch_size // math.prod(stride for *_, stride in layers)
        return layers[-1][1] if layers else self.channels, side

    @property
    def prefix(self) -> int:
        """Tokens in front of the patches: CLS and the registers."""
        return 1 + self.registers

    def tokens(self, size: int) -> int:
        return self.prefix + (size // self.patch_size) ** 2

    def block(self) -> Block:
        gated = self.ffn == "swiglu"
        rotary_qkv = RotaryKeys if self.key_bias else UnbiasedKeys
        return Block(
            self.width,
            self.heads,
            self.hidden,
            eps=self.norm_eps,
            gated=gated,
            layerscale=self.layerscale,
            qkv=rotary_qkv if self.rotary_base else nn.Linear,
        )

    def build(self, layerscale: float = 1.0) -> "VisionTransformer":
        return VisionTransformer(self, layerscale)

    def parameter_count(self) -> int:
        """One block stands for all, so any depth is quick."""
        one, two = (BackboneSpec.parameter_count(replace(self, depth=depth)) for depth in (1, 2))
        return one + (self.depth - 1) * (two - one)

    def flops(self, size: int, wanted: float) -> tuple[float, float, float]:
        tokens = self.tokens(size)
        width = self.width
        feed_forward = (2 if self.ffn == "mlp" else 3) * width * self.hidden
        keys_and_values = 2 * width**2
        rest = 2 * width**2 + feed_forward + 2 * tokens * width
        (channels, side) = self.projected
        stem = 0
        for inputs, outputs, stride in self.stem_layers:
            size //= stride
            stem += size**2 * 9 * inputs * outputs
        last = tokens * keys_and_values + wanted * rest
        if wanted == 1 and not self.rotary_base:  # each head meets the tokens themselves
            last = keys_and_values + rest + 2 * (self.heads - 1) * tokens * width
        return (
            2 * (stem + tokens * channels * side**2 * width),
            2 * tokens * (keys_and_values + rest),
            2 * last,
        )

    def describe(self) -> str:
        parts = [super().describe(), f"{self.heads} heads", f"patch {self.patch_size}"]
        parts += [counted(self.registers, "register")] if self.registers else []
        parts += ["a convolutional stem"] if self.stem else []
        parts += ["rotary positions"] if self.rotary_base else []
        return ", ".join(parts + (["SwiGLU"] if self.ffn == "swiglu" else []))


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


@cache  # none may be dropped, since a CUDA graph keeps its address
def resize_matrix(source: int, target: int, antialias: bool, device: torch.device) -> Tensor:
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
        self.blocks = nn.ModuleList(arch.block() for _ in range(arch.depth))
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
        for block in self.all_blocks:
            mimic_trained_attention(block.attn)

    def position_table(self, rows: int, columns: int) -> Tensor:
        """[1, 1 + rows · columns, width], resized as `transformers` does it."""
        grid = self.arch.grid
        if (rows, columns) == (grid, grid):
            return self.pos_embed
        table = self.pos_embed[0, 1:].view(grid, grid, -1)
        antialias = self.arch.antialiases
        if _follows_transformers(table):
            planes = table[None].permute(0, 3, 1, 2)
            resized = F.interpolate(planes, (rows, columns), mode="bicubic", antialias=antialias).permute(
                0, 2, 3, 1
            )
        else:
            down, across = (resize_matrix(grid, size, antialias, table.device) for size in (rows, columns))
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
            cls = cls + table[:, :1]
            patches = patches + table[:, 1:]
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
    def all_blocks(self) -> list[Block]:
        return [block for block in self.blocks if isinstance(block, Block)]

    @property
    def body_blocks(self) -> list[Block]:
        return self.all_blocks[:-1]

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

    def compile_for_inference(self) -> None:
        for block in self.body_blocks:  # all share one graph, so this takes seconds and not a minute
            block.compile(dynamic=True)

    @torch.no_grad()
    def quantise(self, pixels: Tensor, layer: type[Int8Linear]) -> None:
        """Calibrated on `pixels`. The last block stays as it is: most often, only its CLS row is computed."""
        quantise_blocks(self.body_blocks, layer)
        self.cls_tokens(pixels)

    def tokens(self, pixels: Tensor) -> Tokens:
        x = self(pixels)
        return Tokens(x[:, 0], x[:, self.arch.prefix :])

    def cls_tokens(self, pixels: Tensor) -> Tensor:
        out: Tensor = self(pixels, cls_readout(pixels.shape[0], pixels.device))
        return out

    def forward_intermediates(
        self, pixels: Tensor, depths: Sequence[int], hardware: Hardware | None = None
    ) -> Iterator[Tokens]:
        x = self.to_tokens(pixels)
        angles = self._angles(pixels)
        for first, last in pairwise([0, *depths]):
            blocks = self.all_blocks[first:last]
            stack = (
                choose_stack(blocks, Execution(hardware), x.shape[1]) if hardware else AutogradBlocks(blocks)
            )
            x = stack(x, [None] * 2 * len(blocks), angles)
            yield Tokens(self.norm(x[:, 0]), self.norm(x[:, self.arch.prefix :]))

    def mixed_patches(self, pixels: Tensor, blocks: Sequence[Sequence[int]]) -> Tensor:
        depths = sorted({*chain(*blocks)})
        after = dict(zip(depths, self.forward_intermediates(pixels, depths), strict=True))
        means = [reduce(torch.add, [after[each].patches for each in group]) / len(group) for group in blocks]
        return torch.cat(means, 2)

    def cls_attention(self, pixels: Tensor) -> Tensor:
        """[images, heads, patches]: how much the last block's CLS attends to each patch."""
        last = self.all_blocks[-1]
        angles = self._angles(pixels)
        x = AutogradBlocks(self.body_blocks)(self.to_tokens(pixels), [None] * 2 * self.arch.depth, angles)
        q, k, _ = last.attn.project(last.norm1(x), angles)
        return attention_weights(q[:, :, :1], k)[:, :, 0, self.arch.prefix :]


class VitRunner(Runner):
    def __init__(self, vit: VisionTransformer, execution: Execution, frozen_blocks: int, tokens: int) -> None:
        self._vit = vit
        self._execution = execution
        self._frozen = frozen_blocks
        self._tokens = tokens
        self._stacks: dict[tuple[int, int], BlockStack] = {}

    def _stack(self, first: int, end: int) -> BlockStack:
        """The trainable blocks from `first` up to `end`, which is before the last."""
        if (first, end) not in self._stacks:
            blocks = self._vit.body_blocks[first:end]
            self._stacks[first, end] = choose_stack(blocks, self._execution, self._tokens)
        return self._stacks[first, end]

    @cached_property
    def _frozen_stack(self) -> BlockStack:
        with torch.no_grad():
            return choose_stack(self._vit.body_blocks[: self._frozen], self._execution, self._tokens)

    def _angles(self, x: Tensor) -> Tensor | None:
        side = math.isqrt(x.shape[1] - self._vit.arch.prefix)  # crops are square
        return angles_of(self._vit.arch, side, side, x.device)

    def forward_frozen(self, pixels: Tensor, masks: Tensor | None) -> Tensor:
        x = self._vit.to_tokens(pixels, masks)
        if not self._frozen:
            return x
        with torch.no_grad():
            return self._frozen_stack(x, [None] * (2 * self._frozen), self._angles(x))

    def forward_trainable(
        self, x: Tensor, wanted: Wanted, kept_rows: Sequence[KeptRows | None] | None
    ) -> Tokens:
        vit = self._vit
        angles = self._angles(x)
        last = vit.arch.depth - 1
        if wanted in ("all", "two depths"):
            branches = kept_rows or [None] * (2 * vit.arch.depth)
            middle = max(min(vit.arch.middle_depth, last), self._frozen) if wanted == "two depths" else last
            early = self._stack(self._frozen, middle)(x, branches[:-2], angles)
            x = self._stack(middle, last)(early, branches[2 * (middle - self._frozen) : -2], angles)
            tokens = vit.norm(autograd_stack(vit.all_blocks[-1:], self._execution)(x, branches[-2:], angles))
            patches = tokens[:, vit.arch.prefix :]
            if wanted == "two depths":
                patches = torch.cat([patches, vit.norm(early[:, vit.arch.prefix :])], dim=2)
            return Tokens(tokens[:, 0], patches.flatten(0, 1))
        readout = wanted if isinstance(wanted, Readout) else cls_readout(len(x), x.device)
        tokens = vit.from_tokens(x, readout, kept_rows, self._stack(self._frozen, last), angles)
        return Tokens(tokens[: len(x)], tokens[len(x) :])

    def finish(self) -> None:
        for stack in self._stacks.values():
            stack.finish()
