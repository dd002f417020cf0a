"""No command replaces a file unasked, and no image drops out of an output unseen."""

import csv
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from dinocli.files import output, write_text
from tests.helpers import TINY, dicom, json_lines, picture, save, write_classes

WRITERS = {
    "e.npz": "embed IMAGES -m MODEL",
    "e.npy": "embed IMAGES -m MODEL",
    "e.jsonl": "embed IMAGES -m MODEL",
    "e.csv": "embed IMAGES -m MODEL",
    "e.parquet": "embed IMAGES -m MODEL",
    "p.csv": "predict IMAGES --examples IMAGES -m MODEL",
    "a.jsonl": "anomalies IMAGES --normal IMAGES --size 16 -m MODEL",
    "m.pth": "export MODEL -f dinov2",
    "m.onnx": "export MODEL -f onnx",
    "pca.png": "visualize pca IMAGES -m MODEL",
    "attention.png": "visualize attention IMAGES -m MODEL",
    "crops.png": "visualize crops IMAGES --recipe RECIPE",
}


@pytest.fixture
def words(images, weights):
    named = {"IMAGES": images, "MODEL": weights, "RECIPE": TINY}
    return lambda name: [named.get(word, word) for word in WRITERS[name].split()]


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", WRITERS)
def test_a_named_file_needs_overwrite(dino, words, name):
    Path(name).write_text("precious")
    assert "--overwrite" in dino(*words(name), "-o", name, status=2).stderr
    assert Path(name).read_text() == "precious" and os.listdir() == [name]
    if name != "m.onnx":  # which is slow, and shares its writer with m.pth
        dino(*words(name), "-o", name, "--overwrite")
        assert Path(name).read_bytes() != b"precious" and not list(Path().glob(".dino-partial-*"))


@pytest.mark.parametrize("name", WRITERS)
def test_an_unwritable_output_is_refused_before_the_model_is_loaded(dino, words, weights, name):
    Path("file").touch()
    arguments = ["no-such-model" if word == weights else word for word in words(name)]
    assert "Cannot write" in dino(*arguments, "-o", f"file/{name}", status=2).stderr


@pytest.mark.parametrize("companion", ["e.paths.txt", "e.labels.csv", "e.npy.json"])
def test_files_beside_an_array_need_overwrite_too(dino, words, companion):
    Path(companion).write_text("precious")
    assert companion in dino(*words("e.npy"), "-o", "e.npy", status=2).stderr


def test_a_default_name_gets_a_number(dino, words):
    dino(*words("p.csv"), "--json")
    Path("predictions.csv").write_text(
        corrected := Path("predictions.csv").read_text().replace("red", "pink")
    )
    assert json.loads(dino(*words("p.csv"), "--json").stdout)["file"] == "predictions-2.csv"
    assert Path("predictions.csv").read_text() == corrected and len(table("predictions-2.csv")) == 36


@pytest.mark.parametrize(
    "command",
    [
        "embed d/scan.npy -o d/scan.npy",
        "embed d/scan.npy -o link.npy",
        "embed t.csv -o t.csv",
        "predict d --examples t.csv -o t.csv",
        "visualize pca d -o d/red/00.png",
        "anomalies d/red --normal d/blue --maps d/red",
        "export m.safetensors -f dinov2 -o m.safetensors",
    ],
)
def test_an_input_is_never_replaced(dino, weights, command):
    write_classes(Path("d"), 5)
    np.save("d/scan.npy", np.array(picture(0)))
    os.link("d/scan.npy", "link.npy")
    shutil.copy(weights, "m.safetensors")
    Path("t.csv").write_text("path,label\nd/red/00.png,a\nd/blue/00.png,b\n")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    model = [] if command.startswith("export") else ["-m", weights]
    assert "never replaced" in dino(*command.split(), *model, "--overwrite", status=2).stderr
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


def test_stale_partial_folders_are_removed(dino, words):
    save(picture(0), Path(".dino-partial-0123/half.png"))
    dino(*words("e.npz"), "-o", "e.npz")
    assert os.listdir() == ["e.npz"]


