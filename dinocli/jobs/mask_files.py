"""Saving a predicted mask: as a PNG, or as a TIFF where it is huge or lies on a map."""

import warnings
from pathlib import Path

import numpy as np

from dinocli.answers.masks import BLOCK, Segmenter
from dinocli.data.decode.masks import UNMARKED
from dinocli.data.decode.raster import BYTES_OF_TILES
from dinocli.data.sources.image_set import Indices
from dinocli.data.sources.places import Georeference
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
    import rasterio

    pixels, path = np.zeros(UNMARKED + 1, np.int64), path.with_suffix(".tif")
    profile = {"width": mosaic.width, "height": mosaic.height, "count": 1, "dtype": "uint8"}
    profile |= {"nodata": UNMARKED, "photometric": "palette", "compress": "deflate", "bigtiff": "if_safer"}
    profile |= {"tiled": True, "blockxsize": BLOCK, "blockysize": BLOCK, **(place.profile if place else {})}
    with (
        warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning),
        rasterio.Env(GDAL_CACHEMAX=BYTES_OF_TILES),
        rasterio.open(path.absolute(), "w", driver="GTiff", **profile) as file,
    ):
        file.write_colormap(1, dict(enumerate(map(tuple, PALETTE))))
        for window, block in segmenter.blocks(mosaic):
            pixels += np.bincount(block.ravel(), minlength=UNMARKED + 1)
            file.write(block, 1, window=rasterio.windows.Window.from_slices(*window))
    return path, pixels
