"""Finding the images of a set with masks or outlines, and each one's annotation, as tools lay them out."""

import os
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np

from dinocli.data.annotations.outlines import COCO, GEOJSON, LABELME, kind_of, read_coco
from dinocli.data.image_set import Column, ImageSet, ImageSetBuilder, Indices
from dinocli.data.names import (
    TIFF_EXTENSIONS,
    TRAIN,
    annotations_by_image,
    extension,
    is_clutter,
    is_image,
    masks_among,
    original_of,
    query_role,
    role_of,
    rows_of,
    with_recordings,
)
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.files import read_text

IMAGES = "images"
MASKS = "masks"
_LABELS = "labels"
_BESIDE_IMAGES = (MASKS, _LABELS, "annotations")
_JSON = ("json", "geojson")
_YOLO_LINE = re.compile(r"\s*($|[0-9]+([ \t]+[-+.0-9e]+){4})")
_MOST_JSON_TRIED = 8
_MOST_WITHOUT_A_FILE = 3  # for each image with one. More are likelier to be unfinished than empty.


@dataclass
class _Found:
    pairs: list[tuple[Path, Path | None, str | None]] = field(
        default_factory=list
    )  # image, annotation, split
    lacking: list[Path] = field(default_factory=list)  # images that must have a mask
    spare: list[str] = field(default_factory=list)  # annotations without an image

    def add(self, images: list[Path], files: list[Path], split: str | None, is_needed: bool) -> None:
        """Pairs them by stem. If a file is not needed, an image without one has no outline."""
        _refuse_one_stem(images)
        named = annotations_by_image((image.name for image in images), (file.name for file in files))
        by_name = {file.name: file for file in files}
        used = set()
        for image in images:
            own = [by_name[name] for name in named[image.name]]
            if len(own) > 1:
                raise UserError(
                    f"{own[0]} and {own[1]} have one stem, and masks are matched by it. Rename one."
                )
            file = own[0] if own else None
            used.add(file)
            if file or not is_needed:
                self.pairs.append((image, file, split))
            else:
                self.lacking.append(image)
        self.spare += [str(file) for file in files if file not in used]

    def __bool__(self) -> bool:
        return bool(self.pairs or self.lacking or self.spare)


def _entries(folder: Path) -> list[Path]:
    names = os.listdir(folder) if folder.is_dir() and os.access(folder, os.R_OK) else []
    return [folder / name for name in sorted(names) if not is_clutter(name)]


def _pictures(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if is_image(path.name)]


def _files(folder: Path, *kinds: str) -> list[Path]:
    return [path for path in _entries(folder) if extension(path.name) in kinds and path.is_file()]


def _folder(root: Path, name: str) -> Path:
    return next((each for each in (root / name, root / name.title()) if each.is_dir()), root / name)


def _refuse_one_stem(images: list[Path]) -> None:
    found: dict[str, Path] = {}
    for path in images:
        if (other := found.setdefault(path.stem, path)) != path:
            raise UserError(f"{other} and {path} have one stem, and masks are matched by it. Rename one.")


def _split(name: str) -> str:
    """Without COCO's year."""
    return name.lower().rstrip("0123456789")


def _splits_in(folder: Path) -> list[Path]:
    return [each for each in _entries(folder) if role_of(_split(each.name)) and each.is_dir()]


def _kind(path: Path) -> str | None:
    """Any JSON may lie in a folder. One that cannot be read is named only if it is needed."""
    try:
        return kind_of(path)
    except UserError:
        return None


def _add_coco(found: _Found, path: Path, split: str | None) -> None:
    coco = read_coco(path)
    part = path.stem.rpartition("_")[2]
    split = split or (_split(part) if role_of(_split(part)) else None)
    start = Path(os.path.abspath(path.parent))
    for image in coco.images:
        found.pairs.append((Path(os.path.normpath(path.parent / os.path.relpath(image, start))), path, split))
    found.spare += coco.missing


