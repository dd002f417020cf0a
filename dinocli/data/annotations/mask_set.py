"""A set whose masks or outlines have been read once: its classes, and each image's mask."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from PIL import ExifTags, Image

from dinocli.data.annotations.marks_file import is_marks_file
from dinocli.data.annotations.mask_files import MaskFile, MaskHistogram, MaskUnderScene, blocks_of
from dinocli.data.annotations.mask_values import (
    BACKGROUND,
    UNMARKED,
    Mask,
    as_classes,
    coding_of,
    is_background,
)
from dinocli.data.annotations.outlines import Drawing, Photo, drawings_of
from dinocli.data.annotations.records import LabelRaster, Marks
from dinocli.data.decode.decoding import DecodeIssues, open_scene, reading
from dinocli.data.decode.raster import Scene, Values, upright
from dinocli.data.image_set import Box, Georeference, ImageSet, Indices
from dinocli.data.tiles import for_stitching, into_tiles
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.options import DecodeOptions, Tiling

LIKE_SIDES = 1.5  # an image up to so many times as wide as it is seen is still taken whole
# The limits of the test that tells scribbles from full masks.
_MOST_MARKED = 0.15
_FILES_LOOKED_AT = 8
_SIDE_LOOKED_AT = 1024
_UNSEEN = 0.2  # a mark differs from what is beside it by fewer standard deviations than this
# The limits of the test that takes outlines for samples of their classes.
_MOST_SAMPLED = 0.5
_SHAPES_LOOKED_AT = 8
_SAMPLE_CONTRAST = 0.5
_BESIDE = 4  # pixels
_DOTS_OF_NO_SCALE = 72  # per inch. ImageJ measures such a TIFF in pixels.


def photo_of(images: ImageSet, row: int, decoding: DecodeOptions) -> Photo:
    with reading("", DecodeIssues()):  # a bad image is named when it is used
        scene = open_scene(images, row, decoding)
        photo = Photo(images.path(row), (scene.width, scene.height), 1, scene.georeference, scene.origin)
        with suppress(OSError), images.open(row) as file, Image.open(file) as picture:
            tags = picture.getexif()
            photo = photo._replace(orientation=tags.get(ExifTags.Base.Orientation, 1))
            across = float(tags.get(ExifTags.Base.XResolution, 0))
            if picture.format == "TIFF" and across > 0 and across != _DOTS_OF_NO_SCALE:
                photo = photo._replace(
                    resolution=(across, float(tags.get(ExifTags.Base.YResolution, across)))
                )
        return photo
    return Photo(images.path(row), None)


class _ImageMask(NamedTuple):
    size: tuple[int, int]
    read: Callable[[Box], Mask]
    pixels: npt.NDArray[np.int64]  # [256]

    def turned(self, orientation: int) -> "_ImageMask":
        def read(box: Box) -> Mask:
            whole = upright(self.read((0, 0, *self.size)), orientation)
            return whole[box[1] : box[3], box[0] : box[2]].copy()

        return _ImageMask(self.size[::-1] if orientation > 4 else self.size, read, self.pixels)


def _lie_alike(one: Georeference, other: Georeference, width: int, height: int) -> bool:
    if one.matrix is None or other.matrix is None:
        return True
    corners = np.array([(0, 0), (width, 0), (0, height)])
    return bool(np.abs(other.on_map(one.on_map(corners), backwards=True) - corners).max() <= 1)


def _from_masks(
    rasters: list[LabelRaster], photos: list[Photo], decoding: DecodeOptions, unmarked: int | None
) -> tuple[list[_ImageMask], dict[int, str]]:
    @lru_cache(1)
    def opened(row: int) -> MaskFile:
        raster = rasters[row]
        photo = photos[row]
        if raster.covers_a_map and photo.place and photo.size:
            return MaskUnderScene(raster.path, decoding, photo.place, photo.size)
        return MaskFile(raster.path, decoding, raster.page)

    files = []
    sizes = []
    for row, photo in enumerate(photos):
        file = opened(row)
        if file.place and photo.place and not _lie_alike(file.place, photo.place, file.width, file.height):
            raise UserError(
                f"The mask {file.path} lies elsewhere on the map than its image. Align it to that."
            )
        files.append(MaskHistogram.of(file))
        sizes.append((file.width, file.height))
    coding = coding_of(files, rasters[0].path.parent, unmarked)

    def read(row: int, box: Box) -> Mask:
        return as_classes(opened(row).read(box), coding.tables[row])

    masks = []
    for row, (histogram, table) in enumerate(zip(files, coding.tables, strict=True)):
        classes = [table[each] for each in histogram.pixels]
        pixels = np.bincount(classes, list(histogram.pixels.values()), UNMARKED + 1)
        masks.append(_ImageMask(sizes[row], partial(read, row), pixels.astype(np.int64)))
    return masks, coding.names


def _drawn(drawings: list[Drawing], numbers: dict[str, int], unmarked: int | None) -> list[_ImageMask]:
    table = {number: UNMARKED if number == unmarked else number for number in range(UNMARKED)}
    if unmarked == 0 and 0 in numbers.values():  # what is drawn as background is still that
        table[free := max(set(table) - set(numbers.values()))] = 0
        numbers = {name: number or free for name, number in numbers.items()}

    def read(drawing: Drawing, box: Box) -> Mask:
        return as_classes(drawing.read(box, numbers), table)

    masks = []
    for drawing in drawings:
        size = drawing.width, drawing.height
        counts = (np.bincount(read(drawing, box).ravel(), minlength=UNMARKED + 1) for box in blocks_of(*size))
        masks.append(_ImageMask(size, partial(read, drawing), sum(counts, np.zeros(UNMARKED + 1, np.int64))))
    return masks


def _contrast(values: Values, inside: Values, is_free: Values) -> float:
    """Between a mark and the free pixels beside it, in their standard deviations."""
    from scipy import ndimage

    outside = values[ndimage.maximum_filter(inside, 2 * _BESIDE + 1) & is_free & ~inside].astype(np.float32)
    if not len(outside) or not inside.any():
        return math.inf
    return float((np.abs(values[inside].mean(0) - outside.mean(0)) / (outside.std(0) + 1e-6)).max())


def _are_samples(drawings: list[Drawing], labels: Container[str], scene: Callable[[int], Scene]) -> bool:
    """Whether the outlines of one of these classes follow no edge, and so lie within a larger area of it."""
    contrasts: dict[str, list[float]] = defaultdict(list)
    for row, drawing in enumerate(drawings):
        for outline, bounds in zip(drawing.outlines, drawing.bounds, strict=True):
            if outline.label not in labels or len(contrasts[outline.label]) >= _SHAPES_LOOKED_AT:
                continue
            start = (bounds[:2] - _BESIDE).clip(min=0)
            end = np.minimum(bounds[2:] + _BESIDE + 1, start + _SIDE_LOOKED_AT)
            left, top, right, bottom = map(int, (*start, *end.clip(max=(drawing.width, drawing.height))))
            box = left, top, right, bottom
            with reading("", DecodeIssues()):
                inside = replace(drawing, outlines=[outline]).read(box, {outline.label: 1}) > 0
                is_free = drawing.read(box, defaultdict(lambda: 1)) == 0
                contrasts[outline.label].append(_contrast(scene(row).read(box, 1).values, inside, is_free))
    return any(each and np.median(each) < _SAMPLE_CONTRAST for each in contrasts.values())


def _from_outlines(
    marks: list[Marks],
    photos: list[Photo],
    scene: Callable[[int], Scene],
    decoding: DecodeOptions,
    unmarked: int | None,
) -> tuple[list[_ImageMask], dict[int, str]]:
    drawings, numbers = drawings_of(marks, photos, decoding)
    framed = [(each, own) for each, own in zip(drawings, marks, strict=True) if each.regions]
    if framed and is_marks_file(str(framed[0][1].file)):  # its regions are the only tiles that were shown
        numbers = {"ignore": UNMARKED, BACKGROUND: 0} | numbers
        for drawing, _ in framed:
            drawing.unmark_all_but_regions()
    elif framed:
        log.info("Passed over QuPath's regions, which frame a place and are no class.")
    masks = _drawn(drawings, numbers, unmarked)
    totals = np.sum([each.pixels for each in masks], axis=0)
    # People sample a map's classes. Elsewhere, only a sample of the background shows that they did.
    are_maps = all(photo.place for photo in photos)
    telling = {name for name, number in numbers.items() if number == 0 or (are_maps and number != UNMARKED)}
    is_sparse = len({*numbers.values()} - {UNMARKED}) > 1 and totals[1:].sum() < _MOST_SAMPLED * totals.sum()
    if unmarked is None and telling and is_sparse and _are_samples(drawings, telling, scene):
        log.info(
            "The outlines are samples of their classes, so the rest is left unmarked. If it is background, "
            "give --unmarked 255."
        )
        masks = _drawn(drawings, numbers, 0)
    elif unmarked != 0 and (bare := sum(not each.pixels[1:].any() for each in masks)):
        log.info(f"{counted(bare, 'image has', 'images have')} no outline, and so show only background.")
    return masks, {number: name for name, number in numbers.items()} | {0: BACKGROUND}


def _fitted(masks: list[_ImageMask], photos: list[Photo], marks: list[Marks]) -> list[_ImageMask]:
    """Some tools ignore a photo's orientation. One mask that fits only so tells that of the whole set."""
    is_as_stored = any(
        photo.fits_only_as_stored(each.size) for each, photo in zip(masks, photos, strict=True)
    )
    if is_as_stored:
        log.info("The masks fit the photos as those are stored, so they are turned upright with them.")
    fitted = []
    for each, photo, own in zip(masks, photos, marks, strict=True):
        turned = each.turned(photo.orientation)
        is_turned = is_as_stored and photo.orientation != 1 and turned.size == photo.size
        fitted.append(turned if is_turned else each)
        photo.check_size(fitted[-1].size, own.file)
    return fitted


