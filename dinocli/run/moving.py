"""Following a run's images and starting model to their new place, when a project was moved or renamed."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dinocli.errors import log
from dinocli.recipe.keys import changed, flatten
from dinocli.recipe.schema import Recipe

_PATH_KEYS = ("data.train", "data.eval", "model.init")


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


def follow_a_move(requested: Recipe, record: dict[str, Any], folder: Path) -> tuple[Recipe, dict[str, Any]]:
    """Both, with today's paths. Any other change of path is left to be refused as another recipe."""
    wanted, stored, moves = flatten(requested), dict[str, Any](), dict[str, str]()
    if "folder" in record:
        moves = moved_folders([record["folder"]], [os.path.abspath(folder)])

    def follow(old: str, new: str, may_be_anywhere: bool) -> tuple[str, str]:
        if not os.path.isabs(old):  # standard input, or a hub id
            return old, new
        beside = after_moves(old, moves)
        if new == old:  # the run's own recipe.yaml
            return (beside, beside) if not _exists(old) and _exists(beside) else (old, new)
        if new == beside or (may_be_anywhere and not _exists(old)):
            moves.update(moved_folders([old], [new]))
            return new, new
        return old, new

    for key in _PATH_KEYS:
        old, new = (
            each if isinstance(each, list) else [each] for each in (record["requested"][key], wanted[key])
        )
        if len(old) == len(new) and None not in (*old, *new):
            then, now = zip(
                *(follow(*pair, key != "model.init") for pair in zip(old, new, strict=True)), strict=True
            )
            stored[key], wanted[key] = (
                list(each) if key == "data.train" else each[0] for each in (then, now)
            )
    if stored := {key: value for key, value in stored.items() if value != record["requested"][key]}:
        log.info(f"The project has moved. The run follows its {' and '.join(stored)}.")
    as_now = {name: record[name] | stored for name in ("requested", "resolved")}
    return changed(requested, {key: wanted[key] for key in stored}), record | as_now | {
        "paths_were": record["requested"]
    }
