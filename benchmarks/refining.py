"""What `refine` and `adapt` gain in the same minutes, against the released model at its own size.

Each SET is a folder with `images/` to train on and `labelled.csv` to score by. Runs and scores stay in
--out, so the command can be stopped and given again.

Usage, from the project's root: python -m benchmarks.refining SET... --out FOLDER [--minutes 10]
"""

import argparse
import json
import sys
import time
from pathlib import Path
from statistics import fmean

from benchmarks.tools import run_measured
from dinocli import DEFAULT_MODEL

# At 224 px, adapt would take only a few dozen steps on a CPU.
SETTINGS = {"refine": [], "adapt": ["--set", "crops.global.size=112"]}


def dino(*arguments):
    return run_measured([sys.executable, "-m", "dinocli", *arguments, "--quiet"])[0]


def train(recipe, images, run, arguments, *more):
    length = f"train.steps={arguments.steps}" if arguments.steps else f"train.minutes={arguments.minutes}"
    settings = [f"--set={each}" for each in (length, f"train.seed={arguments.seed}", *arguments.set)]
    dino("train", recipe, "--data", images, "-o", run, *settings, *more, "--overwrite")


def measure(name, images, arguments):
    """k-NN, the probe, and the minutes that training took."""
    kept = arguments.out / f"{images.name}-{name}.json"
    if not kept.exists():
        model, start = DEFAULT_MODEL, time.monotonic()
        if name in SETTINGS:
            model = kept.with_suffix("")
            train(name, images / "images", model, arguments, *SETTINGS[name])
        taken, vectors = (time.monotonic() - start) / 60, kept.with_suffix(".npz")
        dino("embed", images / "labelled.csv", "-m", model, "-o", vectors)
        scored = (json.loads(dino(command, vectors, "--json")) for command in ("knn-eval", "linear-eval"))
        kept.write_text(json.dumps([*(each["models"][0]["results"][0]["top1"] for each in scored), taken]))
    return json.loads(kept.read_text())


def parser_for_sets(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--steps", type=int, help="the length of each run, in place of the minutes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for `dino train`")
    return parser


def main():
    parser = parser_for_sets(__doc__)
    parser.add_argument("--recipes", nargs="+", default=["refine"], choices=list(SETTINGS))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    gains = {name: [] for name in arguments.recipes}
    for images in arguments.sets:
        released_knn, released_probe, _ = measure("released", images, arguments)
        print(f"{images.name}, released: k-NN {released_knn:.1f}, probe {released_probe:.1f}", flush=True)
        for name in arguments.recipes:
            knn, probe, taken = measure(name, images, arguments)
            removed = (knn - released_knn) / (100 - released_knn)
            gains[name].append((removed, probe - released_probe))
            print(
                f"{images.name}, {name}: k-NN {knn:.1f}, probe {probe:.1f}; {removed:.0%} of the k-NN errors "
                f"removed, in {taken:.1f} minutes",
                flush=True,
            )
    for name, pairs in gains.items():
        removed, probe = map(fmean, zip(*pairs, strict=True))
        print(f"{name}, on average: {removed:.0%} of the k-NN errors removed, probe {probe:+.1f} points")


if __name__ == "__main__":
    main()
