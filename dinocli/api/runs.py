"""`train`, `report` and `visualize`."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dinocli import distributed
from dinocli.api.arguments import Models, model_names
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.image_set import ImageSet
from dinocli.embedding.patches import cut_for_stitching, patch_embedder
from dinocli.embedding.setup import load_embedders
from dinocli.embedding.sources import Images, ImagesArgument, PathLike, path_names
from dinocli.errors import UserError, log
from dinocli.files import mark_as_ours, output
from dinocli.hardware import torch_settings_restored
from dinocli.options import Options
from dinocli.reports.comparison import comparison_page
from dinocli.reports.maps import attention_sheet, crop_sheet, map_size, pca_sheet, stitched_pca_sheet
from dinocli.reports.page import ReportWriter, report_page, write_report
from dinocli.reports.sheets import check_picture_path, save_picture
from dinocli.reports.tracking import tracker_named
from dinocli.training.folder import RunFolder
from dinocli.training.listeners import Listener, TensorBoard
from dinocli.training.methods import POLICIES
from dinocli.training.planner import Inputs, fresh_planner
from dinocli.training.recipe.recipe_files import default_folder, load_recipe
from dinocli.training.recipe.schema import Recipe
from dinocli.training.run import Run

_FEATURE_OPTIONS = "size pool fit layer batch_size"


@torch_settings_restored()
def train(
    recipe: PathLike,
    data: PathLike | Sequence[PathLike] | None = None,
    *,
    eval_data: PathLike | None = None,
    examples: PathLike | None = None,
    teacher: PathLike | None = None,
    out: PathLike | None = None,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    overwrite: bool = False,
    dry_run: bool = False,
    tensorboard: bool = False,
    track: str | Sequence[str] = (),
    listeners: Sequence[Listener] = (),
    began: float | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Starts or resumes a run, and returns its summary. `began`, by `time.monotonic`, starts its minutes."""
    settings = Options(workers=options.pop("workers", None), **options)
    settings.refuse(_FEATURE_OPTIONS, "would have no effect on training. Set the recipe's keys instead.")
    sources = {"data.train": data and path_names(data), "data.eval": eval_data and os.fspath(eval_data)}
    sources["data.examples"] = examples and os.fspath(examples)
    sources["distill.teacher"] = teacher and os.fspath(teacher)
    requested = _recipe(
        recipe, overrides, {key: each for key, each in sources.items() if each} | settings.recipe_keys()
    )
    folder = Path(out) if out else default_folder(os.fspath(recipe))
    run = Run(requested, folder, settings.device, settings.decoding, overwrite, began or time.monotonic())
    writers = [ReportWriter(run.folder), *([TensorBoard(folder)] if tensorboard else [])]
    with distributed.joined(settings.hardware.device), ExitStack() as stack:
        for name in dict.fromkeys([track] if isinstance(track, str) else track):
            writers.append(stack.enter_context(tracker_named(name, run.folder)))
        if not dry_run:
            return run.train([*listeners, *writers])
        plan = run.preview()
        for listener in listeners:
            listener.previewed(plan)
        return {"run": str(folder), **plan.describe()}


def _recipe(
    name: PathLike, overrides: Mapping[str, Any] | Sequence[str] | None, keys: Mapping[str, Any]
) -> Recipe:
    if isinstance(overrides, Mapping):
        overrides = [
            f"{key}={json.dumps(each, default=os.fspath, ensure_ascii=False)}"
            for key, each in overrides.items()
        ]
    return load_recipe(os.fspath(name), overrides or (), keys)


def report(
    run: PathLike | Sequence[PathLike], out: PathLike | None = None, *, overwrite: bool = False
) -> Path:
    """Writes a run's page, by default into its folder, or a page that compares runs. Returns its path."""
    if not (folders := [RunFolder(Path(name)) for name in path_names(run)]):
        raise UserError("Give a run's folder, such as runs/demo.")
    first, *others = folders
    if out is None and not others:
        write_report(first)
        return first.report
    out = out or "comparison.html"
    if Path(out).suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The report is a web page, so end the name {out} with .html.")
    with output("report", Path(out), overwrite) as file:
        file.staged.write_text(comparison_page(folders) if others else report_page(first), encoding="utf-8")
    return Path(out)


@torch_settings_restored()
def visualize(
    kind: str,
    images: Images,
    out: PathLike,
    models: Models = None,
    *,
    size: int | None = None,
    limit: int | None = None,
    foreground: bool = False,
    recipe: PathLike | None = None,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Draws "pca" or "attention" maps of the models, or the "crops" of a recipe. `size` is the long side."""
    given = ImagesArgument(images, options)
    path = Path(out)
    foreign: dict[str, list[object]] = {
        "pca": [recipe, overrides],
        "attention": [recipe, overrides, foreground],
        "crops": [models, size, foreground],
    }
    if kind not in foreign or any(foreign[kind]):
        raise UserError(
            "Draw pca or attention with models, or crops with a recipe. Only pca has a foreground."
        )
    given.options.refuse(_FEATURE_OPTIONS, "would have no effect on a picture.")
    check_picture_path(path)
    limit = limit or (12 if kind == "pca" else 6)
    with output("visualize", path, overwrite, given.paths) as file:
        found = given.images()
        file.protect(found.files())
        if kind == "crops":
            save_picture(_crops(found, recipe or "adapt", overrides, limit, given.options), file.staged)
        else:
            save_picture(_maps(kind, found, models, size, limit, foreground, given.options), file.staged)
    if any(path.resolve().is_relative_to(Path(source).resolve()) for source in given.paths):
        mark_as_ours(path)  # so that the next command does not take it for one of the images
    log.info(f"Wrote {path}.")


def _evenly_picked(images: ImageSet, limit: int) -> ImageSet:
    if len(images) > limit:
        log.info(f"Drawing {limit} of the {len(images):,} images. --limit changes that.")
    return images.take(np.unique(np.linspace(0, len(images) - 1, limit).round().astype(np.int64)))


def _maps(
    kind: str,
    images: ImageSet,
    models: Models,
    size: int | None,
    limit: int,
    foreground: bool,
    options: Options,
) -> Image.Image:
    embedders = load_embedders(options, model_names(models), [images])
    picked = _evenly_picked(images, limit)
    if kind == "attention":
        return attention_sheet(
            _evenly_picked(embedders[0].cut(picked, notes_crop=False), limit), embedders, size
        )
    picked = cut_for_stitching(embedders[0], picked, keeps_blank=False)
    if not picked.tiles:
        return pca_sheet(picked, embedders, size, foreground)
    if foreground:
        raise UserError("--foreground needs whole images. Leave it out, or give --tile 0.")
    embedders = [
        patch_embedder(each.model, each.hardware, each.decoding, usual=map_size(each, size))
        for each in embedders
    ]
    return stitched_pca_sheet(picked, embedders, options.progress)


def _crops(
    images: ImageSet,
    recipe: PathLike,
    overrides: Mapping[str, Any] | Sequence[str],
    limit: int,
    options: Options,
) -> Image.Image:
    keys = options.recipe_keys() | {"train.compile": False}
    keys["train.batch_size"] = POLICIES[_recipe(recipe, overrides, keys).method].least_batch
    plan = fresh_planner(
        _recipe(recipe, overrides, keys), Inputs(options.hardware, options.decoding, images)
    ).draft(keys["train.batch_size"])
    return crop_sheet(plan, limit, BadFiles(len(plan.images), plan.decoding))
