"""Cutting large images into tiles, and telling where they show nothing: no data, or bare glass."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dinocli.data.decode.decoding import BadFiles, DecodeIssues, checked, open_scene, reading, scene_of
from dinocli.data.decode.raster import Raster, Scene, Unreadable, Values, scaled, thinned
from dinocli.data.image_set import Box, Cut, ImageSet, Indices, Places, Tiles, file_and_box
from dinocli.data.loader import fixed_sample
from dinocli.data.names import SLIDE_EXTENSIONS, TIFF_EXTENSIONS, extension
from dinocli.data.stacks import file_in, with_pages_as_bands
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.options import DecodeOptions, Tiling

# Scanned glass is about 230 to 245 of 255, and varies by a few levels. A mark is far darker than that noise.
_DARKEST_GLASS = 200
_NOISE = 12
_MARK = 32
_FAINT_TISSUE = 0.01
_DARK_GROUND = 20


def _measured(raster: Raster) -> Values:
    """[pixels, bands]"""
    is_there = (
        np.isfinite(raster.values) if raster.missing is None else np.isfinite(raster.values) & ~raster.missing
    )
    return raster.values[
        is_there.any(2) if raster.alpha is None else is_there.any(2) & (raster.alpha[..., 0] > 0)
    ]


def is_blank(raster: Raster, scene: Scene, options: DecodeOptions) -> bool:
    """Unless a least share of tissue is asked for, one mark is enough. A map has snow, and no glass."""
    least_tissue = options.tiling.min_tissue
    is_map = scene.georeference is not None
    sample = raster.mapped(lambda values: thinned(values, 64))
    pixels = _measured(sample)
    area = sample.values[..., 0].size
    glass = None
    tissue = len(pixels) if (pixels != pixels[:1]).any() else 0
    if least_tissue and not is_map:  # fluorescence lies on a dark ground
        tissue = min(tissue, int((scaled(sample, options) > _DARK_GROUND).any(2).sum()))
    if pixels.dtype == np.uint8 and pixels.shape[1] == 3 and not is_map:
        greys = pixels[::7][
            (pixels[::7].min(1) >= _DARKEST_GLASS) & (np.ptp(pixels[::7], axis=1) <= 2 * _NOISE)
        ]
        if len(greys):
            glass = np.median(greys, axis=0)
            tissue = min(tissue, int((np.abs(pixels - glass) > _NOISE).any(1).sum()))
    if least_tissue or tissue >= _FAINT_TISSUE * area:
        return tissue < (least_tissue or 0) * area
    # Thinning may have missed a mark.
    is_plain = raster.missing is None and raster.alpha is None and raster.values.dtype.kind != "f"
    pixels = raster.values.reshape(-1, raster.values.shape[2]) if is_plain else _measured(raster)
    if glass is None:
        return bool((pixels == pixels[:1]).all())
    return bool(np.count_nonzero(pixels < int(glass.min()) - _MARK) <= scene.dust * raster.values.size)


_LEAST_GLASS = 100**2  # square microns. A fat cell or a capillary is smaller, and is part of the tissue.


def bare_glass(pixels: Values, mpp: float) -> Values:
    """True where a slide's RGB pixels are bright, grey and even over a wide area."""
    from scipy import ndimage

    darkest = pixels.min(2)
    is_bright = (darkest >= _DARKEST_GLASS) & (pixels.max(2) - darkest <= 2 * _NOISE)
    is_even = ndimage.morphological_gradient(darkest, 3) <= _NOISE
    areas, _ = ndimage.label(is_bright & is_even)
    sizes = np.bincount(areas.ravel())
    sizes[np.concatenate([areas[0], areas[-1], areas[:, 0], areas[:, -1]])] *= (
        4  # those go on beyond the tile
    )
    is_wide = sizes >= min(_LEAST_GLASS / mpp**2, areas.size / 4)
    is_wide[0] = False
    grown = ndimage.maximum_filter(is_wide[areas], 7)
    # Closed over dust, and then up to the tissue's edge. Grain there would be counted as objects.
    glass = ndimage.minimum_filter(grown, 7) | (grown & is_bright)
    return np.asarray(ndimage.uniform_filter(glass.astype(np.float32), 5) > 0.5)


