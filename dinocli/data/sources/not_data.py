"""Pictures that lie among a set's images and are not its data: masks, and the sheets that we draw."""

import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice

from dinocli.data.sources.splits import role_of, words_of
from dinocli.errors import counted, log, some

Folder = tuple[str, ...]
SHEET_MARK = "dinocli sheet"  # in the EXIF of the pictures that we write
_MOST_OPENED, _BYTES_AT_EACH_END = 500, 512
_LIKE_A_SHEET = re.compile(r"(?<=\0)[^\0]*?(?:pca|attention|crops)[^\0]*", re.IGNORECASE)
_FEW_DIGITS = re.compile(r"(?<=\0)(?:[^\0\d]*+\d){0,2}[^\0\d]*+(?=\0)")

_IMAGE_WORD = r"(?:jpeg|png|original|raw)?(?:images?|imgs?)(?:dir)?|leftimgbit|photos|frames|inputs?"
_MASK_WORD = (
    r"masks?|labels?|annot(?:ations?)?|ann(?:dir)?|gt(?:fine|coarse)?|groundtruths?|trimaps?|manual"
    r"|seg(?:s|mentations?)?(?:class|object|masks?)?|labelscolor"
)
_IMAGE_FOLDER = re.compile(rf"(.*?)(?:{_IMAGE_WORD})(tr|ts)?")
_MASK_FOLDER = re.compile(rf"(.*?)(?:{_MASK_WORD})(tr|ts)?")
_MASK_ENDING = re.compile(r"[-_. ](?:mask|seg|segmentation|gt|label)(?:[-_]\d+)?\.\w+(?=\0)", re.IGNORECASE)


@dataclass(frozen=True)
class Listing:
    """Relative paths in their order. Names are joined, so that a million take little memory."""

    runs: list[tuple[Folder, str]]  # a folder, and names in it with a NUL on each side

    @classmethod
    def of(cls, paths: Iterable[str]) -> "Listing":
        runs = groupby((path.rpartition("/") for path in paths), lambda parts: parts[0] + parts[1])
        return cls(
            [
                (tuple(folder.split("/")[:-1]), "\0" + "\0".join(name for _, _, name in run) + "\0")
                for folder, run in runs
            ]
        )

    def __len__(self) -> int:
        return sum(names.count("\0") - 1 for _, names in self.runs)

    def paths(self) -> Iterator[tuple[Folder, str]]:
        for folder, names in self.runs:
            prefix = "".join(part + "/" for part in folder)
            yield from ((folder, prefix + name) for name in names[1:-1].split("\0"))

    def subfolders(self) -> dict[Folder, set[str]]:
        below: dict[Folder, set[str]] = defaultdict(set)
        for folder, _ in self.runs:
            for depth, part in enumerate(folder):
                below[folder[:depth]].add(part)
        return below

    def without(self, unwanted: Container[str]) -> "Listing":
        return Listing.of(path for _, path in self.paths() if path not in unwanted)


def _letters(name: str) -> str:
    return "".join(words_of(name))


def only_says_images(folder: str) -> bool:
    """As `images` and `JPEGImages` do, which name no class."""
    return bool(re.fullmatch(_IMAGE_WORD, re.sub(r"[\W_]", "", folder.lower())))


def may_hold_masks(folder: str) -> bool:
    words = words_of(folder)
    is_class = {"with", "without", "no", "non", "face"} & set(words)
    return not is_class and bool(re.search(r"masks?$|segmentations?|groundtruth|annotations", "".join(words)))


def _mask_folders(names: set[str]) -> Iterator[str]:
    """`masks` beside `images`, or `train_masks` beside `train`. `with_mask` and `no_mask` are classes."""
    letters = {name: _letters(name) for name in names}
    stems = {match[1] for each in letters.values() if (match := _IMAGE_FOLDER.fullmatch(each))}
    splits = set(filter(role_of, letters.values()))
    for name, each in letters.items():
        match = _MASK_FOLDER.fullmatch(each)
        if match and (match[1] in stems | splits or (match[1] in ("", "st", "nd") and stems | splits)):
            yield name


def _mask_files(folder: Folder, names: str) -> Iterator[str]:
    """`case1_mask.png` beside `case1.jpg`."""
    if not _MASK_ENDING.search(names):
        return
    stems = {name.rpartition(".")[0] for name in names.split("\0")}
    for match in _MASK_ENDING.finditer(names):
        stem = names[names.rindex("\0", 0, match.start()) + 1 : match.start()]
        if stem and stems & {stem, f"{stem}_sat", f"{stem}_image", f"{stem}_img"}:
            yield "/".join((*folder, stem + match[0]))


def without_masks(listing: Listing, source: str) -> Listing:
    folders = {(*at, name) for at, names in listing.subfolders().items() for name in _mask_folders(names)}
    kept = Listing(
        [run for run in listing.runs if not any(run[0][: end + 1] in folders for end in range(len(run[0])))]
    )
    if files := {path for run in kept.runs for path in _mask_files(*run)}:
        kept = kept.without(files)
    if names := sorted("/".join(folder) + "/" for folder in folders) + sorted(files):
        log.warning(
            f"Left out {counted(len(listing) - len(kept), 'mask')} in {source} ({some(names)}). To use them "
            "as images, give their own folder or a list of paths."
        )
    if unsure := sorted(filter(may_hold_masks, {part for folder, _ in kept.runs for part in folder})):
        log.warning(f"{source} has folders that may hold masks ({some(unsure)}). They are used as images.")
    return kept


def _is_own_sheet(path: str) -> bool:
    if not os.path.isfile(path):  # opening a named pipe would wait for ever
        return False
    try:
        with open(path, "rb") as file:
            start = file.read(_BYTES_AT_EACH_END)
            file.seek(-len(start), os.SEEK_END)  # WebP keeps its EXIF last
            return SHEET_MARK.encode() in start + file.read()
    except OSError:
        return False


def without_own_sheets(listing: Listing, root: str, says: bool = True) -> Listing:
    """Opening every file would be slow, so only names that a person might type are tried."""
    runs, tried = sorted(listing.runs, key=lambda run: len(run[0])), list[str]()
    for pattern in (_LIKE_A_SHEET, _FEW_DIGITS):
        found = ("/".join((*at, match[0])) for at, names in runs for match in pattern.finditer(names))
        tried += islice(found, _MOST_OPENED)
    if not (sheets := {path for path in tried if _is_own_sheet(root + path)}):
        return listing
    if says:
        log.info(f"Left out what dino visualize drew in {root} ({some(sorted(sheets))}).")
    return listing.without(sheets)
