import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

import dinocli
from dinocli.api.predicting import wilson_interval
from dinocli.heads.classes import KNN, LINEAR, fit_classes, select_typical
from tests.helpers import COLOURS, json_lines, picture, save, write_classes


def blobs(each, noise, seed, classes=4):
    centres = np.random.default_rng(0).normal(size=(classes, 16))
    labels = np.repeat(np.arange(classes), each)
    vectors = 3 + centres[labels] + noise * np.random.default_rng(seed).normal(size=(len(labels), 16))
    return torch.tensor(vectors, dtype=torch.float32), labels


def fitted(vectors, labels, groups=None):
    groups = np.full(len(labels), -1) if groups is None else groups
    return fit_classes(vectors.clone(), labels, groups, np.arange(len(labels)))


def test_the_promised_accuracy_and_the_confidence_hold_on_new_points():
    classifier, (queries, truth) = fitted(*blobs(100, 2, 1)), blobs(1000, 2, 2)
    confidences, classes = classifier(queries).probabilities.max(1)
    right = classes.numpy() == truth
    assert classifier.name == LINEAR and 60 < 100 * right.mean() < 90
    assert classifier.expected_accuracy == pytest.approx(100 * right.mean(), abs=5)
    for part in np.array_split(confidences.argsort().numpy(), 3):
        assert confidences[part].mean() == pytest.approx(right[part].mean(), abs=0.06)


def test_neighbours_are_picked_where_no_line_parts_the_classes():
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 300)
    wound = np.column_stack([np.cos(angles), np.sin(angles), np.ones(300)])
    classifier = fitted(torch.tensor(wound).float(), (np.cos(2 * angles) > 0).astype(np.int64))
    assert classifier.name == KNN and classifier.expected_accuracy > 90


def test_copies_within_a_group_do_not_raise_the_promise():
    vectors, labels = blobs(5, 100, 1)
    groups = np.repeat(np.arange(20), 5)
    copies = vectors[groups], labels[groups]
    assert fitted(*copies).expected_accuracy > 90 and fitted(*copies, groups).expected_accuracy < 50


def test_what_is_unlike_every_example_is_unfamiliar():
    classifier = fitted(*blobs(30, 0.3, 1))
    assert classifier(blobs(100, 0.3, 2)[0]).unfamiliar.float().mean() < 0.05
    assert classifier(blobs(10, 0.3, 2, classes=6)[0][40:]).unfamiliar.all()


@given(count=st.integers(1, 500), share=st.floats(0, 1))
def test_the_interval_is_scipys(count, share):
    right = round(share * count)
    theirs = binomtest(right, count).proportion_ci(method="wilson")
    assert wilson_interval(right / count, count) == pytest.approx(tuple(theirs), abs=1e-4)


def test_images_and_files_give_the_same_rows_in_every_format(dino, images, weights):
    write_classes(Path("new"), 3, seed=9)
    shutil.copy("new/red/00.png", "=1+1.png")
    sources, options = ("=1+1.png", "new"), ("-m", weights, "--precision", "fp32")
    wanted = json_lines(dino("predict", *sources, "--examples", images, *options).stdout)
    assert [row["label"] for row in wanted] == ["red", *sorted(list(COLOURS) * 3)]
    assert all(Path(row["nearest"]).parent.name == row["label"] for row in wanted)
    dino("embed", images, "-o", "examples.npz", "--l2", *options)
    dino("embed", *sources, "-o", "new.npz", *options)
    dino("predict", "new.npz", "--examples", "examples.npz", "-o", "p.parquet")
    summary = dino("predict", *sources, "--examples", "examples.npz", "--precision", "fp32", "--json").stdout
    assert json.loads(summary)["labels"] == {"blue": 3, "green": 3, "red": 4}
    assert pyarrow.parquet.read_table("p.parquet").to_pylist() == [
        pytest.approx(row, abs=0.02) for row in wanted
    ]
    with open("predictions.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert rows[0]["path"] == "'=1+1.png" and [row["label"] for row in rows] == [
        row["label"] for row in wanted
    ]
    assert dinocli.predict(list(sources), images, weights, precision="fp32")["predictions"] == wanted


