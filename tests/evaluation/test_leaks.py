"""Patients, copies and mismatched files, none of which may flatter a score or a promise."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from dinocli.embedding import copies
from dinocli.weights.native import save_weights
from tests.helpers import dicom, json_lines, picture, random_model, save, scene


def shots(subjects=12, each=5):
    """Pictures of one subject are alike without being copies. Its class cannot be seen."""
    for subject in range(subjects):
        for shot in range(each):
            own = picture([subject, shot], (32, 32))
            yield subject, shot, "ab"[subject % 2], Image.blend(picture(subject, (32, 32)), own, 0.3)


def write_table(*columns, order=None):
    rows = []
    for subject, shot, label, image in shots():
        path = save(image, Path(f"d/{np.random.default_rng([subject, shot]).integers(10**9)}.png"))
        rows.append(",".join([str(path), label, *[f"s{subject}"] * len(columns)]))
    rows = rows if order is None else np.random.default_rng(order).permutation(rows)
    Path("t.csv").write_text("\n".join([",".join(["path", "label", *columns]), *rows]))
    return "t.csv"


@pytest.fixture
def top1(dino, weights):
    def score(*sources, command="knn-eval"):
        model = ["-m", weights] * (Path(sources[0]).suffix not in (".npz", ".npy", ".jsonl"))
        return json.loads(dino(command, *sources, *model, "--json").stdout)["models"][0]["results"][0]["top1"]

    return score


@pytest.fixture
def promise(dino, weights):
    def expected(examples):
        result = dino("predict", examples, "--examples", examples, "-m", weights, "--json")
        return json.loads(result.stdout)["expected_accuracy"]

    return expected


@pytest.mark.parametrize("column", ["patient_id", "Slide", "specimen_id", "Subject ID"])
def test_a_lone_column_that_names_a_subject_is_the_group(dino, weights, top1, promise, column):
    leaky, honest = top1(write_table()), (top1(write_table("group")), promise("t.csv"))
    assert (top1(write_table(column)), promise("t.csv")) == honest and honest[0] < leaky - 20
    dino("embed", "t.csv", "-m", weights, "-o", "e.npz")
    assert top1("e.npz") == honest[0]


def test_several_such_columns_are_refused(dino, weights, top1):
    table = write_table("patient_id", "slide_id")
    assert "--group-column" in dino("knn-eval", table, "-m", weights, status=2).stderr
    assert top1(table, "--group-column", "patient_id") == top1(write_table("group"))


@pytest.mark.parametrize("columns", [[], ["specimen_id"]])
def test_a_threshold_does_not_depend_on_the_order_of_rows(dino, weights, images, columns):
    def threshold(*columns, order):
        table = write_table(*columns, order=order)
        words = [images / "red", "--normal", table, "-m", weights, "--size", 16, "--json"]
        return json.loads(dino("anomalies", *words).stdout)["threshold"]

    assert threshold(*columns, order=1) == threshold(*["group"] * len(columns), order=2)


def test_a_normal_image_is_not_scored_against_itself(dino, weights, images):
    shutil.copytree(images / "red", "d")
    shutil.copy(images / "blue/00.png", "d/odd.png")
    shutil.copy("d/odd.png", "odd.png")
    rows = json_lines(dino("anomalies", "d", "odd.png", "--normal", "d", "-m", weights, "--size", 16).stdout)
    scores = {row["path"]: row["score"] for row in rows}
    assert (
        scores.pop("odd.png") == scores.pop("d/odd.png") > max(scores.values()) and min(scores.values()) > 0
    )


def test_of_several_classes_only_the_sound_one_is_normal(dino, weights, images):
    shutil.copytree(images / "red", "d/good"), shutil.copytree(images / "blue", "d/scratch")
    result = dino("anomalies", images / "green", "--normal", "d", "-m", weights, "--size", 16, "--json")
    assert json.loads(result.stdout)["normal"] == 12


@pytest.mark.parametrize(("name", "is_group"), [("patient_{}", True), ("P{:03}", True), ("{}0X", False)])
def test_folders_of_patients_within_classes_are_groups(top1, name, is_group):
    for subject, shot, label, image in shots():
        save(image, Path(f"f/{label}/{name.format(subject + 1)}/{shot}.png"))
    assert top1("f") == top1(write_table(*["group"] * is_group))


def write_scans(folder, ids, which=range(5)):
    for subject, shot, label, image in shots():
        if shot in which:
            fields = {"PatientID": ids.format(subject), "PatientName": f"Name^Spelled{shot}"}
            dicom(f"{folder}/{label}/{subject}-{shot}.dcm", np.array(image), "RGB", **fields)


@pytest.mark.parametrize("ids", ["ANON{:04}", "Anonymous-{}", "{}7"])
def test_a_dicom_patient_is_its_id(top1, ids):
    write_scans("scans", ids)
    assert top1("scans") == top1(write_table("group"))


def test_files_made_apart_know_their_shared_patients_or_are_refused(dino, weights, top1, monkeypatch):
    write_scans("train", "ID77{}", range(3)), write_scans("test", "ID77{}", range(3, 5))
    for name in ("train", "test"):
        dino("embed", name, "-m", weights, "-o", f"{name}.jsonl")
    assert top1("train.jsonl", "test.jsonl") == top1("train", "test") < 75
    monkeypatch.setenv("XDG_CONFIG_HOME", str(Path("elsewhere").absolute()))
    dino("embed", "test", "-m", weights, "-o", "other.jsonl")
    assert "patients differently" in dino("knn-eval", "train.jsonl", "other.jsonl", status=2).stderr
    ours, theirs = (json_lines(Path(name).read_text()) for name in ("test.jsonl", "other.jsonl"))
    # So nobody without the key can find an ID by trying them all.
    assert not {row["group"][-16:] for row in ours} & {row["group"][-16:] for row in theirs}
    assert "ID77" not in Path("test.jsonl").read_text()


COPIES = {
    "same.png": lambda image: image,
    "saved.jpg": lambda image: image,
    "half.png": lambda image: image.reduce(2),
    "bright.png": lambda image: ImageEnhance.Brightness(image).enhance(1.1),
    "flipped.png": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "turned.png": lambda image: image.transpose(Image.Transpose.ROTATE_90),
}


def textured(seed):
    grain = np.random.default_rng(seed).integers(60, 200, (16, 16, 1), np.uint8).repeat(3, 2)
    return Image.blend(picture(seed, (96, 96)), Image.fromarray(grain).resize((96, 96)), 0.5)


@pytest.mark.parametrize("kind", ["same.png", "saved.jpg", "half.png"])
def test_copies_do_not_vote_for_each_other(dino, weights, top1, promise, kind):
    rows = ["path,label,group"]
    for seed in range(40):
        folder = Path("f", label := "ab"[seed % 2])
        rows.append(f"{save(textured(seed), folder / f'{seed}.png')},{label},{seed}")
        rows.append(f"{save(COPIES[kind](textured(seed)), folder / f'{seed}-{kind}')},{label},{seed}")
    Path("t.csv").write_text("\n".join(rows))
    dino("embed", "f", "-m", weights, "-o", "e.npz")
    assert top1("f") == top1("e.npz") == top1("t.csv") < 70
    assert top1("f", command="linear-eval") < 70 and promise("f") < 70


def test_a_copy_across_splits_does_not_count(top1):
    for seed in range(40):
        for split in ("train", "test"):
            save(textured(seed), Path(f"f/{split}/{'ab'[seed % 2]}/{split}{seed}.png"))
    assert top1("f", "-k", 1) < 70


def test_duplicates_finds_the_copies_and_nothing_else(dino, weights):
    for seed in range(60):
        save(textured(seed), Path(f"d/{seed}.png"))
    wanted = [
        {f"d/{seed}.png", str(save(change(textured(seed)), Path("d", kind)))}
        for seed, (kind, change) in enumerate(COPIES.items())
    ]
    dino("embed", "d", "-m", weights, "-o", "e.npz")
    found = [set(row["paths"]) for row in json_lines(dino("neighbors", "e.npz", "--duplicates").stdout)]
    assert sorted(found, key=sorted) == sorted(wanted, key=sorted)


def test_a_large_set_is_compared_a_batch_at_a_time(dino, weights, monkeypatch):
    wanted = [
        {str(save(textured(seed), Path(f"d/{name}{seed}.{name}"))) for name in ("png", "jpg")}
        for seed in range(60)
    ]
    dino("embed", "d", "-m", weights, "-o", "e.npz")
    held, read = [], copies.thumbnails
    monkeypatch.setattr(copies, "_MOST_READ", 30)
    monkeypatch.setattr(
        copies, "thumbnails", lambda source, rows: held.append(len(rows)) or read(source, rows)
    )
    found = [set(row["paths"]) for row in json_lines(dino("neighbors", "e.npz", "--duplicates").stdout)]
    assert sorted(found, key=sorted) == sorted(wanted, key=sorted)
    assert len(held) > 2 and max(held) < 60


def test_frames_from_a_fixed_camera_are_no_copies(dino, weights):
    for seed in range(20):
        noise = np.random.default_rng(seed).normal(0, 3, (96, 96, 3))
        save(Image.fromarray((scene(0, 96, 96) + noise).clip(0, 255).astype(np.uint8)), Path(f"d/{seed}.png"))
    dino("embed", "d", "-m", weights, "-o", "e.npz")
    assert not dino("neighbors", "e.npz", "--duplicates").stdout


def test_a_chain_is_no_group_of_duplicates(dino):
    angles = np.arange(30) * 0.1
    vectors = np.stack([np.cos(angles), np.sin(angles)], 1)
    np.savez("e.npz", embeddings=vectors, paths=np.arange(30).astype(str))
    groups = json_lines(dino("neighbors", "e.npz", "--duplicates", 0.95).stdout)
    assert groups
    for members in (vectors[np.int64(group["paths"])] for group in groups):
        assert (members @ members.T).min() >= 0.95


@pytest.mark.parametrize("suffix", [".npy", ".csv", ".jsonl"])
def test_files_of_different_models_are_refused(dino, weights, images, suffix):
    save_weights(random_model(seed=1, registers=2), Path("other.safetensors"))
    dino("embed", images, "-m", weights, "-o", f"a{suffix}")
    dino("embed", images, "-m", "other.safetensors", "-o", f"b{suffix}")
    for command in (["knn-eval"], ["linear-eval"], ["neighbors"], ["predict", "--examples"]):
        assert "not embedded alike" in dino(*command, f"a{suffix}", f"b{suffix}", status=2).stderr


@pytest.mark.parametrize("command", ["knn-eval", "linear-eval"])
def test_small_classes_can_win(top1, command):
    rng = np.random.default_rng(0)
    for name, sizes in (("train", [1, 2, 60]), ("test", [5, 5, 5])):
        labels = np.repeat(range(3), sizes)
        vectors = 1 + 1.5 * np.eye(16)[labels] + rng.normal(0, 0.1, (len(labels), 16))
        np.savez(f"{name}.npz", embeddings=vectors, labels=labels)
    assert top1("train.npz", "test.npz", command=command) == 100
