"""Embedding files. The extension picks the format, and each format's module has both directions."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dinocli.errors import DinoError, UserError
from dinocli.features.embedded import Embedded
from dinocli.features.files import arrays, parquet, text
from dinocli.features.files.content import Content
from dinocli.files import whole_file


class Format(NamedTuple):
    write: Callable[[Path, Content], None]
    read: Callable[[Path], Embedded]


FORMATS = {
    ".npz": Format(arrays.write_npz, arrays.read_npz),
    ".npy": Format(arrays.write_npy, arrays.read_npy),
    ".parquet": Format(parquet.write, parquet.read),
    ".csv": Format(text.write_csv, text.read_csv),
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


def check_target(path: Path, sources: Sequence[str]) -> None:
    """Only an earlier embeddings file may be replaced."""
    format_of(path)
    foreign = [path] if path.is_file() and not holds_embeddings(str(path)) else []
    if path.suffix.lower() == ".npy":
        inputs = {Path(source).resolve() for source in sources}
        foreign += [
            each
            for each in arrays.companions(path)
            if each.exists() and (each.resolve() in inputs or not path.exists())
        ]
    if foreign:
        raise UserError(
            f"{foreign[0]} exists and is not from dino embed, so it is left alone. Choose another name "
            "for the output."
        )


def write_embeddings(path: Path, content: Content) -> None:
    write = format_of(path).write
    with whole_file(path) as staged:
        write(staged, content)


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
