"""Sets that are labelled by masks: `images/` beside `masks/`, alone or in the folder of each split."""

import os
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import numpy.typing as npt
from PIL import Image

from dinocli.data.decode.decoding import DecodeIssues, open_scene, reading
from dinocli.data.image_set import Column, ImageSet, ImageSetBuilder, Indices
from dinocli.data.names import TRAIN, is_clutter, is_image, query_role, role_of, rows_of
from dinocli.data.tiles import for_stitching, into_tiles
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.options import DecodeOptions

UNMARKED = 255  # as in Pascal VOC, unless a set has only 0 and 255
Mask = npt.NDArray[np.uint8]


def read_mask(path: Path) -> Mask:
    """A palette's indices, or the grey values."""
    try:
        with Image.open(path) as picture:
            form, mode, values = picture.format, picture.mode, np.array(picture)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the mask {path}: {error}") from error
    if form == "JPEG":
        raise UserError(f"The mask {path} is a JPEG, whose compression invents classes. Save it as a PNG.")
    if values.ndim == 3:
        colours = values[..., : 1 if mode == "LA" else 3]
        if np.ptp(colours, axis=2).any() or (mode.endswith("A") and values[..., -1].min() < 255):
            raise UserError(
                f"The mask {path} has colours or transparency. Save it with a palette, or with each class's "
                "number as its grey value."
            )
        values = values[..., 0]
    if values.dtype.kind == "f" or values.min() < 0 or values.max() > UNMARKED:
        raise UserError(f"The mask {path} must hold whole numbers from 0 to {UNMARKED}.")
    return np.asarray(values != 0 if mode == "1" else values, np.uint8)


IMAGES, MASKS = "images", "masks"


def _has_pair(folder: Path) -> bool:
    return (folder / IMAGES).is_dir() and (folder / MASKS).is_dir()


def _parts(source: str) -> dict[Path, str | None]:
    """Each folder that holds a pair, with its split."""
    root = Path(source)
    if _has_pair(root):
        return {root: None}
    below = sorted(root.iterdir()) if root.is_dir() else []
    return {each: each.name.lower() for each in below if role_of(each.name) and _has_pair(each)}


def is_mask_set(source: str) -> bool:
    return bool(_parts(source))


def _pictures_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if is_image(path.name) and not is_clutter(path.name))


