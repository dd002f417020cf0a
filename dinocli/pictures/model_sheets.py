"""The sheets of `dino visualize pca` and `dino visualize attention`."""

from collections.abc import Sequence

from PIL import Image
from torch import Tensor

from dinocli.data.decode.bad_files import BadFiles
from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.sources.image_set import ImageSet
from dinocli.errors import UserError
from dinocli.features.embedder import Embedder
from dinocli.pictures.maps import attention_maps, heat_picture, patch_features, pca_pictures
from dinocli.pictures.sheet import CELL, as_picture, caption, default_bands, lay_out, scaled


def map_size(embedder: Embedder, size: int | None = None) -> int:
    """The longer side. Twice the model's own gives a map fine enough to read."""
    return size or 2 * embedder.model.size


def _readable(images: ImageSet, embedders: Sequence[Embedder], size: int | None) -> list[list[Tensor]]:
    """For each model, the images as it reads them. One that any model cannot read is left out for all."""
    bad_files, rows = BadFiles(len(images), embedders[0].decoding), []
    for row in range(len(images)):
        issues = DecodeIssues()
        decoded = [decode(images, row, each.decoding, map_size(each, size), issues) for each in embedders]
        bad_files.add(issues)
        if not issues.unreadable:
            rows.append([image for image in decoded if image is not None])
    if not rows:
        raise UserError("None of the images can be read.")
    bad_files.report()
    return [list(column) for column in zip(*rows, strict=True)]


def _originals(images: Sequence[Tensor], longest: int) -> list[Image.Image]:
    return [scaled(as_picture(image, default_bands(image.shape[2])), longest) for image in images]


def pca_sheet(
    images: ImageSet, embedders: Sequence[Embedder], size: int | None, foreground_only: bool
) -> Image.Image:
    decoded = _readable(images, embedders, size)
    columns = [originals := _originals(decoded[0], CELL)]
    for embedder, own in zip(embedders, decoded, strict=True):
        grids = [patch_features(embedder, image, map_size(embedder, size)) for image in own]
        maps = zip(pca_pictures(grids, foreground_only), originals, strict=True)
        columns.append([scaled(picture, CELL, original) for picture, original in maps])
    headings = ["image", *(embedder.model.name for embedder in embedders)]
    across = max(1, 6 // len(columns))
    return lay_out(
        list(zip(*columns, strict=True)), headings, 2 if (across, len(originals)) == (3, 4) else across
    )


def attention_sheet(images: ImageSet, embedders: Sequence[Embedder], size: int | None) -> Image.Image:
    decoded, cell = _readable(images, embedders, size), CELL * 3 // 4
    most_heads, rows = max(embedder.model.vit.arch.heads for embedder in embedders), []
    for index, original in enumerate(_originals(decoded[0], cell)):
        for embedder, own in zip(embedders, decoded, strict=True):
            heads = attention_maps(embedder, own[index], map_size(embedder, size))
            maps = [scaled(heat_picture(weights), cell, original) for weights in (heads.mean(0), *heads)]
            blanks = [Image.new("RGB", (1, 1), "white")] * (most_heads - len(heads))
            name = [caption(embedder.model.name, cell)] if len(embedders) > 1 else []
            rows.append([*name, original, *maps, *blanks])
    headings = ["model"] * (len(embedders) > 1) + ["image", "mean of the heads"]
    return lay_out(rows, headings + [f"head {number + 1}" for number in range(most_heads)])
