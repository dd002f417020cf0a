"""Large images that are kept open, so that each is parsed or decoded once for many of its tiles."""

import math
import os
import weakref
from collections import OrderedDict
from contextlib import ExitStack
from dataclasses import dataclass

from dinocli.data.decode.formats import is_tiff, read_whole
from dinocli.data.decode.geotiff import Georeference
from dinocli.data.decode.isolation import own_settings
from dinocli.data.decode.options import DecodeOptions
from dinocli.data.decode.raster import Raster, Unreadable
from dinocli.data.decode.regions import TiffScene
from dinocli.data.sources.image_set import Cut, ImageSet
from dinocli.data.sources.places import Box
from dinocli.data.sources.shards import GROUP_WINDOW

# In each process. Training takes its tiles from a window of files, and a batch may span two windows.
_MOST_OPEN, _MOST_SLOW = 64, GROUP_WINDOW + 1
_BYTES_OF_TIFF_TILES, _BYTES_OF_SLOW_FILES = 2**26, 2**30


@dataclass
class WholeScene:
    raster: Raster
    georeference: Georeference | None
    is_slow = True

    def __post_init__(self) -> None:
        self.height, self.width = self.raster.values.shape[:2]
        self.held = self.raster.values.nbytes

    def read(self, box: Box, scale: float) -> Raster:
        return self.raster[box[1] : box[3], box[0] : box[2]]

    def trim(self, most: int) -> None:
        pass


Scene = TiffScene | WholeScene
_open: weakref.WeakKeyDictionary[Cut, OrderedDict[tuple[int, int], Scene]] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):  # a worker would share its parent's places in the files
    os.register_at_fork(after_in_child=_open.clear)


def open_scene(images: ImageSet, row: int, options: DecodeOptions) -> Scene:
    with ExitStack() as stack:
        file = stack.enter_context(images.open(row))
        scene = TiffScene(file, options) if is_tiff(file) else None
        if scene and scene.has_regions:
            scene.check_whole()
            weakref.finalize(scene, stack.pop_all().close)
            return scene
        raster = read_whole(file, images.frame(row), options, math.inf)
        return WholeScene(raster, scene.georeference if scene else None)


def georeference_of(images: ImageSet, row: int, options: DecodeOptions) -> Georeference | None:
    with own_settings(), images.open(row) as file:
        return TiffScene(file, options).georeference if is_tiff(file) else None


def scene_of(cut: Cut, file: int, options: DecodeOptions) -> Scene:
    scenes, key = _open.setdefault(cut, OrderedDict()), (file, options.channels)
    if key not in scenes:
        scenes[key] = open_scene(cut.whole, file, options)
    scenes.move_to_end(key)
    _forget_the_oldest(scenes)
    return scenes[key]


def _forget_the_oldest(scenes: OrderedDict[tuple[int, int], Scene]) -> None:
    room, slow = {False: _BYTES_OF_TIFF_TILES, True: _BYTES_OF_SLOW_FILES}, 0
    for age, (key, scene) in enumerate(reversed(list(scenes.items()))):
        scene.trim(room[scene.is_slow])
        slow += scene.is_slow
        if age and (
            age >= _MOST_OPEN or scene.held > room[scene.is_slow] or scene.is_slow * slow > _MOST_SLOW
        ):
            del scenes[key]
        else:
            room[scene.is_slow] = max(room[scene.is_slow] - scene.held, 0)


def read_tile(cut: Cut, file: int, box: Box, options: DecodeOptions) -> Raster:
    scene = scene_of(cut, file, options)
    if [scene.width, scene.height] != cut.sizes[file].tolist():
        raise Unreadable("its size has changed since it was cut into tiles")
    return scene.read(box, cut.scale)
