"""The student, its teacher and its optimiser, on any number of ranks, and passes over the images."""

import copy
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from dinocli import distributed
from dinocli.data.cropping import whole_images
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.image_set import Indices
from dinocli.data.loader import ImageOrder, Stream, fixed_sample, generator
from dinocli.data.preprocessing import fitted_batches
from dinocli.embedding.embedder import Embedder, FeatureSpec, ready_for_inference
from dinocli.errors import DinoError, UserError, log
from dinocli.hardware import is_out_of_memory
from dinocli.model.backbone import GROUP, Backbone
from dinocli.training.augment import Augmenter, ViewSpec
from dinocli.training.batches import Batch, training_batches
from dinocli.training.methods.base import Network, Passes, Read, read_cls
from dinocli.training.optimizer import Optimizer
from dinocli.training.plan import Plan
from dinocli.training.step import Augment, Encoder, Gradients, compute_gradients, place, whole
from dinocli.weights.model import Model, backbone_from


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
            distributed.own_part(own).copy_(distributed.own_part(students))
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
        if distributed.world_size() > 1 or not self.execution.compiled:
            raise DinoError(
                f"torch could not compile the step. Resume with train.compile=false. ({cause})"
            ) from error
        log.warning(f"torch could not compile the step, so the run goes on uncompiled. ({cause})")
        self.execution = replace(self.execution, compiled=False, graphed=False)
        self.augment = Augmenter(self.plan.preprocessing, self.plan.hardware.device)

    def _back_off(self) -> None:
        half = self.execution.micro_batch // 2
        if distributed.world_size() > 1:  # the others are waiting inside this step, and cannot repeat it
            raise UserError(f"The device ran out of memory. Resume with train.micro_batch_size={half or 1}.")
        if not half:
            raise UserError(
                "The device ran out of memory even one image at a time. Set "
                "train.activation_checkpointing=true, or lower the crop sizes or train.batch_size."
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


@dataclass(frozen=True)
class ImagePasses(Passes):
    learner: Learner
    bad_files: BadFiles
    advance: Callable[[int, int], None]  # with the images done, and their number

    def over_views(self, view: ViewSpec, number: int, read: Read) -> Tensor:
        plan, execution, images = self.learner.plan, self.learner.execution, self.learner.plan.used_images
        backbone = ready_for_inference(
            Model(self.learner.result(), plan.preprocessing), plan.hardware
        ).backbone
        # As in the steps: on a new kind of image, the stored statistics are far off.
        for module in backbone.modules():
            if isinstance(module, _BatchNorm):
                module.train()
        seed = int(generator(plan.batches.seed, Stream.PASSES, number).integers(2**63))
        spec = replace(plan.batches, seed=seed, views={"": view})
        # A bad file's row is filled by the image that stood in for it.
        order, features = ImageOrder(seed, len(images), spec.size, images.blocks()), torch.empty(0)
        with closing(training_batches(plan.decoded, spec, 0, distributed.share_of(spec.size))) as batches:
            for batch in islice(batches, -(-len(images) // spec.size)):
                self.bad_files.add_from_all_ranks(batch.issues)
                parts = []
                for first in range(0, len(batch), execution.micro_batch):
                    part = slice(first, first + execution.micro_batch)
                    with torch.no_grad(), plan.hardware.autocast():
                        pixels = self.learner.augment(batch.pixels, view, batch.crops("", part))
                        parts.append(read(backbone, pixels, plan.hardware).float().cpu())
                found = torch.cat(distributed.all_gather(torch.cat(parts))).unflatten(0, (-1, view.count))
                features = features if batch.step else torch.empty(len(images), *found.shape[1:])
                left = len(images) - batch.step * spec.size
                features[order.batch(batch.step)[:left]] = found[:left]
                self.advance(len(images) - max(left - spec.size, 0), len(images))
        if not features.isfinite().all():
            raise DinoError(
                "The model's features are not finite. Try --precision fp32, or a lower optimizer.lr."
            )
        return features

    def over_whole_images(self, read: Read, size: int | None = None) -> Tensor:
        plan = self.learner.plan
        if size:
            model = Model(self.learner.result(), replace(plan.preprocessing, size=size))
        else:
            assert plan.start is not None  # a run's first checkpoint comes after its first preparation
            model = plan.start.reference_model
        return self._read(model, np.arange(len(plan.used_images)), read)[0]

    def classes(self) -> Tensor:
        plan = self.learner.plan
        return torch.from_numpy(plan.classes_of(plan.used_images))

    def mean_before_offset(self, images: int) -> Tensor:
        plan, backbone = self.learner.plan, copy.deepcopy(self.learner.result())
        backbone.offset.detach().zero_()
        sample = fixed_sample(len(plan.used_images), images)
        features, count = self._read(Model(backbone, plan.preprocessing), sample, read_cls)
        return features.sum(0) / max(count, 1)

    def _read(self, model: Model, ids: Indices, read: Read) -> tuple[Tensor, int]:
        """Return the rows, with 0 for a bad file, and the number of good files."""
        plan = self.learner.plan
        images = plan.used_images.take(ids)
        embedder = _Reader(model, read, plan)
        if model.size <= plan.shrink.least_side:
            batches = whole_images(plan.decoded, ids, embedder.frame, embedder.batch_size, self.bad_files)
        else:  # it sees more detail than the decoded images keep
            batches = fitted_batches(
                images, embedder.frame, embedder.decoding, embedder.batch_size, self.bad_files
            )
        features = torch.zeros(len(images), *embedder.shape)
        done = 0
        with closing(batches):
            for rows, vectors in embedder.embed_batches(batches, images, "Try a lower optimizer.lr."):
                features[rows], done = torch.from_numpy(vectors), done + len(rows)
                self.advance(done, len(images))
        return features, done


class _Reader(Embedder):
    """An embedder whose vectors are what `read` gives."""

    def __init__(self, model: Model, read: Read, plan: Plan) -> None:
        super().__init__(model, FeatureSpec(), plan.hardware, plan.decoding)
        self._read = read
        blank = torch.zeros(1, self.frame.height, self.frame.width, model.arch.channels, dtype=torch.uint8)
        self.shape = self(blank).shape[1:]

    def pooled(self, pixels: Tensor) -> Tensor:
        return self._read(self.ready.backbone, pixels, self.hardware).float()
