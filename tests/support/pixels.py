"""Decoding files and their tiles."""

import numpy as np

from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.finding import find_images
from dinocli.data.tiles import into_tiles
from dinocli.options import DecodeOptions, Tiling
from tests.helpers import picture

PICTURE = picture(0, (48, 32))


RGB, GREY = np.array(PICTURE), np.array(PICTURE.convert("L"))


def read(name, side=1000, **settings):
    issues = DecodeIssues()
    pixels = decode(find_images([name]), 0, DecodeOptions(**settings), side, issues)
    return (None if pixels is None else pixels.numpy()), issues


def assert_reads_as(name, expected, within=0, remarks=(), **settings):
    pixels, issues = read(name, **settings)
    assert not issues.unreadable and list(issues.remarks) == list(remarks)
    assert pixels.shape == (
        *expected.shape[:2],
        len(settings.get("bands", ())) or settings.get("channels", 3),
    )
    assert np.abs(pixels.astype(int) - np.atleast_3d(expected)).mean() <= within


def tiles_of(*sources, **tiling):
    options = DecodeOptions(0, tiling=Tiling(**tiling))
    tiles = into_tiles(find_images(list(map(str, sources))), options)
    pixels = [decode(tiles, row, options, np.inf, DecodeIssues()) for row in range(len(tiles))]
    return tiles.places.boxes.tolist(), [each if each is None else each.numpy() for each in pixels]
