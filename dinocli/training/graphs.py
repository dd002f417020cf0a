"""The whole step as one CUDA graph for each shape, used only after its replays have equalled plain steps."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from dinocli import distributed
from dinocli.errors import first_line
from dinocli.hardware import is_out_of_memory, pinned, upload
from dinocli.training.inputs import PackedInputs, StepInputs
from dinocli.training.plan import StepKind

# These steps of each shape compile it, and find its memory. Their inputs are those of the check.
PLAIN_STEPS = 2
# A card's backward pass adds in no fixed order, so two plain steps differ a little too.
_TOLERANCE = 0.01


class Figures(NamedTuple):
    """A step's numbers for the record, still on the device."""

    names: tuple[str, ...]
    values: Tensor

    def read(self) -> dict[str, float]:
        return dict(zip(self.names, self.values.tolist(), strict=True))


class GraphFailed(Exception):
    """Every rank raises it at the same step, with the state as it was before."""


class CudaRecorder:
    """Its graphs share one pool of memory, so the result of one lasts only until the next replay of any."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Its own, because destroying a graph frees the cuBLAS workspace of the stream that captured it.
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Callable[[], Figures]) -> Callable[[], Figures]:
        graph = torch.cuda.CUDAGraph()
        stream = self._stream
        working = torch.cuda.current_stream(self._device)
        stream.wait_stream(working)
        try:
            with torch.cuda.stream(stream):
                _rehearse(work)
                # Other threads, such as NCCL's watchdog, may go on calling CUDA.
                with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                    figures = work()
        finally:
            working.wait_stream(stream)

        def replay() -> Figures:
            graph.replay()
            return figures

        return replay


def _rehearse(work: Callable[[], Figures]) -> None:
    """Lets the libraries set up this stream. A wait for the device is an error here, not in the capture."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    finally:
        torch.cuda.set_sync_debug_mode(mode)


@dataclass(frozen=True)
class _Graph:
    buffer: Tensor
    pixels: Tensor
    replay: Callable[[], Figures]

    def __call__(self, inputs: PackedInputs, pixels: Tensor) -> Figures:
        self.buffer.copy_(pinned(inputs.buffer, self.buffer.device), non_blocking=True)
        if pixels is not self.pixels:  # they stream, and each batch brings its own
            self.pixels.copy_(pixels)
        names, values = self.replay()
        return Figures(names, values.clone())


Step = Callable[[StepKind, StepInputs, Tensor], Figures]


class StepGraphs:
    def __init__(self, device: torch.device) -> None:
        self._record = CudaRecorder(device)
        self._earlier: dict[object, list[PackedInputs]] = defaultdict(list)
        self._graphs: dict[object, _Graph] = {}

    def step(
        self,
        step: Step,
        state: Callable[[], Mapping[str, Tensor]],
        kind: StepKind,
        inputs: PackedInputs,
        pixels: Tensor,
    ) -> Figures | None:
        """Takes the step, unless it is one of the first of its shape. The caller takes those plainly.

        `state` gives every tensor that a step changes.
        """
        shape = kind, inputs.layout, pixels.shape
        if (graph := self._graphs.get(shape)) is None:
            earlier = self._earlier[shape]
            if len(earlier) < PLAIN_STEPS:
                earlier.append(inputs)
                return None
            graph = self._checked_graph(partial(step, kind), _Snapshot(state()), inputs, pixels, earlier)
            self._graphs[shape] = graph
        return graph(inputs, pixels)

    def _checked_graph(
        self,
        step: Callable[[StepInputs, Tensor], Figures],
        before: "_Snapshot",
        inputs: PackedInputs,
        pixels: Tensor,
        others: list[PackedInputs],
    ) -> _Graph:
        """It is checked on other inputs than it was captured with, so that a frozen number shows.

        The plain steps come first, because a card may have no room for them beside the graph.
        """
        buffer = upload(inputs.buffer.clone(), pixels.device)

        def plain(each: PackedInputs, on_device: Tensor) -> Figures:
            return step(each.views_of(on_device), pixels)

        expected = _on_every_rank(
            lambda: [before.effect_of(plain(each, upload(each.buffer, pixels.device))) for each in others],
            before,
        )
        graph = _Graph(
            buffer, pixels, _on_every_rank(lambda: self._record(lambda: plain(inputs, buffer)), before)
        )

        def compare() -> None:
            found = [before.effect_of(graph(each, pixels)) for each in others]
            for ours, theirs in zip(found, expected, strict=True):
                for name, value in theirs.items():
                    if not _agree(ours[name], value):
                        raise ValueError(
                            f"A replay gave {ours[name]:.4g} for {name}, and a plain step {value:.4g}."
                        )

        _on_every_rank(compare, before)
        return graph


def _agree(ours: float, theirs: float) -> bool:
    if not math.isfinite(theirs):  # as while fp16 finds its loss scale
        return not math.isfinite(ours)
    return math.isclose(ours, theirs, rel_tol=_TOLERANCE, abs_tol=1e-9)


class _Snapshot:
    """A copy of the state, in main memory."""

    def __init__(self, live: Mapping[str, Tensor]) -> None:
        self._live = live
        self._saved = {name: tensor.to("cpu", copy=True) for name, tensor in live.items()}

    def restore(self) -> None:
        for name, tensor in self._live.items():
            tensor.copy_(self._saved[name])

    def effect_of(self, figures: Figures) -> dict[str, float]:
        """A step's figures, and how far it moved each part of the state. The step is then undone."""
        effect = figures.read()
        squares: dict[str, float] = defaultdict(float)
        for name, tensor in self._live.items():
            saved = self._saved[name].to(tensor.device)
            squares[".".join(name.split(".")[:2])] += (tensor - saved).float().square().sum().item()
            tensor.copy_(saved)
        return effect | {f"the change of {part}": total**0.5 for part, total in squares.items()}


T = TypeVar("T")


def _on_every_rank(work: Callable[[], T], before: _Snapshot) -> T:
    """Does some work that may change the state, and undoes that. If any rank fails, all do."""
    cause = None
    try:
        result = work()
    except Exception as error:  # CUDA, its libraries and the compiler each raise their own kinds
        if distributed.world_size() > 1 and is_out_of_memory(error):
            raise  # the other ranks may be waiting for this one inside the step
        cause = first_line(error)
    before.restore()
    if cause := next(filter(None, distributed.all_gather(cause)), None):
        raise GraphFailed(cause)
    return result
