"""Images with a number or with tags, and their tables."""

from pathlib import Path

import numpy as np

from tests.helpers import picture, save

TAGS = ("crack", "rust", "dent")


def write_numbers(folder, count, seed=0):
    """The number follows the image's redness. Returns the table."""
    lines = ["path,label"]
    for at, weight in enumerate(np.random.default_rng(seed).uniform(10, 50, count)):
        save(picture([seed, at], colour=(5 * weight, 128, 250 - 5 * weight)), Path(f"{folder}/{at:02}.png"))
        lines.append(f"{at:02}.png,{weight:.2f}")
    Path(f"{folder}/labels.csv").write_text("\n".join(lines))
    return f"{folder}/labels.csv"


def write_tags(folder, count, seed=0):
    """Each tag brightens one colour, and all eight combinations take turns. Returns the table."""
    lines = ["path,label"]
    for at in range(count):
        has = [at >> bit & 1 for bit in range(len(TAGS))]
        save(picture([seed, at], colour=[50 + 150 * each for each in has]), Path(f"{folder}/{at:02}.png"))
        lines.append(f"{at:02}.png," + ("|".join(np.compress(has, TAGS)) or "none"))
    Path(f"{folder}/labels.csv").write_text("\n".join(lines))
    return f"{folder}/labels.csv"
