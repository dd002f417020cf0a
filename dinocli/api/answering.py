"""What `predict` and `anomalies` share: saving a predictor, opening one, and answering a stream of paths."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from dinocli.api.arguments import Given, Models, PathLike, model_names
from dinocli.data.decode.decoding import ALWAYS_TOLERATED, TooManyBadFiles
from dinocli.data.image_set import ImageSet, ImageSetBuilder
from dinocli.data.ranges import with_range
from dinocli.data.stacks import with_frames
from dinocli.data.tables import add_lines
from dinocli.embedding.embedder import Embedder, FeatureSpec
from dinocli.embedding.rows import Row, Schema
from dinocli.errors import UserError, as_tuples, first_line, log
from dinocli.files import STANDARD_OUTPUT, Output, output
from dinocli.options import Options
from dinocli.weights.loading import as_model
from dinocli.weights.model import Model, SavedHead
from dinocli.weights.native import save_predictor

COMMANDS = {"classes": "predict", "masks": "predict", "anomalies": "anomalies"}
_SOURCES = {"predict": "--examples LABELLED", "anomalies": "--normal IMAGES"}


def open_saving(
    save: PathLike | None, overwrite: bool, inputs: Sequence[str]
) -> AbstractContextManager[Output | None]:
    if save is None:
        return nullcontext()
    if Path(save).suffix.lower() != ".safetensors":
        raise UserError(f"--save takes a name that ends in .safetensors, not {save}.")
    return output("save", Path(save), overwrite, inputs)


def save_to(
    out: Output, embedder: Embedder, task: str, tensors: dict[str, Tensor], settings: dict[str, Any]
) -> None:
    """How the images were read becomes the model's own preprocessing."""
    model, decoding, frame, tiling = (
        embedder.model,
        embedder.decoding,
        embedder.frame,
        embedder.decoding.tiling,
    )
    out.protect(filter(None, [model.source]))
    preprocessing = replace(
        model.preprocessing,
        range=decoding.range,
        deep_only=decoding.deep_only,
        channels=decoding.channels,
        bands=decoding.bands,
        fit=frame.fit,
        crop_share=frame.crop_share,
        tile=tiling.size or None,
        tile_overlap=tiling.overlap,
        tile_scale=tiling.scale or 1,
        tile_mpp=tiling.mpp,
    )
    saved = Model(model.backbone, preprocessing, step=model.step, origin=model.origin)
    features = replace(embedder.features, size=(frame.height, frame.width), fit=None, crop_share=None)
    reading = {
        "full_decode": decoding.full_decode,
        "min_tissue": tiling.min_tissue,
        "keep_blank": tiling.keeps_blank,
    }
    save_predictor(saved, SavedHead(task, asdict(features), reading, settings, tensors), out.staged)


