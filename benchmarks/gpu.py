"""The rate of every method and of `embed` on one card, loading included, in under eight minutes.

It needs no network: the weights are random, and without IMAGE_FOLDER so are the photos. lightly-train runs
beside DINOv2's step if it is installed here, or for --peer-python. With no card, all is tiny.

Usage, from the project's root: python -m benchmarks.gpu [IMAGE_FOLDER] [--only NAME...]
"""

import argparse
import gc
import os
import shutil
import sys
import tempfile
import time
import traceback
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
import torch
from PIL import Image

from benchmarks.training import run_peer
from dinocli.data import decoded
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.finding import find_images
from dinocli.data.preprocessing import Preprocessing, resized_batches
from dinocli.embedding.embedder import NOT_FINITE, Embedder, FeatureSpec
from dinocli.hardware import choose_hardware, marker
from dinocli.model.vit.transformer import Architecture
from dinocli.options import DecodeOptions
from dinocli.training.learner import Learner
from dinocli.training.passes import ImagePasses
from dinocli.training.planner import Inputs, fresh_planner
from dinocli.training.recipe.recipe_files import load_recipe
from dinocli.weights.model import Model
from dinocli.weights.native import save_weights
from tests.helpers import scene

# A case is begun only while so much of the time is left, since compiling one takes about a minute.
MOST_SECONDS, SECONDS_FOR_A_CASE = 480, 90
DINOV2_BATCH = 128
DINOV2 = ["head.prototypes=65536", f"train.batch_size={DINOV2_BATCH}"]
TINY_DINOV2 = [
    "model={width: 32, depth: 2, heads: 2}",
    "crops.global.size=28",
    "head={width: 32, prototypes: 64}",
]
# Each recipe's settings on a card, and those that make it tiny.
RECIPES = {
    "refine": (["crops.global.size=224", "refine.small_size=112"], []),
    "dinov2-vits14": (DINOV2, TINY_DINOV2),
    "dinov2-vitb14": (DINOV2, TINY_DINOV2),
    "scratch": (["model={width: 192, depth: 4}", "crops.global.size=32"], ["model={width: 32, depth: 2}"]),
    "distill": (["crops.global.size=84", "model.depth=8"], []),
}


