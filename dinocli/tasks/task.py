"""What every kind of answer provides: a `Task`, which is the predictor, and a `Job` for one command.

`api/answering.py` drives them. It owns the outputs, `--save`, the stream and the page.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from torch import Tensor

from dinocli.data.image_set import ImageSet
from dinocli.embedding.embedder import Embedder
from dinocli.embedding.embeddings import Labelled
from dinocli.embedding.rows import Row, Schema
from dinocli.embedding.sources import ImagesArgument, PathLike
from dinocli.errors import UserError, first_line
from dinocli.evaluation.comparing import open_labelled
from dinocli.files import STANDARD_OUTPUT, Output
from dinocli.options import Advance, Options
from dinocli.reports.labelling import Page
from dinocli.reports.marking import MarkingPage
from dinocli.weights.loading import Named
from dinocli.weights.model import Model, SavedHead


@dataclass
class Request:
    """What one command was told."""

    images: ImagesArgument | None
    examples: str | None  # None where the model is a saved predictor
    models: Sequence[Named]
    options: Options
    out: PathLike | None
    save: PathLike | None
    overwrite: bool
    settings: dict[str, Any]  # the arguments that only some tasks take; None is not given
    task: str | None = None  # as the user named it

    @property
    def is_stream(self) -> bool:
        """A file of rows appears only when it is whole. So for one, the list is read first and can resume."""
        return self.images is not None and self.images.paths == ["-"] and self.out == STANDARD_OUTPUT

    @property
    def is_in_memory(self) -> bool:
        return self.images is not None and self.images.is_in_memory

    @cached_property
    def labelled(self) -> Labelled:
        """The examples, where they have a label for each image."""
        assert self.examples is not None
        return open_labelled(self.examples, self.options.columns, self.task)


class Check(NamedTuple):
    """How an ONNX graph did on one image."""

    difference: float  # from the predictor in fp32, which shows a fault of the graph itself
    agreement: float  # with the command as it runs by default: 1 or 0, or a mask's share of pixels


GraphOutputs = Mapping[str, Any]  # for one image, by name


@contextmanager
def refusing_damage(model: Model) -> Iterator[None]:
    """Enclose the code that first reads a predictor's settings and tensors."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise UserError(f"{model.name} is damaged ({cause}). Save the predictor again.") from error


class Task(ABC):
    """A fitted predictor: an embedder and a head."""

    name: ClassVar[str]  # in --task, and in a saved file
    command: ClassVar[str] = "predict"
    job: ClassVar["type[Job[Any]]"]
    settings: ClassVar[frozenset[str]]  # those of a `Request` that it follows
    has_fixed_tiles: ClassVar[bool] = False  # once saved, it takes no other tiles than it was fitted with
    marking_tool: ClassVar[str | None] = None  # on the page of `select`, if its examples mark places
    embedder: Embedder | None  # None where the examples and the images are all embedded already

    @classmethod
    def suits(cls, request: Request) -> bool:
        """Whether the examples ask for this kind of answer."""
        return True

    @abstractmethod
    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors and the settings that `restore` takes."""

    @classmethod
    @abstractmethod
    def restore(cls, embedder: Embedder, tensors: dict[str, Tensor], settings: dict[str, Any]) -> Self:
        """Rebuild a predictor, and try it once, so that damage shows here."""

    @classmethod
    def saved(cls, embedder: Embedder) -> Self:
        head = embedder.model.saved_head
        assert head is not None
        with refusing_damage(embedder.model):
            return cls.restore(embedder, head.tensors, head.settings)

    @classmethod
    @abstractmethod
    def describe(cls, head: SavedHead) -> dict[str, object]:
        """The lines of `dino info`."""

    @abstractmethod
    def predict_one(self, image: ImageSet) -> Row:
        """The answer of `Predictor.predict`."""

    @abstractmethod
    def write_onnx(self, path: Path, exported: Embedder, typical: Iterable[Tensor]) -> None:
        """Write one graph from raw pixels to the answer.

        `exported` is the task's embedder, or a copy in int8. Then `typical` has images to correct it by.
        """

    @abstractmethod
    def check_onnx(self, outputs: GraphOutputs, pixels: Tensor, usual: Self, as_read: Tensor) -> Check:
        """Compare the graph with this predictor on `pixels`, and with the `usual` one on `as_read`."""

    def agreement(self, found: Sequence[float]) -> dict[str, float]:
        """Sum up the `Check.agreement` of each image."""
        return {"same_decisions": sum(found)}

    @property
    def decoded_side(self) -> float:
        """The side down to which the command may decode a JPEG."""
        return float("inf")

    @property
    def largest_side(self) -> float:
        """Of an image that the command takes in one piece, as the graph takes all."""
        return float("inf")

    @abstractmethod
    def onnx_snippet(self, path: str) -> str:
        """Python that runs the graph."""


T = TypeVar("T", bound=Task)


@dataclass
class Job(ABC, Generic[T]):
    """One command's work with a task. The driver calls its methods in the order that they stand in."""

    kind: type[T]
    request: Request
    stack: ExitStack  # closed when the outputs are complete
    outputs: dict[str, Output] = field(default_factory=dict)  # by the argument's name
    rows_key: ClassVar[str] = "predictions"  # in the summary, where no file is asked for
    writes_a_folder: ClassVar[bool] = False  # as --out
    queries: Labelled | None = field(default=None, init=False)  # None for a stream, or with only --save
    task: T = field(init=False)

    def check(self) -> None:
        """Refuse settings that make no sense, before anything is opened."""

    @abstractmethod
    def find_images(self) -> list[Labelled]:
        """List the examples and set `queries`. Returns every set that is read, the examples first."""

    def other_inputs(self) -> list[Path]:
        """Further files that are read, and so must not be replaced."""
        return []

    @abstractmethod
    def new_embedder(self, sets: Sequence[Labelled]) -> Embedder | None:
        """The embedder to fit with."""

    @abstractmethod
    def prepare(self, embedder: Embedder | None) -> None:
        """Get the queries ready. Whatever may be refused is refused here, before the slow work."""

    @abstractmethod
    def fit(self, embedder: Embedder | None) -> T:
        """Learn from the examples."""

    @abstractmethod
    def start(self) -> None:
        """Settle `task`, which is now fitted or restored, and say how good it is."""

    @abstractmethod
    def schema(self, items: Labelled | None) -> Schema:
        """The columns of the rows. `items` is None for a stream."""

    @abstractmethod
    def rows(self, advance: Advance) -> Iterator[Row]:
        """Answer the queries, and fill the job's other outputs. It goes on from where a stop left it."""

    def page(self) -> Page | MarkingPage:
        raise NotImplementedError

    @abstractmethod
    def streamed(self, images: ImageSet) -> Iterator[Row]:
        """Answer the images that have just arrived. The outputs are in their places by now."""

    @property
    def streamed_at_once(self) -> int:
        return 1

    def count(self, row: Row) -> None:
        """Called with every row that is written, also with those of files that could not be read."""

    @abstractmethod
    def finish(self) -> dict[str, Any]:
        """Say what was found, and return the summary."""

    def folder(self, name: str) -> Output | Path | None:
        """A folder of pictures: staged, or for a stream in its place, where it is added to."""
        out = self.outputs.get(name)
        return out.path if out and self.request.is_stream else out
