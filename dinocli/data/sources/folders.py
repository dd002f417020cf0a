"""Listing the images or the shards in a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from dinocli.data.sources.file_names import extension, is_clutter, is_image, only_images
from dinocli.data.sources.image_set import ImageSetBuilder
from dinocli.data.sources.instruments import is_instrument_file
from dinocli.data.sources.layout import annotated
from dinocli.data.sources.not_data import Listing, without_masks, without_own_sheets
from dinocli.data.sources.split_files import SplitFiles, may_list_splits
from dinocli.errors import UserError, counted, log, some
from dinocli.outputs import OUTPUT_MARKER, marked_files

# A folder that holds this file is one of our runs, whose pictures are not data.
RUN_MARKER = "dino-run.json"
_MOST_SHEETS = 20  # more loose pictures than this are not all our own


def _walk(folder: str, prefix: str, ancestors: frozenset[str], says: bool = False) -> Iterator[str]:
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
        yield prefix  # it fails as a file does, and so is counted, named and given a row
        return
    if prefix and RUN_MARKER in names:
        return
    drawn = marked_files(Path(folder)) if prefix and OUTPUT_MARKER in names else set()
    if drawn and says:
        log.info(f"Left out what dino drew in {folder}.")
    for name in names:
        if is_clutter(name.rstrip("/")) or name in drawn:
            continue
        if name.endswith("/"):
            yield from _walk(folder + name, prefix + name, ancestors | {real}, says)
        else:
            yield prefix + name


def _is_folder(entry: "os.DirEntry[str]") -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that points at itself
        return False


def _without_side_arrays(listing: Listing, source: str) -> Listing:
    """Arrays are masks or features if pictures outnumber them or share their stems, and otherwise images."""
    if not any(".npy\0" in names.lower() for _, names in listing.runs):
        return listing
    stems = {path: Path(path).stem for _, path in listing.paths()}
    arrays = {path for path in stems if extension(path) == "npy"}
    pictures = {stem for path, stem in stems.items() if path not in arrays}
    side = {path for path in arrays if stems[path] in pictures}
    if len(arrays - side) < len(stems) - len(arrays):
        side = arrays
    if side:
        log.info(
            f"Passed over {counted(len(side), '.npy file')} beside the pictures in {source} "
            f"({some(sorted(side))}). To read such files as images, name them."
        )
    return listing.without(side)


def add_folder(images: ImageSetBuilder, folder: str) -> None:
    root = folder.rstrip("/") + "/"
    side, closed = SplitFiles(lambda name: Path(root + name).read_bytes()), []

    def is_wanted(name: str) -> bool:
        if may_list_splits(name) and os.path.isfile(root + name):
            side.names.append(name)
        return is_instrument_file(root + name)

    def files() -> Iterator[str]:
        for name in _walk(root, "", frozenset(), says=True):
            if name.endswith("/"):
                closed.append(name)
            else:
                yield name

    listing = without_own_sheets(Listing.of(only_images(folder, files(), is_wanted)), root)
    listing = without_masks(_without_side_arrays(listing, folder), folder)
    for name, label, split, group in annotated(listing, folder, images.findings, side):
        images.add(root + name, label, split, group)
    for name in closed:
        images.add(root + name)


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
