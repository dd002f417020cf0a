import json

import numpy as np
import pytest
import torch

from dinocli.training.learner import Learner
from dinocli.weights.loading import load_model
from tests.helpers import TINY, assert_all_close, json_lines, make_plan, part_of
from tests.support.crops import crops_of
from tests.support.steps import first_gradients, similarity, trained

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("compiled", ["false", "true"])
def test_cuda_gives_the_cpus_gradients(images, compiled):
    plan = make_plan(images, f"train.compile={compiled}", device="cuda")
    assert plan.execution.compiled == (compiled == "true")
    assert_all_close(first_gradients(plan), first_gradients(make_plan(images)), 1e-4, 1e-3)


def test_three_steps_on_cuda_equal_the_cpus(images):
    plans = (make_plan(images, "teacher.balance=sinkhorn", device=device) for device in ("cuda", "cpu"))
    on_cuda, on_cpu = (trained(Learner(plan), plan) for plan in plans)
    assert_all_close(part_of(on_cuda, "teacher."), part_of(on_cpu, "teacher."), 1e-5)


def test_bf16_gives_nearly_the_same_gradients(images):
    plan = make_plan(images, "train.precision=bf16", "loss.koleo=0", device="cuda")
    assert similarity(first_gradients(plan), first_gradients(make_plan(images, "loss.koleo=0"))) > 0.99


def test_fp16_finds_its_loss_scale_and_trains(images):
    plan = make_plan(images, "train.precision=fp16", "train.steps=30", device="cuda")
    learner, batches = Learner(plan), plan.training_batches()
    learner.optimizer.loss_scale.load_state_dict({"scale": 2.0**24})
    finite = [learner.step(next(batches))["finite"] for _ in range(30)]
    assert not finite[0] and all(finite[-3:]) and learner.optimizer.loss_scale.value > 1


@pytest.mark.parametrize("balance", ["centering", "sinkhorn"])
def test_a_step_never_waits_for_the_device(images, balance):
    plan = make_plan(
        images,
        "train.precision=bf16",
        f"teacher.balance={balance}",
        "train.micro_batch_size=8",
        device="cuda",
    )
    learner, batches = Learner(plan), plan.training_batches()
    learner.step(next(batches))
    torch.cuda.set_sync_debug_mode("error")
    try:
        figures = learner.start_step(next(batches), with_health=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
        batches.close()
    assert figures.read()["finite"]


@pytest.mark.parametrize("room", [10**9, 0])
def test_crops_on_the_card_are_the_cpus_whether_the_images_stay_there_or_stream(images, monkeypatch, room):
    monkeypatch.setattr("dinocli.data.decoded.room_on", lambda _: room)
    on_cuda = make_plan(images, "crops.rotation=30", device="cuda", workers=2).training_batches()
    on_cpu = make_plan(images, "crops.rotation=30").training_batches()
    for _ in range(8):
        ours = crops_of(next(on_cuda), "global").cpu()
        assert (ours - crops_of(next(on_cpu), "global")).abs().mean() < 1e-4
    on_cuda.close()


def test_the_micro_batch_backs_off_when_memory_really_runs_out(images):
    plan = make_plan(
        images, "crops.global.size=192", "train.batch_size=32", "loss.koleo_group=2", device="cuda"
    )
    learner, batch = Learner(plan), next(plan.training_batches())
    torch.cuda.reset_peak_memory_stats()
    learner.step(batch)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.6 * plan.hardware.memory_in_use() / plan.hardware.memory())
    try:
        assert learner.step(batch)["finite"]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert learner.execution.micro_batch < 32


def test_a_whole_run_on_cuda_and_its_embeddings(dino, split_images):
    arguments = "--data", split_images, "--eval-data", split_images, "--precision", "bf16", "--workers", 2
    summary = json.loads(dino("train", TINY, *arguments, "--device", "cuda", "--json").stdout)
    assert summary["knn"]["last"] > 60 and load_model("runs/tiny/last.safetensors").step == 6
    on_cuda, on_cpu = (
        [
            row["embedding"]
            for row in json_lines(
                dino("embed", split_images, "-m", "runs/tiny", "--l2", "--device", device).stdout
            )
        ]
        for device in ("cuda", "cpu")
    )
    assert (np.array(on_cuda) * on_cpu).sum(axis=1).min() > 0.999