def annotation_files(images: ImageSet) -> list[Path]:
    assert images.masks is not None
    return sorted({path for marks in images.masks for path in marks.files})


@dataclass(frozen=True)
class MaskSet:
    images: ImageSet
    masks: list[_ImageMask]
    all_names: Mapping[int, str]
    decoding: DecodeOptions
    may_be_scribbles: bool
    are_maps: bool

    @classmethod
    def checked(
        cls, sets: Sequence[ImageSet], decoding: DecodeOptions, unmarked: int | None = None
    ) -> list["MaskSet"]:
        """Reads every file once, so that a mistake shows before the slow work. Classes are shared."""
        rows = [(images, row) for images in sets for row in range(len(images))]
        photos = [photo_of(images, row, decoding) for images, row in rows]
        marks = [images.masks[row] if images.masks else Marks() for images, row in rows]
        rasters = [each.mask for each in marks if each.mask]
        if len(rasters) == len(marks):
            masks, names = _from_masks(rasters, photos, decoding, unmarked)
        elif rasters:
            raise UserError(
                f"Some images have masks, such as {rasters[0].path}, and others outlines. Give one kind."
            )
        else:
            scene = lru_cache(1)(lambda row: open_scene(*rows[row], decoding))
            masks, names = _from_outlines(marks, photos, scene, decoding, unmarked)
        are_maps = all(photo.place for photo in photos)
        left = iter(_fitted(masks, photos, marks))
        return [
            cls(each, [next(left) for _ in range(len(each))], names, decoding, unmarked is None, are_maps)
            for each in sets
        ]

    def at_full_size(self, side: int) -> "MaskSet":
        """Maps that are much larger than `side` are cut into such tiles, since all their pixels count."""
        if self.decoding.tiling.size is not None or not self.are_maps:
            return self
        if max(math.prod(each.size) for each in self.masks) <= (LIKE_SIDES * side) ** 2:
            return self
        return replace(self, decoding=replace(self.decoding, tiling=Tiling(side)))

    def take(self, rows: Indices) -> "MaskSet":
        return replace(self, images=self.images.take(rows), masks=[self.masks[row] for row in rows])

    @cached_property
    def pixels(self) -> npt.NDArray[np.int64]:
        """[images, 256]: of each class, and last the unmarked."""
        return np.stack([each.pixels for each in self.masks])

    @cached_property
    def tiles(self) -> ImageSet:
        """The images themselves, if they are not to be cut."""
        return into_tiles(self.images, for_stitching(self.decoding), keeps_small=True)

    @cached_property
    def classes(self) -> list[int]:
        return np.flatnonzero(self.pixels.sum(0)[:UNMARKED]).tolist()

    @cached_property
    def names(self) -> dict[int, str]:
        names = {each: self.all_names.get(each, str(each)) for each in self.classes}
        if is_background(names.get(0, "")):
            names[0] = BACKGROUND
        repeated = {name for name in names.values() if [*names.values()].count(name) > 1}
        return {each: f"{name} {each}" if name in repeated else name for each, name in names.items()}

    def mask(self, row: int, box: Box | None = None) -> Mask:
        return self.masks[row].read(box or (0, 0, *self.masks[row].size))

    def smallest_objects(self, parts: Sequence[tuple[int, Box]]) -> dict[int, float]:
        """Each class's smallest connected area in these parts of images, as a share of its part.

        An area counts only if it is whole: not cut by the part's edge, nor by what is unmarked.
        """
        from scipy import ndimage

        found: dict[int, float] = {}
        for row, box in parts:
            mask = np.pad(self.mask(row, box), 1, constant_values=UNMARKED)
            is_cut = ndimage.maximum_filter(mask == UNMARKED, 3)
            for number in filter(self.pixels[row].item, filter(None, self.classes)):
                areas, _ = ndimage.label(mask == number, np.ones((3, 3)))
                sizes = np.delete(np.bincount(areas.ravel()), np.append(np.unique(areas[is_cut]), 0))
                if len(sizes):
                    found[number] = min(found.get(number, 1), float(sizes.min() / mask[1:-1, 1:-1].size))
        return found

    def check_as_examples(self) -> None:
        classes = self.classes
        totals = self.pixels.sum(0)
        where = os.path.commonpath([path.absolute() for path in annotation_files(self.images)] or [Path()])
        if len(classes) < 2:
            raise UserError(
                f"{os.path.relpath(where)} marks fewer than two classes on its images, so there is "
                "nothing to tell apart. Do the outlines lie within the images? Is a class tagged as nodata?"
            )
        if self.may_be_scribbles and self._are_scribbles():
            raise UserError(
                "The masks look like scribbles, where 0 is what was not marked. If so, give --unmarked 0. "
                "If 0 is a class, give --unmarked 255. For dino train, save what was not marked as 255."
            )
        shares = {each: f"{100 * totals[each] / totals.sum():.3g}%" for each in [*classes, UNMARKED]}
        named = [f"{numbered_name(each, name)} {shares[each]}" for each, name in self.names.items()]
        rest = f" Unmarked: {shares[UNMARKED]}." if totals[UNMARKED] else ""
        log.info(f"Classes in the examples: {', '.join(named)}.{rest}")
        gaps = sorted(set(range(classes[0], classes[-1])) - set(classes))
        if 0 < len(gaps) < len(classes):  # many gaps are only a sparse numbering
            log.warning(f"No example has a pixel of class {abbreviate(gaps)}, so it is never predicted.")

    def _are_scribbles(self) -> bool:
        """Few pixels are marked, with several classes in an image, and the marks follow no edge in it."""
        totals = self.pixels.sum(0)
        marked = self.pixels[:, 1:UNMARKED] > 0
        several = np.flatnonzero(marked.sum(1) > 1)
        if totals[0] < (1 - _MOST_MARKED) * totals.sum() or 2 * len(several) < max(marked.any(1).sum(), 1):
            return False
        contrasts: dict[int, list[float]] = {}
        for row in several[:_FILES_LOOKED_AT].tolist():
            with reading("", DecodeIssues()):
                for number, contrast in self._contrasts(row).items():
                    contrasts.setdefault(number, []).append(contrast)
        common = [each for each in contrasts.values() if 2 * len(each) >= max(map(len, contrasts.values()))]
        return any(np.median(each) < _UNSEEN for each in common)

    def _contrasts(self, row: int) -> dict[int, float]:
        """Between each class and the 0s beside it, in the first part of the image that has marks."""
        boxes = blocks_of(*self.masks[row].size, _SIDE_LOOKED_AT)
        box = next(box for box in boxes if (self.mask(row, box) % UNMARKED).any())
        mask = self.mask(row, box)
        values = open_scene(self.images, row, self.decoding).read(box, 1).values
        numbers = {*np.unique(mask).tolist()} - {0, UNMARKED}
        return {number: _contrast(values, mask == number, mask == 0) for number in numbers}


def numbered_name(number: int, name: str) -> str:
    return f"class {number}" if name == str(number) else f"{name} ({number})"
