"""The values that mean black and white in a set, and each band's mean and deviation, from a fixed sample."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dinocli.data.decode.decoding import DecodeIssues, read_raster, reading
from dinocli.data.decode.dicom import starts_as_dicom
from dinocli.data.decode.raster import WHITE, Raster, Values, measurements, scaled
from dinocli.data.decode.tiff import STARTS
from dinocli.data.image_set import ImageSet
from dinocli.data.loader import fixed_sample
from dinocli.data.names import EIGHT_BIT_EXTENSIONS, SLIDE_EXTENSIONS, extension
from dinocli.data.stacks import first_pages, open_tiff
from dinocli.data.tiles import sample_of_tiles
from dinocli.errors import UserError, abbreviate, log
from dinocli.options import DecodeOptions, Range

IMAGES_MEASURED = 256
_PIXELS_EACH = 4096
_SIDE = 256
_HEADERS_READ = 1024
_DEEP_FILES_READ = 128
_ROW_GROUPS_READ = 8
_PERCENTILES = (0.1, 99.9)
_SEARCHED = 2048
_ALL_NOISE = 0.1  # neighbours differ by 0.15 of the span of pure noise, and by less where there is a picture
_USUAL_TOPS = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
TYPES_OWN = ((0, 1), (0, 2**16 - 1))  # of floats and of 16 bits
_FILL_VALUES = (0, 2**16 - 1, -9999, -(2**15), 2**15 - 1)  # what writers put where they have no data
# Of a usual range, or a stated one, the values must span this share. Resampled floats overshoot a little.
_LEAST_SPAN = 1 / 4
_LEAST_OF_STATED = 1 / 16
_OVERSHOOT = 0.05
_HEADROOM = 0.1  # beyond a measured range, so that a spot that is warmer than all before still stands out
_FAINT_BAND = 1 / 8
_FEWEST_TO_REFUSE = 5
_MOST_CLIPPED = 0.75


class _Sample(NamedTuple):
    column: Raster
    # For each band: the brightest spot of 2 × 2 pixels, and the usual difference between neighbours.
    peak: Values
    grain: Values


def _column(raster: Raster) -> Raster:
    height, width, _ = raster.values.shape
    return raster[np.divmod(fixed_sample(height * width, _PIXELS_EACH)[:, None], width)]


def _rasters(images: ImageSet, options: DecodeOptions, issues: DecodeIssues) -> Iterator[Raster]:
    rows = fixed_sample(len(images), IMAGES_MEASURED).tolist()
    return filter(None, (read_raster(images, row, options, _SIDE, issues) for row in rows))


@np.errstate(all="ignore")
def _sample_of(raster: Raster, options: DecodeOptions) -> _Sample:
    top, left = (max(side - _SEARCHED, 0) // 2 for side in raster.values.shape[:2])
    values = measurements(raster[top : top + _SEARCHED, left : left + _SEARCHED], options)
    pairs = np.minimum(values[1:], values[:-1])
    spots = np.minimum(pairs[:, 1:], pairs[:, :-1])
    peak = [np.fmax.reduce(spots[..., band], axis=None, initial=-np.inf) for band in range(spots.shape[2])]
    steps = np.nan_to_num(np.abs(np.diff(values[::16], axis=1, append=values[::16, -1:])))
    found = (np.broadcast_to(each, options.used_bands) for each in (peak, np.median(steps, axis=(0, 1))))
    return _Sample(_column(raster), *found)


def sample_pixels(images: ImageSet, options: DecodeOptions) -> list[Raster]:
    """A column of pixels from each image."""
    if not (samples := list(map(_column, _rasters(images, options, issues := DecodeIssues())))):
        path, reason = issues.unreadable.popitem()
        raise UserError(f"None of the images can be read. The last was {path}: {reason}.")
    return samples


def _may_be_deep(images: ImageSet, row: int) -> bool:
    """Judge the depth from the header, so that a set of ordinary pictures is not decoded twice."""
    with reading("", DecodeIssues()), images.open(row) as file:
        start = file.read(132)
        if start[:4] in STARTS and not starts_as_dicom(start):
            with open_tiff(file) as tiff:
                # The first page may be a thumbnail.
                return any(page.bitspersample > 8 or page.dtype == "int8" for page in first_pages(tiff))
        return (
            start[24] == 16 if start.startswith(b"\x89PNG") else not start.startswith((b"\xff\xd8", b"RIFF"))
        )
    return False


def _deep_pixels(images: ImageSet, options: DecodeOptions) -> list[_Sample]:
    """Sample the pixels of the images that have more than 8 bits."""
    images = images.tiles.cut.whole if images.tiles else images
    passed_over = EIGHT_BIT_EXTENSIONS | SLIDE_EXTENSIONS
    rows = np.flatnonzero([extension(path) not in passed_over for path in images.paths()])
    if (blocks := images.blocks()) is not None:
        rows = rows[np.isin(blocks[rows], fixed_sample(int(blocks.max()) + 1, _ROW_GROUPS_READ))]
    rows = rows[fixed_sample(len(rows), _HEADERS_READ)]
    rows = rows[np.array([_may_be_deep(images, row) for row in rows.tolist()], bool)]
    if not len(rows):
        return []
    lenient = replace(options, strict=False, max_bad_share=1)
    if options.tiling.size:  # finding the blanks would read every tile
        lenient = replace(lenient, tiling=replace(options.tiling, keeps_blank=True, min_tissue=None))
    try:
        deep = sample_of_tiles(
            images.take(rows[fixed_sample(len(rows), _DEEP_FILES_READ)]), lenient, IMAGES_MEASURED
        )
    except UserError:  # they are named when they are used
        return []
    rasters = _rasters(deep, lenient, DecodeIssues())
    return [_sample_of(each, options) for each in rasters if each.values.dtype != np.uint8]


def _span(values: Values) -> tuple[float, float]:
    """The values' range without the odd hot pixel, and without a border of fill if anything else varies."""
    values = values[~np.isnan(values)]
    for kept in (values[~np.isin(values, _FILL_VALUES)], values):
        low, high = np.percentile(kept, _PERCENTILES).tolist() if len(kept) else (0, 0)
        if low < high:
            return low, high
    return (float(values.min()), float(values.max())) if len(values) else (0, 0)


