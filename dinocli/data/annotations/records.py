"""The one record that every format of annotations is read into, and its shapes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt

Points = npt.NDArray[np.float64]  # [points, 2]: x and y
SIDES = ("left", "top", "right", "bottom")  # a box's columns in a table


def as_points(numbers: npt.ArrayLike) -> Points:
    return np.array(numbers, np.float64).reshape(-1, 2)


@dataclass(frozen=True, eq=False)
class Vector:
    """A shape that is given by coordinates."""

    paths: list[Points]

    def moved(self, change: Callable[[Points], Points]) -> Self:
        return replace(self, paths=list(map(change, self.paths)))


@dataclass(frozen=True, eq=False)
class Polygon(Vector):
    """One object, which may have several parts. Each path is a ring, and a hole follows its part."""

    holes: frozenset[int] = frozenset()  # places among the paths


@dataclass(frozen=True, eq=False)
class Stroke(Vector):
    width: float = 1  # in pixels


class BoundingBox(Vector):
    """Its path has the four corners, since it may be turned."""


class Point(Vector):
    pass


def turned(points: Points, centre: npt.ArrayLike, degrees: float) -> Points:
    """Clockwise on the screen, as labelling tools count."""
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    return np.asarray((points - np.asarray(centre)) @ [[cos, sin], [-sin, cos]] + centre)


def corners(left: float, top: float, right: float, bottom: float) -> Points:
    return as_points([left, top, right, top, right, bottom, left, bottom])


def ellipse(centre: npt.ArrayLike, radii: npt.ArrayLike, degrees: float = 0) -> Points:
    angles = np.linspace(0, math.tau, 64, endpoint=False)
    return turned(np.stack([np.cos(angles), np.sin(angles)], 1) * np.asarray(radii) + centre, centre, degrees)


@dataclass(frozen=True, eq=False)
class RunLengths:
    """A bitmap, as runs of pixels that are outside and inside by turns."""

    runs: list[int]
    width: int
    height: int
    left: int = 0
    top: int = 0
    by_columns: bool = False

    def __post_init__(self) -> None:
        if min(self.width, self.height, *self.runs) < 0 or sum(self.runs) != self.width * self.height:
            raise ValueError(f"the runs of a mask do not add up to its {self.width} × {self.height} pixels")

    def bitmap(self) -> npt.NDArray[np.bool_]:
        flat = np.repeat(np.arange(len(self.runs)) % 2 == 1, self.runs)
        return flat.reshape((self.height, self.width), order="F" if self.by_columns else "C")


@dataclass(frozen=True)
class LabelRaster:
    """A picture of labels. With a class it shows where that is, and without one it holds class numbers."""

    path: Path
    value: int | None = None  # of the class's pixels, unless those are all that are not 0
    page: int | None = None  # in a stack
    covers_a_map: bool = False  # it is cut to each image by the georeferencing of both


@dataclass(frozen=True)
class Tag:
    """The class is that of the whole image."""


Shape = Polygon | Stroke | BoundingBox | Point | RunLengths | LabelRaster | Tag


class Units(Enum):
    PIXELS = auto()
    SHARES = auto()  # of the image's sides
    QUPATH = auto()  # pixels, from the corner of a slide's scanned part
    IMAGEJ = auto()  # those of a TIFF's resolution, or pixels if it states none
    MAP = auto()  # coordinates on the image's map, or pixels if it has none


class Canvas(NamedTuple):
    """The image that was drawn on, as the annotation's file describes it."""

    names: tuple[str, ...] = ()  # paths that may lead to it, the likeliest first
    size: tuple[int, int] | None = None
    units: Units = Units.PIXELS
    crs: Any = None
    frame: int | None = None  # in a stack


class Annotation(NamedTuple):
    image: Canvas
    label: str | None = None
    shape: Shape | None = None  # None only says that the file covers the image
    number: int | None = None  # the class's, where the format numbers them
    z_order: int = 0
    is_crowd: bool = False  # COCO's: it covers objects that were not told apart


class Marks(NamedTuple):
    """One image's annotations. A map layer's are shared by all the scenes that it may cover."""

    file: Path | None = None
    annotations: tuple[Annotation, ...] = ()
    is_layer: bool = False

    @property
    def mask(self) -> LabelRaster | None:
        """The picture of class numbers, if the image is annotated by one."""
        shapes = (each.shape for each in self.annotations[:1] if each.label is None)
        return next((shape for shape in shapes if isinstance(shape, LabelRaster)), None)

    @property
    def files(self) -> set[Path]:
        rasters = () if self.is_layer else (each.shape for each in self.annotations)
        return {*filter(None, [self.file]), *(each.path for each in rasters if isinstance(each, LabelRaster))}
