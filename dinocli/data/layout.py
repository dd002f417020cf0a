"""Labels, splits and groups, from a folder's subfolders and its side files."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from dinocli.data.image_set import Annotation, Findings
from dinocli.data.names import (
    TEST,
    TRAIN,
    UNLABELLED,
    VALIDATION,
    Folder,
    Listing,
    extension,
    is_image,
    may_hold_masks,
    only_says_images,
    original_of,
    role_of,
    split_in_name,
    truth_of,
    words_of,
)
from dinocli.data.tables import Table, column_roles
from dinocli.errors import UserError, abbreviate, counted
from dinocli.files import parse_json
from dinocli.options import SUBJECT_FOLDER, Columns

_TEXT = ("txt", "lst", "list", "json", "jsonl")
_TABLES = ("csv", "tsv")
_BINARY = ("mat", "xlsx", "xls")
_SPLIT_WORDS = {"split", "splits", "partition"}
_FILLERS_IN_FILE_NAMES = {"list", "set", "ids", "id", "images", "files", "data"}
_INDEX = "images.txt"  # in CUB's layout it numbers the paths, and the split's file gives those numbers
Entries = Iterator[tuple[str, str]]  # how an image is written, and its split


def _words(name: str) -> set[str]:
    stem = posixpath.splitext(posixpath.basename(name))[0]
    return {word.removesuffix("list") or word for word in words_of(stem)}


def _roles(name: str) -> set[str]:
    return set(filter(None, map(role_of, _words(name))))


def may_list_splits(name: str) -> bool:
    """`test_0042.json` belongs to one image. A table at the top may have a column of splits."""
    kind = extension(name)
    base = posixpath.basename(name)
    if base == _INDEX or (kind in _TABLES and base == name and not re.search(r"\d{3}", base)):
        return True
    is_own = re.search(r"(?<!\d)(?!(?:19|20)\d\d\D)\d{3}", base)  # but COCO's lists end in a year
    return (
        kind in _TEXT + _TABLES + _BINARY and not is_own and bool(_roles(name) or _SPLIT_WORDS & _words(name))
    )


def may_list_labels(name: str) -> bool:
    """A list within a held-out split's folder, or one that is named after such a split."""
    *folders, base = name.split("/")
    roles = _roles(name) | {role_of(split_in_name(folder) or "") for folder in folders}
    return (
        extension(base) in ("txt", *_TABLES)
        and not re.search(r"\d{3}", base)
        and bool(roles & {VALIDATION, TEST})
    )


class _Images:
    """Finds images as lists write them: with or without their folders and their extension."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            self._by_stem[posixpath.splitext(posixpath.basename(path))[0]].append(path)
        self.count = sum(map(len, self._by_stem.values()))

    def find(self, written: str) -> list[str]:
        """Find the images with that stem. Of several, keep those that share the most folders with it."""
        *folders, name = written.replace("\\", "/").split("/")
        found = self._by_stem.get(name) or self._by_stem.get(posixpath.splitext(name)[0], [])
        for depth, folder in enumerate(reversed(folders), 2):
            below = [path for path in found if path.count("/") >= depth - 1]
            closer = [path for path in below if path.split("/")[-depth] == folder]
            if len(found) < 2 or not closer:
                break
            found = closer
        return found


def _in_json(value: Any, role: str | None) -> Entries:
    """Any text that stands under a split's name, or beside one."""
    if isinstance(value, dict):
        own = next(filter(None, (role_of(str(value.get(key))) for key in ("split", "subset"))), role)
        for key, each in value.items():
            if isinstance(each, str) and (split := role_of(each)):
                yield key, split
            else:
                yield from _in_json(each, role_of(key) or own)
    elif isinstance(value, list):
        for each in value:
            yield from _in_json(each, role)
    elif isinstance(value, str) and role:
        yield value, role


def _in_table(name: str, lines: list[str]) -> Entries:
    table = Table(lines, name, lambda cells: len(Columns().candidates("path", cells)))
    named = {
        role: found[0] for role in ("path", "split") if (found := Columns().candidates(role, table.header))
    }
    rows = [cells for _, cells in table.rows()]
    roles = column_roles(name, table.header, lambda: rows, named, Findings())
    for cells in rows:
        if split := role_of(roles.read(cells)[1] or ""):
            yield cells[named.get("path", 0)], split


