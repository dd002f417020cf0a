"""Numbers as labels: in `predict`, in the scoring commands, in `select`, and in a run's verdict."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import ttest_rel
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_absolute_error, r2_score
from sklearn.neighbors import KNeighborsRegressor
from sklearn.preprocessing import StandardScaler

import dinocli
from dinocli.data.image_set import Column
from dinocli.data.label_values import are_numbers, numbers_of
from dinocli.errors import UserError
from dinocli.evaluation.intervals import paired_change
from dinocli.heads.linear import TrainingSet, ridge
from dinocli.tasks.regression import Regressor
from tests.helpers import TINY, json_lines
from tests.support.pages import data_of
from tests.support.tables import write_numbers


def truth_in(table):
    return np.loadtxt(table, delimiter=",", skiprows=1, usecols=1)


@pytest.mark.parametrize("shape", [(30, 6), (6, 30)])
def test_the_ridge_is_scikit_learns(shape):
    rng = np.random.default_rng(0)
    rows = rng.normal(1, size=shape)
    targets = rng.normal(2, size=(len(rows), 3))
    weights, bias = ridge(torch.tensor(rows), torch.tensor(targets), [0.3, 5])
    for at, penalty in enumerate([0.3, 5]):
        theirs = Ridge(penalty).fit(rows, targets)
        np.testing.assert_allclose(
            rows @ weights[at].numpy() + bias[at].numpy(), theirs.predict(rows), atol=1e-8
        )


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ("1.5 -1 -0.5 2e3", [1.5, -1, -0.5, 2000]),
        ("1,5 2,25 3 −4", [1.5, 2.25, 3, -4]),
        ("1.5g 2.5g 3 .5g", [1.5, 2.5, 3, 0.5]),
    ],
)
def test_numbers_are_read_as_people_write_them(cells, values):
    labels = Column.of(cells.split())
    assert are_numbers(labels) and numbers_of(labels, "t").tolist() == values


@pytest.mark.parametrize(
    ("cells", "cause"),
    [("1.5g 2.5g 3kg", "3kg"), ("1.5 2 <0.1", "<0.1"), ("1,200 3,400", "thousands"), ("1 1e99", "over")],
)
def test_unclear_numbers_are_refused(cells, cause):
    with pytest.raises(UserError, match=cause):
        numbers_of(Column.of(cells.split()), "t")


@pytest.mark.parametrize("cells", ["0 1 2 3 4", "0.5 0.5 1.0 1.0 2.5 2.5", "1.1cats 1.2dogs 1.3birds"])
def test_what_may_be_classes_stays_classes(cells):
    assert not are_numbers(Column.of(cells.split()))


def test_intervals_cover_new_images_and_the_stated_error_is_near_the_true_one():
    covered = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        vectors = torch.tensor(rng.normal(3, size=(700, 24)), dtype=torch.float32)
        truth = vectors.numpy()[:, :4] @ [3, -2, 1, -2] + rng.normal(size=700)
        labels = Column.of(f"{each:.3f}" for each in truth[:100])
        fitted = Regressor.fit_head(TrainingSet.of_independent(vectors, 24, 100), labels)
        value, low, high = fitted.head(vectors[100:]).values.numpy().T
        covered.append(np.mean((low <= truth[100:]) & (truth[100:] <= high)))
        assert fitted.facts["mae"] == pytest.approx(mean_absolute_error(truth[100:], value), rel=0.3)
        assert r2_score(truth[100:], value) > 0.8
    assert 0.93 < np.mean(covered) < 0.98


def test_predict_gives_values_and_an_example_keeps_its_own(dino, weights):
    examples = write_numbers("known", 40)
    truth = truth_in(write_numbers("new", 20, seed=1))
    result = dino("predict", "new", "known/00.png", "--examples", examples, "-m", weights)
    *rows, own = json_lines(result.stdout)
    assert r2_score(truth, [row["value"] for row in rows]) > 0.7 and "R² is" in result.stderr
    assert all(0 <= row["low"] < row["value"] < row["high"] for row in rows)
    assert own["given"] and own["value"] == own["low"] == own["high"] == truth_in(examples)[0]


def test_few_examples_give_no_interval(dino, weights):
    write_numbers("new", 2, seed=1)
    result = dino("predict", "new", "--examples", write_numbers("known", 6), "-m", weights)
    assert "there are no intervals" in result.stderr
    assert all(row["value"] and row["low"] is row["high"] is None for row in json_lines(result.stdout))


def test_whole_numbers_are_classes_unless_the_task_says_otherwise(dino, weights):
    table = Path(write_numbers("known", 24))
    lines = (f"{at:02}.png,{int(each // 10)}" for at, each in enumerate(truth_in(table)))
    table.write_text("\n".join(["path,label", *lines]))
    write_numbers("new", 2, seed=1)
    words = "predict", "new", "--examples", table, "-m", weights
    plain = dino(*words)
    assert "label" in json_lines(plain.stdout)[0] and "--task numbers" in plain.stderr
    assert "value" in json_lines(dino(*words, "--task", "numbers").stdout)[0]
    assert "There is no task" in dino(*words, "--task", "anomalies", status=2).stderr
    for command in ("knn-eval", "linear-eval"):
        assert "Top-1" in dino(command, table, "-m", weights).stdout
        assert "R²" in dino(command, table, "-m", weights, "--task", "numbers").stdout
    run = dinocli.train(TINY, "known", eval_data=table, overrides={"eval.task": "numbers"})
    assert run["score"] == "knn_r2"


def test_the_scoring_commands_match_scikit_learn(weights):
    tables = write_numbers("known", 40), write_numbers("new", 20, seed=1)
    for table, name in zip(tables, ("a.npz", "b.npz"), strict=True):
        dinocli.embed(table, weights, out=name, precision="fp32")
    known, new = (np.load(name)["embeddings"] for name in ("a.npz", "b.npz"))
    given, truth = map(truth_in, tables)
    vote = KNeighborsRegressor(5, metric="cosine", weights=lambda distances: np.exp(-distances / 0.07))
    guesses = vote.fit(known, given).predict(new)
    (ours,) = dinocli.knn_eval("a.npz", "b.npz", k=5)["models"][0]["results"]
    assert ours["r2"] == pytest.approx(100 * r2_score(truth, guesses), abs=0.01)
    assert ours["mae"] == pytest.approx(mean_absolute_error(truth, guesses), rel=1e-3)
    (ours,) = dinocli.linear_eval("a.npz", "b.npz")["models"][0]["results"]
    scaler = StandardScaler().fit(known)
    guesses = Ridge(1 / ours["C"]).fit(scaler.transform(known), given).predict(scaler.transform(new))
    assert ours["r2"] == pytest.approx(100 * r2_score(truth, guesses), abs=0.05)


def test_the_interval_of_a_change_is_students():
    before, after = np.random.default_rng(0).normal(size=(2, 30))
    change = paired_change(before, after)
    theirs = ttest_rel(after, before).confidence_interval()
    assert (change.low, change.high) == pytest.approx((100 * theirs.low, 100 * theirs.high))


def test_a_run_is_scored_by_r2_as_knn_eval_scores_it(dino):
    table = write_numbers("known", 30)
    result = dino("train", TINY, "--data", "known", "--eval-data", table, "-o", "run", "--json")
    summary = json.loads(result.stdout)
    (scored,) = dinocli.knn_eval(table, models="run/last.safetensors")["models"][0]["results"]
    assert summary["score"] == "knn_r2" and summary["knn"]["last"] == pytest.approx(scored["r2"], abs=1)
    assert summary["verdict"]["last"]["after"] == pytest.approx(summary["knn"]["last"])
    assert "k-NN R²" in Path("run/report.html").read_text("utf-8")
    words = "train", "refine", "--data", "known", "--examples", table
    assert "only examples of classes" in dino(*words, "--set", "model.init=run", status=2).stderr


def test_select_picks_other_images_and_its_page_takes_numbers(weights):
    table = write_numbers("known", 12)
    write_numbers("known/more", 10, seed=1)
    images = sorted(Path("known").rglob("*.png"))
    picks = dinocli.select(images, 4, weights, examples=table, page="p.html")
    assert len(set(picks)) == 4 and all("more" in path for path in picks)
    assert (data_of("p.html")["entry"], data_of("p.html")["classes"]) == ("typed", [])
