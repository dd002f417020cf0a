"""Resuming a run: its stored recipe and list of images, also after its data has moved."""

import json
import os
import re
import shlex
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dinocli import distributed
from dinocli.data.image_set import Column, Cut, ImageSet, ImageSetBuilder, Places, Tiles
from dinocli.data.shards import ANY_COLUMN
from dinocli.errors import UserError, abbreviate, counted, log, shown
from dinocli.files import atomic_write
from dinocli.hardware import choose_hardware
from dinocli.options import DecodeOptions
from dinocli.training.folder import RunFolder
from dinocli.training.plan import Plan
from dinocli.training.planner import Inputs, settled_planner
from dinocli.training.recipe.keys import (
    FOLLOWING_KEYS,
    LENGTH_KEYS,
    MODEL_KEYS,
    changed,
    flatten,
    from_values,
)
from dinocli.training.recipe.schema import Recipe
from dinocli.training.start import measure_inputs
from dinocli.weights.native import architecture_from

_PATH_KEYS = ("data.train", "data.eval", "data.examples", *MODEL_KEYS)


def _exists(source: str) -> bool:
    """A pattern's folder stands for it."""
    fixed = re.split(r"[*?\[{]", source)[0]
    return os.path.exists(source) or (fixed != source and os.path.exists(os.path.dirname(fixed)))


def moved_folders(then: Sequence[str], now: Sequence[str]) -> dict[str, str]:
    """What changed in each path, without the end that stayed the same."""
    moves = {}
    for old, new in zip(then, now, strict=False):
        while old != new and os.path.basename(old) == os.path.basename(new) != "":
            old = os.path.dirname(old)
            new = os.path.dirname(new)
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
    were = record["requested"]
    given = flatten(requested)
    moves = moved_folders([record["folder"]], [os.path.abspath(folder)]) if "folder" in record else {}
    stored = {}
    wanted = {}
    for key in _PATH_KEYS:
        old = _as_list(were.get(key))
        new = _as_list(given[key])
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


_COLUMNS = ("containers", "labels", "splits", "groups")
_OF_TILES = ("files", "boxes", "scale", "sizes", "is_slow")


def _changed_at(path: str) -> int:
    return os.stat(path).st_mtime_ns if os.path.exists(path) else 0


def _places(images: ImageSet, sources: Sequence[str]) -> set[str]:
    """The files and folders whose dates change when an image is added or removed."""
    places = {*sources, *images.containers.names}
    for folder in {os.path.dirname(path) for path in images.paths()}:
        while (
            folder not in places and folder != os.path.dirname(folder) and folder.startswith(tuple(sources))
        ):
            places.add(folder)
            folder = os.path.dirname(folder)
    return places


def save_index(path: Path, images: ImageSet, sources: Sequence[str]) -> None:
    """Tiles are stored as they were cut, beside the list of their files."""
    cut: dict[str, Any] = {}
    if tiles := images.tiles:
        images = tiles.cut.whole
        cut = {"files": tiles.files, "boxes": tiles.places.boxes}
        cut |= {"scale": tiles.cut.scales, "sizes": tiles.cut.sizes, "is_slow": tiles.cut.is_slow}
    columns: dict[str, Column] = {name: getattr(images, name) for name in _COLUMNS}
    notes = {
        "sources": list(sources),
        "names": {name: column.names for name, column in columns.items()},
        "dates": {place: _changed_at(place) for place in _places(images, sources)},
    }
    with atomic_write(path) as staged:
        np.savez(
            staged,
            text=np.frombuffer(images.text, np.uint8),
            spans=images.spans,
            members=images.members,
            notes=np.frombuffer(json.dumps(notes).encode(), np.uint8),
            codes=np.stack([column.codes for column in columns.values()]),
            **cut,
        )