def _by_stem(paths: list[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in paths:
        if (other := found.setdefault(path.stem.removesuffix("_mask"), path)) != path:
            raise UserError(f"{other} and {path} have one stem, and masks are matched by it. Rename one.")
    return found


def with_masks(images: ImageSet) -> ImageSet:
    """The set with its column of masks, which are matched by stem."""
    listed = lru_cache(lambda folder: _by_stem(_pictures_in(folder / MASKS)))
    paths = [Path(path) for path in images.paths()]
    masks = [listed(path.parent.parent).get(path.stem) for path in paths]
    if missing := [str(path) for path, mask in zip(paths, masks, strict=True) if mask is None]:
        raise UserError(
            f"There is no mask for {counted(len(missing), 'image')} ({abbreviate(missing)}). Give each a "
            f"PNG of the same stem in {MASKS}/, all 0 if nothing is marked, or move the image away."
        )
    return replace(images, masks=Column.of(map(str, masks)))


def _mask_files(images: ImageSet) -> list[Path]:
    assert images.masks is not None
    return [Path(images.masks.names[code]) for code in images.masks.codes]


def find_mask_set(source: str) -> ImageSet:
    """The images, with their splits and masks."""
    found = ImageSetBuilder()
    for folder, split in _parts(source).items():
        images, masks = (_by_stem(_pictures_in(folder / name)) for name in (IMAGES, MASKS))
        if not images or any(
            each.is_dir() and not is_clutter(each.name) for each in (folder / IMAGES).iterdir()
        ):
            raise UserError(f"{folder / IMAGES} must hold images, and no folders.")
        if spare := [str(masks[stem]) for stem in masks if stem not in images]:
            log.warning(f"Left out {counted(len(spare), 'mask')} without an image ({abbreviate(spare)}).")
        for path in images.values():
            found.add(os.fspath(path), split=split)
    return with_masks(found.build())


_MOST_VALUES_BESIDE_255 = 64  # a guess; more are the soft edges of a black and white mask


@dataclass(frozen=True)
class MaskSet:
    """A set whose masks have been read once: its classes, and the pixels of each."""

    images: ImageSet
    pixels: npt.NDArray[np.int64]  # [images, 256]: of each class, and last the unmarked
    is_binary: bool  # so that 255 is class 1
    decoding: DecodeOptions

    @classmethod
    def checked(cls, images: ImageSet, decoding: DecodeOptions) -> "MaskSet":
        """Reads every file once, so that a mistake shows before the slow work."""
        files, pixels = _mask_files(images), np.zeros((len(images), UNMARKED + 1), np.int64)
        for row, file in enumerate(files):
            mask, size = read_mask(file), None
            with reading("", DecodeIssues()):  # a bad image is named when it is used
                scene = open_scene(images, row, decoding)
                size = scene.height, scene.width
            if size and mask.shape != size:
                raise UserError(
                    f"The mask {file} is {mask.shape[1]} × {mask.shape[0]} pixels, and {images.path(row)} is "
                    f"{size[1]} × {size[0]} when upright. They must be the same."
                )
            pixels[row] = np.bincount(mask.ravel(), minlength=UNMARKED + 1)
        used = np.flatnonzero(pixels.sum(0))
        if used[-1] == UNMARKED and len(used) > _MOST_VALUES_BESIDE_255 and used[-2] > UNMARKED - 32:
            raise UserError(
                f"The masks in {files[0].parent} have {len(used)} grey values, as soft edges do. Make each "
                "pixel 0 or 255, or its class's number."
            )
        if is_binary := set(used) <= {0, UNMARKED}:
            pixels[:, [1, UNMARKED]] = pixels[:, [UNMARKED, 1]]
        return cls(images, pixels, is_binary, decoding)

    def take(self, rows: Indices) -> "MaskSet":
        return replace(self, images=self.images.take(rows), pixels=self.pixels[rows])

    @cached_property
    def files(self) -> list[Path]:
        return _mask_files(self.images)

    @cached_property
    def tiles(self) -> ImageSet:
        """The images themselves, if they are not to be cut."""
        return into_tiles(self.images, for_stitching(self.decoding), keeps_small=True)

    @property
    def classes(self) -> list[int]:
        return np.flatnonzero(self.pixels.sum(0)[:UNMARKED]).tolist()

    def mask(self, row: int) -> Mask:
        mask = read_mask(self.files[row])
        return mask // UNMARKED if self.is_binary else mask

    def check_as_examples(self) -> None:
        classes, folder = self.classes, self.files[0].parent
        if len(classes) < 2:
            raise UserError(
                f"The masks in {folder} mark fewer than two classes, so there is nothing to tell apart."
            )
        gaps = sorted(set(range(classes[0], classes[-1])) - set(classes))
        if 0 < len(gaps) < len(classes):  # many gaps are only a sparse numbering
            log.warning(
                f"No mask in {folder} has a pixel of class {abbreviate(gaps)}, so it is never predicted."
            )


def one_side(images: ImageSet, as_queries: bool) -> ImageSet:
    return images.take(sides_of(images)[as_queries])


def sides_of(images: ImageSet) -> tuple[Indices, Indices]:
    """The rows of the examples and of the queries. Without both splits, each is all of them."""
    train, held_out = rows_of(images.splits, TRAIN), query_role(images.splits)
    if held_out and len(train):
        return train, rows_of(images.splits, held_out)
    return np.arange(len(images)), np.arange(len(images))
