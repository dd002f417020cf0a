"""What names say: a file's format, a split's role, a label's spelling, and which pictures are masks."""

import difflib
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from dinocli.data.image_set import Column, ImageSet, Indices
from dinocli.errors import UserError, abbreviate, counted, log

SLIDE_EXTENSIONS = frozenset(("svs", "ndpi", "scn", "mrxs", "bif"))
TIFF_EXTENSIONS = frozenset(("tif", "tiff", "btf", "qptiff"))
EIGHT_BIT_EXTENSIONS = frozenset(("jpg", "jpeg", "jpe", "jfif", "webp", "bmp", "gif", "avif", "heic", "heif"))
IMAGE_EXTENSIONS = SLIDE_EXTENSIONS | TIFF_EXTENSIONS | EIGHT_BIT_EXTENSIONS | {"png", "ppm", "pgm"}
VIDEO_EXTENSIONS = frozenset(("mp4", "m4v", "mov", "avi", "mkv", "webm", "mts", "m2ts", "wmv"))
ARCHIVE_EXTENSIONS = ("tar", "parquet", "zip", "gz", "tgz", "bz2", "xz")
# Roboflow saves each augmented copy of a picture as NAME.rf.HASH.jpg.
_AUGMENTED_COPY = re.compile(r"([^/]+)\.rf\.[0-9a-f]{32}\.\w+$")


def extension(name: str) -> str:
    stem, _, suffix = name.rpartition(".")
    return suffix.lower() if stem else ""


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


def is_image(name: str) -> bool:
    return extension(name) in IMAGE_EXTENSIONS


def is_video(name: str) -> bool:
    return extension(name) in VIDEO_EXTENSIONS


def original_of(name: str) -> str | None:
    """What the augmented copies of one picture share."""
    match = ".rf." in name and _AUGMENTED_COPY.search(name)
    return match[1] if match else None


def only_images(
    source: str | None, names: Iterable[str], is_wanted: Callable[[str], bool] = lambda _: False
) -> Iterator[str]:
    """Yield the names of images. With a `source`, a notice counts the others."""
    passed_over: Counter[str] = Counter()
    for name in names:
        kind = extension(name.rpartition("/")[2])
        if kind in IMAGE_EXTENSIONS or is_wanted(name):
            yield name
        else:
            passed_over["." + kind if kind else "no extension"] += 1
    if passed_over and source:
        kinds = abbreviate(kind for kind, _ in passed_over.most_common())
        notice = (
            f"Passed over {counted(passed_over.total(), 'file')} in {source} for the extension ({kinds})."
        )
        if any(f".{kind}" in passed_over for kind in ARCHIVE_EXTENSIONS):
            log.warning(f"{notice} To read an archive, name the archive itself.")
        elif passed_over.keys() & {".csv", ".tsv"}:
            log.info(f"{notice} To take labels from a table, name the table itself.")
        else:
            log.info(notice)


TRAIN = "train"
VALIDATION = "val"
TEST = "test"
_ROLES = {
    **dict.fromkeys(("train", "training", "trainset"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing", "testset", "eval", "evaluation", "holdout"), TEST),
}
UNLABELLED = ("unlabeled", "unlabelled", "unsupervised")
_FLAGS = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "t", "y"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "f", "n"), False),
}
_LIKENESS_OF_A_TYPO = 0.7


