"""`select`: the images to label next."""

from contextlib import ExitStack
from typing import Any

import torch

from dinocli.api.answering import task_to_fit
from dinocli.api.arguments import Models, examples_named, model_names, protect
from dinocli.data.image_set import ImageSet
from dinocli.data.labels_file import has_no_labels, left_out_in
from dinocli.data.loader import fixed_sample
from dinocli.data.names import TEST, TRAIN, VALIDATION, rows_of
from dinocli.embedding.cache import feature_cache
from dinocli.embedding.embeddings import Selection, decoding_of
from dinocli.embedding.setup import embedder_for
from dinocli.embedding.sources import Images, ImagesArgument, PathLike
from dinocli.errors import UserError, counted, log
from dinocli.hardware import torch_settings_restored
from dinocli.heads.picking import MOST_PICKS, herded, like_ones_together
from dinocli.heads.spreading import MOST_SPREAD, MOST_UNLABELLED, Sample
from dinocli.reports.labelling import Card, Page, Section, open_page
from dinocli.tasks.classification import Classifier
from dinocli.tasks.example_features import examples_of, joined, unlabelled_of
from dinocli.tasks.pooled import PooledTask
from dinocli.tasks.task import Request


@torch_settings_restored()
def select(
    images: Images,
    n: int,
    model: Models = None,
    *,
    examples: PathLike | None = None,
    task: str | None = None,
    page: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> list[str]:
    """The paths of the `n` images most worth labelling, the most useful first.

    They are typical of many others, and with `examples` also uncertain. `page` shows them for labelling.
    """
    given = ImagesArgument(images, options)
    sources = examples_named(examples)
    progress = given.options.progress
    if not 1 <= n <= MOST_PICKS:
        raise UserError(f"-n is from 1 to {MOST_PICKS:,}.")
    with ExitStack() as stack:
        out = stack.enter_context(open_page(page, overwrite, [*given.paths, *sources], given.is_in_memory))
        items = given.unlabelled(sources, with_groups=bool(page and given.options.group_column))
        is_begun = bool(sources) and not has_no_labels(sources[0], given.options.columns)
        source = sources[0] if is_begun else None
        request = Request(given, source, [], given.options, None, None, False, {}, task)
        earlier = [request.labelled] if is_begun else []
        kind = _task(request)
        protect([out], sets := [*earlier, items])
        embedder = embedder_for(given.options, model_names(model), sets)
        if embedder and isinstance(items, ImageSet):
            items = embedder.cut(items)
        if n > len(items):
            raise UserError(f"-n is {n:,}, and there are {counted(len(items), 'image')}.")
        cache = stack.enter_context(feature_cache(embedder, items))
        known = examples_of(earlier[0], sources[0], cache, progress) if earlier else None
        # Held-out and unreadable rows of the table are labelled too.
        labelled = [each.name(row) for each in earlier for row in range(len(each)) if each.labels[row]]
        labelled += known.names() if known else []
        for source in sources:
            labelled += [
                name for name, is_out in left_out_in(source, given.options.columns).items() if is_out
            ]
        held = [*rows_of(items.splits, VALIDATION), *rows_of(items.splits, TEST)]
        if held and len(rows_of(items.splits, TRAIN)):
            log.info(f"Left out the {counted(len(held), 'image')} of the held-out splits.")
            labelled += map(items.name, held)
        most = max(MOST_UNLABELLED, 2 * (n + min(len(labelled), MOST_SPREAD)))
        if len(items) > most:
            log.info(f"Choosing among a fixed sample of {most:,} of the {len(items):,} images.")
        found = unlabelled_of(items, labelled, cache, progress, most)
        if not found:
            raise UserError("Every image that can be read has a label, so none is left to pick.")
        if len(found) < n:
            log.info(f"Only {counted(len(found), 'image is', 'images are')} left to pick.")
        picks, in_order = _picked(kind, known, found, n)
        if out:
            cards = [Card.of(found.source, int(found.rows[at])) for at in in_order]
            lines = ["Similar images are shown together. Skip any that you are not sure of."]
            decoding = decoding_of(items, embedder)
            shown = Page(
                "Images to label",
                lines,
                [Section("", cards)],
                earlier,
                source=next(iter(sources), None),
                columns=given.options.columns,
                entry=kind.entry,
            )
            shown.write(out, decoding, progress)
    if out:
        log.info(f"Wrote {out.path}. Open it in a browser, label the images, and save the labels beside it.")
    return [found.source.name(int(found.rows[at])) for at in picks]


def _task(request: Request) -> type[PooledTask]:
    kind = task_to_fit("predict", request) if request.examples or request.task else Classifier
    if not issubclass(kind, PooledTask):
        raise UserError(f"select is for labels of whole images or tiles, and not for {kind.name}.")
    return kind


def _picked(
    kind: type[PooledTask], known: Selection | None, found: Selection, n: int
) -> tuple[list[int], list[int]]:
    """Places in `found`: by use, and with like ones together."""
    if known:
        known = Selection(known.source, known.rows[fixed_sample(len(known), MOST_SPREAD)])
    sample = Sample(joined(known, found) if known else joined(found, None), found.source.width)
    first = len(known or ())
    picks = herded(
        sample, first, kind.uncertainty(sample, known.labels) if known else torch.ones(len(sample)), n
    )
    return [row - first for row in picks], [row - first for row in like_ones_together(sample, picks)]
