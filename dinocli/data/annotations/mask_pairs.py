"""Pairing pictures of labels with their images, as tools lay them out in folders."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from dinocli.data.annotations.mask_files import is_on_a_map, marked_pages
from dinocli.data.annotations.matching import MOST_WITHOUT_MARKS, Matched, Tree, split_among
from dinocli.data.annotations.records import Annotation, Canvas, LabelRaster, Marks
from dinocli.data.image_set import ImageSetBuilder
from dinocli.data.names import (
    Folder,
    annotations_by_image,
    is_image,
    masks_among,
    role_of,
    stems_of_an_image,
)
from dinocli.data.stacks import with_frames
from dinocli.errors import UserError, counted, log
from dinocli.files import read_text

_IMAGES = "images"
_BESIDE_IMAGES = ("masks", "labels", "annotations")


@dataclass
class Paired:
    masks: dict[Path, list[tuple[str | None, LabelRaster]]] = field(default_factory=dict)  # with the classes
    splits: dict[Path, str] = field(default_factory=dict)  # where a list gives them
    lacking: list[Path] = field(default_factory=list)  # images that must have a mask
    spare: list[Path] = field(default_factory=list)  # masks without an image

    def add(self, images: list[Path], masks: list[Path]) -> None:
        """Pair the files of two folders by stem."""
        _refuse_one_stem(images)
        named = annotations_by_image((image.name for image in images), (mask.name for mask in masks))
        by_name = {mask.name: mask for mask in masks}
        for image in images:
            own = [by_name[name] for name in named[image.name]]
            _refuse_one_stem(own, are_alike=True)
            if own:
                self.masks[image] = [(None, LabelRaster(own[0]))]
            else:
                self.lacking.append(image)
        used = {name for names in named.values() for name in names}
        self.spare += [mask for mask in masks if mask.name not in used]

    def add_classes(self, images: Path, masks: Path) -> None:
        """Pair what is left with a file for each class: NAME_CLASS.png, or CLASS/NAME.png."""
        lacking = {
            (each.parent.relative_to(images).parts, stem): each
            for each in self.lacking
            if each.is_relative_to(images)
            for stem in stems_of_an_image(each.name)
        }
        found: dict[Path, list[tuple[str | None, LabelRaster]]] = defaultdict(list)
        for mask in (each for each in self.spare if each.is_relative_to(masks)):
            for key, name in _ways_to_name_a_class(mask.parent.relative_to(masks).parts, mask.name):
                if key in lacking:
                    found[lacking[key]].append((name, LabelRaster(mask)))
                    break
        if len({name for own in found.values() for name, _ in own}) == 1:  # it is only the files' ending
            found = {image: [(None, own[0][1])] for image, own in found.items()}
        self._take(found)

    def add_map(self) -> None:
        """One raster of labels may cover all the scenes."""
        if not self.masks and len(self.spare) == 1 and is_on_a_map(self.spare[0]):
            raster = LabelRaster(self.spare[0], covers_a_map=True)
            self._take({image: [(None, raster)] for image in self.lacking if is_on_a_map(image)})

    def _take(self, found: dict[Path, list[tuple[str | None, LabelRaster]]]) -> None:
        used = {raster.path for own in found.values() for _, raster in own}
        self.masks |= found
        self.lacking = [each for each in self.lacking if each not in found]
        self.spare = [each for each in self.spare if each not in used]

    def matched(self) -> Matched:
        found = Matched()
        for image, own in self.masks.items():
            file = own[0][1].path
            if own[0][0] is None and (pages := _slices_of(image, file)):
                for page in pages:
                    found.add(
                        (image, page),
                        Marks(file, (Annotation(Canvas(), None, LabelRaster(file, page=page)),)),
                    )
            else:
                found.add((image, None), Marks(file, tuple(Annotation(Canvas(), *each) for each in own)))
        return found


def _ways_to_name_a_class(folder: Folder, name: str) -> Iterator[tuple[tuple[Folder, str], str]]:
    """The image's folder and stem, and the class. An ending of digits counts objects, and is no class."""
    stem = stems_of_an_image(name)[0]
    for at in range(len(folder)):
        yield (folder[:at] + folder[at + 1 :], stem), folder[at]
        yield (folder[:at] + folder[at + 1 :], re.sub(r"[-_. ][^-_. ]+$", "", stem)), folder[at]
    for gap in reversed(list(re.finditer(r"[-_. ](?=.*[^\W\d])", stem))):
        yield (folder, stem[: gap.start()]), stem[gap.end() :]


