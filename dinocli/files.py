"""Reading users' text files, and writing files so that they appear whole or not at all."""

import os
import secrets
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from dinocli.errors import DinoError, UserError

PARTIAL_PREFIX, LOCK = ".dino-partial-", ".dino-lock"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it again with the UTF-8 encoding.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


@contextmanager
def locked(folder: Path, patience: float) -> Iterator[None]:
    """Hold a partial folder, so that no other command takes it for stale. It is removed if left empty."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK)
    lock.acquire(timeout=patience)
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):  # only now, because Windows cannot delete a lock that is held
            if os.listdir(folder) in ([], [LOCK]):
                shutil.rmtree(folder)


def clear(folder: Path) -> None:
    """Empty a partial folder of all but its lock."""
    for entry in folder.iterdir():
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
        elif entry.name != LOCK:
            entry.unlink()


def publish(moves: Mapping[Path, Path]) -> None:
    """Rename staged files to their targets. The slow part comes first, so that they appear together."""
    for staged, target in moves.items():
        with staged.open("rb+") as file:
            os.fsync(file.fileno())
        # Some writers make private files. A replaced file keeps its mode, and a new one gets the umask's.
        model = target if target.exists() else staged.with_name(PARTIAL_PREFIX + "mode")
        if model != target:
            model.touch()
        with suppress(OSError):  # some network and FAT file systems have no modes
            staged.chmod(stat.S_IMODE(model.stat().st_mode))
    for staged, target in moves.items():
        staged.replace(target)


@contextmanager
def atomic_write(target: Path) -> Iterator[Path]:
    """Yield a path to write, which replaces `target` on success. For what users name, see `outputs`."""
    folder = target.parent / (PARTIAL_PREFIX + secrets.token_hex(8))
    try:
        with locked(folder, patience=2):
            yield folder / target.name
            publish({folder / target.name: target})
    except OSError as error:
        raise DinoError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_text(target: Path, text: str) -> None:
    with atomic_write(target) as path:
        path.write_text(text, encoding="utf-8")


def check_version(path: Path | str, found: object, newest_known: int) -> None:
    if not isinstance(found, int) or found > newest_known:
        raise UserError(
            f"{path} has format version {found}, and this dino reads up to {newest_known}. Upgrade dinocli."
        )
