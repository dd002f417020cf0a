"""Which class each value in a set's masks stands for, and what the classes are called."""

import csv
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations_with_replacement
from pathlib import Path

import numpy as np
import numpy.typing as npt

from dinocli.data.annotations.mask_files import COLOUR, NO_VALUE, MaskHistogram, colours_as_values
from dinocli.data.decode.raster import Values
from dinocli.errors import UserError, counted, log
from dinocli.files import read_text
from dinocli.options import plain_name

UNMARKED = 255  # as in Pascal VOC
Mask = npt.NDArray[np.uint8]
NAMES_FILE = "class_names.txt"
BACKGROUND = "background"
_VOC_BORDER = COLOUR + 0xE0E0C0
_SMALL = 25  # class numbers start below this, and greys that were chosen to be seen do not
_FEWEST_PIXELS = 25  # of a class that is nowhere three pixels wide
_NOISE = 40  # how far compression moves a colour, of 255
_CANDIDATES = 256
_FEW_OBJECTS = 8
_MANY_OBJECTS = 64


@dataclass
class Legend:
    """From a file beside the masks."""

    names: dict[int, str] = field(default_factory=dict)
    numbers: dict[int, int] = field(default_factory=dict)  # of colours

    @classmethod
    def near(cls, folder: Path) -> "Legend":
        for path in (
            each / name
            for each in (folder, *folder.absolute().parents[:2])
            for name in (NAMES_FILE, "_classes.csv", "labelmap.txt")
        ):
            if path.is_file():
                try:
                    return cls._parsed(path.name, read_text(path).splitlines())
                except (ValueError, IndexError, OverflowError) as error:
                    raise UserError(f"Cannot read the classes in {path}: {error}.") from error
        return cls()

    @classmethod
    def _parsed(cls, name: str, lines: list[str]) -> "Legend":
        if name == NAMES_FILE:  # LabelMe's
            return cls({number: line.strip() for number, line in enumerate(lines) if line.strip()})
        if name.endswith(".csv"):  # Roboflow's
            return cls({int(row[0]): row[1].strip() for row in csv.reader(lines[1:]) if row})
        rows = [line.split(":") for line in lines if line.strip() and not line.startswith("#")]  # CVAT's
        rows.sort(key=lambda row: row[0] != BACKGROUND)
        colours = colours_as_values(np.array([list(map(int, row[1].split(","))) for row in rows], np.uint8))
        return cls(
            dict(enumerate(row[0] for row in rows)), {int(each): at for at, each in enumerate(colours)}
        )


def _goes_by_colour(files: Sequence[MaskHistogram]) -> bool:
    """Whether a palette's indices mean nothing, as after a program has made the files smaller."""
    used = [
        {(index, int(file.palette[index])) for index in file.pixels if index >= 0}
        for file in files
        if file.palette is not None
    ]
    if not used or any(len(dict(map(reversed, pairs))) < len(pairs) for pairs in used):  # type: ignore[arg-type]
        return False
    pairs = set().union(*used)
    indices, colours = ({pair[at] for pair in pairs} for at in (0, 1))
    others = {value for file in files if file.palette is None for value in file.pixels} - {0, NO_VALUE}
    is_like_others = bool(others & colours - indices) or max(others, default=0) >= COLOUR
    return is_like_others or pairs == {(0, 255), (1, 0)} or not len(pairs) == len(indices) == len(colours)


def _as_rgb(values: Sequence[int], white: int) -> Values:
    column = np.array(values, np.int64)[:, None]
    return np.where(column >= COLOUR, column >> [16, 8, 0] & 255, column * 255 / white)


def _distance_from_blends(colours: Values, mains: Values) -> Values:
    """An edge between two classes has the colours on the line between theirs."""
    least = np.full(len(colours), np.inf)
    for one, other in combinations_with_replacement(mains, 2):
        share = ((colours - one) @ (other - one) / max(np.square(other - one).sum(), 1)).clip(0, 1)
        least = np.minimum(least, np.abs(one + share[:, None] * (other - one) - colours).max(1))
    return least


def _mains_among_noise(pixels: Counter[int], solid: Counter[int], white: int) -> list[int]:
    """The values that were meant: those that fill areas, and then those of thin lines."""
    values = [value for value, _ in pixels.most_common()]
    colours = _as_rgb(values, white)
    counts = np.array([pixels[each] for each in values])
    near = [counts[np.abs(colours - each).max(1) <= _NOISE] for each in colours[:_CANDIDATES]]
    mains = [
        at
        for at, around in enumerate(near)
        if not at or (solid[values[at]] and counts[at] == around.max() and counts[at] >= around.sum() / 4)
    ]
    is_common = np.array([around.sum() for around in near]) >= (counts.sum() - near[0].sum()) / 100
    while (
        far := is_common * _distance_from_blends(colours[:_CANDIDATES], colours[mains])
    ).max() > 2 * _NOISE:
        mains.append(int(far.argmax()))
    return [values[at] for at in mains]


