"""Cutting a set's files into tiles, each of which then counts as an image."""

import time
from dataclasses import dataclass, field, replace

import numpy as np

from dinocli.data.decode import blank
from dinocli.data.decode.bad_files import BadFiles
from dinocli.data.decode.decoding import DecodeIssues, checked, reading
from dinocli.data.decode.options import DecodeOptions, Tiling
from dinocli.data.decode.raster import Unreadable
from dinocli.data.decode.scenes import scene_of
from dinocli.data.sources.image_set import Cut, ImageSet, Indices, Tiles
from dinocli.data.sources.places import Box, Places, file_and_box
from dinocli.data.views.randomness import fixed_sample
from dinocli.errors import UserError, counted, log, some

MOST_TILES = 20_000_000  # their list takes about 3 GB
_SECONDS_BETWEEN_NOTICES = 10


def _starts(length: int, side: int, step: int) -> list[int]:
    return [*range(0, length - side, step), length - side]


def grid_of(width: int, height: int, side: int, step: int) -> Indices:
    """Boxes, row by row. The last row and column are moved inward."""
    if (width // step) * (height // step) > MOST_TILES:
        raise Unreadable(f"it would give more than {MOST_TILES:,} tiles")
    lefts, tops = (
        each.ravel() for each in np.meshgrid(_starts(width, side, step), _starts(height, side, step))
    )
    return np.stack([lefts, tops, lefts + side, tops + side], axis=1).astype(np.int64)


def for_stitching(options: DecodeOptions, keeps_blank: bool = True) -> DecodeOptions:
    """Tiles that only touch would show their edges. What is sought may be a speck on a blank ground."""
    tiling = options.tiling
    if not tiling.size:
        return options
    overlap = tiling.size // 4 if tiling.overlap is None else tiling.overlap
    return replace(
        options, tiling=replace(tiling, overlap=overlap, keeps_blank=keeps_blank or tiling.keeps_blank)
    )


@dataclass
class _Cutter:
    cut: Cut
    options: DecodeOptions
    keeps_small: bool
    blanks: int = 0
    small: list[int] = field(default_factory=list)  # files that were taken whole
    named: int = 0  # rows that gave their own box
    done: int = 0

    def __post_init__(self) -> None:
        tiling, self._said = self.options.tiling, time.monotonic()
        size = tiling.size or 0
        self._side, self._step = (
            round(each / self.cut.scale) for each in (size, size - (tiling.overlap or 0))
        )

    def __call__(self, file: int, named: Box | None) -> Places:
        scene = scene_of(self.cut, file, self.options)
        width, height = self.cut.sizes[file] = scene.width, scene.height
        self.cut.is_slow[file] = scene.is_slow
        checked(scene.read((0, 0, 1, 1), 1), self.options)
        boxes = np.array([named or (0, 0, width, height)], np.int64)
        if named and not (named[0] < named[2] <= width and named[1] < named[3] <= height):
            raise Unreadable(f"the box is not within its {width:,}×{height:,} pixels")
        if not named and self._side > min(width, height):
            if not self.keeps_small:
                raise Unreadable(
                    f"its {width:,}×{height:,} pixels are too few for a tile of {self._side:,}; give a "
                    "smaller --tile"
                )
            self.small.append(file)
        elif not named and self._side:
            boxes = grid_of(width, height, self._side, self._step)
            if not self.options.tiling.keeps_blank and not (self.keeps_small and len(boxes) == 1):
                boxes = self._without_blanks(file, boxes)
        self.named += bool(named)
        self._count(0)
        if (place := scene.georeference) is None or place.affine is None:
            return Places(boxes)
        return Places(boxes, place.map_boxes(boxes), np.full(len(boxes), place.crs))

    def _without_blanks(self, file: int, boxes: Indices) -> Indices:
        is_blank, places = np.zeros(len(boxes), bool), Places(boxes)
        for at in range(len(boxes)):
            with reading("", DecodeIssues()):  # a damaged tile is named when it is used
                scene = scene_of(self.cut, file, self.options)
                is_blank[at] = blank.is_blank(scene.read(places.box(at), min(blank.SIDE / self._side, 1)))
            self._count(1)
        self.blanks += int(is_blank.sum())
        return boxes[~is_blank]

    def _count(self, tiles: int) -> None:
        self.done += tiles
        if time.monotonic() - self._said > _SECONDS_BETWEEN_NOTICES:
            files = counted(int(self.cut.sizes.all(1).sum()), "file")
            log.info(f"Cutting: {files} so far, with {self.done:,} tiles checked for blanks.")
            self._said = time.monotonic()


def _joined(parts: list[Places]) -> Places:
    boxes = np.concatenate([each.boxes for each in parts])
    if all(each.map_boxes is None for each in parts):
        return Places(boxes)
    on_map = [
        np.full(each.boxes.shape, np.nan) if each.map_boxes is None else each.map_boxes for each in parts
    ]
    crs = [np.full(len(each.boxes), "") if each.crs is None else each.crs for each in parts]
    return Places(boxes, np.concatenate(on_map), np.concatenate(crs))


def _names_boxes(images: ImageSet) -> bool:
    return b"#" in images.text and any(file_and_box(path)[1] for path in images.paths())


def into_tiles(
    images: ImageSet, options: DecodeOptions, keeps_small: bool = False, silent: bool = False
) -> ImageSet:
    """The set as it is, unless there is a tile size or a path names a box.

    With `keeps_small`, a file that is too small for a tile is one itself, as examples often are.
    """
    tiling = options.tiling
    if tiling.is_given and not tiling.size:
        raise UserError("--tile-overlap, --tile-scale and --keep-blank need tiles. Give --tile N too.")
    if images.tiles or not (tiling.size or _names_boxes(images)):
        return images
    count, parts = len(images), dict[int, Places]()
    cut = Cut(images, tiling.scale or 1, np.zeros((count, 2), np.int64), np.zeros(count, bool))
    cutter, bad_files = (
        _Cutter(cut, options, keeps_small or tiling.is_inherited),
        BadFiles(count, options, silent),
    )
    total = 0
    for file, path in enumerate(images.paths()):
        with reading(path, issues := DecodeIssues()):
            parts[file] = cutter(file, file_and_box(path)[1])
            total += len(parts[file].boxes)
        bad_files.add(issues)
        if total > MOST_TILES:
            raise UserError(f"There are more than {MOST_TILES:,} tiles. Give fewer files, or larger tiles.")
    bad_files.report()
    cut.unreadable.update(bad_files.reasons)
    if not total:
        raise UserError(f"All {counted(cutter.blanks, 'tile')} are blank. --keep-blank keeps them.")
    if tiling.size and not silent:
        _say(tiling, cutter, total, len(parts))
    files = np.repeat(list(parts), [len(each.boxes) for each in parts.values()])
    return ImageSet.of_tiles(Tiles(cut, files, _joined(list(parts.values()))))


def sample_of_tiles(images: ImageSet, options: DecodeOptions, count: int) -> ImageSet:
    """Without cutting more files than that takes."""
    tiles = into_tiles(images.take(fixed_sample(len(images), count)), options, keeps_small=True, silent=True)
    return tiles.take(fixed_sample(len(tiles), count))


def _say(tiling: Tiling, cutter: _Cutter, tiles: int, files: int) -> None:
    whole, scale = len(cutter.small) + cutter.named, cutter.cut.scale
    if files > whole:
        text = f"Cut {counted(files - whole, 'file')} into {counted(tiles - whole, 'tile')}"
        text += f" of {tiling.size:,} px"
        text += f" at a scale of {scale:g}" if scale < 1 else ""
        text += (
            ", as the model or the embeddings had (--tile 0 takes them whole)."
            if tiling.is_inherited
            else "."
        )
        log.info(
            text
            + (f" Left out {cutter.blanks:,} as blank; --keep-blank keeps them." if cutter.blanks else "")
        )
    if cutter.small:
        names = some(map(cutter.cut.whole.path, cutter.small))
        log.warning(f"Took {counted(len(cutter.small), 'file')} whole, as too small for a tile ({names}).")
