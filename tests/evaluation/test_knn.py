import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, top_k_accuracy_score
from sklearn.model_selection import LeaveOneGroupOut, LeaveOneOut, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

from dinocli.embedding.rows import FORMATS
from dinocli.evaluation.intervals import paired_change
from dinocli.weights.native import save_weights
from tests.helpers import random_model
from tests.support.scores import top1, write_features


@pytest.fixture
def score(dino):
    return lambda *arguments, **options: json.loads(dino("knn-eval", *arguments, "--json", **options).stdout)


def judge(k, temperature=0.07):
    return KNeighborsClassifier(
        k, metric="cosine", weights=lambda distance: np.exp((1 - distance) / temperature)
    )


@given(seed=st.integers(0, 2**31), temperature=st.sampled_from([0.07, 0.5]))
def test_the_vote_equals_scikit_learns(score, seed, temperature):
    references, (queries, truth) = write_features("r.npz", seed, 150), write_features("q.npz", seed + 1, 60)
    results = score("r.npz", "q.npz", "-k", 1, "-k", 20, "-k", 100, "--temperature", temperature)["models"][
        0
    ]["results"]
    assert [result["k"] for result in results] == [1, 20, 100]
    for result in results:
        classifier = judge(result["k"], temperature).fit(*references)
        assert result["top1"] == pytest.approx(100 * classifier.score(queries, truth))
        assert result["mean_class_accuracy"] == pytest.approx(
            100 * balanced_accuracy_score(truth, classifier.predict(queries))
        )
    assert results[2]["top5"] == pytest.approx(
        100 * top_k_accuracy_score(truth, classifier.predict_proba(queries), k=5)
    )
    assert results[0]["top5"] == results[0]["top1"]  # one neighbour votes for one class


def test_leave_one_out_and_groups_equal_scikit_learns(score):
    data, groups = write_features("a.npz", 0, 80), np.arange(80) % 4
    assert top1(score("a.npz", "-k", 20)) == pytest.approx(
        100 * cross_val_score(judge(20), *data, cv=LeaveOneOut()).mean()
    )
    write_features("b.npz", 0, 80, groups=groups.astype(str))
    expected = cross_val_score(judge(20), *data, groups=groups, cv=LeaveOneGroupOut()).mean()
    assert top1(score("b.npz", "-k", 20)) == pytest.approx(100 * expected) != top1(score("a.npz", "-k", 20))


def test_a_query_with_no_one_to_vote_is_wrong(score):
    np.savez("r.npz", embeddings=np.eye(4)[:2] + 1, labels=["a", "b"], groups=["one", "one"])
    np.savez("q.npz", embeddings=np.eye(4)[[0, 0]] + np.eye(4)[2:], labels=["a", "a"], groups=["one", "two"])
    assert top1(score("r.npz", "q.npz")) == 50


def test_validation_is_preferred_to_test_and_top5_needs_six_classes(score):
    write_features("a.npz", 0, 60, classes=5, splits=["train"] * 30 + ["test"] * 20 + ["valid"] * 10)
    result = score("a.npz")
    assert (result["references"], result["queries"], result["models"][0]["results"][0]["top5"]) == (
        30,
        10,
        None,
    )


@pytest.mark.parametrize("folder", ["images", "split_images"])
def test_images_files_and_a_pipe_give_one_score(dino, score, weights, request, folder):
    folder = request.getfixturevalue(folder)

    def outcome(result):
        return (
            result["references"],
            result["queries"],
            result["models"][0]["results"],
            result["models"][0]["per_class"],
        )

    expected = outcome(score(folder, "-m", weights))
    assert outcome(score(input=dino("embed", folder, "-m", weights).stdout)) == expected
    for suffix in FORMATS:
        dino("embed", folder, "-m", weights, "-o", f"e{suffix}")
        assert outcome(score(f"e{suffix}")) == expected


def test_classes_are_matched_by_name_and_an_unknown_one_is_reported(dino, weights, split_images):
    shutil.copytree(split_images / "test", "q")
    whole = json.loads(dino("evaluate-knn", split_images / "train", "q", "-m", weights, "--json").stdout)[
        "models"
    ][0]["per_class"]
    Path("q/blue").rename("q/zebra")
    result = dino("knn-eval", split_images / "train", "q", "-m", weights, "--json")
    assert json.loads(result.stdout)["models"][0]["per_class"] == {
        "green": whole["green"],
        "red": whole["red"],
        "zebra": 0,
    }
    assert whole["red"] > 50 and "lack the class of 5 queries (zebra)" in result.stderr


def test_a_large_k_and_shared_files_are_reported(dino, score, weights, images):
    Path("link").symlink_to(images)
    result = dino("knn-eval", images, "link", "-m", weights, "-k", 1, "-k", 500, "--json")
    assert "k is 500" in result.stderr and "same file is in both sets for 36 queries" in result.stderr
    assert top1(json.loads(result.stdout)) == top1(score(images, "-m", weights, "-k", 1))


def test_models_are_compared_side_by_side(dino, score, weights, images):
    blind = random_model()
    blind.backbone.patch_embed.proj.weight.data.zero_()
    save_weights(blind, Path("[red]blind.safetensors"))
    models = ["-m", weights, "-m", "[red]blind.safetensors"]
    assert score(images, *models)["models"][1]["versus_first"]["result"] == "worse"
    text = dino("knn-eval", images, *models).stdout
    assert all(part in text for part in ("[red]blind", "Weakest classes", "confusions", "worse"))


def test_images_follow_a_files_model_and_another_is_refused(dino, score, weights, split_images):
    dino("embed", split_images / "train", "-m", weights, "--size", 24, "--pool", "mean", "-o", "r.npz")
    assert top1(score("r.npz", split_images / "test")) == top1(
        score(split_images, "-m", weights, "--size", 24, "--pool", "mean")
    )
    save_weights(random_model(seed=1), Path("other.safetensors"))
    assert (
        "different weights"
        in dino("knn-eval", "r.npz", split_images / "test", "-m", "other.safetensors", status=2).stderr
    )


@pytest.mark.parametrize(
    ("arguments", "piped", "message"),
    [
        ([], "", "holds no embeddings"),
        ([], "a.jpg\n", "line 1: this is not a JSON object"),
        ([], '{"embedding": [1]}\n{"embedding": [1, 2]}', "line 2"),
        ([], '{"embedding": [1]}\n', "has no labels"),
        ([], '{"embedding": [NaN], "label": 1}\n', "not finite"),
        (["a.npz", "--temperature", "0"], None, "0.07 would do"),
        (["a.npz", "--model", "x"], None, "embedded already"),
        (["cut.npz"], None, "damaged"),
    ],
)
def test_bad_input_is_named(dino, arguments, piped, message):
    write_features("a.npz", 0, 30)
    Path("cut.npz").write_bytes(Path("a.npz").read_bytes()[:500])
    assert message in dino("knn-eval", *arguments, input=piped, status=2).stderr


@pytest.mark.parametrize(("queries", "group_size"), [(40, 1), (1000, 1), (1000, 10)])
def test_the_paired_interval_covers_the_true_change(queries, group_size):
    rng, covered = np.random.default_rng(0), []
    for _ in range(1000):
        kinds = rng.choice(4, queries // group_size, p=[0.1, 0.12, 0.06, 0.72]).repeat(group_size)
        groups = np.arange(queries) // group_size if group_size > 1 else None
        change = paired_change(kinds >= 2, kinds % 2 == 1, groups)
        covered.append(change.low <= 6 <= change.high)
    assert 0.93 < np.mean(covered) < 0.985
