"""Where tiles lie: in their files, and on a map."""

import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

Box = tuple[int, int, int, int]  # left, top, right, bottom, in a file's full-resolution pixels
PLACE_KEYS = ("box", "map_box", "crs")
_NAMED_TILE = re.compile(r"(.+)#([0-9]{1,9})_([0-9]{1,9})_([0-9]{1,9})_([0-9]{1,9})", re.DOTALL)


@dataclass(frozen=True)
class Georeference:
    """Where a raster's pixels lie on its map."""

    profile: dict[str, Any]  # as rasterio writes it

    @classmethod
    def of(cls, dataset: Any) -> "Georeference | None":
        points, their_crs = dataset.gcps
        found = {"crs": dataset.crs or their_crs, "gcps": points, "rpcs": dataset.rpcs}
        found["transform"] = not dataset.transform.is_identity and dataset.transform
        return cls({key: value for key, value in found.items() if value}) if any(found.values()) else None

    def places(self, boxes: npt.NDArray[np.int64]) -> "Places":
        """Each map box is around the four corners, since a map may be turned."""
        if "transform" not in self.profile:
            return Places(boxes)
        affine, crs = np.reshape(self.profile["transform"][:6], (2, 3)), self.profile.get("crs")
        corners = boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] @ affine[:, :2].T + affine[:, 2]
        name = f"EPSG:{code}" if crs and (code := crs.to_epsg()) else ""
        return Places(
            boxes, np.concatenate([corners.min(1), corners.max(1)], axis=1), np.full(len(boxes), name)
        )


@dataclass(frozen=True)
class Places:
    boxes: npt.NDArray[np.int64]  # [tiles, 4]
    map_boxes: npt.NDArray[np.float64] | None = None  # least x and y, then greatest; NaN off any map
    crs: npt.NDArray[np.str_] | None = None  # given with `map_boxes`; empty where it is not known

    @classmethod
    def of(cls, records: Iterable[Mapping[str, Any]]) -> "Places | None":
        """From what `record` gave, which may have become text. None if `box` is somebody's own column."""

        def listed(value: Any) -> Any:
            return json.loads(value) if value and isinstance(value, str) else value

        try:
            rows = [(listed(each["box"]), listed(each.get("map_box")), each.get("crs")) for each in records]
            boxes, on_map, crs = zip(*rows, strict=True)
            found = np.array(boxes, np.int64).reshape(len(rows), 4)
            map_boxes = np.array([each or [math.nan] * 4 for each in on_map], np.float64).reshape(
                len(rows), 4
            )
        except (KeyError, TypeError, ValueError, OverflowError):
            return None
        return cls(found, map_boxes, np.array([each or "" for each in crs])) if any(on_map) else cls(found)

    @classmethod
    def of_columns(cls, table: Mapping[str, Iterable[Any]]) -> "Places | None":
        keys = [key for key in PLACE_KEYS if key in table]
        rows = zip(*(table[key] for key in keys), strict=True)
        return cls.of(dict(zip(keys, row, strict=True)) for row in rows)

    @property
    def schema(self) -> dict[str, Any]:
        return {"box": list[int]} | ({} if self.map_boxes is None else {"map_box": list[float], "crs": str})

    def box(self, row: int) -> Box:
        left, top, right, bottom = self.boxes[row].tolist()
        return left, top, right, bottom

    def record(self, row: int) -> dict[str, Any]:
        record = {"box": self.boxes[row].tolist()}
        if self.map_boxes is None or self.crs is None:
            return record
        on_map = None if np.isnan(self.map_boxes[row, 0]) else self.map_boxes[row].tolist()
        return record | {"map_box": on_map, "crs": str(self.crs[row]) or None}

    def take(self, rows: npt.NDArray[np.int64]) -> "Places":
        if self.map_boxes is None or self.crs is None:
            return Places(self.boxes[rows])
        return Places(self.boxes[rows], self.map_boxes[rows], self.crs[rows])


def located(path: object, places: Places | None, row: int) -> dict[str, Any]:
    """How a row of output begins."""
    return {"path": str(path)} | (places.record(row) if places else {})


def row_schema(places: Places | None, rest: Mapping[str, Any]) -> dict[str, Any]:
    return {"path": str, **(places.schema if places else {}), **rest}


def tile_name(path: object, box: Iterable[int] | None) -> str:
    """For where there is room for only a path. It has no comma, so that it needs no quotes in a CSV."""
    return str(path) if box is None else f"{path}#{'_'.join(map(str, box))}"


def file_and_box(name: str) -> tuple[str, Box | None]:
    match = _NAMED_TILE.fullmatch(name)
    if match is None or os.path.exists(name):
        return name, None
    left, top, right, bottom = map(int, match.groups()[1:])
    return match[1], (left, top, right, bottom)