def words_of(name: str) -> list[str]:
    """Split a name at capitals, digits and punctuation, into words in lower case."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def role_of(split: str) -> str | None:
    """TRAIN, VALIDATION or TEST, for any of their usual spellings."""
    return _ROLES.get(split.lower())


def truth_of(cell: str) -> bool | None:
    """Read a cell as yes or no. Any other text gives None."""
    return _FLAGS.get(cell.lower())


def split_in_name(name: str) -> str | None:
    """The split that a name such as `train-00000-of-00008.parquet` or `seg_test` speaks of."""
    return next((word for word in words_of(name) if word in _ROLES), None)


def rows_of(splits: Column, role: str) -> Indices:
    return np.flatnonzero(splits.recoded([name for name in splits.names if role_of(name) == role]) >= 0)


def query_role(splits: Column) -> str | None:
    return next((role for role in (VALIDATION, TEST) if len(rows_of(splits, role))), None)


def refuse_typos(splits: Column, source: str) -> None:
    """`trian` beside `train` would lose its rows, and only the user knows what was meant."""
    counts = splits.counts()
    if not any(map(role_of, counts)):
        return
    for name, count in counts.items():
        near = difflib.get_close_matches(name.lower(), _ROLES, 1, _LIKENESS_OF_A_TYPO)
        # `test_simple` is a split of its own, and no slip.
        if near and not role_of(name) and abs(len(name) - len(near[0])) < 2:
            raise UserError(
                f"{source} has {counted(count, 'image')} in the split `{name}`. If {near[0]} was meant, "
                "correct it. To leave them out, give them a name such as `unused`."
            )


_NO_LABEL = re.compile(r"#?n/a|n\.a\.?|<na>|nan|null|\?+|-+|-1|na|unlabell?ed|unsorted|to ?do|tbd|")
JUNK = "junk"  # a class of images of no use, which `audit` leaves out
_UNSURE = ("none",)  # as often the class of parts with no defect
_CASE_MATTERS = re.compile(r"\w|(?:(\w)\1)+", re.IGNORECASE)  # letters, and genotypes such as AaBb


def _spelling(label: str) -> str:
    """What is left when case, spacing and the way to write a number are set aside."""
    text = re.sub(r"\x1b\[[0-9;]*m|[\u200b\ufeff]", "", label).strip()
    if len(text) < 2:
        return text
    text = re.sub(r"(?<=\w)\.$", "", unicodedata.normalize("NFKC", text))
    text = re.sub(r"^0*([0-9]+)([.,]0{0,2})?$", r"\1", text)
    words = re.split(r"[\s_\x00-\x1f]+", text)
    joined = " ".join(word if _CASE_MATTERS.fullmatch(word) else word.casefold() for word in words)
    return re.sub(r"(?<!\d) | (?!\d)", "", joined)  # `1 12` is not `11 2`


def class_keys(names: Iterable[str]) -> dict[str, str]:
    """A key that the spellings of one class share.

    The T of `T cell` keeps its case, which `Tcell` cannot show. So that joins the one class that it may be.
    """
    keys = {name: _spelling(name) for name in names}
    cased = defaultdict(set)
    for key in keys.values():
        if key != key.casefold():
            cased[key.casefold()].add(key)
    for name, key in keys.items():
        words = re.split(r"[\s_]+", name.strip())
        if len(cased.get(key, ())) == 1 and not any(map(_CASE_MATTERS.fullmatch, words)):
            keys[name] = min(cased[key])
    return keys


_GENOTYPES = re.compile(r"wt|wild.?type|het(erozygous)?|homo?(zygous)?|ko|knock.?out|mut(ant)?|flox(ed)?")
_STILL_TO_DO = re.compile(r"unsorted|to ?do|tbd|unlabell?ed")


def _is_among_its_kind(label: str, others: list[str]) -> bool:
    """Whether it is like the others, as `?` is among signs, `-1` beside `1`, or `NA` among codes."""
    if label == "-1":
        return set(others) <= {"0", "1", "+1"} or any(re.fullmatch(r"-[0-9.,]+", each) for each in others)
    if label.lower() == "null":
        return any(_GENOTYPES.fullmatch(each.lower()) for each in others)
    if _STILL_TO_DO.fullmatch(label.lower()):
        return any(each.lower() in (label.lower().removeprefix("un"), "done") for each in others)
    if label.lower() == "na":
        return 2 * sum(len(each) == 2 and each.isalpha() for each in others) > len(others) > 2
    return bool(re.fullmatch(r"[?-]+", label)) and any(re.fullmatch(r"[^\w\s?-]+", each) for each in others)


def _blanks(names: Iterable[str]) -> set[str]:
    texts = {name: name.strip() for name in names}
    others = [text for text in texts.values() if not _NO_LABEL.fullmatch(text.lower())]
    return {
        name
        for name, text in texts.items()
        if _NO_LABEL.fullmatch(text.lower()) and not _is_among_its_kind(text, others)
    }


def _names_its_folder(labels: Column, name: str, path_of: Callable[[int], str]) -> bool:
    """No program writes a missing value as a folder, so `null/` and `NA/` were named by a person."""
    first = int(np.argmax(labels.codes == labels.names.index(name)))
    return name in re.split(r"[/\\]", path_of(first))[:-1] and not _STILL_TO_DO.fullmatch(name.lower())


def renamed(labels: Column, names: dict[str, str | None]) -> Column:
    merged = Column.of(names.get(name, name) for name in labels.names)
    return Column(np.append(merged.codes, np.int32(-1))[labels.codes], merged.names)


def cleaned(labels: Column, source: str, path_of: Callable[[int], str]) -> Column:
    """Each class under its commonest spelling."""
    counts = labels.counts()
    blanks = {name for name in _blanks(counts) if not _names_its_folder(labels, name, path_of)}
    names = sorted(counts.keys() - blanks, key=lambda name: (name != name.strip(), -counts[name], name))
    spellings: dict[str, list[str]] = {}
    for name, key in class_keys(names).items():
        spellings.setdefault(key, []).append(name)
    if blanks:
        images = counted(sum(map(counts.__getitem__, blanks)), "image")
        log.info(
            f"In {source}, {abbreviate(f'`{name}`' for name in sorted(blanks))} means no label ({images})."
        )
    merges = [names for names in spellings.values() if len(names) > 1]
    if merges:
        said = (f"{' and '.join(f'`{name}`' for name in rest)} as `{first}`" for first, *rest in merges)
        log.info(f"In {source}, took {abbreviate(said)}.")
    may_be_tags = any("|" in name for name in counts)  # among those, `none` means no tag
    if not may_be_tags and (unsure := [f"`{name}`" for name in counts if name.lower() in _UNSURE]):
        log.info(f"In {source}, {abbreviate(unsure)} is a class. For no label, leave the label empty.")
    return renamed(labels, dict.fromkeys(blanks) | {name: first for first, *rest in merges for name in rest})


def spelled_as(labels: Column, classes: Iterable[str], source: str) -> Column:
    """Give the labels another set's spelling of the classes that they share."""
    classes = list(classes)
    keys = class_keys([*classes, *labels.counts()])
    theirs = {keys[name]: name for name in classes}
    names = {name: same for name in labels.counts() if (same := theirs.get(keys[name], name)) != name}
    if names:
        log.info(f"In {source}, took {abbreviate(f'`{name}` as `{same}`' for name, same in names.items())}.")
    return renamed(labels, dict(names))


