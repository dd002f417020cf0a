"""Reading a georeferenced raster, through rasterio."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dinocli.data.decode.raster import LEVEL_ROUNDING, Raster, check_size
from dinocli.data.decode.regions import TiffScene
from dinocli.data.decode.tiff import GDAL_NODATA
from dinocli.data.options import DecodeOptions
from dinocli.data.sources.places import Box, Georeference
from dinocli.data.sources.stacks import TiffImage, first_pages, path_of

_GEO_TAGS = {33550, 33922, 34264, 34735, 50844, GDAL_NODATA}  # scale, tie points, matrix, keys and RPCs
_LERC = 34887


def is_gdals(tiff: Any) -> bool:
    page, *rest = first_pages(tiff)
    has_mask = any(each.is_mask for each in rest)
    return has_mask or page.compression == _LERC or not _GEO_TAGS.isdisjoint(page.tags.keys())


class GeoScene(TiffScene):
    def __init__(
        self, file: BinaryIO, tiff: Any, image: TiffImage, options: DecodeOptions, stack: ExitStack
    ) -> None:
        """GDAL sees only the first page, and lacks a few codecs. Other pixels are read as any TIFF's."""
        import rasterio

        super().__init__(tiff, image, options, stack)
        file.seek(0)
        try:
            with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN=True):  # a folder may hold a million files
                source = Path(path) if (path := path_of(file)) else file
                self._dataset = stack.enter_context(rasterio.open(source, driver="GTiff"))
                self._overviews = [1, *self._dataset.overviews(1)]
                self.georeference = Georeference.of(self._dataset)
        except rasterio.RasterioIOError:
            self._overviews = []
        if [page.number for page in image.levels[0]] != [0] or image.in_series:
            self._overviews = []
        self.mpp = None

    def stored(self, box: Box, scale: float) -> Raster:
        import rasterio

        if not self._overviews:
            return super().stored(box, scale)
        factor = max(each for each in self._overviews if each == 1 or each * scale <= LEVEL_ROUNDING)
        width, height = (max(round(side / factor), 1) for side in (box[2] - box[0], box[3] - box[1]))
        check_size(width, height, self._options)
        part = {"window": ((box[1], box[3]), (box[0], box[2])), "out_shape": (height, width)}
        with rasterio.Env(GDAL_CACHEMAX=self.room):
            raster = Raster(np.moveaxis(self._dataset.read(**part), 0, 2))
            if self._dataset.mask_flag_enums[0] == [rasterio.enums.MaskFlags.per_dataset]:
                raster.mark_missing(self._dataset.read_masks(1, **part)[..., None] == 0)
        return raster
