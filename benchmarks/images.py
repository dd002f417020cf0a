"""Loading, large JPEGs and start-up, each against its baseline, in turns, on the CPU.

Usage, from the project's root: python -m benchmarks.images FOLDER_OF_PHOTOS [workers|jpeg|help]...
"""

import subprocess
import sys
import tempfile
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
from dinocli.data.preprocessing import fitted_batches
from dinocli.embedding.embedder import Embedder, FeatureSpec
from dinocli.hardware import choose_hardware
from dinocli.launching import keep_freed_memory
from dinocli.options import DecodeOptions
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


def workers(folder, paths):
    batches = make_plan(folder, f"train.batch_size={len(paths)}", recipe="dinov2-vits14").training_batches()
    crops = [torchvision_crop(224, (0.32, 1), 1, 0), torchvision_crop(224, (0.32, 1), 0.1, 0.2)]
    crops += [torchvision_crop(98, (0.05, 0.32), 0.5, 0)] * 8

    def theirs():
        for image in (Image.open(path).convert("RGB") for path in paths):
            for crop in crops:
                crop(image)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    seconds = alternate({"ours": lambda: next(batches), "theirs": theirs}, 4)
    torch.set_num_threads(threads)
    print(
        f"A worker: {len(paths) / seconds['ours']:.0f} images/s, {seconds['theirs'] / seconds['ours']:.1f}× "
        f"torchvision's {len(paths) / seconds['theirs']:.0f} (whose share includes colour and blur)"
    )


def jpeg(folder, paths):
    with tempfile.TemporaryDirectory() as large:
        rng = np.random.default_rng(0)
        for index, path in enumerate(paths[:8]):
            # Enlarged, with a sensor's grain, so that the file is as large as a camera's.
            pixels = np.array(Image.open(path).convert("RGB").resize((4000, 3000))) + rng.normal(
                0, 3, (3000, 4000, 1)
            )
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(f"{large}/{index}.jpg", quality=90)
        model, images = dinocli.load_model(MODEL), find_images([large])
        frame = Embedder(model, FeatureSpec(), choose_hardware("cpu"), DecodeOptions()).frame
        plan = make_plan(large, "train.batch_size=8", recipe="dinov2-vits14")
        in_full = make_plan(large, "train.batch_size=8", "data.full_decode=true", recipe="dinov2-vits14")
        streams = [plan.training_batches(), in_full.training_batches()]

        def load(full):
            decoding = replace(plan.decoding, full_decode=full)
            return list(fitted_batches(images, frame, decoding, 8, BadFiles(8, decoding)))

        torch.set_num_threads(1)
        work = {("embedding", full): lambda full=full: load(full) for full in (False, True)}
        seconds = alternate(
            work | {("training", full): lambda full=full: next(streams[full]) for full in (False, True)}, 3
        )
        reduced, whole = (
            dinocli.embed(large, model, l2=True, precision="fp32", full_decode=full).embeddings
            for full in (False, True)
        )
        size = np.mean([path.stat().st_size for path in Path(large).iterdir()])
    ratios = ", ".join(
        f"{seconds[use, True] / seconds[use, False]:.1f}× for {use}" for use in ("embedding", "training")
    )
    print(
        f"12-megapixel JPEGs of {size / 1e6:.1f} MB: loading {ratios}; lowest cosine "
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
    parts = {"workers": workers, "help": show_help, "jpeg": jpeg}
    for name in sys.argv[2:] or parts:
        parts[name](sys.argv[1], list(find_images([sys.argv[1]]).paths())[:64])
