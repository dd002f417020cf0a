"""Turning whatever was given as IMAGES into one list."""

import glob
import io
import os
import sys
from collections.abc import Callable, Sequence

from dinocli.data.sources.archives import add_parquet, add_tar, add_zip
from dinocli.data.sources.folders import IMAGE_EXTENSIONS, add_folder, extension, shards_in
from dinocli.data.sources.image_set import ImageSet, ImageSetBuilder
from dinocli.data.sources.lists import add_lines, add_list, add_table
from dinocli.data.sources.shards import expand_braces
from dinocli.data.sources.splits import TRAIN, rows_of
from dinocli.errors import UserError, counted, log, some

_READERS: dict[str, Callable[[ImageSetBuilder, str], None]] = {
    "txt": add_list,
    "csv": add_table,
    "tsv": add_table,
    "zip": add_zip,
    "tar": add_tar,
    "parquet": add_parquet,
}


def _matches(pattern: str) -> list[str]:
    paths = []
    for name in expand_braces(pattern):
        found = (
            [name]
            if os.path.isfile(name)
            else sorted(filter(os.path.isfile, glob.glob(name, recursive=True)))
        )
        if not found:
            raise UserError(f"There is no file or folder {name}.")
        paths += found
    return paths


def _add(images: ImageSetBuilder, source: str) -> None:
    if source == "-":
        add_lines(images, io.StringIO(sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")))
    elif os.path.isdir(source) and not shards_in(source):
        add_folder(images, source)
    elif not os.path.isfile(source):
        for path in shards_in(source) if os.path.isdir(source) else _matches(source):
            _add(images, path)
    elif extension(source) in _READERS:
        _READERS[extension(source)](images, source)
    elif extension(source) in IMAGE_EXTENSIONS:
        images.add(source)
    else:
        kinds = ", ".join("." + kind for kind in _READERS)
        raise UserError(
            f"Cannot take images from {source}. Give a folder, an image, or a file ending in {kinds}."
        )


def find_images(sources: Sequence[str]) -> ImageSet:
    images = ImageSetBuilder()
    for source in sources:
        before = len(images)
        _add(images, source)
        if len(images) == before:
            raise UserError(f"There are no images in {'standard input' if source == '-' else source}.")
    if not len(images):
        raise UserError("No images were given.")
    return images.build()


def find_training_images(sources: Sequence[str]) -> ImageSet:
    """Like `find_images`, without the images that a split holds out."""
    images = find_images(sources)
    others = [name for name in images.splits.names if name != TRAIN]
    if not others or (len(others) == 1 and images.containers.used and TRAIN not in images.splits.names):
        return images  # shards that are all named `test` were chosen on purpose
    rows = (images.splits.recoded(others) < 0).nonzero()[0]
    if not len(rows_of(images.splits, TRAIN)):
        raise UserError(
            f"{some(sources)} has splits ({some(others)}), but none is named {TRAIN}. Rename one."
        )
    log.info(
        f"Training on the {TRAIN} split alone, without the {counted(len(images) - len(rows), 'image')} "
        f"of {some(others)}."
    )
    return images.take(rows)
