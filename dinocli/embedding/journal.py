"""What a command has finished, kept beside its output, so that the same command goes on after a stop."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import count, groupby
from pathlib import Path
from typing import Any

import numpy as np

from dinocli import distributed
from dinocli.data.decode.decoding import BadFiles, DecodeIssues, decode
from dinocli.data.image_set import ImageSet, Indices
from dinocli.embedding.embedder import Embedder, Vectors
from dinocli.embedding.kept import KeptWork, digest, settings_of, stamp_of
from dinocli.embedding.patches import Patches, patch_grids
from dinocli.errors import log
from dinocli.options import Advance

_BYTES_AT_ONCE = 2**22
_ENTRIES_AT_ONCE = 1024


class Journal:
    """An entry for each finished run of rows, which counts while the settings and their stamps are the same.

    With no folder, nothing is kept.
    """

    def __init__(
        self, work: Path | None, settings: object, stamp: Callable[[int], object], rows: int
    ) -> None:
        self._kept = KeptWork(work and work / "journal.sqlite")
        self._settings = digest(settings)
        self._stamp = stamp
        self._rows = rows
        self._entries = 0
        self.done = 0

    def _key(self, end: int) -> str:
        return digest([self._settings, *map(self._stamp, range(self.done, end))])

    def _stored(self) -> Iterator[Any]:
        for first in count(0, _ENTRIES_AT_ONCE):
            numbers = [str(first + each) for each in range(_ENTRIES_AT_ONCE)]
            found = self._kept.get(numbers)
            for number in numbers:
                if number not in found:
                    return
                yield json.loads(found[number])

    def replay(self, is_still_valid: Callable[[range, Any], bool]) -> Iterator[tuple[range, Any]]:
        """The entries, up to the first that no longer counts. That and the rest are dropped."""
        for end, key, entry in self._stored():
            rows = range(self.done, end)
            if end > self._rows or key != self._key(end) or not is_still_valid(rows, entry):
                break
            self.done = end
            self._entries += 1
            yield rows, entry
        self._kept.keep_first(self._entries)
        if self.done:
            log.info(f"Resuming: {self.done:,} of {self._rows:,} were done before.")
        elif self._kept.exists:
            log.info("Starting again, because the model, the options or the images changed since the stop.")

    def append(self, end: int, entry: object) -> None:
        if self._kept.path:
            self._kept.put({str(self._entries): json.dumps([end, self._key(end), entry]).encode()})
        self.done = end
        self._entries += 1


def image_journal(work: Path | None, embedder: Embedder, images: ImageSet, *more: object) -> Journal:
    return Journal(work, [settings_of(embedder), more], lambda row: stamp_of(images, row), len(images))


def still_unreadable(embedder: Embedder, images: ImageSet, rows: Iterable[int], bad_files: BadFiles) -> bool:
    """Skipped files are tried again, since the cause may have been a drive that is back."""
    issues = DecodeIssues()
    if any(
        decode(images, row, embedder.decoding, embedder.resizer.height, issues) is not None for row in rows
    ):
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
    work: Path
    offset: int = 0

    def fill(self, embedder: Embedder, images: ImageSet, bad_files: BadFiles, advance: Advance) -> Indices:
        """Embeds the images that it lacks. Returns the rows that it holds."""
        journal = image_journal(self.work, embedder, images)
        kept = np.zeros(len(images), bool)
        row_bytes = 4 * int(np.prod(embedder.shape))
        self.path.touch()
        with self.path.open("rb+") as file:
            file.seek(self.offset)

            def is_still_valid(rows: range, entry: Any) -> bool:
                read, checksum = entry  # a power cut can keep a journal's entry and lose its vectors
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