def _range_of(values: Values, stated: int | None, peak: float = 0, grain: float = 0) -> tuple[float, float]:
    """The stated depth, or else the least usual range that the values fit, unless they fill little of it."""
    low, high = _span(values)
    is_whole = np.array_equal(values, values.round(), equal_nan=True)
    for tops, least in (([stated] if stated else [], _LEAST_OF_STATED), (_USUAL_TOPS, _LEAST_SPAN)):
        slack = 0 if is_whole else _OVERSHOOT
        top = next((top for top in tops if -_OVERSHOOT * top <= low and high <= top * (1 + slack)), None)
        if top and (high - low >= least * top or high == low):
            return 0, top
    # Beads or foci may cover too little to reach a percentile, which then spans only the camera's noise.
    if grain > _ALL_NOISE * (high - low) and peak > 2 * high - low:
        return _range_of(np.linspace(low, peak).round() if is_whole else np.linspace(low, peak), stated)
    room = _HEADROOM * (high - low or abs(low))
    step = 10.0 ** math.floor(math.log10(room))  # round ends are the same for like sets, and easy to type
    black = math.floor((low - room) / step) * step
    white = math.ceil((high + room) / step) * step
    return float(f"{max(black, 0) if low >= 0 else black:.9g}"), float(f"{white:.9g}")