@contextmanager
def refusing_damage(model: Model) -> Iterator[None]:
    """Encloses the code that first reads a predictor's settings and tensors."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise UserError(f"{model.name} is damaged ({cause}). Save the predictor again.") from error


def saved_model(model: Models, command: str) -> Model:
    """The predictor that stands in for the examples."""
    loaded = next(map(as_model, model_names(model)), None)
    if loaded is None or loaded.saved_head is None:
        raise UserError(f"Give {_SOURCES[command]}, or as the model a file from dino {command} --save.")
    with refusing_damage(loaded):
        other = COMMANDS[loaded.saved_head.task]
    if other != command:
        raise UserError(f"{loaded.name} was saved by dino {other}. Use that, or give {_SOURCES[command]}.")
    return loaded


def saved_embedder(model: Model, options: Options, sets: Sequence[ImageSet] = ()) -> Embedder:
    """Reads images as the examples were read. Classes and masks may still be given other tiles."""
    head = model.saved_head
    assert head is not None
    fixed = "size pool fit layer bands"
    if model.preprocessing.range or options.range == "auto":
        fixed += " range"
    if head.task == "anomalies":
        fixed += " tile tile_overlap tile_scale tile_mpp min_tissue keep_blank"
    with refusing_damage(model):
        source = _SOURCES[COMMANDS[head.task]]
        reading: dict[str, Any] = head.reading | ({"full_decode": True} if options.full_decode else {})
        if options.tile is not None or options.min_tissue is not None or options.keep_blank:
            reading = {"full_decode": reading["full_decode"]}
    options.refuse(fixed, f"is fixed in {model.name}. For another, learn again with {source}.")
    with refusing_damage(model):
        decoding = model.preprocessing.applied_to(replace(options, **reading).decoding)
        features = FeatureSpec(**{name: as_tuples(value) for name, value in head.features.items()})
    if model.preprocessing.range:
        decoding = with_range(decoding, sets)  # which refuses images on another scale
    else:  # a range that is given is for images of more bits than the examples had
        decoding = replace(
            decoding, deep_only=decoding.deep_only or bool(options.range), guesses_no_range=True
        )
    if head.task == "anomalies":
        decoding = replace(decoding, tiling=replace(decoding.tiling, is_inherited=False))
    with refusing_damage(model):
        return Embedder(model, features, options.hardware, decoding, options.batch_size)


def check_something_to_do(given: Given | None, save: PathLike | None, **outputs: object) -> None:
    if given is None and save is None:
        raise UserError("Give IMAGES to answer, or --save FILE.safetensors.")
    if given is None and (named := [f"--{name}" for name, value in outputs.items() if value is not None]):
        raise UserError(f"{', '.join(named)} would apply to IMAGES, and none are given.")


def is_stream(given: Given | None, out: PathLike | None) -> bool:
    """A file of rows appears only when it is whole, so for one the list is read first, and can be resumed."""
    return given is not None and given.paths == ["-"] and out == STANDARD_OUTPUT


def _arriving(at_once: int) -> Iterator[ImageSet]:
    """The paths that have come so far, without waiting for more."""
    rest = b""
    while (more := sys.stdin.buffer.read1()) or rest:  # type: ignore[union-attr]
        *lines, rest = (rest + (more or b"\n")).replace(b"\r", b"\n").split(b"\n")
        texts = [line.decode("utf-8-sig", "surrogateescape") for line in lines if line]
        for first in range(0, len(texts), at_once):
            add_lines(listed := ImageSetBuilder(), texts[first : first + at_once])
            if len(listed):
                yield listed.build()


def streamed_rows(
    answer: Callable[[ImageSet], Iterator[Row]], schema: Schema, embedder: Embedder, at_once: int
) -> Iterator[Row]:
    """Answers each path on standard input as it arrives. A bad one gets a row with the reason."""
    limits, seen, bad = embedder.decoding, 0, 0
    # The share of bad files applies to the whole stream.
    embedder.decoding = replace(limits, max_bad_share=1, guesses_no_range=True)

    def rows_for(images: ImageSet) -> list[Row]:
        try:
            return list(answer(with_frames(images)))
        except UserError as error:
            if limits.strict:
                raise
            if len(images) > 1:
                return [row for at in range(len(images)) for row in rows_for(images.take(np.array([at])))]
            reason = error.last_reason if isinstance(error, TooManyBadFiles) else str(error)
            log.warning(f"Skipped {images.path(0)}: {reason.rstrip('.')}.")
            return [dict.fromkeys(schema) | {"path": images.path(0), "error": reason}]

    for images in _arriving(at_once):
        for row in rows_for(images):
            yield row
            seen, bad = seen + 1, bad + bool(row["error"])
            if bad > max(limits.max_bad_share * seen, ALWAYS_TOLERATED):
                raise UserError(
                    f"{bad:,} of {seen:,} images could not be read, which is more than "
                    f"{limits.max_bad_share:.0%}. With --max-bad-share 1, a stream never stops for that."
                )
    if bad == seen:
        raise UserError(
            "None of the images can be read." if seen else "There are no images in standard input."
        )
