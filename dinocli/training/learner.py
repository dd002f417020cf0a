"""The student, its teacher and its optimiser, on any number of ranks."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dinocli import distributed
from dinocli.errors import DinoError, UserError, first_line, log
from dinocli.hardware import is_out_of_memory, marker, upload
from dinocli.model.backbone import GROUP, Backbone
from dinocli.training.augment import Augmenter, Crops, ViewSpec
from dinocli.training.batches import Batch
from dinocli.training.graphs import PLAIN_STEPS, Figures, GraphFailed, StepGraphs
from dinocli.training.inputs import PackedInputs, StepInputs, step_inputs
from dinocli.training.methods.base import Network
from dinocli.training.optimizer import Optimizer
from dinocli.training.plan import Plan, StepKind
from dinocli.training.step import Encoder, Gradients, compute_gradients, place
from dinocli.weights.model import backbone_from

# The host queues so many steps beyond the one that the device works on. More would only hold memory.
_STEPS_AHEAD = 2
# It queues none during the first steps of each kind, so that the pace is right from the start.
_STEPS_WAITED_FOR = 32


class Learner:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.execution = plan.execution
        torch.set_num_threads(plan.execution.threads)
        self.student = place(plan.first_network(), plan.execution)
        self.teacher = plan.method.teacher(self.student, self._copy_student)
        if plan.start and plan.start.reused:
            self.teacher.reuse(plan.start.reused)
        self.optimizer = Optimizer(self.student, plan)
        self.augment: Callable[[Tensor, ViewSpec, Crops], Tensor] = Augmenter(
            plan.preprocessing, self.execution
        )
        self._graphs: StepGraphs | None = None
        self._steps_taken: Counter[StepKind] = Counter()  # since the execution last changed
        self._queued: deque[Callable[[], None]] = deque()

    @torch.no_grad()
    def _copy_student(self) -> Network:
        """Laid out before it gets memory, so that a sharded copy is never whole on a device."""
        with torch.device("meta"):
            network = self.plan.fresh_network().requires_grad_(False)
        place(network, self.execution)
        tensors = ([*each.parameters(), *each.buffers()] for each in (network, self.student))
        for own, students in zip(*tensors, strict=True):
            distributed.own_part(own).copy_(distributed.own_part(students))
        return network

    def state(self) -> dict[str, Tensor]:
        """The live tensors, by their names in a checkpoint."""
        return self.student.state_dict(prefix="student.") | self.teacher.state() | self.optimizer.state()

    def result(self, backbone: Backbone | None = None) -> Backbone:
        """The trained backbone, or another of the run's, in one piece. With FSDP, every rank must ask."""
        backbone = backbone or self.teacher.result()
        if not self.execution.sharded:
            return backbone
        tensors = {
            name: distributed.gather_full(tensor).cpu() for name, tensor in backbone.state_dict().items()
        }
        return backbone_from(backbone.arch, tensors, "the trained model")

    def inputs(self, batch: Batch) -> PackedInputs:
        rates = self.optimizer.rates(batch.step)
        return PackedInputs.of(step_inputs(self.plan, self.execution, batch, rates))

    def _compute_gradients(self, kind: StepKind, inputs: StepInputs, pixels: Tensor) -> Gradients:
        self.student.zero_grad()
        encoder = Encoder(self.plan, self.execution, partial(self.augment, pixels), kind, inputs)
        with self.execution.compiler_settings():
            return compute_gradients(
                self.plan, self.student, self.teacher, encoder, self.optimizer.loss_scale.value
            )

    def _update(self, gradients: Gradients, with_health: bool) -> Figures:
        norm, finite = self.optimizer.step(gradients.rates, gradients.total)
        self.student.zero_grad()
        health = gradients.targets.health() if with_health else {}
        self.teacher.update(gradients.targets, finite)
        figures = {"loss": gradients.total, **gradients.terms, "gradient_norm": norm, **health}
        figures |= {"finite": finite, "loss_scale": self.optimizer.loss_scale.value}
        return Figures(tuple(figures), torch.stack([each.float() for each in figures.values()]))

    def step_on_device(self, kind: StepKind, inputs: StepInputs, pixels: Tensor) -> Figures:
        """What a graph holds: crop, augment, forward, backward, optimise, and move the teacher."""
        return self._update(self._compute_gradients(kind, inputs, pixels), with_health=True)

    def _changing_state(self) -> dict[str, Tensor]:
        scale = self.optimizer.loss_scale
        return self.state() | {"loss_scale.value": scale.value, "loss_scale.steps": scale.finite_steps}

    def gradients(self, batch: Batch) -> Gradients:
        """Fill the student's gradients, in smaller slices if the device's memory runs out."""
        while True:
            packed = self.inputs(batch)
            try:
                inputs = packed.views_of(upload(packed.buffer, self.execution.hardware.device))
                return self._compute_gradients(self.plan.kind_of(batch.step), inputs, batch.pixels)
            except torch._dynamo.exc.TorchDynamoException as error:
                self._stop_compiling(error)
                continue
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            self._back_off()  # outside the handler, whose traceback holds the memory

    def _change_execution(self, **changes: Any) -> None:
        self.execution = replace(self.execution, **changes)
        self._graphs = None
        self._steps_taken.clear()

    def _stop_compiling(self, error: Exception) -> None:
        cause = first_line(error)
        if distributed.world_size() > 1 or not self.execution.compiled:
            raise DinoError(
                f"torch could not compile the step. Resume with train.compile=false. ({cause})"
            ) from error
        log.warning(f"torch could not compile the step, so the run goes on uncompiled. ({cause})")
        self._change_execution(compiled=False)
        self.augment = Augmenter(self.plan.preprocessing, self.execution)

    def _back_off(self) -> None:
        half = self.execution.micro_batch // 2
        if distributed.world_size() > 1:  # the others are waiting inside this step, and cannot repeat it
            raise UserError(f"The device ran out of memory. Resume with train.micro_batch_size={half or 1}.")
        if not half and self.execution.caches_gradients:
            raise UserError(
                "The device ran out of memory even one image at a time. Set "
                "train.activation_checkpointing=true, or lower the crop sizes or train.batch_size."
            )
        smaller = half // GROUP * GROUP or half or 1  # whole groups need no padding
        self._change_execution(micro_batch=smaller, caches_gradients=True)
        self.student.zero_grad()
        (torch.mps if self.plan.hardware.device.type == "mps" else torch.cuda).empty_cache()
        log.warning(f"The device ran out of memory. Going on with micro-batches of {smaller}.")

    def _replayed(self, kind: StepKind, batch: Batch) -> Figures | None:
        """None if the step is left to be taken plainly."""
        if not self.execution.graphed:
            return None
        if self._graphs is None:
            self._graphs = StepGraphs(self.execution.hardware.device)
        try:
            return self._graphs.step(
                self.step_on_device, self._changing_state, kind, self.inputs(batch), batch.pixels
            )
        except GraphFailed as error:
            log.warning(f"The step does not work as a CUDA graph, so the run goes on without one. ({error})")
        except RuntimeError as error:
            if distributed.world_size() > 1 and is_out_of_memory(error):
                self._back_off()
            raise
        self._change_execution(graphed=False)
        return None

    def start_step(self, batch: Batch, with_health: bool = False) -> Figures:
        """Queue a step, and read nothing back. One that is not finite changes nothing."""
        kind = self.plan.kind_of(batch.step)
        figures = self._replayed(kind, batch) or self._update(self.gradients(batch), with_health)
        self._steps_taken[kind] += 1
        self._queued.append(marker(self.execution.hardware.device))
        while len(self._queued) > (_STEPS_AHEAD if self._steps_taken[kind] > _STEPS_WAITED_FOR else 0):
            self._queued.popleft()()
        return figures

    def step(self, batch: Batch, with_health: bool = False) -> dict[str, float]:
        return self.start_step(batch, with_health).read()

    def was_warm(self, step: int) -> bool:
        """Whether the step just taken ran at full speed.

        The first of each kind compiles it and first touches the memory. A later one makes its graph.
        """
        return self._steps_taken[self.plan.kind_of(step)] > (PLAIN_STEPS + 1 if self.execution.graphed else 1)
