"""Labels that are not classes: a number for each image, or several tags."""

import math
import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from dinocli.data.image_set import Column
from dinocli.data.names import class_keys
from dinocli.errors import UserError, abbreviate, counted

NO_TAG = "none"
TAG_SEPARATOR = "|"
_NUMBER = re.compile(r"([-+−]?(?:[0-9]*[.,])?[0-9]+(?:[eE][-+]?[0-9]+)?)\s*([^0-9.,+\s-].*)?")
_MAY_BE_THOUSANDS = re.compile(r"[-+−]?[1-9][0-9]{0,2},[0-9]{3}")
_MOST_LEVELS = 10  # of a dose or a grade, each of which has several images
_LARGEST = 1e15  # the square of a number must fit in float32


def _numbers_among(names: list[str]) -> dict[str, str]:
    """Map each label that is a number, with the commonest unit or with none, to its digits."""
    matches = list(filter(None, map(_NUMBER.fullmatch, names)))
    units = Counter(match[2] for match in matches).most_common(1)
    return {match[0]: match[1] for match in matches if match[2] in (None, units[0][0])}


def are_numbers(labels: Column) -> bool:
    """Whether the labels are measurements. Whole numbers, or a few repeated decimals, may be classes."""
    counts = labels.counts()
    numbers = _numbers_among(list(counts))
    has_decimals = any(re.search("[.,]", digits) for digits in numbers.values())
    is_spread = len(counts) > _MOST_LEVELS or 2 < len(counts) > sum(counts.values()) / 2
    return has_decimals and len(numbers) > 0.9 * len(counts) and is_spread


def could_be_numbers(labels: Column) -> bool:
    names = list(labels.counts())
    return len(_numbers_among(names)) == len(names) > 2


def numbers_of(labels: Column, source: str) -> npt.NDArray[np.float64]:
    """Each row's number, or NaN where it has no label."""
    names = list(labels.counts())
    numbers = _numbers_among(names)
    if others := [f"`{name}`" for name in names if name not in numbers]:
        raise UserError(
            f"The labels of {source} are taken as numbers in one unit, but include {abbreviate(others)}. "
            "Correct those, or leave them empty."
        )
    commas = [digits for digits in numbers.values() if "," in digits]
    if commas and all(map(_MAY_BE_THOUSANDS.fullmatch, commas)):
        raise UserError(
            f"In {source}, the comma of {commas[0]} could mark thousands or decimals. Write the numbers "
            "with a decimal point, and with no mark for thousands."
        )
    values = [float(numbers[name].replace(",", ".").replace("−", "-")) for name in names]
    if too_large := [name for name, value in zip(names, values, strict=True) if abs(value) > _LARGEST]:
        raise UserError(f"In {source}, {abbreviate(too_large)} is over {_LARGEST:g}. Use a larger unit.")
    return np.array([*values, math.nan])[labels.recoded(names)]


def _parts(label: str, separator: str) -> list[str]:
    """Split a cell such as `crack|rust` or `['crack', 'rust']`."""
    parts = (part.strip(" '\"[]") for part in label.split(separator))
    return [part for part in parts if part and part.lower() != NO_TAG]


def _separator(names: list[str]) -> str | None:
    """The mark that surely separates tags. A comma may also be part of one class's name."""
    if any(len(_parts(name, TAG_SEPARATOR)) > 1 for name in names):
        return TAG_SEPARATOR
    known = set(names)
    for mark in ";,+":
        for name in names:
            parts = _parts(name, mark)
            if len(parts) > 1 and (name[0] == "[" or known.issuperset(parts)):
                return mark
    return None


def are_tags(labels: Column) -> bool:
    return _separator(list(labels.counts())) is not None


class Tags(NamedTuple):
    names: list[str]
    present: npt.NDArray[np.bool_]  # [rows, tags]


def tags_of(labels: Column) -> Tags:
    """Each tag gets its commonest spelling. A row with no label has no tag."""
    counts = labels.counts()
    separator = _separator(list(counts)) or next((m for m in ";," if m in "".join(counts)), TAG_SEPARATOR)
    parts = {label: _parts(label, separator) for label in counts}
    uses = Counter[str]()
    for label, own in parts.items():
        uses.update(dict.fromkeys(own, counts[label]))
    keys = class_keys(uses)
    spellings = {keys[name]: name for name, _ in reversed(uses.most_common())}
    names = sorted(spellings.values())
    places = {keys[name]: place for place, name in enumerate(names)}
    present = np.zeros((len(counts) + 1, len(names)), bool)
    for row, own in enumerate(parts.values()):
        present[row, [places[keys[name]] for name in own]] = True
    return Tags(names, present[labels.recoded(list(counts))])


def why_not_classes(labels: Column) -> str | None:
    """Say what the labels are, if they are numbers or tags."""
    names = list(labels.counts())
    if are_numbers(labels):
        return f"its labels are numbers ({abbreviate(names)})"
    if separator := _separator(names):
        example = next(name for name in names if len(_parts(name, separator)) > 1)
        return f"an image has several labels (`{example}`)"
    return None


def labels_in_words(labels: Column) -> str:
    counts = labels.counts()
    if are_numbers(labels):
        return f"numbers as labels ({abbreviate(counts, 4)})"
    if counts and all(name.isdecimal() for name in counts):  # --task may make numbers of them
        return f"{counted(len(counts), 'whole number')} as labels ({abbreviate(counts, 10)})"
    nouns = "class", "classes"
    if are_tags(labels):
        tags = tags_of(labels)
        counts = dict(zip(tags.names, tags.present.sum(0).tolist(), strict=True))
        nouns = "tag", "tags"
    named = abbreviate((f"{name} {count:,}" for name, count in counts.items()), 4)
    return f"{counted(len(counts), *nouns)} ({named})" if counts else "no labels"
