"""Checks too slow for the tests: 20 kills at random moments of each long command, and memory in training.

Usage, from the project's root: python -m benchmarks.endurance [kills|embed|predict|memory]...
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil

from dinocli.training.listeners import read_metrics
from dinocli.weights.native import save_weights
from tests.helpers import DINO, random_model, write_classes
from tests.support.runs import arguments_for, is_running, outcome

KILLS = 20


def start(images, run, workers, settings):
    command = [
        *DINO,
        *map(str, arguments_for(images, settings)),
        "--out",
        run,
        "--workers",
        str(workers),
        "--quiet",
    ]
    return psutil.Popen(command, stdout=subprocess.DEVNULL)


def last_step(run):
    return max((row["step"] for row in read_metrics(run / "metrics.jsonl")), default=-1)


def kills(images, folder):
    # A save after every step, so that many kills land inside one.
    settings, rng = ["train.steps=150", "train.checkpoint_every=1", "train.eval_every=10"], random.Random(0)
    assert start(images, folder / "unbroken", 0, settings).wait() == 0
    run, workers, in_a_save = folder / "killed", [], 0
    for _ in range(KILLS):
        reached, process = last_step(run), start(images, run, rng.randrange(3), settings)
        while last_step(run) <= reached:
            assert process.poll() is None, "the run ended before it could be killed"
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.3))
        workers += process.children()
        process.kill()
        process.wait()
        in_a_save += any(run.rglob(".dino-partial-*"))
    assert start(images, run, 1, settings).wait() == 0
    assert outcome(run) == outcome(folder / "unbroken") and not any(map(is_running, workers))
    print(f"{KILLS} kills, {in_a_save} of them during a save: the same weights and rows, and no worker left")


def kills_of_a_job(name, images, folder):
    save_weights(random_model(), model := folder / "model.safetensors")
    many, rng, outputs = write_classes(folder / name, 4000), random.Random(0), {}
    words = [*DINO, name, many, "-m", model, "--size", 64, "--batch-size", 8, "--precision", "fp32", "-q"]
    words += ["--examples", images] * (name == "predict")
    for suffix in (".npz", ".csv") if name == "embed" else (".csv",):
        for kills, output in ((0, folder / f"{name}-unbroken{suffix}"), (KILLS, folder / f"{name}{suffix}")):
            command = list(map(str, [*words, "-o", output]))
            os.environ["DINO_CACHE"] = f"{output}-cache"  # or the unbroken command would do the other's work
            for kill in range(kills):
                before, process = journalled(folder), subprocess.Popen(command)
                while (
                    kill % 5 and journalled(folder) <= before
                ):  # every fifth comes while it starts or replays
                    assert process.poll() is None, "the command ended before it could be killed"
                    time.sleep(0.005)
                time.sleep(rng.uniform(0, 0.3 if kill % 5 else 3))
                process.kill()
                process.wait()
            subprocess.run(command, check=True)
            outputs[kills] = output.read_bytes()
        assert outputs[KILLS] == outputs[0] and not any(folder.glob(".dino-partial-*"))
        print(f"{KILLS} kills of {name} -o {suffix}: the same bytes, and no partial folder left")


def journalled(folder):
    """When work was last kept."""
    return sum(path.stat().st_mtime_ns for path in folder.glob(".dino-partial-*/*/journal.sqlite"))


def memory(images, folder):
    run, readings = folder / "long", {}
    process = start(images, run, 2, ["train={steps: 2050, batch_size: 8, precision: auto}", "head.width=32"])
    for step in (250, 500, 1000, 1500, 2000):
        while last_step(run) < step:
            assert process.poll() is None
            time.sleep(0.2)
        readings[step] = [each.memory_info().rss for each in (process, *process.children()[:2])]
    process.wait()
    for step, (trainer, *workers) in readings.items():
        print(f"step {step}: trainer {trainer / 1e6:.0f} MB, workers {sum(workers) / 1e6:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        pictures = write_classes(Path(root, "images"), 12)
        parts = {"kills": kills, **{name: partial(kills_of_a_job, name) for name in ("embed", "predict")}}
        parts["memory"] = memory
        for name in sys.argv[1:] or parts:
            parts[name](pictures, Path(root))
