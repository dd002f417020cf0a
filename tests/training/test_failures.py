import errno
import json
import multiprocessing.heap
import os
import resource
import shutil
import signal
import zipfile
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

import dinocli
from dinocli.cli.app import app
from dinocli.errors import DinoError, UserError
from dinocli.options import DecodeOptions
from dinocli.training.augment import Augmenter
from dinocli.training.folder import RunFolder
from dinocli.training.listeners import Listener, read_metrics
from dinocli.training.recipe.keys import all_keys, flatten
from dinocli.training.recipe.recipe_files import load_recipe
from dinocli.training.run import Run
from tests.helpers import TINY, make_plan, picture, save
from tests.support.runs import arguments_for, crash_at, outcome, start

SHORT = ["train.checkpoint_every=2"]


class After(Listener):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def stepped(self, row, seconds_left):
        if row["step"] == self.step:
            self.action()


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*.safetensors")}


def test_bad_files_are_named_once_and_training_stays_repeatable(dino, images):
    shutil.copytree(images, "d")
    Path("d/red/03.png").write_bytes(b"")
    for workers in (0, 2):
        result = dino("train", TINY, "--data", "d", "--workers", workers, "--out", f"run{workers}", "--json")
        assert result.stderr.count("03.png") == 1 and "Skipped 1 file of 36" in result.stderr
        assert json.loads(result.stdout)["skipped_files"] == 1
    assert Path("run0/last.safetensors").read_bytes() == Path("run2/last.safetensors").read_bytes()
    assert "03.png" in dino("train", TINY, "--data", "d", "--strict", status=2).stderr


@pytest.fixture
def streamed(monkeypatch):
    """With no room to keep them, the images are decoded at every visit."""
    monkeypatch.setattr("dinocli.data.decoded.room_on", lambda _: 0)


def test_a_file_deleted_during_the_run_is_skipped(images, caplog, streamed):
    shutil.copytree(images, "d")
    run = Run(load_recipe(TINY, SHORT, {"data.train": "d"}), Path("run"))
    assert run.train([After(1, Path("d/red/03.png").unlink)])["skipped_files"] == 1
    assert caplog.text.count("03.png") == 1


def test_images_added_or_removed_before_a_resume_are_named(dino, images):
    shutil.copytree(images, "d")
    start("d", SHORT, "unbroken").train()
    crash_at(3, "d", SHORT)
    save(picture(0), Path("d/red/deeper/new.png"))
    errors = dino(*arguments_for("d", SHORT)).stderr
    assert "1 image added" in errors and "new.png" in errors and outcome("runs/tiny") == outcome("unbroken")
    shutil.rmtree("runs")
    crash_at(3, "d", SHORT)
    Path("d/blue/01.png").unlink()
    assert "1 image removed" in dino(*arguments_for("d", SHORT)).stderr


def test_a_resume_does_not_list_unchanged_folders(images, monkeypatch):
    crash_at(3, images, SHORT)
    monkeypatch.setattr("dinocli.data.finding.add_folder", None)
    assert start(images, SHORT).train()["resumed_from"] == 2


def test_a_failed_write_keeps_the_earlier_files_whole(images):
    start(images, SHORT, "unbroken").train()
    limits, before = resource.getrlimit(resource.RLIMIT_FSIZE), {}

    def fill_the_disk():
        before.update(files_of("runs"))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))

    try:
        with pytest.raises(DinoError, match=r"Cannot write .*checkpoints/step-"):
            start(images, SHORT).train([After(3, fill_the_disk)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_of("runs") == before
    start(images, SHORT).train()
    assert outcome("runs/tiny") == outcome("unbroken")


def test_a_full_disk_and_an_unwritable_place_are_refused_before_the_work(dino, images, weights, monkeypatch):
    Path("file").touch()
    assert "Cannot write" in dino("train", TINY, "--data", images, "--out", "file/run", status=2).stderr
    assert "Cannot write" in dino("embed", images, "-m", weights, "-o", "file/e.npz", status=2).stderr
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 1000}))
    assert "is free" in dino("train", TINY, "--data", images, status=2).stderr


