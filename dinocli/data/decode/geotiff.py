"""Where a GeoTIFF's pixels lie on its map."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

GDAL_NODATA = 42113
_SCALE, _TIE_POINTS, _MATRIX = 33550, 33922, 34264
GEO_TAGS = (_SCALE, _TIE_POINTS, _MATRIX, 34735, 34736, 34737)
_PIXEL_IS_POINT, _PROJECTED, _USER_DEFINED = 2, 1, 32767
Floats = npt.NDArray[np.float64]


@dataclass(frozen=True)
class Georeference:
    tags: list[tuple[int, int, int, Any, bool]]  # as tifffile writes them
    affine: Floats | None  # [2, 3], from a pixel corner's column and row; None for control points alone
    crs: str

    @classmethod
    def of(cls, page: Any) -> "Georeference | None":
        tags = [page.tags[code] for code in GEO_TAGS if code in page.tags]
        if not tags:
            return None
        keys, affine = page.geotiff_tags or {}, _affine(page)
        if affine is not None and keys.get("GTRasterTypeGeoKey") == _PIXEL_IS_POINT:
            affine[:, 2] -= affine[:, :2].sum(1) / 2
        is_projected = keys.get("GTModelTypeGeoKey") == _PROJECTED
        code = int(keys.get("ProjectedCSTypeGeoKey" if is_projected else "GeographicTypeGeoKey", 0))
        kept = [(tag.code, tag.dtype, tag.count, _writable(tag.value), True) for tag in tags]
        return cls(kept, affine, f"EPSG:{code}" if 0 < code < _USER_DEFINED else "")

    def map_boxes(self, boxes: npt.NDArray[np.int64]) -> Floats:
        """Around the four corners, since a map may be turned."""
        if self.affine is None:
            return np.full(boxes.shape, np.nan)
        corners = boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] @ self.affine[:, :2].T + self.affine[:, 2]
        return np.concatenate([corners.min(1), corners.max(1)], axis=1)


def _writable(value: Any) -> Any:
    """tifffile refuses text that is not ASCII, and takes any bytes."""
    return value.encode() if isinstance(value, str) else value


def _affine(page: Any) -> Floats | None:
    scale, ties, matrix = map(page.tags.valueof, (_SCALE, _TIE_POINTS, _MATRIX))
    if scale is not None and ties is not None:
        (across, down), (column, row, _, x, y) = scale[:2], ties[:5]
        return np.array([[across, 0, x - column * across], [0, -down, y + row * down]], np.float64)
    return None if matrix is None else np.array(matrix, np.float64).reshape(4, 4)[:2, [0, 1, 3]]
