"""A saved predictor on the line: how often its ONNX graphs decide as the command does, and a stream's speed.

Usage, from the project's root: python -m benchmarks.deploying agreement|speed PREDICTOR IMAGES...
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

import dinocli
from benchmarks.tools import alternate, run_measured
from dinocli.api.answering import task_of
from dinocli.data.finding import find_images

DINO, EXAMPLE = [sys.executable, "-m", "dinocli"], Path(__file__).parent.parent / "examples/onnx_predictor.py"
FRAMES, ROUNDS = 20, 3


def decisions(command):
    rows = map(json.loads, run_measured(command)[0].splitlines())
    return [row["label"] if "label" in row else row["anomalous"] for row in rows]


def agreement(predictor, name, paths, work):
    typical = work / "typical.txt"
    typical.write_text("\n".join(paths[:: max(len(paths) // 16, 1)]))
    ours = {
        precision: decisions([*DINO, name, *paths, "-m", predictor, "--precision", precision, "-q"])
        for precision in ("fp32", "auto")
    }
    for kind, options in {
        "fp32": {"check_on": typical},
        "int8": {"int8": True, "calibrate": typical},
    }.items():
        dinocli.export(predictor, "onnx", graph := work / f"{kind}.onnx", **options)
        theirs = decisions([sys.executable, EXAMPLE, graph, *paths])
        for precision, found in ours.items():
            share = fmean(one == other for one, other in zip(found, theirs, strict=True))
            print(
                f"ONNX in {kind} and --precision {precision} agree on {share:.1%} of {len(paths)}", flush=True
            )


def speed(predictor, name, paths, work):
    def batch():
        with subprocess.Popen(
            [*DINO, name, *paths[: 5 * FRAMES], "-m", predictor, "-q"], stdout=subprocess.PIPE
        ) as process:
            arrivals = [time.perf_counter() for _ in process.stdout]
        return (arrivals[-1] - arrivals[FRAMES - 1]) / (len(arrivals) - FRAMES)  # after the first batches

    def stream():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*DINO, name, "-", "-m", predictor, "-q"], **pipes) as process:
            arrivals = []
            for path in paths[: 3 * FRAMES]:
                print(path, file=process.stdin, flush=True)
                process.stdout.readline()
                arrivals.append(time.perf_counter())
        return (arrivals[-1] - arrivals[FRAMES - 1]) / (len(arrivals) - FRAMES)

    together, alone = map(median, zip(*((batch(), stream()) for _ in range(ROUNDS)), strict=True))
    print(
        f"A frame takes {1000 * alone:.0f} ms in a stream, {alone / together:.2f} times its share of a batch"
    )
    commands = {name: [name, "-m", predictor], "embed": ["embed", "-m", dinocli.DEFAULT_MODEL]}
    starts = alternate(
        {
            key: lambda words=words: run_measured([*DINO, *words, paths[0], "-q"])
            for key, words in commands.items()
        },
        ROUNDS,
    )
    print(
        f"One image takes {starts[name]:.1f} s from the start, {starts[name] / starts['embed']:.2f} times "
        "as long as embed"
    )


if __name__ == "__main__":
    what, predictor, *sources = sys.argv[1:]
    paths = [str(Path(path).absolute()) for path in find_images(sources, for_labels=False).paths()]
    with tempfile.TemporaryDirectory() as folder:
        name = task_of(dinocli.load_model(predictor)).command
        {"agreement": agreement, "speed": speed}[what](predictor, name, paths, Path(folder))
