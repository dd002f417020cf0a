"""Turning whatever was given as IMAGES into one list."""

import glob
import io
import os
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dinocli.data.sources.archives import ARCHIVES, add_archive, archive_splits, is_archive
from dinocli.data.sources.columns import Columns, plain_name
from dinocli.data.sources.file_names import extension, is_image
from dinocli.data.sources.folders import add_folder, shards_in
from dinocli.data.sources.frames import file_in, with_frames
from dinocli.data.sources.image_set import Column, Findings, ImageSet, ImageSetBuilder
from dinocli.data.sources.instruments import is_instrument_file
from dinocli.data.sources.labels import cleaned
from dinocli.data.sources.lists import add_lines, add_list, add_table
from dinocli.data.sources.shards import expand_braces
from dinocli.data.sources.splits import TRAIN, UNLABELLED, refuse_typos, role_of, rows_of
from dinocli.errors import UserError, counted, log, some

_READERS = {"txt": add_list, "csv": add_table, "tsv": add_table}
_COMPRESSED_TARS = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_NO_NAMES = Columns()
_GIVE_SPLITS = "To follow a split, give a table with `path` and `split` columns."
_SOUND = ("good", "ok", "normal", "pass", "passed", "sound", "free", "defectfree", "nodefect")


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


def _files_of(source: str) -> list[str]:
    """The files that a pattern or a folder of shards stands for; otherwise the source itself."""
    if source == "-" or os.path.isfile(file_in(source)):
        return [source]
    return (shards_in(source) or [source]) if os.path.isdir(source) else _matches(source)


def _add(images: ImageSetBuilder, source: str) -> None:
    if source == "-":
        add_lines(images, io.StringIO(sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape"), None))
    elif os.path.isdir(source):
        add_folder(images, source)
    elif extension(source) in _READERS:
        _READERS[extension(source)](images, source)
    elif is_image(file := file_in(source)) or is_instrument_file(file):
        images.add(source)
    elif source.lower().endswith(_COMPRESSED_TARS):
        raise UserError(
            f"{source} is compressed as a whole, so its images cannot be read in place. Unpack it, and give "
            f"the folder: mkdir unpacked && tar -xf {shlex.quote(source)} -C unpacked"
        )
    else:
        endings = ", ".join(f".{name}" for name in (*_READERS, *ARCHIVES))
        raise UserError(
            f"Cannot take images from {source}. Give a folder, an image, or a file ending in {endings}."
        )


def _listed(sources: Sequence[str], columns: Columns) -> ImageSetBuilder:
    images, counts = ImageSetBuilder(columns), Counter[str]()
    files = [(source, path) for source in sources for path in _files_of(source)]
    # Archives are taken together, because their places among each other can name their splits.
    splits = archive_splits([path for _, path in files if is_archive(path)])
    for source, path in files:
        before = len(images)
        if path in splits:
            add_archive(images, path, splits[path])
        elif is_archive(path):  # metadata, which is not expected to hold any
            continue
        else:
            _add(images, path)
        counts[source] += len(images) - before
    for source, count in counts.items():
        if not count:
            raise UserError(f"There are no images in {'standard input' if source == '-' else source}.")
    if not len(images):
        raise UserError("No images were given.")
    return images


def refuse_unused_columns(sources: Sequence[str], columns: Columns, place: str = "here") -> None:
    files = (path for source in sources for path in _files_of(source))
    if columns.options and not any(extension(path) in ("csv", "tsv", "parquet") for path in files):
        raise UserError(
            f"{', '.join(columns.options)} would apply to a table of images, and none is given {place}."
        )


def say_how_understood(source: str, labels: Column, splits: Column, groups: Column) -> None:
    classes, parts = labels.counts(), splits.counts()
    if not classes and not parts:
        return
    facts = [counted(len(labels.codes), "image")]
    if parts:
        facts[0] += f" ({some((f'{name} {count:,}' for name, count in parts.items()), 5)})"
    named = some((f"{name} {count:,}" for name, count in classes.items()), 4)
    facts.append(f"{counted(len(classes), 'class', 'classes')} ({named})" if classes else "no labels")
    facts += [counted(len(groups.counts()), "group")] if groups.used else []
    log.info(f"{source}: {', '.join(facts)}.")


def _say(findings: Findings, uses_groups: bool) -> None:
    if uses_groups and findings.unclear_groups:
        raise UserError(findings.unclear_groups[0])
    for notice in dict.fromkeys(findings.notices):
        log.info(notice)


def find_images(sources: Sequence[str], columns: Columns = _NO_NAMES, for_labels: bool = True) -> ImageSet:
    listed = _listed(sources, columns)
    images, findings = with_frames(listed.build()), listed.findings
    if not for_labels:
        return images
    _say(findings, uses_groups=True)
    images = replace(images, labels=cleaned(images.labels, some(sources)))
    say_how_understood(some(sources), images.labels, images.splits, images.groups)
    for warning in dict.fromkeys(findings.warnings):
        log.warning(warning)
    for cause in findings.unclear_splits:
        log.warning(f"{cause} So no image is held out. {_GIVE_SPLITS}")
    return images


def find_normal_images(source: str, columns: Columns) -> ImageSet:
    """The training images, and of several classes only one that is named as sound."""
    images = find_training_images([source], columns, uses_groups=True)
    classes = images.labels.counts()
    sound = [name for name in classes if plain_name(name) in _SOUND]
    if sound and len(sound) < len(classes):
        log.info(f"Of {source}, only {some(sound)} is normal, without {some(sorted({*classes} - {*sound}))}.")
        return images.take(np.flatnonzero(images.labels.recoded(sound) >= 0))
    if len(classes) > 1:
        log.warning(f"All of {some(classes)} are taken as normal.")
    return images


def find_training_images(
    sources: Sequence[str], columns: Columns = _NO_NAMES, uses_groups: bool = False
) -> ImageSet:
    """Like `find_images`, without the images that a split holds out."""
    listed, source = _listed(sources, columns), some(sources)
    if listed.findings.unclear_splits:
        raise UserError(
            f"{listed.findings.unclear_splits[0]} Held-out images would be trained on. {_GIVE_SPLITS} To use "
            "all the images, move those files away."
        )
    _say(listed.findings, uses_groups)
    images = with_frames(listed.build())
    refuse_typos(images.splits, source)
    others = [name for name in images.splits.names if role_of(name) != TRAIN and name not in UNLABELLED]
    if not others:
        return images
    rows = np.flatnonzero(images.splits.recoded(others) < 0)
    if not len(rows_of(images.splits, TRAIN)):
        # Shards that are all named `test`, or only `val` and `test`, were chosen on purpose.
        if all(map(role_of, others)) and (len(others) > 1 or images.containers.used):
            log.warning(f"{source} has no {TRAIN} split, so training uses all of {some(others)}.")
            return images
        if not len(rows) or not all(map(role_of, others)):
            raise UserError(f"{source} has splits ({some(others)}), but none is named {TRAIN}. Rename one.")
    is_alone = len(rows) == len(rows_of(images.splits, TRAIN))
    kept = "the train split alone" if is_alone else "those in the train split or in none"
    left_out = f"the {counted(len(images) - len(rows), 'image')} of {some(others)}"
    log.info(f"Training on {counted(len(rows), 'image')} of {source}: {kept}, without {left_out}.")
    return images.take(rows)
