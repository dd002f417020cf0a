"""What the engine asks of a training method. A method knows nothing of files or the display."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from dinocli import distributed
from dinocli.hardware import Execution, Hardware
from dinocli.model.backbone import Backbone, ModelSpec, Tokens
from dinocli.training.augment import ViewSpec
from dinocli.training.recipe.schedules import Duration, StepBudget

# Puts one view of the batch through a backbone, and gives its tokens a slice of images at a time.
Encode = Callable[[Backbone, str], Iterator[Tokens]]


class Network(nn.Module):
    """A student or a teacher: a backbone and the method's heads."""

    def __init__(self, backbone: Backbone, heads: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.backbone = backbone
        self.heads = nn.ModuleDict(heads)


@dataclass(frozen=True)
class StepContext:
    ids: Tensor  # of this rank's images
    images: int  # in the batch, over all ranks
    views: Mapping[str, ViewSpec]
    spans: Sequence[slice]  # the slices that `encode` gives, and that the terms take
    patch_weights: Mapping[str, Sequence[Tensor]]  # of each masked view's spans, as in `MicroBatch`
    scheduled: Mapping[str, Tensor]  # `Method.scheduled`
    execution: Execution
    loss_scale: Tensor  # what multiplies the loss before the backward pass; 1 except in fp16
    encode: Encode


@dataclass(frozen=True)
class MethodContext:
    """What is settled before a method plans its own settings."""

    model: ModelSpec
    size: int
    small_size: int  # the side that a run of this length can afford in most steps
    quarter_turns: bool
    images: int
    examples: int  # among those images
    classes: int  # of the examples, or 0
    batch_size: int
    muon: bool
    step_budget: StepBudget
    start_flops: float  # for an image of `Passes.over_whole_images` from the start
    feature_spread: float  # one minus the mean cosine of the start's features; 0 unless like photos


# From a backbone and normalised crops to a row of numbers for each crop.
Read = Callable[[Backbone, Tensor, Hardware], Tensor]


def read_cls(backbone: Backbone, pixels: Tensor, hardware: Hardware) -> Tensor:
    return backbone.cls_tokens(pixels)


class Passes(ABC):
    """Passes over the round's images. The rows follow `Batch.ids`, and every rank gets them all."""

    @abstractmethod
    def over_views(self, view: ViewSpec, number: int, read: Read) -> Tensor:
        """[images, crops, numbers] from the model as it is now. Each `number` draws other crops."""

    @abstractmethod
    def over_whole_images(
        self, read: Read, size: int | None = None, backbone: Backbone | None = None
    ) -> Tensor:
        """[images, numbers] from `backbone`, which by default is the student as it is now.

        Without a size, they are from `Start.reference_model`. A bad file's row is 0.
        """

    @abstractmethod
    def classes(self) -> Tensor:
        """[images]: the class of each example, and -1 for the other images."""

    @abstractmethod
    def mean_before_offset(self, images: int) -> Tensor:
        """The mean CLS token of a sample of unaugmented images, with the final bias set to 0."""


class Targets:
    """What a teacher asks of the student in one step."""

    def after_backward(self) -> None:
        """Called once, after the student's last slice."""

    def health(self) -> dict[str, Tensor]:
        """Figures for the record, and for `Method.collapse`."""
        return {}


T = TypeVar("T", bound=Targets)


class Teacher(ABC, Generic[T]):
    """A moving average, a frozen model, or a bank of stored features."""

    def __init__(self, student: Network) -> None:
        self.student = student

    @property
    def rounds_done(self) -> int:
        """How often `prepare` has run."""
        return 0

    def is_ready(self, step: int) -> bool:
        return True

    def prepare(self, passes: Passes) -> None:
        """Runs when `is_ready` is false. It changes nothing until its passes end, since a stop may come."""
        return

    def finish(self, backbone: Backbone, passes: Passes) -> None:
        """Readies a backbone for use: the student's before the last evaluation, and a copy before others.

        After a stop it is called again, to the same effect.
        """
        return

    def flops_to_come(self) -> float:
        """The FLOPs of the remaining calls of `prepare` and `finish`."""
        return 0

    @abstractmethod
    def targets(self, step: StepContext) -> T:
        """Compute the targets of this rank's whole batch. Nothing may change, since a step may be retried."""

    def update(self, targets: T, finite: Tensor) -> None:
        """Follow the optimiser's step. Where `finite` is false the step is void, and nothing may change."""
        return

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint keeps."""
        return {}

    def reuse(self, checkpoint: Mapping[str, Tensor]) -> None:
        """Take what belongs with the heads of an earlier run."""
        return

    def result(self) -> Backbone:
        """The backbone that is scored and saved."""
        return self.student.backbone


@dataclass(frozen=True)
class LossTerm(ABC, Generic[T]):
    name: str
    weight: float
    views: tuple[str, ...]
    group: int = 1  # a slice holds whole groups of this many images
    backbone_only: bool = False  # left out while only the heads train

    @abstractmethod
    def __call__(self, tokens: Tokens, targets: T, view: str, rows: slice) -> Tensor:
        """The part of the whole batch's loss that falls to these images. The parts are summed."""


class Collapse(NamedTuple):
    kind: str
    advice: str


class Method(ABC, Generic[T]):
    """A method's resolved settings, as a frozen dataclass."""

    views: Mapping[str, ViewSpec]
    terms: Sequence[LossTerm[T]]
    share_for_evaluations: ClassVar[float] = 0.1  # of a run's work; a guess
    whole_size: ClassVar[int] = 0  # at which it sees whole images, where that may be above the model's
    example_share: float  # of a batch, on average; only a method that takes examples has it

    @abstractmethod
    def heads(self, width: int) -> dict[str, nn.Module]:
        """Fresh ones, for tokens of this width."""

    @abstractmethod
    def teacher(self, student: Network, copy_student: Callable[[], Network]) -> Teacher[T]: ...

    def flops(self, model: ModelSpec) -> float:
        """The cost of one image in a step, apart from the student's backbone."""
        return 0

    def views_of_passes(self) -> Sequence[ViewSpec]:
        """Those that `Passes.over_views` is given, beside the steps' own."""
        return ()

    def scheduled(self, step: int) -> dict[str, float]:
        """The method's own scheduled values. A step must take them from its context, as tensors."""
        return {}

    def held_for(self, head_parameter: str) -> Duration:
        """How long this parameter of a head stays frozen at the start."""
        return 0

    def rate_scale(self) -> float:
        """Multiplies the peak rate where that is auto."""
        return 1

    def images_used(self, images: int) -> int:
        return images

    def images_in_a_round(self, used: int) -> int:
        """If this is fewer than are used, each round takes the next so many, and memory stays bounded."""
        return used

    def preparation_flops(self, model: ModelSpec) -> float:
        """The cost of all that the teacher prepares in the run."""
        return 0

    def collapse(self, health: Mapping[str, float]) -> Collapse | None:
        return None

    def bounds(self) -> dict[str, float]:
        """The most that each figure that `collapse` reads can be. Empty if there is no such check."""
        return {}


@torch.no_grad()
def move_towards(average: Iterable[nn.Parameter], student: Iterable[nn.Parameter], share: Tensor) -> None:
    """One step of a moving average. Frozen parameters are equal already."""
    for old, new in zip(average, student, strict=True):
        if new.requires_grad:
            distributed.own_part(old).lerp_(distributed.own_part(new), share)
