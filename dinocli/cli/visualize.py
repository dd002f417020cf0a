from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dinocli.cli import flags
from dinocli.cli.console import progress_bar
from dinocli.cli.shared import RuntimeOptions
from dinocli.errors import UserError, log

if TYPE_CHECKING:
    from dinocli.data.image_set import ImageSet
    from dinocli.embedding.embedder import Embedder

Images = Annotated[list[str], typer.Argument(metavar="IMAGES...", help="Folders, images, lists or tables.")]
Output = Annotated[
    Path, typer.Option("--out", "-o", metavar="PATH", help="The picture to write: .png, .jpg or .webp.")
]
Limit = Annotated[
    int, typer.Option(min=1, max=64, metavar="N", help="Draw at most this many images, picked evenly.")
]
LongerSide = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=2048,
        metavar="N",
        help="The longer side that the model sees.",
        show_default="twice the model's own",
    ),
]


@contextmanager
def _drawing(
    names: list[str], path: Path, overwrite: bool, runtime: RuntimeOptions
) -> Iterator[tuple["ImageSet", Path]]:
    """The images, and where to save their picture."""
    from dinocli.files import output
    from dinocli.reports.sheets import check_picture_path

    check_picture_path(path)
    with output("visualize", path, overwrite, names) as out:
        images = runtime.find_images(names)
        out.protect(images.files())
        yield images, out.staged
    log.info(f"Wrote {path}.")


def _some(images: "ImageSet", limit: int) -> "ImageSet":
    import numpy as np

    if len(images) > limit:
        log.info(f"Drawing {limit} of the {len(images):,} images. --limit changes that.")
    return images.take(np.unique(np.linspace(0, len(images) - 1, limit).round().astype(np.int64)))


def _embedders(models: list[str] | None, runtime: RuntimeOptions, images: "ImageSet") -> list["Embedder"]:
    from dinocli.embedding.embedder import Embedder, FeatureSpec
    from dinocli.embedding.setup import decodings_for
    from dinocli.weights.loading import load_model

    loaded = list(map(load_model, models)) if models else [load_model()]
    decodings = decodings_for(loaded, runtime.decoding(), [images], runtime.measures_range)
    return [
        Embedder(model, FeatureSpec(), runtime.hardware(), decoding)
        for model, decoding in zip(loaded, decodings, strict=True)
    ]


def pca(
    images: Images,
    output: Output,
    models: flags.Models = None,
    foreground: Annotated[
        bool,
        typer.Option("--foreground", help="Black out the background, and spend the colours on the objects."),
    ] = False,
    size: LongerSide = None,
    limit: Limit = 12,
    overwrite: flags.Overwrite = False,
    *,
    runtime: RuntimeOptions,
) -> None:
    """Patch features as colour. Like parts get like colours across the images."""
    from dinocli.embedding.patches import cut_for_stitching, patch_embedder
    from dinocli.reports.maps import map_size, pca_sheet, stitched_pca_sheet
    from dinocli.reports.sheets import save_picture

    with _drawing(images, output, overwrite, runtime) as (found, staged):
        embedders = _embedders(models, runtime, found)
        drawn = cut_for_stitching(embedders[0], _some(found, limit), keeps_blank=False)
        if not drawn.tiles:
            save_picture(pca_sheet(drawn, embedders, size, foreground), staged)
            return
        if foreground:
            raise UserError("--foreground needs whole images. Leave it out, or give --tile 0.")
        embedders = [
            patch_embedder(each.model, each.hardware, each.decoding, usual=map_size(each, size))
            for each in embedders
        ]
        save_picture(stitched_pca_sheet(drawn, embedders, progress_bar), staged)


def attention(
    images: Images,
    output: Output,
    models: flags.Models = None,
    size: LongerSide = None,
    limit: Limit = 6,
    overwrite: flags.Overwrite = False,
    *,
    runtime: RuntimeOptions,
) -> None:
    """Where the last block's CLS token looks, head by head."""
    from dinocli.reports.maps import attention_sheet
    from dinocli.reports.sheets import save_picture

    with _drawing(images, output, overwrite, runtime) as (found, staged):
        embedders = _embedders(models, runtime, found)
        drawn = _some(embedders[0].cut(_some(found, limit), notes_crop=False), limit)
        save_picture(attention_sheet(drawn, embedders, size), staged)


def crops(
    images: Images,
    output: Output,
    recipe: Annotated[
        str, typer.Option("--recipe", metavar="RECIPE", help="A YAML file, or a name from `dino recipes`.")
    ] = "adapt",
    overrides: flags.Overrides = None,
    limit: Annotated[int, typer.Option(min=1, max=64, metavar="N", help="Draw this many images.")] = 6,
    overwrite: flags.Overwrite = False,
    *,
    runtime: RuntimeOptions,
) -> None:
    """What a recipe's student sees: crops, colours and masks."""
    from dinocli.data.decode.decoding import BadFiles
    from dinocli.reports.maps import crop_sheet
    from dinocli.reports.sheets import save_picture
    from dinocli.training.planner import Inputs, fresh_planner
    from dinocli.training.recipe.recipe_files import load_recipe

    settings = runtime.recipe_keys() | {"train.batch_size": 1, "train.compile": False}
    requested = load_recipe(recipe, overrides or (), settings)
    if requested.method != "dinov2":  # a bank takes no batch of one
        requested = load_recipe(recipe, overrides or (), settings | {"train.batch_size": 2})
    with _drawing(images, output, overwrite, runtime) as (found, staged):
        plan = fresh_planner(requested, Inputs(runtime.hardware(), runtime.decoding(), found)).plan()
        save_picture(crop_sheet(plan, limit, BadFiles(len(plan.images), plan.decoding)), staged)
