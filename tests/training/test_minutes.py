"""`train.minutes`, on a clock that only the steps and the evaluations move."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dinocli.data.finding import find_images
from dinocli.hardware import Hardware, choose_hardware
from dinocli.options import DecodeOptions
from dinocli.training import planner, timing
from dinocli.training.learner import Learner
from dinocli.training.listeners import read_metrics
from dinocli.training.monitor import Monitor
from dinocli.training.recipe.recipe_files import load_recipe
from dinocli.training.run import Run
from tests.helpers import TINY, make_plan
from tests.support.runs import Crash, outcome

SMALL = ["train.batch_size=4", "crops.local.count=0", "optimizer.head_warmup=auto", "teacher.momentum=auto"]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, step_seconds=lambda step: 3, monotonic=lambda: clock.now)
    step, evaluate = Learner.start_step, Monitor.evaluate

    def slow_step(learner, batch, *more, **options):
        clock.now += clock.step_seconds(batch.step)
        return step(learner, batch, *more, **options)

    def slow_evaluation(*arguments):
        clock.now += 5
        return evaluate(*arguments)

    monkeypatch.setattr(Learner, "start_step", slow_step)
    monkeypatch.setattr(Monitor, "evaluate", slow_evaluation)
    for module in ("loop", "monitor", "run"):
        monkeypatch.setattr(f"dinocli.training.{module}.time", clock)
    return clock


def timed(images, clock, first_estimate, monkeypatch, minutes=3):
    monkeypatch.setattr("dinocli.training.budget.first_estimate", lambda *_: first_estimate)
    monkeypatch.setattr(timing, "step_rate", lambda *_: 1)
    sources = {"data.train": str(images), "data.eval": str(images)}
    return Run(load_recipe(TINY, [*SMALL, f"train.minutes={minutes}"], sources), Path("run"), began=clock.now)


def repeated():
    Run(load_recipe("run/recipe.yaml"), Path("again")).train()
    return outcome("again")


@pytest.mark.parametrize(
    ("first_estimate", "step_seconds"),
    [(20, lambda step: 3), (900, lambda step: 3), (50, lambda step: 2 if step < 25 else 5)],
    ids=["too few", "too many", "slowing down"],
)
def test_a_run_ends_on_time_with_its_schedule_done_and_can_be_repeated(
    images, clock, monkeypatch, first_estimate, step_seconds
):
    clock.step_seconds = step_seconds
    summary = timed(images, clock, first_estimate, monkeypatch).train()
    assert clock.now == pytest.approx(180, rel=0.05)
    last = [row for row in read_metrics(Path("run/metrics.jsonl")) if "loss" in row][-1]
    assert (last["step"], last["lr"], last["weight_decay"]) == pytest.approx((summary["steps"], 1e-6, 0.4))
    assert repeated() == outcome("run")


def test_a_resume_has_the_minutes_that_are_left(images, clock, monkeypatch):
    with pytest.raises(Crash):
        timed(images, clock, 40, monkeypatch).train([Crash(25)])
    clock.now, clock.step_seconds = clock.now + 1000, lambda step: 2
    summary = timed(images, clock, 7, monkeypatch).train()
    assert summary["resumed_from"] > 0 and summary["seconds"] == pytest.approx(180, rel=0.05)
    assert repeated() == outcome("run")


def test_too_few_minutes_draw_a_warning_and_still_train(images, clock, monkeypatch, caplog):
    assert timed(images, clock, 4, monkeypatch, minutes=0.1).train()["steps"] == 4
    assert caplog.text.count("will overrun train.minutes") == 1


def test_the_length_and_the_rate_follow_the_timed_steps(dino, images, monkeypatch):
    monkeypatch.setattr("dinocli.training.timing.step_rate", lambda *_: 1e9)
    plans = (
        dino("train", TINY, "--data", images, "--set", f"train.minutes={minutes}", "--dry-run", "--json")
        for minutes in (10, 20)
    )
    short, long = (json.loads(plan.stdout)["steps"] for plan in plans)
    assert long == pytest.approx(2 * short, rel=0.02)


def test_compiling_is_not_timed_as_a_step(images, monkeypatch):
    now = SimpleNamespace(seconds=0)
    real = Learner.step

    def step(learner, batch):
        now.seconds += 0.25 if now.seconds else 90
        return real(learner, batch)

    plan = make_plan(images)
    timing.matrix_rate(plan.hardware)
    monkeypatch.setattr(Learner, "step", step)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now.seconds))
    assert timing.step_rate(plan, 3600) == pytest.approx(plan.workload.step_flops() / 0.25)


def test_the_first_step_of_each_size_does_not_set_the_pace(images, weights, clock):
    clock.step_seconds = lambda step: 100 if step in (0, 3) else 1
    settings = [f"model.init={weights}", "refine={small_size: 8, full_size_every: 4}", "train.steps=12"]
    recipe = load_recipe("refine", settings, {"data.train": str(images)})
    assert Run(recipe, Path("run"), began=clock.now).train()["images_per_second"] == 32


@pytest.mark.parametrize(("full_from", "chosen"), [(16, 32), (128, 128), (4096, 512)])
def test_on_a_card_the_batch_grows_while_that_is_faster(images, weights, monkeypatch, full_from, chosen):
    real = planner.batch_sizes
    card = Hardware(torch.device("cuda"), "bf16")
    monkeypatch.setattr(planner, "batch_sizes", lambda recipe, *_: real(recipe, 10**4, card))
    monkeypatch.setattr(timing, "step_rate", lambda plan, _: 1e8 * min(plan.batches.size, full_from))
    found = find_images([str(images)])
    inputs = planner.Inputs(choose_hardware("cpu"), DecodeOptions(0), found.take(np.arange(10**4) % 36))
    plan = planner.fresh_planner(load_recipe("refine", [f"model.init={weights}"]), inputs).plan()
    assert plan.batches.size == plan.recipe.train.batch_size == chosen


def test_another_length_replaces_a_recorded_course(dino):
    Path("r.yaml").write_text("train: {steps: 9, course: [[0, 5], [3, 9]]}")
    assert load_recipe("r.yaml", ["train.steps=20"]).train.course == ()
    for course, message in (("[[0, 5]]", "does not end at"), ("[[0, 2], [3, 9]]", "rising from step 0")):
        assert message in dino("train", "r.yaml", "--set", f"train.course={course}", status=2).stderr
