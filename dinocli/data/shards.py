"""Images inside zip, tar and Parquet files, read in place by their position."""

import os
import re
import tarfile
import zipfile
from functools import lru_cache
from typing import Any

from dinocli.errors import UserError, optional_module

# A Parquet image's position is its column, its row group and its row within that.
ROW_BITS = 32
_GROUP_BITS = 20
ANY_COLUMN = (1 << (ROW_BITS + _GROUP_BITS)) - 1  # a mask that takes the column out
# Parquet is read a row group at a time, so shuffling keeps to a window of this many groups.
GROUP_WINDOW = 16


def holds_files(container: str) -> bool:
    return container.lower().endswith((".zip", ".tar", ".parquet"))


def archive_in(name: str) -> str | None:
    """The archive that a name such as `a.zip/1.png` or `a.parquet#1` begins with."""
    match = re.match(r"(?is).+?\.(?:(?:zip|tar)(?=/)|parquet(?=#))", name)
    return match[0] if match else None


def read_member(container: str, member: int) -> bytes:
    # Keyed by process, because a forked worker must not share its parent's file position.
    version = os.getpid(), os.stat(container).st_mtime_ns
    if container.lower().endswith(".zip"):
        archive = _open_zip(container, version)
        return archive.read(archive.infolist()[member])
    if container.lower().endswith(".tar"):
        with open(container, "rb") as file:
            file.seek(member - tarfile.BLOCKSIZE)
            return file.read(
                tarfile.TarInfo.frombuf(file.read(tarfile.BLOCKSIZE), "utf-8", "surrogateescape").size
            )
    group, row = divmod(member, 1 << ROW_BITS)
    if (content := _row_group(container, group, version)[row].as_py()) is None:
        raise ValueError("its row holds no bytes, perhaps only a path")
    return bytes(content)


def parquet_position(column: int, group: int, row: int) -> int:
    return ((((column + 1) << _GROUP_BITS) + group) << ROW_BITS) + row


@lru_cache(maxsize=16)
def _open_zip(path: str, version: tuple[int, int]) -> zipfile.ZipFile:
    return zipfile.ZipFile(path)


@lru_cache(maxsize=GROUP_WINDOW + 4)
def _row_group(path: str, group: int, version: tuple[int, int]) -> Any:
    column, group = divmod(group, 1 << _GROUP_BITS)
    with optional_module("pyarrow.parquet", "Parquet").ParquetFile(path) as file:
        # The lists of version 1 runs name no column.
        field = file.schema_arrow.field(column - 1 if column else "image")
        name = f"{field.name}.bytes" if field.type.num_fields else field.name
        return file.read_row_group(group, [name], use_threads=False).flatten().column(0)


def tar_samples(path: str) -> tuple[dict[str, int], dict[str, str]]:
    """Where each file's bytes start, by name; and each `.cls` label, by WebDataset key."""
    offsets = {}
    labels = {}
    try:
        with tarfile.open(path, "r:") as archive:
            for member in archive:
                if member.isfile() and member.name.endswith(".cls") and (file := archive.extractfile(member)):
                    labels[sample_key(member.name)] = file.read(1024).decode("utf-8-sig", "replace").strip()
                elif member.isfile():
                    offsets[member.name.removeprefix("./")] = member.offset_data
                elif member.islnk():  # tar stores a file's bytes once, under its first name
                    name = member.name.removeprefix("./")
                    target = member.linkname.removeprefix("./")
                    if target in offsets:
                        offsets[name] = offsets[target]
                    elif name.endswith(".cls") and sample_key(target) in labels:
                        labels[sample_key(name)] = labels[sample_key(target)]
            end = archive.offset
        with open(path, "rb") as whole:
            # tarfile takes a missing or damaged header for the end, which really is a block of zeros.
            whole.seek(end)
            if whole.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"it is cut off or damaged at byte {end:,}")
    except (tarfile.TarError, OSError) as error:
        raise UserError(f"Cannot read {path} as an uncompressed tar file: {error}.") from error
    return offsets, labels


def sample_key(name: str) -> str:
    folder, slash, file = name.removeprefix("./").rpartition("/")
    return folder + slash + file.partition(".")[0]


def expand_braces(pattern: str) -> list[str]:
    """`{000..127}`, as shells and WebDataset read it."""
    match = re.search(r"\{([0-9]{1,9})\.\.([0-9]{1,9})\}", pattern)
    if match is None:
        return [pattern]
    numbers = range(int(match[1]), int(match[2]) + 1)
    digits = len(match[1]) if match[1].startswith("0") else 0
    ends = expand_braces(pattern[match.end() :])
    if not 0 < len(numbers) * len(ends) <= 10**6:
        raise UserError(f"{pattern} must name from 1 to 1,000,000 files.")
    return [f"{pattern[: match.start()]}{number:0{digits}}{end}" for number in numbers for end in ends]
