"""Anomalies: the score, the threshold, the regions, and judging them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.distance import mahalanobis
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.neighbors import NearestNeighbors

import dinocli
from dinocli.data.finding import find_images
from dinocli.embedding.patches import Stitched, patch_grids
from dinocli.heads import normal
from dinocli.heads.anomalies import best_cut, outline
from dinocli.options import Options
from dinocli.tasks.anomaly_detection import AnomalyDetector, embedder_to_learn_with
from tests.helpers import json_lines, picture, save
from tests.support.plates import mark_of, plate, write_plates

CPU = torch.device("cpu")


@pytest.fixture
def check(dino, weights, monkeypatch):
    monkeypatch.setattr(normal, "_TURNS", ())  # they take most of the time, and have their own test
    write_plates(".")

    def run(*words, normal="good", **options):
        return dino("anomalies", *words, "--normal", normal, "-m", weights, "--size", 48, **options)

    return run


def grids(count, seed, shots=1):
    generator = torch.Generator().manual_seed(seed)
    objects = torch.randn(count, 4, 5, 6, generator=generator).repeat_interleave(shots, 0)
    return (objects + 0.01 * torch.randn(objects.shape, generator=generator)).half()


def calibrated(images):
    bank, rows = normal.Coreset(CPU), np.arange(len(images))
    for row, grid in enumerate(images):
        bank.add(grid, row)
    return normal.Calibration(bank, dict(enumerate(images)), [], 20, rows)


def test_distances_are_scipys_mahalanobis_from_scikit_learns_neighbours():
    images, query = grids(8, 0), grids(1, 1)[0].float()
    patches = images.flatten(1, 2).double().numpy()
    mean = patches.mean((0, 1))

    def residuals(own, others):
        search = NearestNeighbors(n_neighbors=1, metric="cosine").fit(
            (others := others.reshape(-1, 6)) - mean
        )
        return own - others[search.kneighbors(own - mean)[1][:, 0]]

    usual = np.concatenate([residuals(patches[row], np.delete(patches, row, 0)) for row in range(8)])
    covariance = usual.T @ usual / len(usual)
    inverse = np.linalg.inv(covariance + np.eye(6) * covariance.diagonal().mean())
    typical = np.mean([mahalanobis(each, 0 * each, inverse) ** 2 for each in usual]) ** 0.5
    theirs = [
        mahalanobis(each, 0 * each, inverse) for each in residuals(query.flatten(0, 1).numpy(), patches)
    ]
    np.testing.assert_allclose(calibrated(images).head(query).flatten(), theirs / typical, rtol=2e-3)


@pytest.mark.parametrize("shots", [1, 5])
def test_false_alarms_come_at_the_stated_rate_even_with_several_shots_of_each_object(shots):
    rates = []
    for seed in range(10):
        scorer = calibrated(images := grids(40, seed, shots))
        head = scorer.head
        head.held_out = torch.tensor([scorer.score(grid, row) for row, grid in enumerate(images)])
        threshold = head.threshold_for(0.1)
        rates += [head.score(head(each)) > threshold.score for each in grids(100, 100 + seed)]
    assert np.mean(rates) == pytest.approx(threshold.false_alarms, abs=0.045)


def test_a_full_bank_keeps_the_rare_patches(monkeypatch):
    monkeypatch.setattr(normal, "CAPACITY", 200)
    bank, generator = normal.Coreset(CPU), torch.Generator().manual_seed(0)
    for owner in range(50):
        grid = torch.randn(10, 10, 50, generator=generator)
        grid[3, 3, owner] = 100
        bank.add(grid, owner)
    patches = bank.columns["patches"]
    assert len(patches) == 200 and (patches > 50).any(0).all()


def test_a_mark_is_found_outlined_and_drawn(check):
    save(plate(98, (84, 36, 96, 48)), Path("new/marked.png"))
    save(plate(200), Path("new/sound.png"))
    arguments = "new", "--maps", "maps", "--regions", "regions", "--threshold", 3
    marked, sound = json_lines(check(*arguments).stdout)
    assert marked["anomalous"] and not sound["anomalous"] and (marked["regions"], sound["regions"]) == (1, 0)
    mask = Image.open("regions/marked.png")
    assert mask.size == (96, 48) and not np.any(Image.open("regions/sound.png"))
    assert marked["region_boxes"] == [list(mask.getbbox())] and marked["region_areas"] == [
        np.count_nonzero(mask)
    ]
    assert np.abs(np.subtract(mask.getbbox(), (84, 36, 96, 48))).max() <= 6
    hot, cool = (np.array(Image.open(f"maps/{name}.png"))[:48, :96] for name in ("marked", "sound"))
    assert hot[42, 90].sum() > cool.sum(2).max() + 100
    assert [(each == (0, 255, 255)).all(2).any() for each in (hot, cool)] == [True, False]


def test_a_glaring_mark_is_cut_at_half_its_peak_and_hides_no_faint_one():
    distances = torch.ones(1, 20, 20)
    distances[0, 2:11, 2:11], distances[0, 6, 6], distances[0, 16, 16] = 3, 20, 3
    _, regions = outline(Stitched((20, 20), [((0, 0, 20, 20), distances)]), 2)
    assert regions == [(1, (6, 6, 7, 7)), (1, (16, 16, 17, 17))]


@pytest.mark.parametrize("count", [1, 4])
def test_too_few_normal_images_give_scores_and_maps_but_no_verdict(check, count):
    for seed in range(count):
        save(plate(seed), Path(f"few/{seed}.png"))
    result = check("test", "--maps", "maps", normal="few")
    rows = json_lines(result.stdout)
    assert min(row["score"] for row in rows[:6]) > max(row["score"] for row in rows[6:])
    assert {row["anomalous"] for row in rows} == {None} and "no verdicts" in result.stderr
    assert len(list(Path("maps").glob("*.png"))) == 12
    assert "A threshold takes 5" in check("test", "--false-alarms", 0.1, normal="few", status=2).stderr
    cut = (rows[0]["score"] + rows[-1]["score"]) / 2
    rows = json_lines(check("test/bad/100.png", "test/good/205.png", "--threshold", cut, normal="few").stdout)
    assert [row["anomalous"] for row in rows] == [True, False]


def test_the_rate_is_corrected_for_few_normal_images_and_their_copies(check):
    for seed in range(9):
        save(picture(seed % 6), Path(f"six/{seed}.png"))
    result = check("test", "--json", normal="six")
    assert (
        json.loads(result.stdout)["false_alarms"] == 1 / 7 and "cannot be kept under 14.3%" in result.stderr
    )


def test_identical_normal_images_still_tell_a_mark(check):
    for seed in range(6):
        save(plate(0), Path(f"same/{seed}.png"))
    save(plate(0, mark_of(0)), Path("marked.png"))
    marked, same = json_lines(check("marked.png", "good/00.png", normal="same").stdout)
    assert marked["score"] > 10 * same["score"]


def test_with_tiles_the_rate_and_the_verdict_are_for_a_file(check):
    for seed in range(300, 314):
        save(plate(seed), Path(f"test/good/{seed}.png"))
    result = check("test", "--tile", 40, "--size", 20, "-o", "rows.jsonl", "--json")
    summary, rows = json.loads(result.stdout), json_lines(Path("rows.jsonl").read_text())
    flagged = {row["path"] for row in rows if row["anomalous"]}
    assert all(row["file_anomalous"] == (row["path"] in flagged) for row in rows)
    assert (summary["files"], summary["anomalous_files"]) == (26, len(flagged))
    assert sum("bad" in path for path in flagged) == 6 and len(flagged) <= 6 + 3
    # An untrained network spreads a glaring mark over its whole tile, so there may be specks beside it.
    own = (row for row in rows if row["path"] == "test/bad/100.png")
    _, box = max(pair for row in own for pair in zip(row["region_areas"], row["region_boxes"], strict=True))
    assert np.abs(np.subtract(box, mark_of(100))).max() <= 8


@pytest.mark.parametrize("is_turned", [False, True])
def test_turns_are_learned_only_if_the_normal_images_show_them(weights, is_turned):
    def stripes(seed, quarters):
        pixels = np.array(plate(seed, size=(48, 48)))
        pixels[::4] = 250
        return Image.fromarray(np.rot90(pixels, quarters))

    for seed in range(8):
        save(stripes(seed, seed * is_turned), Path(f"good/{seed}.png"))
    save(stripes(0, 1), Path("turned.png"))
    found = dinocli.anomalies("turned.png", "good", weights, size=48)
    score = found["scores"][0]["score"]
    assert score < 0.1 if is_turned else score > 1.5 * found["threshold"]


@given(
    st.lists(st.integers(0, 9), min_size=2, max_size=20),
    st.lists(st.integers(0, 12), min_size=1, max_size=20),
)
def test_the_balanced_threshold_is_the_best_on_scikit_learns_curve(sound, faulty):
    sound, faulty = np.array(sound, float), np.array(faulty, float)
    alarms, found, _ = roc_curve([0] * len(sound) + [1] * len(faulty), [*sound, *faulty])
    cut = best_cut(sound, faulty)
    assert (faulty > cut).mean() - (sound > cut).mean() == pytest.approx((found - alarms).max())


def test_labelled_queries_are_judged_as_in_scikit_learn(check, weights):
    for seed in range(100, 103):  # marks that cannot be seen
        save(plate(seed), Path(f"test/bad/{seed}.png"))
    result = check("test", "-o", "rows.jsonl", "--json")
    judged, rows = json.loads(result.stdout)["judged"], json_lines(Path("rows.jsonl").read_text())
    truth, scores = ["bad" in row["path"] for row in rows], [row["score"] for row in rows]
    assert judged["auroc"] == pytest.approx(100 * roc_auc_score(truth, scores)) and judged["auroc"] < 100
    in_use, no_misses, _, no_alarms = judged["thresholds"]
    assert in_use["misses"] == sum(not row["anomalous"] for row in rows[:6]) > 0
    assert in_use["false_alarms"] == sum(row["anomalous"] for row in rows[6:])
    assert (
        no_misses["misses"] == no_alarms["false_alarms"] == 0
        and f"AUROC is {judged['auroc']:.1f}" in result.stderr
    )

    good, queries = find_images(["good"]), find_images(["test"])
    detector = AnomalyDetector.fit(
        good, embedder_to_learn_with([str(weights)], options := Options(size=48), []), options.progress
    )
    maps = [
        torch.nn.functional.interpolate(
            detector.head(each.grid)[None, None], (48, 96), mode="bilinear"
        ).numpy()
        for each in patch_grids(detector.embedder, queries, lambda _: None)
    ]
    masks = [np.array(Image.open(f"masks/{seed}.png")) > 0 for seed in range(100, 106)] + [
        np.zeros((48, 96), bool)
    ] * 6
    assert judged["pixel_auroc"] == pytest.approx(
        100 * roc_auc_score(np.ravel(masks), np.ravel(maps)), abs=0.05
    )

    Path("rows.csv").write_text(
        "path,result\n"
        + "".join(f"{row['path']},{'NG' if bad else 'OK'}\n" for row, bad in zip(rows, truth, strict=True))
    )
    for words in (["test/good", "test/bad"], ["rows.csv", "--label-column", "result"]):
        assert json.loads(check(*words, "--json").stdout)["judged"] == judged
    assert json.loads(check("test/bad", "--json").stdout)["judged"] is None


def test_true_masks_are_found_as_in_mvtec_or_named_and_never_replaced(check):
    def pixel_auroc(*words):
        return json.loads(check("test", *words, "--json").stdout)["judged"]["pixel_auroc"]

    expected = pixel_auroc()
    assert "holds some of the inputs" in check("test", "--regions", "masks", "--overwrite", status=2).stderr
    for mask in sorted(Path("masks").iterdir()):
        save(Image.open(mask), Path(f"ground_truth/bad/{mask.stem}_mask.png"))
    Path("masks").rename("elsewhere")
    assert pixel_auroc() == expected > 90
    Image.new("L", (9, 9)).save("ground_truth/bad/103_mask.png")
    assert pixel_auroc() is None and "9 × 9" in check("test", "--masks", "ground_truth", status=2).stderr
    shutil.rmtree("ground_truth")
    assert pixel_auroc() is None and pixel_auroc("--masks", "elsewhere") == expected
    Path("elsewhere/101.png").unlink()
    assert "no mask for test/bad/101.png" in check("test", "--masks", "elsewhere", status=2).stderr


def test_faulty_examples_set_the_threshold_and_are_not_judged(check):
    Path("few").mkdir()
    for seed in (100, 101):
        shutil.copy(f"test/bad/{seed}.png", "few")
    usual, chosen = (
        json.loads(check("test", *words, "--json").stdout) for words in ([], ["--faulty", "few"])
    )
    assert chosen["threshold"] > 1.5 * usual["threshold"] and chosen["anomalous"] == 6
    assert (usual["judged"]["faulty"], chosen["judged"]["faulty"]) == (6, 4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("test --faulty test/bad --threshold 2", "Give one of them"),
        ("test --threshold nan", "a score of 0 or more"),
        ("test --faulty test", "holds the sound images of good"),
        ("test/bad --masks masks", "is for judging"),
        ("test --maps out --regions out/", "name one place"),
        ("", "Give IMAGES"),
        ("--save p.safetensors --maps maps", "--maps would apply to IMAGES"),
        ("--save p.onnx", "ends in .safetensors"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(check, words, message):
    assert message in check(*words.split(), status=2).stderr
