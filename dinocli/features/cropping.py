"""Telling the user when the default crop hides much of their images."""

from statistics import median

from dinocli.data.decode.decoding import DecodeIssues, read_raster
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.views.randomness import fixed_sample
from dinocli.errors import log
from dinocli.features.embedder import Embedder

_IMAGES, _MOST_DROPPED = 7, 1 / 3


def note_a_heavy_crop(embedder: Embedder, images: ImageSet) -> None:
    frame = embedder.frame
    if frame.fit != "crop" or embedder.features.fit:
        return
    rows = fixed_sample(len(images), _IMAGES).tolist()
    rasters = filter(None, (read_raster(images, row, embedder.decoding, 64, DecodeIssues()) for row in rows))
    ratios = [each.values.shape[0] * frame.width / (each.values.shape[1] * frame.height) for each in rasters]
    dropped = 1 - frame.share**2 * median([min(ratio, 1 / ratio) for ratio in ratios] or [1])
    if dropped > _MOST_DROPPED:
        log.info(f"The centre crop drops {dropped:.0%} of a typical image. --fit squash or pad keeps it all.")
