"""The one driver of every task: its outputs, saving and opening a predictor, the stream and the page."""

import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from dinocli.api.arguments import deliver_rows, open_rows, protect, written_to
from dinocli.data.decode.decoding import ALWAYS_TOLERATED, TooManyBadFiles
from dinocli.data.image_set import ImageSet, ImageSetBuilder
from dinocli.data.ranges import with_range
from dinocli.data.stacks import with_frames
from dinocli.data.tables import add_lines
from dinocli.embedding.embedder import Embedder, FeatureSpec
from dinocli.embedding.embeddings import decoding_of
from dinocli.embedding.rows import Row, rows_output, stream_rows
from dinocli.errors import UserError, as_tuples, log
from dinocli.files import STANDARD_OUTPUT, Output, output
from dinocli.options import Advance, Options
from dinocli.reports.labelling import open_page
from dinocli.tasks import TASKS, task_named
from dinocli.tasks.task import Job, Request, Task, refusing_damage
from dinocli.weights.loading import as_model
from dinocli.weights.model import Model, SavedHead
from dinocli.weights.native import save_predictor

_EXAMPLES_FLAG = {"predict": "--examples LABELLED", "anomalies": "--normal IMAGES"}
_FOLDERS = ("maps", "regions", "outlines")
_OUTPUTS = ("counts", "page", *_FOLDERS)
_NOT_IN_A_STREAM = ("counts", "page", "outlines", "masks")


def task_of(model: Model) -> type[Task]:
    assert model.saved_head is not None
    with refusing_damage(model):
        if model.saved_head.task not in TASKS:
            raise UserError(
                f"{model.name} predicts {model.saved_head.task}, which this dino does not know. "
                "Upgrade dinocli."
            )
    return task_named(model.saved_head.task)


def task_to_fit(command: str, request: Request) -> type[Task]:
    """The task that was named, or else the first that suits the examples."""
    name = request.task
    kinds = (kind for kind in map(task_named, TASKS) if kind.command == command)
    if name is None:
        return next(kind for kind in kinds if kind.suits(request))
    if name not in (known := [kind.name for kind in kinds]):
        raise UserError(f"There is no task {name}. Use one of: {', '.join(known)}.")
    return task_named(name)


def task_for(command: str, request: Request) -> type[Task]:
    """The task to fit to the examples, or without any that of the saved predictor."""
    if request.examples:
        return task_to_fit(command, request)
    model = next(map(as_model, request.models), None)
    if model is None or model.saved_head is None:
        raise UserError(f"Give {_EXAMPLES_FLAG[command]}, or as the model a file from dino {command} --save.")
    request.models = [model]
    kind = task_of(model)
    if kind.command != command:
        raise UserError(
            f"{model.name} was saved by dino {kind.command}. Use that, or give {_EXAMPLES_FLAG[command]}."
        )
    if request.task not in (None, kind.name):
        raise UserError(
            f"{model.name} predicts {kind.name}. For {request.task}, give {_EXAMPLES_FLAG[command]}."
        )
    return kind


def _flags(names: Sequence[str]) -> str:
    return " and ".join(f"--{name.replace('_', '-')}" for name in names)


def check_request(request: Request) -> None:
    """Refuse what is wrong for any task."""
    outputs = {"out": request.out} | {name: request.settings.get(name) for name in _OUTPUTS}
    given = {name: path for name, path in outputs.items() if path is not None}
    if request.images is None and request.save is None:
        raise UserError("Give IMAGES to answer, or --save FILE.safetensors.")
    if request.images is None and given:
        raise UserError(f"{_flags(list(given))} would apply to IMAGES, and none are given.")
    if request.save and Path(request.save).suffix.lower() != ".safetensors":
        raise UserError(f"--save takes a name that ends in .safetensors, not {request.save}.")
    if request.is_stream and (whole := [name for name in _NOT_IN_A_STREAM if request.settings.get(name)]):
        raise UserError(f"{_flags(whole)} would need all the images, and a stream has no end. Give -o PATH.")
    places = {name: Path(path).resolve() for name, path in given.items() if path != STANDARD_OUTPUT}
    for name, place in places.items():
        for other, theirs in places.items():
            is_nested = name != other and "out" in (name, other) and {name, other} & {*_FOLDERS}
            if (name < other and place == theirs) or (is_nested and place.is_relative_to(theirs)):
                raise UserError(f"{_flags([name, other])} name one place. Give each its own.")