def _nearest(values: Sequence[int], mains: Sequence[int], white: int) -> dict[int, int]:
    colours = _as_rgb(values, white)
    places = np.argmin([np.square(colours - each).sum(1) for each in _as_rgb(mains, white)], axis=0)
    return {value: mains[at] for value, at in zip(values, places, strict=True)}


def _are_instances(files: Sequence[MaskHistogram], values: set[int], where: Path, is_asked: bool) -> bool:
    tried = [each for file in files for each in file.is_one_object]
    if len(values) < (2 if is_asked else _FEW_OBJECTS) or np.mean(tried) < 0.9:
        return False
    own = [values & file.pixels.keys() for file in files]
    has_no_gaps = all(len(each) >= 0.85 * max(each, default=0) for each in own)  # a few may have been deleted
    counts_differ = len({max(each) for each in own if each}) > 1
    if len(values) > _MANY_OBJECTS or (has_no_gaps and (counts_differ or is_asked)):
        return True
    if has_no_gaps:
        raise UserError(
            f"Each of the {len(values)} numbers in {where} marks one object, so they may be instances or "
            f"classes. For instances, give --task objects. For classes, name them in {NAMES_FILE}, from 0 on."
        )
    return False


def _are_blurred(files: Sequence[MaskHistogram], values: Sequence[int], white: int) -> bool:
    """Whether many of these sorted values are only JPEG's noise, or soft edges."""
    solid = {value for file in files for value in +file.solid}
    thin = [each for each in values if each not in solid]
    is_soft = len(thin) >= max(3, len(values) / 2) and (
        values[-1] >= COLOUR
        or (0 in solid and values[-1] > 7 / 8 * white and any(_SMALL <= each < white for each in thin))
    )
    return is_soft or any(file.is_lossy for file in files)


def numbers_objects(files: Sequence[MaskHistogram], where: Path, is_asked: bool = False) -> bool:
    """Whether each object has its own number, as Cellpose and StarDist save them.

    With `is_asked`, the user has said that the masks show objects, so less evidence is enough.
    """
    values = {value for file in files for value in file.pixels} - {NO_VALUE}
    highest = max(values, default=0)
    white = 255 if highest <= 255 else 65535
    if highest >= COLOUR or _are_blurred(files, sorted(values), white):
        return False
    objects = values - {0, white}
    are_named = 2 * len(Legend.near(where).names) >= len(objects)
    return not are_named and _are_instances(files, objects, where, is_asked)


def snap_to_class_values(files: Sequence[MaskHistogram], where: Path) -> dict[int, int]:
    """For each value, the one that was meant."""
    pixels = Counter[int]()
    solid = Counter[int]()
    for file in files:
        pixels.update({value: count for value, count in file.pixels.items() if value != NO_VALUE})
        solid.update(file.solid)
    values = sorted(pixels)
    if len(values) < 2:
        return {value: value for value in values}
    has_colours = values[-1] >= COLOUR
    white = 255 if has_colours or values[-1] <= 255 else 65535
    small = [each for each in values if 0 < each < _SMALL]
    if _are_blurred(files, values, white):
        bright = sum(pixels[each] for each in values if each >= _NOISE * white / 255)
        if sum(solid[each] for each in small) > bright / 2 or not bright:
            raise UserError(
                f"The class numbers in {where} were blurred, by JPEG or by resizing. Save the masks again "
                "as PNG, and resize only by the nearest pixel."
            )
        mains = _mains_among_noise(pixels, solid, white)
        log.info(f"The masks have soft edges. Each pixel takes the nearest of {len(mains)} values.")
        return _nearest(values, mains, white)
    if numbers_objects(files, where):
        log.info("The masks number each object. All those instances are one class.")
        return {value: min(value, 1) for value in values}
    if not has_colours and white not in pixels:
        return {value: value for value in values}
    rarest_end = min(pixels[0], pixels[white])
    most_strays = max(rarest_end / 1000, min(rarest_end / 100, _FEWEST_PIXELS))
    if not has_colours and any(solid[each] or pixels[each] > most_strays for each in small):
        if values == [0, 1, white] and not any(1 in file.pixels and white in file.pixels for file in files):
            log.info(f"Some masks mark with 1 and others with {white}. Both are class 1.")
            return {0: 0, 1: 1, white: 1}
        return {value: NO_VALUE if value == white else value for value in values}
    mains = [each for each in values if solid[each] or pixels[each] >= _FEWEST_PIXELS or each in (0, white)]
    if not has_colours:
        # A value just under white is a slip, unless it fills areas beside white's: classes may count down.
        beside_white = {each for file in files if file.solid[white] for each in +file.solid}
        slips = {each for each in mains if white * 31 / 32 < each < white} - beside_white
        mains = [each for each in mains if each not in small and each not in slips]
    return _nearest(values, mains or values, white)


