"""From what the user gave as IMAGES to an `ImageSet`."""

import glob
import hashlib
import io
import os
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dinocli.data.archives import ARCHIVES, add_archive, archive_splits, is_archive, with_members
from dinocli.data.decode.dicom import is_instrument_file
from dinocli.data.image_set import Column, Findings, ImageSet, ImageSetBuilder, Indices, file_and_box
from dinocli.data.label_values import labels_in_words
from dinocli.data.labels_file import is_table
from dinocli.data.layout import SplitFiles, annotated, may_list_labels, may_list_splits
from dinocli.data.names import (
    JUNK,
    TRAIN,
    UNLABELLED,
    VIDEO_EXTENSIONS,
    Listing,
    cleaned,
    extension,
    is_clutter,
    is_image,
    is_video,
    only_images,
    refuse_typos,
    role_of,
    rows_of,
    with_recordings,
    without_masks,
)
from dinocli.data.shards import expand_braces
from dinocli.data.stacks import file_in, with_frames
from dinocli.data.tables import add_lines, add_list, add_table
from dinocli.data.tiles import into_tiles
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.files import OUTPUT_MARKER, marked_files, real_paths
from dinocli.options import Columns, DecodeOptions, Tiling, plain_name

# A folder that holds this file is one of our runs, whose pictures are not data.
RUN_MARKER = "dino-run.json"


def walk(
    folder: str, prefix: str = "", ancestors: frozenset[str] = frozenset(), says: bool = False
) -> Iterator[str]:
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
    drawn = marked_files(Path(folder)) if OUTPUT_MARKER in names else set()
    if not prefix and drawn >= {name for name in names if not is_clutter(name)}:  # it was named on purpose
        drawn = set()
    if drawn and says:
        log.info(f"Left out what dino drew in {folder}.")
    for name in names:
        if is_clutter(name.rstrip("/")) or name in drawn:
            continue
        if name.endswith("/"):
            yield from walk(folder + name, prefix + name, ancestors | {real}, says)
        else:
            yield prefix + name


def _is_folder(entry: "os.DirEntry[str]") -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that points at itself
        return False


def _without_side_files(listing: Listing, source: str, kinds: Collection[str], noun: str) -> Listing:
    """Arrays and videos are not the set's images if pictures outnumber them, or share their stems.

    They are then masks, features, or the moving part of a phone's photo.
    """
    runs = (names.lower() for _, names in listing.runs)
    if not any(f".{kind}\0" in names for names in runs for kind in kinds):
        return listing
    stems = {path: Path(path).stem for _, path in listing.paths()}
    files = {path for path in stems if extension(path) in kinds}
    pictures = {stem for path, stem in stems.items() if path not in files}
    side = {path for path in files if stems[path] in pictures}
    if len(files - side) < len(stems) - len(files):
        side = files
    if side:
        log.info(
            f"Passed over {counted(len(side), noun)} beside the pictures in {source} "
            f"({abbreviate(sorted(side))}). To read such files as images, name them."
        )
    return listing.without(side)


def add_folder(images: ImageSetBuilder, folder: str) -> None:
    root = folder.rstrip("/") + "/"
    side = SplitFiles(lambda name: Path(root + name).read_bytes())
    closed = []

    def is_wanted(name: str) -> bool:
        if (may_list_splits(name) or may_list_labels(name)) and os.path.isfile(root + name):
            side.add(name)
        return is_video(name) or is_instrument_file(root + name)

    def files() -> Iterator[str]:
        for name in walk(root, says=True):
            if name.endswith("/"):
                closed.append(name)
            else:
                yield name

    listing = Listing.of(only_images(folder, files(), is_wanted))
    listing = _without_side_files(listing, folder, VIDEO_EXTENSIONS, "video")
    listing = without_masks(_without_side_files(listing, folder, ["npy"], ".npy file"), folder)
    for name, label, split, group in annotated(listing, folder, images.findings, side):
        images.add(root + name, label, split, group)
    for name in closed:
        images.add(root + name)


def shards_in(folder: str) -> list[str]:
    """The tar and Parquet files below a folder that holds no loose images."""
    root = folder.rstrip("/") + "/"
    shards = []
    for name in walk(root):
        if extension(name) in ("tar", "parquet"):
            shards.append(root + name)
        elif is_image(name):
            return []
    return shards


