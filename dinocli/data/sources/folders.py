"""Listing the images or the shards in a folder."""

import os
from collections.abc import Iterator
from itertools import islice

from dinocli.data.sources.file_names import extension, is_clutter, is_image, only_images
from dinocli.data.sources.image_set import ImageSetBuilder
from dinocli.data.sources.instruments import instrument_files
from dinocli.data.sources.layout import annotated
from dinocli.data.sources.not_data import Listing, without_masks, without_own_sheets
from dinocli.errors import UserError, log

# A folder that holds this file is one of our runs, whose pictures are not data.
RUN_MARKER = "dino-run.json"
_MOST_SHEETS = 20  # more loose pictures than this are not all our own


def _walk(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
    """Paths below the folder, with `/` between their parts, in sorted order."""
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    try:
        with os.scandir(folder) as entries:
            names = sorted(entry.name + "/" if _is_folder(entry) else entry.name for entry in entries)
    except OSError as error:
        if not prefix:
            raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from error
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


def add_folder(images: ImageSetBuilder, folder: str) -> None:
    root = folder.rstrip("/") + "/"
    # Beside pictures, such files are more often masks, features or the pictures' originals.
    first = Listing.of(islice(filter(is_image, _walk(root, "", frozenset())), _MOST_SHEETS + 1))
    has_pictures = len(first) > _MOST_SHEETS or without_own_sheets(first, root, says=False).runs
    listing = Listing.of(() if has_pictures else instrument_files(root, _walk(root, "", frozenset())))
    if not listing.runs:
        listing = Listing.of(only_images(folder, _walk(root, "", frozenset()), images.split_lists))
    listing = without_masks(without_own_sheets(listing, root), folder)
    for name, label, split, group in annotated(listing, folder, images.doubts):
        images.add(root + name, label, split, group)


def shards_in(folder: str) -> list[str]:
    """The tar and Parquet files below a folder that holds no loose images."""
    root, shards, loose = folder.rstrip("/") + "/", [], []
    for name in _walk(root, "", frozenset()):
        if extension(name) in ("tar", "parquet"):
            shards.append(root + name)
        elif is_image(name):
            loose.append(name)
            if len(loose) > _MOST_SHEETS:
                return []
    return [] if shards and without_own_sheets(Listing.of(loose), root).runs else shards
