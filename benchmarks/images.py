"""Loading, large JPEGs and start-up, each against its baseline, in turns, on the CPU.

Usage, from the project's root: python -m benchmarks.images FOLDER_OF_PHOTOS [crops|host|large|jpeg|help]...
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as T

import dinocli
from benchmarks.tools import alternate
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.finding import find_images
from dinocli.data.preprocessing import resized_batches
from dinocli.embedding.embedder import Embedder, FeatureSpec
from dinocli.hardware import choose_hardware
from dinocli.launching import keep_freed_memory
from dinocli.options import DecodeOptions
from dinocli.training.augment import Augmenter
from dinocli.training.folder import RunFolder
from dinocli.training.graphs import Figures
from dinocli.training.learner import Learner
from dinocli.training.listeners import Listener, MetricsFile
from dinocli.training.loop import Loop
from dinocli.training.verdict import Progress
from tests.helpers import make_plan

MODEL = "facebook/dinov2-small"


def torchvision_crop(size, scale, blur, solarize):
    return T.Compose(
        [
            T.RandomResizedCrop(size, scale, interpolation=T.InterpolationMode.BICUBIC),
            T.RandomHorizontalFlip(),
            T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            T.RandomGrayscale(0.2),
            T.RandomApply([T.GaussianBlur(9, (0.1, 2))], blur),
            T.RandomSolarize(128, solarize),
            T.ToTensor(),
            T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )


def crops(folder, paths):
    plan = make_plan(folder, f"train.batch_size={len(paths)}", recipe="dinov2-vits14")
    batches = plan.training_batches()
    augment = Augmenter(plan.preprocessing, plan.execution)

    def ours():
        batch = next(batches)
        for name, view in batch.views.items():
            for first in range(0, len(batch), 4):
                augment(batch.pixels, view.spec, batch.crops(name, slice(first, first + 4)))

    transforms = [torchvision_crop(224, (0.32, 1), 1, 0), torchvision_crop(224, (0.32, 1), 0.1, 0.2)]
    transforms += [torchvision_crop(98, (0.05, 0.32), 0.5, 0)] * 8

    def theirs():
        for image in (Image.open(path).convert("RGB") for path in paths):
            for crop in transforms:
                crop(image)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    seconds = alternate({"ours": ours, "theirs": theirs}, 4)
    torch.set_num_threads(threads)
    print(
        f"DINOv2's ten crops on one core, after the first pass: {len(paths) / seconds['ours']:.0f} images/s, "
        f"{seconds['theirs'] / seconds['ours']:.1f}× torchvision's {len(paths) / seconds['theirs']:.0f}"
    )


def host(folder, paths):
    """The loop's own step, with the learner's cut short once its inputs are packed."""
    plan = make_plan(folder, "train.steps=20000", "refine.small_size=112", recipe="refine")
    plan = replace(plan, cadence=replace(plan.cadence, evaluate=10**9, checkpoint=10**9))
    learner = Learner(plan)
    figures = Figures(("loss", "finite", "loss_scale"), torch.ones(3))
    learner._replayed = lambda kind, batch: (learner.inputs(batch), figures)[1]
    learner.teacher.prepare = lambda _: None
    ends = []

    class Clock(Listener):
        def stepped(self, row, seconds_left):
            ends.append(time.perf_counter())
            if len(ends) == 3000:
                raise StopIteration

    with tempfile.TemporaryDirectory() as run, suppress(StopIteration):
        progress = Progress(step=1)  # past the first evaluation
        listeners = [MetricsFile(Path(run, "metrics.jsonl"), False), Clock()]
        Loop(learner, progress, RunFolder(Path(run)), listeners, time.monotonic()).run()
    print(f"The host's work for a step of refine: {np.diff(ends[1000:]).mean() * 1000:.2f} ms")


def write_large(paths, folder):
    """Enlarged to 12 megapixels, with a sensor's grain, so that each file is as large as a camera's."""
    rng = np.random.default_rng(0)
    for index, path in enumerate(paths):
        pixels = np.array(Image.open(path).convert("RGB").resize((4000, 3000)))
        pixels = pixels + 3 * rng.standard_normal((3000, 4000, 1), np.float32)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(f"{folder}/{index}.jpg", quality=90)


def large_against_small(folder, paths):
    with tempfile.TemporaryDirectory() as large, tempfile.TemporaryDirectory() as small:
        write_large(paths[:32], large)
        for index, path in enumerate(paths[:32]):
            Image.open(path).convert("RGB").resize((64, 48)).save(f"{small}/{index}.jpg")

        def eight_steps_on(images):
            plan = make_plan(
                images,
                "train.steps=400",
                "refine.small_size=112",
                "crops.quarter_turns=true",
                recipe="refine",
            )
            learner = Learner(plan)
            batches = plan.training_batches()
            return lambda: [learner.step(next(batches)) for _ in range(8)]

        seconds = alternate({"large": eight_steps_on(large), "small": eight_steps_on(small)}, 5)
    print(f"A step of refine on 12 megapixels takes {seconds['large'] / seconds['small']:.2f}× one on 64 px")


def jpeg(folder, paths):
    with tempfile.TemporaryDirectory() as large:
        write_large(paths[:8], large)
        model, images = dinocli.load_model(MODEL), find_images([large])
        frame = Embedder(model, FeatureSpec(), choose_hardware("cpu"), DecodeOptions()).frame

        def load(full):
            decoding = DecodeOptions(0, full_decode=full)
            return list(resized_batches(images, frame, decoding, 8, BadFiles(8, decoding)))

        torch.set_num_threads(1)
        seconds = alternate({full: lambda full=full: load(full) for full in (False, True)}, 3)
        reduced, whole = (
            dinocli.embed(large, model, l2=True, precision="fp32", full_decode=full).embeddings
            for full in (False, True)
        )
        size = np.mean([path.stat().st_size for path in Path(large).iterdir()])
    print(
        f"12-megapixel JPEGs of {size / 1e6:.1f} MB: reduced decoding loads "
        f"{seconds[True] / seconds[False]:.1f}× as fast; lowest cosine "
        f"{(reduced * whole).sum(1).min():.4f}"
    )


def show_help(folder, paths):
    command = [sys.executable, "-m", "dinocli", "--help"]
    print(
        "dino --help: "
        f"{alternate({'': lambda: subprocess.run(command, capture_output=True, check=True)}, 9)['']:.2f} s"
    )


if __name__ == "__main__":
    keep_freed_memory()  # as the commands do
    parts = {"crops": crops, "host": host, "large": large_against_small, "help": show_help, "jpeg": jpeg}
    for name in sys.argv[2:] or parts:
        parts[name](sys.argv[1], list(find_images([sys.argv[1]]).paths())[:64])
