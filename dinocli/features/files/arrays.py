"""NumPy's `.npz` and `.npy`."""

import csv
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from dinocli.data.sources.image_set import COLUMNS, Indices
from dinocli.data.sources.places import Places
from dinocli.data.sources.tables import unguard_cell
from dinocli.features.embedded import Embedded
from dinocli.features.files.content import Content, column_of, read_header
from dinocli.features.files.text import as_cell, open_text

_TEXTS_AT_ONCE = 4096


def _write_header(file: IO[bytes], dtype: str, shape: tuple[int, ...]) -> None:
    npy.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})


def _write_vectors(path: Path, content: Content) -> Indices:
    """Returns the rows written. NumPy pads a header so that the first axis's length can be changed later."""
    kept = np.zeros(len(content.images), bool)
    with path.open("wb") as file:
        _write_header(file, "<f4", (0, *content.shape))
        for rows, vectors in content:
            file.write(vectors.astype("<f4").tobytes())
            kept[rows] = True
        file.seek(0)
        _write_header(file, "<f4", (int(kept.sum()), *content.shape))
    return np.flatnonzero(kept)


def _write_texts(file: IO[bytes], text_of: Callable[[int], str | None], rows: Indices) -> None:
    dtype = f"<U{max(len(text_of(row) or ' ') for row in rows)}"
    _write_header(file, dtype, (len(rows),))
    for first in range(0, len(rows), _TEXTS_AT_ONCE):
        file.write(
            np.array([text_of(row) or "" for row in rows[first : first + _TEXTS_AT_ONCE]], dtype).tobytes()
        )


def write_npz(path: Path, content: Content) -> None:
    vectors = path.with_name("vectors.npy")
    rows = _write_vectors(vectors, content)
    texts = {"paths": content.images.path} | {
        name + "s": column.__getitem__ for name, column in content.columns.items()
    }
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(vectors, "embeddings.npy")
        for name, text_of in texts.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                _write_texts(file, text_of, rows)
        places = vars(content.images.places.take(rows)) if content.images.places else {}
        for name, values in {**places, "metadata": np.array(content.header())}.items():
            if values is not None:
                with archive.open(f"{name}.npy", "w", force_zip64=name != "metadata") as file:
                    np.save(file, values)
    vectors.unlink()


def read_npz(path: Path) -> Embedded:
    with np.load(path) as arrays:
        made_with = read_header(str(arrays["metadata"]) if "metadata" in arrays else None, path)
        vectors = arrays["embeddings"].astype(np.float32, copy=False)
        labels, splits, groups = (column_of(arrays.get(name + "s"), len(vectors)) for name in COLUMNS)
        paths = arrays["paths"] if "paths" in arrays else _numbered(path, len(vectors))
        has_boxes = made_with and "boxes" in arrays
        places = Places(arrays["boxes"], arrays.get("map_boxes"), arrays.get("crs")) if has_boxes else None
        return Embedded(vectors, paths, labels, splits, groups, made_with, places)


def _numbered(path: Path, rows: int) -> list[str]:
    return [f"{path}#{row}" for row in range(rows)]


def companions(path: Path) -> tuple[Path, Path]:
    return path.with_suffix(".paths.txt"), path.with_suffix(".labels.csv")


def write_npy(path: Path, content: Content) -> None:
    rows = _write_vectors(path, content)
    paths_file, labels_file = companions(path)
    with open_text(paths_file, "w") as file:
        for name in map(content.images.path, rows):
            # One line for each row, whatever the name holds.
            file.write(
                (json.dumps(name) if name.splitlines() != [name] or name.startswith('"') else name) + "\n"
            )
    # Always written, so that an earlier file's labels never stand beside these rows.
    with open_text(labels_file, "w") as file:
        columns, places, writer = content.columns, content.images.places, csv.writer(file)
        writer.writerow([*columns, *(places.schema if places else ())])
        for row in rows.tolist():
            cells = [
                *(column[row] for column in columns.values()),
                *(places.record(row).values() if places else ()),
            ]
            writer.writerow(map(as_cell, cells))


def read_npy(path: Path) -> Embedded:
    vectors = np.load(path).astype(np.float32, copy=False)
    paths_file, labels_file = companions(path)
    paths = _numbered(path, len(vectors))
    if paths_file.exists():
        with open_text(paths_file, "r") as file:
            paths = [json.loads(line) if line.startswith('"') else line for line in file.read().splitlines()]
    table: dict[str, Any] = {}
    if labels_file.exists():
        with open_text(labels_file, "r") as file:
            table = {name: map(unguard_cell, cells) for name, *cells in zip(*csv.reader(file), strict=True)}
    labels, splits, groups = (column_of(table.get(name), len(vectors)) for name in COLUMNS)
    return Embedded(vectors, paths, labels, splits, groups, places=Places.of_columns(table))
