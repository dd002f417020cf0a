"""Features that are kept between commands, so that a second round of labelling takes seconds."""

import os
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import platformdirs

from dinocli.data.decode.decoding import BadFiles
from dinocli.data.image_set import ImageSet, Indices, InMemory
from dinocli.data.preprocessing import resized_batches
from dinocli.embedding.embedder import NOT_FINITE, Embedder, Vectors
from dinocli.embedding.embeddings import Embedded, gathered
from dinocli.embedding.kept import KeptWork, digest, settings_of, stamp_of
from dinocli.errors import UserError
from dinocli.options import Advance

_MOST_BYTES = 2 * 10**9
_ROWS_AT_ONCE = 4096


class FeatureCache:
    """Embeds only the images that it does not hold. It stores digests of their names, and no pixels."""

    def __init__(self, embedder: Embedder, kept: KeptWork) -> None:
        self.embedder = embedder
        self._kept = kept
        self._settings = digest(settings_of(embedder))
        self._room = _MOST_BYTES  # a larger set keeps its first images, and does not push out its own

    def _keep(self, keys: list[str], vectors: Vectors) -> None:
        self._room -= vectors.nbytes
        if self._room > 0:
            self._kept.put(dict(zip(keys, (each.astype("<f4").tobytes() for each in vectors), strict=True)))

    def _part(
        self, images: ImageSet, rows: Indices, bad_files: BadFiles
    ) -> Iterator[tuple[Indices, list[Vectors]]]:
        keys = {row: digest([self._settings, stamp_of(images, row)]) for row in rows.tolist()}
        held = self._kept.get(keys.values())
        self._room -= sum(map(len, held.values()))
        ready = {row: np.frombuffer(held[key], "<f4") for row, key in keys.items() if key in held}
        missing = np.array([row for row in keys if row not in ready], np.int64)
        embedder = self.embedder

        def up_to(last: int) -> Iterator[tuple[Indices, list[Vectors]]]:
            due = sorted(row for row in ready if row <= last)
            for first in range(0, len(due), embedder.batch_size):
                batch = due[first : first + embedder.batch_size]
                yield np.array(batch), list(map(ready.pop, batch))

        if len(missing):
            part = images.take(missing)
            # The rest of the set probably lacks the same share.
            embedder.expect((len(images) - int(rows[0])) * len(missing) // len(rows))
            batches = resized_batches(
                part, embedder.resizer, embedder.decoding, embedder.batch_size, bad_files
            )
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


@contextmanager
def feature_cache(embedder: Embedder | None, images: object) -> Iterator[FeatureCache | None]:
    """With `DINO_CACHE=off`, or for arrays, which may change unseen, it lasts only for this command."""
    if embedder is None:
        yield None
        return
    folder = os.environ.get("DINO_CACHE") or platformdirs.user_cache_dir("dinocli")
    kept = KeptWork(None if folder == "off" or isinstance(images, InMemory) else Path(folder, "kept.sqlite"))
    kept.trim(_MOST_BYTES)  # this also tells whether it can be written
    with ExitStack() as stack:
        if kept.path is None:
            kept.path = Path(stack.enter_context(TemporaryDirectory(prefix="dino-")), "kept.sqlite")
        yield FeatureCache(embedder, kept)
        kept.trim(_MOST_BYTES)
