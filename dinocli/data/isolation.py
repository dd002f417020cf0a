"""Keeping the image libraries' process-wide settings apart from those of a program that imports us."""

import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, ImageFile, PngImagePlugin

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a worker must not be born while another thread is decoding
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def own_settings() -> Iterator[None]:
    """Our pixel limit applies, a cut file is an error, and a bad file gets one message: ours."""
    loggers = [
        logging.getLogger(name) for name in ("tifffile", "imagecodecs", "rasterio._env", "rasterio._err")
    ]
    ours: list[tuple[object, str, object]] = [
        (Image, "MAX_IMAGE_PIXELS", None),
        (ImageFile, "LOAD_TRUNCATED_IMAGES", False),
        (PngImagePlugin, "MAX_TEXT_CHUNK", PngImagePlugin.MAX_TEXT_MEMORY),  # colour profiles can be large
        *((logger, "disabled", True) for logger in loggers),
    ]
    with _lock, warnings.catch_warnings(action="ignore"):
        theirs = [(owner, name, getattr(owner, name)) for owner, name, _ in ours]
        try:
            for setting in ours:
                setattr(*setting)
            yield
        finally:
            for setting in theirs:
                setattr(*setting)