_READERS = {"txt": add_list, "csv": add_table, "tsv": add_table}
_COMPRESSED_TARS = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_NO_NAMES = Columns()
_GIVE_SPLITS = "To follow a split, give a table with `path` and `split` columns."
_NORMAL = ("good", "ok", "normal", "pass", "passed", "sound", "free", "defectfree", "nodefect")
_FAULTY = (
    JUNK,
    "faulty",
    "bad",
    "defect",
    "defective",
    "ng",
    "nok",
    "fail",
    "failed",
    "anomalous",
    "anomaly",
)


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
    elif is_image(file := file_in(source)) or is_video(file) or is_instrument_file(file):
        images.add(source)
    elif source.lower().endswith(_COMPRESSED_TARS):
        raise UserError(
            f"{source} is compressed as a whole, so its images cannot be read in place. Unpack it, and give "
            f"the folder: mkdir unpacked && tar -xf {shlex.quote(source)} -C unpacked"
        )
    else:
        endings = ", ".join(f".{name}" for name in (*_READERS, *ARCHIVES))
        raise UserError(
            f"Cannot take images from {source}. Give a folder, an image, a video, or a file ending in "
            f"{endings}."
        )


def _listed(sources: Sequence[str], columns: Columns) -> ImageSetBuilder:
    images = ImageSetBuilder(columns)
    counts = Counter[str]()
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


def has_table(sources: Sequence[str]) -> bool:
    files = (path for source in sources for path in _files_of(source))
    return any(extension(path) in ("csv", "tsv", "parquet") for path in files)


def refuse_unused_columns(sources: Sequence[str], columns: Columns, place: str = "here") -> None:
    if columns.options and not has_table(sources):
        raise UserError(
            f"{', '.join(columns.options)} would apply to a table of images, and none is given {place}."
        )


def say_how_understood(source: str, labels: Column, splits: Column, groups: Column) -> None:
    parts = splits.counts()
    if not labels.used and not parts:
        return
    facts = [counted(len(labels.codes), "image")]
    if parts:
        facts[0] += f" ({abbreviate((f'{name} {count:,}' for name, count in parts.items()), 5)})"
    facts.append(labels_in_words(labels))
    facts += [counted(len(groups.counts()), "group")] if groups.used else []
    log.info(f"{source}: {', '.join(facts)}.")


def _say(findings: Findings, uses_groups: bool) -> None:
    if uses_groups and findings.unclear_groups:
        raise UserError(findings.unclear_groups[0])
    for notice in dict.fromkeys(findings.notices):
        log.info(notice)


def find_images(
    sources: Sequence[str], columns: Columns = _NO_NAMES, for_labels: bool = True, uses_groups: bool = False
) -> ImageSet:
    listed = _listed(sources, columns)
    images = with_frames(with_members(listed.build()), fps=columns.fps)
    findings = listed.findings
    if count := sum(is_out for is_out, _ in findings.left_out.values()):
        log.info(f"{abbreviate(sources)} leaves out {counted(count, 'image')}.")
    if for_labels or uses_groups:
        _say(findings, uses_groups=True)
    if not for_labels:
        return images
    images = replace(images, labels=cleaned(images.labels, abbreviate(sources), images.path))
    images = with_recordings(images, abbreviate(sources))
    say_how_understood(abbreviate(sources), images.labels, images.splits, images.groups)
    for warning in dict.fromkeys(findings.warnings):
        log.warning(warning)
    for cause in findings.unclear_splits:
        log.warning(f"{cause} So no image is held out. {_GIVE_SPLITS}")
    return images


def images_named(names: Iterable[str], decoding: DecodeOptions) -> Iterator[tuple[ImageSet, DecodeOptions]]:
    """The whole images and then the tiles of these names, without a word of any that are missing."""
    whole = ImageSetBuilder()
    tiles = ImageSetBuilder()
    for name in names:
        (tiles if file_and_box(name)[1] else whole).add(name)
    lenient = replace(decoding, strict=False, max_bad_share=1)
    for listed, options in (whole, replace(lenient, tiling=Tiling())), (tiles, lenient):
        if len(listed):
            try:
                images = with_frames(with_members(listed.build()), silent=True)
                images = into_tiles(images, options, keeps_small=True, silent=True)
            except UserError:  # none can be read, or not without an extra
                continue
            yield images, options


def is_normal(label: str) -> bool:
    return plain_name(label) in _NORMAL


