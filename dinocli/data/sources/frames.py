"""Giving each frame of a DICOM, and each page or slice of a TIFF, a row of its own: FILE#N."""

import os
from collections import Counter

from dinocli.data.isolation import own_settings
from dinocli.data.options import DecodeOptions
from dinocli.data.sources.file_names import TIFF_EXTENSIONS, extension, is_image
from dinocli.data.sources.image_set import ImageSet, ImageSetBuilder
from dinocli.data.sources.instruments import frames_and_patient, is_dicom
from dinocli.data.sources.places import file_and_box, tile_name
from dinocli.data.sources.stacks import TiffImage, images_in, open_tiff
from dinocli.errors import counted, log

_PLAIN_MEMBERS = 200  # after so many TIFFs of one image, and no stack, an archive is not read through


def _is_tiff(path: str) -> bool:
    return extension(path) in TIFF_EXTENSIONS


def file_and_frame(path: str) -> tuple[str, int | None]:
    """From FILE#FRAME, as a frame's path is written."""
    file, _, frame = path.rpartition("#")
    is_frame = frame.isdecimal() and len(frame) < 9 and not os.path.exists(path) and _has_frames(file)
    return (file, int(frame)) if is_frame else (path, None)


def file_in(name: str) -> str:
    return file_and_frame(file_and_box(name)[0])[0]


def _tiff_images(images: ImageSet, row: int, options: DecodeOptions) -> list[TiffImage]:
    """Empty for a file that is plainly one image, or is bad."""
    try:
        with own_settings(), images.open(row) as file, open_tiff(file) as tiff:
            page = tiff.pages[0]
            is_plain = not (tiff.pages.is_multipage or page.description or page.imagedepth > 1)
            return [] if is_plain else images_in(tiff, options)
    except Exception:  # decoding will name it
        return []


def with_frames(images: ImageSet, silent: bool = False) -> ImageSet:
    """A frame's group is its patient or its file, unless a table gave one."""
    if not any(
        _is_tiff(path) or (not is_image(path) and _has_frames(file_in(path))) for path in images.paths()
    ):
        return images
    found, options, plain_members = ImageSetBuilder(), DecodeOptions(), Counter[str | None]()
    stacks, slices, joined, owners = 0, 0, 0, dict[object, str]()
    for row, path in enumerate(images.paths()):
        label, split, group = images.labels[row], images.splits[row], images.groups[row]
        (picture, box), archive = file_and_box(path), images.containers[row]
        (file, frame), frames, subject = file_and_frame(picture), [0], None
        is_stack = frame is not None
        if not archive and is_dicom(file):
            count, subject = frames_and_patient(file)
            frames, is_stack = list(range(count)), is_stack or count > 1
        elif _is_tiff(file) and not is_stack and plain_members[archive] < _PLAIN_MEMBERS:
            inside = _tiff_images(images, row, options)
            is_stack = len(inside) > 1
            if inside and inside[0].stack and not archive:  # its slices may be in several files
                subject = owners.setdefault(("stack", inside[0].stack), file)
            if archive:
                plain_members[archive] += -len(images) if is_stack else 1
            if inside and not (
                frames := [n for n, each in enumerate(inside) if _owner(each, file, owners) == file]
            ):
                joined += 1
            stacks, slices = stacks + (is_stack and bool(frames)), slices + is_stack * len(frames)
        for each in frames if frame is None else [frame]:
            if not is_stack:
                found.add(path, label, split, group or subject, archive, int(images.members[row]))
            else:
                place = (archive, int(images.members[row])) if archive else (file, each)
                found.add(tile_name(f"{file}#{each}", box), label, split, group or subject or file, *place)
    if stacks and not silent:
        log.info(f"Took {counted(stacks, 'stack')} as {slices:,} images: FILE#0, FILE#1 and so on.")
    if joined and not silent:
        log.info(f"Read {counted(joined, 'OME-TIFF file')} as further channels of the others.")
    return found.build()


def _has_frames(file: str) -> bool:
    return _is_tiff(file) or is_dicom(file)


def _owner(image: TiffImage, file: str, owners: dict[object, str]) -> str:
    """An image whose channels are in several files is listed under the first of those."""
    pages = image.levels[0]
    return owners.setdefault(pages[0], file) if len({page.file for page in pages}) > 1 else file


def with_pages_as_bands(images: ImageSet, options: DecodeOptions, silent: bool = False) -> ImageSet:
    """A set is listed before its model is known, and a model of five bands makes one image of five pages."""
    if (options.channels in (1, 3) and not options.bands) or images.tiles or not images.containers.used:
        return images
    found, are_bands = ImageSetBuilder(), dict[str, bool]()
    for row, path in enumerate(images.paths()):
        label, split, group = images.labels[row], images.splits[row], images.groups[row]
        (picture, box), container = file_and_box(path), images.containers[row]
        file, frame = file_and_frame(picture)
        is_first = frame is not None and _is_tiff(file) and file not in are_bands
        if is_first:
            are_bands[file] = len(_tiff_images(images, row, options)) == 1
        if not are_bands.get(file):
            found.add(path, label, split, group, container, int(images.members[row]))
        elif is_first or (box and not frame):
            place = () if container == file else (container, int(images.members[row]))
            found.add(tile_name(file, box), label, split, None if group == file else group, *place)
    if any(are_bands.values()) and not silent:
        log.info(
            f"For this model, the pages of {counted(sum(are_bands.values()), 'stack')} are bands instead."
        )
    return found.build() if any(are_bands.values()) else images