def _in_lines(lines: list[str], role: str | None, images: _Images, numbered: dict[str, str]) -> Entries:
    """A line is an image, and may go on with a label, a split, or a flag that means train."""
    rows = []
    for line in filter(None, map(str.strip, lines)):
        cells = [cell.strip('"') for cell in re.split(r"\s*[,;\t]\s*", line)]
        if len(cells) == 1 and not images.find(cells[0]):
            cells = line.rsplit(None, 1) if is_image(line.rsplit(None, 1)[0]) else line.split()
        first = next((cell for cell in cells if is_image(cell)), cells[0])
        rows.append((numbered.get(first, first), cells[-1] if len(cells) > 1 else ""))
    has_flags = bool(numbered) and all(truth_of(last) is not None for _, last in rows)
    for written, last in rows:
        if split := role or role_of(last) or (has_flags and (TRAIN if truth_of(last) else TEST)):
            yield written, split


@dataclass
class SplitFiles:
    read: Callable[[str], bytes]
    names: list[str] = field(default_factory=list)  # that may list splits
    label_lists: list[str] = field(default_factory=list)

    def add(self, name: str) -> None:
        if may_list_splits(name):
            self.names.append(name)
        if may_list_labels(name):
            self.label_lists.append(name)

    def labels(
        self, paths: Sequence[str], classes: set[str], source: str, findings: Findings
    ) -> dict[str, str]:
        """The labels of held-out images that lie in no class's folder, from a list that names the classes."""
        images = _Images(paths)
        known = {name.lstrip("0") if name.isdecimal() else name: name for name in classes}
        found: dict[str, str] = {}
        for name in self.label_lists:
            columns: dict[int, dict[str, str | None]] = defaultdict(dict)
            for line in self._lines(name):
                cells = re.split(r"\s*[,;\t]\s*" if re.search(r"[,;\t]", line) else r"\s+", line.strip())
                cells = [cell.strip('"') for cell in cells]
                first = next((cell for cell in cells if is_image(cell)), cells[0])
                for path in images.find(first):
                    for at, cell in enumerate(cells):
                        if cell != first:
                            columns[at][path] = known.get(cell.lstrip("0") if cell.isdecimal() else cell)
            # A box's corner may be a class's number too, but only the labels name many classes and no others.
            fitting = [column for column in columns.values() if None not in column.values()]
            fitting.sort(key=lambda column: -len({*column.values()}))
            if fitting and all(
                each == fitting[0] or len({*each.values()}) < len({*fitting[0].values()}) for each in fitting
            ):
                found |= {path: label for path, label in fitting[0].items() if label}
                findings.notices.append(
                    f"In {source}, {name} gives the labels of {counted(len(fitting[0]), 'image')}."
                )
            elif any(len({*column.values()} - {None}) > 1 for column in columns.values()):
                findings.warnings.append(
                    f"In {source}, no one column of {name} has only the training classes' names, so its "
                    "images have no label. To score them, give a table with `path`, `label` and `split`."
                )
        return found

    def _lines(self, name: str) -> list[str]:
        return self.read(name).decode("utf-8-sig", "surrogateescape").splitlines()

    def _entries(self, name: str, images: _Images) -> list[tuple[str, str]]:
        kind = extension(name)
        roles = _roles(name)
        lines = self._lines(name)
        role = min(roles) if len(roles) == 1 else None
        if kind.startswith("json"):
            values = map(parse_json, filter(None, lines) if kind == "jsonl" else ["".join(lines)])
            return list(_in_json(list(values), role))
        if kind in _TABLES and (entries := list(_in_table(name, lines))):
            return entries
        index = posixpath.join(posixpath.dirname(name), _INDEX)
        pairs = (line.split(None, 1) for line in (self._lines(index) if index in self.names else ()))
        numbered = {pair[0]: pair[1] for pair in pairs if len(pair) == 2 and pair[0].isdigit()}
        return list(_in_lines(lines, role, images, numbered))

    def _is_unclear(self, name: str, images: _Images) -> bool:
        """Whether a file that gave no split may still hold one."""
        words = _words(name)
        if not (_SPLIT_WORDS & words or _roles(name) - {TRAIN}):
            return False
        if extension(name) in _BINARY:
            return all(role_of(word) or word in _SPLIT_WORDS | _FILLERS_IN_FILE_NAMES for word in words)
        is_whole = _SPLIT_WORDS & words or {TRAIN, TEST} <= _roles(name)
        return bool(is_whole) and sum(map(bool, self._lines(name))) >= images.count

    def splits(self, paths: Sequence[str], source: str, findings: Findings) -> dict[str, str]:
        """Each path's split. A file none of whose lines match an image is about something else."""
        images = _Images(paths)
        splits = dict[str, str]()
        followed = list[str]()
        unclear = []
        for name in (name for name in self.names if posixpath.basename(name) != _INDEX):
            try:
                entries = [] if extension(name) in _BINARY else self._entries(name, images)
            except (ValueError, RecursionError, UserError):  # it is not what its extension says
                entries = []
            matches = [(path, split) for written, split in entries for path in images.find(written)]
            for path, split in matches:
                if (splits.setdefault(path, split) == TRAIN) != (split == TRAIN):
                    findings.unclear_splits.append(
                        f"The lists of {source} ({abbreviate([*followed, name])}) put {path} both in train "
                        "and out of it."
                    )
                    return {}
            followed += [name] if matches else []
            unclear += [name] if not matches and self._is_unclear(name, images) else []
        held_out = sum(split in (VALIDATION, TEST) for split in splits.values())
        if not 0 < held_out < len(paths):
            if unclear:
                findings.unclear_splits.append(
                    f"{source} keeps its splits in files that dino cannot follow ({abbreviate(unclear)})."
                )
            return {}
        findings.notices.append(
            f"In {source}, {counted(held_out, 'image is', 'images are')} held out by {abbreviate(followed)}."
        )
        return splits if TRAIN in splits.values() else dict.fromkeys(paths, TRAIN) | splits


