"""Splits that a set keeps in files beside its images, such as `test.txt` or `train_test_split.txt`."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from dinocli.data.sources.column_roles import column_roles
from dinocli.data.sources.columns import Columns
from dinocli.data.sources.file_names import extension, is_image
from dinocli.data.sources.image_set import Findings
from dinocli.data.sources.splits import TEST, TRAIN, VALIDATION, role_of, truth_of, words_of
from dinocli.data.sources.tables import Table
from dinocli.errors import UserError, counted, some

_TEXT, _TABLES, _BINARY = ("txt", "lst", "list", "json", "jsonl"), ("csv", "tsv"), ("mat", "xlsx", "xls")
_SPLIT_WORDS = {"split", "splits", "partition"}
_FILLERS = {"list", "set", "ids", "id", "images", "files", "data"}
_INDEX = "images.txt"  # in CUB's layout it numbers the paths, and the split's file gives those numbers
Entries = Iterator[tuple[str, str]]  # how an image is written, and its split


def _words(name: str) -> set[str]:
    stem = posixpath.splitext(posixpath.basename(name))[0]
    return {word.removesuffix("list") or word for word in words_of(stem)}


def _roles(name: str) -> set[str]:
    return set(filter(None, map(role_of, _words(name))))


def may_list_splits(name: str) -> bool:
    """`test_0042.json` belongs to one image. A table at the top may have a column of splits."""
    kind, base = extension(name), posixpath.basename(name)
    if base == _INDEX or (kind in _TABLES and base == name and not re.search(r"\d{3}", base)):
        return True
    is_own = re.search(r"(?<!\d)(?!(?:19|20)\d\d\D)\d{3}", base)  # but COCO's lists end in a year
    return (
        kind in _TEXT + _TABLES + _BINARY and not is_own and bool(_roles(name) or _SPLIT_WORDS & _words(name))
    )


class _Images:
    """Finds images as lists write them: with or without their folders and their extension."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            self._by_stem[posixpath.splitext(posixpath.basename(path))[0]].append(path)
        self.count = sum(map(len, self._by_stem.values()))

    def find(self, written: str) -> list[str]:
        """Of several with that stem, those that share the most folders with it."""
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
    names: list[str] = field(default_factory=list)

    def _lines(self, name: str) -> list[str]:
        return self.read(name).decode("utf-8-sig", "surrogateescape").splitlines()

    def _entries(self, name: str, images: _Images) -> list[tuple[str, str]]:
        kind, roles, lines = extension(name), _roles(name), self._lines(name)
        role = min(roles) if len(roles) == 1 else None
        if kind.startswith("json"):
            values = map(json.loads, filter(None, lines) if kind == "jsonl" else ["".join(lines)])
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
            return all(role_of(word) or word in _SPLIT_WORDS | _FILLERS for word in words)
        is_whole = _SPLIT_WORDS & words or {TRAIN, TEST} <= _roles(name)
        return bool(is_whole) and sum(map(bool, self._lines(name))) >= images.count

    def splits(self, paths: Sequence[str], source: str, findings: Findings) -> dict[str, str]:
        """By path. A file none of whose lines match an image is about something else."""
        images, splits, followed, unclear = _Images(paths), dict[str, str](), list[str](), []
        for name in (name for name in self.names if posixpath.basename(name) != _INDEX):
            try:
                entries = [] if extension(name) in _BINARY else self._entries(name, images)
            except (ValueError, UserError):  # it is not what its extension says
                entries = []
            matches = [(path, split) for written, split in entries for path in images.find(written)]
            for path, split in matches:
                if (splits.setdefault(path, split) == TRAIN) != (split == TRAIN):
                    findings.unclear_splits.append(
                        f"The lists of {source} ({some([*followed, name])}) put {path} both in train "
                        "and out of it."
                    )
                    return {}
            followed += [name] if matches else []
            unclear += [name] if not matches and self._is_unclear(name, images) else []
        held_out = sum(split in (VALIDATION, TEST) for split in splits.values())
        if not 0 < held_out < len(paths):
            if unclear:
                findings.unclear_splits.append(
                    f"{source} keeps its splits in files that dino cannot follow ({some(unclear)})."
                )
            return {}
        findings.notices.append(
            f"In {source}, {counted(held_out, 'image is', 'images are')} held out by {some(followed)}."
        )
        return splits if TRAIN in splits.values() else dict.fromkeys(paths, TRAIN) | splits
