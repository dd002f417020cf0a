"""The IMAGES argument of a function: paths, pictures in memory, or an embedding file."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy.typing as npt
from PIL import Image

from dinocli.data.finding import find_images, has_table, refuse_unused_columns
from dinocli.data.image_set import ImageSet, InMemory
from dinocli.embedding.embeddings import Labelled
from dinocli.embedding.rows import holds_embeddings, read_embeddings
from dinocli.options import Columns, Options

PathLike = str | os.PathLike[str]
Pixels = Image.Image | npt.NDArray[Any]
Images = PathLike | Pixels | Iterable[PathLike] | Iterable[Pixels]


def path_names(paths: PathLike | Sequence[PathLike]) -> list[str]:
    return [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(path) for path in paths]


class ImagesArgument:
    """Paths are listed only when they are asked for."""

    def __init__(self, images: Any, options: dict[str, Any]) -> None:
        is_pixels = isinstance(images, Image.Image) or getattr(images, "ndim", 0) > 1
        items: Any = (
            [images] if isinstance(images, str | os.PathLike) else images if is_pixels else list(images)
        )
        self.is_in_memory = is_pixels or not all(isinstance(each, str | os.PathLike) for each in items)
        self.paths = [] if self.is_in_memory else path_names(items)
        self._in_memory = InMemory.of(items) if self.is_in_memory else None
        self.options = Options(**options)
        if self._in_memory:  # a row that is left out would shift the others unseen
            self.options = replace(self.options, strict=True)

    def images(self, for_labels: bool = False) -> ImageSet:
        refuse_unused_columns(self.paths, self.options.columns)
        return self._in_memory or find_images(self.paths, self.options.columns, for_labels)

    def listed(self, columns: Columns) -> ImageSet:
        return self._in_memory or find_images(self.paths, columns, for_labels=False)

    def unlabelled(self, examples: Sequence[str] = (), with_groups: bool = False) -> Labelled:
        """Images or an embedding file, without labels. Column options may be meant for `examples`."""
        columns = self.options.columns
        beside = [name for name in examples if not holds_embeddings(name)]
        own = [name for name in self.paths if not holds_embeddings(name)]
        group = columns.group if with_groups and has_table(own) else None
        refuse_unused_columns(own + beside, Columns(columns.path))
        refuse_unused_columns(
            beside, replace(columns, path=None, group=None if group else columns.group), "as examples"
        )
        if len(self.paths) == 1 and holds_embeddings(self.paths[0]):
            return read_embeddings(Path(self.paths[0]))
        return self._in_memory or find_images(
            self.paths, replace(columns.for_paths, group=group), for_labels=False, uses_groups=with_groups
        )
