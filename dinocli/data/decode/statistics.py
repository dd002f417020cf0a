"""Each band's range, mean and deviation, measured on a fixed sample of the images."""

from dataclasses import replace

import numpy as np

from dinocli.data.decode.decoding import DecodeIssues, read_raster
from dinocli.data.decode.options import DecodeOptions, Range
from dinocli.data.decode.raster import Raster, Values
from dinocli.data.decode.scaling import WHITE, measurements, scaled
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.views.randomness import fixed_sample
from dinocli.errors import UserError

IMAGES_MEASURED, _PIXELS_EACH, _SIDE = 256, 4096, 256
_PERCENTILES = (0.1, 99.9)


def sample_pixels(images: ImageSet, options: DecodeOptions) -> list[Raster]:
    """A column of pixels from each image."""
    issues, samples = DecodeIssues(), []
    for row in fixed_sample(len(images), IMAGES_MEASURED).tolist():
        if raster := read_raster(images, row, options, _SIDE, issues):
            height, width, _ = raster.values.shape
            samples.append(raster[np.divmod(fixed_sample(height * width, _PIXELS_EACH)[:, None], width)])
    if not samples:
        path, reason = issues.unreadable.popitem()
        raise UserError(f"None of the images can be read. The last was {path}: {reason}.")
    return samples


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
def measure_moments(
    samples: list[Raster], options: DecodeOptions, scale: Range | None
) -> tuple[list[float], list[float]]:
    pixels = _joined([scaled(sample, replace(options, range=scale)) for sample in samples], options)
    known = np.ma.masked_invalid(pixels.astype(np.float64) / WHITE)
    mean, deviation = known.mean(axis=0).filled(0.5), known.std(axis=0).filled(0)
    return mean.round(4).tolist(), np.maximum(deviation, 0.01).round(4).tolist()
