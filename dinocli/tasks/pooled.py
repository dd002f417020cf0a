"""Tasks that answer from one pooled vector for each image, by a linear head: classes, numbers and tags."""

import json
import os
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinocli.data.decode.decoding import BadFiles
from dinocli.data.finding import refuse_unused_columns
from dinocli.data.image_set import Column, ImageSet, Indices, InMemory, row_schema
from dinocli.data.tiles import into_tiles
from dinocli.embedding.cache import FeatureCache, feature_cache
from dinocli.embedding.embedder import Embedder, Vectors
from dinocli.embedding.embeddings import (
    SAME_PICTURE_COSINE,
    Embedded,
    Labelled,
    Selection,
    check_alike,
    provenance,
)
from dinocli.embedding.journal import Journal, image_journal, still_unreadable
from dinocli.embedding.kept import checksums
from dinocli.embedding.rows import Row, Schema, every_row, holds_embeddings, schema_of
from dinocli.embedding.setup import embedder_for
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.evaluation.splits import rows_in_role
from dinocli.heads.linear import FITTING_STEPS, LinearHead, TrainingSet
from dinocli.heads.spreading import MOST_UNLABELLED, Sample
from dinocli.options import Advance, DecodeOptions, Options
from dinocli.reports.geojson import check_tiles, is_geojson
from dinocli.reports.labelling import Card, Page, Shortlist
from dinocli.tasks.example_features import (
    check_widths,
    examples_of,
    rows_named,
    training_set,
    unlabelled_of,
    warn_of_empty_classes,
)
from dinocli.tasks.tallies import Tally
from dinocli.tasks.task import Check, GraphOutputs, Job, Task
from dinocli.weights import onnx
from dinocli.weights.model import SavedHead, tensors_of

SHARED_COLUMNS = {"nearest": str, "unfamiliar": bool, "given": bool}
_ROWS_AT_ONCE = 256
_SUSPECTS = "Examples whose labels look wrong"
_UNFAMILIAR = "Unlike every example"


class Fitted(NamedTuple):
    head: LinearHead
    names: list[str]  # of the classes or tags
    facts: dict[str, Any]  # how it did on held-out examples
    targets: Tensor  # [examples, outputs]: the values that a perfect head would give
    held_out: Tensor  # the values that each example got from the others, or NaN


class CardPlace(NamedTuple):
    """Where an answer goes on the page, and what its card says."""

    section: int
    rank: float  # the lowest comes first
    note: str
    guess: str


class _Batch(NamedTuple):
    """The answers for some images, as a journal holds them."""

    rows: list[int]
    values: list[list[float]]
    nearest: list[int]
    unfamiliar: list[bool]
    given: list[bool]


class _Graph(nn.Module):
    def __init__(self, task: "PooledTask", embedder: Embedder) -> None:
        super().__init__()
        self.model = embedder.ready
        self.head = task.head
        self._pooled = embedder.pooled
        self._outputs = task.graph_outputs

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        found = self.head(self._pooled(pixels))
        return *self._outputs(found.values).values(), found.unfamiliar


