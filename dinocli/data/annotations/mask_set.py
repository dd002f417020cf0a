"""A set whose masks or outlines have been read once: its classes, and each image's mask."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from PIL import ExifTags, Image

from dinocli.data.annotations.mask_files import MaskFile, MaskHistogram, blocks_of
from dinocli.data.annotations.mask_values import (
    BACKGROUND,
    UNMARKED,
    Mask,
    as_classes,
    coding_of,
    is_background,
)
from dinocli.data.annotations.outlines import Drawing, read_drawing
from dinocli.data.decode.decoding import DecodeIssues, open_scene, reading
from dinocli.data.decode.raster import upright
from dinocli.data.image_set import Box, Georeference, ImageSet, Indices
from dinocli.data.names import is_image
from dinocli.data.tiles import for_stitching, into_tiles
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.options import DecodeOptions, plain_name

_SPECIAL_NAMES = {BACKGROUND: 0, "ignore": UNMARKED, "ignore*": UNMARKED}  # as `plain_name` spells them
# The limits of the test that tells scribbles from full masks.
_MOST_MARKED = 0.15
_FILES_LOOKED_AT = 8
_SIDE_LOOKED_AT = 1024
_UNSEEN = 0.2  # a mark differs from what is beside it by fewer standard deviations than this


class _Photo(NamedTuple):
    size: tuple[int, int] | None  # width and height when upright; None if it cannot be read
    orientation: int
    place: Georeference | None


def _photo(images: ImageSet, row: int, decoding: DecodeOptions) -> _Photo:
    with reading("", DecodeIssues()):  # a bad image is named when it is used
        scene = open_scene(images, row, decoding)
        orientation = 1
        with suppress(OSError), images.open(row) as file, Image.open(file) as picture:
            orientation = picture.getexif().get(ExifTags.Base.Orientation, 1)
        return _Photo((scene.width, scene.height), orientation, scene.georeference)
    return _Photo(None, 1, None)


class _Annotation(NamedTuple):
    size: tuple[int, int]
    read: Callable[[Box], Mask]
    pixels: npt.NDArray[np.int64]  # [256]

    def turned(self, orientation: int) -> "_Annotation":
        def read(box: Box) -> Mask:
            return upright(self.read((0, 0, *self.size)), orientation)[
                box[1] : box[3], box[0] : box[2]
            ].copy()

        return _Annotation(self.size[::-1] if orientation > 4 else self.size, read, self.pixels)


def _lie_alike(one: Georeference, other: Georeference, width: int, height: int) -> bool:
    if one.matrix is None or other.matrix is None:
        return True
    corners = np.array([(0, 0), (width, 0), (0, height)])
    return bool(np.abs(other.on_map(one.on_map(corners), backwards=True) - corners).max() <= 1)


def _from_masks(
    paths: list[Path], photos: list[_Photo], decoding: DecodeOptions, unmarked: int | None
) -> tuple[list[_Annotation], dict[int, str]]:
    opened = lru_cache(1)(lambda path: MaskFile(path, decoding))
    files = []
    sizes = []
    for path, photo in zip(paths, photos, strict=True):
        file = opened(path)
        if file.place and photo.place and not _lie_alike(file.place, photo.place, file.width, file.height):
            raise UserError(f"The mask {path} lies elsewhere on the map than its image. Align it to that.")
        files.append(MaskHistogram.of(file))
        sizes.append((file.width, file.height))
    coding = coding_of(files, paths[0].parent, unmarked)

    def read(path: Path, table: Mapping[int, int], box: Box) -> Mask:
        return as_classes(opened(path).read(box), table)

    annotations = []
    for path, size, census, table in zip(paths, sizes, files, coding.tables, strict=True):
        pixels = np.bincount(
            [table[each] for each in census.pixels], list(census.pixels.values()), UNMARKED + 1
        )
        annotations.append(_Annotation(size, partial(read, path, table), pixels.astype(np.int64)))
    return annotations, coding.names


def _tidy_names(drawings: Sequence[Drawing]) -> None:
    """Spellings become the commonest. Outlines with no class are one, unless others have a class."""
    spellings = Counter(name for drawing in drawings for name, _ in drawing.shapes)
    usual = {name.strip().casefold(): name.strip() for name, _ in reversed(spellings.most_common())}
    usual[""] = "ignore" if any(usual.keys()) else "object"
    for drawing in drawings:
        drawing.shapes = [(usual[name.strip().casefold()], each) for name, each in drawing.shapes]


def _numbers_for(drawings: Sequence[Drawing]) -> dict[str, int]:
    """The files' own numbers, if they agree and fit a mask. Otherwise the names are numbered in order."""
    names = sorted({name for drawing in drawings for name, _ in drawing.shapes})
    special = {name: _SPECIAL_NAMES[plain_name(name)] for name in names if plain_name(name) in _SPECIAL_NAMES}
    names = [name for name in names if name not in special]
    if len(names) >= UNMARKED:
        raise UserError(f"The outlines have {len(names):,} classes, of at most 254 ({abbreviate(names)}).")
    stated = {pair for drawing in drawings for pair in drawing.numbers.items() if pair[0] in names}
    numbers = {number for _, number in stated if 0 < number < UNMARKED}
    fits = len(stated) == len(dict(stated)) == len(numbers) == len(names)
    return special | (dict(stated) if fits else {name: at for at, name in enumerate(names, 1)})


