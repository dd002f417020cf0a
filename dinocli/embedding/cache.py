"""Features that are kept between commands, so that a second round of labelling takes seconds."""

import os
import sqlite3
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import platformdirs

from dinocli.data.decode.decoding import BadFiles
from dinocli.data.image_set import ImageSet, Indices, InMemory
from dinocli.data.preprocessing import fitted_batches
from dinocli.embedding.embedder import NOT_FINITE, Embedder, Vectors
from dinocli.embedding.embeddings import Embedded, gathered
from dinocli.embedding.journal import digest, settings_of
from dinocli.errors import DinoError, UserError, log
from dinocli.options import Advance

_MOST_BYTES, _DAYS_KEPT = 2 * 10**9, 30
_ROWS_AT_ONCE = 4096
_TABLE = "CREATE TABLE IF NOT EXISTS features (key TEXT UNIQUE, written REAL, vector BLOB)"


def _stamp(images: ImageSet, row: int) -> object:
    """Changes with the file, even if a copy keeps its size and its time."""
    try:
        status = os.stat(images.file(row))
    except OSError:
        return images.name(row)
    name = os.path.abspath(images.name(row))
    return name, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


class FeatureCache:
    """Embeds only the images that it does not hold. It stores digests of their names, and no pixels."""

    def __init__(self, embedder: Embedder, database: sqlite3.Connection) -> None:
        self.embedder, self._database, self._settings = embedder, database, digest(settings_of(embedder))
        self._room = _MOST_BYTES  # a larger set keeps its first images, and does not push out its own

    def _held(self, key: str) -> Vectors | None:
        found = self._database.execute("SELECT vector FROM features WHERE key = ?", [key]).fetchone()
        self._room -= len(found[0]) if found else 0
        return np.frombuffer(found[0], "<f4") if found else None

    def _keep(self, keys: list[str], vectors: Vectors) -> None:
        self._room -= vectors.nbytes
        if self._room > 0:
            rows = zip(keys, (each.astype("<f4").tobytes() for each in vectors), strict=True)
            with self._database:
                self._database.executemany(f"REPLACE INTO features VALUES (?, {time.time()}, ?)", rows)

    def _part(
        self, images: ImageSet, rows: Indices, bad_files: BadFiles
    ) -> Iterator[tuple[Indices, list[Vectors]]]:
        keys = {row: digest([self._settings, _stamp(images, row)]) for row in rows.tolist()}
        ready = {row: vector for row, key in keys.items() if (vector := self._held(key)) is not None}
        missing, embedder = np.array([row for row in keys if row not in ready], np.int64), self.embedder

        def up_to(last: int) -> Iterator[tuple[Indices, list[Vectors]]]:
            due = sorted(row for row in ready if row <= last)
            for first in range(0, len(due), embedder.batch_size):
                batch = due[first : first + embedder.batch_size]
                yield np.array(batch), list(map(ready.pop, batch))

        if len(missing):
            part = images.take(missing)
            # The rest of the set probably lacks the same share.
            embedder.expect((len(images) - int(rows[0])) * len(missing) // len(rows))
            batches = fitted_batches(part, embedder.frame, embedder.decoding, embedder.batch_size, bad_files)
            with closing(batches):
                for places, vectors in embedder.embed_batches(batches, part, NOT_FINITE):
                    new = missing[places].tolist()
                    self._keep([keys[row] for row in new], vectors)
                    ready.update(zip(new, vectors, strict=True))
                    yield from up_to(new[-1])
        yield from up_to(len(images))

    def _batches(
        self, images: ImageSet, advance: Advance | None, bad_files: BadFiles, start: int = 0
    ) -> Iterator[tuple[Indices, Vectors]]:
        done = start
        for first in range(start, len(images), _ROWS_AT_ONCE):
            wanted = np.arange(first, min(first + _ROWS_AT_ONCE, len(images)))
            for rows, vectors in self._part(images, wanted, bad_files):
                yield rows, np.stack(vectors)
                if advance:
                    advance(int(rows[-1]) + 1 - done)
                done = int(rows[-1]) + 1

    def stream(
        self, images: ImageSet, advance: Advance | None, bad_files: BadFiles, start: int = 0
    ) -> Generator[tuple[Indices, Vectors], None, None]:
        """As `Embedder.stream`."""
        for batch in self._batches(images, advance, bad_files, start):
            start += 1
            yield batch
        if not start:
            raise UserError("None of the images can be read.")
        bad_files.report()

    def embed_all(self, images: ImageSet, advance: Advance, of_whole_set: BadFiles | None = None) -> Embedded:
        """If the images are a sample, their bad files are reported with those of the whole set."""
        if of_whole_set or not images:
            batches = self._batches(images, advance, of_whole_set or BadFiles(0, self.embedder.decoding))
        else:
            batches = self.stream(images, advance, BadFiles(len(images), self.embedder.decoding))
        return gathered(self.embedder, images, batches)


def _opened(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    path.touch(0o600)
    database = sqlite3.connect(path, timeout=60)
    database.execute("PRAGMA auto_vacuum = FULL")
    database.execute(_TABLE)
    _trim(database)  # this also tells whether it can be written
    return database


def _trim(database: sqlite3.Connection) -> None:
    with database:
        database.execute(
            """DELETE FROM features WHERE written < ? OR rowid IN (SELECT rowid FROM (
                SELECT rowid, SUM(length(vector)) OVER (ORDER BY rowid DESC) AS newer FROM features
            ) WHERE newer > ?)""",
            [time.time() - _DAYS_KEPT * 86400, _MOST_BYTES],
        )


@contextmanager
def feature_cache(embedder: Embedder | None, images: object) -> Iterator[FeatureCache | None]:
    """With `DINO_CACHE=off`, or for arrays, which may change unseen, it lasts only for this command."""
    if embedder is None:
        yield None
        return
    folder, database = os.environ.get("DINO_CACHE") or platformdirs.user_cache_dir("dinocli"), None
    path = Path(folder, "features.sqlite")
    if folder != "off" and not isinstance(images, InMemory):
        try:
            database = _opened(path)
        except (OSError, sqlite3.Error) as error:
            log.warning(f"Features are not kept for next time, because {path} cannot be used ({error}).")
    if database is None:
        (database := sqlite3.connect("")).execute(_TABLE)
    try:
        yield FeatureCache(embedder, database)
        _trim(database)
    except sqlite3.Error as error:
        raise DinoError(
            f"Cannot keep features in {path} ({error}). Set DINO_CACHE to another folder, or to off."
        ) from error
    finally:
        database.close()
