"""Choosing a file's reader by its first bytes."""

from typing import BinaryIO

import numpy as np

from dinocli.data.decode import tiff
from dinocli.data.decode.dicom import read_dicom
from dinocli.data.decode.npy import read_npy
from dinocli.data.decode.options import DecodeOptions
from dinocli.data.decode.pictures import read_picture
from dinocli.data.decode.raster import Raster, Unreadable
from dinocli.data.sources.instruments import starts_as_dicom


def _start_of(file: BinaryIO) -> bytes:
    file.seek(0)
    start = file.read(132)
    file.seek(0)
    return start


def is_tiff(file: BinaryIO) -> bool:
    """A DICOM's first bytes may be those of a TIFF."""
    start = _start_of(file)
    return start[:4] in tiff.STARTS and not starts_as_dicom(start)


def read_whole(file: BinaryIO, frame: int, options: DecodeOptions, side: float) -> Raster:
    start = _start_of(file)
    if not start:
        raise Unreadable("the file is empty")
    if starts_as_dicom(start):
        return read_dicom(file, frame, options)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return read_npy(file, options)
    raster = tiff.read_tiff(file, options) if is_tiff(file) else None
    return raster or read_picture(file, start, options, side)