# The number of a frame, a slice or a tile, after the name of what it was cut from.
_NUMBERED_PART = re.compile(
    r"([^/\\]*?[^\W_])(?:[-_. ]+(?:frame|frm|slice|tile|patch)|(?<=\d)frame|[._](?:mp4|avi|mov|mkv))"
    r"[-_. ]*\d+(?:_\d+)?(?:_\w+\.rf\.[0-9a-f]+)?\.\w+",
    re.IGNORECASE,
)
_MAY_NUMBER_PARTS = re.compile(rb"(?i)(frame|frm|slice|tile|patch|mp4|avi|mov|mkv)[-_. ]*\d")


def with_recordings(images: ImageSet, source: str) -> ImageSet:
    """Makes `recording07` the group of `recording07_frame3.jpg`, where some class has several such names.

    One name for each class, as in `door_frame1.jpg` beside `window_frame1.jpg`, only repeats the label.
    """
    if not _MAY_NUMBER_PARTS.search(images.text):
        return images
    recordings: list[str | None] = []
    for row, path in enumerate(images.paths()):
        match = _NUMBERED_PART.fullmatch(os.path.basename(path))
        is_free = images.groups[row] in (None, original_of(path))
        recordings.append(match[1] if match and is_free else None)
    pairs = {(images.labels[row], name) for row, name in enumerate(recordings) if name}
    if len(pairs) == len({label for label, _ in pairs}):
        return images
    names = abbreviate(sorted({name for _, name in pairs}))
    log.info(f"In {source}, the numbered images of one recording or slide ({names}) are a group.")
    return replace(
        images, groups=Column.of(name or images.groups[row] for row, name in enumerate(recordings))
    )


Folder = tuple[str, ...]