def test_a_full_disk_keeps_the_previous_embeddings(dino, images, weights, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Path("e.npz").write_text("earlier")
    monkeypatch.setattr("os.fsync", full)
    assert (
        "No space left" in dino("embed", images, "-m", weights, "-o", "e.npz", "--overwrite", status=1).stderr
    )
    assert Path("e.npz").read_text() == "earlier"


def test_several_steps_that_are_not_finite_stop_the_run_and_spare_the_weights(images, monkeypatch):
    def poison():
        real = Augmenter.__call__
        monkeypatch.setattr(Augmenter, "__call__", lambda *arguments: real(*arguments) * torch.nan)

    with pytest.raises(DinoError, match=r"5 steps in a row.*lower optimizer.lr"):
        start(images, ["train.steps=20", "train.checkpoint_every=1"]).train([After(2, poison)])
    assert [
        row["loss"] is None for row in read_metrics(Path("runs/tiny/metrics.jsonl")) if "loss" in row
    ] == [False] * 2 + [True] * 5
    assert all(tensor.isfinite().all() for tensor in dinocli.load_model("runs/tiny").parameters())


@pytest.mark.parametrize("balance", ["centering", "sinkhorn"])
@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"train.batch_size": 1},
        {"crops.local.count": 0},
        {"train.steps": 1},
        {"optimizer.lr.warmup": "100%"},
        {"crops.global.size": 4},
        {"model.depth": 1},
    ],
    ids=str,
)
def test_degenerate_runs_stay_finite(overrides, balance):
    for index in range(32):
        save(Image.new("RGB", (9, 9)), Path(f"d/{index}.png"))
    summary = dinocli.train(TINY, "d", overrides={"teacher.balance": balance, "train.steps": 2} | overrides)
    assert summary["skipped_steps"] == 0 and all(
        tensor.isfinite().all() for tensor in dinocli.load_model("runs/tiny").parameters()
    )


def test_a_second_run_on_one_folder_is_refused(dino, images):
    with RunFolder(Path("runs/tiny")).locked():
        assert "Another run is using" in dino("train", TINY, "--data", images, "--overwrite", status=2).stderr


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_a_folder_that_is_not_a_run_is_left_alone(dino, images, flags):
    Path("mine").mkdir()
    Path("mine/last.safetensors").write_text("mine")
    assert (
        "not a run's folder"
        in dino("train", TINY, "--data", images, "--out", "mine", *flags, status=2).stderr
    )
    assert [path.read_text() for path in Path("mine").iterdir()] == ["mine"]


def test_a_dead_worker_saves_and_says_so(images, streamed):
    def kill_a_worker():
        os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)

    run = start(images, ["train.steps=1000"])
    run.decoding = DecodeOptions(2)
    with pytest.raises(DinoError, match="worker died"):
        run.train([After(2, kill_a_worker)])
    assert (
        2 <= dinocli.load_model("runs/tiny/last.safetensors").step < 20
        and not multiprocessing.active_children()
    )


def test_spawned_workers_and_no_shared_memory_change_nothing(images, monkeypatch, streamed):
    start(images, SHORT, "unbroken").train()
    monkeypatch.setattr(
        "multiprocessing.context._default_context._actual_context", multiprocessing.get_context("spawn")
    )
    monkeypatch.setattr("multiprocessing.heap.BufferWrapper._heap", multiprocessing.heap.Heap())
    monkeypatch.setattr(
        "os.statvfs",
        lambda path, real=os.statvfs: os.statvfs_result([0] * 10) if path == "/dev/shm" else real(path),
    )
    commands = []
    run = start(images, SHORT)
    run.decoding = DecodeOptions(1)
    run.train(
        [
            After(
                1, lambda: commands.extend(" ".join(child.cmdline()) for child in psutil.Process().children())
            )
        ]
    )
    assert any("spawn_main" in command for command in commands) and outcome("runs/tiny") == outcome(
        "unbroken"
    )


VALUES = [
    "0",
    "1",
    "2",
    "3",
    "1e-30",
    "0.999",
    "1e9",
    "auto",
    "null",
    "true",
    "100%",
    "[1, 1]",
    "[0.001, 100]",
    "[1e-6, 1e-6]",
    "x",
]
SLOW_BY_RIGHT = ("train.steps", "train.epochs", "train.minutes", "train.compile")


@settings(max_examples=60)
@given(st.sampled_from([key for key in all_keys() if key not in SLOW_BY_RIGHT]), st.sampled_from(VALUES))
def test_any_value_trains_or_gets_a_message(images, key, value):
    arguments = [
        *map(str, arguments_for(images, ["train={steps: 2, batch_size: 4}", f"{key}={value}"])),
        "--overwrite",
    ]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert "--debug shows where" not in result.stderr
    assert result.exit_code in (0, 2) or "optimizer.lr" in result.stderr


def test_each_key_at_its_own_value_is_taken(images):
    """So that the test above cannot pass by refusing everything."""
    values, taken = flatten(load_recipe(TINY)), 0
    for key, value in values.items():
        try:
            make_plan(images, f"{key}={json.dumps(value)}")
            taken += 1
        except UserError as error:
            assert "has no effect" in str(error)
    assert taken > 0.7 * len(values)


def test_an_archive_repacked_in_another_order_stops_the_resume(dino, images):
    def pack(files):
        with zipfile.ZipFile("d.zip", "w") as archive:
            for file in files:
                archive.write(file, file.relative_to(images))

    pack(sorted(images.rglob("*.png")))
    crash_at(3, "d.zip", SHORT)
    pack(sorted(images.rglob("*.png"), reverse=True))
    assert "moved within an archive" in dino(*arguments_for("d.zip", SHORT), status=2).stderr
