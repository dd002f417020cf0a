"""The options that commands share. This module does not import torch."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from dinocli.errors import UserError, abbreviate, as_tuples

if TYPE_CHECKING:
    from dinocli.hardware import Hardware

DEFAULT_MAX_PIXELS = 250_000_000
DEFAULT_MAX_BAD_SHARE = 0.1
MOST_WORKERS = 256
LARGEST_TILE = 16384
# (black, white), or one such pair for each band that is used.
Range = tuple[Any, ...]


@dataclass(frozen=True)
class Tiling:
    """How to cut large images into tiles. None means not set."""

    size: int | None = None  # 0 is no tiles, whatever a model was trained on
    overlap: int | None = None
    scale: float | None = None
    mpp: float | None = None  # microns per pixel, to which slides are brought before the scale applies
    keeps_blank: bool = False
    min_tissue: float | None = None
    is_inherited: bool = False  # from a model, so that the user may not expect it

    def __post_init__(self) -> None:
        if self.size is not None and not 0 <= self.size <= LARGEST_TILE:
            raise UserError(f"A tile's side must be from 1 to {LARGEST_TILE:,}, or 0 for none.")
        if self.overlap is not None and not 0 <= self.overlap <= (self.size or LARGEST_TILE) * 7 / 8:
            raise UserError("The tiles' overlap is in pixels, from 0 to seven eighths of a tile's side.")
        if self.scale is not None and not 1e-3 <= self.scale <= 1:
            raise UserError(
                "The tiles' scale is from 0.001 to 1. For a quarter of the resolution, give 0.25."
            )
        if self.mpp is not None and not 0.01 <= self.mpp <= 1000:
            raise UserError("The tiles' microns per pixel are from 0.01 to 1,000. A 20× scan has about 0.5.")
        if self.min_tissue is not None and (self.keeps_blank or not 0 <= self.min_tissue <= 1):
            raise UserError(
                "The least share of tissue is from 0 to 1, and does not go with keeping blank tiles."
            )

    @property
    def is_given(self) -> bool:
        return bool(self.size) or replace(self, size=None) != Tiling()

    def or_else(self, theirs: "Tiling") -> "Tiling":
        if self.size is not None or not theirs.size:
            return replace(self, mpp=self.mpp or theirs.mpp) if self.size else self
        overlap = theirs.overlap if self.overlap is None else self.overlap
        scale = self.scale or theirs.scale
        mpp = self.mpp or theirs.mpp
        return replace(self, size=theirs.size, overlap=overlap, scale=scale, mpp=mpp, is_inherited=True)


@dataclass(frozen=True)
class DecodeOptions:
    workers: int | None = None  # None chooses by the hardware
    strict: bool = False
    range: Range | None = None
    full_decode: bool = False
    max_pixels: int = DEFAULT_MAX_PIXELS
    max_bad_share: float = DEFAULT_MAX_BAD_SHARE
    channels: int = 3  # in each file
    bands: tuple[int, ...] | None = None  # those used, counted from 1
    fill: tuple[float, ...] = (0.5,)  # for nodata: the mean of each band that is used, from 0 to 1
    tiling: Tiling = field(default_factory=Tiling)
    deep_only: bool = False  # the range was chosen from files of more than 8 bits, and is for those alone
    # Each image is answered alone. So where the examples gave no range, a deep image must show its own.
    guesses_no_range: bool = False

    def range_for(self, is_8_bit: bool) -> Range | None:
        return None if is_8_bit and self.deep_only else self.range

    @property
    def used_bands(self) -> int:
        return len(self.bands) if self.bands else self.channels

    def __post_init__(self) -> None:
        if self.workers is not None and not 0 <= self.workers <= MOST_WORKERS:
            raise UserError(f"The number of workers must be from 0 to {MOST_WORKERS}, not {self.workers}.")
        if self.bands is not None and min(self.bands, default=0) < 1:
            raise UserError("Bands are counted from 1.")
        pairs = () if self.range is None else self.range if _is_nested(self.range) else (self.range,)
        for pair in pairs:
            if len(pair) != 2 or not -1e30 <= pair[0] < pair[1] <= 1e30:
                ends = " ".join(f"{end:g}" for end in pair)
                raise UserError(f"The range {ends}: give black first, then a higher white, such as 0 4095.")


def _is_nested(values: Range) -> bool:
    return len(values) > 0 and isinstance(values[0], list | tuple)


# The headings of each role's column. The first wins, and a synonym counts only if it is the only match.
_USUAL_NAMES = {
    "path": "path filename file filepath image img imagepath imgpath imagename imgname imagefile fname "
    "paths filepaths filenames",
    "label": "label labels finelabel class classname category",
    "split": "split",
    "group": "group",
}
_SUBJECTS = (
    "patient|pat|subject|subj|participant|person|individual|donor|animal|mouse|lesion|slide|case|study|scene"
    "|specimen|video"
)
_SUBJECT_COLUMN = re.compile(rf"(?:{_SUBJECTS})(?:id|uid|no|nr|num|number|name|code)?|groupid")
SUBJECT_FOLDER = re.compile(rf"(?:{_SUBJECTS})(?:[\W_].*|(?-i:[A-Z]+))", re.IGNORECASE)


def plain_name(heading: str) -> str:
    """`File name`, `file_name` and `filename` are one name."""
    return re.sub(r"[\s_-]+", "", heading).casefold()


def is_subject(heading: str) -> bool:
    """Whether such a column names what several images may be of."""
    return bool(_SUBJECT_COLUMN.fullmatch(re.sub(r"[.#]", "", plain_name(heading))))


@dataclass(frozen=True)
class Columns:
    """What the user said about listing a set: the names of its table's columns, and how to sample video."""

    path: str | None = None
    label: str | None = None
    split: str | None = None
    group: str | None = None
    fps: float | None = None

    @property
    def _named(self) -> dict[str, str]:
        return {role: name for role in _USUAL_NAMES if (name := getattr(self, role))}

    @property
    def options(self) -> list[str]:
        return [f"--{role}-column (data.{role}_column)" for role in self._named]

    @property
    def for_paths(self) -> "Columns":
        return Columns(self.path, fps=self.fps)

    def candidates(self, role: str, header: Sequence[str]) -> list[int]:
        names = list(map(plain_name, header))
        given = getattr(self, role)
        if given in header:
            return [at for at, heading in enumerate(header) if heading == given]
        own, *others = [plain_name(given)] if given else _USUAL_NAMES[role].split()
        if role == "group" and not given:
            others = [name for name in names if is_subject(name)]
        if role == "label" and not given and not {*others} & {*names}:
            others = ["tags"]
        taken = {plain_name(name) for name in self._named.values() if not given}
        wanted = {own} if own in names and own not in taken else set(others) - taken
        return [at for at, name in enumerate(names) if name in wanted]

    def place(self, role: str, header: Sequence[str], source: str) -> int | None:
        """The index of the role's column, or None if none or several match."""
        found = self.candidates(role, header)
        given = getattr(self, role)
        if given and not found:
            raise UserError(f"{source}: there is no column `{given}`, only: {abbreviate(header, 8)}.")
        if len(found) > 1 and len({plain_name(header[at]) for at in found}) == 1:
            raise UserError(f"{source}: there are two `{header[found[0]]}` columns. Remove one.")
        return found[0] if len(found) == 1 else None


