"""The tuned step against its plain twin on one CUDA device, loading included.

Usage, from the project's root: python -m benchmarks.gpu IMAGE_FOLDER
"""

import argparse
import gc
import time
from contextlib import closing
from statistics import median

import numpy as np
import torch

from dinocli.data.finding import find_images
from dinocli.hardware import choose_hardware
from dinocli.options import DecodeOptions
from dinocli.training.batches import prefetch_to_device
from dinocli.training.learner import Learner
from dinocli.training.planner import Inputs, fresh_planner
from dinocli.training.recipe.recipe_files import load_recipe
from tests.plain import PlainLearner

WARM_STEPS, TIMED_STEPS = 4, 12


def matrix_rate(hardware):
    """FLOP/s of large products of random numbers, held for as long as a few steps take."""
    a, b = torch.randn(2, 8192, 8192, device=hardware.device, dtype=hardware.dtype)
    for _ in range(2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(300):
            a @ b
        torch.cuda.synchronize()
    return 300 * 2 * 8192**3 / (time.perf_counter() - start)


def make_plan(folder, recipe, overrides):
    requested = load_recipe(recipe, ["head.prototypes=65536", "train.steps=100000", *overrides])
    images = find_images([folder])
    repeated = images.take(np.arange(max(len(images), requested.train.batch_size)) % len(images))
    return fresh_planner(requested, Inputs(choose_hardware("cuda"), DecodeOptions(), repeated)).plan()


def measure(kind, plan, profile=False):
    """Seconds a step, peak bytes, and seconds spent on the first steps."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    learner, times = kind(plan), []
    with closing(prefetch_to_device(plan.training_batches(), plan.hardware.device)) as batches:
        for _ in range(WARM_STEPS + TIMED_STEPS):
            start = time.perf_counter()
            learner.step(next(batches))
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        if profile:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
                learner.step(next(batches))
            print(
                profiler.key_averages().table("self_cuda_time_total", row_limit=45, max_name_column_width=90)
            )
    return median(times[WARM_STEPS:]), torch.cuda.max_memory_allocated(), sum(times[:WARM_STEPS])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    parser.add_argument("--recipes", nargs="+", default=["dinov2-vits14", "dinov2-vitb14"])
    parser.add_argument("--batch-size", type=int, default=128, help="the plain twin must fit it whole")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    hardware = choose_hardware("cuda")
    rate = matrix_rate(hardware)
    print(f"{hardware.name}, torch {torch.__version__}: {rate / 1e12:.0f} TFLOP/s in {hardware.precision}")
    for recipe in arguments.recipes:
        plan = make_plan(
            arguments.images, recipe, [f"train.batch_size={arguments.batch_size}", *arguments.overrides]
        )
        plain, plain_peak, _ = measure(PlainLearner, plan)
        tuned, peak, warming = measure(Learner, plan, arguments.profile)
        print(
            f"{recipe}, batch {arguments.batch_size}: {arguments.batch_size / tuned:.0f} images/s, "
            f"{plan.workload.step_flops() / tuned / rate:.1%} of the card's rate, "
            f"{peak / 1e9:.1f} GB, "
            f"{plain / tuned:.2f}× the plain twin ({arguments.batch_size / plain:.0f} images/s, "
            f"{plain_peak / 1e9:.1f} GB); "
            f"{warming:.0f} s to compile and warm up",
            flush=True,
        )


if __name__ == "__main__":
    main()
