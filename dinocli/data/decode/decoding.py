"""From a row of a set to 8-bit pixels, and the policy for bad files. Every command reads images here."""

import errno
import math
import os
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np
import torch
from PIL import UnidentifiedImageError
from torch import Tensor

from dinocli import distributed
from dinocli.data.decode import tiff
from dinocli.data.decode.dicom import read_dicom, slide_series, starts_as_dicom
from dinocli.data.decode.pictures import read_npy, read_picture
from dinocli.data.decode.raster import (
    PAGES,
    Raster,
    Scene,
    Unreadable,
    WholeScene,
    check_size,
    own_settings,
    refuse_unknown_range,
    thinned,
    to_8_bits,
    upright,
)
from dinocli.data.decode.tiff import GeoScene, SlideScene, TiffScene, is_gdals
from dinocli.data.decode.video import read_frame
from dinocli.data.image_set import Box, Cut, ImageSet
from dinocli.data.names import SLIDE_EXTENSIONS, VIDEO_EXTENSIONS, extension
from dinocli.data.shards import GROUP_WINDOW
from dinocli.data.stacks import images_in, open_tiff, path_of
from dinocli.errors import UserError, counted, log
from dinocli.options import DecodeOptions


def open_image(images: ImageSet, row: int, options: DecodeOptions, side: float, stack: ExitStack) -> Scene:
    """It can be read until `stack` is closed. A JPEG may come reduced, down to `side`."""
    file = stack.enter_context(images.open(row))
    frame = images.frame(row)
    start = file.read(132)
    kind = extension(images.file(row))
    file.seek(0)
    if not start:
        raise Unreadable("the file is empty")
    if kind in VIDEO_EXTENSIONS:
        return WholeScene(read_frame(path_of(file), frame or 0, options))
    if starts_as_dicom(start):  # its first bytes may be those of a TIFF
        if frame is None and slide_series(path := path_of(file)):
            return SlideScene(path, options)
        return WholeScene(read_dicom(file, frame or 0, options))
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return WholeScene(read_npy(file, options))
    if kind in SLIDE_EXTENSIONS and (slide := SlideScene.of(images.file(row), options)):
        return slide
    if start[:4] in tiff.STARTS:
        return _open_tiff(file, frame, options, stack)
    if kind == "mrxs":  # the file itself is only a thumbnail
        raise Unreadable("its folder of data, which has the same name, is missing or damaged")
    return WholeScene(read_picture(file, start, options, side))


def _open_tiff(file: BinaryIO, frame: int | None, options: DecodeOptions, stack: ExitStack) -> Scene:
    opened = stack.enter_context(open_tiff(file))
    is_map = is_gdals(opened)
    path = path_of(file)
    if path and opened.pages[0].is_tiled and not is_map and (slide := SlideScene.of(path, options)):
        return slide
    found = images_in(opened, options)
    if (frame or 0) >= len(found):
        raise Unreadable(f"it holds {len(found):,} images, which are counted from 0")
    image = found[frame or 0]
    scene = (
        GeoScene(file, opened, image, options, stack) if is_map else TiffScene(opened, image, options, stack)
    )
    scene.hides_frames = frame is None and len(found) > 1
    if not tiff.has_plain_values(scene.page):
        return WholeScene(read_picture(file, b"", options, np.inf, image.levels[0][0].number), scene)
    if image.in_series:
        series = opened.series[image.in_series[0]]
        (_, place, shape) = image.in_series
        check_size(shape[1], series.size // (shape[1] * shape[2]), options)
        values = np.moveaxis(series.asarray(maxworkers=1), series.axes.find("S"), -1).reshape(-1, *shape)[
            place
        ]
        return WholeScene(tiff.as_raster(Raster(values), values, scene.page, options))
    if (orientation := scene.page.tags.valueof("Orientation", 1)) != 1:
        return WholeScene(scene.whole().mapped(lambda values: upright(values, orientation)))
    return scene


# In each process. Training takes its tiles from a window of files, and a batch may span two windows.
_MOST_OPEN = 64
_MOST_SLOW = GROUP_WINDOW + 1
_open: weakref.WeakKeyDictionary[Cut, OrderedDict[object, Scene]] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):  # a worker would share its parent's places in the files
    os.register_at_fork(after_in_child=_open.clear)


def open_scene(images: ImageSet, row: int, options: DecodeOptions) -> Scene:
    with own_settings(), ExitStack() as stack:
        scene = open_image(images, row, options, math.inf, stack)
        weakref.finalize(scene, stack.pop_all().close)
        return scene


def scene_of(cut: Cut, file: int, options: DecodeOptions) -> Scene:
    scenes = _open.setdefault(cut, OrderedDict())
    key = (file, options.channels, options.bands)
    if key not in scenes:
        scenes[key] = open_scene(cut.whole, file, options)
    scenes.move_to_end(key)
    _forget_the_oldest(scenes)
    return scenes[key]


def _forget_the_oldest(scenes: OrderedDict[object, Scene]) -> None:
    held = {False: 0, True: 0}
    slow = 0
    for age, (key, scene) in enumerate(reversed(list(scenes.items()))):
        scene.trim(room := max(scene.room - held[scene.is_slow], 0))
        slow += scene.is_slow
        if age and (age >= _MOST_OPEN or scene.held > room or scene.is_slow * slow > _MOST_SLOW):
            del scenes[key]
        else:
            held[scene.is_slow] += scene.held


def read_tile(cut: Cut, file: int, box: Box, options: DecodeOptions) -> Raster:
    scene = scene_of(cut, file, options)
    if [scene.width, scene.height] != cut.sizes[file].tolist():
        raise Unreadable("its size has changed since it was cut into tiles")
    return scene.read(box, float(cut.scales[file]))


