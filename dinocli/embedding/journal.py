"""What a command has finished, kept beside its output, so that the same command goes on after a stop."""

import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from dinocli import __version__, distributed
from dinocli.data.decode.decoding import BadFiles, DecodeIssues, decode
from dinocli.data.image_set import ImageSet, Indices
from dinocli.embedding.embedder import Embedder, Vectors
from dinocli.embedding.embeddings import provenance
from dinocli.embedding.patches import Patches, patch_grids
from dinocli.errors import log
from dinocli.options import Advance
from dinocli.weights.model import tensors_of

_BYTES_AT_ONCE = 2**22
_NO_EFFECT_ON_RESULTS = ("model", "workers", "strict", "max_bad_share")


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def checksums(head: nn.Module) -> list[int]:
    return [zlib.crc32(each.numpy().tobytes()) for each in tensors_of(head).values()]


def settings_of(embedder: Embedder) -> dict[str, Any]:
    """All that decides an image's features."""
    settings = provenance(embedder) | asdict(embedder.decoding)
    settings |= {"precision": embedder.hardware.precision, "version": __version__}
    return {key: value for key, value in settings.items() if key not in _NO_EFFECT_ON_RESULTS}


def stamp_of(images: ImageSet, row: int) -> object:
    """Changes when the image does."""
    try:
        status = os.stat(images.file(row))
    except OSError:
        return images.name(row)
    return images.name(row), status.st_size, status.st_mtime_ns


class Journal:
    """A line for each finished run of rows. It counts while the settings and those rows' stamps are the same.

    With no path, nothing is kept.
    """

    def __init__(
        self, path: Path | None, settings: object, stamp: Callable[[int], object], rows: int
    ) -> None:
        self._path, self._settings, self._stamp, self._rows = path, digest(settings), stamp, rows
        self.done = 0

    def _key(self, end: int) -> str:
        return digest([self._settings, *map(self._stamp, range(self.done, end))])

    def replay(self, is_still_valid: Callable[[range, Any], bool]) -> Iterator[tuple[range, Any]]:
        """The entries, up to the first that no longer counts. That and the rest are dropped."""
        if self._path is None or not self._path.exists():
            return
        with self._path.open("rb+") as file:
            size = 0
            for line in file:
                try:
                    end, key, entry = json.loads(line)
                except ValueError:  # the stop came while it was written
                    break
                rows = range(self.done, end)
                if (
                    not line.endswith(b"\n")
                    or end > self._rows
                    or key != self._key(end)
                    or not is_still_valid(rows, entry)
                ):
                    break
                self.done, size = end, size + len(line)
                yield rows, entry
            had_more = file.seek(0, os.SEEK_END) > size
            file.truncate(size)
        if self.done:
            log.info(f"Resuming: {self.done:,} of {self._rows:,} were done before.")
        elif had_more:
            log.info("Starting again, because the model, the options or the images changed since the stop.")

    def append(self, end: int, entry: object) -> None:
        if self._path is not None:
            with self._path.open("a", encoding="ascii") as file:
                file.write(json.dumps([end, self._key(end), entry]) + "\n")
        self.done = end


def image_journal(path: Path | None, embedder: Embedder, images: ImageSet, *more: object) -> Journal:
    return Journal(path, [settings_of(embedder), more], lambda row: stamp_of(images, row), len(images))


def still_unreadable(embedder: Embedder, images: ImageSet, rows: Iterable[int], bad_files: BadFiles) -> bool:
    """Skipped files are tried again, since the cause may have been a drive that is back."""
    issues = DecodeIssues()
    if any(decode(images, row, embedder.decoding, embedder.frame.height, issues) is not None for row in rows):
        return False
    bad_files.add(issues)
    return True


def journalled_patches(
    journal: Journal,
    embedder: Embedder,
    images: ImageSet,
    bad_files: BadFiles,
    advance: Advance,
    answer: Callable[[Iterator[Patches]], Any],
    has_picture: Callable[[int], bool] | None,
) -> Iterator[tuple[list[int], Any]]:
    """Rows that could be read, with what `answer` made of them, in this command or before a stop.

    If `answer` saves a picture for each file, it gets all the tiles of one. Otherwise it gets each alone.
    """

    def is_still_valid(rows: range, entry: Any) -> bool:
        if has_picture and not has_picture(images.file_of(entry[0][0])):
            return False
        return still_unreadable(embedder, images, sorted({*rows} - {*entry[0]}), bad_files)

    def noted(tiles: Iterator[Patches], read: list[int]) -> Iterator[Patches]:
        for tile in tiles:
            read.append(tile.row)
            yield tile

    for rows, (read, result) in journal.replay(is_still_valid):
        yield read, result
        advance(len(rows))
    grids = patch_grids(embedder, images, advance, bad_files, journal.done)
    for _, tiles in groupby(grids, lambda tile: tile.file if has_picture else tile.row):
        result = answer(noted(tiles, read := []))
        journal.append(read[-1] + 1, [read, result])
        yield read, result


@dataclass(frozen=True)
class VectorFile:
    """Embeddings as float32 rows, from `offset` on, so that a format's header can go before them."""

    path: Path
    journal: Path
    offset: int = 0

    def fill(self, embedder: Embedder, images: ImageSet, bad_files: BadFiles, advance: Advance) -> Indices:
        """Embeds the images that it lacks. Returns the rows that it holds."""
        journal, kept = image_journal(self.journal, embedder, images), np.zeros(len(images), bool)
        row_bytes = 4 * int(np.prod(embedder.shape))
        self.path.touch()
        with self.path.open("rb+") as file:
            file.seek(self.offset)

            def is_still_valid(rows: range, entry: Any) -> bool:
                read, checksum = entry  # a power cut can keep a journal's line and lose its vectors
                is_whole = zlib.crc32(file.read(len(read) * row_bytes)) == checksum
                return is_whole and still_unreadable(embedder, images, sorted({*rows} - {*read}), bad_files)

            for rows, (read, _) in journal.replay(is_still_valid):
                kept[read] = True
                advance(len(rows))
            file.truncate(file.seek(self.offset + int(kept.sum()) * row_bytes))
            with closing(
                embedder.stream(images, advance, bad_files, distributed.broadcast(journal.done))
            ) as batches:
                for read, vectors in batches:
                    file.write(content := vectors.astype("<f4").tobytes())
                    file.flush()
                    journal.append(int(read[-1]) + 1, [read.tolist(), zlib.crc32(content)])
                    kept[read] = True
        return np.flatnonzero(kept)

    def batches(self, rows: Indices, shape: tuple[int, ...]) -> Iterator[tuple[Indices, Vectors]]:
        width = int(np.prod(shape))
        step = max(_BYTES_AT_ONCE // (4 * width), 1)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for first in range(0, len(rows), step):
                part = rows[first : first + step]
                yield part, np.fromfile(file, "<f4", len(part) * width).reshape(len(part), *shape)
