"""A run's own copy of its list of images, so that a resume sees them in the same order."""

import json
import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dinocli.data.sources.image_set import Column, Cut, ImageSet, ImageSetBuilder, Tiles
from dinocli.data.sources.places import Places
from dinocli.data.sources.shards import ANY_COLUMN
from dinocli.errors import UserError, counted, log, some
from dinocli.files import atomic_write
from dinocli.run.moving import after_moves, moved_folders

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
        images, cut = tiles.cut.whole, {"files": tiles.files, "boxes": tiles.places.boxes}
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
        container, group = images.containers[row], images.groups[row]
        if container:  # a sample's group is named after its shard
            container, group = after_moves(container, moves), group and after_moves(group, moves)
        label, split, member = images.labels[row], images.splits[row], int(images.members[row])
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
                f"{some(now)} does not hold the images that the run began with, in {some(then)}. Give their "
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
        f"{counted(len(paths), 'image')} {what} ({some(sorted(paths))})"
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
