"""`predict` and `anomalies`: from their arguments to a task, which the driver runs."""

import os
from typing import Any

from dinocli.api.answering import answer, check_request, task_for
from dinocli.api.arguments import Models, examples_named, model_names
from dinocli.embedding.sources import Images, ImagesArgument, PathLike
from dinocli.errors import UserError
from dinocli.hardware import torch_settings_restored
from dinocli.options import Options
from dinocli.tasks.task import Request


def _request(
    images: Images | None,
    examples: str | None,
    model: Models,
    out: PathLike | None,
    save: PathLike | None,
    overwrite: bool,
    options: dict[str, Any],
    task: str | None = None,
    **settings: Any,
) -> Request:
    given = None if images is None else ImagesArgument(images, options)
    chosen = given.options if given else Options(**options)
    request = Request(given, examples, model_names(model), chosen, out, save, overwrite, settings, task)
    check_request(request)
    return request


@torch_settings_restored()
def predict(
    images: Images | None = None,
    examples: PathLike | None = None,
    model: Models = None,
    *,
    task: str | None = None,
    out: PathLike | None = None,
    counts: PathLike | None = None,
    page: PathLike | None = None,
    outlines: PathLike | None = None,
    regions: PathLike | None = None,
    unmarked: int | None = None,
    pixel_size: str | None = None,
    threshold: float | None = None,
    save: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Give the images classes, numbers, tags, masks or objects after a few examples, and return a summary.

    Without `out`, the rows are in the summary as `predictions`. Masks and objects need a folder as `out`.
    Without `examples`, the model is a saved predictor.
    """
    source = next(iter(examples_named(examples)), None)
    settings = {
        "counts": counts,
        "page": page,
        "outlines": outlines,
        "regions": regions,
        "unmarked": unmarked,
        "pixel_size": pixel_size,
        "threshold": threshold,
    }
    request = _request(images, source, model, out, save, overwrite, options, task, **settings)
    if save and not source:
        raise UserError("--save needs --examples to learn from.")
    return answer(task_for("predict", request), request)


@torch_settings_restored()
def anomalies(
    images: Images | None = None,
    normal: PathLike | None = None,
    model: Models = None,
    *,
    out: PathLike | None = None,
    page: PathLike | None = None,
    maps: PathLike | None = None,
    regions: PathLike | None = None,
    masks: PathLike | None = None,
    false_alarms: float | None = None,
    faulty: PathLike | None = None,
    threshold: float | None = None,
    save: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Score each image, draw heat maps into `maps` and masks into `regions`, and return a summary.

    Without `out`, the rows are in the summary as `scores`. Without `normal`, the model is a saved detector.
    """
    settings: dict[str, Any] = {"page": page, "maps": maps, "regions": regions, "masks": masks}
    settings |= {"false_alarms": false_alarms, "faulty": faulty, "threshold": threshold}
    request = _request(
        images, os.fspath(normal) if normal else None, model, out, save, overwrite, options, **settings
    )
    return answer(task_for("anomalies", request), request)
