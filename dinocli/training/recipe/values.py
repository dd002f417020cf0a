"""The kinds of value that recipe keys take, each with the words that describe it."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from dinocli.errors import as_tuples


@dataclass(frozen=True)
class Takes:
    """What a key accepts, for error messages and the key table."""

    words: str


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _ordered(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("the low end is above the high end")
    return pair


def _apart(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] >= pair[1]:
        raise ValueError("the low end is not below the high end")
    return pair


def _percentage(text: str) -> str:
    if not text.endswith("%") or not 0 <= float(text[:-1]) <= 100:
        raise ValueError("not a percentage")
    return text


_listed = BeforeValidator(as_tuples)
_integer = BeforeValidator(_whole)
Auto = Literal["auto"]

Count = Annotated[int, Field(ge=1, le=10**9), _integer, Takes("a whole number from 1 to 1e9")]
Natural = Annotated[int, Field(ge=0, le=10**9), _integer, Takes("a whole number from 0 to 1e9")]
Few = Annotated[int, Field(ge=0, le=1024), _integer, Takes("a whole number from 0 to 1024")]
Small = Annotated[int, Field(ge=1, le=16384), _integer, Takes("a whole number from 1 to 16384")]
Seed = Annotated[int, Field(ge=0, lt=2**63), _integer, Takes("a whole number from 0")]
Number = Annotated[float, Field(ge=-1e30, le=1e30)]
Positive = Annotated[float, Field(gt=0, le=1e9), Takes("a number above 0")]
NonNegative = Annotated[float, Field(ge=0, le=1e9), Takes("a number from 0")]
Share = Annotated[float, Field(ge=0, le=1), Takes("a number from 0 to 1")]
BelowOne = Annotated[float, Field(ge=0, lt=1), Takes("a number from 0 to below 1")]
HalfTurn = Annotated[float, Field(ge=0, le=0.5), Takes("a number from 0 to 0.5")]
Flag = Annotated[bool, Takes("true or false")]
Text = Annotated[str, Takes("text")]
Duration = Annotated[
    Natural | Annotated[str, AfterValidator(_percentage)], Takes("steps, or a share of the run such as 10%")
]

AutoCount = Annotated[Count | Auto, Takes("a whole number from 1 to 1e9, or auto")]
AutoSmall = Annotated[Small | Auto, Takes("a whole number from 1 to 16384, or auto")]
AutoFew = Annotated[Few | Auto, Takes("a whole number from 0 to 1024, or auto")]
AutoRate = Annotated[NonNegative | Auto, Takes("a number from 0, or auto")]
AutoShare = Annotated[Share | Auto, Takes("a number from 0 to 1, or auto")]
AutoAngle = Annotated[Annotated[float, Field(ge=0, le=180)] | Auto, Takes("degrees from 0 to 180, or auto")]
AutoFlag = Annotated[bool | Auto, Takes("true, false or auto")]
AutoDuration = Annotated[Duration | Auto, Takes("steps, a share of the run such as 10%, or auto")]
MaybeCount = Annotated[Count | None, Takes("a whole number from 1 to 1e9, or null")]
MaybeSmall = Annotated[Small | None, Takes("a whole number from 1 to 16384, or null")]
MaybeAutoSmall = Annotated[Small | Auto | None, Takes("a whole number from 1 to 16384, auto or null")]
MaybeNatural = Annotated[Natural | None, Takes("a whole number from 0 to 1e9, or null")]
Reduction = Annotated[float, Field(ge=0.001, le=1), Takes("a number from 0.001 to 1")]
MaybePositive = Annotated[Positive | None, Takes("a number above 0, or null")]

Source = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
MaybeSource = Annotated[Source | None, Takes("a path, or null")]
MaybeColumn = Annotated[Source | None, Takes("a column's name, or null")]
MaybeModel = Annotated[Source | None, Takes("a model, or null")]
Arch = Annotated[
    str,
    Field(pattern=r"^(auto|tiny|small|base|large|giant|timm/[a-z0-9_]+)$"),
    Takes("auto, tiny, small, base, large, giant, or timm/NAME such as timm/resnet18"),
]
Sources = Annotated[tuple[Source, ...], _listed, Takes("a path, or a list of paths")]

_Area = Annotated[float, Field(ge=1e-6, le=1)]
_Modest = Annotated[float, Field(ge=0.001, le=100)]
_low_to_high = AfterValidator(_ordered)
Areas = Annotated[tuple[_Area, _Area], _listed, _low_to_high, Takes("[low, high], above 0 and up to 1")]
Span = Annotated[tuple[_Modest, _Modest], _listed, _low_to_high, Takes("[low, high], from 0.001 to 100")]
AutoSpan = Annotated[Span | Auto, Takes("[low, high], from 0.001 to 100, or auto")]
ShareEach = Annotated[
    tuple[Share, Share],
    BeforeValidator(lambda value: as_tuples(value) if isinstance(value, list | tuple) else (value, value)),
    Takes("a number from 0 to 1, or [first crop, second crop]"),
]
Betas = Annotated[tuple[BelowOne, BelowOne], _listed, Takes("two numbers from 0 to below 1")]
_BlackAndWhite = Annotated[tuple[Number, Number], AfterValidator(_apart)]
_some = Field(min_length=1)
PixelRange = Annotated[
    _BlackAndWhite | Annotated[tuple[_BlackAndWhite, ...], _some] | Auto | None,
    _listed,
    Takes("[black, white], a list of such pairs, auto or null"),
]
Means = Annotated[tuple[Share, ...] | Auto, _listed, Takes("a number from 0 to 1 for each band, or auto")]
Deviations = Annotated[
    tuple[_Modest, ...] | Auto, _listed, Takes("a number from 0.001 to 100 for each band, or auto")
]
Bands = Annotated[
    Annotated[tuple[Small, ...], _some] | None, _listed, Takes("a list of band numbers from 1, or null")
]
RgbBands = Annotated[tuple[Small, Small, Small] | None, _listed, Takes("three band numbers from 1, or null")]


def _a_course(entries: tuple[tuple[int, int], ...]) -> tuple[tuple[int, int], ...]:
    if (entries and entries[0][0]) or any(
        not old[0] < new[0] < min(old[1], new[1]) for old, new in pairwise(entries)
    ):
        raise ValueError("the steps do not rise from 0, each within the lengths before and after it")
    return entries


CourseEntries = Annotated[
    tuple[tuple[Natural, Count], ...],
    _listed,
    AfterValidator(_a_course),
    Takes("a list of [step, length], rising from step 0"),
]
