"""k-NN against seconds, for a recipe and a set of overrides.

Each SET has train/CLASS/ and test/CLASS/. Each length is a run of its own, since the schedules end with it.
Scores stay in --out, so the command can be stopped and given again.

Usage, from the project's root:
    python -m benchmarks.time_to_quality SET... --out FOLDER [--recipe scratch] [--set KEY=VALUE]...
"""

import argparse
import csv
import json
import random
import tempfile
from pathlib import Path
from statistics import fmean
from urllib.parse import quote

from benchmarks.refining import dino


def write_sample(images, most, table):
    with table.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "split"])
        for split in ("train", "test"):
            paths = sorted(images.resolve().glob(f"{split}/*/*.*"))
            sample = random.Random(0).sample(paths, min(most, len(paths)))
            writer.writerows([path, path.parent.name, split] for path in sample)
    return table


def measure(images, minutes, seed, arguments):
    """k-NN top-1, seconds and steps."""
    settings = [*arguments.set, f"train.minutes={minutes:g}", f"train.seed={seed}"]
    name = " ".join([images.name, Path(arguments.recipe).stem, *settings, str(arguments.most)])
    kept = arguments.out / f"{quote(name, safe=' =')}.json"
    if not kept.exists():
        with tempfile.TemporaryDirectory() as folder:
            run = Path(folder, "run")
            options = [word for each in (*settings, "data.eval=null") for word in ("--set", each)]
            summary = json.loads(
                dino("train", arguments.recipe, "--data", images / "train", "-o", run, *options, "--json")
            )
            scored = write_sample(images, arguments.most, Path(folder, "t.csv")) if arguments.most else images
            result = json.loads(dino("knn-eval", scored, "-m", run, "--json"))["models"][0]["results"][0]
        kept.write_text(json.dumps([result["top1"], summary["seconds"], summary["steps"]]))
    return json.loads(kept.read_text())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--recipe", default="scratch")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--minutes", type=float, nargs="+", default=[1, 3, 10])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--most", type=int, help="Score at most so many references, and as many queries.")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for images in arguments.sets:
        for minutes in arguments.minutes:
            runs = [measure(images, minutes, seed, arguments) for seed in range(arguments.seeds)]
            scores, seconds, steps = zip(*runs, strict=True)
            print(
                f"{images.name}, {' '.join([arguments.recipe, *arguments.set])}: k-NN {fmean(scores):.1f} "
                f"({min(scores):.1f} to {max(scores):.1f}) in {fmean(seconds):.0f} s, "
                f"{fmean(steps):,.0f} steps",
                flush=True,
            )


if __name__ == "__main__":
    main()
