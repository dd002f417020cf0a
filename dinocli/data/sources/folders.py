"""Listing the images in a folder, with the labels and splits that their places imply."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from dinocli.data.sources.image_set import ImageSetBuilder
from dinocli.data.sources.splits import are_splits
from dinocli.errors import UserError, counted, log, some

IMAGE_EXTENSIONS = frozenset(
    (
        "jpg",
        "jpeg",
        "jpe",
        "jfif",
        "png",
        "webp",
        "bmp",
        "gif",
        "tif",
        "tiff",
        "avif",
        "heic",
        "heif",
        "ppm",
        "pgm",
    )
)
# A folder that holds this file is one of our runs, whose pictures are not data.
RUN_MARKER = "dino-run.json"


def extension(name: str) -> str:
    stem, _, suffix = name.rpartition(".")
    return suffix.lower() if stem else ""


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


def _walk(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
    """Paths below the folder, with `/` between their parts, in sorted order."""
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    try:
        with os.scandir(folder) as entries:
            names = sorted(entry.name + "/" if _is_folder(entry) else entry.name for entry in entries)
    except OSError as error:
        log.warning(f"Skipped the folder {folder}: {error.strerror}.")
        return
    if prefix and RUN_MARKER in names:
        return
    for name in names:
        if is_clutter(name.rstrip("/")):
            continue
        if name.endswith("/"):
            yield from _walk(folder + name, prefix + name, ancestors | {real})
        else:
            yield prefix + name


def _is_folder(entry: "os.DirEntry[str]") -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that points at itself
        return False


def only_images(source: str | None, names: Iterable[str]) -> Iterator[str]:
    passed_over: Counter[str] = Counter()
    for name in names:
        kind = extension(name.rpartition("/")[2])
        if kind in IMAGE_EXTENSIONS:
            yield name
        else:
            passed_over["." + kind if kind else "no extension"] += 1
    if passed_over and source:
        kinds = some(kind for kind, _ in passed_over.most_common())
        log.info(
            f"Passed over {counted(passed_over.total(), 'file')} in {source} for the extension ({kinds})."
        )


def annotator(top_folders: Iterable[str]) -> Callable[[str], tuple[str | None, str | None]]:
    has_splits = are_splits(top_folders)

    def label_and_split(name: str) -> tuple[str | None, str | None]:
        folders = name.split("/", 2)[:-1]
        if has_splits and folders:
            return folders[1] if len(folders) > 1 else None, folders[0].lower()
        return folders[0] if folders else None, None

    return label_and_split


def add_folder(images: ImageSetBuilder, folder: str) -> None:
    root = folder.rstrip("/") + "/"
    try:
        subfolders = [path.name for path in Path(root).iterdir() if os.path.isdir(path)]
    except OSError as error:
        raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    # A folder without images, such as one for notes, does not hide the splits.
    annotate = annotator(name for name in subfolders if not is_clutter(name) and _has_images(root, name))
    for name in only_images(folder, _walk(root, "", frozenset())):
        images.add(root + name, *annotate(name))


def shards_in(folder: str) -> list[str]:
    """The tar and Parquet files below a folder that holds no loose images."""
    root, shards = folder.rstrip("/") + "/", []
    for name in _walk(root, "", frozenset()):
        if extension(name) in IMAGE_EXTENSIONS:
            return []
        if extension(name) in ("tar", "parquet"):
            shards.append(root + name)
    return shards


def _has_images(root: str, name: str) -> bool:
    below = _walk(f"{root}{name}/", name + "/", frozenset({os.path.realpath(root)}))
    return any(extension(path) in IMAGE_EXTENSIONS for path in below)
