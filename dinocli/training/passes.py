"""A teacher's passes over the run's images, between steps."""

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
from dinocli.data.preprocessing import resized_batches
from dinocli.embedding.embedder import Embedder, FeatureSpec, ready_for_inference
from dinocli.errors import DinoError
from dinocli.model.backbone import Backbone
from dinocli.training.augment import ViewSpec
from dinocli.training.batches import training_batches
from dinocli.training.learner import Learner
from dinocli.training.methods.base import Passes, Read, read_cls
from dinocli.training.plan import Plan
from dinocli.weights.model import Model


@dataclass(frozen=True)
class ImagePasses(Passes):
    learner: Learner
    bad_files: BadFiles
    advance: Callable[[int, int], None]  # with the images done, and their number

    def over_views(self, view: ViewSpec, number: int, read: Read) -> Tensor:
        plan = self.learner.plan
        execution = self.learner.execution
        images = plan.decoded.images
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
        order = ImageOrder(seed, len(images), spec.size, images.blocks())
        features = torch.empty(0)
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

    def over_whole_images(
        self, read: Read, size: int | None = None, backbone: Backbone | None = None
    ) -> Tensor:
        plan = self.learner.plan
        if size:
            model = Model(self.learner.result(backbone), replace(plan.preprocessing, size=size))
        else:
            assert plan.start is not None  # a run's first checkpoint comes after its first preparation
            model = plan.start.reference_model
        return self._read(model, np.arange(len(plan.decoded.images)), read)[0]

    def classes(self) -> Tensor:
        plan = self.learner.plan
        return torch.from_numpy(plan.classes_of(plan.decoded.images))

    def mean_before_offset(self, images: int) -> Tensor:
        plan = self.learner.plan
        backbone = copy.deepcopy(self.learner.result())
        backbone.offset.detach().zero_()
        sample = fixed_sample(len(plan.decoded.images), images)
        features, count = self._read(Model(backbone, plan.preprocessing), sample, read_cls)
        return features.sum(0) / max(count, 1)

    def _read(self, model: Model, ids: Indices, read: Read) -> tuple[Tensor, int]:
        """Return the rows, with 0 for a bad file, and the number of good files."""
        plan = self.learner.plan
        images = plan.decoded.images.take(ids)
        embedder = _Reader(model, read, plan)
        if model.size <= plan.shrink.least_side:
            batches = whole_images(plan.decoded, ids, embedder.resizer, embedder.batch_size, self.bad_files)
        else:  # it sees more detail than the decoded images keep
            batches = resized_batches(
                images, embedder.resizer, embedder.decoding, embedder.batch_size, self.bad_files
            )
        features = torch.zeros(len(images), *embedder.shape)
        done = 0
        with closing(batches):
            for rows, vectors in embedder.embed_batches(batches, images, "Try a lower optimizer.lr."):
                features[rows] = torch.from_numpy(vectors)
                done = done + len(rows)
                self.advance(done, len(images))
        return features, done


class _Reader(Embedder):
    """An embedder whose vectors are what `read` gives."""

    def __init__(self, model: Model, read: Read, plan: Plan) -> None:
        super().__init__(model, FeatureSpec(), plan.hardware, plan.decoding)
        self._read = read
        blank = torch.zeros(
            1, self.resizer.height, self.resizer.width, model.arch.channels, dtype=torch.uint8
        )
        self.shape = self(blank).shape[1:]

    def pooled(self, pixels: Tensor) -> Tensor:
        return self._read(self.ready.backbone, pixels, self.hardware).float()
