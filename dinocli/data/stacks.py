"""Files that hold several images. A frame of DICOM or video, or a TIFF's page, gets a row: FILE#N."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from dinocli.data.decode.dicom import frames_and_patient, is_dicom, slide_series
from dinocli.data.decode.raster import own_settings
from dinocli.data.decode.video import sampled_frames
from dinocli.data.image_set import ImageSet, ImageSetBuilder, file_and_box, tile_name
from dinocli.data.names import TIFF_EXTENSIONS, extension, is_image, is_video
from dinocli.errors import counted, log
from dinocli.options import DecodeOptions

_MOST_BANDS_GUESSED = 32
_MOST_FILES_KEPT = 1024
_MOST_PLANES = 1_000_000  # in one OME-TIFF
_THUMBNAIL = 1 / 16  # of the largest image's pixels
_MICRONS_IN_A_UNIT = {2: 25_400, 3: 10_000}  # the tags' inch and centimetre
# Microns per pixel that a microscope may have. The 72 dpi that writers fill in are coarser.
_FINEST_MPP = 0.01
_COARSEST_MPP = 20
_NOT_DATA = re.compile(r"(label|macro|thumbnail|overview|preview)( ?image)?", re.IGNORECASE)


class Page(NamedTuple):
    file: str  # an OME-TIFF may keep its channels in other files
    number: int
    offset: int  # of its header
    shift: int = 0  # of its pixels, where a huge ImageJ stack has only the first header


class TiffImage(NamedTuple):
    levels: list[list[Page]]  # of its pyramid, each with the pages of its bands
    lacks_channels: bool = False
    # Where a page is not one plane: the series to read whole, this image's place in it, and its shape.
    in_series: tuple[int, int, tuple[int, ...]] | None = None
    mpp: float | None = None  # microns per pixel
    stack: Page | None = None  # the first of its series, if that has other images too


_kept: dict[tuple[object, ...], list[TiffImage]] = {}


def path_of(file: BinaryIO) -> str:
    """The file's path, which is empty for a member of an archive, or an array."""
    return os.path.realpath(name) if isinstance(name := getattr(file, "name", None), str) else ""


def open_tiff(file: BinaryIO) -> Any:
    import tifffile

    file.seek(0)
    # OpenSlide has read a real NDPI, and tifffile would take the extension's word for it.
    return tifffile.TiffFile(file, name=None if hasattr(file, "name") else "image", is_ndpi=False)


def first_pages(tiff: Any) -> list[Any]:
    """Two at most. A slice of `pages` would walk through all of them."""
    return [tiff.pages[at].aspage() for at in range(1 + tiff.pages.is_multipage)]


def load_page(tiff: Any, page: Page, stack: ExitStack) -> Any:
    import tifffile

    if page.file != _file_of(tiff):
        tiff = stack.enter_context(tifffile.TiffFile(page.file))
    if page.offset == tiff.pages[0].offset and not page.shift:
        return tiff.pages[0]
    tiff.filehandle.seek(page.offset)
    loaded = tifffile.TiffPage(tiff, page.number)
    loaded.dataoffsets = tuple(each + page.shift for each in loaded.dataoffsets)
    return loaded


def images_in(tiff: Any, options: DecodeOptions) -> list[TiffImage]:
    """Stacks are kept, because finding their pages again for each slice would take quadratic time."""

    def key(path: str) -> tuple[object, ...]:
        status = os.stat(path)
        return path, status.st_mtime_ns, status.st_size, options.channels, bool(options.bands)

    own = _file_of(tiff)
    if own and key(own) in _kept:
        return _kept[key(own)]
    by_file: dict[str, list[TiffImage]] = {}
    for image in _all_images(tiff, options):
        for file in {page.file for page in image.levels[0]}:
            by_file.setdefault(file, []).append(image)
    found = by_file.get(own) or next(iter(by_file.values()))
    if own and len(by_file) * len(found) > 1:
        if len(_kept) > _MOST_FILES_KEPT:
            _kept.clear()
        _kept.update({key(file): images for file, images in by_file.items()})
    return found


def _all_images(tiff: Any, options: DecodeOptions) -> list[TiffImage]:
    stated = re.findall(r"<(?:\w+:)?Pixels\b[^>]*", tiff.ome_metadata or "")
    # Checked first, because tifffile lists every plane that is stated, whether or not it is there.
    planes = sum(math.prod(map(int, re.findall(r"\bSize[CZT]=.(\d+)", pixels))) for pixels in stated)
    if planes > _MOST_PLANES:
        raise ValueError(f"it states {planes:,} planes, and the limit is {_MOST_PLANES:,}")
    found = _data_series(tiff)
    images = []
    for number, series in found:
        own = list(_images_of(series, number, options))
        mpp = _microns_per_pixel(series.keyframe, stated[number] if number < len(stated) else "")
        images += [
            each._replace(mpp=mpp, stack=own[0].levels[0][0] if len(own) > 1 else None) for each in own
        ]
    # Pages that were written one at a time are each a series.
    shapes = {series.shape for _, series in found}
    if not stated and len(shapes) == 1 and len(min(shapes)) == 2 and _are_bands(len(found), options):
        levels = zip(*(each.levels for each in images), strict=False)
        return [images[0]._replace(levels=[[pages[0] for pages in level] for level in levels])]
    return images