def _moved(images: ImageSet, moves: Mapping[str, str]) -> ImageSet:
    moved = ImageSetBuilder()
    for row, path in enumerate(images.paths()):
        container = images.containers[row]
        group = images.groups[row]
        if container:  # a sample's group is named after its shard
            container = after_moves(container, moves)
            group = group and after_moves(group, moves)
        label = images.labels[row]
        split = images.splits[row]
        member = int(images.members[row])
        moved.add(after_moves(path, moves), label, split, group, container, member)
    return moved.build()


def load_index(
    path: Path, then: Sequence[str], now: Sequence[str], list_again: Callable[[], ImageSet], may_write: bool
) -> ImageSet:
    """The stored list. Folders are listed again only if their dates changed, to name the differences.

    `then` and `now` are the sources, which differ after a move.
    """
    try:
        with np.load(path) as arrays:
            notes = json.loads(arrays["notes"].tobytes())
            columns = {
                name: Column(codes, tuple(notes["names"][name]))
                for name, codes in zip(_COLUMNS, arrays["codes"], strict=True)
            }
            images = ImageSet(
                text=arrays["text"].tobytes(),
                spans=arrays["spans"],
                members=arrays["members"],
                tiles=None,
                masks=None,
                **columns,
            )
            cut = {name: arrays[name] for name in _OF_TILES} if "boxes" in arrays else {}
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path} is missing or damaged, so the run cannot go on. Start again with --overwrite."
        ) from error
    then = notes.get("sources", then)  # version 1 lacks them
    moves = moved_folders(then, now) if list(then) != list(now) else {}
    images = _moved(images, moves) if moves else images
    if any(_changed_at(after_moves(place, moves)) != date for place, date in notes["dates"].items()):
        current = list_again()
        if moves and 2 * len(set(images.paths()).intersection(current.paths())) < len(images):
            raise UserError(
                f"{abbreviate(now)} does not hold the images that the run began with, in "
                f"{abbreviate(then)}. Give their "
                "new place, or give --out another folder."
            )
        _name_changes(images, current)
    if cut:
        scales = np.broadcast_to(cut["scale"], len(images))  # version 2 has one for all files
        shared = Cut(images, scales, cut["sizes"], cut["is_slow"])
        images = ImageSet.of_tiles(Tiles(shared, cut["files"], Places(cut["boxes"])))
    if moves and may_write:
        save_index(path, images, now)
    return images


def _name_changes(stored: ImageSet, current: ImageSet) -> None:
    then, now = ({path: row for row, path in enumerate(images.paths())} for images in (stored, current))
    kept = [(path, row, now[path]) for path, row in then.items() if path in now]
    columns = [(getattr(stored, name), getattr(current, name)) for name in ("labels", "splits", "groups")]
    kinds = {
        "added": now.keys() - then.keys(),
        "removed": then.keys() - now.keys(),
        "relabelled": {
            path for path, old, new in kept if any(one[old] != other[new] for one, other in columns)
        },
        "moved within an archive": {
            path for path, old, new in kept if (stored.members[old] ^ current.members[new]) & ANY_COLUMN
        },
    }
    changes = "; ".join(
        f"{counted(len(paths), 'image')} {what} ({abbreviate(sorted(paths))})"
        for what, paths in kinds.items()
        if paths
    )
    remedy = "start a new run with this one as model.init."
    if kinds["moved within an archive"] or (kinds["removed"] and stored.containers.used):
        raise UserError(
            f"The archives changed since the run began: {changes}. Put the old ones back, or {remedy}"
        )
    if changes:
        log.warning(
            f"Since the run began: {changes}. It goes on with its first list and labels, so new images are "
            f"left out and missing ones are skipped. To use the new list, {remedy}"
        )


_HARMLESS = (
    "description",
    "train.log_every",
    "train.eval_every",
    "train.checkpoint_every",
    "train.keep_every",
)
_ROUNDING = (
    "train.precision",
    "train.micro_batch_size",
    "train.threads",
    "train.compile",
    "train.parallel",
    "train.activation_checkpointing",
)


