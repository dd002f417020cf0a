"""`embed` and `neighbors`."""

import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy.typing as npt

from dinocli import distributed
from dinocli.api.arguments import Models, model_names, written_to
from dinocli.data.finding import refuse_unused_columns
from dinocli.data.image_set import ImageSet, tile_name
from dinocli.embedding.embedder import Embedder, Vectors
from dinocli.embedding.embeddings import Embedded, check_alike, embed_all, provenance
from dinocli.embedding.formats import Content, stream_jsonl
from dinocli.embedding.neighbors import duplicate_groups, neighbours
from dinocli.embedding.rows import (
    Row,
    check_format,
    format_of,
    holds_embeddings,
    read_embeddings,
    with_companions,
    write_embeddings,
)
from dinocli.embedding.setup import load_embedders, refuse_without_images
from dinocli.embedding.sources import Images, ImagesArgument, PathLike, path_names
from dinocli.errors import UserError, counted, log
from dinocli.files import STANDARD_OUTPUT, DefaultName, output
from dinocli.hardware import torch_settings_restored
from dinocli.launching import own_rank
from dinocli.options import Advance, Options, Range
from dinocli.reports.labelling import MOST_CARDS, Card, Page, first_groups, open_page


class _Fields(NamedTuple):
    embeddings: Vectors
    paths: list[str]
    labels: list[str | None]


class Embeddings(_Fields):
    """(embeddings, paths, labels). Tile boxes are in `.boxes`, and the range of values in `.range`."""

    boxes: npt.NDArray[Any] | None = None
    range: Range | None = None


@overload
def embed(images: Images, model: Models = None, *, out: None = None, **options: Any) -> Embeddings: ...
@overload
def embed(images: Images, model: Models = None, *, out: PathLike, **options: Any) -> None: ...
@torch_settings_restored()
def embed(
    images: Images,
    model: Models = None,
    *,
    out: PathLike | None = None,
    overwrite: bool = False,
    l2: bool = False,
    **options: Any,
) -> Embeddings | None:
    """The images' features, which are returned or written to `out`. Unreadable files are left out."""
    given = ImagesArgument(images, options)
    is_file = out is not None and os.fspath(out) != STANDARD_OUTPUT
    with ExitStack() as stack:
        file = None
        if out and is_file and not own_rank():
            check_format(path := Path(out), given.options.pool or "cls")
            is_default = isinstance(out, DefaultName)
            companions = format_of(path).companions
            file = stack.enter_context(
                output("embed", path, overwrite, given.paths, is_default=is_default, companions=companions)
            )
        hardware = given.options.hardware
        found = given.images(for_labels=True)
        if file:
            file.protect(found.files())
        (embedder,) = load_embedders(given.options, model_names(model), [found], l2=l2)
        found = embedder.cut(found)
        if out is not None:
            stack.enter_context(distributed.joined(hardware.device))
        advance = stack.enter_context(given.options.progress("Embedding", len(found)))
        if out is None:
            return _in_memory(embedder, found, advance)
        if file is None:
            _stream(embedder, found, advance, distributed.broadcast(0) if is_file else 0)
            return None
        written = write_embeddings(file, embedder, found, advance)
    log.info(
        f"Wrote {counted(written, 'embedding')} of {' × '.join(map(str, embedder.shape))} numbers to "
        f"{file.path}."
    )
    return None


def _in_memory(embedder: Embedder, images: ImageSet, advance: Advance) -> Embeddings:
    embedded = embed_all(embedder, images, advance)
    result = Embeddings(
        embedded.vectors, list(embedded.paths), [embedded.labels[row] for row in range(len(embedded))]
    )
    result.boxes = embedded.places.boxes if embedded.places else None
    result.range = embedder.decoding.range
    return result


def _stream(embedder: Embedder, images: ImageSet, advance: Advance, start: int) -> None:
    """The main rank prints JSON Lines. The others only help it, from the row at which it resumes."""
    with closing(embedder.stream(images, advance, start=start)) as batches:
        if distributed.is_main():
            stream_jsonl(sys.stdout, Content(images, embedder.shape, provenance(embedder), batches))
        deque(batches, maxlen=0)