def _from_outlines(
    paths: list[Path | None], images: list[Path], photos: list[_Photo], unmarked: int | None
) -> tuple[list[_Annotation], dict[int, str]]:
    drawings = [
        read_drawing(path, image, *photo.size, photo.place)
        if path and photo.size
        else Drawing(*photo.size or (1, 1))
        for path, image, photo in zip(paths, images, photos, strict=True)
    ]
    _tidy_names(drawings)
    numbers = _numbers_for(drawings)
    table = {number: UNMARKED if number == unmarked else number for number in range(UNMARKED)}
    if unmarked == 0 and 0 in numbers.values():  # what is drawn as background is still that
        table[free := max(set(table) - set(numbers.values()))] = 0
        numbers = {name: number or free for name, number in numbers.items()}

    def read(drawing: Drawing, box: Box) -> Mask:
        return as_classes(drawing.read(box, numbers), table)

    annotations = []
    for drawing in drawings:
        size = drawing.width, drawing.height
        counts = (np.bincount(read(drawing, box).ravel(), minlength=UNMARKED + 1) for box in blocks_of(*size))
        annotations.append(
            _Annotation(size, partial(read, drawing), sum(counts, np.zeros(UNMARKED + 1, np.int64)))
        )
    if unmarked != 0 and (bare := sum(not each.pixels[1:].any() for each in annotations)):
        log.info(f"{counted(bare, 'image has', 'images have')} no outline, and so show only background.")
    return annotations, {number: name for name, number in numbers.items()} | {0: BACKGROUND}


def _fitted(
    annotations: list[_Annotation], photos: list[_Photo], names: list[tuple[object, object]]
) -> list[_Annotation]:
    """Some tools ignore a photo's orientation. One mask that fits only so tells that of the whole set."""
    is_as_stored = any(
        photo.size and photo.orientation > 4 and each.size == photo.size[::-1] != photo.size
        for each, photo in zip(annotations, photos, strict=True)
    )
    if is_as_stored:
        log.info("The masks fit the photos as those are stored, so they are turned upright with them.")
    fitted = []
    for each, photo, (name, image) in zip(annotations, photos, names, strict=True):
        turned = each.turned(photo.orientation)
        fitted.append(
            turned if is_as_stored and photo.orientation != 1 and turned.size == photo.size else each
        )
        if photo.size and fitted[-1].size != photo.size:
            raise UserError(
                f"The mask in {name} is {each.size[0]} × {each.size[1]} pixels, and {image} is "
                f"{photo.size[0]} × {photo.size[1]}. They must be the same."
            )
    return fitted


def annotation_files(images: ImageSet) -> list[Path]:
    assert images.masks is not None
    return list(map(Path, images.masks.counts()))


@dataclass(frozen=True)
class MaskSet:
    images: ImageSet
    annotations: list[_Annotation]
    all_names: Mapping[int, str]
    decoding: DecodeOptions
    may_be_scribbles: bool

    @classmethod
    def checked(
        cls, sets: Sequence[ImageSet], decoding: DecodeOptions, unmarked: int | None = None
    ) -> list["MaskSet"]:
        """Reads every file once, so that a mistake shows before the slow work. Classes are shared."""
        rows = [(images, row) for images in sets for row in range(len(images))]
        photos = [_photo(images, row, decoding) for images, row in rows]
        files = [Path(name) if images.masks and (name := images.masks[row]) else None for images, row in rows]
        paths = [Path(images.path(row)) for images, row in rows]
        masks = [each for each in files if each and is_image(each.name)]
        if len(masks) == len(files):
            annotations, names = _from_masks(masks, photos, decoding, unmarked)
        elif masks:
            raise UserError(
                f"Some images have masks, such as {masks[0]}, and others outlines. Give one kind."
            )
        else:
            annotations, names = _from_outlines(files, paths, photos, unmarked)
        left = iter(_fitted(annotations, photos, list(zip(files, paths, strict=True))))
        return [
            cls(each, [next(left) for _ in range(len(each))], names, decoding, unmarked is None)
            for each in sets
        ]

    def take(self, rows: Indices) -> "MaskSet":
        return replace(
            self, images=self.images.take(rows), annotations=[self.annotations[row] for row in rows]
        )

    @cached_property
    def pixels(self) -> npt.NDArray[np.int64]:
        """[images, 256]: of each class, and last the unmarked."""
        return np.stack([each.pixels for each in self.annotations])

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
        return self.annotations[row].read(box or (0, 0, *self.annotations[row].size))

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
        from scipy import ndimage

        boxes = blocks_of(*self.annotations[row].size, _SIDE_LOOKED_AT)
        box = next(box for box in boxes if (self.mask(row, box) % UNMARKED).any())
        mask = self.mask(row, box)
        found = {}
        values = open_scene(self.images, row, self.decoding).read(box, 1).values.astype(np.float32)
        for number in {*np.unique(mask).tolist()} - {0, UNMARKED}:
            beside = ndimage.maximum_filter(mask == number, 9) & (mask == 0)
            inside = values[mask == number]
            outside = values[beside]
            found[number] = float((np.abs(inside.mean(0) - outside.mean(0)) / (outside.std(0) + 1e-6)).max())
        return found


def numbered_name(number: int, name: str) -> str:
    return f"class {number}" if name == str(number) else f"{name} ({number})"