class Bench:
    def __init__(self, hardware, photos, folder):
        self.hardware = hardware
        self.is_tiny = hardware.device.type != "cuda"
        self.seconds = 0.1 if self.is_tiny else 4  # for each measurement
        self.folder = folder
        self.images = find_images([str(self._photos(photos, 32 if self.is_tiny else 2048))])
        arch = Architecture(32, 2, 2, 14, 2) if self.is_tiny else Architecture(384, 12, 6, 14, 37)
        self.model = Model(arch.build(), Preprocessing(28 if self.is_tiny else 224, fit="squash"))
        self.weights = folder / "model.safetensors"
        save_weights(self.model, self.weights)
        self.matrix_rate = self._matrix_rate()
        self.rates = {}

    def _photos(self, given, count):
        """A few files under many names, each of which is decoded on its own."""
        (folder := self.folder / "photos").mkdir()
        if given:
            paths = map(Path, islice(find_images([given]).paths(), 64))
            sources = [
                Path(shutil.copy(path, self.folder / f"{at}{path.suffix}")) for at, path in enumerate(paths)
            ]
        else:
            sources = [self.folder / f"{seed}.jpg" for seed in range(16)]
            for seed, path in enumerate(sources):
                Image.fromarray(scene(seed, *((50, 38) if self.is_tiny else (500, 375)))).save(
                    path, quality=85
                )
        for number in range(count):
            source = sources[number % len(sources)]
            os.link(source, folder / f"{number:04}{source.suffix}")
        return folder

    def _wait(self):
        marker(self.hardware.device)()

    def per_second(self, work, rounds_of=1):
        """How often `work` is done in a second, with the card's queue waited for at both ends."""
        self._wait()
        start = time.perf_counter()
        done = 0
        while time.perf_counter() - start < self.seconds:
            for _ in range(rounds_of):
                work()
            done += rounds_of
        self._wait()
        return done / (time.perf_counter() - start)

    def _matrix_rate(self):
        """FLOP/s of large products of random numbers, held for long enough that the card's clock settles."""
        side = 256 if self.is_tiny else 8192
        a, b = torch.randn(2, side, side, device=self.hardware.device, dtype=self.hardware.dtype)
        return 2 * side**3 * self.per_second(lambda: (a @ b, self._wait()))

    def train(self, recipe, stays_on_the_card=True):
        start = {"refine": [f"model.init={self.weights}"], "distill": [f"distill.teacher={self.weights}"]}
        length = "train={steps: 1000, batch_size: 16}" if self.is_tiny else "train.minutes=10"
        requested = load_recipe(recipe, [*start.get(recipe, ()), length, *RECIPES[recipe][self.is_tiny]])
        began = time.perf_counter()
        plan = fresh_planner(requested, Inputs(self.hardware, DecodeOptions(), self.images)).plan()
        with mock.patch.object(
            decoded, "SHARE_OF_A_CARD", decoded.SHARE_OF_A_CARD if stays_on_the_card else 0
        ):
            passes = ImagePasses(
                learner := Learner(plan), BadFiles(len(plan.decoded.images), plan.decoding), lambda *_: None
            )
        learner.teacher.prepare(passes)
        with closing(plan.training_batches()) as batches:

            def step():
                return learner.start_step(next(batches))

            # Every shape is compiled and captured, and every image decoded.
            for _ in range(max(4 if self.is_tiny else 40, len(plan.used_images) // plan.batches.size)):
                step()
            self._wait()
            warming = time.perf_counter() - began
            steps = self.per_second(step, rounds_of=8)
            assert step().read()["finite"] or self.hardware.precision == "fp16"
        self.rates.setdefault(recipe, rate := steps * plan.batches.size)
        how = [name for name in ("graphed", "compiled") if getattr(learner.execution, name)]
        return (
            f"{rate:,.0f} images/s at batch {plan.batches.size}, "
            f"{steps * plan.workload.step_flops() / self.matrix_rate:.0%} of the device's rate; "
            f"{' and '.join(how) or 'plain'}; {self.hardware.memory_in_use() / 1e9:.1f} GB; "
            f"{warming:.0f} s to plan, compile and warm up"
        )

    def embed(self, compiled):
        embedder = Embedder(self.model, FeatureSpec(), self.hardware, DecodeOptions())
        if compiled:
            embedder.ready.backbone.compile_for_inference()
        images = self.images.take(np.arange(64 if self.is_tiny else 20_000) % len(self.images))
        size = min(embedder.batch_size, len(images) // 4)

        def loaded():
            return resized_batches(
                images, embedder.resizer, embedder.decoding, size, BadFiles(len(images), embedder.decoding)
            )

        def rate_of(batches):
            """From the first batch on, so that starting the workers does not count."""
            next(batches)
            start = time.perf_counter()
            return sum(len(rows) for rows, _ in batches) / (time.perf_counter() - start)

        with closing(loaded()) as batches:
            rows, pixels = next(batches)
            resident = [(rows, pixels.to(self.hardware.device, copy=True))] * (len(images) // size)
        model = rate_of(embedder.embed_batches(resident, images, NOT_FINITE))
        decoding = rate_of(loaded())
        both = rate_of(embedder.embed_batches(loaded(), images, NOT_FINITE))
        share = both * self.model.arch.forward_flops(self.model.size) / self.matrix_rate
        return (
            f"{both:,.0f} images/s, {both / min(model, decoding):.0%} of the slower of decoding alone "
            f"({decoding:,.0f}) and the model alone ({model:,.0f}); "
            f"{share:.0%} of the device's rate"
        )

    def peer(self, python):
        batch, steps = (2, 2) if self.is_tiny else (DINOV2_BATCH, 24)
        precision = "bf16-mixed" if self.hardware.precision == "bf16" else "default"
        where = self.folder / "photos", self.folder / "peer"
        seconds, _ = run_peer(python, *where, precision, steps, batch, "cpu" if self.is_tiny else "gpu")
        rate = batch / median(seconds[len(seconds) // 2 :])
        ours = None if self.is_tiny else self.rates.get("dinov2-vits14")
        return f"{rate:,.1f} images/s at batch {batch}" + (
            f"; dino is {ours / rate:.2f}× as fast" if ours else ""
        )


def main():
    began = time.monotonic()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("images", nargs="?")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*RECIPES, "embed", "from-main-memory", "embed-compiled", "lightly-train"],
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--peer-python", default=find_spec("lightly_train") and sys.executable)
    arguments = parser.parse_args()
    hardware = choose_hardware(arguments.device)
    has_failed = False
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(hardware, arguments.images, Path(folder))
        rate = f"{bench.matrix_rate / 1e12:.3g} TFLOP/s in {hardware.precision}"
        print(f"{hardware.name}, torch {torch.__version__}: {rate}", flush=True)
        cases = {"embed": partial(bench.embed, False)} | {
            name: partial(bench.train, name) for name in RECIPES
        }
        if arguments.peer_python:
            cases["lightly-train"] = partial(bench.peer, arguments.peer_python)
        if not bench.is_tiny:
            cases["from-main-memory"] = partial(bench.train, "dinov2-vits14", stays_on_the_card=False)
            cases["embed-compiled"] = partial(bench.embed, True)
        for name in arguments.only or cases:
            if name not in cases:
                result = "cannot be run here"
            elif time.monotonic() - began > MOST_SECONDS - SECONDS_FOR_A_CASE:
                result = f"not run, for lack of time. Give --only {name}."
            else:
                try:
                    result = cases[name]()
                except Exception:  # the other cases still tell something
                    result = f"failed\n{traceback.format_exc()}"
                    has_failed = True
            print(f"{name}: {result}", flush=True)
            gc.collect()
            if not bench.is_tiny:
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
