"""Large images that are kept open, so that each is parsed or decoded once for many of its tiles."""

import math
import os
import weakref
from collections import OrderedDict
from contextlib import ExitStack

from dinocli.data.decode.formats import open_image
from dinocli.data.decode.raster import Raster, Scene, Unreadable
from dinocli.data.isolation import own_settings
from dinocli.data.options import DecodeOptions
from dinocli.data.sources.image_set import Cut, ImageSet
from dinocli.data.sources.places import Box
from dinocli.data.sources.shards import GROUP_WINDOW

# In each process. Training takes its tiles from a window of files, and a batch may span two windows.
_MOST_OPEN, _MOST_SLOW = 64, GROUP_WINDOW + 1
_open: weakref.WeakKeyDictionary[Cut, OrderedDict[object, Scene]] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):  # a worker would share its parent's places in the files
    os.register_at_fork(after_in_child=_open.clear)


def open_scene(images: ImageSet, row: int, options: DecodeOptions) -> Scene:
    with own_settings(), ExitStack() as stack:
        scene = open_image(images, row, options, math.inf, stack)
        weakref.finalize(scene, stack.pop_all().close)
        return scene


def scene_of(cut: Cut, file: int, options: DecodeOptions) -> Scene:
    scenes, key = _open.setdefault(cut, OrderedDict()), (file, options.channels, options.bands)
    if key not in scenes:
        scenes[key] = open_scene(cut.whole, file, options)
    scenes.move_to_end(key)
    _forget_the_oldest(scenes)
    return scenes[key]


def _forget_the_oldest(scenes: OrderedDict[object, Scene]) -> None:
    held, slow = {False: 0, True: 0}, 0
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
