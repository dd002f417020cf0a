"""The sheet of `dino visualize pca`, for files that are cut into tiles."""

from collections.abc import Sequence

import torch
from PIL import Image

from dinocli.analysis.sets import ProgressBar
from dinocli.data.decode.bad_files import BadFiles
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.views.randomness import fixed_sample
from dinocli.features.embedder import Advance, Embedder
from dinocli.features.mosaic import Mosaic, mosaics
from dinocli.features.patches import patch_grids
from dinocli.pictures.maps import colouring
from dinocli.pictures.sheet import as_picture, default_bands, from_unit_range, lay_out

_FITTED_ON, _LONGEST = 32, 1024


def _coloured(tiles: ImageSet, embedder: Embedder, advance: Advance) -> dict[int, Mosaic]:
    """One PCA, of a sample of the tiles, serves them all."""
    rows = fixed_sample(len(tiles), _FITTED_ON)
    unnamed = BadFiles(len(rows), embedder.decoding, silent=True)
    sample = [tile.grid for tile in patch_grids(embedder, tiles.take(rows), advance, unnamed)]
    colour = colouring(torch.cat([grid.flatten(0, 1) for grid in sample]))
    found = mosaics(
        patch_grids(embedder, tiles, advance), lambda tile: colour(tile.grid).permute(2, 0, 1), _LONGEST
    )
    return {mosaic.file: mosaic for mosaic in found}


def stitched_pca_sheet(tiles: ImageSet, embedders: Sequence[Embedder], progress: ProgressBar) -> Image.Image:
    """Tiles that were left out stay white."""
    with progress("Drawing", len(embedders) * (len(tiles) + min(len(tiles), _FITTED_ON))) as advance:
        columns = [_coloured(tiles, embedder, advance) for embedder in embedders]
    rows = []
    for file, first in columns[0].items():
        maps = [
            from_unit_range(column[file].over_preview().nan_to_num(1)).permute(1, 2, 0) for column in columns
        ]
        rows.append([as_picture(each, default_bands(each.shape[2])) for each in (first.preview, *maps)])
    return lay_out(rows, ["image", *(embedder.model.name for embedder in embedders)])
