"""Small images, recipes and models for the tests."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
import torch
from PIL import Image

from dinocli.data.finding import find_training_images
from dinocli.data.preprocessing import Preprocessing
from dinocli.hardware import choose_hardware
from dinocli.model.vit.transformer import Architecture
from dinocli.options import DecodeOptions
from dinocli.training.planner import Inputs, fresh_planner
from dinocli.training.recipe.recipe_files import load_recipe
from dinocli.weights.model import Model

ROOT = Path(__file__).parents[1]
TINY = str(ROOT / "tests" / "tiny.yaml")
DINO = [sys.executable, "-m", "dinocli"]
COLOURS = {"red": (200, 70, 70), "green": (70, 200, 70), "blue": (70, 70, 200)}


def picture(seed, size=(24, 20), colour=(128, 128, 128)):
    """Smooth blobs round one colour."""
    blobs = np.random.default_rng(seed).normal(colour, 50, (5, 5, 3)).clip(0, 255).astype(np.uint8)
    return Image.fromarray(blobs).resize(size, Image.Resampling.BICUBIC)


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def write_classes(folder, each, seed=0):
    for number, (name, colour) in enumerate(COLOURS.items()):
        for index in range(each):
            save(picture([seed, number, index], colour=colour), folder / name / f"{index:02}.png")
    return folder


def make_plan(images, *overrides, recipe=TINY, device="cpu", workers=0):
    requested = load_recipe(recipe, overrides)
    hardware = choose_hardware(device, requested.train.precision)
    planner = fresh_planner(
        requested, Inputs(hardware, DecodeOptions(workers), find_training_images([str(images)]))
    )
    return planner.plan()


def random_model(seed=0, preprocessing=None, **changes):
    """Every parameter differs from its starting value, so that a misplaced one shows."""
    torch.manual_seed(seed)
    backbone = Architecture(
        **{"width": 32, "depth": 2, "heads": 2, "patch_size": 4, "grid": 4} | changes
    ).build()
    with torch.no_grad():
        for parameter in backbone.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return Model(backbone, preprocessing or Preprocessing(size=16, fit="squash"), step=7).eval()


def assert_all_close(ours, theirs, atol, rtol=0.0):
    torch.testing.assert_close(dict(ours), dict(theirs), atol=atol, rtol=rtol, check_device=False)


def part_of(learner, prefix):
    """The tensors of a learner's state under a prefix, by the rest of their names."""
    return {
        name.removeprefix(prefix): each for name, each in learner.state().items() if name.startswith(prefix)
    }


def gradients_of(network):
    return {
        name: torch.zeros_like(p) if p.grad is None else p.grad.clone()
        for name, p in network.named_parameters()
    }


def run_dino(*arguments, **options):
    """The real command, in a process of its own."""
    return subprocess.run(
        [*DINO, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options
    )


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def scene(seed, width, height):
    """Blobs with grain, so that no two boxes are alike."""
    grain = np.random.default_rng(seed).integers(-20, 20, (height, width, 3))
    return (np.asarray(picture(seed, (width, height))) + grain).clip(0, 255).astype(np.uint8)


RAMP = (np.arange(400).reshape(20, 20) * 10).astype(np.uint16)


def dicom(path, values=RAMP, kind="MONOCHROME2", change=None, **fields):
    file = pydicom.Dataset()
    file.SOPClassUID, file.SOPInstanceUID = pydicom.uid.CTImageStorage, "1.2.3"
    file.file_meta = pydicom.dataset.FileMetaDataset()
    file.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    if values is not None:
        file.set_pixel_data(values, kind, 8 * values.itemsize)
    file.update(fields)
    if change:
        change(file)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return file


# GeoTIFF tags: pixels of 10 m in UTM zone 33 north, from 500,000 east and 4,000,000 north.
ON_A_MAP = [
    (33550, "d", 3, (10, 10, 0), True),
    (33922, "d", 6, (0, 0, 0, 500_000, 4_000_000, 0), True),
    (34735, "H", 16, (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, 32633), True),
]
