import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dinocli
from dinocli.launching import STORE_VARIABLE
from dinocli.training.listeners import read_metrics
from dinocli.weights.native import checkpoints_in, read_checkpoint
from tests.helpers import ROOT, TINY, assert_all_close, json_lines, run_dino
from tests.support.runs import arguments_for, crash_at, is_running, launch, start

SETTINGS = [
    "train.steps=4",
    "train.micro_batch_size=4",
    "train.checkpoint_every=1",
    "model={depth: 2, registers: 1}",
]


def assert_equals_one_rank(images, settings):
    start(images, settings, "alone").train()
    ours, alone = (
        read_checkpoint(next(iter(checkpoints_in(Path(run, "checkpoints")).values())))[1]
        for run in ("runs/tiny", "alone")
    )
    for part, within in (("teacher", 1e-5), ("center", 1e-5), ("student", 1e-4), ("outcomes", 0)):
        assert_all_close(
            *({name: t for name, t in state.items() if name.startswith(part)} for state in (ours, alone)),
            within,
        )
    for one, other in zip(
        *(read_metrics(Path(run, "metrics.jsonl")) for run in ("runs/tiny", "alone")), strict=True
    ):
        for key in ("step", "loss", "gradient_norm", "mean_entropy", "prototypes_used", "knn_top1"):
            assert one.get(key, 0) == pytest.approx(other.get(key, 0), rel=1e-3)


@pytest.mark.parametrize(
    ("parallel", "balance", "resumed", "frozen"),
    [
        ("ddp", "centering", True, 0),
        ("ddp", "sinkhorn", False, 1),
        ("fsdp", "centering", False, 1),
        ("fsdp", "sinkhorn", True, 0),
    ],
)
def test_two_ranks_equal_one(images, parallel, balance, resumed, frozen):
    settings = [*SETTINGS, f"teacher.balance={balance}", f"model.frozen_blocks={frozen}"]
    if resumed:
        crash_at(2, images, settings)
    result = run_dino(
        *arguments_for(images, [*settings, f"train.parallel={parallel}"]), "--ranks", 2, "--json"
    )
    assert result.returncode == 0 and result.stderr.count("Parameters") == 1, result.stderr
    assert (json.loads(result.stdout)["ranks"], json.loads(result.stdout)["resumed_from"]) == (2, resumed)
    assert_equals_one_rank(images, settings)


def test_two_torchrun_nodes_equal_one_rank(images):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = ["-m", "dinocli", *map(str, arguments_for(images, SETTINGS))]
    nodes = [subprocess.Popen([*launcher, f"--node-rank={node}", *command]) for node in range(2)]
    assert [node.wait(120) for node in nodes] == [0, 0]
    assert_equals_one_rank(images, SETTINGS)


def test_a_signal_saves_once_and_one_rank_resumes(dino, images):
    settings = [*SETTINGS, "train.steps=12", "optimizer.lr=2e-4", "train.checkpoint_every=100"]
    process = launch(images, 1, "--ranks", "2", "--set", "train.parallel=fsdp", overrides=settings)
    process.terminate()
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 143 and errors.count("Stopped and saved") == 1, errors
    assert "the ranks (2 to 1)" in dino(*arguments_for(images, settings)).stderr
    assert_equals_one_rank(images, settings)


def test_a_dead_rank_ends_the_others_with_a_message(images):
    process = launch(images, 1, "--ranks", "2", "--set", "train.steps=1000")
    ranks = sorted(psutil.Process(process.pid).children(), key=lambda child: child.environ()["RANK"])
    os.kill(ranks[1].pid, signal.SIGKILL)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and "Rank 1 was killed" in errors and "Traceback" not in errors
    assert not any(map(is_running, ranks))


def test_a_batch_that_splits_a_koleo_group_is_refused_once(images):
    result = run_dino("train", TINY, "--data", images, "--set", "loss.koleo_group=16", "--ranks", 2)
    assert (
        result.returncode == 2
        and result.stderr.count("train.batch_size=32 would do, or loss.koleo_group=8") == 1
    )


def test_two_ranks_go_on_with_a_file_that_one_began(dino, images, weights):
    shutil.copytree(images, "d")
    Path("d/red/cut.png").write_bytes(b"no picture")
    words = "embed", "d", "-m", weights, "--batch-size", 5, "--precision", "fp32", "-o", "e.npz"
    dino(*words, "--strict", status=2)
    assert "Resuming: 35 of 37" in run_dino(*words, "--ranks", 2, check=True).stderr
    wanted = dinocli.embed("d", weights, precision="fp32").embeddings
    np.testing.assert_allclose(np.load("e.npz")["embeddings"], wanted, atol=1e-5)


