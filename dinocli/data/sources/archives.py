"""Listing the images in zip, tar and Parquet files."""

import os
import zipfile
from collections import Counter
from collections.abc import Sequence

from dinocli.data.sources.file_names import extension, is_clutter, only_images
from dinocli.data.sources.image_set import Annotation, ImageSetBuilder
from dinocli.data.sources.layout import Layout, annotated
from dinocli.data.sources.not_data import Listing, without_masks
from dinocli.data.sources.parquet_rows import has_images, parquet_rows
from dinocli.data.sources.shards import read_member, sample_key, tar_samples
from dinocli.data.sources.split_files import SplitFiles, may_list_splits
from dinocli.data.sources.splits import role_of, split_in_name
from dinocli.errors import UserError, counted, log, some

_MASK_FIELDS = ("mask", "seg", "segmentation", "label", "gt")


def _images_among(members: dict[str, int], source: str | None) -> list[str]:
    names = (name for name in members if not any(map(is_clutter, name.split("/"))))
    return list(only_images(source, names))


def _add_as_folder(images: ImageSetBuilder, path: str, members: dict[str, int], split: Annotation) -> None:
    names = sorted(_images_among(members, path))
    # Packing a folder puts everything below that folder's name, which is not a label.
    tops = {name.partition("/")[0] for name in names}
    top = tops.pop() + "/" if len(tops) == 1 and "/" in names[0] else ""
    listing = without_masks(Listing.of(name[len(top) :] for name in names), path)
    others = {
        name.removeprefix(top): at
        for name, at in members.items()
        if not any(map(is_clutter, name.split("/")))
    }
    side = SplitFiles(
        lambda name: read_member(path, others[name]), [] if split else list(filter(may_list_splits, others))
    )
    for name, label, own_split, group in annotated(listing, path, images.findings, side):
        images.add(f"{path}/{top}{name}", label, own_split or split, group, path, members[top + name])


def _add_zip(images: ImageSetBuilder, path: str, split: Annotation) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {
                name: number for number, name in enumerate(archive.namelist()) if not name.endswith("/")
            }
    except (zipfile.BadZipFile, OSError) as error:
        raise UserError(f"Cannot read {path} as a zip file: {error}.") from error
    _add_as_folder(images, path, members, split)


def _add_tar(images: ImageSetBuilder, path: str, split: Annotation) -> None:
    offsets, labels = tar_samples(path)
    if not labels:
        _add_as_folder(images, path, offsets, split)
        return
    found = _images_among(offsets, None)
    names = [name for name in found if name[len(sample_key(name)) + 1 :].split(".")[0] not in _MASK_FIELDS]
    if len(names) < len(found):
        log.info(f"Left out {counted(len(found) - len(names), 'mask')} in {path}.")
    views = Counter(map(sample_key, names))
    for name in names:
        key = sample_key(name)
        group = f"{path}/{key}" if views[key] > 1 else None  # so that they never vote for each other
        images.add(f"{path}/{name}", labels.get(key), split, group, path, offsets[name])


def _add_parquet(images: ImageSetBuilder, path: str, split: Annotation) -> None:
    for row, (position, label, own_split, group) in enumerate(
        parquet_rows(path, images.columns, images.findings)
    ):
        images.add(f"{path}#{row}", label, own_split or split, group, path, position)


ARCHIVES = {"zip": _add_zip, "tar": _add_tar, "parquet": _add_parquet}


def is_archive(path: str) -> bool:
    return extension(path) in ARCHIVES and os.path.isfile(path)


def _holding_images(paths: Sequence[str]) -> Sequence[str]:
    """img2dataset writes a table of metadata beside each tar."""
    tars = {path.rpartition(".")[0] for path in paths if extension(path) == "tar"}
    tables = [
        path
        for path in paths
        if extension(path) == "parquet" and (path.rpartition(".")[0] in tars or not has_images(path))
    ]
    if not tables or len(tables) == len(paths):
        return paths
    log.info(f"Passed over {counted(len(tables), 'Parquet file')} of metadata ({some(tables)}).")
    return [path for path in paths if path not in tables]


def archive_splits(paths: Sequence[str]) -> dict[str, Annotation]:
    """Of those that hold images. The split is in an archive's name, or else in its place among the others."""
    if not paths:
        return {}
    folders = {path: tuple(os.path.abspath(path).split(os.sep)[:-1]) for path in paths}
    layout, splits = Layout(Listing([(folder, "") for folder in folders.values()])), {}
    for path in _holding_images(paths) if len(paths) > 1 else paths:
        place = layout.place(folders[path])[1]
        splits[path] = place if role_of(place or "") else split_in_name(os.path.basename(path)) or place
    return splits


def add_archive(images: ImageSetBuilder, path: str, split: Annotation) -> None:
    ARCHIVES[extension(path)](images, path, split)
