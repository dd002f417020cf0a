"""The one store of finished work, and what its keys are made of: the code, the settings and the files."""

import hashlib
import json
import os
import re
import sqlite3
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import cache, lru_cache
from html import unescape
from pathlib import Path
from typing import Any

import PIL
import safetensors.torch
import torch
from torch import Tensor, nn

import dinocli
from dinocli.data.decode.decoding import DecodeIssues, reading
from dinocli.data.image_set import ImageSet
from dinocli.data.names import TIFF_EXTENSIONS, extension
from dinocli.data.stacks import open_tiff
from dinocli.embedding.embedder import Embedder
from dinocli.embedding.embeddings import provenance
from dinocli.errors import log
from dinocli.files import file_stamp
from dinocli.weights.model import tensors_of

_NO_EFFECT_ON_RESULTS = ("model", "workers", "strict", "max_bad_share")
_DAYS_KEPT = 30
_CHECKSUM_BYTES = 4


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def checksums(head: nn.Module) -> list[int]:
    return [zlib.crc32(each.numpy().tobytes()) for each in tensors_of(head).values()]


@cache
def _code() -> str:
    """The source itself, since a version's number may stay the same while the results change."""
    sources = sorted(Path(dinocli.__file__).parent.rglob("*.py"))
    return digest([torch.__version__, PIL.__version__, *(zlib.crc32(each.read_bytes()) for each in sources)])


def settings_of(embedder: Embedder) -> dict[str, Any]:
    """All that decides an image's features."""
    settings = provenance(embedder) | asdict(embedder.decoding)
    settings |= {"precision": embedder.hardware.precision, "code": _code()}
    return {key: value for key, value in settings.items() if key not in _NO_EFFECT_ON_RESULTS}


@lru_cache(256)
def _other_files(path: str, stamp: object) -> list[str]:
    """Where the rest of an image may lie: a slide's folder, an OME-TIFF's planes, or GDAL's side files."""
    stem = os.path.splitext(path)[0]
    kind = extension(path)
    if kind == "mrxs":
        return sorted(map(str, Path(stem).glob("*")))
    if kind not in TIFF_EXTENSIONS:
        return []
    names = []
    with reading("", DecodeIssues()), open(path, "rb") as file, open_tiff(file) as tiff:
        names = re.findall(r"""\b(?:FileName|MetadataFile)=(["'])(.*?)\1""", tiff.ome_metadata or "")
    planes = sorted({os.path.join(os.path.dirname(path), unescape(name)) for _, name in names})
    return [*planes, *(path + end for end in (".aux.xml", ".msk", ".ovr")), f"{stem}.tfw", f"{stem}.wld"]


def stamp_of(images: ImageSet, row: int) -> object:
    """Changes when any file of the image does."""
    path = os.path.abspath(images.file(row))
    stamp = file_stamp(path)
    return os.path.abspath(images.name(row)), stamp, list(map(file_stamp, _other_files(path, stamp)))


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little")


class KeptWork:
    """Bytes by their keys, in an SQLite file that is open only while it is read or written.

    Keeping work only saves time, so a failure is said once and stops nothing. With no path, nothing is kept.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path

    @contextmanager
    def _going_on(self) -> Iterator[None]:
        try:
            yield
        except (OSError, OverflowError, sqlite3.Error) as error:
            log.warning(f"Results are not kept for next time, because {self.path} cannot be used ({error}).")
            self.path = None

    def _run(self, statement: str, rows: Iterable[tuple[Any, ...]]) -> list[Any]:
        """The first result for each row of values."""
        with self._going_on():
            if self.path is not None:
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
                if not self.path.exists():
                    self.path.touch(0o600)
                with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
                    database.executescript(
                        """PRAGMA auto_vacuum = FULL; PRAGMA synchronous = OFF;
                        CREATE TABLE IF NOT EXISTS kept (key TEXT UNIQUE, written REAL, content BLOB)"""
                    )
                    return [database.execute(statement, row).fetchone() for row in rows]
        return []

    @property
    def exists(self) -> bool:
        return self.path is not None and os.path.exists(self.path)

    def get(self, keys: Iterable[str]) -> dict[str, bytes]:
        """Those that are there and whole. A power cut may leave a part of one."""
        query = "SELECT key, content FROM kept WHERE key = ?"
        found = filter(None, self._run(query, zip(keys))) if self.exists else ()
        return {
            key: content[_CHECKSUM_BYTES:]
            for key, content in found
            if content[:_CHECKSUM_BYTES] == _checksum(content[_CHECKSUM_BYTES:])
        }

    def put(self, contents: Mapping[str, bytes]) -> None:
        rows = ((key, time.time(), _checksum(content) + content) for key, content in contents.items())
        self._run("REPLACE INTO kept VALUES (?, ?, ?)", rows)

    def tensors(self, key: str) -> dict[str, Tensor]:
        content = self.get([key]).get(key)
        return safetensors.torch.load(content) if content else {}

    def put_tensors(self, key: str, tensors: dict[str, Tensor]) -> None:
        self.put({key: safetensors.torch.save(tensors)})

    def keep_first(self, count: int) -> None:
        """Drops all but the `count` oldest."""
        if self.exists:
            oldest = "SELECT rowid FROM kept ORDER BY rowid LIMIT ?"
            self._run(f"DELETE FROM kept WHERE rowid NOT IN ({oldest})", [(count,)])

    def trim(self, most_bytes: int) -> None:
        """Drops what is old, and then the oldest of what does not fit."""
        self._run(
            """DELETE FROM kept WHERE written < ? OR rowid IN (SELECT rowid FROM (
                SELECT rowid, SUM(length(content)) OVER (ORDER BY rowid DESC) AS newer FROM kept
            ) WHERE newer > ?)""",
            [(time.time() - _DAYS_KEPT * 86400, most_bytes)],
        )