_IMAGE_WORD = r"(?:jpeg|png|original|raw)?(?:images?|imgs?)(?:dir)?|leftimgbit|photos|frames|inputs?"
_MASK_WORD = (
    r"masks?|labels?|annot(?:ations?)?|ann(?:dir)?|gt(?:fine|coarse)?|groundtruths?|trimaps?|manual"
    r"|seg(?:s|mentations?)?(?:class|object|masks?)?|labelscolor"
)
_IMAGE_FOLDER = re.compile(rf"(.*?)(?:{_IMAGE_WORD})(tr|ts)?")
_MASK_FOLDER = re.compile(rf"(.*?)(?:{_MASK_WORD})(tr|ts)?")
# What people, Roboflow, Cellpose and ilastik add to an image's stem. The second kind is no mask of classes.
_MASK_ENDING = r"[-_. ](?:(?:cp_)?masks?|seg|(?:simple )?segmentation|gt|labels?)(?:[-_]\d+)?"
_BY_PRODUCT_ENDING = r"_(?:(?:cp_)?(?:flows|outlines)|cp_output|probabilities|uncertainty|object predictions)"
_MASK_NAME = re.compile(rf"(.+?){_MASK_ENDING}", re.IGNORECASE | re.DOTALL)
_BY_PRODUCT_NAME = re.compile(rf"(.+?){_BY_PRODUCT_ENDING}", re.IGNORECASE | re.DOTALL)
_MAY_HAVE_MASKS = re.compile(rf"(?:{_MASK_ENDING}|{_BY_PRODUCT_ENDING})\.\w+\0", re.IGNORECASE)


def _stem(name: str) -> str:
    return unicodedata.normalize("NFC", name.rpartition(".")[0])


def stems_of_an_image(name: str) -> list[str]:
    """What its annotation may be named after, the likeliest first."""
    stem = _stem(name)
    return [stem, unicodedata.normalize("NFC", name), re.sub(r"(\.ome|_sat|_image|_img)$", "", stem)]


def stems_of_an_annotation(name: str) -> list[str]:
    """What its image may be called, the likeliest first."""
    match = _MASK_NAME.fullmatch(stem := _stem(name))
    return [stem, match[1]] if match else [stem]


def annotations_by_image(images: Iterable[str], files: Iterable[str]) -> dict[str, list[str]]:
    """For each image's name, the files that are named as its mask or its outlines. Most have one or none."""
    plain = defaultdict(list)
    ended = defaultdict(list)
    for name in files:
        plain[_stem(name)].append(name)
        if match := _MASK_NAME.fullmatch(_stem(name)):
            ended[match[1]].append(name)
    found = {}
    for image in images:
        candidates = (plain.get(stem, []) + ended.get(stem, []) for stem in stems_of_an_image(image))
        found[image] = next(filter(None, candidates), [])
    return found


def masks_among(names: Collection[str]) -> tuple[set[str], set[str]]:
    """Of one folder's files: the masks of others among them, and tools' other pictures of those."""
    stems = {stem for name in names for stem in stems_of_an_image(name)}
    masks, by_products = (
        {name for name in names if (match := pattern.fullmatch(_stem(name))) and match[1] in stems}
        for pattern in (_MASK_NAME, _BY_PRODUCT_NAME)
    )
    return masks, by_products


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
    """Whether a folder's name is like `images` or `JPEGImages`, which name no class."""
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
    if _MAY_HAVE_MASKS.search(names):
        for name in set.union(*masks_among(names[1:-1].split("\0"))):
            yield "/".join((*folder, name))


def without_masks(listing: Listing, source: str) -> Listing:
    folders = {(*at, name) for at, names in listing.subfolders().items() for name in _mask_folders(names)}
    kept = Listing(
        [run for run in listing.runs if not any(run[0][: end + 1] in folders for end in range(len(run[0])))]
    )
    if files := {path for run in kept.runs for path in _mask_files(*run)}:
        kept = kept.without(files)
    if names := sorted("/".join(folder) + "/" for folder in folders) + sorted(files):
        log.warning(
            f"Left out {counted(len(listing) - len(kept), 'mask')} in {source} ({abbreviate(names)}). To "
            "use them "
            "as images, give their own folder or a list of paths."
        )
    if unsure := sorted(filter(may_hold_masks, {part for folder, _ in kept.runs for part in folder})):
        log.warning(
            f"{source} has folders that may hold masks ({abbreviate(unsure)}). They are used as images."
        )
    return kept
