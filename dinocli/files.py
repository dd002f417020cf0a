"""Reading users' text files, and writing files so that they appear whole or not at all."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dinocli.errors import DinoError, UserError

PARTIAL_PREFIX = ".dino-partial-"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it again with the UTF-8 encoding.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


@contextmanager
def staging_folder(target: Path) -> Iterator[Path]:
    """A scratch folder on the target's file system, from which a rename is atomic."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=PARTIAL_PREFIX, dir=target.parent))
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror}. Choose another place.") from error
    try:
        yield folder
    except OSError as error:
        raise DinoError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def publish(staged: Path, target: Path) -> None:
    with staged.open("rb+") as file:
        os.fsync(file.fileno())
    # Some writers make private files. A replaced file keeps its mode, and a new one gets the umask's.
    model = target if target.exists() else staged.with_name(PARTIAL_PREFIX + "mode")
    if model != target:
        model.touch()
    with suppress(OSError):  # some network and FAT file systems have no modes
        staged.chmod(stat.S_IMODE(model.stat().st_mode))
    staged.replace(target)


@contextmanager
def whole_file(target: Path) -> Iterator[Path]:
    """Yield a path to write. It becomes `target`, with any files written beside it, on success."""
    if target.is_dir():
        raise UserError(f"{target} is a folder. Give a file name.")
    with staging_folder(target) as folder:
        yield folder / target.name
        for staged in sorted(folder.iterdir(), key=lambda path: path.name == target.name):
            publish(staged, target.with_name(staged.name))


def write_text(target: Path, text: str) -> None:
    with whole_file(target) as path:
        path.write_text(text, encoding="utf-8")


def check_version(path: Path | str, found: object, newest_known: int) -> None:
    if not isinstance(found, int) or found > newest_known:
        raise UserError(
            f"{path} has format version {found}, and this dino reads up to {newest_known}. Upgrade dinocli."
        )


@contextmanager
def whole_folder(target: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a folder to fill. Overwriting replaces files of the same names and deletes nothing else."""
    if target.exists() and not target.is_dir():
        raise UserError(f"{target} is a file, and this format is a folder. Choose another path.")
    occupied = target.is_dir() and any(target.iterdir())
    if occupied and not overwrite:
        raise UserError(f"{target} is not empty. Choose another folder, or add --overwrite.")
    with staging_folder(target) as scratch:
        folder = scratch / "folder"
        folder.mkdir()
        yield folder
        if not target.exists():
            folder.rename(target)
            return
        for staged in list(folder.iterdir()):
            publish(staged, target / staged.name)
