"""Embedding from files, in turns with `transformers` running released ViT-S at 224 px, on the CPU.

Each MODEL, and the released one, runs at the default precision and in int8.

Usage, from the project's root: python -m benchmarks.embedding IMAGES [MODEL]...
"""

import sys
from functools import partial

import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

import dinocli
from benchmarks.tools import alternate
from dinocli import DEFAULT_MODEL
from dinocli.data.finding import find_images
from dinocli.embedding.embedder import Embedder, FeatureSpec
from dinocli.hardware import choose_hardware, cpu_has_bf16
from dinocli.launching import keep_freed_memory
from dinocli.options import DecodeOptions

FLOPS_A_TURN, TURNS, SIDE = 2e11, 11, 2048


@torch.no_grad()
def by_transformers(model, processor, paths):
    for first in range(0, len(paths), 8):
        inputs = processor(images=list(map(Image.open, paths[first : first + 8])), return_tensors="pt")
        model(**inputs.to(model.dtype))


def main(folder, *names):
    paths, usual = list(find_images([folder]).paths()), choose_hardware("cpu")
    processor, work, counts, flops = AutoImageProcessor.from_pretrained(DEFAULT_MODEL), {}, {}, {}
    for precision, dtype in [("fp32", torch.float32), *[("bf16", torch.bfloat16)] * cpu_has_bf16()]:
        key, theirs = f"transformers in {precision}", AutoModel.from_pretrained(DEFAULT_MODEL, dtype=dtype)
        work[key], counts[key] = partial(by_transformers, theirs, processor, paths[:16]), len(paths[:16])
    baselines = list(work)
    for name in (DEFAULT_MODEL, *names):
        model = dinocli.load_model(name)
        each = model.arch.forward_flops(model.size)
        images = find_images(paths[: max(16, int(FLOPS_A_TURN / each))])
        for hardware in (usual, *[choose_hardware("cpu", "int8")] * hasattr(model.arch, "heads")):
            key = f"{name} in {hardware.precision}"
            stream = Embedder(model, FeatureSpec(), hardware, DecodeOptions()).stream
            work[key], counts[key] = (
                partial(lambda stream, images: list(stream(images)), stream, images),
                len(images),
            )
            flops[key] = each * (hardware is usual)
    square = torch.randn(SIDE, SIDE).to(usual.dtype)
    seconds = alternate(work | {"products": lambda: square @ square}, TURNS)
    speeds = {key: counts[key] / seconds[key] for key in work}
    for key, speed in speeds.items():
        ratios = [f"{speed / speeds[other]:.2f}× {other}" for other in baselines if other != key]
        share = speed * flops.get(key, 0) * seconds["products"] / (2 * SIDE**3)
        ratios += [f"{share:.0%} of the rate of large products"] if share else []
        print(f"{key}: {'; '.join([f'{speed:.1f} images/s', *ratios])}")


if __name__ == "__main__":
    keep_freed_memory()  # as the commands do
    main(*sys.argv[1:])
