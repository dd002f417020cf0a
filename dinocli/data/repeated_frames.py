"""Leaving a video's still stretches out of training. Otherwise an idle camera would fill most batches."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.decode.decoding import DecodeIssues, read_raster
from dinocli.data.image_set import ImageSet
from dinocli.data.names import is_video
from dinocli.errors import counted, log
from dinocli.options import DecodeOptions

_SIDE = 64
# In 255ths of white. A guess at what is above the noise of a sensor and a codec, in a thumbnail.
_LEAST_CHANGE = 8


def has_video(images: ImageSet) -> bool:
    return any(map(is_video, images.containers.counts()))


def _thumbnail(images: ImageSet, row: int, options: DecodeOptions) -> Tensor | None:
    if (raster := read_raster(images, row, options, _SIDE, DecodeIssues())) is None:
        return None
    stride = max(min(raster.values.shape[:2]) // (4 * _SIDE), 1)
    values = raster.values[::stride, ::stride]
    # Deep video seldom fills its 16 bits, so its brightest pixel stands for white.
    white = 255 if values.dtype == np.uint8 else max(int(values.max()), 1)
    planes = torch.from_numpy(values * np.float32(255 / white)).permute(2, 0, 1)
    return F.adaptive_avg_pool2d(planes, _SIDE)


def without_repeated_frames(images: ImageSet, options: DecodeOptions) -> ImageSet:
    """A frame that cannot be read stays, so that the run names it."""
    if not has_video(images):
        return images
    log.info("Looking for frames that repeat.")
    is_kept = np.ones(len(images), bool)
    last: tuple[str, Tensor] | None = None
    for row, file in enumerate(images.files()):
        if is_video(file) and (thumbnail := _thumbnail(images, row, options)) is not None:
            if last and last[0] == file and (thumbnail - last[1]).abs().max() <= _LEAST_CHANGE:
                is_kept[row] = False
            else:
                last = file, thumbnail
    if repeats := int((~is_kept).sum()):
        log.info(f"Left out {counted(repeats, 'frame')} that repeat the one before.")
    return images.take(np.flatnonzero(is_kept))