def _microns_per_pixel(page: Any, ome: str) -> float | None:
    """Read the resolution from OME, or from the tags of a tiled TIFF, which is taken for a slide."""
    if size := re.search(r'PhysicalSizeX="(\d*\.?\d+(?:[eE]-?\d+)?)"', ome):
        unit = re.search(r'PhysicalSizeXUnit="([nm]m)"', ome)
        mpp = float(size[1]) * {"nm": 1e-3, "mm": 1e3}.get(unit[1] if unit else "", 1)
    else:
        mpp = page.is_tiled and _MICRONS_IN_A_UNIT.get(page.resolutionunit, 0) / (page.resolution[0] or 1)
    return mpp if _FINEST_MPP <= mpp <= _COARSEST_MPP else None


def _are_bands(pages: int, options: DecodeOptions) -> bool:
    """Unnamed pages are, if the model takes just so many, or some are chosen. Three is only the default."""
    return pages == options.channels != 3 or (bool(options.bands) and options.channels == 3)


def _file_of(tiff: Any) -> str:
    return os.path.realpath(tiff.filehandle.path) if tiff.filehandle.dirname else ""


def _data_series(tiff: Any) -> list[tuple[int, Any]]:
    found = [
        (number, each)
        for number, each in enumerate(tiff.series)
        if not (each.keyframe.is_reduced or each.keyframe.is_mask or _NOT_DATA.fullmatch(each.name))
    ] or [(0, tiff.series[0])]
    # Some scanners put an unmarked picture of the whole glass beside a pyramid.
    found = [(number, each) for number, each in found if each.is_pyramidal] or found
    areas = [each.keyframe.imagewidth * each.keyframe.imagelength for _, each in found]
    return [each for each, area in zip(found, areas, strict=True) if area >= _THUMBNAIL * max(areas)]


def _has_bands_last(series: Any, channels: int) -> bool:
    """tifffile saves [height, width, 13] as pages of width × 13, and names no axis."""
    if series.kind != "shaped" or not series.axes.endswith("QYX"):
        return False
    first, second, last = series.shape[-3:]
    if channels != 3 and (first == channels) != (last == channels):
        return bool(last == channels)
    return bool(last < min(first, second, _MOST_BANDS_GUESSED + 1))


def _band_pages(series: Any, options: DecodeOptions) -> list[list[int]]:
    """List each image's bands as places among the series' pages."""
    stacked = [
        (axis, size) for axis, size in zip(series.axes, series.shape, strict=True) if axis not in "YXS"
    ]
    axes = "".join(axis for axis, _ in stacked)
    sizes = [size for _, size in stacked]
    places = np.arange(count := math.prod(sizes)).reshape(sizes)
    if series.keyframe.samplesperpixel == 1:
        if "C" in axes:  # ImageJ and OME name the channel axis
            at = axes.index("C")
            return list(np.moveaxis(places, at, -1).reshape(-1, sizes[at]).tolist())
        if not {*axes} & {*"ZT"} and _are_bands(count, options):
            return [list(range(count))]
    return [[place] for place in range(count)]


def _page(series: Any, place: int) -> Page | None:
    is_truncated = len(series) == 1 and place > 0
    if (page := series[0 if is_truncated else place]) is None:
        return None
    return Page(_file_of(page.parent), page.index, page.offset, is_truncated * place * series.keyframe.nbytes)


