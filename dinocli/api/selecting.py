"""`select`: the images to label next."""

from contextlib import ExitStack
from typing import Any

import torch

from dinocli.api.answering import task_to_fit
from dinocli.api.arguments import Models, examples_named, model_names, protect
from dinocli.data.annotations.marks_file import is_marks_file
from dinocli.data.annotations.mask_layouts import find_marked_images, one_side
from dinocli.data.annotations.object_set import ObjectSet
from dinocli.data.image_set import ImageSet
from dinocli.data.labels_file import has_no_labels, left_out_in
from dinocli.data.loader import fixed_sample
from dinocli.data.names import TEST, TRAIN, VALIDATION, rows_of
from dinocli.embedding.cache import feature_cache
from dinocli.embedding.embeddings import Labelled, Selection, decoding_of
from dinocli.embedding.setup import embedder_for
from dinocli.embedding.sources import Images, ImagesArgument, PathLike
from dinocli.errors import UserError, counted, log
from dinocli.files import Output
from dinocli.hardware import torch_settings_restored
from dinocli.heads.picking import MOST_PICKS, herded, like_ones_together
from dinocli.heads.spreading import MOST_SPREAD, MOST_UNLABELLED, Sample
from dinocli.reports.labelling import Card, Page, Section, open_page
from dinocli.reports.marking import ANYWHERE, MarkingPage, fields_of, marked_in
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
        kind = task_to_fit("predict", request) if request.examples or request.task else Classifier
        if kind.marking_tool:
            return _select_to_mark(kind.marking_tool, request, items, n, model, out)
        assert issubclass(kind, PooledTask)
        earlier = [request.labelled] if is_begun else []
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


def _select_to_mark(
    tool: str, request: Request, items: Labelled, n: int, model: Models, out: Output | None
) -> list[str]:
    """For masks and objects: images that are typical of many others, and are not examples yet."""
    options = request.options
    if not isinstance(items, ImageSet):
        raise UserError("To mark places, give the images themselves, and not their embeddings.")
    examples = one_side(find_marked_images(request.examples, items), False) if request.examples else None
    if out and examples and tool == "stroke" and not is_marks_file(str(request.examples)):
        raise UserError(f"The page can add only to the strokes that it saved, and not to {request.examples}.")
    protect([out], [*filter(None, [examples]), items])
    embedder = embedder_for(options, model_names(model), [items])
    assert embedder is not None
    items = embedder.cut(items, keeps_small=True, notes_crop=False)
    decoding = embedder.decoding
    earlier = marked_in(ObjectSet.read(examples, decoding), request.examples) if examples else []
    page = MarkingPage("Images to mark", [], [], earlier, tool=tool)
    boxes = [
        items.places.box(row) if items.places else ANYWHERE for row in range(len(items) if earlier else 0)
    ]
    marked = [items.name(row) for row, box in enumerate(boxes) if page.covers(items.path(row), box)]
    with feature_cache(embedder, items) as cache:
        found = unlabelled_of(items, marked, cache, options.progress, MOST_UNLABELLED)
        if not found:
            raise UserError("Every image that can be read is an example, so none is left to pick.")
        if len(found) < n:
            log.info(f"Only {counted(len(found), 'image is', 'images are')} left to pick.")
        picks, _ = _picked(Classifier, None, found, n)
    names = [found.source.name(int(found.rows[at])) for at in picks]
    if out:
        rows = {items.name(row): row for row in range(len(items))}
        page.fields = fields_of(items, [rows[name] for name in names], decoding)
        page.write(out, decoding, options.progress)
        log.info(f"Wrote {out.path}. Open it in a browser, mark the images, and save the marks beside it.")
    return names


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