class PooledJob(Job["PooledTask"]):
    _cache: FeatureCache | None = None
    _bad_files: BadFiles | None = None
    _shortlist: Shortlist | None = None

    def find_images(self) -> list[Labelled]:
        request = self.request
        sources = [request.examples] if request.examples else []
        if request.images and not request.is_stream:
            self.queries = request.images.unlabelled(sources, with_groups="counts" in self.outputs)
        else:
            tables = [name for name in sources if not holds_embeddings(name)]
            refuse_unused_columns(tables, request.options.columns)
        self._labelled = [request.labelled] if request.examples else []
        if request.examples:
            rows = rows_in_role(request.labelled, request.examples, as_queries=False)
            self.kind.check_labels(request.labelled, rows, request.examples)
        return [*self._labelled, *filter(None, [self.queries])]

    def new_embedder(self, sets: Sequence[Labelled]) -> Embedder | None:
        request = self.request
        return embedder_for(request.options, request.models, sets, request.is_stream or bool(request.save))

    def prepare(self, embedder: Embedder | None) -> None:
        if embedder and isinstance(self.queries, ImageSet):
            self.queries = embedder.cut(self.queries)
            self._bad_files = BadFiles(len(self.queries), embedder.decoding)
        elif embedder and isinstance(self.queries, Embedded) and not self._labelled:
            check_alike(
                provenance(embedder), self.queries.made_with, "The predictor's examples", "the images"
            )
        if self.queries and "out" in self.outputs and is_geojson(self.outputs["out"].path):
            check_tiles(self.queries)

    def fit(self, embedder: Embedder | None) -> "PooledTask":
        request = self.request
        progress = request.options.progress
        source = str(request.examples)
        self._cache = cache = self.stack.enter_context(feature_cache(embedder, self.queries))
        if embedder and embedder.model.saved_head:
            log.info(f"Only the backbone of {embedder.model.name} is used. Its head is learned afresh.")
        examples = examples_of(request.labelled, source, cache, progress)
        warn_of_empty_classes(source, examples)
        others = None
        if self.queries:
            names = examples.names()
            others = unlabelled_of(self.queries, names, cache, progress, MOST_UNLABELLED, self._bad_files)
        return self.kind.fit(examples, others, embedder, request.options, for_others=bool(request.save))

    def start(self) -> None:
        self._estimate = self.task.estimate_in_words(self.task.facts, is_saved=not self._labelled)
        log.info(self._estimate)
        self._suspects = self.task.suspects()
        self._tally = self.task.tally()
        self._skipped = self.queries.skipped_files if isinstance(self.queries, Embedded) else 0
        if "page" in self.outputs:
            self._shortlist = Shortlist([_SUSPECTS, _UNFAMILIAR, *self._tally.section_titles()])

    def schema(self, items: Labelled | None) -> Schema:
        columns = self.task.columns
        return schema_of(items, columns) if items else row_schema(None, {**columns, "error": str})

    def _observe(self, row: int, answer: Row, values: list[float]) -> None:
        items = self.queries
        group = ""
        if items and "counts" in self.outputs:
            group = items.groups[row] or os.path.dirname(items.name(row)) or "."
        self._tally.add(group, answer, values)
        if items and self._shortlist and not answer["given"]:
            place = self.task.card(answer)
            section = 1 if answer["unfamiliar"] else 2 + place.section
            self._shortlist.add(section, place.rank, Card.of(items, row, place.note, place.guess))

    def rows(self, advance: Advance) -> Iterator[Row]:
        assert self.queries is not None
        work = self.outputs["out"].work if "out" in self.outputs else None
        yield from self.task.rows(self.queries, advance, work, self._cache, self._bad_files, self._observe)
        if "counts" in self.outputs:
            self._tally.write(self.outputs["counts"])

    def page(self) -> Page:
        shortlist = self._shortlist
        assert shortlist is not None
        for rank, each in enumerate(self._suspects):
            shortlist.add(0, rank, Card(each["path"], f"looks like {each['likelier_label']}"))
        shortlist.titles[2:] = self._tally.section_titles()
        return Page(
            f"Predicted {self.task.name}",
            [self._estimate, self.task.page_hint],
            shortlist.sections(),
            self._labelled,
            self.task.names,
            source=self.request.examples,
            columns=self.request.options.columns,
            entry=self.task.entry,
        )

    def streamed(self, images: ImageSet) -> Iterator[Row]:
        return self.task.rows(self.task.cut(images), observe=self._observe)

    @property
    def streamed_at_once(self) -> int:
        embedder = self.task.embedder
        return embedder.batch_size if embedder and not embedder.decoding.tiling.size else 1

    def count(self, row: Row) -> None:
        self._skipped += bool(row["error"])

    def finish(self) -> dict[str, Any]:
        tally = self._tally
        if self.request.images:
            log.info(tally.in_words())
        sizes = {"images": tally.images, "skipped_files": self._skipped, "unfamiliar": tally.unfamiliar}
        return sizes | self.task.facts | tally.summary() | {"suspect_examples": self._suspects}