@torch_settings_restored()
def neighbors(
    embeddings: PathLike,
    queries: Images = (),
    model: Models = None,
    *,
    k: int | None = None,
    duplicates: bool | float = False,
    page: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Iterator[dict[str, Any]]:
    """Each query's nearest rows in an embedding file; without queries, each row's.

    With `duplicates`, it gives groups of copies instead, or with a number groups at that cosine or more.
    `page` shows the first of them.
    """
    given = ImagesArgument(queries, options)
    (name,) = path_names(embeddings)
    has_queries = given.is_in_memory or bool(given.paths)
    if duplicates and (has_queries or k):
        raise UserError("--duplicates looks within one file, so it takes no QUERY or -k.")
    if not 0 <= duplicates <= 1 or (k is not None and k < 1):
        raise UserError("--duplicates takes no number, or a cosine above 0 and up to 1. -k takes 1 or more.")
    from_file = len(given.paths) == 1 and holds_embeddings(given.paths[0])
    if from_file or not has_queries:
        refuse_unused_columns([], given.options.columns)
        refuse_without_images(given.options, model_names(model))
    with open_page(page, overwrite, with_companions([name, *given.paths]), given.is_in_memory) as out:
        collection = read_embeddings(Path(name))
        if duplicates:
            rows = _duplicates(collection, None if duplicates is True else duplicates, given.options)
        else:
            asked = _queries(given, from_file, model, collection, name) if has_queries else None
            rows = neighbours(collection, asked, k or 5, given.options.hardware.device)
        if out is None:
            return rows
        shown = list(islice(rows, MOST_CARDS // 2))
        _page(shown, collection, bool(duplicates)).write(out, collection.decoding, given.options.progress)
    written_to(out)
    return chain(shown, rows)


def _duplicates(collection: Embedded, cosine: float | None, options: Options) -> Iterator[Row]:
    with options.progress("Comparing", len(collection)) as advance:
        groups = duplicate_groups(collection, cosine, options.hardware.device, advance)
    _log_duplicates(groups, len(collection), cosine)
    return ({"paths": paths} for paths in groups)


def _queries(
    given: ImagesArgument, from_file: bool, model: Models, collection: Embedded, name: str
) -> Embedded:
    if from_file:
        asked = read_embeddings(Path(given.paths[0]))
        check_alike(collection.made_with, asked.made_with, name, given.paths[0])
        return asked
    (embedder,) = load_embedders(given.options, model_names(model), [images := given.images()], collection)
    images = embedder.cut(images, keeps_small=True, notes_crop=False)
    with given.options.progress("Embedding", len(images)) as advance:
        return embed_all(embedder, images, advance)


def _page(rows: list[Row], collection: Embedded, are_groups: bool) -> Page:
    def cards(row: Row) -> list[Card]:
        if are_groups:
            return [Card(name) for name in row["paths"]]
        notes = ["the query", *(f"cosine {each['cosine']:.3f}" for each in row["neighbors"])]
        names = (tile_name(each["path"], each.get("box")) for each in (row, *row["neighbors"]))
        return list(map(Card, names, notes))

    sections = first_groups(map(cards, rows))
    lines = (
        [f"These are the first {len(sections):,}."]
        if len(sections) < len(rows) or len(rows) == MOST_CARDS // 2
        else []
    )
    title = "Groups of duplicates" if are_groups else "Nearest neighbours"
    return Page(title, lines if rows else ["There are none."], sections, side_by_side=True, own=collection)


def _log_duplicates(groups: Sequence[Sequence[str]], images: int, cosine: float | None) -> None:
    count = counted(len(groups), "group")
    spare = sum(map(len, groups)) - len(groups)
    if cosine is None:
        log.info(f"{count} of copies. Keeping one of each would drop {spare:,} of {images:,} images.")
    else:
        log.info(
            f"{count} in which every pair has a cosine of {cosine:g} or more. Such images need not be "
            "copies: --duplicates with no number finds those."
        )