def _images_of(series: Any, number: int, options: DecodeOptions) -> Iterator[TiffImage]:
    key = series.keyframe
    has_bands_last = _has_bands_last(series, options.channels)
    if series.nbytes > series.parent.filehandle.size and len(series) == 1 < series.size // key.size:
        raise ValueError(f"it states {series.size // key.size:,} slices, which it does not hold")
    if has_bands_last or key.imagedepth > 1:
        shape = (
            series.shape[-3:] if has_bands_last else (key.imagelength, key.imagewidth, key.samplesperpixel)
        )
        first = [[Page(_file_of(key.parent), key.index, key.offset)]]
        for place in range(series.size // math.prod(shape)):
            yield TiffImage(first, in_series=(number, place, shape))
        return
    for places in _band_pages(series, options):
        levels = [[page for at in places if (page := _page(level, at))] for level in series.levels]
        if levels[0]:  # an acquisition may have been stopped early
            yield TiffImage(
                [each for each in levels if len(each) == len(levels[0])], len(levels[0]) < len(places)
            )


_PLAIN_MEMBERS = 200  # after so many TIFFs of one image, and no stack, an archive is not read through


def _is_tiff(path: str) -> bool:
    return extension(path) in TIFF_EXTENSIONS


def file_and_frame(path: str) -> tuple[str, int | None]:
    """Take apart FILE#FRAME, which is how a frame's path is written."""
    file, _, frame = path.rpartition("#")
    is_frame = frame.isdecimal() and len(frame) < 9 and not os.path.exists(path) and _has_frames(file)
    return (file, int(frame)) if is_frame else (path, None)


def file_in(name: str) -> str:
    return file_and_frame(file_and_box(name)[0])[0]


def _tiff_images(images: ImageSet, row: int, options: DecodeOptions) -> list[TiffImage]:
    """List a TIFF's images. A file that is plainly one image, or is bad, gives none."""
    try:
        with own_settings(), images.open(row) as file, open_tiff(file) as tiff:
            page = tiff.pages[0]
            is_plain = not (tiff.pages.is_multipage or page.description or page.imagedepth > 1)
            return [] if is_plain else images_in(tiff, options)
    except Exception:  # decoding will name it
        return []


def with_frames(images: ImageSet, silent: bool = False, fps: float | None = None) -> ImageSet:
    """A frame's group is its patient or its file, unless a table gave one. `fps` samples video."""
    if not any(
        _is_tiff(path) or (not is_image(path) and _has_frames(file_in(path))) for path in images.paths()
    ):
        return images
    found = ImageSetBuilder()
    options = DecodeOptions()
    plain_members = Counter[str | None]()
    stacks = 0
    slices = 0
    joined = 0
    levels = 0
    clips = 0
    sampled = 0
    owners = dict[object, str]()
    for row, path in enumerate(images.paths()):
        label = images.labels[row]
        split = images.splits[row]
        group = images.groups[row]
        (picture, box) = file_and_box(path)
        archive = images.containers[row]
        (file, frame) = file_and_frame(picture)
        frames = [0]
        subject = None
        is_stack = frame is not None
        if not archive and is_dicom(file):
            count, subject = frames_and_patient(file)
            if frame is None and (series := slide_series(file)):
                count = int(owners.setdefault(series, file) == file)  # its other files are its other levels
                levels += not count
            frames = list(range(count))
            is_stack = is_stack or count > 1
        elif not archive and is_video(file) and not is_stack:
            frames = sampled_frames(file, fps)
            is_stack = True
            clips += 1
            sampled += len(frames)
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
            stacks = stacks + (is_stack and bool(frames))
            slices = slices + is_stack * len(frames)
        for each in frames if frame is None else [frame]:
            if not is_stack:
                found.add(path, label, split, group or subject, archive, int(images.members[row]))
            else:
                place = (archive, int(images.members[row])) if archive else (file, each)
                found.add(tile_name(f"{file}#{each}", box), label, split, group or subject or file, *place)
    if stacks and not silent:
        log.info(f"Took {counted(stacks, 'stack')} as {slices:,} images: FILE#0, FILE#1 and so on.")
    if clips and not silent:
        advice = "" if fps else " That is one a second, and --fps changes it."
        log.info(f"Took {counted(sampled, 'frame')} of {counted(clips, 'video')}, as FILE#N.{advice}")
    if levels and not silent:
        log.info(f"Read {counted(levels, 'DICOM file')} as further levels of a slide.")
    if joined and not silent:
        log.info(f"Read {counted(joined, 'OME-TIFF file')} as further channels of the others.")
    return found.build()


def _has_frames(file: str) -> bool:
    return _is_tiff(file) or is_video(file) or is_dicom(file)


def _owner(image: TiffImage, file: str, owners: dict[object, str]) -> str:
    """An image whose channels are in several files is listed under the first of those."""
    pages = image.levels[0]
    return owners.setdefault(pages[0], file) if len({page.file for page in pages}) > 1 else file


def with_pages_as_bands(images: ImageSet, options: DecodeOptions, silent: bool = False) -> ImageSet:
    """A set is listed before its model is known, and a model of five bands makes one image of five pages."""
    if (options.channels in (1, 3) and not options.bands) or images.tiles or not images.containers.used:
        return images
    found = ImageSetBuilder()
    are_bands = dict[str, bool]()
    for row, path in enumerate(images.paths()):
        label = images.labels[row]
        split = images.splits[row]
        group = images.groups[row]
        (picture, box) = file_and_box(path)
        container = images.containers[row]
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
