"""All that training changes: the student, the teacher and the optimiser."""

from dataclasses import replace

import torch
from torch import Tensor

from dinocli import ranks
from dinocli.data.views.augmenter import Augmenter
from dinocli.data.views.batches import Batch
from dinocli.engine.optimizer import Optimizer
from dinocli.engine.sharding import place, whole
from dinocli.engine.step import Augment, Encoder, Gradients, compute_gradients
from dinocli.errors import DinoError, UserError, log
from dinocli.hardware import is_out_of_memory
from dinocli.methods.base import Network
from dinocli.model.backbone import Backbone
from dinocli.model.stochastic_depth import GROUP
from dinocli.plan.plan import Plan
from dinocli.weights.model import backbone_from


class Learner:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.execution, device = plan, plan.execution, plan.hardware.device
        torch.set_num_threads(plan.execution.threads)
        self.student = place(plan.first_network(), plan.execution)
        self.teacher = plan.method.teacher(self.student, self._copy_student)
        if plan.start and plan.start.reused:
            self.teacher.reuse(plan.start.reused)
        self.optimizer = Optimizer(self.student, plan)
        self.augment: Augment = Augmenter(plan.preprocessing, device, plan.execution.compiled)

    @torch.no_grad()
    def _copy_student(self) -> Network:
        """Laid out before it gets memory, so that a sharded copy is never whole on a device."""
        with torch.device("meta"):
            network = self.plan.fresh_network().requires_grad_(False)
        place(network, self.execution)
        tensors = ([*each.parameters(), *each.buffers()] for each in (network, self.student))
        for own, students in zip(*tensors, strict=True):
            ranks.own_part(own).copy_(ranks.own_part(students))
        return network

    def state(self) -> dict[str, Tensor]:
        """The live tensors, by their names in a checkpoint."""
        return self.student.state_dict(prefix="student.") | self.teacher.state() | self.optimizer.state()

    def result(self) -> Backbone:
        """Whole. With sharded blocks, every rank must ask for it."""
        backbone = self.teacher.result()
        if not self.execution.sharded:
            return backbone
        tensors = {name: whole(tensor).cpu() for name, tensor in backbone.state_dict().items()}
        return backbone_from(backbone.arch, tensors, "the trained model")

    def gradients(self, batch: Batch) -> Gradients:
        """Fill the student's gradients, in smaller slices if the device's memory runs out."""
        while True:
            self.student.zero_grad()
            encoder = Encoder(self.plan, self.execution, self.augment, batch)
            try:
                with self.execution.compiler_settings():
                    return compute_gradients(
                        self.plan, self.student, self.teacher, encoder, self.optimizer.loss_scale()
                    )
            except torch._dynamo.exc.TorchDynamoException as error:
                self._stop_compiling(error)
                continue
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                del encoder
            self._back_off()  # outside the handler, whose traceback holds the memory

    def _stop_compiling(self, error: Exception) -> None:
        cause = str(error).strip().splitlines()[0]
        if ranks.count() > 1 or not self.execution.compiled:
            raise DinoError(
                f"torch could not compile the step. Resume with train.compile=false. ({cause})"
            ) from error
        log.warning(f"torch could not compile the step, so the run goes on uncompiled. ({cause})")
        self.execution = replace(self.execution, compiled=False, graphed=False)
        self.augment = Augmenter(self.plan.preprocessing, self.plan.hardware.device)

    def _back_off(self) -> None:
        half = self.execution.micro_batch // 2
        if ranks.count() > 1:  # the others are waiting inside this step, and cannot repeat it
            raise UserError(f"The device ran out of memory. Resume with train.micro_batch_size={half or 1}.")
        if not half:
            raise UserError(
                "The device ran out of memory even one image at a time. Set "
                "train.activation_checkpointing=true, or lower the crop sizes or the loss's group of images."
            )
        smaller = half // GROUP * GROUP or half  # whole groups keep the shapes static
        self.execution = replace(self.execution, micro_batch=smaller)
        (torch.mps if self.plan.hardware.device.type == "mps" else torch.cuda).empty_cache()
        log.warning(f"The device ran out of memory. Going on with micro-batches of {smaller}.")

    def start_step(self, batch: Batch, with_health: bool = False) -> dict[str, Tensor]:
        """Queue a step without waiting for the device. One that is not finite changes nothing."""
        gradients = self.gradients(batch)
        norm, finite = self.optimizer.step(batch.step, gradients.total)
        self.student.zero_grad()
        health = gradients.targets.health() if with_health else {}
        self.teacher.update(gradients.targets, batch.step, finite)
        return {"loss": gradients.total, **gradients.terms, "gradient_norm": norm, "finite": finite, **health}

    def step(self, batch: Batch, with_health: bool = False) -> dict[str, float]:
        queued = self.start_step(batch, with_health)
        return dict(
            zip(queued, torch.stack([value.float() for value in queued.values()]).tolist(), strict=True)
        )