def test_one_example_a_class_works_and_promises_nothing(dino, images, weights):
    write_classes(Path("few"), 1, seed=3)
    Path("few/yellow").mkdir()
    result = dino("predict", images, "--examples", "few", "-m", weights, "--json")
    summary = json.loads(result.stdout)
    assert (summary["expected_accuracy"], summary["calibrated"]) == (None, False)
    assert "accuracy is not known" in result.stderr and "no example of yellow" in result.stderr
    assert min(summary["labels"].values()) > 6


def test_learning_from_the_examples_shows_progress(dino, images, weights, monkeypatch):
    monkeypatch.setattr("dinocli.cli.console.SECONDS_BETWEEN_PLAIN_LINES", 0)
    assert (
        "Learning from the examples: 7 of 7"
        in dino("predict", images, "--examples", images, "-m", weights).stderr
    )


def test_mistakes_are_named_and_no_file_is_lost(dino, images, weights):
    table = "path,label\n" + "".join(f"{images}/{name}/00.png,{name}\n" for name in COLOURS)
    for name in ("labels.csv", "other.csv"):
        Path(name).write_text(table)
    dino("embed", images, "-m", weights, "--layer", 1, "-o", "first.npz")
    dino("embed", images, "-m", weights, "-o", "last.npz")
    for arguments, message in [
        ((images, "--examples", "labels.csv", "-o", "labels.csv"), "never replaced"),
        ((images, "--examples", "labels.csv", "-o", "other.csv"), "--overwrite"),
        ((images, "--examples", "labels.csv", "-o", "p.txt"), "no format"),
        ((images, "--examples", images / "red"), "no labels"),
        (("first.npz", "--examples", "last.npz"), "layer"),
        (("last.npz", "--examples", "last.npz", "--size", 32), "embedded already"),
    ]:
        assert message in dino("predict", *arguments, status=2).stderr
    assert Path("labels.csv").read_text() == Path("other.csv").read_text() == table


def test_select_takes_the_middle_of_each_cluster_from_the_largest_down():
    vectors, labels = blobs(200, 0.3, 1)
    kept = np.concatenate(
        [np.flatnonzero(labels == code)[:size] for code, size in enumerate((60, 120, 30, 90))]
    )
    vectors, labels = vectors[kept], labels[kept]
    chosen = select_typical(vectors, 4)
    assert labels[chosen].tolist() == [1, 3, 0, 2]
    for place in chosen:
        own = vectors[labels == labels[place]]
        assert (vectors[place] - own.mean(0)).norm() <= (own - own.mean(0)).norm(dim=1).median()


def test_select_prints_different_paths_even_of_identical_images(dino, images, weights):
    for index in range(5):
        save(picture(0), Path(f"same/{index}.png"))
    assert len(set(dino("select", "same", "-n", 4, "-m", weights).stdout.splitlines())) == 4
    paths = dino("select", images, "-n", 3, "-m", weights).stdout.splitlines()
    assert {Path(path).parent.name for path in paths} == set(COLOURS)
    assert "there are 5 images" in dino("select", "same", "-n", 6, status=2).stderr


def test_a_label_in_two_spellings_is_one_class(dino, images, weights):
    labels = {"red/00": "red", "red/01": "Red", "blue/00": "blue"}
    rows = [f"{images}/{name}.png,{label}" for name, label in labels.items()]
    Path("labels.csv").write_text("\n".join(["path,label", *rows]))
    result = dino("predict", images, "--examples", "labels.csv", "-m", weights)
    assert {row["label"] for row in json_lines(result.stdout)} == {"Red", "blue"}
