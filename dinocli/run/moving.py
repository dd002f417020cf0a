"""Following a run's images and starting model to their new place, when a project was moved or renamed."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dinocli.errors import log
from dinocli.recipe.keys import MODEL_KEYS, changed, flatten
from dinocli.recipe.schema import Recipe

_PATH_KEYS = ("data.train", "data.eval", *MODEL_KEYS)


def _exists(source: str) -> bool:
    """A pattern's folder stands for it."""
    fixed = re.split(r"[*?\[{]", source)[0]
    return os.path.exists(source) or (fixed != source and os.path.exists(os.path.dirname(fixed)))


def moved_folders(then: Sequence[str], now: Sequence[str]) -> dict[str, str]:
    """What changed in each path, without the end that stayed the same."""
    moves = {}
    for old, new in zip(then, now, strict=False):
        while old != new and os.path.basename(old) == os.path.basename(new) != "":
            old, new = os.path.dirname(old), os.path.dirname(new)
        moves[old] = new
    return {old: moves[old] for old in sorted(moves, key=len, reverse=True)}


def after_moves(path: str, moves: Mapping[str, str]) -> str:
    for old, new in moves.items():
        if path == old or path.startswith((old.rstrip(os.sep) + os.sep, old + "#")):
            rest = path[len(old) :]
            return new + rest if rest[:1] in ("", "#") else os.path.join(new, rest.lstrip(os.sep))
    return path


def _follow(old: str, new: str, moves: dict[str, str], may_be_anywhere: bool) -> tuple[str, str]:
    """Today's form of the stored path and of the requested one. It adds what it learns to `moves`."""
    if not os.path.isabs(old):  # standard input, or a hub id
        return old, new
    beside = after_moves(old, moves)
    if new == old:  # the run's own recipe.yaml
        return (beside, beside) if not _exists(old) and _exists(beside) else (old, new)
    if new == beside or (may_be_anywhere and not _exists(old)):
        moves.update(moved_folders([old], [new]))
        return new, new
    return old, new


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def follow_a_move(requested: Recipe, record: dict[str, Any], folder: Path) -> tuple[Recipe, dict[str, Any]]:
    """Both, with today's paths. Any other change of path is left to be refused as another recipe."""
    were, given = record["requested"], flatten(requested)
    moves = moved_folders([record["folder"]], [os.path.abspath(folder)]) if "folder" in record else {}
    stored, wanted = {}, {}
    for key in _PATH_KEYS:
        old, new = _as_list(were.get(key)), _as_list(given[key])
        if len(old) != len(new) or None in (*old, *new):
            continue
        pairs = [_follow(*pair, moves, key not in MODEL_KEYS) for pair in zip(old, new, strict=True)]
        then, now = map(list, zip(*pairs, strict=True))
        if then != old:
            stored[key], wanted[key] = (then, now) if key == "data.train" else (then[0], now[0])
    if stored:
        log.info(f"The project has moved. The run follows its {' and '.join(stored)}.")
    as_now = {name: record[name] | stored for name in ("requested", "resolved")}
    return changed(requested, wanted), record | as_now | {"paths_were": were}