@np.errstate(all="ignore")
def _natural_range(found: list[_Sample], options: DecodeOptions) -> Range | None:
    """The range to read them in, or None where floats and integers are mixed and each fills its own."""
    samples = [each.column for each in found]
    windows = [each.window for each in samples if each.states_window and each.window]
    if 2 * len(windows) > len(samples):  # wide enough for nearly all of them
        blacks, whites = np.transpose(windows)
        return float(np.quantile(blacks, 0.1, method="lower")), float(
            np.quantile(whites, 0.9, method="higher")
        )
    columns = [measurements(each, options) for each in samples]
    stated = max((each.stated_top or 0 for each in samples), default=0) or None
    are_floats = np.array([each.values.dtype.kind == "f" for each in samples])
    if 0 < are_floats.sum() < len(samples):
        floats, whole = (
            _range_of(_joined([columns[at] for at in np.flatnonzero(side)], options), None)
            for side in (are_floats, ~are_floats)
        )
        if (floats, whole) == TYPES_OWN:
            return None
        if floats[1] <= 1 < whole[1] * _FAINT_BAND:
            raise UserError(
                f"Some images hold floats from {range_in_words(floats)}, and others whole numbers from "
                f"{range_in_words(whole)}. One range cannot serve both: save them alike."
            )
    pixels = _joined(columns, options)
    peaks = np.quantile([each.peak for each in found], 0.9, axis=0, method="higher")
    grains = np.median([each.grain for each in found], axis=0)
    own = tuple(_range_of(band, None, *detail) for band, *detail in zip(pixels.T, peaks, grains, strict=True))
    # One range keeps a picture's colours, but would drown a band that is in other units.
    spans = [high - low for low, high in map(_span, pixels.T)]
    if any(0 < span < _FAINT_BAND * max(np.diff(_span(pixels))[0], *spans) for span in spans):
        return own
    return _range_of(pixels, stated, peaks.max(), grains.mean())


def range_in_words(ends: Range | None) -> str:
    if ends is None:
        return "each type's own range"
    return abbreviate(
        dict.fromkeys(f"{black:.9g} to {white:.9g}" for black, white in np.reshape(ends, (-1, 2)))
    )


def with_range(options: DecodeOptions, sets: Sequence[ImageSet]) -> DecodeOptions:
    """Unless the options have a range, the first set with images of more than 8 bits decides it for all."""
    if options.range and not options.deep_only:
        return options
    for images in sets:
        if not (samples := _deep_pixels(images, options)):
            continue
        if options.deep_only:
            _refuse_another_scale(images, [each.column for each in samples], options)
            continue
        options = replace(options, range=_natural_range(samples, options), deep_only=True)
        if options.range:
            log.info(
                f"Images of more than 8 bits are scaled from {range_in_words(options.range)}. "
                "--range sets another."
            )
    return options


@np.errstate(all="ignore")
def _refuse_another_scale(images: ImageSet, samples: list[Raster], options: DecodeOptions) -> None:
    """A few images may lie outside the range by right, as a hot part's do, and a window clips on purpose."""
    if len(images) < _FEWEST_TO_REFUSE or not options.range or any(each.window for each in samples):
        return
    values = _joined([measurements(each, options) for each in samples], options)
    (low, high) = _span(values)
    black = np.min(options.range)
    white = np.max(options.range)
    values = values[~np.isnan(values) & ~np.isin(values, _FILL_VALUES)]
    is_black = high - black <= (white - black) / WHITE
    if low < high and (is_black or np.mean((values < black) | (values > white)) > _MOST_CLIPPED):
        raise UserError(
            f"The values of {images.path(0)} and the images beside it run from {low:.5g} to {high:.5g}, but "
            f"those of the references, or of the model's own images, from {range_in_words(options.range)}. "
            "Save both on one scale, or name the range with --range LO HI."
        )


def _joined(columns: list[Values], options: DecodeOptions) -> Values:
    """[pixels, bands]"""
    return np.concatenate([np.broadcast_to(each[:, 0], (len(each), options.used_bands)) for each in columns])


@np.errstate(all="ignore")
def measure_range(samples: list[Raster], options: DecodeOptions) -> Range:
    ranges = []
    for band in _joined([measurements(sample, options) for sample in samples], options).T:
        values = band[~np.isnan(band)]
        black, white = np.percentile(values, _PERCENTILES).tolist() if len(values) else (0, 0)
        if white <= black:  # a few bright spots on an empty ground, or nothing at all
            white = float(values.max(initial=black))
        ranges.append((black, white if white > black else black + max(1, abs(black))))
    return tuple(ranges)


@np.errstate(all="ignore")
def measure_moments(samples: list[Raster], options: DecodeOptions) -> tuple[list[float], list[float]]:
    pixels = _joined([scaled(sample, options) for sample in samples], options)
    known = np.ma.masked_invalid(pixels.astype(np.float64) / WHITE)
    mean = known.mean(axis=0).filled(0.5)
    deviation = known.std(axis=0).filled(0)
    return mean.round(4).tolist(), np.maximum(deviation, 0.01).round(4).tolist()
