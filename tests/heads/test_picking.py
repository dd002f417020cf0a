from pathlib import Path

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import dinocli
from dinocli.heads.picking import herded, like_ones_together, uncertainty
from dinocli.heads.spreading import Sample
from tests.helpers import COLOURS, picture, save
from tests.support.blobs import blobs


def test_the_first_picks_are_one_of_each_cluster_and_the_smallest_comes_last():
    vectors, labels = blobs((60, 120, 30, 90), 0.3, 1)
    picked = labels[herded(Sample(vectors, 16), 0, torch.ones(300), 4)].tolist()
    assert sorted(picked) == [0, 1, 2, 3] and picked[-1] == 2


@given(seed=st.integers(1, 999), labelled=st.integers(0, 5))
def test_each_pick_leaves_the_least_weighted_variance(seed, labelled):
    sample = Sample(blobs(10, 1, seed)[0], 16)
    weights = torch.rand(40, generator=torch.Generator().manual_seed(seed)).double()
    kernel, rows = sample.cosines(slice(None)).double(), list(range(labelled))

    def left(known):
        inverse = torch.linalg.inv(kernel[known][:, known] + 0.1 * torch.eye(len(known)))
        return float((kernel - kernel[:, known] @ inverse @ kernel[known]).diag() @ weights)

    for pick in herded(sample, labelled, weights.float(), 6):
        assert left([*rows, pick]) <= min(left([*rows, row]) for row in {*range(40)} - {*rows}) + 1e-4
        rows.append(pick)
    assert len({*rows}) == labelled + 6


def test_with_labels_it_picks_where_they_leave_doubt():
    vectors, labels = blobs(60, 0.3, 1, classes=2)
    between = (vectors[:20] + vectors[-20:]) / 2
    sample = Sample(torch.cat([vectors[::30], vectors, between]), 16)
    doubt = uncertainty(sample, torch.from_numpy(labels[::30]))
    assert doubt[-20:].mean() > 2 * doubt[:-20].mean() and herded(sample, 4, doubt, 1)[0] >= 124


def test_like_ones_stand_together():
    vectors, labels = blobs(30, 0.3, 1)
    rows = np.random.default_rng(0).permutation(120)[:20].tolist()
    ordered = like_ones_together(Sample(vectors, 16), rows)
    assert sorted(ordered) == sorted(rows) and np.count_nonzero(np.diff(labels[ordered])) == 3


def test_select_prints_different_paths_even_of_identical_images(dino, images, weights):
    for index in range(5):
        save(picture(0), Path(f"same/{index}.png"))
    assert len(set(dino("select", "same", "-n", 4, "-m", weights).stdout.splitlines())) == 4
    paths = dino("select", images, "-n", 3, "-m", weights).stdout.splitlines()
    assert {Path(path).parent.name for path in paths} == set(COLOURS)
    assert "there are 5 images" in dino("select", "same", "-n", 6, "-m", weights, status=2).stderr


def test_rounds_never_repeat_an_image_until_none_is_left(dino, images, weights):
    picked = [str(images / "red/00.png")]  # a single class is enough to go on from
    for count in (15, 15, 5):
        rows = (f"{path},{Path(path).parent.name}" for path in picked)
        Path("labels.csv").write_text("\n".join(["path,label", *rows, f"{images}/red/01.png,"]))
        more = dinocli.select(images, 15, weights, examples="labels.csv")
        assert len(more) == count and not {*more} & {*picked}
        picked += more
    assert (
        "none is left"
        in dino("select", images, "-n", 1, "--examples", images, "-m", weights, status=2).stderr
    )
