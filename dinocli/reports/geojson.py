"""GeoJSON of objects and of tiles: in pixels as QuPath reads it, or on the map for QGIS."""

import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from dinocli.data.annotations.records import Points, corners
from dinocli.data.image_set import Georeference, ImageSet, ImageSetBuilder
from dinocli.data.stacks import file_in
from dinocli.embedding.embeddings import Labelled
from dinocli.embedding.rows import Row
from dinocli.errors import UserError
from dinocli.options import DecodeOptions
from dinocli.reports.measurements import scale_of
from dinocli.reports.overlays import PALETTE


@cache
def _degrees() -> Any:
    """Looking it up takes ten times as long as moving a shape."""
    from rasterio import CRS

    return CRS.from_string("OGC:CRS84")


def is_geojson(path: Path) -> bool:
    return path.suffix.lower() == ".geojson"


@dataclass(frozen=True)
class Coordinates:
    """How one image's pixels are written."""

    place: Georeference | None = None
    origin: tuple[int, int] = (0, 0)  # of a slide's scanned part, from which QuPath counts

    @property
    def are_pixels(self) -> bool:
        return self.place is None or self.place.matrix is None

    @property
    def _crs(self) -> Any:
        return self.place.profile.get("crs") if self.place and not self.are_pixels else None

    @cached_property
    def are_degrees(self) -> bool:
        """A site's own grid has none, and nor has a map of another planet."""
        from rasterio import Env, warp

        if not (self.place and self._crs and (self._crs.is_projected or self._crs.is_geographic)):
            return False
        try:
            with Env():
                warp.transform(self._crs, _degrees(), *self.place.on_map([(0, 0)]).T)
        except Exception as error:  # GDAL's kinds are private to rasterio
            return "coordinate operations" not in str(error)  # a corner may only lie beyond the Earth
        return True

    @property
    def stated_crs(self) -> str | None:
        """What the file must state, since GeoJSON is otherwise read as degrees."""
        return None if self.are_degrees or not self._crs else str(self._crs.to_wkt())

    def geometry(self, rings: Sequence[Points]) -> dict[str, Any]:
        """A polygon, or for one ring of one point that point."""
        from rasterio import warp

        place = None if self.are_pixels else self.place
        moved = [(place.on_map(ring) if place else ring - self.origin).tolist() for ring in rings]
        geometry = {"type": "Polygon", "coordinates": moved}
        if len(rings[0]) == 1:
            geometry = {"type": "Point", "coordinates": moved[0][0]}
        return warp.transform_geom(self._crs, _degrees(), geometry) if self.are_degrees else geometry


def _for_qupath(properties: Row, kind: str, name: str | None, colour: Sequence[int]) -> Row:
    """QuPath refuses a whole file if a class has no colour, and shows only what is a measurement."""
    figures = {
        key: float(value)
        for key, value in properties.items()
        if type(value) in (int, float) and math.isfinite(value)
    }
    found = {key: value for key, value in properties.items() if value is not None}
    found |= {"objectType": kind, "measurements": figures}
    return found | ({"classification": {"name": name, "color": list(colour)}} if name else {})


# Takes the image's coordinates, the rings in its pixels, the class with its colour, and the properties.
AddFeature = Callable[[Coordinates, Sequence[Points], str | None, Sequence[int], Row], None]


@contextmanager
def feature_writer(path: Path, kind: str, crs: str | None) -> Iterator[AddFeature]:
    """Writes each feature as it comes. `kind` is QuPath's: an annotation, a detection or a tile."""
    stated = f'"crs": {json.dumps({"type": "name", "properties": {"name": crs}})}, ' if crs else ""
    with path.open("w", encoding="ascii") as file:
        start = file.write(f'{{"type": "FeatureCollection", {stated}"features": [')

        def add(
            coordinates: Coordinates,
            rings: Sequence[Points],
            name: str | None,
            colour: Sequence[int],
            properties: Row,
        ) -> None:
            if coordinates.are_pixels:
                properties = _for_qupath(properties, kind, name, colour)
            feature = {"type": "Feature", "geometry": coordinates.geometry(rings), "properties": properties}
            file.write((",\n" if file.tell() > start else "\n") + json.dumps(feature))

        yield add
        file.write("\n]}\n")


def _coordinates_of_files(items: Labelled) -> dict[str, Coordinates | None]:
    """By each file's path. It is None for a map whose file is gone, but whose tiles kept their map boxes."""
    if (places := items.places) is None:
        raise UserError("GeoJSON holds tiles. Give --tile N, or another format.")
    paths = items.paths() if callable(items.paths) else items.paths
    found: dict[str, Coordinates | None] = {}
    for path, row in {str(path): row for row, path in enumerate(paths)}.items():
        if isinstance(items, ImageSet):
            scale = scale_of(items, row, DecodeOptions())
        else:
            (listed := ImageSetBuilder()).add(file_in(path))
            scale = scale_of(listed.build(), 0, DecodeOptions())
        record = places.record(row)
        found[path] = Coordinates(scale.place, scale.origin)
        if record.get("map_box") and not scale.place:
            if not record["crs"]:
                raise UserError(
                    f"The map of {path} has no EPSG code, so that file is needed to place its tiles."
                )
            found[path] = None
    systems = {each.stated_crs or each.are_degrees if each else True for each in found.values()}
    if len(found) > 1 and (len(systems) > 1 or False in systems):
        raise UserError(
            "Tiles of several files share a GeoJSON file only if all lie on one map. Give one file at a time."
        )
    return found


def check_tiles(items: Labelled) -> None:
    _coordinates_of_files(items)


@cache
def _on_a_map(code: str) -> Coordinates:
    from rasterio import CRS, Affine

    return Coordinates(
        Georeference({"crs": CRS.from_epsg(code.removeprefix("EPSG:")), "transform": Affine.identity()})
    )


def write_tiles(path: Path, items: Labelled, rows: Iterable[Row]) -> None:
    files = _coordinates_of_files(items)
    crs = next(chain((each.stated_crs for each in files.values() if each), [None]))
    with feature_writer(path, "tile", crs) as add:
        for row in rows:
            if not row["box"]:  # a file that could not be read has no place
                continue
            own = files[row["path"]]
            ring = corners(*row["box" if own else "map_box"])
            name = row.get("label") or ("anomalous" if row.get("anomalous") else None)
            colour = PALETTE[1 + zlib.crc32(str(name).encode(errors="replace")) % 254]
            properties = {key: value for key, value in row.items() if key not in ("map_box", "crs")}
            add(own or _on_a_map(row["crs"]), [np.vstack([ring, ring[:1]])], name, colour, properties)
