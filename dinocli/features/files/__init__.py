"""Embedding files. The extension picks the format, and each format's module has both directions."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dinocli.data.decode.bad_files import BadFiles
from dinocli.data.sources.image_set import ImageSet
from dinocli.errors import DinoError, UserError, optional_module
from dinocli.features.embedded import Embedded, provenance
from dinocli.features.embedder import Advance, Embedder
from dinocli.features.files import arrays, parquet, text
from dinocli.features.files.content import Content, sidecar
from dinocli.features.journal import VectorFile
from dinocli.outputs import Companions, Output


class Format(NamedTuple):
    write: Callable[[Path, Content], None]
    read: Callable[[Path], Embedded]
    companions: Companions = lambda _: ()
    offset: Callable[[tuple[int, ...]], int] | None = None  # where the file itself holds raw float32 rows


FORMATS = {
    ".npz": Format(arrays.write_npz, arrays.read_npz, offset=arrays.npz_offset),
    ".npy": Format(arrays.write_npy, arrays.read_npy, arrays.companions, arrays.npy_offset),
    ".parquet": Format(parquet.write, parquet.read),
    ".csv": Format(text.write_csv, text.read_csv, lambda path: [sidecar(path)]),
    ".jsonl": Format(text.write_jsonl, text.read_jsonl),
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
    tests = {".csv": text.is_embedding_table, ".parquet": parquet.is_embedding_table}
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
    form, shape = format_of(out.path), embedder.shape
    place, offset = (out.staged, form.offset(shape)) if form.offset else (out.work / "vectors", 0)
    store = VectorFile(place, out.work / "journal", offset)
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
