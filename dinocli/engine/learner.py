"""All that training changes: student, teacher, centres and optimiser."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor

from dinocli import ranks
from dinocli.data.views.augmenter import Augmenter
from dinocli.data.views.batches import Batch
from dinocli.engine.bodies import choose_stack
from dinocli.engine.network import CLS, PATCH, Network
from dinocli.engine.optimizer import Optimizer
from dinocli.engine.sharding import is_sharded_run, own_part, shard_blocks, whole
from dinocli.engine.step import Execution, Step
from dinocli.errors import UserError, log
from dinocli.hardware import Hardware, keep_freed_memory
from dinocli.model.stochastic_depth import GROUP
from dinocli.model.vit.transformer import Backbone
from dinocli.recipe.schedules import StepValues, resolved, values_at
from dinocli.recipe.schema import Recipe
from dinocli.run.health import teacher_health
from dinocli.weights.model import backbone_from

FIRST_FP16_SCALE = 2.0**16
_STEPS_BEFORE_DOUBLING = 2000


class Learner:
    def __init__(self, recipe: Recipe, network: Network, hardware: Hardware) -> None:
        keep_freed_memory()
        self.recipe, self.hardware = recipe, hardware
        self.student = network.to(hardware.device)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.centers = {
            kind: torch.zeros(len(network.head(kind).prototypes), device=hardware.device)
            for kind in (CLS, PATCH)
        }
        if is_sharded_run(recipe):
            shard_blocks(self.student, hardware.device)
            shard_blocks(self.teacher, hardware.device)
        self.optimizer = Optimizer(self.student, recipe.optimizer)
        compiled = recipe.train.compile is True
        self.execution = Execution(
            hardware,
            resolved(recipe.train.micro_batch_size),
            Augmenter(recipe.data, hardware.device, compiled),
            choose_stack(recipe, network.backbone.arch, hardware),
            compiled,
            FIRST_FP16_SCALE if hardware.precision == "fp16" else 1.0,
        )

    def state(self) -> dict[str, Tensor]:
        """The live tensors, by name."""
        parts: dict[str, Mapping[str, Tensor]] = {
            "student": self.student.state_dict(),
            "teacher": self.teacher.state_dict(),
            "center": self.centers,
            "optimizer": self.optimizer.state,
        }
        return {
            f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()
        }

    def teacher_backbone(self) -> Backbone:
        """Whole. With sharded blocks, every rank must ask for it."""
        backbone = self.teacher.backbone
        if not is_sharded_run(self.recipe):
            return backbone
        tensors = {name: whole(tensor).cpu() for name, tensor in backbone.state_dict().items()}
        return backbone_from(backbone.arch, tensors, "the teacher")

    def gradients(self, batch: Batch, values: StepValues) -> Step:
        """Fill the student's gradients, in smaller slices if the device's memory runs out."""
        while True:
            self.student.zero_grad()
            step = Step(self.recipe, self.student, self.teacher, self.centers, self.execution, batch, values)
            try:
                step.run()
            except torch.OutOfMemoryError:
                pass  # left first, because the traceback holds the memory
            else:
                return step
            del step
            self._back_off()

    def _back_off(self) -> None:
        if ranks.count() > 1:  # the others are waiting inside this step, and cannot repeat it
            raise UserError(
                "The device ran out of memory. Resume with "
                f"train.micro_batch_size={max(1, self.execution.micro_batch // 2)}."
            )
        if self.execution.micro_batch == 1:
            raise UserError(
                "The device ran out of memory even one image at a time. Set "
                "train.activation_checkpointing=true, or lower loss.koleo_group or the crop sizes."
            )
        half = self.execution.micro_batch // 2
        self.execution.micro_batch = half // GROUP * GROUP or half  # whole groups keep the shapes static
        torch.cuda.empty_cache()
        log.warning(
            f"The device ran out of memory. Going on with micro-batches of {self.execution.micro_batch}."
        )

    def start_step(self, batch: Batch, with_health: bool = False) -> dict[str, Tensor]:
        """Queue a step without waiting for the device. One that is not finite changes nothing."""
        values = values_at(self.recipe, batch.step)
        step = self.gradients(batch, values)
        figures = {
            "loss": step.total,
            **step.terms,
            "gradient_norm": self.optimizer.clip(self.execution.loss_scale),
        }
        figures["finite"] = finite = (figures["loss"] + figures["gradient_norm"]).isfinite()
        if with_health:
            figures |= teacher_health(step.targets[CLS], step.teacher_rows[CLS])
        if self.hardware.device.type in ("cuda", "meta"):
            self.optimizer.step(values, skip=(~finite).float())
        elif finite:
            self.optimizer.step(values)
        self.student.zero_grad()
        self.update_teacher(finite * (1 - values.momentum))
        for kind, center in self.centers.items():
            center.copy_(torch.where(finite, step.centers[kind], center))
        return figures

    @torch.no_grad()
    def update_teacher(self, share: Tensor) -> None:
        for teacher, student in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            if student.requires_grad:
                own_part(teacher).lerp_(own_part(student), share)

    def step(self, batch: Batch, with_health: bool = False) -> dict[str, float]:
        queued = self.start_step(batch, with_health)
        figures = dict(
            zip(queued, torch.stack([value.float() for value in queued.values()]).tolist(), strict=True)
        )
        if self.hardware.precision == "fp16":
            if not figures["finite"]:
                self.execution.loss_scale = max(self.execution.loss_scale / 2, 1.0)
            elif (batch.step + 1) % _STEPS_BEFORE_DOUBLING == 0:
                self.execution.loss_scale *= 2
        return figures
