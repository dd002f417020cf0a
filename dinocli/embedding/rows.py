"""Writing and reading files with a row for each image: embeddings, and answers."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from dinocli.data.decode.decoding import BadFiles
from dinocli.data.image_set import ImageSet, located, row_schema
from dinocli.embedding.embedder import Embedder
from dinocli.embedding.embeddings import Embedded, Labelled, provenance
from dinocli.embedding.formats import (
    Content,
    companions,
    csv_writer,
    is_embedding_csv,
    is_embedding_parquet,
    npy_offset,
    npz_offset,
    open_text,
    read_csv,
    read_jsonl,
    read_npy,
    read_npz,
    read_parquet,
    sidecar,
    write_csv,
    write_jsonl,
    write_npy,
    write_npz,
    write_parquet,
    write_parquet_rows,
)
from dinocli.embedding.journal import VectorFile
from dinocli.errors import DinoError, UserError, optional_module
from dinocli.files import Companions, Output, output
from dinocli.options import Advance


class Format(NamedTuple):
    write: Callable[[Path, Content], None]
    read: Callable[[Path], Embedded]
    companions: Companions = lambda _: ()
    offset: Callable[[tuple[int, ...]], int] | None = None  # where the file itself holds raw float32 rows


FORMATS = {
    ".npz": Format(write_npz, read_npz, offset=npz_offset),
    ".npy": Format(write_npy, read_npy, companions, npy_offset),
    ".parquet": Format(write_parquet, read_parquet),
    ".csv": Format(write_csv, read_csv, lambda path: [sidecar(path)]),
    ".jsonl": Format(write_jsonl, read_jsonl),
}


def format_of(path: Path) -> Format:
    if path.suffix.lower() not in FORMATS:
        raise UserError(
            f"{path} is in no format for embeddings. End its name with one of {', '.join(FORMATS)}."
        )
    return FORMATS[path.suffix.lower()]


def holds_embeddings(name: str) -> bool:
    """A `.csv` or a `.parquet` may also hold images."""
    path = Path(name)
    if path.suffix.lower() not in FORMATS or not path.is_file():
        return False
    tests = {".csv": is_embedding_csv, ".parquet": is_embedding_parquet}
    return path.suffix.lower() not in tests or tests[path.suffix.lower()](path)


def with_companions(sources: Sequence[str]) -> list[str | Path]:
    """The files that are read for these inputs, apart from images."""
    paths = [Path(name) for name in sources if holds_embeddings(name)]
    return [*sources, *(each for path in paths for each in format_of(path).companions(path))]


def check_format(path: Path, pool: str) -> None:
    if format_of(path) is FORMATS[".parquet"]:
        optional_module("pyarrow", "Parquet")
    if format_of(path) is FORMATS[".csv"] and pool == "patches":
        raise UserError("A CSV row cannot hold a grid of patches. Use .npz, .npy, .parquet or .jsonl.")


def write_embeddings(out: Output, embedder: Embedder, images: ImageSet, advance: Advance) -> int:
    """Goes on from where an earlier command stopped. Returns the number of rows."""
    form = format_of(out.path)
    shape = embedder.shape
    place, offset = (out.staged, form.offset(shape)) if form.offset else (out.work / "vectors", 0)
    store = VectorFile(place, out.work, offset)
    rows = store.fill(embedder, images, BadFiles(len(images), embedder.decoding), advance)
    form.write(out.staged, Content(images, shape, provenance(embedder), store.batches(rows, shape), rows))
    return len(rows)


def read_embeddings(path: Path) -> Embedded:
    read = format_of(path).read
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    try:
        embedded = read(path)
    except DinoError:
        raise
    except Exception as error:  # each format's library has its own kinds
        raise UserError(
            f"{path} is damaged, or is not a file from dino embed ({type(error).__name__}: {error})."
        ) from error
    return checked(embedded, str(path))


def checked(embedded: Embedded, name: str) -> Embedded:
    columns = (embedded.labels, embedded.splits, embedded.groups)
    if not len(embedded) or embedded.vectors.ndim < 2 or not embedded.vectors.size:
        raise UserError(f"{name} holds no embeddings.")
    if {len(embedded.paths), *(len(column.codes) for column in columns)} != {len(embedded)}:
        raise UserError(f"{name} has {len(embedded):,} embeddings, but another number of paths or labels.")
    broken = np.flatnonzero(~np.isfinite(embedded.vectors.reshape(len(embedded), -1).sum(axis=1)))
    if len(broken):
        raise UserError(
            f"{name}: the embedding of {embedded.paths[broken[0]]} is not finite. Embed it again with "
            "--precision fp32."
        )
    return embedded


Row = dict[str, Any]
Schema = Mapping[str, Any]  # each column's Python type
_SUFFIXES = (".csv", ".parquet", ".jsonl")
_PATH_COLUMNS = ("path", "nearest", "copy_of")


def rows_output(
    command: str, path: Path, overwrite: bool, sources: Sequence[str], is_default: bool = False
) -> AbstractContextManager[Output]:
    if path.suffix.lower() not in _SUFFIXES:
        raise UserError(f"{path} is in no format for rows. End its name with one of {', '.join(_SUFFIXES)}.")
    if path.suffix.lower() == ".parquet":
        optional_module("pyarrow", "Parquet")
    return output(command, path, overwrite, with_companions(sources), is_default=is_default)


def schema_of(items: Labelled, answers: Schema) -> Schema:
    return row_schema(items.places, {**answers, "error": str})


def every_row(
    items: Labelled, schema: Schema, answers: Iterable[tuple[int, Row]], unreadable: Mapping[str, str]
) -> Iterator[Row]:
    """A row for each image, in order. One without an answer has the reason, so that none passes as sound."""
    path_of = items.path if isinstance(items, ImageSet) else items.paths.__getitem__
    empty = dict.fromkeys(schema)
    done = 0

    def failures(end: int) -> Iterator[Row]:
        for row in range(done, end):
            yield empty | located(path_of(row), items.places, row) | {"error": unreadable[items.name(row)]}

    for row, answer in answers:
        yield from failures(row)
        yield empty | located(path_of(row), items.places, row) | answer
        done = row + 1
    yield from failures(len(items))
    for path, reason in items.uncut.items() if isinstance(items, ImageSet) else ():
        yield empty | {"path": path, "error": reason}


def from_folder(folder: Path, rows: Iterable[Row]) -> Iterator[Row]:
    """Paths in a table start at its own folder, so those that start at the working folder are rewritten."""
    here = Path.cwd()
    there = folder.resolve()
    start = os.path.relpath(here, there) if there.is_relative_to(here) else str(here)
    for row in rows:
        paths = {key: row[key] for key in _PATH_COLUMNS if row.get(key) and here != there}
        yield row | {key: os.path.join(start, path.removeprefix("./")) for key, path in paths.items()}


def stream_rows(file: IO[str], rows: Iterable[Row]) -> None:
    for row in rows:
        file.write(json.dumps(row) + "\n")
        file.flush()


def write_rows(out: Output, schema: Schema, rows: Iterable[Row], are_files: bool = True) -> None:
    if out.path.suffix.lower() == ".parquet":
        write_parquet_rows(out.staged, schema, rows)
        return
    if out.path.suffix.lower() == ".jsonl":
        with open_text(out.staged, "w") as file:
            stream_rows(file, rows)
        return
    with csv_writer(out.staged, schema) as write:
        for row in from_folder(out.path.parent, rows) if are_files else rows:
            write(row[name] for name in schema)