MOST_TILES = 20_000_000  # their list takes about 3 GB
_SECONDS_BETWEEN_NOTICES = 10
_SLIDES_OPENED = 64
_FEW_TILES = 16
_SCALE_FOR_BLANKS = 1 / 4  # of the tiles' own; a mark of a few pixels still shows there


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
    keeps_blank = tiling.keeps_blank or (keeps_blank and tiling.min_tissue is None)
    return replace(options, tiling=replace(tiling, overlap=overlap, keeps_blank=keeps_blank))


def _resolutions(images: ImageSet) -> list[float]:
    """The microns per pixel that a sample of the slides state."""
    kinds = SLIDE_EXTENSIONS | TIFF_EXTENSIONS | {"dcm"}
    found = []
    rows = np.flatnonzero(
        [extension(file_in(path) if "#" in path else path) in kinds for path in images.paths()]
    )
    for row in rows[fixed_sample(len(rows), _SLIDES_OPENED)].tolist():
        with reading("", DecodeIssues()):
            found.append(open_scene(images, row, DecodeOptions()).mpp)
    return list(filter(None, found))


def with_mpp(tiling: Tiling, sets: Sequence[ImageSet], is_asked: bool) -> Tiling:
    """Where the tiling has none, the first set with slides gives a coarse one, so that few are enlarged."""
    if not tiling.size or (tiling.mpp and not is_asked):
        return tiling
    for images in sets:
        if found := _resolutions(images):
            return replace(tiling, mpp=tiling.mpp or float(np.quantile(found, 0.9, method="higher")))
    if is_asked:
        raise UserError(
            "--tile-mpp needs slides that state their resolution, and these do not. Use --tile-scale."
        )
    return tiling


# From a file's row, and the part of it that was asked for, to the scale and the boxes of its tiles.
Layout = Callable[[int, Box], tuple[float, Indices]]


@dataclass
class _Cutter:
    cut: Cut
    options: DecodeOptions
    keeps_small: bool
    sides: Sequence[int]  # of each file's tiles, if they differ
    layout: Layout | None
    blanks: int = 0
    small: list[int] = field(default_factory=list)  # files that were taken whole
    named: int = 0  # rows that gave their own box
    slides: int = 0  # files that were cut at a physical size
    others: list[int] = field(default_factory=list)  # files that were cut by their pixels
    done: int = 0

    def __post_init__(self) -> None:
        self._said = time.monotonic()

    def __call__(self, file: int, named: Box | None) -> Places:
        scene = scene_of(self.cut, file, self.options)
        width, height = self.cut.sizes[file] = scene.width, scene.height
        self.cut.is_slow[file] = scene.is_slow
        tiling = self.options.tiling
        size = self.options.tiling.size or 0
        if scene.mpp and tiling.mpp:
            self.cut.scales[file] *= scene.mpp / tiling.mpp
        side, step = (
            round(each / float(self.cut.scales[file])) for each in (size, size - (tiling.overlap or 0))
        )
        if self.sides:
            side = self.sides[file] or max(width, height) + 1
            step = side - side // 4
            self.cut.scales[file] = min(size / side, 1) if self.sides[file] else 1
        checked(scene.read((0, 0, 1, 1), 1), self.options)
        boxes = np.array([named or (0, 0, width, height)], np.int64)
        if named and not (named[0] < named[2] <= width and named[1] < named[3] <= height):
            raise Unreadable(f"the box is not within its {width:,}×{height:,} pixels")
        if self.layout:
            self.cut.scales[file], boxes = self.layout(file, named or (0, 0, width, height))
            if scene.mpp and len(boxes) > _FEW_TILES:  # most of a slide may be glass
                boxes = kept if len(kept := self._without_blanks(file, boxes)) else boxes[:1]
        elif not named and side > min(width, height):
            if not self.keeps_small:
                raise Unreadable(
                    f"its {width:,}×{height:,} pixels are too few for a tile of {side:,}; give a "
                    "smaller --tile"
                )
            self.small.append(file)
        elif not named and size:
            boxes = grid_of(width, height, max(side, 1), max(step, 1))
            if scene.mpp and tiling.mpp:
                self.slides += 1
            elif len(boxes) > 1:
                self.others.append(file)
            if not tiling.keeps_blank and not (self.keeps_small and len(boxes) == 1):
                boxes = self._without_blanks(file, boxes)
        self.named += bool(named)
        self._count(0)
        return scene.georeference.places(boxes) if scene.georeference else Places(boxes)

    def _without_blanks(self, file: int, boxes: Indices) -> Indices:
        blanks = np.zeros(len(boxes), bool)
        places = Places(boxes)
        for at in range(len(boxes)):
            with reading("", DecodeIssues()):  # a damaged tile is named when it is used
                scene = scene_of(self.cut, file, self.options)
                tile = scene.read(places.box(at), float(self.cut.scales[file]) * _SCALE_FOR_BLANKS)
                blanks[at] = is_blank(tile, scene, self.options)
            self._count(1)
        self.blanks += int(blanks.sum())
        return boxes[~blanks]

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
    images: ImageSet,
    options: DecodeOptions,
    keeps_small: bool = False,
    silent: bool = False,
    sides: Sequence[int] = (),
    layout: Layout | None = None,
) -> ImageSet:
    """The set as it is, unless there is a tile size or a path names a box.

    With `keeps_small`, a file that is too small for a tile is one itself, as examples often are. `sides`
    gives each file its own side of tiles, in its own pixels, or 0 to take it whole. A `layout` gives
    each file its own tiles.
    """
    tiling = options.tiling
    images = with_pages_as_bands(images, options, silent)
    if tiling.is_given and not tiling.size:
        raise UserError(
            "--tile-overlap, --tile-scale, --tile-mpp, --min-tissue and --keep-blank need tiles. "
            "Give --tile N too."
        )
    if images.tiles or not (layout or tiling.size or _names_boxes(images)):
        return images
    count = len(images)
    parts = dict[int, Places]()
    cut = Cut(
        images,
        np.full(count, tiling.scale or 1, float),
        np.zeros((count, 2), np.int64),
        np.zeros(count, bool),
        is_to_scale=bool(layout),
    )
    cutter = _Cutter(cut, options, keeps_small or tiling.is_inherited, sides, layout)
    bad_files = BadFiles(count, options, silent)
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
        raise UserError(f"All {counted(cutter.blanks, 'tile')} are {_why_left_out(tiling)}.")
    if tiling.size and not silent:
        _say(tiling, cutter, total, len(parts))
    files = np.repeat(list(parts), [len(each.boxes) for each in parts.values()])
    return ImageSet.of_tiles(Tiles(cut, files, _joined(list(parts.values()))))


