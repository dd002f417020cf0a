"""Keeping the image libraries' process-wide settings apart from those of a program that imports us."""

import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, ImageFile

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a worker must not be born while another thread is decoding
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def own_settings() -> Iterator[None]:
    """Our pixel limit applies, a cut file is an error, and a bad file gets one message: ours."""
    logger = logging.getLogger("tifffile")
    with _lock, warnings.catch_warnings(action="ignore"):
        theirs = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, logger.disabled
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, logger.disabled = None, False, True
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, logger.disabled = theirs
