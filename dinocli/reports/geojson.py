"""GeoJSON of objects and of tiles: in pixels as QuPath reads it, or in degrees for QGIS."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from dinocli.data.annotations.outlines import Geometry
from dinocli.embedding.embeddings import Labelled
from dinocli.embedding.rows import Row
from dinocli.errors import UserError


class AddFeature(Protocol):
    def __call__(self, geometry: Geometry, crs: Any, name: str | None, properties: Row) -> None: ...


def is_geojson(path: Path) -> bool:
    return path.suffix.lower() == ".geojson"


@contextmanager
def feature_writer(path: Path, kind: str) -> Iterator[AddFeature]:
    """Writes each feature as it comes. `kind` is QuPath's: an annotation or a tile."""
    from rasterio.warp import transform_geom

    with path.open("w", encoding="ascii") as file:
        start = file.write('{"type": "FeatureCollection", "features": [')

        def add(geometry: Geometry, crs: Any, name: str | None, properties: Row) -> None:
            if crs:
                geometry = transform_geom(crs, "OGC:CRS84", geometry)
            else:
                figures = {key: value for key, value in properties.items() if isinstance(value, float)}
                properties = properties | {"objectType": kind, "measurements": figures}
                properties |= {"classification": {"name": name}} if name else {}
            feature = {"type": "Feature", "geometry": geometry, "properties": properties}
            file.write((",\n" if file.tell() > start else "\n") + json.dumps(feature))

        yield add
        file.write("\n]}\n")


def check_tiles(items: Labelled) -> None:
    if (places := items.places) is None:
        raise UserError("GeoJSON holds tiles. Give --tile N, or another format.")
    paths = items.paths() if callable(items.paths) else items.paths
    if (places.crs is None or not (places.crs != "").all()) and len(set(paths)) > 1:
        raise UserError(
            "Tiles of several files share a GeoJSON file only if each is on a map with an EPSG code. "
            "Give one file at a time."
        )


def write_tiles(path: Path, items: Labelled, rows: Iterable[Row]) -> None:
    check_tiles(items)
    with feature_writer(path, "tile") as add:
        for row in rows:
            left, top, right, bottom = row.get("map_box") or row["box"] or (0, 0, 0, 0)
            ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
            name = row.get("label") or ("anomalous" if row.get("anomalous") else None)
            properties = {key: value for key, value in row.items() if key not in ("map_box", "crs")}
            if row["box"]:  # a file that could not be read has no place
                add({"type": "Polygon", "coordinates": [ring]}, row.get("crs"), name, properties)