def find_normal_images(source: str, columns: Columns) -> ImageSet:
    """The training images. Where any has a verdict, only those that were called sound."""
    images = find_training_images([source], columns, uses_groups=True)
    classes = images.labels.counts()
    sound = list(filter(is_normal, classes))
    rows = np.flatnonzero(images.labels.recoded(sound) >= 0)
    if sound and len(rows) < len(images):
        unlabelled = int((images.labels.codes < 0).sum())
        others = sorted({*classes} - {*sound})
        others += [f"{counted(unlabelled, 'image')} with no label"] if unlabelled else []
        log.info(f"Of {source}, only {abbreviate(sound)} is normal, without {abbreviate(others)}.")
        images = images.take(rows)
    elif faulty := [name for name in classes if plain_name(name) in _FAULTY]:
        raise UserError(
            f"{source} has images labelled {abbreviate(faulty)}, and none labelled good. Label the normal "
            "ones good, or give only those."
        )
    elif len(classes) > 1 and not sound:
        log.warning(f"All of {abbreviate(classes)} are taken as normal.")
    return with_recordings(images, source)


def find_faulty_images(source: str, columns: Columns) -> ImageSet:
    images = find_images([source], columns.for_paths, for_labels=False)
    if sound := list(filter(is_normal, images.labels.counts())):
        raise UserError(
            f"--faulty {source} holds the sound images of {abbreviate(sound)}. Give only faulty ones."
        )
    labelled = np.flatnonzero(images.labels.codes >= 0)
    if is_table(source) and 0 < len(labelled) < len(images):
        log.info(f"Of {source}, only the {len(labelled):,} with a label are faulty.")
        return images.take(labelled)
    return images


def find_training_images(
    sources: Sequence[str], columns: Columns = _NO_NAMES, uses_groups: bool = False
) -> ImageSet:
    """Like `find_images`, without the images that a split holds out."""
    listed = _listed(sources, columns)
    source = abbreviate(sources)
    if listed.findings.unclear_splits:
        raise UserError(
            f"{listed.findings.unclear_splits[0]} Held-out images would be trained on. {_GIVE_SPLITS} To use "
            "all the images, move those files away."
        )
    _say(listed.findings, uses_groups)
    images = with_frames(with_members(listed.build()), fps=columns.fps)
    refuse_typos(images.splits, source)
    others = [name for name in images.splits.names if role_of(name) != TRAIN and name not in UNLABELLED]
    if not others:
        return images
    rows = np.flatnonzero(images.splits.recoded(others) < 0)
    if not len(rows_of(images.splits, TRAIN)):
        # Shards that are all named `test`, or only `val` and `test`, were chosen on purpose.
        if all(map(role_of, others)) and (len(others) > 1 or images.containers.used):
            log.warning(f"{source} has no {TRAIN} split, so training uses all of {abbreviate(others)}.")
            return images
        if not len(rows) or not all(map(role_of, others)):
            raise UserError(
                f"{source} has splits ({abbreviate(others)}), but none is named {TRAIN}. Rename one."
            )
    is_alone = len(rows) == len(rows_of(images.splits, TRAIN))
    kept = "the train split alone" if is_alone else "those in the train split or in none"
    left_out = f"the {counted(len(images) - len(rows), 'image')} of {abbreviate(others)}"
    log.info(f"Training on {counted(len(rows), 'image')} of {source}: {kept}, without {left_out}.")
    return images.take(rows)


_SAMPLED_BYTES = 4096


def _middle(path: str) -> bytes:
    with open(path, "rb") as file:
        file.seek(file.seek(0, os.SEEK_END) // 2)
        return hashlib.sha256(file.read(_SAMPLED_BYTES)).digest()


def _whole(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def places_among(images: ImageSet, others: ImageSet) -> Indices:
    """Find each image's first row in `others` with its file or with the same bytes, or -1."""
    own_paths = list(real_paths(images.paths()))
    other_paths = list(real_paths(others.paths()))
    rows = {path: row for row, path in reversed(list(enumerate(other_paths)))}
    ours = {*own_paths} - rows.keys()
    theirs = {*rows}
    tests: list[Callable[[str], Hashable]] = [os.path.getsize, _middle, _whole]
    for test in tests:  # the cheapest first
        own, other = (
            {path: test(path) for path in side if os.path.isfile(path) and os.access(path, os.R_OK)}
            for side in (ours, theirs if ours else ())
        )
        common = {*own.values()} & {*other.values()}
        ours, theirs = ({path for path, key in side.items() if key in common} for side in (own, other))
    by_content = {other[path]: rows[path] for path in sorted(theirs, reverse=True)}
    rows |= {path: by_content[own[path]] for path in ours}
    return np.array([rows.get(path, -1) for path in own_paths], np.int64)