def _add_outlines(found: _Found, images: list[Path], files: list[Path], split: str | None) -> bool:
    """From JSON files: one for each image, or one map layer for all."""
    named = annotations_by_image((image.name for image in images), (file.name for file in files))
    wanted = set(chain.from_iterable(named.values()))
    own = [file for file in files if file.name in wanted]
    if any(_kind(file) in (LABELME, GEOJSON) for file in own[:_MOST_JSON_TRIED]):
        found.add(images, own, split, is_needed=False)
        return True
    for file in own[:1]:
        kind_of(file)  # raises if that is because it cannot be read
    scenes = [image for image in images if extension(image.name) in TIFF_EXTENSIONS]
    layers = [file for file in files[:_MOST_JSON_TRIED] if scenes and _kind(file) == GEOJSON]
    if len(layers) > 1:
        raise UserError(f"{abbreviate(layers)} are named after no image. Give one of them as the examples.")
    found.pairs += [(scene, layer, split) for layer in layers for scene in scenes]
    return bool(layers)


def _is_within(folder: Path, name: str) -> bool:
    return name in map(str.lower, folder.parts[-2:])


def _add_folder(found: _Found, folder: Path, others: list[Path], split: str | None) -> None:
    """The images in `folder`, whose annotations are among them or in one of `others`."""
    images = _pictures(folder)
    for other in others if images else ():
        texts = [path for path in _files(other, "txt") if path.name != "classes.txt"]
        if texts and _is_within(other, _LABELS) and _YOLO_LINE.match(read_text(texts[0])):
            return found.add(images, texts, split, is_needed=False)
        if _is_within(folder, IMAGES) and (masks := _pictures(other)):
            return found.add(images, masks, split, is_needed=True)
    mask_names, by_products = masks_among([image.name for image in images])
    if mask_names:
        rest = [each for each in images if each.name not in mask_names and each.name not in by_products]
        return found.add(rest, [each for each in images if each.name in mask_names], split, is_needed=True)
    for other in [*others, folder, *([folder.parent] if folder.name == IMAGES else [])] if images else ():
        if _add_outlines(found, images, _files(other, *_JSON), split):
            break
    return None


def _add_voc(found: _Found, root: Path) -> None:
    """Pascal VOC has many images without a mask, and lists its splits."""
    masks = _pictures(root / "SegmentationClassPNG") or _pictures(root / "SegmentationClass")
    lists = [path for path in _files(root / "ImageSets/Segmentation", "txt") if role_of(path.stem)]
    splits = {stem.strip(): path.stem for path in lists for stem in read_text(path).splitlines()}
    own = _Found()
    own.add(_pictures(root / "JPEGImages") if masks else [], masks, None, is_needed=True)
    found.pairs += [(image, mask, splits.get(image.stem)) for image, mask, _ in own.pairs]
    found.spare += own.spare


def _add_part(found: _Found, root: Path, split: str | None) -> None:
    own = _Found()
    images = _folder(root, IMAGES)
    others = [_folder(root, name) for name in _BESIDE_IMAGES]
    splits = _splits_in(images)
    if images.is_dir() and others[0].is_dir():
        folders = {each for each in _entries(images) if each.is_dir()}
        if folders - {*splits} or not (splits or _pictures(images)):
            raise UserError(f"{images} must hold images, and no folders but those of splits.")
    _add_folder(own, images, others, split)
    for folder in () if own else splits:
        _add_folder(own, folder, [other / folder.name for other in others], _split(folder.name))
    if not own:
        _add_voc(own, root)
    files = [*_files(root, "json"), *_files(others[-1], "json")]
    files = [path for path in files if not path.name.startswith("person_keypoints")]
    for path in () if own else files[:_MOST_JSON_TRIED]:
        # Boxes alone may lie beside a set of class folders, which is then what is meant.
        if _kind(path) == COCO and (read_coco(path).has_outlines or _pictures(root) or _pictures(images)):
            _add_coco(own, path, split)
    if not own:
        _add_folder(own, root, others, split)
    if not own and others[0].is_dir():
        own.lacking = _pictures(images)
    for name, items in vars(own).items():
        getattr(found, name).extend(items)


