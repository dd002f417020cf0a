"""Starting, stopping and comparing tiny runs."""

import logging
import os
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch
from PIL import Image, ImageFile

import dinocli
from dinocli.options import DecodeOptions
from dinocli.training.listeners import Listener, read_metrics
from dinocli.training.recipe.recipe_files import load_recipe
from dinocli.training.run import Run
from tests.helpers import DINO, TINY

LONG = [
    "train.steps=30",
    "train.checkpoint_every=3",
    "train.eval_every=10",
    "train.precision=auto",
    "head.width=32",
]


TIMINGS = ("images_per_second", "data_wait", "seconds")


def arguments_for(images, overrides=LONG):
    return [
        "train",
        TINY,
        "--data",
        images,
        "--eval-data",
        images,
        *(word for text in overrides for word in ("--set", text)),
    ]


def outcome(run):
    rows = [
        {key: value for key, value in row.items() if key not in TIMINGS}
        for row in read_metrics(Path(run) / "metrics.jsonl")
    ]
    return Path(run, "last.safetensors").read_bytes(), Path(run, "best.safetensors").read_bytes(), rows


class Crash(Listener, Exception):
    def __init__(self, step):
        self.step = step

    def stepped(self, row, seconds_left):
        if row["step"] == self.step:
            raise self


def start(images, overrides=LONG, folder="runs/tiny"):
    return Run(
        load_recipe(TINY, overrides, {"data.train": str(images), "data.eval": str(images)}),
        Path(folder),
        decoding=DecodeOptions(0),
    )


def crash_at(step, images, overrides=LONG):
    with pytest.raises(Crash):
        start(images, overrides).train([Crash(step)])


def launch(images, until_step, *more, overrides=LONG):
    """With workers, no image is kept. They then decode at every visit, and last as long as the run."""
    environment = dict(os.environ)
    if "--workers" in more:
        Path("sitecustomize.py").write_text("import dinocli.data.decoded as it; it.SHARE_OF_MAIN_MEMORY = 0")
        environment["PYTHONPATH"] = os.getcwd()
    command = [*DINO, *map(str, arguments_for(images, overrides)), *more]
    process = subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
        env=environment,
    )
    while not any(row["step"] >= until_step for row in read_metrics(Path("runs/tiny/metrics.jsonl"))):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    return process


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def adapt(images, weights, **overrides):
    settings = {
        "model.init": weights,
        "crops.global.size": 16,
        "head": {"width": 32, "prototypes": 32},
        "train.steps": 8,
        "train.threads": 1,
    }
    return dinocli.train("adapt", images, eval_data=images, overrides=settings | overrides)


def process_settings():
    return (
        Image.MAX_IMAGE_PIXELS,
        ImageFile.LOAD_TRUNCATED_IMAGES,
        "HEIF" in Image.OPEN,
        logging.getLogger("tifffile").isEnabledFor(logging.WARNING),
        torch.get_num_threads(),
        torch._dynamo.config.suppress_errors,
        torch._dynamo.config.recompile_limit,
    )
