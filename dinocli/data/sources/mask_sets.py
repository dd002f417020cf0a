"""A labelled set for segmentation: `images/` beside `masks/`, alone or in each split's folder."""

import os
from functools import lru_cache
from pathlib import Path

from dinocli.data.sources.file_names import is_clutter, is_image
from dinocli.data.sources.image_set import ImageSet, ImageSetBuilder
from dinocli.data.sources.splits import role_of
from dinocli.errors import UserError, counted, log, some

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


def masks_of(images: ImageSet) -> list[Path]:
    listed = lru_cache(lambda folder: _by_stem(_pictures_in(folder / MASKS)))
    paths = [Path(path) for path in images.paths()]
    masks = [listed(path.parent.parent).get(path.stem) for path in paths]
    if missing := [str(path) for path, mask in zip(paths, masks, strict=True) if mask is None]:
        raise UserError(
            f"There is no mask for {counted(len(missing), 'image')} ({some(missing)}). Give each a PNG of "
            f"the same stem in {MASKS}/, all 0 if nothing is marked, or move the image away."
        )
    return [mask for mask in masks if mask]


def find_mask_set(source: str) -> ImageSet:
    """The images, with their splits and no labels. `masks_of` finds their masks."""
    found = ImageSetBuilder()
    for folder, split in _parts(source).items():
        images, masks = (_by_stem(_pictures_in(folder / name)) for name in (IMAGES, MASKS))
        if not images or any(
            each.is_dir() and not is_clutter(each.name) for each in (folder / IMAGES).iterdir()
        ):
            raise UserError(f"{folder / IMAGES} must hold images, and no folders.")
        if spare := [str(masks[stem]) for stem in masks if stem not in images]:
            log.warning(f"Left out {counted(len(spare), 'mask')} without an image ({some(spare)}).")
        for path in images.values():
            found.add(os.fspath(path), split=split)
    masks_of(built := found.build())
    return built