@dataclass(frozen=True)
class Coding:
    tables: list[dict[int, int]]  # for each file, the class of each of its values
    names: dict[int, str]


def _by_colour(file: MaskHistogram) -> tuple[MaskHistogram, dict[int, int]]:
    if file.palette is None:
        return file, {}
    colours = {index: int(file.palette[index]) for index in file.pixels if index >= 0}
    recounted = MaskHistogram(None, file.is_lossy, is_one_object=file.is_one_object)
    for index, colour in colours.items():
        recounted.pixels[colour] += file.pixels[index]
        recounted.solid[colour] += file.solid[index]
    return recounted, colours


def is_background(name: str) -> bool:
    return plain_name(name) == BACKGROUND


def _by_order(values: list[int], names: dict[int, str]) -> dict[int, str]:
    """A list with a name for each of some greys gives them from dark to light."""
    is_list = len(names) == len(values) and not names.keys() >= set(values)
    return dict(zip(values, names.values(), strict=True)) if is_list else names


def _numbered(mains: list[int], legend: Legend, where: Path) -> tuple[dict[int, int], dict[int, str]]:
    """Values stay their own numbers where a mask of 8 bits can hold them beside the unmarked."""
    has_colours = bool(mains) and mains[-1] >= COLOUR
    if len(mains) >= UNMARKED:
        raise UserError(
            f"The masks in {where} have {counted(len(mains), 'class', 'classes')}, of at most 254."
        )
    if legend.numbers and legend.numbers.keys() >= set(mains):
        return legend.numbers, legend.names
    if not mains or mains[-1] < UNMARKED:
        lacks_0 = (
            mains and mains[-1] == len(legend.names) and not is_background(legend.names.get(0, BACKGROUND))
        )
        names = dict(enumerate([BACKGROUND, *legend.names.values()])) if lacks_0 else legend.names
        return {value: value for value in mains}, _by_order(mains, names)
    numbers = {value: at for at, value in enumerate(mains, mains[0] != 0)}
    if has_colours:
        colours = _as_rgb(mains, 255).astype(np.uint8)
        return numbers, {
            numbers[value]: f"#{bytes(rgb).hex()}" for value, rgb in zip(mains, colours, strict=True)
        }
    names = _by_order(mains, legend.names)
    return numbers, {
        number: names.get(value, str(number) if len(mains) < 3 else f"value {value}")
        for value, number in numbers.items()
    }


def coding_of(files: Sequence[MaskHistogram], where: Path, unmarked: int | None) -> Coding:
    """`where` is the masks' folder, and `unmarked` the value that the user gave for that."""
    legend = Legend.near(where)
    colours = [dict[int, int]() for _ in files]
    if _goes_by_colour(files):
        log.info("The masks' palettes differ, so the classes go by colour.")
        files, colours = (list(each) for each in zip(*map(_by_colour, files), strict=True))
    meant = snap_to_class_values(files, where)
    mains = sorted(set(meant.values()) - {NO_VALUE, _VOC_BORDER, unmarked})
    numbers, names = _numbered(mains, legend, where)
    classes = {value: numbers[main] for value, main in meant.items() if main in mains and value != unmarked}
    tables = [
        {
            own: classes.get(value, UNMARKED)
            for own, value in (table or {each: each for each in file.pixels}).items()
        }
        for file, table in zip(files, colours, strict=True)
    ]
    return Coding([table | {NO_VALUE: UNMARKED} for table in tables], names)


def as_classes(values: Values, table: Mapping[int, int]) -> Mask:
    if values.dtype == np.uint8:
        return np.array([table.get(value, UNMARKED) for value in range(256)], np.uint8)[values]
    known = sorted(table)
    return np.array([table[value] for value in known], np.uint8)[np.searchsorted(known, values)]