# Beside train and test, these name no class either.
_OTHER_SPLITS = {*UNLABELLED, "extra", "pred", "predict", "prediction", "inference", "query"}
_PARTS = {"part", "batch", "chunk", "shard", "fold"}
_FILLERS = {"set", "data", "dataset", "images", "split"}


def _says_unlabelled(name: str) -> bool:
    return any(word in UNLABELLED for word in words_of(name))


def _is_a_part(name: str) -> bool:
    """Whether it names a part of a download, as `part_1` and `images_001` do."""
    words = words_of(name)
    return bool(_PARTS & set(words)) or only_says_images("".join(words))


def _names_a_subject(name: str) -> bool:
    """`patient_a` and `P017` do. `40X` is a magnification, and `n01440764` or `001.Albatross` a class."""
    if _is_a_part(name) or re.fullmatch(r"[0-9]+[xX]|[xX][0-9]+|n[0-9]{8}|[0-9]+\.\D+", name):
        return False
    return bool(re.search(r"[0-9]", name) or SUBJECT_FOLDER.fullmatch(name))


class Layout:
    def __init__(self, listing: Listing) -> None:
        self._below = listing.subfolders()
        self._top = self._unwrapped()
        self._splits = self._splits_in(self._top)
        # Splits may also come further down, as in cat/train and cat/test.
        self._inner = {
            at: self._splits_in(at) for at, names in self._below.items() if any(map(split_in_name, names))
        }
        self._skipped = self._wrappers_in_splits()

    def _inside(self, folder: Folder) -> set[str]:
        return self._below.get(folder, set())

    def _breadth(self, folder: Folder) -> int:
        return len(self._inside(folder))

    def _unwrapped(self) -> Folder:
        """Unpacking an archive puts everything below one name. That is no class, if the tree forks later."""
        top: Folder = ()
        while len(self._inside(top)) == 1:
            top += tuple(self._inside(top))
        return top if self._inside(top) else ()

    def _splits_in(self, parent: Folder) -> dict[str, Annotation]:
        """Each subfolder's split, or nothing if they are classes, as `bullet_train` and `test_tube` are."""
        names = self._inside(parent)
        families: dict[tuple[str, ...], dict[str, str]] = {}
        for name in sorted(names):
            if split := split_in_name(name):
                rest = tuple(word for word in words_of(name) if word != split and word not in _FILLERS)
                families.setdefault(rest, {})[name] = split
        known = {
            name: split
            for rest, family in families.items()
            if len(set(map(role_of, family.values()))) > 1 or not rest
            for name, split in family.items()
        }
        others = names - known.keys()
        expected = all(_OTHER_SPLITS & set(words_of(name)) or split_in_name(name) for name in others)
        several = len(set(map(role_of, known.values()))) > 1
        has_classes = any(self._inside((*parent, name)) for name in known)
        if not known or len(names) < 2 or not (expected or (several and has_classes)):
            return {}
        if not several and not has_classes and any(map(split_in_name, others)):
            return {}
        return {name: None if _says_unlabelled(name) else name.lower() for name in others} | known

    def _wrappers_in_splits(self) -> dict[str, int]:
        """How many levels lie between each split's folder and its classes."""
        skipped = {}
        lone = {frozenset(self._inside((*self._top, name))) for name in self._splits}
        for name in self._splits:
            folder = (*self._top, name)
            while len(inside := self._inside(folder)) == 1:
                (only,) = inside
                is_shared = lone == {frozenset(inside)} and len(self._inside((*folder, only))) > 1
                is_echo = only == folder[-1] or split_in_name(only) == self._splits[name] is not None
                if not (is_shared or is_echo or only_says_images(only)):
                    break
                folder += (only,)
            skipped[name] = len(folder) - len(self._top)
        return skipped

    def place(self, folder: Folder) -> tuple[Annotation, Annotation]:
        """The label and the split of a folder's images."""
        parts = folder[len(self._top) :]
        if not parts:
            return None, None
        if self._splits:
            label = next(iter(parts[self._skipped[parts[0]] :]), None)
            split = self._splits[parts[0]]
            is_class = split and label and not _says_unlabelled(label)
            # Another folder beside the splits may hold a second copy of them.
            return label if is_class and (role_of(split or "") or not role_of(label or "")) else None, split
        depths = (depth for depth in range(len(folder)) if self._inner.get(folder[:depth]))
        split = next((self._inner[folder[:depth]][folder[depth]] for depth in depths), None)
        is_one_heap = self._breadth(self._top) == 1 and only_says_images(parts[-1])
        return None if parts[0].lower() in UNLABELLED or is_one_heap else parts[0], split

    def subjects(self, folders: Iterable[Folder]) -> dict[Folder, str]:
        """Each folder's group, if the folders within the classes are plainly patients, slides or the like."""
        found = {}
        of_classes = dict[str, set[str]]()
        for folder in folders:
            if label := self.place(folder)[0]:
                parts = folder[len(self._top) :]
                below = parts[parts.index(label) + 1 :]
                if name := next(
                    (each for each in below if not (role_of(each) or only_says_images(each))), None
                ):
                    found[folder] = name
                    of_classes.setdefault(label, set()).add(name)
        is_forked = any(len(names) > 1 for names in of_classes.values())
        return found if is_forked and all(map(_names_a_subject, found.values())) else {}

    def _fork(self, folder: Folder) -> Folder | None:
        """The first place below a class where the tree parts into anything but splits."""
        inside = sorted(self._inside(folder))
        if len(inside) > 1 and not self._inner.get(folder):
            return folder
        return next(filter(None, (self._fork((*folder, name)) for name in inside)), None)

    def doubts(self, source: str) -> list[str]:
        """Where the folders that are taken for classes may be something else."""
        trained = sorted(name for name, split in self._splits.items() if role_of(split or "") == TRAIN)
        parent = (*self._top, *trained[:1])
        for _ in range(self._skipped[trained[0]] - 1 if trained else 0):
            parent += tuple(self._inside(parent))
        if self._splits and not trained:
            return []
        classes = sorted(self._inside(parent))
        taken = f"The classes of {source} are taken to be {abbreviate(classes)}."
        for name in classes:
            if not may_hold_masks(name) and (fork := self._fork((*parent, name))):
                inside = abbreviate(sorted(self._inside(fork)))
                path = "/".join((source.rstrip("/"), *parent, name))
                return [
                    f"{taken} If the folders further down ({inside}) are the classes, give {path} or a "
                    "table. If they are groups, such as patients, give a table with a `group` column."
                ]
        if len(classes) > 1 and all(map(_is_a_part, classes)):
            return [f"{taken} If those are only parts of a download, give a table of labels."]
        return []


def annotated(
    listing: Listing, source: str, findings: Findings, side: SplitFiles
) -> Iterator[tuple[str, Annotation, Annotation, Annotation]]:
    """Each path with its label, split and group."""
    layout = Layout(listing)
    places = {folder: layout.place(folder) for folder, _ in listing.runs}
    if subjects := layout.subjects(places):
        names = abbreviate(dict.fromkeys(subjects.values()))
        findings.notices.append(f"In {source}, the folders within the classes ({names}) are the groups.")
    else:
        findings.warnings += layout.doubts(source)
    listed = {}
    if side.names and not {role_of(split or "") for _, split in places.values()} - {TRAIN, None}:
        listed = side.splits([path for _, path in listing.paths()], source, findings)
    labels = {}
    flat = {
        at
        for at, (label, split) in places.items()
        if not label and role_of(split or "") in (VALIDATION, TEST)
    }
    if flat and side.label_lists:
        classes = {label for label, _ in places.values() if label}
        labels = side.labels([path for at, path in listing.paths() if at in flat], classes, source, findings)
    for folder, path in listing.paths():
        label, split = places[folder]
        yield (
            path,
            labels.get(path, label),
            listed.get(path, split),
            subjects.get(folder) or original_of(path),
        )
