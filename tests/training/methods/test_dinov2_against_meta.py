from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from dinocli.training.learner import Learner
from tests.helpers import ROOT, assert_all_close, gradients_of, make_plan, part_of
from tests.plain import PlainLearner

COMMON = [
    "model={width: 24, depth: 2, drop_path: 0}",
    "head={width: 24, bottleneck: 12, prototypes: 48}",
    "teacher.temperature=0.05",
    "train.batch_size=4",
]
VARIANTS = {
    "centering": [],
    "sinkhorn": ["teacher.balance=sinkhorn", "model={ffn: swiglu, registers: 2}", "head.patch_prototypes=40"],
}
NAMES = {
    "dino_head": "heads.cls",
    "ibot_head": "heads.patch",
    "last_layer.weight_v": "prototypes",
    "last_layer.weight_g": "gain",
}
TOLERANCE = {"atol": 1e-5, "rtol": 1e-4}


def section(golden, prefix, one_gain):
    tensors = {}
    for name, tensor in golden.items():
        if name.startswith(prefix):
            for theirs, ours in NAMES.items():
                name = name.replace(theirs, ours)
            tensors[name.removeprefix(prefix)] = one_gain(tensor) if name.endswith("gain") else tensor
    return tensors


def set_up(learner, golden, gain):
    for role in ("student.", "teacher."):
        live, stored = (
            part_of(learner, role),
            section(golden, role, lambda g: g[:1] if gain == "scalar" else g),
        )
        assert live.keys() == stored.keys()
        for name, tensor in live.items():
            tensor.copy_(stored[name])
    for kind, center in part_of(learner, "center.").items():
        center.copy_(golden.get(f"input.{kind}_center", center))
    large, local, masks = (
        golden[f"input.{name}"].transpose(0, 1) for name in ("global_crops", "local_crops", "masks")
    )
    # The golden crops are already cut, coloured and normalised.
    by_size = {crops.shape[-1]: crops.to(learner.plan.hardware.device) for crops in (large, local)}
    learner.augment = lambda _, view, crops: by_size[view.size][crops.slots].flatten(0, 1)
    batch = next(learner.plan.training_batches())
    views = batch.views | {"global": replace(batch.views["global"], masks=masks.contiguous().numpy())}
    return replace(batch, slots=np.arange(4), views=views)


def expected_gradients(golden, gain):
    return section(golden, "expected.grad.", lambda g: g.sum(0, keepdim=True) if gain == "scalar" else g)


def check_golden_step(images, variant, gain, micro_batch, device):
    golden = load_file(ROOT / "tests" / "golden" / f"step-{variant}.safetensors")
    plan = make_plan(images, *COMMON, *VARIANTS[variant], f"head.gain={gain}", device=device)
    learner = Learner(plan)
    learner.execution = replace(learner.execution, micro_batch=micro_batch)
    batch = set_up(learner, golden, gain)

    step = learner.gradients(batch)

    terms = step.terms | {"total": step.total}
    assert_all_close(terms, {name: golden[f"expected.{name}"] for name in terms}, **TOLERANCE)
    assert_all_close(gradients_of(learner.student), expected_gradients(golden, gain), **TOLERANCE)
    tokens = learner.result().tokens(golden["input.global_crops"].flatten(0, 1).to(device))._asdict()
    assert_all_close(
        tokens, {name: golden[f"expected.teacher_{name}"].flatten(0, 1) for name in tokens}, **TOLERANCE
    )
    assert learner.step(batch)["loss"] == pytest.approx(golden["expected.total"].item(), abs=1e-5)
    if variant == "centering":
        assert_all_close(
            learner.teacher.centers,
            {kind: golden[f"expected.{kind}_center"] for kind in learner.teacher.centers},
            **TOLERANCE,
        )


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("gain", "micro_batch"), [("per_prototype", 4), ("scalar", 4), ("scalar", 1), ("scalar", 3)]
)
def test_the_training_step_matches_metas(images, variant, gain, micro_batch):
    check_golden_step(images, variant, gain, micro_batch, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_training_step_matches_metas_on_cuda(images, variant):
    check_golden_step(images, variant, "scalar", 2, "cuda")


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_plain_twin_matches_metas(images, variant):
    golden = load_file(ROOT / "tests" / "golden" / f"step-{variant}.safetensors")
    plan = make_plan(images, *COMMON, *VARIANTS[variant])
    twin = PlainLearner(plan)
    total = twin.gradients(set_up(twin, golden, "scalar"))
    torch.testing.assert_close(torch.tensor(total), golden["expected.total"], **TOLERANCE)
    assert_all_close(gradients_of(twin.student), expected_gradients(golden, "scalar"), **TOLERANCE)
