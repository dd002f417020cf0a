"""Finding a set's annotation files, and the image that each of their records is about."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from dinocli.data.annotations.readers import FORMATS, Format, YoloDataset, yaml_files
from dinocli.data.annotations.records import Annotation, Marks, Units
from dinocli.data.annotations.schemas import parsing
from dinocli.data.finding import walk
from dinocli.data.names import (
    TIFF_EXTENSIONS,
    Folder,
    extension,
    is_image,
    masks_among,
    only_says_images,
    role_of,
    stems_of_an_annotation,
    stems_of_an_image,
)
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.files import file_stamp, read_text

_SIDECARS_TRIED = 8  # of a folder's files that are named after images. There may be a million of metadata.
_MAY_ANNOTATE = re.compile("|".join(f"(?:{each.files})$" for each in FORMATS), re.IGNORECASE)
# For each image with marks. If more have none, they are likelier to be unfinished than empty.
MOST_WITHOUT_MARKS = 3
_FEW_FILES = 64
_YAML = ("yaml", "yml")


def split_among(names: Iterable[str]) -> str | None:
    """The first name that is a split's, without COCO's year."""
    return next(filter(role_of, (name.lower().rstrip("0123456789") for name in names)), None)


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name)


class AnnotationFile(NamedTuple):
    path: Path
    format: Format

    def annotations(self) -> tuple[Annotation, ...]:
        # A Shapefile's classes are in another file, so it is read anew each time.
        return _read(self, file_stamp(self.path) if self.format.markers else object())


@lru_cache(4)
def _read(file: AnnotationFile, stamp: object) -> tuple[Annotation, ...]:
    with parsing(file.path):
        return tuple(file.format.read(file.path))


def _format_of(path: Path, formats: Sequence[Format]) -> Format | None:
    fitting = [each for each in formats if re.search(f"(?:{each.files})$", path.name, re.IGNORECASE)]
    if not (fitting and path.is_file()):
        return None
    with parsing(path):
        content = path.read_bytes() if any(each.markers for each in fitting) else b""
    found = (each for each in fitting if all(re.search(marker, content) for marker in each.markers))
    return next(found, None)


def _listed_splits(file: Path, dataset: YoloDataset) -> dict[Path, str]:
    """The folders and images that YOLO's data.yaml puts in each split."""
    found: dict[Path, str] = {}
    for split in ("train", "val", "test"):
        given = getattr(dataset, split)
        for entry in filter(None, [given] if isinstance(given, str) else given):
            # Roboflow writes ../train/images for train/images, and `path` is often another machine's.
            names = entry.removeprefix("../"), entry
            places = (file.parent / base / name for base in (dataset.path, "") for name in names)
            place = next(filter(os.path.exists, places), None)
            if place and place.is_file():
                lines = filter(None, map(str.strip, read_text(place).splitlines()))
                listed = [place.parent / line.removeprefix("data/") for line in lines]
            else:
                listed = [place] if place else []
            for each in listed:
                found.setdefault(Path(os.path.abspath(each)), split)
    return found


