"""Reading and writing files safely. `output` is the one writer of what users ask for."""

import errno
import hashlib
import json
import os
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import filelock

from dinocli.errors import DinoError, UserError, log

PARTIAL_PREFIX = ".dino-partial-"
LOCK = ".dino-lock"
_ATTEMPTS = 20


def parse_json(text: str | bytes) -> Any:
    """Raises only ValueError, also for nesting that is too deep."""
    try:
        return json.loads(text)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def file_stamp(path: str | Path) -> tuple[int, ...]:
    """Changes with the file, even if a copy keeps its size and its time. Empty if there is no file."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def real_paths(names: Iterable[str]) -> Iterator[str]:
    """One spelling for each file, through any link. Each folder is resolved once, which makes it quick."""
    real_folder = lru_cache(os.path.realpath)
    for name in names:
        folder, file = os.path.split(name)
        yield os.path.realpath(name) if os.path.islink(name) else os.path.join(real_folder(folder), file)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path} is not UTF-8 text. Save it again with the UTF-8 encoding, in Excel as CSV UTF-8."
        ) from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


@contextmanager
def locked(folder: Path, patience: float) -> Iterator[None]:
    """Hold a partial folder, so that no other command takes it for stale. It is removed if left empty."""
    lock = filelock.FileLock(folder / LOCK)
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=patience)
            break
        except (FileNotFoundError, FileExistsError):  # until it is held, another command may remove it
            if not attempts_left:
                raise
    try:
        yield
    finally:
        # Once released, the folder may be another command's. So the lock file goes first, and then only
        # an empty folder. Windows refuses to delete a held lock, but deletes it on release.
        with suppress(OSError):
            if os.listdir(folder) == [LOCK]:
                (folder / LOCK).unlink()
        lock.release()
        with suppress(OSError):
            folder.rmdir()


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


# In a folder of pictures that we drew, this file lists them, so that they are never taken for data.
OUTPUT_MARKER = ".dino-output"
_WORK_PREFIX = "work-"
_DAYS_KEPT = 30
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
Companions = Callable[[Path], Sequence[Path]]


STANDARD_OUTPUT = "-"


class DefaultName(str):
    """The name of an output that the user did not choose. If it is taken, it gets a number."""


def mark_as_ours(picture: Path) -> None:
    write_text(
        picture.with_name(OUTPUT_MARKER), json.dumps(sorted({picture.name, *marked_files(picture.parent)}))
    )


def marked_files(folder: Path) -> set[str]:
    marker = folder / OUTPUT_MARKER
    try:
        return set(parse_json(marker.read_bytes())) if marker.exists() else set()
    except (ValueError, TypeError) as error:
        raise UserError(f"{marker} is damaged. Delete it, or the folder that holds it.") from error


def _identity(path: str | Path) -> tuple[int, int] | None:
    """The same through any link, and under any spelling."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


@dataclass(frozen=True)
class Output:
    path: Path
    files: list[Path]  # that will be written, with `path` last; none for a folder
    partial: Path
    command: str

    @property
    def staged(self) -> Path:
        """What to write. Companions go beside it."""
        return self.partial / "new" / (self.path.name if self.files else "folder")

    @property
    def work(self) -> Path:
        """The folder for journals. Once one holds anything, this and `staged` outlast a stop."""
        return self.partial / (_WORK_PREFIX + self.command)

    def protect(self, inputs: Iterable[str | Path]) -> None:
        """Refuse to replace an input, with or without --overwrite."""
        targets = {_identity(path): path for path in self.files or [self.path] if os.path.exists(path)}
        if not targets:
            return
        if not self.files:
            inputs = {os.path.dirname(os.path.abspath(path)) for path in inputs if not os.path.isdir(path)}
        for target in filter(None, map(targets.get, map(_identity, inputs))):
            what = "is one" if self.files else "holds some"
            raise UserError(f"{target} {what} of the inputs, which are never replaced. Choose another name.")

    def mark(self, pictures: Iterable[str]) -> None:
        """List a folder's pictures as ours, and drop any others that were staged before a stop."""
        names = set(pictures)
        for name in set(os.listdir(self.staged)) - names:
            (self.staged / name).unlink()
        listed = json.dumps(sorted(names | marked_files(self.path)))
        (self.staged / OUTPUT_MARKER).write_text(listed, encoding="utf-8")


def _has_work(folder: Path, command: str = "*", since: float = 0) -> bool:
    statuses = (path.stat() for path in folder.glob(f"{_WORK_PREFIX}{command}/*"))
    return any(status.st_size and status.st_mtime > since for status in statuses)


