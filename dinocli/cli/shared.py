"""Giving a command a whole group of options, so that each is declared once."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any

import typer

from dinocli.cli import options
from dinocli.data.decode.options import DEFAULT_MAX_BAD_SHARE, DEFAULT_MAX_PIXELS, DecodeOptions
from dinocli.errors import UserError
from dinocli.launching import launch, must_launch

if TYPE_CHECKING:
    from dinocli.hardware import Hardware


@dataclass(frozen=True)
class RuntimeOptions:
    """The options of every command that runs a model on images."""

    device: options.Device = "auto"
    precision: options.Precision = options.Precisions.auto
    workers: options.Workers = None
    strict: options.Strict = False
    scale: options.Range = None
    full_decode: options.FullDecode = False
    max_pixels: options.MaxPixels = DEFAULT_MAX_PIXELS
    max_bad_share: options.MaxBadShare = DEFAULT_MAX_BAD_SHARE

    def __post_init__(self) -> None:
        if self.scale is not None and not -1e30 <= self.scale[0] < self.scale[1] <= 1e30:
            raise UserError(
                f"--range {self.scale[0]:g} {self.scale[1]:g}: give black first, then a higher white, "
                "such as 0 4095."
            )

    def decoding(self) -> DecodeOptions:
        return DecodeOptions(
            self.workers, self.strict, self.scale, self.full_decode, self.max_pixels, self.max_bad_share
        )

    def recipe_keys(self) -> dict[str, Any]:
        """The options that were given and that a recipe holds too."""
        precision = self.precision != "auto" and self.precision.value
        keys = {"data.range": self.scale, "data.full_decode": self.full_decode, "train.precision": precision}
        return {key: value for key, value in keys.items() if value}

    def hardware(self) -> "Hardware":
        from dinocli.hardware import choose_hardware

        return choose_hardware(self.device, self.precision.value)


@dataclass(frozen=True)
class _Messages:
    quiet: options.Quiet = False
    debug: options.Debug = False


def with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Spread each dataclass parameter into its fields for Typer, and add --quiet and --debug."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)
    }

    @wraps(command)
    def run(**given: Any) -> None:
        built = {
            name: group(**{field.name: given[field.name] for field in fields(group)})
            for name, group in groups.items()
        }
        command(**{name: built[name] if name in built else given[name] for name in own})

    spread = [
        each
        for group in (*groups.values(), _Messages)
        for each in inspect.signature(group).parameters.values()
    ]
    parameters = [each for name, each in own.items() if name not in groups] + spread
    run.__signature__ = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def hand_over_to_ranks(count: int | None, reads_input: bool) -> None:
    """With --ranks N, run this command in N processes and end this one with their status."""
    if must_launch(count):
        raise typer.Exit(launch(count or 1, sys.argv[1:], reads_input))
