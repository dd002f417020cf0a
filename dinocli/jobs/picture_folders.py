"""The names in a folder with one picture for each image."""

import os
import re
from pathlib import Path

from dinocli.data.sources.image_set import ImageSet
from dinocli.errors import UserError, log

_NUMBERED = re.compile(r"(\.\w+)#([0-9_]+)$")  # a frame or a box, which would be lost with the suffix


def picture_names(images: ImageSet, reserved: str = "") -> list[str]:
    """Each image's stem. Where two would clash, all get their folders' names in front."""

    def clash(names: list[str]) -> int | None:
        seen = {reserved: -1}  # in lower case, as some file systems compare them
        return next(
            (row for row, name in enumerate(names) if seen.setdefault(name.lower(), row) != row), None
        )

    paths = [_NUMBERED.sub(r"-\2\1", os.path.abspath(path)) for path in images.paths()]
    names = [f"{Path(path).stem}.png" for path in paths]
    if clash(names) is None:
        return names
    root = os.path.commonpath([os.path.dirname(path) for path in paths])
    names = ["-".join(Path(path).relative_to(root).with_suffix(".png").parts) for path in paths]
    if (row := clash(names)) is not None:
        raise UserError(f"Two pictures would be named {names[row]}. Rename {images.path(row)}.")
    log.info("Some images share a stem, so each picture's name starts with its folders.")
    return names
