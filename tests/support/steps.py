"""Single training steps and their gradients."""

import torch
import torch.nn.functional as F

from dinocli.training.learner import Learner
from tests.helpers import gradients_of

# Torch cannot run this one on the meta device. It works in place, so there is nothing to compute there.
_ATEN = torch.library.Library("aten", "IMPL")
if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_fused_adam_.tensor_lr", "Meta"):
    _ATEN.impl("_fused_adam_.tensor_lr", lambda *_, **__: None, "Meta")


def first_gradients(plan, learner=None):
    learner = learner or Learner(plan)
    learner.gradients(next(plan.training_batches()))
    return gradients_of(learner.student)


def trained(learner, plan, steps=3):
    batches = plan.training_batches()
    for _ in range(steps):
        learner.step(next(batches))
    return learner


def similarity(one, other):
    flat = (torch.cat([tensor.flatten().cpu() for tensor in side.values()]) for side in (one, other))
    return F.cosine_similarity(*flat, dim=0)
