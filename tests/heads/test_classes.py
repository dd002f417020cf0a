import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression

import dinocli
from dinocli.heads.calibration import Counts, wilson_interval
from dinocli.heads.classes import fit_classes, is_suspect
from dinocli.heads.linear import TrainingSet
from tests.helpers import COLOURS, json_lines, save, scene, write_classes
from tests.support.blobs import blobs


def fitted(vectors, labels, others=None, groups=None):
    groups = np.full(len(labels), -1) if groups is None else groups
    vectors = vectors if others is None else torch.cat([vectors, others])
    data = TrainingSet.of_independent(vectors, vectors.shape[1], len(labels))
    return fit_classes(replace(data, groups=groups), labels)


def accuracy(fit, queries, truth):
    return 100 * np.mean(fit.head(queries).values.argmax(1).numpy() == truth)


@pytest.mark.parametrize("each", [100, 400])  # the second is past label spreading
def test_the_promised_accuracy_and_the_confidence_hold_on_new_points(each):
    queries, truth = blobs(1000, 2, 2)
    fit = fitted(*blobs(each, 2, 1), queries[::4])
    confidences, classes = fit.head(queries).values.max(1)
    right = classes.numpy() == truth
    peer = LogisticRegression(max_iter=1000).fit(*blobs(each, 2, 1)).score(queries, truth)
    assert peer - 0.03 < right.mean() < 0.9 and fit.estimate.low < 100 * right.mean() < fit.estimate.high
    assert fit.estimate.accuracy == pytest.approx(100 * right.mean(), abs=5)
    for part in np.array_split(confidences.argsort().numpy(), 3):
        assert confidences[part].mean() == pytest.approx(right[part].mean(), abs=0.06)


@pytest.mark.parametrize("share", [0, 0.5], ids=["the most typical", "the most doubtful"])
def test_the_promise_is_for_the_folder_however_the_examples_were_picked(share):
    (vectors, labels), (queries, truth) = blobs(400, 1.8, 1), blobs(300, 1.8, 2)
    confidences = LogisticRegression(max_iter=1000).fit(vectors, labels).predict_proba(vectors).max(1)
    picked = np.argsort(confidences if share else -confidences)[:800:5]
    fit = fitted(vectors[picked], labels[picked], queries)
    held_out, real = (
        100 * np.mean(fit.held_out.argmax(1).numpy() == labels[picked]),
        accuracy(fit, queries, truth),
    )
    assert abs(fit.estimate.accuracy - real) < abs(held_out - real) and abs(held_out - real) > 5


@pytest.mark.parametrize("sizes", [(200, 200, 200, 200), (400, 200, 80, 40)])
def test_unlabelled_points_help_whatever_their_mix(sizes):
    queries, truth = blobs(sizes, 1.3, 9)
    gains = [
        accuracy(fitted(*few, queries), queries, truth) - accuracy(fitted(*few), queries, truth)
        for few in (blobs(2, 1.3, seed) for seed in range(1, 5))
    ]
    assert np.mean(gains) > 3


def test_copies_within_a_group_do_not_raise_the_promise():
    vectors, labels = blobs(5, 100, 1)
    groups = np.repeat(np.arange(20), 5)
    copies = vectors[groups], labels[groups]
    assert fitted(*copies).estimate.accuracy > 90 and fitted(*copies, groups=groups).estimate.accuracy < 50


@pytest.mark.parametrize("has_an_odd_one", [False, True])
def test_what_is_unlike_every_example_is_unfamiliar(has_an_odd_one):
    vectors, labels = blobs(15, 0.3, 1)
    vectors[0] *= -1 if has_an_odd_one else 1
    head = fitted(vectors, labels).head
    assert head(blobs(100, 0.3, 2)[0]).unfamiliar.float().mean() < 0.05
    assert head(blobs(10, 0.3, 2, classes=6)[0][40:]).unfamiliar.all()


def test_wrong_labels_and_no_others_are_suspect():
    vectors, labels = blobs(20, 0.7, 1)
    labels[[3, 50]] = 2, 0
    assert is_suspect(fitted(vectors, labels).held_out, torch.from_numpy(labels)).nonzero()[
        :, 0
    ].tolist() == [3, 50]


@pytest.mark.parametrize(("rows", "others"), [(2, 0), (2, 1), (12, 30)])
def test_identical_vectors_give_even_odds(rows, others):
    fit = fitted(torch.ones(rows, 8), np.arange(rows) % 2, torch.ones(others, 8))
    assert fit.head(torch.ones(1, 8)).values[0].tolist() == pytest.approx([0.5, 0.5], abs=0.1)


def test_the_counts_intervals_hold_where_a_small_class_is_often_missed():
    covered = []
    for seed in range(10):
        queries, truth = blobs((400, 200, 100, 40), 2, 100 + seed)
        head = fitted(*blobs((40, 20, 10, 4), 2, seed + 1), queries).head
        counts = Counts(head.odds)
        for chances in head(queries).values.tolist():
            counts.add("", chances)
        count, low, high = np.array(counts.of()).T
        covered += [*(low <= np.bincount(truth)) & (np.bincount(truth) <= high)]
        assert count.sum() == len(truth) and (high - low).max() < len(truth) / 3
    assert np.mean(covered) >= 0.85


