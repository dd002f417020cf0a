"""Saving a predicted mask: as a PNG, or as a TIFF where it is huge or lies on a map."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dinocli.answers.masks import BLOCK, Segmenter
from dinocli.data.decode.geotiff import GDAL_NODATA, Georeference
from dinocli.data.decode.masks import UNMARKED, Mask
from dinocli.data.sources.image_set import Indices
from dinocli.features.mosaic import Mosaic
from dinocli.pictures.overlays import PALETTE, mask_picture

_MOST_IN_A_PNG = 2**26  # Pillow warns of a file not much larger


def save_mask(
    path: Path, segmenter: Segmenter, mosaic: Mosaic, place: Georeference | None
) -> tuple[Path, Indices]:
    """Returns the file that was written, and the pixels of each class."""
    if place is None and mosaic.width * mosaic.height <= _MOST_IN_A_PNG:
        mask_picture(mask := segmenter.mask(mosaic)).save(path)
        return path, np.bincount(mask.ravel(), minlength=UNMARKED + 1)
    import tifffile

    pixels = np.zeros(UNMARKED + 1, np.int64)

    def blocks() -> Iterator[Mask]:
        for _, block in segmenter.blocks(mosaic):
            pixels[:] += np.bincount(block.ravel(), minlength=UNMARKED + 1)
            yield block

    tifffile.imwrite(
        path.with_suffix(".tif"),
        blocks(),
        shape=(mosaic.height, mosaic.width),
        dtype=np.uint8,
        tile=(BLOCK, BLOCK),
        compression="zlib",
        photometric="palette",
        colormap=np.array(PALETTE, np.uint16).T * 257,
        bigtiff=mosaic.width * mosaic.height >= 2**32,
        metadata=None,
        buffersize=2**24,
        extratags=[*(place.tags if place else ()), (GDAL_NODATA, "s", 0, str(UNMARKED), True)],
    )
    return path.with_suffix(".tif"), pixels
