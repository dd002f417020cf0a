"""What happens to real runs: closed terminals, moved folders, failed restarts, odd file systems."""

import json
import os
import pty
import shutil
import signal
import stat
import subprocess
import time
from pathlib import Path

import psutil
import pytest

import dinocli
from dinocli.errors import UserError
from dinocli.training.folder import EarlierRun, RunFolder
from dinocli.training.listeners import read_metrics
from dinocli.training.recipe.recipe_files import load_recipe
from dinocli.training.run import Run
from dinocli.weights.native import checkpoints_in
from tests.helpers import DINO, ROOT, TINY, run_dino
from tests.support.runs import arguments_for, crash_at, launch, outcome, start

ENDLESS = ["train.steps=5000", "train.checkpoint_every=5000", "train.eval_every=5000", "train.log_every=1"]
SHORT = ["train.steps=6", "train.checkpoint_every=2"]


def last_step():
    return max((row["step"] for row in read_metrics(Path("runs/tiny/metrics.jsonl"))), default=0)


def wait_for_step(process, step):
    while last_step() < step:
        assert process.poll() is None
        time.sleep(0.01)


def test_a_closed_terminal_saves(images):
    ours, theirs = pty.openpty()
    command = [*DINO, *map(str, arguments_for(images, ENDLESS)), "--quiet"]
    # A session's leader takes the first terminal that it opens as its own.
    script = f'exec "$@" <>{os.ttyname(theirs)} >&0 2>&0'
    process = subprocess.Popen(
        ["bash", "-c", script, "-", *command],
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # pytest may be under nohup
    )
    wait_for_step(process, 3)
    os.close(theirs), os.close(ours)
    assert process.wait(60) == 128 + signal.SIGHUP
    assert max(checkpoints_in(Path("runs/tiny/checkpoints"))) == last_step()


def test_a_run_under_nohup_trains_on_without_a_reader(images):
    command = ["nohup", *DINO, *map(str, arguments_for(images, ["train.steps=40"]))]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    process.stderr.close()
    wait_for_step(process, 1)
    process.send_signal(signal.SIGHUP)
    assert process.wait(120) == 0 and last_step() == 40


@pytest.mark.parametrize("words", [["--help"], ["--version"], ["recipes"]])
def test_a_closed_pipe_is_no_failure(words):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*DINO, *words], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


def test_sigterm_to_every_process_of_several_ranks_saves(images):
    process = launch(images, 3, "--ranks", "2", "--workers", "1", overrides=ENDLESS)
    family = psutil.Process(process.pid).children(recursive=True)
    for each in reversed(family):  # as a scheduler does; here the workers get theirs well before the ranks
        each.terminate()
        time.sleep(0.3 * (each.ppid() != process.pid))
    errors = process.communicate(timeout=60)[1]
    assert len(family) >= 4 and process.returncode == 143, errors
    assert max(checkpoints_in(Path("runs/tiny/checkpoints"))) == last_step()


@pytest.fixture
def moved(images, monkeypatch):
    """A project that stopped at step 3, and was renamed."""
    shutil.copytree(images, "old/images")
    start("old/images", SHORT, "unbroken").train()
    monkeypatch.chdir("old")
    crash_at(3, "images", SHORT)
    os.rename("../old", "../new")


@pytest.mark.parametrize("how", ["the same command", "its own recipe", "with renamed images", "version 1"])
def test_a_moved_project_resumes_to_the_same_bits(moved, how):
    source = Path("images").rename("pictures") if how == "with renamed images" else "images"
    if how == "version 1":  # it does not record where its folder was
        record = Path("runs/tiny/dino-run.json")
        record.write_text(
            json.dumps({k: v for k, v in json.loads(record.read_text()).items() if k != "folder"})
        )
    if how == "its own recipe":
        summary = Run(load_recipe("runs/tiny/recipe.yaml"), Path("runs/tiny")).train()
    else:
        crash_at(3, source, SHORT)
        summary = start(source, SHORT).train()
    assert summary["resumed_from"] == 2 and outcome("runs/tiny") == outcome("../unbroken")
    assert "/old/" not in Path("runs/tiny/recipe.yaml").read_text()


def test_other_images_are_not_taken_for_a_move(moved, images, split_images):
    with pytest.raises(UserError, match="does not hold the images"):
        start(split_images, SHORT).train()
    crash_at(3, "images", SHORT)
    with pytest.raises(UserError, match="another recipe"):  # the same names, while the first are still there
        start(images, SHORT).train()


def contents(folder):
    return {
        path: path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file() and "lock" not in path.name
    }


def test_overwrite_keeps_the_old_run_until_the_new_one_has_started(dino, images):
    dino("train", TINY, "--data", images)
    before = contents("runs/tiny")
    shutil.copytree(images, "broken")
    Path("broken/red/00.png").write_text("no picture")
    dino("train", TINY, "--data", "broken", "--overwrite", "--strict", status=2)
    assert contents("runs/tiny") == before
    dino("train", TINY, "--data", images, "--overwrite", "--set", "train.seed=1")
    after, last = contents("runs/tiny"), Path("runs/tiny/last.safetensors")
    assert after.keys() == before.keys() and after[last] != before[last]


def test_a_kill_while_replacing_a_run_loses_nothing(dino, images):
    dino("train", TINY, "--data", images)
    before = contents("runs/tiny")
    EarlierRun(RunFolder(Path("runs/tiny"))).set_aside()
    for name in ("last.safetensors", "dino-run.json"):
        Path("runs/tiny", name).write_text("of the new run")
    dino("train", TINY, "--data", images)
    assert contents("runs/tiny") == before


@pytest.mark.parametrize("mask", [0o077, 0o002])
def test_new_files_follow_the_umask(images, mask):
    Path("run").mkdir(0o755)
    previous = os.umask(mask)
    try:
        dinocli.train(TINY, images, out="run")
    finally:
        os.umask(previous)
    assert {stat.S_IMODE(path.stat().st_mode) for path in contents("run")} == {0o666 & ~mask}


def test_a_file_system_that_refuses_chmod(images, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "chmod", refuse)
    assert dinocli.load_model(dinocli.train(TINY, images)["run"]).step > 0


def test_output_in_a_windows_code_page(images, weights):
    shutil.copytree(images, "d")
    Path("d/red").rename("d/赤")
    windows = {"env": os.environ | {"PYTHONIOENCODING": "cp1252"}, "encoding": "cp1252"}
    result = run_dino("knn-eval", "d", "-m", weights, **windows)
    assert result.returncode == 0 and "\\u8d64" in result.stdout
    Path("mine.yaml").write_text(f"extends: {ROOT / 'tests/tiny.yaml'}\ndescription: σ é", encoding="utf-8")
    assert "σ é" in run_dino("recipes", "mine.yaml", **windows | {"encoding": "utf-8"}).stdout
