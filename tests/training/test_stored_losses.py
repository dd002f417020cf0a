"""Seeded runs must keep their losses: a change to the maths or to a random stream shows here."""

import json
from pathlib import Path

import pytest

import dinocli
from tests.helpers import ROOT, TINY, json_lines

STORED = json.loads((ROOT / "tests/golden/tiny-losses.json").read_text(encoding="utf-8"))


def losses_of(images, overrides):
    dinocli.train(TINY, images, overrides=overrides, overwrite=True, device="cpu")
    rows = [row for row in json_lines(Path("runs/tiny/metrics.jsonl").read_text()) if "loss" in row]
    return {term: [row[term] for row in rows] for term in ("loss", "dino", "ibot", "koleo")}


@pytest.mark.parametrize("name", STORED)
def test_a_seeded_run_gives_its_stored_losses(images, name):
    for term, losses in losses_of(images, STORED[name]["overrides"]).items():
        # On the CPU that stored them they are equal. Other instruction sets round differently.
        assert losses == pytest.approx(STORED[name]["losses"][term], rel=2e-5)
