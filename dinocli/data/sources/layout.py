"""The labels and splits that images' places in a tree of folders imply."""

from collections.abc import Iterator

from dinocli.data.sources.file_names import original_of
from dinocli.data.sources.image_set import Annotation
from dinocli.data.sources.not_data import Folder, Listing, only_says_images
from dinocli.data.sources.splits import TRAIN, UNLABELLED, role_of, split_in_name, words_of
from dinocli.errors import some

# Beside train and test, these name no class either.
_OTHER_SPLITS = {*UNLABELLED, "extra", "pred", "predict", "prediction", "inference", "query"}
_FILLERS = {"set", "data", "dataset", "images", "split"}


def _says_unlabelled(name: str) -> bool:
    return any(word in UNLABELLED for word in words_of(name))


class Layout:
    def __init__(self, listing: Listing) -> None:
        self._below = listing.subfolders()
        self._top = self._unwrapped()
        self._splits = self._splits_in(self._top)
        # Where the split comes second, as in cat/train and cat/test.
        inner = {name: self._splits_in((*self._top, name)) for name in self._inside(self._top)}
        self._inner = inner if not self._splits and all(inner.values()) else {}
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
            return label if split and not _says_unlabelled(label or "") else None, split
        split = self._inner[parts[0]][parts[1]] if self._inner and len(parts) > 1 else None
        return None if parts[0].lower() in UNLABELLED else parts[0], split

    def doubts(self, source: str) -> list[str]:
        """Where the classes could as well be the folders further down."""
        if self._splits:
            trained = [name for name, split in self._splits.items() if role_of(split or "") == TRAIN]
            parents = [(*self._top, name) for name in trained if self._skipped[name] == 1][:1]
        else:
            parents = [self._top]
        for parent in parents:
            classes = sorted(self._inside(parent))
            deeper = {name: (*parent, name) for name in classes}
            if self._inner:
                deeper = {
                    name: max(((*at, split) for split in sorted(self._inside(at))), key=self._breadth)
                    for name, at in deeper.items()
                }
            if forks := [at for at in deeper.values() if self._breadth(at) > 1]:
                inside, fork = some(sorted(self._inside(forks[0]))), "/".join(forks[0][: len(parent) + 1])
                return [
                    f"The classes of {source} are taken to be {some(classes)}. If they are the folders "
                    f"further down ({inside}), give {fork} in it, or a table."
                ]
        return []


def annotated(
    listing: Listing, source: str, doubts: list[str]
) -> Iterator[tuple[str, Annotation, Annotation, Annotation]]:
    """Each path with its label, split and group."""
    layout = Layout(listing)
    doubts += layout.doubts(source)
    places = {folder: layout.place(folder) for folder, _ in listing.runs}
    for folder, path in listing.paths():
        yield path, *places[folder], original_of(path)