def test_commands_that_write_to_one_folder_do_not_sweep_each_other_away(tmp_path):
    folder = tmp_path / "results"
    folder.mkdir()

    def write(number):
        with output("embed", folder / f"{number}.txt", overwrite=False) as out:
            out.staged.write_text(str(number))
        write_text(folder / f"{number}.json", str(number))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(150)))
    found = {path.name: path.read_text() for path in folder.iterdir()}
    assert found == {f"{number}.{suffix}": str(number) for number in range(150) for suffix in ("txt", "json")}


def test_a_logo_hides_no_dicom(dino, weights):
    for number in range(6):
        dicom(f"d/IM{number}")
    save(picture(0), Path("d/logo.jpg"))
    assert len(json_lines(dino("embed", "d", "-m", weights).stdout)) == 7


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("command", [["predict", "--examples"], ["anomalies", "--size", 16, "--normal"]])
def test_an_unreadable_file_gets_a_row_with_the_reason(dino, images, weights, command, suffix):
    save(picture(0), Path("d/5.png"))
    for number in {*range(11)} - {5}:
        Path(f"d/{number}.png").write_bytes(b"no picture")
    summary = json.loads(dino(*command, images, "d", "-m", weights, "-o", f"r.{suffix}", "--json").stdout)
    if suffix == "parquet":
        rows = pytest.importorskip("pyarrow.parquet").read_table("r.parquet").to_pylist()
    else:
        rows = table("r.csv") if suffix == "csv" else json_lines(Path("r.jsonl").read_text())
    assert (summary["images"], summary["skipped_files"]) == (1, 10)
    assert [row["path"] for row in rows] == sorted(f"d/{number}.png" for number in range(11))
    for row in rows:
        answer = row["label" if "label" in row else "anomalous"]
        assert bool(row["error"]) == (answer in ("", None)) == (row["path"] != "d/5.png")


@pytest.mark.parametrize("command", ["knn-eval", "linear-eval"])
@pytest.mark.parametrize("source", ["d", "e.npz", "e.npy", "e.csv", "e.parquet", "e.jsonl"])
def test_a_score_counts_the_skipped_files(dino, weights, command, source):
    (write_classes(Path("d"), 4) / "red/cut.png").write_bytes(b"no picture")
    if source != "d":
        dino("embed", "d", "-m", weights, "-o", source)
    result = dino(command, source, *["-m", weights] * (source == "d"), "--json")
    assert json.loads(result.stdout)["skipped_files"] == 1


def test_our_maps_are_not_taken_for_images(dino, images, weights):
    for seed in range(12):
        save(picture(seed), Path(f"new/IMG_{seed:04}.png"))
    command = ["anomalies", "new", "--normal", images / "red", "-m", weights, "--size", 16]
    assert len(json_lines(dino(*command, "--maps", "new/maps").stdout)) == 12
    assert len(list(Path("new/maps").glob("*.*g"))) == 12
    assert len(json_lines(dino(*command).stdout)) == 12
    save(picture(0), Path("new/maps/own.png"))
    assert len(json_lines(dino(*command).stdout)) == 13


def test_the_report_names_no_folder_of_this_machine(dino, images, weights, tmp_path):
    dino("train", TINY, "--data", images, "--eval-data", images, "--set", f"model.init={weights}")
    page = Path("runs/tiny/report.html").read_text(encoding="utf-8")
    assert weights.name in page and str(tmp_path.parent) not in page and str(Path(TINY).parent) not in page


@pytest.mark.parametrize("out", ["p.csv", "out/deep/p.csv", "../beside/p.csv"])
def test_predictions_can_be_read_back_from_where_they_are(dino, weights, out, monkeypatch):
    write_classes(Path("work/d"), 4)
    monkeypatch.chdir("work")
    dino("predict", "d", "--examples", "d", "-m", weights, "-o", out)
    assert all((Path(out).parent / row[key]).is_file() for row in table(out) for key in ("path", "nearest"))
    assert json.loads(dino("knn-eval", out, "-m", weights, "--json").stdout)["queries"] == 12
