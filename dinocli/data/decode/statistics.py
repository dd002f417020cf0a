"""Each band's range, mean and deviation, measured on a fixed sample of the images."""

import numpy as np

from dinocli.data.decode.decoding import WHITE, DecodeIssues, read_bands, to_8_bits
from dinocli.data.decode.options import DecodeOptions, Range
from dinocli.data.decode.raster import Values
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.views.randomness import fixed_sample
from dinocli.errors import UserError

_IMAGES, _PIXELS_EACH, _SIDE = 256, 4096, 256
_PERCENTILES = (0.1, 99.9)


def sample_pixels(images: ImageSet, options: DecodeOptions) -> list[Values]:
    """[pixels, 1, bands] for each image, in its own type."""
    issues, samples = DecodeIssues(), []
    for row in fixed_sample(len(images), _IMAGES).tolist():
        if raster := read_bands(images, row, options, _SIDE, issues):
            height, width, _ = raster.values.shape
            samples.append(
                raster.values[np.divmod(fixed_sample(height * width, _PIXELS_EACH), width)][:, None]
            )
    if not samples:
        path, reason = issues.unreadable.popitem()
        raise UserError(f"None of the images can be read. The last was {path}: {reason}.")
    return samples


def measure_range(samples: list[Values]) -> list[list[float]]:
    ranges = []
    for band in np.concatenate(samples)[:, 0].T.astype(np.float32):
        values = band[np.isfinite(band)]
        black, white = np.percentile(values, _PERCENTILES).tolist() if len(values) else (0, 0)
        if white <= black:  # a few bright spots on an empty ground, or nothing at all
            white = float(values.max(initial=black))
        ranges.append([black, white if white > black else black + max(1, abs(black))])
    return ranges


def measure_moments(samples: list[Values], scale: Range | None) -> tuple[list[float], list[float]]:
    pixels = np.concatenate([to_8_bits(sample, scale, {}) for sample in samples])[:, 0] / WHITE
    return pixels.mean(axis=0).round(4).tolist(), np.maximum(pixels.std(axis=0), 0.01).round(4).tolist()
