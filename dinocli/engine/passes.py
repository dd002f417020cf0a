"""Passes over a run's images without gradients, for a teacher that prepares its targets."""

import copy
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice, starmap

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from dinocli import ranks
from dinocli.data.decode.bad_files import BadFiles
from dinocli.data.sources.image_set import ImageSet
from dinocli.data.views.batches import training_batches
from dinocli.data.views.fitting import fitted_batches
from dinocli.data.views.randomness import ImageOrder, Stream, fixed_sample, generator
from dinocli.data.views.spec import ViewSpec
from dinocli.engine.learner import Learner
from dinocli.errors import DinoError
from dinocli.features.embedder import Embedder, FeatureSpec, ready_for_inference
from dinocli.methods.base import Passes, Read
from dinocli.weights.model import Model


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
        with closing(training_batches(images, spec, plan.decoding, 0, ranks.share_of(spec.size))) as batches:
            for batch in islice(batches, -(-len(images) // spec.size)):
                for issues in chain.from_iterable(ranks.gathered(batch.issues)):
                    self.bad_files.add(issues)
                crops, parts = batch.views[""], []
                for first in range(0, len(batch), execution.micro_batch):
                    part = slice(first, first + execution.micro_batch)
                    with torch.no_grad(), plan.hardware.autocast():
                        pixels = self.learner.augment(crops.pixels[part], crops.params[part])
                        parts.append(read(backbone, pixels, plan.hardware).float().cpu())
                found = torch.cat(ranks.gathered(torch.cat(parts))).unflatten(0, (-1, view.count))
                features = features if batch.step else torch.empty(len(images), *found.shape[1:])
                left = len(images) - batch.step * spec.size
                features[order.batch(batch.step)[:left]] = found[:left]
                self.advance(len(images) - max(left - spec.size, 0), len(images))
        if not features.isfinite().all():
            raise DinoError(
                "The model's features are not finite. Try --precision fp32, or a lower optimizer.lr."
            )
        return features

    def of_start(self) -> Tensor:
        plan = self.learner.plan
        assert plan.start is not None  # a run's first checkpoint comes after its first preparation
        return self._cls_tokens(plan.start.own, plan.used_images)[0]

    def mean_before_offset(self, images: int) -> Tensor:
        plan, backbone = self.learner.plan, copy.deepcopy(self.learner.result())
        backbone.offset.detach().zero_()
        sample = plan.used_images.take(fixed_sample(len(plan.used_images), images))
        features, read = self._cls_tokens(Model(backbone, plan.preprocessing), sample)
        return features.sum(0) / max(read, 1)

    def _cls_tokens(self, model: Model, images: ImageSet) -> tuple[Tensor, int]:
        """With 0 for a bad file, and the number of the others."""
        plan = self.learner.plan
        embedder = Embedder(model, FeatureSpec(), plan.hardware, plan.decoding)
        features, done = torch.zeros(len(images), *embedder.shape), 0
        with closing(
            fitted_batches(images, embedder.frame, embedder.decoding, embedder.batch_size, self.bad_files)
        ) as batches:
            for rows, vectors in starmap(embedder.together, batches):
                features[rows], done = torch.from_numpy(vectors), done + len(rows)
                self.advance(done, len(images))
        return features, done
