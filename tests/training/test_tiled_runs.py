"""Training on tiles."""

import json
import shutil
from pathlib import Path

import pytest
import tifffile
from PIL import Image

import dinocli
from tests.helpers import TINY, json_lines, save, scene
from tests.support.runs import Crash, outcome, start

TILED = ["data.tile=24", "data.tile_overlap=4", "train.steps=9", "train.checkpoint_every=3"]


@pytest.fixture
def scenes():
    for number in range(4):
        path = save(Image.fromarray(scene(number, 84, 64)), Path(f"here/d/{number % 2}/{number}.png"))
    tifffile.imwrite(path.with_suffix(".tif"), scene(9, 84, 64), tile=(32, 32), compression="zlib")
    return Path("here/d")


def test_a_resume_is_exact_though_the_folder_moved_and_grew(scenes):
    start(scenes, TILED, "unbroken").train()
    with pytest.raises(Crash):
        start(scenes, TILED).train([Crash(5)])
    shutil.move("here", "there")
    save(Image.fromarray(scene(7, 84, 64)), Path("there/d/0/new.png"))
    assert start("there/d", TILED).train()["resumed_from"] == 3
    assert outcome("runs/tiny") == outcome("unbroken")


def test_the_tiles_travel_with_the_weights(dino, scenes):
    dino("train", TINY, "--data", scenes, "--tile", 16, "--tile-scale", 0.5, "-o", "first")
    rows = json_lines(dino("embed", scenes / "0/0.png", "-m", "first").stdout)
    assert [row["box"] for row in rows[:3]] == [[0, 0, 32, 32], [32, 0, 64, 32], [52, 0, 84, 32]]
    assert dinocli.embed(scenes, "first", tile=0).boxes is None
    dinocli.export("first", "hf", "exported")
    assert len(dinocli.embed(scenes, "exported").paths) == 30

    def images(*more):
        command = "train", TINY, "--data", scenes, "--set", "model.init=first", "--dry-run", "--json"
        return json.loads(dino(*command, *more).stdout)["images"]

    assert (images(), images("--tile", 0), images("--tile", 64)) == (30, 5, 10)
    changed = dino("train", TINY, "--data", scenes, "--tile", 32, "-o", "first", status=2)
    assert "data.tile: was 16" in changed.stderr
