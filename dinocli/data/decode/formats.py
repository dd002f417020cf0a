"""Choosing a file's reader by its first bytes."""

from contextlib import ExitStack
from typing import BinaryIO

import numpy as np

from dinocli.data.decode import tiff
from dinocli.data.decode.dicom import read_dicom
from dinocli.data.decode.geotiff import GeoScene, is_gdals
from dinocli.data.decode.npy import read_npy
from dinocli.data.decode.pictures import read_picture
from dinocli.data.decode.raster import Raster, Scene, Unreadable, WholeScene, check_size, upright
from dinocli.data.decode.regions import TiffScene
from dinocli.data.decode.slides import SlideScene
from dinocli.data.options import DecodeOptions
from dinocli.data.sources.file_names import SLIDE_EXTENSIONS, extension
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.sources.instruments import starts_as_dicom
from dinocli.data.sources.stacks import images_in, open_tiff, path_of


def open_image(images: ImageSet, row: int, options: DecodeOptions, side: float, stack: ExitStack) -> Scene:
    """It can be read until `stack` is closed. A JPEG may come reduced, down to `side`."""
    file, frame = stack.enter_context(images.open(row)), images.frame(row)
    start, kind = file.read(132), extension(images.file(row))
    file.seek(0)
    if not start:
        raise Unreadable("the file is empty")
    if starts_as_dicom(start):  # its first bytes may be those of a TIFF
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
    is_map, path = is_gdals(opened), path_of(file)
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
        series, (_, place, shape) = opened.series[image.in_series[0]], image.in_series
        check_size(shape[1], series.size // (shape[1] * shape[2]), options)
        values = np.moveaxis(series.asarray(maxworkers=1), series.axes.find("S"), -1).reshape(-1, *shape)[
            place
        ]
        return WholeScene(tiff.as_raster(Raster(values), values, scene.page, options))
    if (orientation := scene.page.tags.valueof("Orientation", 1)) != 1:
        return WholeScene(scene.whole().mapped(lambda values: upright(values, orientation)))
    return scene