def _refuse_other_settings(kind: type[Task], request: Request) -> None:
    for name, value in request.settings.items():
        if value is not None and name not in kind.settings:
            others = (each for each in map(task_named, TASKS) if each.command == kind.command)
            takers = " and ".join(each.name for each in others if name in each.settings)
            raise UserError(f"{_flags([name])} is for {takers}, and this predicts {kind.name}.")


def _open_outputs(job: Job[Any], inputs: Sequence[str]) -> None:
    request = job.request

    def opened(name: str, path: Path) -> AbstractContextManager[Output | None]:
        if name in _FOLDERS or (name == "out" and job.writes_a_folder):
            return output(job.kind.name if name == "out" else name, path, request.overwrite, is_folder=True)
        if name == "out":
            return open_rows(job.kind.command, request.out, request.overwrite, inputs)
        if name == "page":
            return open_page(path, request.overwrite, inputs, request.is_in_memory)
        return (output if name == "save" else rows_output)(name, path, request.overwrite, inputs)

    paths = {name: request.settings.get(name) for name in _OUTPUTS}
    paths |= {"out": None if request.out == STANDARD_OUTPUT else request.out, "save": request.save}
    for name in (*_FOLDERS, "out", "save", "counts", "page"):  # the first holds the journals
        if (path := paths[name]) and (out := job.stack.enter_context(opened(name, Path(path)))):
            job.outputs[name] = out


def answer(kind: type[Task], request: Request) -> dict[str, Any]:
    """Fit or restore the task, answer the images, and return the summary."""
    _refuse_other_settings(kind, request)
    options = request.options
    rows = None
    with ExitStack() as stack:
        job = kind.job(kind, request, stack)
        job.check()
        named = [request.examples, request.settings.get("faulty")]
        _open_outputs(
            job, [*(request.images.paths if request.images else ()), *map(os.fspath, filter(None, named))]
        )
        outputs = job.outputs
        sets = job.find_images()
        protect(outputs.values(), sets)
        if request.examples:
            embedder = job.new_embedder(sets)
        else:
            images = [each for each in sets if isinstance(each, ImageSet)]
            embedder = saved_embedder(as_model(request.models[0]), options, images)
        job.prepare(embedder)
        for out in outputs.values():
            out.protect(job.other_inputs())
        job.task = job.fit(embedder) if request.examples or not embedder else kind.saved(embedder)
        job.start()
        if "save" in outputs:
            save(job.task, outputs["save"])
        if job.queries:
            rows = _deliver(job)
            if "page" in outputs:
                job.page().write(outputs["page"], decoding_of(job.queries, embedder), options.progress)
    if "save" in outputs:
        log.info(f"Saved the predictor as {outputs['save'].path}.")
    if request.is_stream:  # only now, so that the saved file and the folders are in their places
        stream_rows(sys.stdout, _counted(job, _streamed_rows(job)))
    summary = job.finish() | {"task": kind.name, "saved": str(outputs["save"].path) if request.save else None}
    summary |= written_to(
        None if job.writes_a_folder else outputs.get("out"), *map(outputs.get, ("counts", "page"))
    )
    return summary if rows is None else {job.rows_key: rows, **summary}


def _counted(job: Job[Any], rows: Iterator[Row]) -> Iterator[Row]:
    for row in rows:
        job.count(row)
        yield row


def _deliver(job: Job[Any]) -> list[Row] | None:
    request = job.request
    assert job.queries is not None

    def rows(advance: Advance) -> Iterator[Row]:
        return _counted(job, job.rows(advance))

    if job.writes_a_folder:  # which has its own tables
        with request.options.progress("Answering", len(job.queries)) as advance:
            deque(rows(advance), maxlen=0)
        return None
    schema = job.schema(job.queries)
    return deliver_rows(rows, schema, job.queries, request.out, job.outputs.get("out"), request.options)


