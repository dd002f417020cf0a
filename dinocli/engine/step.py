"""One step's losses and gradients: the teacher over the whole batch, then the student in slices."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from dinocli import ranks
from dinocli.data.views.augment_params import AugmentParams
from dinocli.data.views.batches import Batch
from dinocli.data.views.randomness import Stream, generator
from dinocli.engine.network import CLS, PATCH, Network, drop_rates
from dinocli.engine.sharding import sum_gradients
from dinocli.hardware import Hardware, upload
from dinocli.methods.dinov2.balancing import Targets, centered, moved_center, sinkhorn
from dinocli.methods.dinov2.cross_entropy import PrototypeLoss
from dinocli.methods.dinov2.koleo import koleo_sum
from dinocli.model.stochastic_depth import Scales, draw_scales, find_kept_rows
from dinocli.model.vit.layers import Block, BlockStack
from dinocli.model.vit.transformer import cls_readout, masked_readout
from dinocli.recipe.schedules import StepValues
from dinocli.recipe.schema import Recipe

_SHARED_BYTES = 2**28


@dataclass
class Execution:
    """How a step is carried out. None of it changes the mathematics."""

    hardware: Hardware
    micro_batch: int
    augment: Callable[[Tensor, AugmentParams], Tensor]
    stack_of: Callable[[Sequence[Block]], BlockStack]
    compiled: bool
    loss_scale: float = 1.0


def slices(whole: slice, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, whole.stop)) for first in range(whole.start, whole.stop, size))


class Step:
    """`run` adds the batch's gradients to the student's, and changes nothing else."""

    def __init__(
        self,
        recipe: Recipe,
        student: Network,
        teacher: Network,
        centers: dict[str, Tensor],
        execution: Execution,
        batch: Batch,
        values: StepValues,
    ) -> None:
        self._recipe, self._student, self._teacher = recipe, student, teacher
        self._machinery, self._batch, self._values = execution, batch, values
        self._device = execution.hardware.device
        self._whole = slice(0, len(batch))
        self._images = recipe.train.batch_size  # over all ranks
        self._masked = batch.masks.sum(axis=2)  # [images, 2]
        self._first_masked_row = np.concatenate([[0], self._masked.sum(axis=1).cumsum()])
        self._pairs = 2 + 2 * batch.local_pixels.shape[1]
        self._frozen = recipe.model.frozen_blocks
        # What the teacher leaves for the student, by a slice's first image.
        self._painted: dict[int, Tensor] = {}
        self._shared: dict[int, Tensor] = {}
        self._loss_scale = torch.full((), execution.loss_scale, device=self._device)
        self.terms = {name: torch.zeros((), device=self._device) for name in ("dino", "ibot", "koleo")}
        self.centers = dict(centers)  # as they should be after the step
        self.teacher_rows: dict[
            str, Tensor
        ] = {}  # bottleneck vectors: [2 · images, …] and [masked patches, …]
        self.targets: dict[str, Targets] = {}

    def run(self) -> None:
        recipe, execution = self._recipe, self._machinery
        # KoLeo needs the graphs of a whole group of global crops at once.
        group = recipe.loss.koleo_group if self._uses_koleo else 1
        spans = list(slices(self._whole, max(group, execution.micro_batch // group * group)))
        self._frozen_body = execution.stack_of(self._student.backbone.body_blocks[: self._frozen])
        self._stack = execution.stack_of(self._teacher.backbone.body_blocks[self._frozen :])
        with torch.no_grad():
            self._ask_teacher(spans)
        self._stack = execution.stack_of(self._student.backbone.body_blocks[self._frozen :])
        self._losses = {
            name: PrototypeLoss(
                self._student.head(name).scaled_prototypes(),
                recipe.student.temperature,
                execution.hardware.dtype,
                self._loss_scale,
                execution.compiled,
            )
            for name in self._student.heads
        }
        rng = generator(recipe.train.seed, Stream.DROPS, self._batch.step)
        rates = drop_rates(recipe, self._student.backbone.arch.depth)
        ours = np.s_[self._batch.first :, :, 2 * self._frozen :]
        scales = draw_scales(rng, rates, self._images, 2)[ours]
        for span in spans:
            self._learn_from_global_crops(span, scales)
        if (local_crops := self._batch.local_pixels.shape[1]) and recipe.loss.dino:
            scales = draw_scales(rng, rates, self._images, local_crops)[ours]
            for span in spans:
                self._learn_from_local_crops(span, scales)
        self._stack.finish()
        for loss in self._losses.values():
            loss.backward_to_prototypes()
        del self._losses, self._stack, self._frozen_body
        sum_gradients(self._student)
        self.terms = dict(zip(self.terms, ranks.summed(torch.stack(list(self.terms.values()))), strict=True))

    @property
    def total(self) -> Tensor:
        return torch.stack(
            [term * getattr(self._recipe.loss, name) for name, term in self.terms.items()]
        ).sum()

    @property
    def _uses_koleo(self) -> bool:
        return self._recipe.loss.koleo > 0 and not self._values.backbone_frozen

    def _ask_teacher(self, spans: list[slice]) -> None:
        rows: dict[str, list[Tensor]] = {CLS: [], PATCH: []}
        with self._machinery.hardware.autocast():
            for span in spans:
                cls, patches = self._global_tokens(self._teacher, span)
                rows[CLS].append(self._teacher.head(CLS)(cls))
                rows[PATCH].append(self._teacher.head(PATCH)(patches))
        settings, temperature = self._recipe.teacher, self._values.teacher_temperature
        scaled = {name: self._teacher.head(name).scaled_prototypes() for name in self._teacher.heads}
        working = {name: prototypes.to(self._machinery.hardware.dtype) for name, prototypes in scaled.items()}
        for kind in (CLS, PATCH):
            head = self._teacher.head_name(kind)
            self.teacher_rows[kind] = vectors = torch.cat(rows[kind])
            if settings.balance == "sinkhorn":
                self.targets[kind] = sinkhorn(working[head], temperature, vectors)
            else:  # without balancing the centre just stays at zero
                self.targets[kind] = centered(working[head], temperature, self.centers[kind])
            if settings.balance == "centering":
                self.centers[kind] = moved_center(
                    self.centers[kind], scaled[head], vectors, settings.center_momentum
                )

    def _lowest(self, network: Network, pixels: Tensor, masks: Tensor | None = None) -> Tensor:
        """The tokens as they enter the first block that trains."""
        x = network.backbone.to_tokens(pixels, masks)
        if not self._frozen:
            return x
        with torch.no_grad():
            return self._frozen_body(x, [None] * (2 * self._frozen))

    def _paint_global(self, part: slice) -> Tensor:
        return self._machinery.augment(self._batch.global_pixels[part], self._batch.global_looks[part])

    def _teacher_input(self, part: slice) -> Tensor:
        pixels = self._paint_global(part)
        x = self._lowest(self._teacher, pixels)
        # Without masks, frozen blocks give the student the same. Kept within a bound, whatever the batch.
        if self._frozen and not self._recipe.loss.ibot:
            if len(self._shared) * x.nbytes < _SHARED_BYTES:
                self._shared[part.start] = x
        elif part.start < self._recipe.loss.koleo_group:
            self._painted[part.start] = pixels
        return x

    def _student_input(self, part: slice, masks: npt.NDArray[np.bool_]) -> Tensor:
        if part.start in self._shared:
            return self._shared.pop(part.start)
        pixels = self._painted.pop(part.start) if part.start in self._painted else self._paint_global(part)
        return self._lowest(
            self._student, pixels, upload(masks, self._device) if self._recipe.loss.ibot else None
        )

    def _global_tokens(
        self, network: Network, span: slice, scales: Scales | None = None
    ) -> tuple[Tensor, Tensor]:
        """CLS tokens [2 · images, width] and the masked patches' tokens. Only the student has `scales`."""
        cls, patches = [], []
        for part in slices(span, self._machinery.micro_batch):
            crops = 2 * (part.stop - part.start)
            masks = self._batch.masks[part].reshape(crops, -1)
            tokens = network.backbone.from_tokens(
                self._teacher_input(part) if scales is None else self._student_input(part, masks),
                masked_readout(masks, network.backbone.arch.prefix, self._device),
                None if scales is None else find_kept_rows(scales[part], self._device),
                self._stack,
            )
            cls.append(tokens[:crops])
            patches.append(tokens[crops:])
        return torch.cat(cls), torch.cat(patches)

    def _learn_from_global_crops(self, span: slice, scales: Scales) -> None:
        images, weights = self._images, self._recipe.loss
        with self._machinery.hardware.autocast():
            with torch.set_grad_enabled(not self._values.backbone_frozen):
                cls, patches = self._global_tokens(self._student, span, scales)
            cls_rows = self._student.head(CLS)(cls)
            patch_rows = self._student.head(PATCH)(patches) if len(patches) else None

        # Each global crop learns from the teacher's view of the other.
        other = self._teacher_cls(span).flip(1).flatten(0, 1)
        share = cls.new_full((len(cls),), 1 / (images * self._pairs))
        objective = self._cross_entropy("dino", CLS, cls_rows[:, None], other[:, None], share)

        if patch_rows is not None:
            counts = self._masked[span].ravel()
            share = upload((1 / (2 * images * np.repeat(counts, counts))).astype(np.float32), self._device)
            same = self.teacher_rows[PATCH][
                self._first_masked_row[span.start] : self._first_masked_row[span.stop]
            ]
            objective = objective + self._cross_entropy(
                "ibot", PATCH, patch_rows[:, None], same[:, None], share
            )

        if self._uses_koleo:
            koleo = koleo_sum(cls.unflatten(0, (-1, 2)), weights.koleo_group) / images
            self.terms["koleo"] += koleo.detach()
            objective = objective + koleo * weights.koleo * self._loss_scale
        objective.backward()

    def _learn_from_local_crops(self, span: slice, scales: Scales) -> None:
        batch, execution, cls = self._batch, self._machinery, []
        with execution.hardware.autocast():
            for part in slices(span, execution.micro_batch):
                pixels = execution.augment(batch.local_pixels[part], batch.local_looks[part])
                readout = cls_readout(len(pixels), self._device)
                kept_rows = find_kept_rows(scales[part], self._device)
                with torch.set_grad_enabled(not self._values.backbone_frozen):
                    x = self._lowest(self._student, pixels)
                    cls.append(self._student.backbone.from_tokens(x, readout, kept_rows, self._stack))
            rows = self._student.head(CLS)(torch.cat(cls)).unflatten(0, (span.stop - span.start, -1))
        # A local crop is in two pairs, one with each of the teacher's crops.
        share = rows.new_full((len(rows),), 2 / (self._images * self._pairs))
        self._cross_entropy("dino", CLS, rows, self._teacher_cls(span), share).backward()

    def _teacher_cls(self, part: slice) -> Tensor:
        return self.teacher_rows[CLS].view(len(self._batch), 2, -1)[part]

    def _cross_entropy(
        self, term: str, kind: str, student: Tensor, teacher: Tensor, shares: Tensor
    ) -> Tensor:
        compute = self._losses[self._student.head_name(kind)]
        loss, objective = compute(
            student, teacher, self.targets[kind], shares, getattr(self._recipe.loss, term)
        )
        self.terms[term] += loss
        return objective