def test_embedding_on_two_ranks_keeps_the_order(images, weights):
    paths = [str(path) for path in sorted(images.rglob("*.png"))]
    listed = "\n".join([*paths[:3], *(f"gone-{n}.png" for n in range(4)), *paths[3:]])
    result = run_dino(
        "embed", "-", "-m", weights, "--ranks", 2, "--batch-size", 3, "--precision", "fp32", input=listed
    )
    rows = json_lines(result.stdout)
    assert [row["path"] for row in rows] == paths and result.stderr.count("gone-0.png") == 1
    np.testing.assert_allclose(
        [row["embedding"] for row in rows],
        dinocli.embed(paths, weights, precision="fp32").embeddings,
        atol=1e-5,
    )


def test_tensorboard_gets_the_logged_rows(dino, images):
    dino("train", TINY, "--data", images, "--tensorboard")
    logged = {
        event.step: event.value
        for event in EventAccumulator("runs/tiny/tensorboard").Reload().Scalars("loss")
    }
    assert logged == pytest.approx(
        {row["step"]: row["loss"] for row in read_metrics(Path("runs/tiny/metrics.jsonl")) if "loss" in row}
    )


def on_two_ranks(folder, code, argument):
    """What each prints."""
    shared = os.environ | {"WORLD_SIZE": "2", STORE_VARIABLE: str(folder / "store"), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", code, argument]
    processes = [
        subprocess.Popen(command, env=shared | {"RANK": rank}, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    outputs = [process.communicate(timeout=120)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    return outputs


THREADS_AFTER_LEAVING = """
import contextlib, pathlib, sys, torch
from dinocli import distributed

with contextlib.suppress(ValueError), distributed.joined(torch.device("cpu")):
    import torch.distributed.nn  # as torch's optimisers do
    distributed.all_reduce(torch.ones(1))
    if sys.argv[1] == "refused" and distributed.is_main():
        raise ValueError
print(*(each.read_text() for each in pathlib.Path("/proc/self/task").glob("*/comm")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists its threads in /proc")
@pytest.mark.parametrize("end", ["finished", "refused"])
def test_no_thread_of_gloo_is_left_to_abort_a_rank(tmp_path, end):
    for threads in on_two_ranks(tmp_path, THREADS_AFTER_LEAVING, end):
        assert threads.split() and "gloo" not in threads


ONE_STEP = """
import json, sys, torch
from dinocli import distributed
from dinocli.training.folder import RunFolder
from dinocli.training.learner import Learner
from dinocli.training.listeners import Listener
from dinocli.training.loop import Loop
from dinocli.training.verdict import Progress
from pathlib import Path
from tests.helpers import make_plan

events = []

def noting(name, function):
    return lambda *arguments, **options: (events.append(name), function(*arguments, **options))[1]

class Steps(Listener):
    def stepped(self, row, seconds_left):
        events.append("stepped")

distributed._BUCKET_ELEMENTS = 5000
distributed.start_sum = noting("sent", distributed.start_sum)
torch.distributed.all_gather_object = noting("pickled", torch.distributed.all_gather_object)
with distributed.joined(torch.device("cpu")):
    # Checkpointing keeps the blocks on autograd, as on a card.
    settings = "train={activation_checkpointing: true, eval_every: 6, checkpoint_every: 6}"
    learner = Learner(make_plan(sys.argv[1], settings))
    learner.student.backbone.cls_token.register_hook(lambda _: events.append("reached the embeddings"))
    Loop(learner, Progress(), RunFolder(Path("run")), [Steps()], 0).run()
print(json.dumps(events))
"""


def test_a_step_pickles_nothing_and_sends_gradients_during_its_backward_pass(tmp_path, images):
    for output in on_two_ranks(tmp_path, ONE_STEP, images):
        steps = " ".join(json.loads(output)).split("stepped")[1:-1]
        assert len(steps) == 5 and not any("pickled" in step for step in steps)
        for step in steps:
            first_view, last_view, rest = step.split("reached the embeddings")
            assert "sent" not in first_view and last_view.count("sent") > 3 and "sent" in rest
