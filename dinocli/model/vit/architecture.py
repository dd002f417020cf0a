"""The numbers that define a backbone."""

from dataclasses import dataclass
from typing import Literal

from dinocli.errors import UserError, counted


@dataclass(frozen=True)
class Architecture:
    width: int
    depth: int
    heads: int
    patch_size: int
    grid: int  # rows, and columns, of the stored position table
    registers: int = 0
    ffn: Literal["mlp", "swiglu"] = "mlp"
    layerscale: bool = True
    norm_eps: float = 1e-6
    channels: int = 3

    def __post_init__(self) -> None:
        for name in ("width", "depth", "heads", "patch_size", "grid", "channels", "norm_eps"):
            if getattr(self, name) <= 0:
                raise UserError(f"A model's {name} must be above 0, not {getattr(self, name)}.")
        if self.width % self.heads:
            raise UserError(f"{self.heads} heads do not divide a width of {self.width}.")

    @property
    def hidden(self) -> int:
        """The feed-forward layer's inner width."""
        if self.ffn == "mlp":
            return 4 * self.width
        return (8 * self.width // 3 + 7) // 8 * 8

    @property
    def prefix(self) -> int:
        """Tokens in front of the patches: CLS and the registers."""
        return 1 + self.registers

    def tokens(self, size: int) -> int:
        return self.prefix + (size // self.patch_size) ** 2

    def describe(self) -> str:
        extras = [counted(self.registers, "register")] * bool(self.registers) + ["SwiGLU"] * (
            self.ffn == "swiglu"
        )
        parts = [
            f"width {self.width}",
            f"depth {self.depth}",
            f"{self.heads} heads",
            f"patch {self.patch_size}",
        ]
        return ", ".join(parts + extras)