class Tree:
    """The files of a set, which is given as a folder, as one annotation file, or as YOLO's data.yaml."""

    def __init__(self, source: str) -> None:
        given = Path(source)
        is_yaml = given.is_file() and extension(source) in _YAML
        self.only = given if not is_yaml and not given.is_dir() else None
        self.root = given if given.is_dir() else given.parent
        if self.only and self.root.absolute().name.lower() == "annotations":
            self.root = Path(os.path.normpath(self.root / ".."))
        self._yaml_files = [given] if is_yaml else [] if self.only else yaml_files(self.root)
        self._listed_splits: dict[Path, str] = {}
        for file in self._yaml_files:
            if re.search(rb"(?m)^\W*names\s*:", file.read_bytes()) and (dataset := YoloDataset.of(file)):
                self._listed_splits = _listed_splits(file, dataset)
                break
        if any(not each.is_relative_to(os.path.abspath(self.root)) for each in self._listed_splits):
            common = Path(os.path.commonpath(list(self._listed_splits)))
            above = (each.parent for each in (common, *common.parents) if each.name == "images")
            self.root = Path(os.path.relpath(next(above, common)))

    @cached_property
    def folders(self) -> dict[Folder, list[str]]:
        found = defaultdict(list)
        for path in walk(os.fspath(self.root).rstrip("/") + "/"):
            folder, _, name = path.rpartition("/")
            found[folder].append(name)
        return {tuple(filter(None, folder.split("/"))): names for folder, names in found.items()}

    @cached_property
    def _images(self) -> dict[str, dict[frozenset[str], list[tuple[int, Path]]]]:
        """By each name that an image may go by, and then by its folders. Each has that name's rank."""
        found: dict[str, dict[frozenset[str], list[tuple[int, Path]]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for folder, names in self.folders.items():
            place = frozenset(part for part in folder if not only_says_images(part))
            for name in names:
                if is_image(name) or extension(name) == "dcm":
                    path = self.root.joinpath(*folder, name)
                    for rank, stem in enumerate(dict.fromkeys(stems_of_an_image(name))):
                        found[stem][place].append((rank, path))
        return dict(found)

    @cached_property
    def _image_folders(self) -> set[str]:
        return {part for places in self._images.values() for place in places for part in place}

    def pictures(self, folder: Folder) -> list[Path]:
        """Those directly in a folder, without the masks among them."""
        names = list(filter(is_image, self.folders.get(folder, ())))
        others = set.union(*masks_among(names))
        return [self.root.joinpath(*folder, name) for name in names if name not in others]

    def folder_of(self, path: Path) -> Folder:
        return Path(os.path.relpath(path, self.root)).parts[:-1]

    def split_of(self, image: Path, file: Path | None = None) -> str | None:
        if self._listed_splits:
            whole = Path(os.path.abspath(image))
            return next(filter(None, map(self._listed_splits.get, (whole, *whole.parents))), "unused")
        hints = (*self.folder_of(file), file.stem.rpartition("_")[2]) if file else ()
        return split_among((*self.folder_of(image), *hints))

    def annotation_files(self) -> Iterator[AnnotationFile]:
        if self.only:
            kind = _format_of(self.only, [each for each in FORMATS if not each.folder])
            yield from [AnnotationFile(self.only, kind)] if kind else []
            return
        for folder, names in self.folders.items():
            others = [name for name in names if not is_image(name) and _MAY_ANNOTATE.search(name)]
            paths = [self.root.joinpath(*folder, name) for name in others[:_FEW_FILES]]
            # A stray README is no reason to index a million images.
            if len(others) < _FEW_FILES and not any(_format_of(path, FORMATS) for path in paths):
                continue
            groups = defaultdict(list)
            for name in others:
                is_named = any(stem in self._images for stem in stems_of_an_annotation(name))
                groups[extension(name), is_named].append(self.root.joinpath(*folder, name))
            for (_, is_named), paths in groups.items():
                yield from self._among(paths, is_named, folder)

    def _among(self, paths: list[Path], is_named: bool, folder: Folder) -> Iterator[AnnotationFile]:
        """If some of the files that are named after images annotate them, all of those must."""
        formats = [each for each in FORMATS if is_named or each.folder in (None, *map(str.lower, folder))]
        usual = None
        if is_named:
            tried = list(islice((path for path in paths if file_stamp(path)[:1] > (4,)), _SIDECARS_TRIED))
            if not (
                usual := next(filter(None, (_format_of(path, formats) for path in tried or paths[:1])), None)
            ):
                return
        for path in paths:
            if kind := _format_of(path, formats) or (usual if usual and usual.one_image else None):
                yield AnnotationFile(path, kind)

    def _named(self, name: str, folders: Iterable[str]) -> Path | None:
        """The image of that name in the fewest folders, which must include all of `folders` that exist."""
        places = self._images.get(_key(name), {})
        wanted = frozenset(folders) & self._image_folders
        fitting = [wanted] if wanted in places else [place for place in places if place >= wanted]
        ranked = sorted((len(place), rank, path) for place in fitting for rank, path in places[place])
        if len(ranked) > 1 and ranked[0][:2] == ranked[1][:2]:
            raise ValueError(f"`{name}` may be {ranked[0][2]} or {ranked[1][2]}. Rename one")
        return ranked[0][2] if ranked else None

    def _candidates(self, file: AnnotationFile, names: Sequence[str]) -> Iterator[Path | None]:
        here = file.path.parent
        folder = self.folder_of(file.path)
        stems = stems_of_an_annotation(file.path.name) if file.format.one_image else []
        paths = [PurePosixPath(name.replace("\\", "/")) for name in names]
        places = (Path(os.path.normpath(start / path)) for path in paths for start in (here, self.root))
        stated = next(filter(os.path.isfile, places), None)
        yield stated if stated and stated.stem == file.path.stem else None
        own = next(filter(None, (self._named(stem, folder) for stem in stems)), None)
        # A pair of files that was renamed still holds the image's old name.
        yield own if own and own.parent == here else stated or own
        part = file.path.stem.rpartition("_")[2]  # as in instances_train2017.json
        for path in paths:
            yield self._named(path.name, (*folder, part, *path.parts[:-1]))
            yield here / path.name if os.path.isfile(here / path.name) else None

    def image_of(self, file: AnnotationFile, names: Sequence[str]) -> Path | None:
        return next(filter(None, self._candidates(file, names)), None)

    def scenes_under(self, layer: AnnotationFile) -> list[Path]:
        """The images that a layer which is named after none may cover: the only one, or else all TIFFs."""
        own = self.folder_of(layer.path)
        near = (each for each in self.folders if split_among(own) in (None, split_among(each)))
        images = [path for folder in near for path in self.pictures(folder)]
        return (
            images
            if len(images) == 1
            else [each for each in images if extension(each.name) in TIFF_EXTENSIONS]
        )

    def class_names(self, file: AnnotationFile) -> dict[int, str]:
        """From the nearest file that lists them, in the folders above the annotations."""
        if not (names_in := file.format.class_names):
            return {}
        above = file.path.absolute().parents[: max(len(self.folder_of(file.path)) + 1, 3)]
        near = (
            each
            for folder in above
            for each in sorted(folder.iterdir(), key=lambda path: path.stem != "data")
        )
        for paths in (self._yaml_files, near):
            if names := next(filter(None, map(names_in, paths)), None):
                return names
        return {}


Row = tuple[Path, int | None]  # an image, and its frame in a stack


@dataclass
class Matched:
    marks: dict[Row, Marks] = field(default_factory=dict)
    bare: list[Path] = field(default_factory=list)  # images with no file, beside others that have their own

    def add(self, row: Row, marks: Marks) -> None:
        if (other := self.marks.setdefault(row, marks)) is marks:
            return
        if other.file == marks.file:
            raise UserError(f"{marks.file} lists {row[0]} twice, under different names.")
        raise UserError(
            f"Several files annotate {row[0]} ({other.file}, {marks.file}). Give one of them as the examples."
        )


def match(tree: Tree, files: Iterable[AnnotationFile]) -> Matched:
    """Read the files, and give each image its records. One that has no image is refused."""
    found = Matched()
    lost = []
    class_names: dict[Path, dict[int, str]] = {}
    folders = set()
    for file in files:
        by_image = defaultdict(list)
        with parsing(file.path):
            if file.path.parent not in class_names:
                class_names[file.path.parent] = tree.class_names(file)
            for each in file.annotations():
                if each.label is None and each.number is not None and file.format.class_names:
                    each = each._replace(
                        label=class_names[file.path.parent].get(each.number, str(each.number))
                    )
                by_image[each.image.names, each.image.frame].append(each)
            for (names, frame), records in by_image.items():
                marks = Marks(file.path, tuple(each for each in records if each.shape))
                if image := tree.image_of(file, names):
                    found.add((image, frame), marks)
                    folders |= {tree.folder_of(image)} if file.format.one_image else set()
                elif records[0].image.units in (Units.MAP, Units.QUPATH) and (
                    scenes := tree.scenes_under(file)
                ):
                    for scene in scenes:
                        found.add((scene, frame), marks._replace(is_layer=True))
                elif marks.annotations:
                    lost.append(f"{names[0]} in {file.path}" if names else str(file.path))
    if lost:
        raise UserError(
            f"The annotations of {counted(len(lost), 'image')} match no image in {tree.root} "
            f"({abbreviate(lost)}). Put the images there, or remove those annotations."
        )
    if not tree.only:
        annotated = {image for image, _ in found.marks}
        found.bare = [each for folder in folders for each in tree.pictures(folder) if each not in annotated]
    return found


def say_what_was_read(files: Sequence[AnnotationFile], matched: Matched) -> None:
    count = sum({id(each.annotations): len(each.annotations) for each in matched.marks.values()}.values())
    formats = " and ".join(dict.fromkeys(file.format.name for file in files))
    where = files[0].path if len(files) == 1 else counted(len(files), "file")
    images = counted(len(matched.marks), "image")
    log.info(f"Read {counted(count, 'annotation')} of {images} from {where} ({formats}).")
