"""Giving a command a whole group of options, so that each is declared once."""

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any

import typer

from dinocli.cli import flags
from dinocli.errors import UserError
from dinocli.launching import launch, must_launch
from dinocli.options import (
    DEFAULT_MAX_BAD_SHARE,
    DEFAULT_MAX_PIXELS,
    Columns,
    DecodeOptions,
    Tiling,
)

if TYPE_CHECKING:
    from dinocli.data.image_set import ImageSet
    from dinocli.embedding.setup import EmbedOptions
    from dinocli.hardware import Hardware


@dataclass(frozen=True)
class RuntimeOptions:
    """The options of every command that runs a model on images."""

    device: flags.Device = "auto"
    precision: flags.Precision = flags.Precisions.auto
    workers: flags.Workers = None
    strict: flags.Strict = False
    scale: flags.Range = None
    bands: flags.Bands = None
    full_decode: flags.FullDecode = False
    max_pixels: flags.MaxPixels = DEFAULT_MAX_PIXELS
    max_bad_share: flags.MaxBadShare = DEFAULT_MAX_BAD_SHARE
    path_column: flags.PathColumn = None
    label_column: flags.LabelColumn = None
    split_column: flags.SplitColumn = None
    group_column: flags.GroupColumn = None
    tile: flags.Tile = None
    tile_overlap: flags.TileOverlap = None
    tile_scale: flags.TileScale = None
    tile_mpp: flags.TileMpp = None
    min_tissue: flags.MinTissue = None
    keep_blank: flags.KeepBlank = False

    def __post_init__(self) -> None:
        self.decoding()  # refuses a bad value before any work

    @property
    def measures_range(self) -> bool:
        return self.scale == ("auto", "auto")

    @property
    def columns(self) -> Columns:
        return Columns(self.path_column, self.label_column, self.split_column, self.group_column)

    def find_images(self, sources: Sequence[str], for_labels: bool = False) -> "ImageSet":
        from dinocli.data.finding import find_images, refuse_unused_columns

        refuse_unused_columns(sources, self.columns)
        return find_images(sources, self.columns, for_labels)

    def decoding(self) -> DecodeOptions:
        try:
            scale = None if self.scale is None or self.measures_range else tuple(map(float, self.scale))
        except ValueError as error:
            raise UserError("--range takes two numbers, such as 0 4095, or the word auto.") from error
        try:
            bands = None if self.bands is None else tuple(map(int, self.bands.split(",")))
        except ValueError as error:
            raise UserError("--bands takes numbers with commas between them, such as 4,3,2.") from error
        tiling = Tiling(
            self.tile, self.tile_overlap, self.tile_scale, self.tile_mpp, self.keep_blank, self.min_tissue
        )
        return DecodeOptions(
            self.workers,
            self.strict,
            scale,
            self.full_decode,
            self.max_pixels,
            self.max_bad_share,
            bands=bands,
            tiling=tiling,
        )

    def recipe_keys(self) -> dict[str, Any]:
        """The options that were given and that a recipe holds too."""
        precision = self.precision != "auto" and self.precision.value
        scale = "auto" if self.measures_range else self.decoding().range
        keys = {f"data.{role}_column": name for role, name in asdict(self.columns).items()}
        keys |= {"data.range": scale, "data.full_decode": self.full_decode, "train.precision": precision}
        keys |= {"data.tile_scale": self.tile_scale, "data.keep_blank": self.keep_blank}
        keys |= {"data.tile_mpp": self.tile_mpp, "data.min_tissue": self.min_tissue}
        keys |= {"data.bands": self.decoding().bands}
        given = {key: value for key, value in keys.items() if value}
        given |= {} if self.tile is None else {"data.tile": self.tile or None}
        return given | ({} if self.tile_overlap is None else {"data.tile_overlap": self.tile_overlap})

    def hardware(self) -> "Hardware":
        from dinocli.hardware import choose_hardware, keep_freed_memory

        keep_freed_memory()  # it cannot be undone, so the library leaves it to the command
        return choose_hardware(self.device, self.precision.value)


@dataclass(frozen=True)
class ImageOptions:
    """How a command that takes images or embedding files alike should embed the images."""

    size: flags.Size = None
    pool: flags.ScoredPool = None
    fit: flags.Fit = None
    layer: flags.Layer = None
    batch_size: flags.BatchSize = None

    def with_runtime(self, runtime: RuntimeOptions) -> "EmbedOptions":
        from dinocli.embedding.embedder import parse_size
        from dinocli.embedding.setup import EmbedOptions

        pool, fit = self.pool and self.pool.value, self.fit and self.fit.value
        return EmbedOptions(
            runtime.hardware(),
            runtime.decoding(),
            parse_size(self.size),
            pool,
            fit,
            self.batch_size,
            runtime.measures_range,
            self.layer,
            runtime.precision not in ("auto", "fp32"),
        )


@dataclass(frozen=True)
class _Messages:
    quiet: flags.Quiet = False
    debug: flags.Debug = False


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
