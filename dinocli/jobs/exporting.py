"""`export`: its options checked, and real images found for the graphs that need them."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

from dinocli.data.sources.finding import find_images
from dinocli.errors import UserError
from dinocli.features.agreement import agreement, calibration_pixels
from dinocli.features.embedder import check_side
from dinocli.outputs import output
from dinocli.recipe.loading import load_recipe
from dinocli.weights.export import FORMATS, Deployment, export_model
from dinocli.weights.loading import Named, as_model


def export(
    model: Named,
    form: str,
    path: Path,
    size: int | None,
    raw_input: bool,
    int8: bool,
    calibrate: str | None,
    check_on: str | None,
    overwrite: bool,
) -> dict[str, Any]:
    if form not in FORMATS:
        raise UserError(f"There is no format {form}. Use one of: {', '.join(FORMATS)}.")
    if (raw_input or int8) and form != "onnx":
        raise UserError(f"{'--int8' if int8 else '--raw-input'} is for --format onnx.")
    if int8 != bool(calibrate):
        raise UserError("--int8 and --calibrate IMAGES go together. Give both, or neither.")
    if check_on and not (raw_input or int8):
        raise UserError("--check-on would apply to --raw-input or --int8. Give one too, or leave it out.")
    named = [name for name in (model, calibrate, check_on) if isinstance(name, str)]
    with output("export", path, overwrite, is_folder=FORMATS[form].is_folder, inputs=named) as out:
        loaded = as_model(model)
        if loaded.preprocessing.tile:  # a tile is never cropped, whatever the weights store
            loaded = copy.copy(loaded)
            loaded.preprocessing = loaded.preprocessing.uncropped()
        out.protect(filter(None, [loaded.source]))
        size = loaded.size if size is None else size
        check_side(size, loaded)
        deployment, check_on = None, check_on or calibrate
        if raw_input or int8:
            if not check_on and loaded.preprocessing.channels not in (1, 3):
                raise UserError(
                    f"The demo's images lack the bands of {loaded.name}. Give some with --check-on IMAGES."
                )
            images = find_images([check_on] if check_on else load_recipe("demo").data.train, for_labels=False)
            out.protect(images.files())
            pixels = None
            if calibrate:
                typical = find_images([calibrate], for_labels=False)
                out.protect(typical.files())
                pixels = calibration_pixels(loaded, typical, size)
            deployment = Deployment(raw_input, pixels, partial(agreement, loaded, images, size, int8))
        return export_model(loaded, form, out, size, deployment)
