"""Telling the user when fitting their images to a model hides much of them."""

from contextlib import ExitStack
from statistics import median

from dinocli.data.decode.decoding import DecodeIssues, reading
from dinocli.data.decode.formats import open_image
from dinocli.data.options import DecodeOptions
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.views.fitting import Frame
from dinocli.data.views.randomness import fixed_sample
from dinocli.errors import log

_IMAGES, _MOST_DROPPED, _MOST_SHRINKING = 7, 1 / 3, 8


def _sizes(images: ImageSet, options: DecodeOptions) -> list[tuple[float, float]]:
    """The heights and widths of a few of the files."""
    sizes: list[tuple[float, float]] = []
    for row in fixed_sample(len(images), _IMAGES).tolist():
        with reading("", DecodeIssues()), ExitStack() as stack:
            scene = open_image(images, row, options, 64, stack)
            factor = scene.read((0, 0, 1, 1), 1).reduced_by
            sizes.append((scene.height * factor, scene.width * factor))
    return sizes


def note_lost_detail(
    images: ImageSet, options: DecodeOptions, frame: Frame, of_the_crop: bool = False
) -> None:
    if images.tiles or not (sizes := _sizes(images, options)):
        return
    shrinking = median((height * width / (frame.height * frame.width)) ** 0.5 for height, width in sizes)
    if shrinking > _MOST_SHRINKING and options.tiling.size is None:
        tile = max(frame.height, 224)
        fits = median(map(min, sizes)) > tile
        log.info(
            f"A typical image is shrunk {shrinking:.0f} times, to {frame.height} px. If its fine detail "
            f"matters, {f'--tile {tile} takes it in parts' if fits else 'a larger size keeps more of it'}."
        )
    ratios = [height * frame.width / (width * frame.height) for height, width in sizes]
    dropped = 1 - frame.share**2 * median(min(ratio, 1 / ratio) for ratio in ratios)
    if of_the_crop and frame.fit == "crop" and dropped > _MOST_DROPPED:
        log.info(f"The centre crop drops {dropped:.0%} of a typical image. --fit squash or pad keeps it all.")
