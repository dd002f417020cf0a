import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dinocli.heads.probe import assign_folds
from dinocli.weights.native import save_weights
from tests.helpers import json_lines, random_model
from tests.support.scores import top1, write_features


def row_of(path):
    return int(path.rpartition("/")[2])


@pytest.mark.parametrize("own_rows", [True, False])
def test_neighbours_equal_scikit_learns(dino, own_rows):
    (vectors, _), (queries, _) = write_features("a.npz", 0, 90), write_features("q.npz", 1, 40)
    cosines, rows = (
        NearestNeighbors(n_neighbors=7, metric="cosine")
        .fit(vectors)
        .kneighbors(None if own_rows else queries)
    )
    results = json_lines(dino("neighbors", "a.npz", *["q.npz"] * (not own_rows), "-k", 7).stdout)
    assert [[row_of(found["path"]) for found in result["neighbors"]] for result in results] == rows.tolist()
    np.testing.assert_allclose(
        [[found["cosine"] for found in result["neighbors"]] for result in results], 1 - cosines, atol=2e-6
    )


@given(st.integers(0, 2**31), st.sampled_from([0.6, 0.75, 0.85]))
def test_with_a_cosine_every_pair_in_a_group_is_so_alike_and_no_pair_is_left(dino, seed, cosine):
    vectors, _ = write_features("a.npz", seed, 90)
    cosines, found = cosine_similarity(vectors), dino("neighbors", "a.npz", "--duplicates", cosine).stdout
    groups = [list(map(row_of, group["paths"])) for group in json_lines(found)]
    assert all(cosines[np.ix_(rows, rows)].min() >= cosine - 1e-5 for rows in groups)
    left = np.setdiff1d(range(90), [row for rows in groups for row in rows])
    assert len(left) + sum(map(len, groups)) == 90
    assert (np.triu(cosines[np.ix_(left, left)], 1) < cosine).all()


def test_query_images_follow_the_file_and_other_settings_are_refused(dino, images, weights):
    query = images / "red/03.png"
    dino("embed", images, "-m", weights, "--size", "24x16", "--fit", "pad", "-o", "a.npz")
    (result,) = json_lines(dino("neighbors", "a.npz", query, "-k", 99).stdout)
    assert len(result["neighbors"]) == 36 and result["neighbors"][0] == {
        "path": str(query),
        "label": "red",
        "cosine": pytest.approx(1, abs=1e-3),
    }
    save_weights(random_model(seed=1), Path("other.safetensors"))
    assert (
        "different weights" in dino("neighbors", "a.npz", query, "-m", "other.safetensors", status=2).stderr
    )
    dino("embed", query, "-m", weights, "-o", "q.npz")
    assert "fit pad and squash" in dino("neighbors", "a.npz", "q.npz", status=2).stderr
    dino("embed", images, "-m", weights, "-o", "a.csv")
    Path("a.csv.json").unlink()
    assert "does not record its model" in dino("neighbors", "a.csv", query, status=2).stderr


def probe(dino, *arguments):
    return json.loads(dino("linear-eval", *arguments, "--json").stdout)


@pytest.mark.parametrize("seed", [0, 1])
def test_the_probe_equals_scikit_learns_and_never_tunes_on_the_queries(dino, seed):
    references, queries = write_features("r.npz", seed, 400), write_features("q.npz", 9, 2000)
    (result,) = probe(dino, "r.npz", "q.npz")["models"][0]["results"]
    judge = make_pipeline(StandardScaler(), LogisticRegression(C=result["C"], max_iter=1000)).fit(*references)
    assert result["top1"] == pytest.approx(100 * judge.score(*queries), abs=0.3)
    np.savez("noise.npz", embeddings=queries[0], labels=np.roll(queries[1], 1).astype(str))
    assert probe(dino, "r.npz", "noise.npz")["models"][0]["results"][0]["C"] == result["C"]


def test_the_probe_never_learns_from_a_querys_group(dino):
    # Each group's rows are alike and share a random label, so only a leak scores above chance.
    rng, groups = np.random.default_rng(0), np.arange(240) // 4
    vectors, labels = (
        rng.normal(size=(60, 90))[groups] + 0.3 * rng.normal(size=(240, 90)),
        (groups % 4).astype(str),
    )
    np.savez("leaky.npz", embeddings=vectors, labels=labels)
    np.savez("grouped.npz", embeddings=vectors, labels=labels, groups=groups.astype(str))
    assert top1(probe(dino, "leaky.npz")) > 90 and top1(probe(dino, "grouped.npz")) < 45
    assert "none is left" in dino("linear-eval", "grouped.npz", "grouped.npz", status=2).stderr


def test_folds_share_each_class_evenly():
    labels = np.arange(100) % 4
    assert (np.bincount(assign_folds(labels, np.full(100, -1)) * 4 + labels) == 5).all()


def test_the_probe_takes_images(dino, split_images, weights):
    assert "15 queries, 30 references" in dino("linear-eval", split_images, "-m", weights).stdout
