"""A run never claims what it did not check."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image

import dinocli
from dinocli.training.learner import Learner
from dinocli.training.optimizer import LossScale
from dinocli.training.verdict import verdict_sentences
from tests.helpers import TINY, make_plan, save
from tests.support.runs import adapt, arguments_for, crash_at, start

COLLAPSING = ["teacher.temperature=5", "student.temperature=5", "train.steps=32", "train.checkpoint_every=30"]
HEALTHY = {"teacher": {"balance": "sinkhorn", "momentum": 0.5}}


@pytest.mark.parametrize(("steps", "checked"), [(24, False), (25, True)])
def test_only_a_run_that_was_checked_gets_the_all_clear(images, steps, checked):
    summary = dinocli.train(TINY, images, overrides=HEALTHY | {"train.steps": steps, "train.log_every": 1000})
    assert (summary["collapse"], summary["collapse_checked"]) == (None, checked)
    assert ("No collapse was seen" in " ".join(verdict_sentences(summary))) == checked


def test_a_collapse_is_found_however_seldom_the_run_logs(images):
    assert start(images, [*COLLAPSING, "train.log_every=1000"]).train()["collapse"] == "uniform"


def test_a_resume_keeps_a_collapse(images):
    crash_at(31, images, COLLAPSING)
    summary = start(images, COLLAPSING).train()
    assert (summary["resumed_from"], summary["collapse"]) == (30, "uniform")


def test_a_run_that_skipped_every_step_fails_and_fails_again(dino):
    for index in range(32):
        save(Image.new("RGB", (9, 9)), Path(f"d/{index}.png"))
    for _ in range(2):
        result = dino("train", TINY, "--data", "d", "--precision", "fp16", "--json", status=1)
        assert "No step trained the backbone" in result.stderr and not result.stdout


def test_an_fp16_run_resumes_with_its_loss_scale(images):
    settings = ["train={precision: fp16, steps: 10, checkpoint_every: 3, batch_size: 4}"]
    unbroken = start(images, settings, "unbroken").train()
    crash_at(4, images, settings)
    assert 0 < start(images, settings).train()["skipped_steps"] == unbroken["skipped_steps"]
    assert Path("runs/tiny/last.safetensors").read_bytes() == Path("unbroken/last.safetensors").read_bytes()


def test_the_shrunk_tables_share_is_not_credited_to_training(dino, images, weights):
    summary = adapt(images, weights, **{"crops.global.size": 8, "optimizer.lr": 0})
    knn, verdict = summary["knn"], summary["verdict"]
    assert knn["shrunk"] == knn["last"] and verdict["training"]["points"] == 0
    assert verdict["table"] == verdict["last"]
    # However much the table gained, training's own change is the one that is judged.
    gained = {"result": "better", "points": 9.0}
    summary["verdict"] |= {name: verdict[name] | gained for name in ("table", "last")}
    (sentence,) = [each for each in verdict_sentences(summary) if "training took" in each]
    assert sentence.startswith("No clear change") and "position table" in sentence
    assert "table shrunk" in dino("train", "runs/adapt/recipe.yaml", "--out", "runs/adapt").stdout


def test_recomputing_blocks_on_a_resume_draws_the_notice_about_rounding(dino, images):
    crash_at(3, images, [])
    result = dino(*arguments_for(images, ["train.activation_checkpointing=true"]), "--json")
    assert "activation_checkpointing (false to true)" in result.stderr and "bit for bit" in result.stderr
    assert json.loads(result.stdout)["resumed_from"] == 2


def test_the_fp16_loss_scale_never_falls_below_one(images):
    plan = make_plan(images, "train={precision: fp16, batch_size: 2}")
    learner, batch = Learner(plan), next(plan.training_batches())
    learner.optimizer.loss_scale = LossScale(torch.device("cpu"), is_enabled=True)
    learner.optimizer.loss_scale.value.fill_(2)
    augment = learner.augment
    learner.augment = lambda *crops: augment(*crops) * torch.nan
    assert not any(learner.step(batch)["finite"] for _ in range(3))
    assert learner.optimizer.loss_scale.value == 1


def test_the_loss_scale_moves_as_torchs(monkeypatch):
    monkeypatch.setattr("dinocli.training.optimizer._STEPS_BEFORE_DOUBLING", 3)
    ours = LossScale(torch.device("cpu"), is_enabled=True)
    theirs = torch.amp.GradScaler("cpu", growth_interval=3)
    weight = torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    for is_finite in torch.rand(40, generator=torch.Generator().manual_seed(0)) < 0.8:
        optimizer.zero_grad()
        theirs.scale(weight / is_finite).backward()
        theirs.step(optimizer)
        theirs.update()
        ours.update(is_finite)
        assert ours.state_dict().items() <= theirs.state_dict().items()
