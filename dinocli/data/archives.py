"""Listing the images in zip, tar and Parquet files."""

import os
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from dinocli.data.image_set import (
    COLUMNS,
    Annotation,
    Column,
    Findings,
    ImageSet,
    ImageSetBuilder,
    file_and_box,
)
from dinocli.data.layout import Layout, SplitFiles, annotated, may_list_splits
from dinocli.data.names import (
    Listing,
    extension,
    is_clutter,
    only_images,
    role_of,
    split_in_name,
    without_masks,
)
from dinocli.data.shards import archive_in, parquet_position, read_member, sample_key, tar_samples
from dinocli.data.tables import column_roles
from dinocli.errors import UserError, abbreviate, counted, log, optional_module
from dinocli.files import parse_json
from dinocli.options import Columns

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


def with_members(images: ImageSet) -> ImageSet:
    """Finds the images that a list or a table names inside archives, as `select` and pages do."""

    @cache
    def members_of(archive: str) -> dict[str, int]:
        if not is_archive(archive):
            return {}
        add_archive(inside := ImageSetBuilder(), archive, None)
        listed = inside.build()
        return dict(zip(listed.paths(), listed.members.tolist(), strict=True))

    loose = np.flatnonzero(images.containers.codes < 0)
    if not len(loose) or not re.search(rb"(?i)\.(zip/|tar/|parquet#)", images.text):
        return images
    archives = [images.containers[row] for row in range(len(images))]
    members = images.members.copy()
    for row in loose.tolist():
        name = file_and_box(images.path(row))[0]
        if (archive := archive_in(name)) and (inside := members_of(archive)):
            member = inside.get(name, inside.get(name.rpartition("#")[0]))  # the latter for a frame
            if member is not None:
                archives[row] = archive
                members[row] = member
    return replace(images, containers=Column.of(archives), members=members)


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
    log.info(f"Passed over {counted(len(tables), 'Parquet file')} of metadata ({abbreviate(tables)}).")
    return [path for path in paths if path not in tables]


def archive_splits(paths: Sequence[str]) -> dict[str, Annotation]:
    """Find each image archive's split: in its name, or else in its place among the others."""
    if not paths:
        return {}
    folders = {path: tuple(os.path.abspath(path).split(os.sep)[:-1]) for path in paths}
    layout = Layout(Listing([(folder, "") for folder in folders.values()]))
    splits = {}
    for path in _holding_images(paths) if len(paths) > 1 else paths:
        place = layout.place(folders[path])[1]
        splits[path] = place if role_of(place or "") else split_in_name(os.path.basename(path)) or place
    return splits


def add_archive(images: ImageSetBuilder, path: str, split: Annotation) -> None:
    ARCHIVES[extension(path)](images, path, split)


# CIFAR-100's fine_label stands beside a coarse_label, and the fine one is the set's task.
_LABELS_FIRST = ("label", "labels", "fine_label")


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    try:
        with optional_module("pyarrow.parquet", "Parquet").ParquetFile(path) as file:
            yield file
    except (ValueError, OSError) as error:
        raise UserError(f"Cannot read {path} as a Parquet file: {error}") from error


def _image_columns(file: Any) -> list[str]:
    leaves = {column.path for column in file.schema}
    return [
        field.name
        for field in file.schema_arrow
        if f"{field.name}.bytes" in leaves or str(field.type) in ("binary", "large_binary")
    ]


def has_images(path: str) -> bool:
    with _opened(path) as file:
        return bool(_image_columns(file))


def _image_column(file: Any, path: str, columns: Columns) -> str:
    names = _image_columns(file)
    if not names:
        raise UserError(f"{path} has no column of image bytes, as Hugging Face image data sets have.")
    place = columns.place("path", names, path)
    if place is None and len(names) > 1:
        raise UserError(
            f"{path} has several columns of images ({abbreviate(names)}). Choose with --path-column."
        )
    return names[place or 0]


def parquet_rows(path: str, columns: Columns, findings: Findings) -> Iterator[tuple[Any, ...]]:
    """Each row's position, label, split and group."""
    with _opened(path) as file:
        schema = file.schema_arrow
        pictures = _image_columns(file)
        info = parse_json((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {})
        # A class label is a number, which the file's metadata names; -1 is no label.
        classes = {
            name: dict(enumerate(feature["names"]))
            for name, feature in (info.get("features") or {}).items()
            if isinstance(feature, dict) and isinstance(feature.get("names"), list)
        }
        plain = [field.name for field in schema if not field.type.num_fields and field.name not in pictures]
        places = {role: columns.place(role, plain, path) for role in COLUMNS}
        used = {role: plain[at] for role, at in places.items() if at is not None}
        if not columns.label and used.get("label") != "label":
            named = [name for name in plain if name in classes and name != used.get("split")]
            first = [name for name in _LABELS_FIRST if name in named][:1] or named
            used |= {"label": first[0]} if len(first) == 1 else {}
            if len(named) > 1:
                taken = f"`{used['label']}` is" if "label" in used else "None is"
                findings.warnings.append(
                    f"There are several kinds of label ({abbreviate(named)}). {taken} used: see "
                    "--label-column."
                )

        def texts(name: str) -> list[str]:
            values = file.read([name]).column(0).to_pylist()
            names = classes.get(name)
            return [names.get(each, "") if names else "" if each is None else str(each) for each in values]

        header = [name for name in plain if name in used.values() or name not in classes]
        rows = list(zip(*map(texts, header), strict=True)) if header else [()] * file.metadata.num_rows
        named_places = {role: header.index(name) for role, name in used.items()}
        roles = column_roles("the Parquet files", header, lambda: rows, named_places, findings)
        column = schema.names.index(_image_column(file, path, columns))
        positions = [
            parquet_position(column, group, row)
            for group in range(file.num_row_groups)
            for row in range(file.metadata.row_group(group).num_rows)
        ]
        return ((position, *roles.read(cells)) for position, cells in zip(positions, rows, strict=True))
