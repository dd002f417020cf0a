"""The labels and splits that images' places in a tree of folders imply."""

import re
from collections.abc import Iterable, Iterator

from dinocli.data.sources.columns import SUBJECT_FOLDER
from dinocli.data.sources.file_names import original_of
from dinocli.data.sources.image_set import Annotation, Findings
from dinocli.data.sources.not_data import Folder, Listing, may_hold_masks, only_says_images
from dinocli.data.sources.split_files import SplitFiles
from dinocli.data.sources.splits import TRAIN, UNLABELLED, role_of, split_in_name, words_of
from dinocli.errors import some

# Beside train and test, these name no class either.
_OTHER_SPLITS = {*UNLABELLED, "extra", "pred", "predict", "prediction", "inference", "query"}
_PARTS = {"part", "batch", "chunk", "shard", "fold"}
_FILLERS = {"set", "data", "dataset", "images", "split"}


def _says_unlabelled(name: str) -> bool:
    return any(word in UNLABELLED for word in words_of(name))


def _is_a_part(name: str) -> bool:
    """As `part_1` and `images_001` are."""
    words = words_of(name)
    return bool(_PARTS & set(words)) or only_says_images("".join(words))


def _names_a_subject(name: str) -> bool:
    """As `patient_a` and `P017` do. `40X` is a magnification, and `n01440764` or `001.Albatross` a class."""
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
            label, split = next(iter(parts[self._skipped[parts[0]] :]), None), self._splits[parts[0]]
            is_class = split and label and not _says_unlabelled(label)
            # Another folder beside the splits may hold a second copy of them.
            return label if is_class and (role_of(split or "") or not role_of(label or "")) else None, split
        depths = (depth for depth in range(len(folder)) if self._inner.get(folder[:depth]))
        split = next((self._inner[folder[:depth]][folder[depth]] for depth in depths), None)
        is_one_heap = self._breadth(self._top) == 1 and only_says_images(parts[-1])
        return None if parts[0].lower() in UNLABELLED or is_one_heap else parts[0], split

    def subjects(self, folders: Iterable[Folder]) -> dict[Folder, str]:
        """Each folder's group, if the folders within the classes are plainly patients, slides or the like."""
        found, of_classes = {}, dict[str, set[str]]()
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
        taken = f"The classes of {source} are taken to be {some(classes)}."
        for name in classes:
            if not may_hold_masks(name) and (fork := self._fork((*parent, name))):
                inside, path = some(sorted(self._inside(fork))), "/".join((source.rstrip("/"), *parent, name))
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
        names = some(dict.fromkeys(subjects.values()))
        findings.notices.append(f"In {source}, the folders within the classes ({names}) are the groups.")
    else:
        findings.warnings += layout.doubts(source)
    listed = {}
    if side.names and not {role_of(split or "") for _, split in places.values()} - {TRAIN, None}:
        listed = side.splits([path for _, path in listing.paths()], source, findings)
    for folder, path in listing.paths():
        label, split = places[folder]
        yield path, label, listed.get(path, split), subjects.get(folder) or original_of(path)