def save(task: Task, out: Output) -> None:
    """How the images were read becomes the model's own preprocessing."""
    embedder = task.embedder
    assert embedder is not None
    model = embedder.model
    decoding = embedder.decoding
    resizer = embedder.resizer
    tiling = decoding.tiling
    out.protect(filter(None, [model.source]))
    preprocessing = replace(
        model.preprocessing,
        range=decoding.range,
        deep_only=decoding.deep_only,
        channels=decoding.channels,
        bands=decoding.bands,
        fit=resizer.fit,
        crop_share=resizer.crop_share,
        tile=tiling.size or None,
        tile_overlap=tiling.overlap,
        tile_scale=tiling.scale or 1,
        tile_mpp=tiling.mpp,
    )
    saved = Model(model.backbone, preprocessing, step=model.step, origin=model.origin)
    features = replace(embedder.features, size=(resizer.height, resizer.width), fit=None, crop_share=None)
    reading = {
        "full_decode": decoding.full_decode,
        "min_tissue": tiling.min_tissue,
        "keep_blank": tiling.keeps_blank,
    }
    tensors, settings = task.state()
    save_predictor(saved, SavedHead(task.name, asdict(features), reading, settings, tensors), out.staged)


def saved_embedder(model: Model, options: Options, sets: Sequence[ImageSet] = ()) -> Embedder:
    """An embedder that reads images as the examples were read. Most tasks may still be given other tiles."""
    head = model.saved_head
    assert head is not None
    kind = task_of(model)
    fixed = "size pool fit layer bands"
    if model.preprocessing.range or options.range == "auto":
        fixed += " range"
    if kind.has_fixed_tiles:
        fixed += " tile tile_overlap tile_scale tile_mpp min_tissue keep_blank"
    with refusing_damage(model):
        reading: dict[str, Any] = head.reading | ({"full_decode": True} if options.full_decode else {})
        if options.tile is not None or options.min_tissue is not None or options.keep_blank:
            reading = {"full_decode": reading["full_decode"]}
    options.refuse(
        fixed, f"is fixed in {model.name}. For another, learn again with {_EXAMPLES_FLAG[kind.command]}."
    )
    with refusing_damage(model):
        decoding = model.preprocessing.applied_to(replace(options, **reading).decoding)
        features = FeatureSpec(**{name: as_tuples(value) for name, value in head.features.items()})
    if model.preprocessing.range:
        decoding = with_range(decoding, sets)  # which refuses images on another scale
    else:  # a range that is given is for images of more bits than the examples had
        decoding = replace(
            decoding, deep_only=decoding.deep_only or bool(options.range), guesses_no_range=True
        )
    if kind.has_fixed_tiles:
        decoding = replace(decoding, tiling=replace(decoding.tiling, is_inherited=False))
    with refusing_damage(model):
        return Embedder(model, features, options.hardware, decoding, options.batch_size)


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


def _streamed_rows(job: Job[Any]) -> Iterator[Row]:
    """Answer each path on standard input as it arrives. A bad one gets a row with the reason."""
    embedder = job.task.embedder
    limits = embedder.decoding
    seen = bad = 0
    # The share of bad files applies to the whole stream.
    embedder.decoding = replace(limits, max_bad_share=1, guesses_no_range=True)

    def rows_for(images: ImageSet) -> list[Row]:
        try:
            return list(job.streamed(with_frames(images, fps=job.request.options.fps)))
        except UserError as error:
            if limits.strict:
                raise
            if len(images) > 1:
                return [row for at in range(len(images)) for row in rows_for(images.take(np.array([at])))]
            reason = error.last_reason if isinstance(error, TooManyBadFiles) else str(error)
            log.warning(f"Skipped {images.path(0)}: {reason.rstrip('.')}.")
            return [dict.fromkeys(job.schema(None)) | {"path": images.path(0), "error": reason}]

    for images in _arriving(job.streamed_at_once):
        for row in rows_for(images):
            yield row
            seen += 1
            bad += bool(row["error"])
            if bad > max(limits.max_bad_share * seen, ALWAYS_TOLERATED):
                raise UserError(
                    f"{bad:,} of {seen:,} images could not be read, which is more than "
                    f"{limits.max_bad_share:.0%}. With --max-bad-share 1, a stream never stops for that."
                )
    if bad == seen:
        raise UserError(
            "None of the images can be read." if seen else "There are no images in standard input."
        )