def _remove_stale(parent: Path) -> None:
    """Partial folders that no command holds, unless a recent one can be resumed."""
    for folder in parent.glob(PARTIAL_PREFIX + "*"):
        with suppress(OSError):  # it is in use, or another user's
            if not folder.is_symlink() and not _has_work(folder, since=time.time() - _DAYS_KEPT * 86400):
                with locked(folder, patience=0):
                    clear(folder)


def _refuse_to_replace(files: Iterable[Path], overwrite: bool) -> None:
    for path in filter(os.path.lexists, files):
        if path.exists() and not path.is_file():
            raise UserError(
                f"{path} is a {'folder' if path.is_dir() else 'device or pipe'}. Give a file name."
            )
        if not overwrite:
            raise UserError(f"{path} exists. Choose another name, or add --overwrite.")
        if path.exists() and not os.access(path, os.W_OK):
            raise UserError(f"{path} is read-only. Choose another name.")


def _check_folder(path: Path, overwrite: bool) -> None:
    if not os.path.lexists(path):
        return
    if not path.is_dir():
        raise UserError(f"{path} is a file, and this output is a folder. Choose another path.")
    if not overwrite and any(not name.startswith(PARTIAL_PREFIX) for name in os.listdir(path)):
        raise UserError(f"{path} is not empty. Choose another folder, or add --overwrite.")
    if not os.access(path, os.W_OK):
        raise UserError(f"{path} is read-only. Choose another folder.")


def _publish(out: Output, overwrite: bool) -> None:
    if not out.files and not out.path.exists():
        out.staged.rename(out.path)
        return
    if out.files:
        moves = {out.staged.with_name(path.name): path for path in out.files}
    else:
        moves = {path: out.path / path.name for path in out.staged.iterdir()}
    _refuse_to_replace(moves.values(), overwrite)  # one may have appeared during the work
    publish(moves)


def _prepare(out: Output, stack: ExitStack) -> None:
    """Making the staged file is the only sure test that the place can be written."""

    def remove_if_empty(folder: Path) -> None:
        with suppress(OSError):
            folder.rmdir()

    def clear_unless_resumable() -> None:
        if not _has_work(out.partial):
            clear(out.partial)

    try:
        for parent in reversed(out.partial.parents):
            if not parent.exists():
                stack.callback(remove_if_empty, parent)
        stack.enter_context(locked(out.partial, patience=2))  # a killed command's workers soon let go
        stack.callback(clear_unless_resumable)
        if not _has_work(out.partial, out.command):
            clear(out.partial)
        for folder in (out.work, out.staged.parent if out.files else out.staged):
            folder.mkdir(parents=True, exist_ok=True)
        for path in out.files:
            out.staged.with_name(path.name).touch()
    except filelock.Timeout as error:
        raise UserError(f"Another command is writing {out.path}. Wait, or choose another name.") from error
    except OSError as error:
        raise UserError(f"Cannot write {out.path}: {error.strerror}. Choose another place.") from error


@contextmanager
def output(
    command: str,
    path: Path,
    overwrite: bool,
    inputs: Iterable[str | Path] = (),
    *,
    is_default: bool = False,
    is_folder: bool = False,
    companions: Companions = lambda _: (),
) -> Iterator[Output]:
    """Enter this before any slow work. What is staged appears at `path` if the block ends well.

    A default name that is taken gets a number. Overwriting a folder replaces files of the same names only.
    """
    if is_default and not overwrite:
        names = (path.with_stem(f"{path.stem}-{number}") if number > 1 else path for number in count(1))
        path = next(name for name in names if not any(map(os.path.lexists, [*companions(name), name])))
    # Staged on the target's own file system, from which a rename is atomic.
    is_inside = is_folder and os.path.isdir(path)
    name = hashlib.sha256(os.fsencode("" if is_inside else path.name)).hexdigest()[:16]
    partial = (path if is_inside else path.parent) / (PARTIAL_PREFIX + name)
    out = Output(path, [] if is_folder else [*companions(path), path], partial, command)
    out.protect(inputs)
    _remove_stale(partial.parent)
    if is_folder:
        _check_folder(path, overwrite)
    _refuse_to_replace(out.files, overwrite)
    with ExitStack() as stack:
        _prepare(out, stack)
        try:
            yield out
            _publish(out, overwrite)
        except BaseException as error:
            if _has_work(partial):
                log.info(f"The work so far is kept in {partial}. The same command goes on from there.")
            if isinstance(error, OSError) and (error.errno in _WRITE_ERRORS or str(partial) in str(error)):
                raise DinoError(f"Cannot write {path}: {error.strerror or error}.") from error
            raise
        clear(partial)