@dataclass
class DecodeIssues:
    """What decoding some images brought up. Workers send it back with their pixels."""

    unreadable: dict[str, str] = field(default_factory=dict)  # path → reason
    remarks: dict[str, tuple[str, str]] = field(default_factory=dict)  # kind → path, text

    def __bool__(self) -> bool:
        return bool(self.unreadable or self.remarks)


@contextmanager
def reading(name: str, issues: DecodeIssues) -> Iterator[None]:
    """A failure ends the block, and is noted."""
    try:
        with own_settings():
            yield
    except UnidentifiedImageError:
        issues.unreadable[name] = "it is not an image in a known format"
    except Exception as error:  # the parsers raise many kinds on damaged files
        issues.unreadable[name] = getattr(error, "strerror", None) or str(error) or type(error).__name__


def read_raster(
    images: ImageSet, row: int, options: DecodeOptions, side: float, issues: DecodeIssues
) -> Raster | None:
    """The file's own values, or a tile's. None if it is bad."""
    with reading(images.name(row), issues):
        if tiles := images.tiles:
            raster = read_tile(tiles.cut, images.file_of(row), tiles.places.box(row), options)
        else:
            with ExitStack() as stack:
                scene = open_image(images, row, options, side, stack)
                raster = scene.whole()
                raster.remarks |= {"pages": PAGES} if scene.hides_frames else {}
        checked(raster, options)
        if options.guesses_no_range:
            is_whole = not tiles or tiles.places.box(row) == (0, 0, *tiles.cut.sizes[images.file_of(row)])
            refuse_unknown_range(raster, options, is_whole)
        return raster
    return None


def decode(
    images: ImageSet, row: int, options: DecodeOptions, side: float, issues: DecodeIssues
) -> Tensor | None:
    """uint8 [height, width, channels], or None for a bad file. A JPEG may be reduced, down to `side`."""
    raster = read_raster(images, row, options, side, issues)
    return None if raster is None else as_pixels(raster, images.path(row), options, issues)


def as_pixels(raster: Raster, path: str, options: DecodeOptions, issues: DecodeIssues) -> Tensor:
    with np.errstate(all="ignore"):
        pixels = to_8_bits(raster, options)
    for kind, text in raster.remarks.items():
        issues.remarks.setdefault(kind, (path, text))
    return torch.from_numpy(pixels)


def checked(raster: Raster, options: DecodeOptions) -> Raster:
    values = raster.values
    found = raster.values.shape[2]
    if values.dtype.kind not in "uif" or not values.size:
        raise Unreadable(f"it holds no picture, but {values.size} values of type {values.dtype}")
    if (found, options.channels) == (3, 1):
        if np.ptp(thinned(values), axis=2).any():
            raster.remarks["colour"] = "is in colour. It is turned grey, as are all such files."
    elif options.channels != 3 and found != options.channels:
        raise Unreadable(
            f"it has {found} bands where {options.channels} are expected; a recipe's data.channels sets that"
        )
    elif options.bands and max(options.bands) > (3 if found == 1 else found):
        raise Unreadable(f"it has {found} bands, and so no band {max(options.bands)}")
    elif not options.bands and options.channels == 3 < found:
        raise Unreadable(
            f"it has {found} bands, and the model takes three: choose them as in --bands 3,2,1, or "
            f"train on all with --set data.channels={found}"
        )
    return raster


NAMED_AT_MOST = 50
# Among a handful of files, a few bad ones are a large share but no sign of a wrong folder.
ALWAYS_TOLERATED = 10


class TooManyBadFiles(UserError):
    def __init__(self, message: str, last_reason: str = "") -> None:
        super().__init__(message)
        self.last_reason = last_reason


class BadFiles:
    def __init__(self, total: int, options: DecodeOptions, silent: bool = False) -> None:
        self._warn: Callable[[str], None] = (lambda _: None) if silent else log.warning
        self.reasons: dict[str, str] = {}
        self._total = total
        self._strict = options.strict
        self._max_share = options.max_bad_share
        self._remarked: set[str] = set()

    def add(self, issues: DecodeIssues) -> None:
        for kind, (path, text) in issues.remarks.items():
            if kind not in self._remarked:
                self._remarked.add(kind)
                self._warn(f"{path} {text}")
        for path, reason in issues.unreadable.items():
            if self._strict:
                raise UserError(f"Cannot read {path}: {reason}. Without --strict it would be skipped.")
            if path not in self.reasons:
                self._skip(path, reason)

    def add_from_all_ranks(self, issues: Sequence[DecodeIssues]) -> None:
        """Every rank must call it, so that all stop together."""
        if not distributed.largest(len(issues)):
            return
        for of_a_rank in distributed.all_gather(issues):
            for each in of_a_rank:
                self.add(each)

    def _skip(self, path: str, reason: str) -> None:
        self.reasons[path] = reason
        count = len(self.reasons)
        last = f"The last was {path}: {reason}."
        if reason == os.strerror(errno.ENOENT):
            last += " Paths in a list or table start at that file's folder. A page's table belongs beside it."
        if count >= self._total:
            raise TooManyBadFiles(f"None of the images can be read. {last}", reason)
        if count > max(self._max_share * self._total, ALWAYS_TOLERATED):
            raise UserError(
                f"{count:,} of {self._total:,} images cannot be read, which is more than "
                f"{self._max_share:.0%}. {last} Mend or remove them, or raise --max-bad-share."
            )
        if count <= NAMED_AT_MOST:
            self._warn(f"Skipped {path}: {reason}.")
        if count == NAMED_AT_MOST:
            self._warn("Further skipped files are only counted.")

    def report(self) -> None:
        if self.reasons:
            self._warn(
                f"Skipped {counted(len(self.reasons), 'file')} of {self._total:,} that could not be read."
            )