Advance = Callable[[int], None]
ProgressBar = Callable[[str, int], AbstractContextManager[Advance]]


def _no_progress_bar(description: str, total: int) -> AbstractContextManager[Advance]:
    return nullcontext(lambda _: None)


@dataclass(frozen=True)
class Options:
    """The options that commands share, under the same names in a shell and in Python.

    What is None follows the model, or the embedding file that the images are compared with.
    """

    device: str = "auto"
    precision: str = "auto"
    workers: int | None = 0  # None suits the hardware
    strict: bool = False
    range: Range | Literal["auto"] | None = None
    bands: Sequence[int] | None = None
    full_decode: bool = False
    max_pixels: int = DEFAULT_MAX_PIXELS
    max_bad_share: float = DEFAULT_MAX_BAD_SHARE
    path_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    fps: float | None = None
    tile: int | None = None
    tile_overlap: int | None = None
    tile_scale: float | None = None
    tile_mpp: float | None = None
    min_tissue: float | None = None
    keep_blank: bool = False
    size: int | tuple[int, int] | None = None
    pool: str | None = None
    fit: str | None = None
    layer: int | None = None
    batch_size: int | None = None
    progress: ProgressBar = _no_progress_bar

    def __post_init__(self) -> None:
        _ = self.decoding  # refuses a bad value before any work
        for name in ("layer", "batch_size", "max_pixels"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise UserError(f"The {name.replace('_', ' ')} must be 1 or more, not {value}.")
        if self.fps is not None and not 0 < self.fps <= 10**6:
            raise UserError(
                f"The frames to take in a second must be above 0, such as 0.5 or 30, not {self.fps}."
            )
        if not 0 <= self.max_bad_share <= 1:
            raise UserError(f"The share of bad files is from 0 to 1, not {self.max_bad_share}.")

    @cached_property
    def decoding(self) -> DecodeOptions:
        tiling = Tiling(
            self.tile, self.tile_overlap, self.tile_scale, self.tile_mpp, self.keep_blank, self.min_tissue
        )
        return DecodeOptions(
            workers=self.workers,
            strict=self.strict,
            range=None if self.range == "auto" else as_tuples(self.range),
            full_decode=self.full_decode,
            max_pixels=self.max_pixels,
            max_bad_share=self.max_bad_share,
            bands=as_tuples(self.bands),
            tiling=tiling,
        )

    @cached_property
    def hardware(self) -> "Hardware":
        from dinocli.hardware import choose_hardware

        return choose_hardware(self.device, self.precision)

    @property
    def columns(self) -> Columns:
        return Columns(self.path_column, self.label_column, self.split_column, self.group_column, self.fps)

    @property
    def sides(self) -> tuple[int, int] | None:
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    def refuse(self, names: str, reason: str) -> None:
        """Raises if any of these options was given, since it would be ignored."""
        values = {name.replace("_", "-"): getattr(self, name) for name in names.split()}
        if given := [
            f"--{name}" for name, value in values.items() if value is not None and value is not False
        ]:
            raise UserError(f"{', '.join(given)} {reason}")

    def recipe_keys(self) -> dict[str, Any]:
        """The options that were given and that a recipe holds too."""
        names = ["range", "bands", "full_decode", "tile_scale", "tile_mpp", "keep_blank", "fps"]
        names += [f"{role}_column" for role in ("path", "label", "split", "group")]
        keys = {f"data.{name}": getattr(self, name) for name in names if getattr(self, name)}
        if self.precision != "auto":
            keys["train.precision"] = self.precision
        if self.tile is not None:
            keys["data.tile"] = self.tile or None
        for name in ("tile_overlap", "min_tissue"):  # for these, 0 is a value
            if getattr(self, name) is not None:
                keys[f"data.{name}"] = getattr(self, name)
        return keys
