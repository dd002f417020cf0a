"""Listing the images in zip, tar and Parquet files."""

import os
import re
import zipfile

from dinocli.data.sources.folders import annotator, is_clutter, only_images
from dinocli.data.sources.image_set import ImageSetBuilder
from dinocli.data.sources.shards import parquet_samples, sample_key, tar_samples
from dinocli.data.sources.splits import HELD_OUT, TRAIN
from dinocli.errors import UserError


def _split_in_name(path: str) -> str | None:
    """Shards are usually named like train-00000-of-00008.parquet."""
    words = re.split(r"[^a-z]+", os.path.basename(path).lower())
    return next((word for word in words if word in (TRAIN, *HELD_OUT)), None)


def _add_as_folder(images: ImageSetBuilder, path: str, members: dict[str, int]) -> None:
    names = list(
        only_images(path, sorted(name for name in members if not any(map(is_clutter, name.split("/")))))
    )
    # Packing a folder puts everything below that folder's name, which is not a label.
    tops = {name.partition("/")[0] for name in names}
    skip = len(tops.pop()) + 1 if len(tops) == 1 and "/" in names[0] else 0
    annotate = annotator({name[skip:].partition("/")[0] for name in names if "/" in name[skip:]})
    for name in names:
        label, split = annotate(name[skip:])
        images.add(
            f"{path}/{name}", label, split or _split_in_name(path), container=path, member=members[name]
        )


def add_zip(images: ImageSetBuilder, path: str) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {
                name: number for number, name in enumerate(archive.namelist()) if not name.endswith("/")
            }
    except (zipfile.BadZipFile, OSError) as error:
        raise UserError(f"Cannot read {path} as a zip file: {error}.") from error
    _add_as_folder(images, path, members)


def add_tar(images: ImageSetBuilder, path: str) -> None:
    offsets, labels = tar_samples(path)
    if not labels:
        _add_as_folder(images, path, offsets)
        return
    split = _split_in_name(path)
    for name in only_images(None, (name for name in offsets if not any(map(is_clutter, name.split("/"))))):
        images.add(
            f"{path}/{name}", labels.get(sample_key(name)), split, container=path, member=offsets[name]
        )


def add_parquet(images: ImageSetBuilder, path: str) -> None:
    split = _split_in_name(path)
    for row, (position, label) in enumerate(parquet_samples(path)):
        images.add(f"{path}#{row}", label, split, container=path, member=position)