def _search(source: str) -> _Found:
    found = _Found()
    root = Path(source)
    if root.is_file() and extension(source) in _JSON:
        if (kind := kind_of(root)) == COCO:
            _add_coco(found, root, None)
        elif kind:
            images = _pictures(root.parent) or _pictures(root.parent / IMAGES)
            if not _add_outlines(found, images, [root], None):
                raise UserError(f"There is no image beside {source} with its stem, and no GeoTIFF.")
            found.pairs = [pair for pair in found.pairs if pair[1]]
        return found
    root = root.parent if root.is_file() and extension(source) in ("yaml", "yml") else root
    _add_part(found, root, None)
    for folder in () if found else _splits_in(root):
        _add_part(found, folder, _split(folder.name))
    return found


def is_mask_set(source: str) -> bool:
    return bool(_search(source))


def find_mask_set(source: str, asked: ImageSet | None = None) -> ImageSet:
    """The images, with their splits and annotations. Those `asked` about are examples only if annotated."""
    found = _search(source)
    if found.lacking:
        raise UserError(
            f"There is no mask for {counted(len(found.lacking), 'image')} ({abbreviate(found.lacking)}). "
            "Give each a PNG of the same stem, all 0 if nothing is marked, or move the image away."
            + (f" These masks match no image: {abbreviate(found.spare)}." if found.spare else "")
        )
    if twice := [image for image, count in Counter(pair[0] for pair in found.pairs).items() if count > 1]:
        raise UserError(f"Several files annotate {abbreviate(twice)}. Give one of them as the examples.")
    if not any(file for _, file, _ in found.pairs):
        raise UserError(f"None of the images that {source} annotates is there ({abbreviate(found.spare)}).")
    if found.spare:
        log.warning(
            f"Left out {counted(len(found.spare), 'annotation')} without an image "
            f"({abbreviate(found.spare)})."
        )
    bare = {image for image, file, _ in found.pairs if file is None}
    queries = {os.path.realpath(path) for path in asked.files()} if asked and bare else set()
    left_out = {image for image in bare if os.path.realpath(image) in queries}
    if len(bare) > _MOST_WITHOUT_A_FILE * (len(found.pairs) - len(bare)):
        left_out = bare
    if left_out:
        log.info(
            f"Left out {counted(len(left_out), 'image')} without a file of outlines, as not annotated yet."
        )
    pairs = [pair for pair in found.pairs if pair[0] not in left_out]
    images = ImageSetBuilder()
    for image, _, split in pairs:
        images.add(os.fspath(image), split=split, group=original_of(image.name))
    return replace(
        with_recordings(images.build(), source), masks=Column.of(str(file or "") for _, file, _ in pairs)
    )


def with_masks(images: ImageSet, source: str) -> ImageSet:
    """A stored list of a set's images, with their annotations again."""
    files = {os.path.realpath(image): str(file or "") for image, file, _ in _search(source).pairs}
    paths = list(map(os.path.realpath, images.paths()))
    if missing := [path for path in paths if path not in files]:
        raise UserError(f"There is no mask for {counted(len(missing), 'image')} ({abbreviate(missing)}).")
    return replace(images, masks=Column.of(files[path] for path in paths))


def one_side(images: ImageSet, as_queries: bool) -> ImageSet:
    return images.take(sides_of(images)[as_queries])


def sides_of(images: ImageSet) -> tuple[Indices, Indices]:
    """The rows of the examples and of the queries. Without both splits, each is all of them."""
    train = rows_of(images.splits, TRAIN)
    held_out = query_role(images.splits)
    if held_out and len(train):
        return train, rows_of(images.splits, held_out)
    return np.arange(len(images)), np.arange(len(images))
