"""A CPU training step of `dino train` against lightly-train's, in turns, loading included.

ViT-S/14 from scratch, batch 16, crops 2 × 224 + 8 × 98, 65,536 prototypes, stochastic depth 0.1.

Usage, from the project's root:
    python3 -m venv /tmp/peer && /tmp/peer/bin/pip install lightly-train==0.18.0
    python -m benchmarks.training IMAGE_FOLDER --peer-python /tmp/peer/bin/python
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.tools import run_measured
from dinocli.hardware import cpu_has_bf16

STEPS = 4  # the first is not counted


def run_ours(images, folder):
    settings = [
        "train.batch_size=16",
        "head.prototypes=65536",
        f"train.steps={STEPS}",
        f"train.checkpoint_every={STEPS}",
    ]
    options = ["--data", images, "--out", folder, "--overwrite", "--device", "cpu", "--quiet"]
    options += [word for setting in settings for word in ("--set", setting)]
    _, peak = run_measured([sys.executable, "-m", "dinocli", "train", "dinov2-vits14", *options])
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [16 / row["images_per_second"] for row in rows if "loss" in row][1:], peak


def run_peer(python, images, folder, precision, steps=STEPS, batch=16, accelerator="cpu"):
    offline = os.environ | {"LIGHTLY_TRAIN_EVENTS_DISABLED": "1", "NO_ALBUMENTATIONS_UPDATE": "1"}
    command = [
        python,
        Path(__file__).with_name("peer_driver.py"),
        images,
        folder,
        precision,
        steps,
        batch,
        accelerator,
    ]
    output, peak = run_measured(command, env=offline, stderr=subprocess.STDOUT)
    ends = json.loads(next(line for line in reversed(output.splitlines()) if line.startswith("[")))
    return [after - before for before, after in pairwise(ends)], peak


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("images")
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    seconds, peaks = defaultdict(list), defaultdict(int)
    with tempfile.TemporaryDirectory() as folder:
        peer = arguments.peer_python, arguments.images, f"{folder}/peer"
        contestants = {
            "lightly-train, bf16-mixed": lambda: run_peer(*peer, "bf16-mixed"),
            "dino": lambda: run_ours(arguments.images, f"{folder}/ours"),
            "lightly-train, default": lambda: run_peer(*peer, "default"),
        }
        if not cpu_has_bf16():  # emulated bf16 is many times slower than fp32, so nobody would use it
            del contestants["lightly-train, bf16-mixed"]
        for _ in range(arguments.rounds):
            for name, run in contestants.items():
                times, peak = run()
                seconds[name] += times
                peaks[name] = max(peaks[name], peak)
                print(f"{name}: {', '.join(f'{time:.1f}' for time in times)} s", file=sys.stderr, flush=True)
        precision = json.loads(Path(folder, "ours/dino-run.json").read_text())["resolved"]["train.precision"]
    print(
        f"dino ran in {precision}. Memory is the peak of the largest process, so it leaves out data workers."
    )
    for name, times in seconds.items():
        print(
            f"{name}: {median(times):.1f} s a step ({min(times):.1f} to {max(times):.1f}), "
            f"{peaks[name] / 1e9:.2f} GB; "
            f"dino is {median(times) / median(seconds['dino']):.2f}× as fast in "
            f"{peaks['dino'] / peaks[name]:.0%} of the memory"
        )


if __name__ == "__main__":
    main()
