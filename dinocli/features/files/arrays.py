"""NumPy's `.npz` and `.npy`."""

import csv
import io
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
from dinocli.features.files.content import (
    Content,
    column_of,
    read_header,
    read_sidecar,
    sidecar,
    write_sidecar,
)
from dinocli.features.files.text import as_cell, open_text

_TEXTS_AT_ONCE, _VECTORS = 4096, "embeddings.npy"


def _write_header(file: IO[bytes], dtype: str, shape: tuple[int, ...]) -> None:
    npy.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})


def npy_offset(shape: tuple[int, ...]) -> int:
    """Where the numbers start. NumPy pads a header so that it is as long for any number of rows."""
    _write_header(file := io.BytesIO(), "<f4", (0, *shape))
    return file.tell()


def npz_offset(shape: tuple[int, ...]) -> int:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive, archive.open(_VECTORS, "w", force_zip64=True):
        return file.tell() + npy_offset(shape)


def _write_texts(file: IO[bytes], text_of: Callable[[int], str | None], rows: Indices) -> None:
    dtype = f"<U{max(len(text_of(row) or ' ') for row in rows)}"
    _write_header(file, dtype, (len(rows),))
    for first in range(0, len(rows), _TEXTS_AT_ONCE):
        file.write(
            np.array([text_of(row) or "" for row in rows[first : first + _TEXTS_AT_ONCE]], dtype).tobytes()
        )


def write_npz(path: Path, content: Content) -> None:
    """The vectors are in place already. zipfile writes them over themselves, so a stop here loses nothing."""
    rows = content.rows
    assert rows is not None
    texts = {"paths": content.images.path} | {
        name + "s": column.__getitem__ for name, column in content.columns.items()
    }
    with path.open("rb+") as whole, zipfile.ZipFile(whole, "w") as archive:
        with archive.open(_VECTORS, "w", force_zip64=True) as file:
            _write_header(file, "<f4", (len(rows), *content.shape))
            for _, vectors in content.batches:
                file.write(vectors.tobytes())
        for name, text_of in texts.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                _write_texts(file, text_of, rows)
        places = vars(content.images.places.take(rows)) if content.images.places else {}
        for name, values in {**places, "metadata": np.array(json.dumps(content.header()))}.items():
            if values is not None:
                with archive.open(f"{name}.npy", "w", force_zip64=name != "metadata") as file:
                    np.save(file, values)


def read_npz(path: Path) -> Embedded:
    with np.load(path) as arrays:
        header = read_header(str(arrays["metadata"]) if "metadata" in arrays else None, path)
        vectors = arrays["embeddings"].astype(np.float32, copy=False)
        labels, splits, groups = (column_of(arrays.get(name + "s"), len(vectors)) for name in COLUMNS)
        paths = arrays["paths"] if "paths" in arrays else _numbered(path, len(vectors))
        has_boxes = header and "boxes" in arrays
        places = Places(arrays["boxes"], arrays.get("map_boxes"), arrays.get("crs")) if has_boxes else None
        return Embedded(vectors, paths, labels, splits, groups, places=places, **header)


def _numbered(path: Path, rows: int) -> list[str]:
    return [f"{path}#{row}" for row in range(rows)]


def companions(path: Path) -> tuple[Path, Path, Path]:
    return path.with_suffix(".paths.txt"), path.with_suffix(".labels.csv"), sidecar(path)


def write_npy(path: Path, content: Content) -> None:
    """The vectors are in place already."""
    rows = content.rows
    assert rows is not None
    with path.open("rb+") as whole:
        _write_header(whole, "<f4", (len(rows), *content.shape))
    write_sidecar(path, content)
    paths_file, labels_file, _ = companions(path)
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
    paths_file, labels_file, _ = companions(path)
    paths = _numbered(path, len(vectors))
    if paths_file.exists():
        with open_text(paths_file, "r") as file:
            paths = [json.loads(line) if line.startswith('"') else line for line in file.read().splitlines()]
    table: dict[str, Any] = {}
    if labels_file.exists():
        with open_text(labels_file, "r") as file:
            table = {name: map(unguard_cell, cells) for name, *cells in zip(*csv.reader(file), strict=True)}
    labels, splits, groups = (column_of(table.get(name), len(vectors)) for name in COLUMNS)
    return Embedded(
        vectors, paths, labels, splits, groups, places=Places.of_columns(table), **read_sidecar(path)
    )
