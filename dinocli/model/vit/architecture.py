"""The numbers that define a vision transformer."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal

from dinocli.errors import UserError, counted
from dinocli.model.backbone import BackboneSpec

if TYPE_CHECKING:
    from dinocli.model.vit.transformer import VisionTransformer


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
        """Without the unset fields, which version 1 of the weights does not have."""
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

    def build(self, layerscale: float = 1.0) -> "VisionTransformer":
        from dinocli.model.vit.transformer import VisionTransformer  # which imports this module

        return VisionTransformer(self, layerscale)

    def parameter_count(self) -> int:
        """One block stands for all, so any depth is quick."""
        one, two = (BackboneSpec.parameter_count(replace(self, depth=depth)) for depth in (1, 2))
        return one + (self.depth - 1) * (two - one)

    def flops(self, size: int, wanted: float) -> tuple[float, float, float]:
        tokens, width = self.tokens(size), self.width
        feed_forward = (2 if self.ffn == "mlp" else 3) * width * self.hidden
        keys_and_values = 2 * width**2
        rest = 2 * width**2 + feed_forward + 2 * tokens * width
        (channels, side), stem = self.projected, 0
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