def _slices_of(image: Path, mask: Path) -> list[int]:
    """The slices that a stack of labels annotates. None for a mask of one page."""
    is_marked = marked_pages(mask)
    if len(is_marked) < 2:
        return []
    (listed := ImageSetBuilder()).add(str(image))
    if (slices := len(with_frames(listed.build(), silent=True))) != len(is_marked):
        raise UserError(
            f"The mask {mask} has several pages ({len(is_marked):,}), and {image} has "
            f"{counted(slices, 'slice')}. Save one page for each, with each class's number."
        )
    marked = [page for page, has_marks in enumerate(is_marked) if has_marks]
    if not 0 < MOST_WITHOUT_MARKS * len(marked) < slices - len(marked):
        return list(range(slices))
    log.info(f"Left out the {slices - len(marked):,} empty slices of {mask}, as not annotated yet.")
    return marked


def _refuse_one_stem(paths: list[Path], are_alike: bool = False) -> None:
    found: dict[str, Path] = {}
    for path in paths:
        if (other := found.setdefault("" if are_alike else path.stem, path)) != path:
            raise UserError(f"{other} and {path} have one stem, and masks are matched by it. Rename one.")


def _below(tree: Tree, top: Folder) -> dict[Folder, list[Path]]:
    """The pictures in and below a folder, by their folders from there."""
    found = {
        folder[len(top) :]: [tree.root.joinpath(*folder, name) for name in names if is_image(name)]
        for folder, names in tree.folders.items()
        if folder[: len(top)] == top
    }
    return {folder: paths for folder, paths in found.items() if paths}


def _add_mirrored(found: Paired, tree: Tree, part: Folder, names: Collection[str]) -> bool:
    """`images/` beside `masks/`, each with the same folders within."""
    lower = {name.lower(): name for name in names}
    for name in (lower[each] for each in _BESIDE_IMAGES if each in lower and _IMAGES in lower):
        if masks := _below(tree, (*part, name)):
            images = _below(tree, (*part, lower[_IMAGES]))
            splits = {split_among(folder) for folder in masks}
            for folder in dict.fromkeys([*images, *masks]):
                # A held-out split often comes without its masks.
                if split_among(folder) in splits or splits == {None}:
                    found.add(images.get(folder, []), masks.get(folder, []))
            found.add_classes(tree.root.joinpath(*part, lower[_IMAGES]), tree.root.joinpath(*part, name))
            return True
    return False


def _add_voc(found: Paired, tree: Tree, part: Folder) -> bool:
    """Pascal VOC has many images without a mask, and lists its splits."""
    masks = _below(tree, (*part, "SegmentationClassPNG")) or _below(tree, (*part, "SegmentationClass"))
    images = _below(tree, (*part, "JPEGImages")) if masks else {}
    lists = tree.root.joinpath(*part, "ImageSets/Segmentation").glob("*.txt")
    splits = {
        stem.strip(): path.stem
        for path in lists
        if role_of(path.stem)
        for stem in read_text(path).splitlines()
    }
    own = Paired()
    for folder in masks if images else ():
        own.add(images.get(folder, []), masks[folder])
    found.masks |= own.masks
    found.spare += own.spare
    found.splits |= {image: splits[image.stem] for image in own.masks if image.stem in splits}
    return bool(images)


def paired_masks(tree: Tree) -> Paired:
    """Only at the top and within splits. Masks within the folders of classes do not undo those classes."""
    found = Paired()
    subfolders: dict[Folder, set[str]] = {(): set()}
    for folder in () if tree.only else tree.folders:
        for depth in range(len(folder) + 1):
            subfolders.setdefault(folder[:depth], set()).update(folder[depth : depth + 1])
    for part, names in () if tree.only else subfolders.items():
        if not all(name.lower() == _IMAGES or split_among([name]) for name in part):
            continue
        if _add_mirrored(found, tree, part, names) or _add_voc(found, tree, part):
            continue
        own = list(filter(is_image, tree.folders.get(part, ())))
        if masks := sorted(masks_among(own)[0]):  # NAME_mask.png beside NAME.jpg
            found.add(tree.pictures(part), [tree.root.joinpath(*part, name) for name in masks])
    found.add_map()
    return found
