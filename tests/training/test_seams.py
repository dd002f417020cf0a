"""A method and a backbone that the package has never heard of, through the real loop."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dinocli.data.finding import find_images
from dinocli.errors import UserError
from dinocli.model.backbone import Backbone, BackboneSpec, ModelSpec, Tokens
from dinocli.training.folder import RunFolder, restore_newest
from dinocli.training.learner import Learner
from dinocli.training.listeners import MetricsFile, read_metrics
from dinocli.training.loop import Loop
from dinocli.training.methods.base import LossTerm, Method, Targets, Teacher
from dinocli.training.verdict import Progress
from tests.helpers import assert_all_close, make_plan
from tests.support.runs import Crash, outcome


@dataclass(frozen=True)
class ConvSpec(BackboneSpec):
    width: int = 16
    depth: int = 2
    patch_size: int = 4
    channels: int = 3

    def build(self, layerscale=1.0):
        return ConvNet(self)

    def flops(self, size, wanted):
        block = 18 * self.tokens(size) * self.width**2
        return 2 * size**2 * self.channels * self.width, block, block


class ConvNet(Backbone):
    def __init__(self, arch):
        super().__init__()
        self.arch = arch
        self.register_buffer("damping", torch.tensor(0.5), persistent=False)
        self.stem = nn.Conv2d(arch.channels, arch.width, arch.patch_size, arch.patch_size)
        self.blocks = nn.ModuleList(
            nn.Conv2d(arch.width, arch.width, 3, padding=1) for _ in range(arch.depth)
        )

    def tokens(self, pixels):
        x = self.stem(pixels)
        for block in self.blocks:
            x = x + self.damping * F.gelu(block(x))
        patches = x.flatten(2).mT
        return Tokens(patches.mean(1), patches)


@dataclass
class Remembered(Targets):
    head: nn.Module
    ids: torch.Tensor
    vectors: torch.Tensor
    images: int


class Memory(Teacher):  # each image has a stored vector, which slowly fades
    def __init__(self, student):
        super().__init__(student)
        self.bank = torch.randn(36, 4, generator=torch.Generator().manual_seed(0)) + 3

    def targets(self, step):
        ids = step.ids
        return Remembered(self.student.heads["guess"], ids, self.bank[ids], step.images)

    def update(self, targets, finite):
        self.bank[targets.ids] *= torch.where(finite, 0.9, 1)

    def state(self):
        return {"bank": self.bank}


class Regression(LossTerm):
    def __call__(self, tokens, targets, view, rows):
        return (targets.head(tokens.cls) - targets.vectors[rows]).square().sum() / targets.images


@dataclass(frozen=True)
class Recall(Method):
    views: dict
    terms: tuple = (Regression("recall", 0.5, ("only",)),)

    def heads(self, width):
        return {"guess": nn.Linear(width, 4)}

    def teacher(self, student, copy_student):
        return Memory(student)


def toy_plan(images, micro_batch, *overrides):
    settings = "train={steps: 12, checkpoint_every: 4}", "optimizer.lr=0.01", *overrides
    plan = make_plan(images, f"train.micro_batch_size={micro_batch}", *settings)
    views = {"only": replace(plan.batches.views["local"], blur=(0,), solarize=(0,))}
    return replace(
        plan,
        model=ModelSpec(ConvSpec(), frozen_blocks=1, drop_rates=(0, 0)),
        method=Recall(views),
        batches=replace(plan.batches, views=views),
        labelled=find_images([str(images)]),
    )


def train(plan, name, *listeners):
    folder, learner = RunFolder(Path(name)), Learner(plan)
    progress = restore_newest(folder.checkpoints, learner) if folder.last.exists() else Progress()
    metrics = MetricsFile(folder.metrics, progress.is_evaluated)
    Loop(learner, progress, folder, [metrics, *listeners], time.monotonic()).run()
    return learner


def test_they_learn_and_micro_batches_change_nothing(images):
    whole, sliced = (train(toy_plan(images, size), f"run{size}") for size in (16, 5))
    assert_all_close(whole.state(), sliced.state(), 1e-4, 1e-4)
    rows = read_metrics(Path("run5/metrics.jsonl"))
    losses = [row["recall"] for row in rows if "loss" in row]
    assert losses[-1] < losses[0] / 2 and "knn_top1" in rows[-1]
    start = sliced.plan.first_network().backbone
    assert torch.equal(sliced.result().blocks[0].weight, start.blocks[0].weight)
    assert not torch.equal(sliced.result().blocks[1].weight, start.blocks[1].weight)


def test_they_resume_to_the_same_bits(images):
    plan = toy_plan(images, 5)
    train(plan, "unbroken")
    with pytest.raises(Crash):
        train(plan, "broken", Crash(6))
    train(plan, "broken")
    assert outcome("broken") == outcome("unbroken")


def test_what_the_backbone_cannot_do_is_refused(images):
    with pytest.raises(UserError, match="activation_checkpointing"):
        train(toy_plan(images, 5, "train.activation_checkpointing=true"), "run")


def test_the_backbone_trains_by_dinov2_too_and_its_teacher_gets_its_buffers(images):
    plan = make_plan(images, "loss.ibot=0", "train.precision=bf16")
    learner = Learner(replace(plan, model=ModelSpec(ConvSpec(), 0, (0, 0))))
    assert learner.step(next(plan.training_batches()))["finite"]
    assert learner.result().damping == 0.5