def sample_of_tiles(images: ImageSet, options: DecodeOptions, count: int) -> ImageSet:
    """Pick `count` tiles, and cut no more files than that takes."""
    images = with_pages_as_bands(images, options, silent=True)
    tiles = into_tiles(images.take(fixed_sample(len(images), count)), options, keeps_small=True, silent=True)
    return tiles.take(fixed_sample(len(tiles), count))


def _why_left_out(tiling: Tiling) -> str:
    return (
        f"less than {100 * tiling.min_tissue:g}% tissue"
        if tiling.min_tissue
        else "blank; --keep-blank keeps them"
    )


def _say(tiling: Tiling, cutter: _Cutter, tiles: int, files: int) -> None:
    whole = len(cutter.small) + cutter.named
    scale = tiling.scale or 1
    if files > whole:
        text = f"Cut {counted(files - whole, 'file')} into {counted(tiles - whole, 'tile')}"
        text += f" of {tiling.size:,} px"
        if cutter.slides and tiling.mpp:
            text += f" at {tiling.mpp / scale:g} µm per pixel"
        elif scale < 1:
            text += f" at a scale of {scale:g}"
        text += (
            ", as the model or the embeddings had (--tile 0 takes them whole)."
            if tiling.is_inherited
            else "."
        )
        log.info(text + (f" Left out {cutter.blanks:,} as {_why_left_out(tiling)}." if cutter.blanks else ""))
    if tiling.mpp and cutter.others:
        names = abbreviate(map(cutter.cut.whole.path, cutter.others))
        log.warning(
            f"Cut {counted(len(cutter.others), 'file')} by pixels, for want of a stated resolution ({names})."
        )
    if cutter.small:
        names = abbreviate(map(cutter.cut.whole.path, cutter.small))
        log.warning(f"Took {counted(len(cutter.small), 'file')} whole, as too small for a tile ({names}).")
