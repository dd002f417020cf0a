"""Tags: how they are written, their probabilities, and their counts."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score

import dinocli
from dinocli.data.image_set import Column
from dinocli.data.label_values import are_tags, tags_of
from dinocli.evaluation.scores import average_precision
from dinocli.heads.linear import TrainingSet
from dinocli.tasks.tagging import Tagger
from tests.helpers import json_lines
from tests.support.tables import TAGS, write_tags


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), min_size=1, max_size=40))
def test_average_precision_is_scikit_learns(pairs):
    truth, scores = map(np.array, zip(*pairs, (True, 2), strict=True))
    assert average_precision(truth, scores) == pytest.approx(100 * average_precision_score(truth, scores))


@pytest.mark.parametrize(
    "cells",
    [
        ["crack|rust", "rust", "none", "crack"],
        ["Rust | crack", "rust", "None", "crack|crack"],
        ["rust;crack", "rust", "none", "crack"],
        ["crack, rust", "rust", "none", "crack"],
        ["['crack', 'rust']", "['rust']", "[]", '["crack"]'],
    ],
)
def test_tags_are_read_as_people_write_them(cells):
    names, present = tags_of(labels := Column.of([*cells, "rust"]))
    assert are_tags(labels) and names == ["crack", "rust"]
    assert present.astype(int).tolist() == [[1, 1], [0, 1], [0, 0], [1, 0], [0, 1]]


def test_a_comma_in_a_class_name_makes_no_tags():
    assert not are_tags(Column.of(["tench, Tinca tinca", "goldfish, Carassius auratus"]))


def test_probabilities_are_calibrated_and_the_stated_precision_is_near_the_true_one():
    rng = np.random.default_rng(0)
    vectors = rng.normal(3, size=(2200, 24))
    present = vectors[:, :3] - vectors[:, 3:6] + rng.normal(size=(2200, 3)) > [0, 1, 2]
    labels = Column.of("|".join(np.compress(row, ["a", "b", "c"])) or "none" for row in present[:200])
    vectors = torch.tensor(vectors, dtype=torch.float32)
    fitted = Tagger.fit_head(TrainingSet.of_independent(vectors, 24, 200), labels)
    chances = fitted.head(vectors[200:]).values.numpy()
    true_precision = 100 * average_precision_score(present[200:], chances)
    assert true_precision > 65 and fitted.facts["mean_average_precision"] == pytest.approx(
        true_precision, abs=8
    )
    for low, high in (0, 0.2), (0.2, 0.6), (0.6, 1):
        is_in = (low < chances) & (chances <= high)
        assert present[200:][is_in].mean() == pytest.approx(chances[is_in].mean(), abs=0.08)


def test_cells_and_columns_give_the_same_answers_and_counts(dino, weights):
    table = write_tags("known", 40)
    write_tags("new", 16, seed=1)
    lines = (f"{at:02}.png,{at & 1},{at >> 1 & 1},{at >> 2 & 1}" for at in range(40))
    Path("known/columns.csv").write_text("\n".join([f"path,{','.join(TAGS)}", *lines]))
    rows = json_lines(dino("predict", "new", "--examples", table, "-m", weights, "--counts", "c.csv").stdout)
    assert rows == dinocli.predict("new", "known/columns.csv", weights)["predictions"]
    right = [
        row[f"has_{tag}"] == bool(at >> bit & 1)
        for at, row in enumerate(rows)
        for bit, tag in enumerate(TAGS)
    ]
    assert np.mean(right) > 0.9 and rows[0]["label"] == "none" and rows[7]["label"] == "crack|dent|rust"
    (counts,) = csv.DictReader(Path("c.csv").read_text("utf-8-sig").splitlines())
    assert all(int(counts[f"low_{tag}"]) <= 8 <= int(counts[f"high_{tag}"]) for tag in TAGS)


def test_an_empty_cell_is_refused_where_it_may_mean_no_tag(dino, weights):
    table = Path(write_tags("known", 16))
    words = "predict", "known/00.png", "--examples", table, "-m", weights
    text = table.read_text()
    table.write_text(text.replace("none", ""))
    assert "could mean no tag" in dino(*words, status=2).stderr
    table.write_text(text.replace("none", "", 1))
    assert not json_lines(dino(*words).stdout)[0]["given"]
    assert "one label at a time" in dino("knn-eval", table, "-m", weights, status=2).stderr