def _differences(requested: Recipe, record: dict[str, Any]) -> dict[str, Any]:
    # Keys that are newer than the run had their defaults in it.
    defaults = flatten(Recipe())
    first = defaults | record["requested"]
    resolved = defaults | record["resolved"]
    wanted = flatten(requested)
    # A model's path is made absolute only while it exists, and a resume does not need it.
    for key in MODEL_KEYS:
        if wanted[key] and os.path.abspath(wanted[key]) == first[key]:
            del wanted[key]
    if wanted["eval.k"] is None and first["eval.k"] == 20:  # the default that earlier releases stored
        del wanted["eval.k"]
    if wanted["train.batch_size"] == "auto":  # it may follow the clock, and the run has made its choice
        del wanted["train.batch_size"]
    if "data.fit" not in requested.given:  # the default was crop in earlier releases
        del wanted["data.fit"]
    # These held a default only for want of a value, so that default is a change when it is given now.
    first |= {
        key: resolved[key] for key in FOLLOWING_KEYS if key in requested.given and key not in record["given"]
    }
    return {key: value for key, value in wanted.items() if value not in (first[key], resolved[key])}


def check_same_run(requested: Recipe, record: dict[str, Any], folder: RunFolder) -> None:
    first = flatten(Recipe()) | record["requested"]
    first |= {
        key: record["resolved"].get(key, first[key]) for key in FOLLOWING_KEYS if key not in record["given"]
    }
    forbidden = {
        key: value
        for key, value in _differences(requested, record).items()
        if key not in _HARMLESS + _ROUNDING
    }
    if not forbidden:
        return
    lines = [f"  {key}: was {shown(first[key])}, is now {shown(value)}" for key, value in forbidden.items()]
    advice = "Undo that to resume, give --out another folder, or start again with --overwrite."
    if forbidden.keys() & set(LENGTH_KEYS):
        advice += " To train further, start a new run with this one as model.init."
    stored = shlex.join(["dino", "train", str(folder.recipe), "--out", str(folder.path)])
    lines += [advice, f"To resume it as it was: {stored}"]
    raise UserError("\n".join([f"{folder.path} holds a run with another recipe:", *lines]))


def resumed_plan(
    requested: Recipe,
    record: dict[str, Any],
    device: str,
    decoding: DecodeOptions,
    images: ImageSet,
    labelled: ImageSet | None,
) -> Plan:
    stored = from_values(record["resolved"])
    wanted = flatten(requested)
    recipe = changed(stored, {key: wanted[key] for key in _HARMLESS + _ROUNDING if wanted[key] != "auto"})
    device_type = choose_hardware(device).device.type
    changes = []
    if device_type != record["device"]:
        changes.append(f"the device ({record['device']} to {device_type})")
        recipe = changed(recipe, {key: wanted[key] for key in _ROUNDING})
    if distributed.world_size() != record["ranks"]:
        changes.append(f"the ranks ({record['ranks']} to {distributed.world_size()})")
        recipe = changed(recipe, {"train.threads": wanted["train.threads"]})
    plan = settled_planner(
        from_values(record["requested"], dict.fromkeys(record["given"], 0)),
        recipe,
        Inputs(choose_hardware(device, recipe.train.precision), decoding, images, labelled),
        measure_inputs(recipe, images, decoding)[1],  # nothing is left to measure
        architecture_from(record["architecture"]),
    ).plan()
    plan = replace(plan, origin=record.get("origin", {}))
    if stored.train.course:  # a run in minutes goes on by the clock
        plan = replace(plan, minutes=record["requested"]["train.minutes"])
    before = flatten(stored)
    after = flatten(plan.recipe)
    changes += [
        f"{key} ({shown(before[key])} to {shown(after[key])})"
        for key in _ROUNDING
        if before[key] != after[key]
    ]
    if changes:
        log.warning(f"Changed {', '.join(changes)}. The result will not equal an unbroken run's bit for bit.")
    return plan
