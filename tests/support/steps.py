"""Single training steps and their gradients."""

import torch
import torch.nn.functional as F

from dinocli.training.learner import Learner
from tests.helpers import gradients_of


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
