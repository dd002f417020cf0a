"""Tiny runs of distill."""

from pathlib import Path

from dinocli.options import DecodeOptions
from dinocli.training.recipe.recipe_files import load_recipe
from dinocli.training.run import Run
from tests.helpers import make_plan

SETTINGS = ["train={steps: 12, batch_size: 8, threads: 1, precision: fp32, checkpoint_every: 4}"]


def start(images, teacher, folder="run", *more, labels=True):
    sources = {"data.train": str(images), "distill.teacher": str(teacher)}
    sources |= {"data.eval": str(images)} if labels else {}
    return Run(load_recipe("distill", [*SETTINGS, *more], sources), Path(folder), "cpu", DecodeOptions(0))


def planned(images, teacher, *more):
    return make_plan(images, *SETTINGS, f"distill.teacher={teacher}", *more, recipe="distill")
