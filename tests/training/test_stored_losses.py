"""Seeded runs must keep their losses: a change to the maths or to a random stream shows here."""

import json
from pathlib import Path

import pytest

import dinocli
from dinocli.data.preprocessing import Preprocessing
from dinocli.weights.native import save_weights
from tests.helpers import ROOT, TINY, json_lines, random_model, write_classes

STORED = json.loads((ROOT / "tests/golden/tiny-losses.json").read_text(encoding="utf-8"))


def logged_steps(images, case):
    save_weights(random_model(preprocessing=Preprocessing(16), depth=6), Path("start.safetensors"))
    write_classes(Path("examples"), 4, seed=5)
    dinocli.train(
        case.get("recipe", TINY), images, out="run", overrides=case["overrides"], overwrite=True, device="cpu"
    )
    return [row for row in json_lines(Path("run/metrics.jsonl").read_text()) if "loss" in row]


@pytest.mark.parametrize("name", STORED)
def test_a_seeded_run_gives_its_stored_losses(images, name):
    rows = logged_steps(images, STORED[name])
    for term, losses in STORED[name]["losses"].items():
        # On the CPU that stored them they are equal. Other instruction sets round differently.
        assert [row[term] for row in rows] == pytest.approx(losses, rel=2e-5)
