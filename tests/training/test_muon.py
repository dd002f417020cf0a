from dataclasses import replace

import pytest
import torch

from dinocli.hardware import Hardware
from dinocli.model.muon import Muon
from dinocli.training.learner import Learner
from tests.helpers import assert_all_close, make_plan
from tests.support.steps import trained


@pytest.mark.parametrize("shape", [(24, 8), (8, 24), (8, 4, 3, 3)])
def test_it_equals_torchs(shape):
    torch.manual_seed(0)
    ours = torch.randn(shape, requires_grad=True)
    theirs = ours.detach().flatten(1).clone().requires_grad_()
    muon, start = Muon({"a": ours}, torch.float32), theirs.detach().clone()
    judge = torch.optim.Muon([theirs], lr=0.1, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for _ in range(5):
        theirs.grad = torch.randn_like(theirs)
        ours.grad = theirs.grad.view(shape).clone()
        with torch.no_grad():
            muon.step({"a": torch.tensor(0.1)}, torch.tensor(True))
        judge.step()
    assert (ours.flatten(1) - theirs).norm() < 0.03 * (theirs - start).norm()  # torch rounds to bf16


def test_it_takes_the_inner_matrices_and_adamw_the_rest(images):
    plan = make_plan(images, "optimizer.muon=true", "model={stem: 4, depth: 1}")
    learner = trained(Learner(plan), plan)
    taken = [
        name.removeprefix("backbone.")
        for name, _ in learner.student.named_parameters()
        if f"optimizer.square.{name}" not in learner.state()
    ]
    inner = "attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"
    layers = "patch_embed.stem.1", "patch_embed.proj", *(f"blocks.0.{name}" for name in inner)
    assert taken == [f"{name}.weight" for name in layers]
    start = plan.first_network().backbone.state_dict()
    assert not any(torch.equal(start[name], learner.student.backbone.get_parameter(name)) for name in taken)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_step_that_is_not_finite_changes_nothing(images, device):
    plan = make_plan(images, "train.steps=9", recipe="scratch", device=device)
    learner = trained(Learner(plan), plan, 2)
    before, augment = {name: each.clone() for name, each in learner.state().items()}, learner.augment
    learner.augment = lambda *crops: augment(*crops) * torch.nan
    assert not learner.step(next(plan.training_batches(2)))["finite"]
    assert_all_close(learner.state(), before, 0)


def test_a_step_reads_nothing_back_from_the_device(images):
    plan = make_plan(images, "train.steps=9", recipe="scratch")
    on_meta = replace(plan.execution, hardware=Hardware(torch.device("meta"), "fp32"))
    batch = next(plan.training_batches())
    figures = Learner(replace(plan, execution=on_meta)).start_step(
        replace(batch, pixels=batch.pixels.to("meta"))
    )
    assert figures.values.is_meta
