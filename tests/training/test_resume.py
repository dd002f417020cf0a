import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from dinocli.training.listeners import Listener, read_metrics
from tests.support.runs import (
    arguments_for,
    crash_at,
    is_running,
    launch,
    outcome,
    start,
)


@pytest.fixture(scope="session")
def unbroken(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    start(images, folder=folder).train()
    return outcome(folder)


def test_a_killed_run_resumes_to_the_same_bits_and_leaves_no_worker(dino, images, unbroken):
    process = launch(images, 8, "--workers", "2")
    workers = psutil.Process(process.pid).children()
    process.kill()
    process.communicate(timeout=60)  # the pipe closes only when the workers have gone too
    summary = json.loads(dino(*arguments_for(images), "--workers", 1, "--json").stdout)
    assert 0 < summary["resumed_from"] < 30 and outcome("runs/tiny") == unbroken
    assert len(workers) >= 2 and not any(map(is_running, workers))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_saves_first(dino, images, unbroken, number):
    process = launch(images, 4, "--workers", "2")
    os.killpg(process.pid, number)
    errors = process.communicate(timeout=60)[1]
    reached = read_metrics(Path("runs/tiny/metrics.jsonl"))[-1]["step"]
    assert (
        process.returncode == 128 + number
        and f"saved at step {reached}" in errors
        and "Traceback" not in errors
    )
    assert json.loads(dino(*arguments_for(images), "--json").stdout)["resumed_from"] == reached
    assert outcome("runs/tiny") == unbroken


def test_a_signal_during_an_evaluation_repeats_it(images, unbroken):
    class Interrupt(Listener):
        step = 0

        def stepped(self, row, seconds_left):
            self.step = row["step"]

        def evaluating(self, done, total):
            if self.step == 10:
                signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt, match="saved at step 10"):
        start(images).train([Interrupt()])
    start(images).train()
    assert outcome("runs/tiny") == unbroken


def test_a_damaged_checkpoint_gives_way_to_the_one_before(dino, images, unbroken):
    crash_at(17, images)
    newest = Path("runs/tiny/checkpoints/step-00000015.safetensors")
    content = bytearray(newest.read_bytes())
    content[len(content) // 2] ^= 1
    newest.write_bytes(content)
    with Path("runs/tiny/metrics.jsonl").open("a") as file:
        file.write('{"step": 17, "lo')
    result = dino(*arguments_for(images), "--json")
    assert "is damaged" in result.stderr and json.loads(result.stdout)["resumed_from"] == 12
    assert outcome("runs/tiny") == unbroken


def test_another_recipe_is_named_and_stops_the_resume(dino, images):
    crash_at(5, images)
    errors = dino(
        *arguments_for(images), "--set", "loss.koleo=0.5", "--set", "train.steps=50", status=2
    ).stderr
    assert "loss.koleo: was 0.1, is now 0.5" in errors and "train.steps: was 30, is now 50" in errors


def test_how_often_to_save_may_change_freely_and_the_micro_batch_with_a_notice(dino, images):
    crash_at(5, images)
    assert (
        "bit for bit"
        not in dino(*arguments_for(images), "--set", "train.checkpoint_every=7", "--dry-run").stderr
    )
    errors = dino(*arguments_for(images), "--set", "train.micro_batch_size=4").stderr
    assert "train.micro_batch_size (16 to 4)" in errors and "bit for bit" in errors


def test_a_resume_reuses_what_auto_chose(dino, images, monkeypatch):
    crash_at(5, images, ["train.precision=auto", "train.threads=auto", "train.checkpoint_every=2"])
    first = Path("runs/tiny/recipe.yaml").read_text()
    monkeypatch.setattr("dinocli.hardware.fastest_precision", lambda _: "fp16")
    monkeypatch.setattr("dinocli.training.budget._micro_batch", lambda *_: 2)
    monkeypatch.setattr("torch.get_num_threads", lambda: 7)
    dino(*arguments_for(images, ["train.precision=auto", "train.threads=auto"]))
    assert Path("runs/tiny/recipe.yaml").read_text() == first


def test_a_finished_run_says_so_until_it_is_overwritten(dino, images):
    arguments = arguments_for(images, [])
    first = json.loads(dino(*arguments, "--json").stdout)
    Path("runs/tiny/notes.txt").write_text("mine")
    again = dino(*arguments, "--json")
    assert json.loads(again.stdout) == first | {"resumed_from": 6}
    assert "already finished" in again.stderr and "model.init=runs/tiny/last" in again.stderr
    assert (
        json.loads(dino(*arguments, "--set", "train.steps=2", "--overwrite", "--json").stdout)["resumed_from"]
        == 0
    )
    assert (
        read_metrics(Path("runs/tiny/metrics.jsonl"))[-1]["step"] == 2
        and Path("runs/tiny/notes.txt").exists()
    )


def test_a_finished_run_with_only_its_best_weights_left_is_not_started_again(dino, images):
    dino(*arguments_for(images, []))
    shutil.rmtree("runs/tiny/checkpoints")
    for name in ("last.safetensors", "metrics.jsonl"):
        Path("runs/tiny", name).unlink()
    assert "another recipe" in dino(*arguments_for(images, ["train.seed=1"]), status=2).stderr
    assert Path("runs/tiny/best.safetensors").exists()


def test_the_first_command_still_fits_after_a_resume_from_the_stored_recipe(dino, images, weights):
    shutil.copy(weights, "start.safetensors")
    settings = ["train.epochs=2", "model.init=start.safetensors", "optimizer.head_warmup=1"]
    crash_at(3, images, settings)
    Path("start.safetensors").unlink()
    dino("train", "runs/tiny/recipe.yaml", "--out", "runs/tiny")
    errors = dino(*arguments_for(images, settings)).stderr
    dino(*shlex.split(errors.splitlines()[-1])[1:])
    assert Path("runs/tiny-further/last.safetensors").exists()


def test_a_changed_recipe_is_refused_with_a_command_that_resumes(dino, images):
    crash_at(3, images, [])
    Path("runs/tiny").rename("my run")
    errors = dino(*arguments_for(images, ["train.seed=1"]), "--out", "my run", status=2).stderr
    command = shlex.split(errors.partition("as it was: ")[2])
    assert json.loads(dino(*command[1:], "--json").stdout)["resumed_from"] > 0