def test_an_unfamiliar_image_is_in_no_count_but_may_be_of_its_class():
    counts = Counts(torch.tensor([[0.0, 0.0], [0.1, 0.1]]))
    for chances, is_unfamiliar in [([1, 0], False), ([1, 0], False), ([0, 1], True)]:
        counts.add("slide", chances, is_unfamiliar)
    assert counts.of() == [(2, 2, 2), (0, 0, 1)] and counts.images("slide") == [2, 1]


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
    dino("embed", images, "-o", "examples.npz", "--l2", "--pool", "layers", *options)
    dino("embed", *sources, "-o", "new.npz", "--pool", "layers", *options)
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
        "Learning from the examples: 12 of 12"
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


def test_an_example_keeps_its_label_and_a_wrong_one_is_named(dino, images, weights):
    rows = [f"{path},{path.parent.name}" for path in sorted(images.glob("*/0*.png"))]
    wrong = str(images / "blue/00.png")
    Path("labels.csv").write_text("\n".join(["path,label", f"{wrong},red", *rows[1:]]))
    Path("link").symlink_to(images)
    summary = dinocli.predict("link", "labels.csv", weights)
    assert summary["suspect_examples"] == [{"path": wrong, "label": "red", "likelier_label": "blue"}]
    first, *rest = summary["predictions"]
    assert (first["label"], first["confidence"], first["given"]) == ("red", 1, True)
    assert [row["given"] for row in rest] == [Path(row["path"]).name < "1" for row in rest]
    assert all(row["runner_up"] in {*COLOURS} - {row["label"]} for row in [first, *rest])
    assert (
        "00.png (red, or blue?)" in dino("predict", images, "--examples", "labels.csv", "-m", weights).stderr
    )


def test_another_picture_under_an_examples_path_does_not_get_its_label(dino, weights):
    dino("embed", write_classes(Path("d"), 4), "-m", weights, "-o", "old.npz")
    shutil.copy("d/red/00.png", "d/blue/00.png")
    first, second, *_ = dinocli.predict("d", "old.npz")["predictions"]
    assert (first["label"], first["given"], second["given"]) == ("red", False, True)


def read_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_counts_are_by_a_tables_groups_or_else_by_folder(dino, images, weights):
    paths = sorted(write_classes(Path("new"), 4).rglob("*.png"))  # copies of examples, so none is unfamiliar
    rows = (f"{path},{'=A' if at < 6 else 'B'}" for at, path in enumerate(paths))
    Path("new.csv").write_text("\n".join(["path,well", *rows]))
    common = "--examples", images, "-m", weights, "--overwrite", "--counts", "counts.csv"
    summary = json.loads(dino("predict", "new.csv", "--group-column", "well", "--json", *common).stdout)
    first, second = read_rows("counts.csv")
    assert [first[key] for key in ("group", "images", "count_blue", "count_green")] == ["'=A", "6", "4", "2"]
    assert int(second["low_red"]) <= 4 == int(second["count_red"]) <= int(second["high_red"]) <= 6
    assert [each["count"] for each in summary["counts"].values()] == [4, 4, 4]
    dino("predict", "new", *common)
    assert [Path(row["group"]).name for row in read_rows("counts.csv")] == sorted(COLOURS)
    assert "a stream has no end" in dino("predict", "-", *common, status=2, input="").stderr
    assert "name one place" in dino("predict", "new", *common, "-o", "counts.csv", status=2).stderr


def test_tiles_of_one_slide_can_test_each_other_for_that_slide_alone(dino, weights):
    pixels = scene(0, 128, 96) // 2
    pixels[:, :64, 0] += 120
    save(Image.fromarray(pixels), Path("slide.png"))
    boxes = [(x, y) for x in (0, 16, 96, 112) for y in (0, 32, 64)]
    rows = (f"slide.png#{x}_{y}_{x + 16}_{y + 16},{'red' if x < 64 else 'grey'}" for x, y in boxes)
    Path("labels.csv").write_text("\n".join(["path,label", *rows]))
    summary = dinocli.predict("slide.png", "labels.csv", weights, tile=16, counts="counts.csv")
    (row,) = read_rows("counts.csv")
    assert summary["held_out"] == sum(each["given"] for each in summary["predictions"]) == 12
    assert (row["group"], row["images"]) == ("slide.png", "48") and int(row["low_red"]) <= 24 <= int(
        row["high_red"]
    )
    for more in (), ("--tile", 32):
        assert (
            "such as --tile 16"
            in dino("predict", "slide.png", "--examples", "labels.csv", "-m", weights, *more, status=2).stderr
        )
    saved = dinocli.predict("slide.png", "labels.csv", weights, tile=16, save="p.safetensors")
    assert saved["expected_accuracy"] is None and saved["counts"]["red"]["low"] is None


def test_a_label_in_two_spellings_is_one_class(dino, images, weights):
    labels = {"red/00": "red", "red/01": "Red", "blue/00": "blue"}
    rows = [f"{images}/{name}.png,{label}" for name, label in labels.items()]
    Path("labels.csv").write_text("\n".join(["path,label", *rows]))
    result = dino("predict", images, "--examples", "labels.csv", "-m", weights)
    assert {row["label"] for row in json_lines(result.stdout)} == {"Red", "blue"}