@dataclass
class PooledTask(Task):
    """A subclass says how labels are read, how its head is fitted, and what the head's values mean."""

    job = PooledJob
    head_class: ClassVar[type[LinearHead]]
    entry: ClassVar[str]  # how a page takes a label: see `Page`
    page_hint: ClassVar[str]

    embedder: Embedder | None
    head: LinearHead
    names: list[str]
    facts: dict[str, Any]  # how it was fitted and tested, as `predict` reports it
    # A saved file names no example, and so has neither of these.
    examples: Selection | None = None
    fitted: Fitted | None = None

    @classmethod
    @abstractmethod
    def check_labels(cls, labelled: Labelled, rows: Indices, source: str) -> None:
        """Refuse labels that cannot be learned from. `rows` are those of the examples."""

    @classmethod
    @abstractmethod
    def fit_head(cls, data: TrainingSet, labels: Column) -> Fitted: ...

    @classmethod
    @abstractmethod
    def quality_in_words(cls, facts: dict[str, Any], is_saved: bool) -> str: ...

    @property
    @abstractmethod
    def columns(self) -> Schema:
        """They include `SHARED_COLUMNS`."""

    @abstractmethod
    def answer(self, values: list[float], given: list[float] | None) -> Row:
        """The task's own columns. An example has its own label as `given`, in the form of the values."""

    @abstractmethod
    def tally(self) -> Tally: ...

    @abstractmethod
    def card(self, answer: Row) -> CardPlace: ...

    @abstractmethod
    def graph_outputs(self, values: Tensor) -> dict[str, Tensor]:
        """The ONNX graph's outputs. Those in floating point, side by side, are the values."""

    @abstractmethod
    def compare(self, ours: Tensor, theirs: Tensor) -> Check:
        """How far two answers' values differ, from 0 to about 1, and whether they decide alike."""

    @classmethod
    def uncertainty(cls, sample: Sample, labels: Column) -> Tensor:
        """How much `select` wants a label for each row. The labels are those of the first rows."""
        return torch.ones(len(sample))

    def suspects(self) -> list[dict[str, Any]]:
        """Warn of the examples whose labels look wrong, and return them."""
        return []

    @classmethod
    def fit(
        cls,
        examples: Selection,
        unlabelled: Selection | None,
        embedder: Embedder | None,
        options: Options,
        for_others: bool = False,
    ) -> Self:
        with options.progress("Learning from the examples", FITTING_STEPS) as advance:
            data = training_set(examples, unlabelled, for_others, options.hardware.device, advance)
            fitted = cls.fit_head(data, examples.labels)
        facts = {
            "examples": len(examples),
            "skipped_examples": examples.source.skipped_files,
            "unlabelled": len(unlabelled or ()),
            "trained_on": int(data.seen_in_training.sum()),
            "held_out": int(fitted.held_out[:, 0].isfinite().sum()),
        }
        return cls(embedder, fitted.head, fitted.names, facts | fitted.facts, examples, fitted)

    @classmethod
    def estimate_in_words(cls, facts: dict[str, Any], is_saved: bool) -> str:
        unlabelled = facts.get("unlabelled")  # version 1 lacks it
        others = f" and {counted(unlabelled, 'unlabelled image')}" if unlabelled else ""
        sentences = [f"Learned from {counted(facts['examples'], 'example')}{others}."]
        if facts["trained_on"]:
            sentences.append(
                f"The backbone was trained on {facts['trained_on']:,} of the examples, so those cannot "
                "test it."
            )
        return " ".join([*sentences, cls.quality_in_words(facts, is_saved)])

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return tensors_of(self.head), {"classes": self.names, "facts": self.facts}

    @classmethod
    def restore(cls, embedder: Embedder, tensors: dict[str, Tensor], settings: dict[str, Any]) -> Self:
        task = cls(embedder, cls.head_class(tensors), settings["classes"], settings["facts"])
        values = task.head(torch.zeros(1, *embedder.shape)).values[0]
        if task.names and len(values) != len(task.names):
            raise ValueError(f"its {cls.name} do not fit its weights")
        task.estimate_in_words(task.facts, is_saved=True)
        task.tally()
        return task

    @classmethod
    def describe(cls, head: SavedHead) -> dict[str, object]:
        height, width = head.features["size"]
        return {
            "Predictor": f"for dino predict, of {cls.name}, at {height} × {width} px",
            cls.name.capitalize(): abbreviate(head.settings["classes"], 30),
            "Quality": cls.estimate_in_words(head.settings["facts"], is_saved=True),
        }

    def cut(self, images: ImageSet) -> ImageSet:
        assert self.embedder is not None
        return into_tiles(images, self.embedder.decoding, silent=True)

    def predict_one(self, image: ImageSet) -> Row:
        if len(tiles := self.cut(image)) > 1:
            raise UserError(f"That is {len(tiles):,} images or tiles. dinocli.predict gives a row for each.")
        (row,) = self.rows(tiles)
        return row

    def _vectors(
        self, images: Labelled, advance: Advance, bad_files: BadFiles, start: int, cache: FeatureCache | None
    ) -> Iterator[tuple[Indices, Vectors]]:
        if isinstance(images, Embedded):
            for first in range(start, len(images), _ROWS_AT_ONCE):
                rows = np.arange(first, min(first + _ROWS_AT_ONCE, len(images)))
                yield rows, images.vectors[rows]
                advance(len(rows))
            return
        source = cache or self.embedder
        assert source is not None
        with closing(source.stream(images, advance, bad_files, start)) as batches:
            yield from batches

    def _journal(self, images: Labelled, work: Path | None) -> Journal:
        if work is None or isinstance(images, InMemory):  # nothing tells whether arrays changed since a stop
            return Journal(None, None, int, len(images))
        key = checksums(self.head)
        if isinstance(images, Embedded):
            return Journal(work, key, lambda row: zlib.crc32(images.vectors[row].tobytes()), len(images))
        assert self.embedder is not None
        return image_journal(work, self.embedder, images, key)

    def _batch(self, rows: list[int], vectors: Tensor, places: dict[int, int]) -> _Batch:
        """`places` has the place among the examples of each row that is one."""
        check_widths(self.head.classifier.in_features, vectors.shape[1])
        values, nearest, unfamiliar = self.head(vectors)
        given = [False] * len(rows)
        for at, row in enumerate(rows):
            if (place := places.get(row)) is not None:
                own = self.head.examples[place]
                # A path in an embedding file may stand for another picture.
                given[at] = float(F.cosine_similarity(vectors[at, : len(own)], own, 0)) >= SAME_PICTURE_COSINE
        return _Batch(rows, values.tolist(), nearest.tolist(), unfamiliar.tolist(), given)

    def rows(
        self,
        images: Labelled,
        advance: Advance = lambda _: None,
        work: Path | None = None,
        cache: FeatureCache | None = None,
        bad_files: BadFiles | None = None,
        observe: Callable[[int, Row, list[float]], None] = lambda *_: None,
    ) -> Iterator[Row]:
        """An example gets its own label. `observe` gets each image's row number, answer and values."""
        journal = self._journal(images, work)
        names = self.examples.names() if self.examples else []
        places = rows_named(images, names)
        bad = bad_files or BadFiles(len(images), self.embedder.decoding if self.embedder else DecodeOptions())

        def is_still_valid(rows: range, batch: list[Any]) -> bool:
            if isinstance(images, Embedded) or self.embedder is None:
                return True
            return still_unreadable(self.embedder, images, sorted({*rows} - {*batch[0]}), bad)

        def batches() -> Iterator[_Batch]:
            for done, stored in journal.replay(is_still_valid):
                yield _Batch(*stored)
                advance(len(done))
            for rows, vectors in self._vectors(images, advance, bad, journal.done, cache):
                batch = self._batch(rows.tolist(), torch.tensor(vectors), places)
                journal.append(int(rows[-1]) + 1, batch)
                yield batch

        def answers() -> Iterator[tuple[int, Row]]:
            for batch in batches():
                for row, values, nearest, unfamiliar, is_given in zip(*batch, strict=True):
                    given = self.fitted.targets[places[row]].tolist() if is_given and self.fitted else None
                    answer = self.answer(values, given) | {
                        "nearest": names[nearest] if names else None,
                        "unfamiliar": unfamiliar and not is_given,
                        "given": is_given,
                    }
                    observe(row, answer, given or values)
                    yield row, answer

        return every_row(images, schema_of(images, self.columns), answers(), bad.reasons)

    def _output_names(self) -> list[str]:
        assert self.embedder is not None
        return [*self.graph_outputs(self.head(torch.zeros(1, *self.embedder.shape)).values), "unfamiliar"]

    def write_onnx(self, path: Path, exported: Embedder, typical: Iterable[Tensor]) -> None:
        resizer = exported.resizer
        example = torch.zeros(2, exported.model.arch.channels, resizer.height, resizer.width)
        notes = {"task": self.name} | ({self.name: json.dumps(self.names)} if self.names else {})
        traced = onnx.traced(_Graph(self, exported), example, self._output_names())
        onnx.save_with_raw_input(exported.model, traced, path, resizer, notes)

    @property
    def decoded_side(self) -> float:
        assert self.embedder is not None
        return self.embedder.resizer.decoded_side

    def _on_pixels(self, pixels: Tensor) -> tuple[Tensor, bool]:
        assert self.embedder is not None
        found = self.head(torch.from_numpy(self.embedder(self.embedder.resizer(pixels)[None])))
        return found.values[0], bool(found.unfamiliar)

    def check_onnx(self, outputs: GraphOutputs, pixels: Tensor, usual: Self, as_read: Tensor) -> Check:
        theirs = torch.from_numpy(np.hstack([each for each in outputs.values() if each.dtype != bool]))
        values, unfamiliar = usual._on_pixels(as_read)
        is_same = self.compare(values, theirs).agreement and unfamiliar == outputs["unfamiliar"]
        return Check(self.compare(self._on_pixels(pixels)[0], theirs).difference, int(is_same))

    def onnx_snippet(self, path: str) -> str:
        assert self.embedder is not None
        snippet = onnx.raw_input_snippet(self.embedder.model, path, ", ".join(self._output_names()))
        names = f'{self.name} = json.loads(session.get_modelmeta().custom_metadata_map["{self.name}"])\n'
        return f"import json\n{snippet}{names}" if self.names else snippet
