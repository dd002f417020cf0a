"""Scores that would mislead, and what is said of them."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import permutation_test

from dinocli.embedding.rows import holds_embeddings, read_embeddings
from dinocli.evaluation.intervals import paired_change


def null_comparison(rng, sizes, sway):
    """Both models are as good on average, but each suits some groups better."""
    groups = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    chances = 1 / (1 + np.exp(-rng.normal(1, sway, (2, len(sizes)))))
    return *(rng.random((2, len(groups))) < chances[:, groups]), groups


@pytest.mark.parametrize("uneven", [False, True])
@pytest.mark.parametrize("groups", [2, 3, 5, 6, 8, 12, 30, 200])
def test_about_5_percent_of_null_comparisons_are_called_a_change(groups, uneven):
    rng, trials = np.random.default_rng(groups), 150 if groups > 12 else 600
    sizes = np.ceil(rng.lognormal(0, uneven, groups) * 600 / groups).astype(int)
    changes = [paired_change(*null_comparison(rng, sizes, 1.5)) for _ in range(trials)]
    rate = np.mean([change.verdict != "no clear change" for change in changes])
    assert rate <= 0.05 + 2.5 * (0.05 * 0.95 / trials) ** 0.5


@pytest.mark.parametrize("seed", range(12))
def test_the_verdict_with_groups_is_scipys_sign_flip_test(seed):
    rng = np.random.default_rng(seed)
    before, after, groups = null_comparison(rng, rng.integers(100, 400, 9), 1)
    after |= rng.random(len(after)) < 0.4
    sums = np.bincount(groups, after.astype(int) - before)
    p = permutation_test((sums,), np.sum, permutation_type="samples").pvalue
    assert (paired_change(before, after, groups).verdict != "no clear change") == (p <= 0.05)


def test_too_few_groups_allow_no_verdict(dino, images, weights):
    lines = [f"{path},{path.parent.name},{row % 2}" for row, path in enumerate(images.rglob("*.png"))]
    Path("t.csv").write_text("\n".join(["path,label,group", *lines]))
    assert "no verdict is possible" in dino("knn-eval", "t.csv", "-m", weights, "-m", weights).stdout


def save_embeddings(labels, paths=None):
    vectors = np.random.default_rng(0).normal(size=(len(labels), 8))
    np.savez("e.npz", embeddings=vectors, labels=labels, **({"paths": paths} if paths else {}))


@pytest.mark.parametrize("command", ["knn-eval", "linear-eval"])
def test_a_score_that_guessing_would_reach(dino, command):
    save_embeddings(["a"] * 90 + ["b"] * 10)
    result = dino(command, "e.npz", "-q", "--json")
    assert "no better than always naming the largest class (90.0)" in result.stderr
    assert json.loads(result.stdout)["largest_class"] == 90


@pytest.mark.parametrize("odd", ["Cat", "N/A"])
def test_labels_in_an_embeddings_file_are_cleaned_too(dino, odd):
    save_embeddings(["cat", "dog"] * 5 + [odd])
    assert json.loads(dino("knn-eval", "e.npz", "--json").stdout)["classes"] == 2


def test_a_file_that_is_listed_twice_does_not_teach_the_probe_its_own_label(dino):
    rng = np.random.default_rng(0)
    once = {"embeddings": rng.normal(size=(60, 200)), "labels": np.arange(60) % 3, "paths": np.arange(60)}
    np.savez("e.npz", **{name: np.concatenate([each, each]) for name, each in once.items()})
    assert json.loads(dino("linear-eval", "e.npz", "--json").stdout)["models"][0]["results"][0]["top1"] < 55


def test_the_probe_shows_progress(dino, monkeypatch):
    monkeypatch.setattr("dinocli.cli.console.SECONDS_BETWEEN_PLAIN_LINES", 0)
    save_embeddings(["a", "b"] * 10)
    assert "Fitting: 40 of 40" in dino("linear-eval", "e.npz").stderr


@pytest.mark.parametrize(
    "text",
    [
        "path,label,e0,e1\na,x,1.5,-2\nb,y,0,0.25\n",
        "\ufeffMy features\r\n\r\nPath;Label;E0;E1\r\na;x;1,5;-2\r\n;;;\r\nb;y ;0;2,5E-01\r\n",
        "e1\tlabel\tnote\te0\tpath\t\n-2\tx\t\t1.5\ta\t\n0.25\ty\thm\t0\tb\t\n",
    ],
)
def test_embeddings_read_the_same_however_a_spreadsheet_saved_them(text):
    Path("e.csv").write_bytes(text.encode())
    embedded = read_embeddings(Path("e.csv"))
    assert holds_embeddings("e.csv") and embedded.vectors.tolist() == [[1.5, -2], [0, 0.25]]
    assert (embedded.paths, embedded.labels.names) == (["a", "b"], ("x", "y"))
