"""Saved predictors: their files, the stream, and their ONNX graphs."""

import copy
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tifffile
import torch
from PIL import Image

import dinocli
from dinocli.api import deploying
from dinocli.data.preprocessing import Preprocessing
from dinocli.errors import UserError
from dinocli.weights.native import save_weights
from tests.helpers import ROOT, json_lines, picture, random_model, save, write_classes
from tests.support.plates import mark_of, plate, write_plates

FP32 = "--precision", "fp32"
TASKS = {
    "predict": ("--examples", "secret-examples", "new"),
    "anomalies": ("--normal", "secret-examples", "test"),
}


def learn(dino, command, weights, *options):
    """Saves p.safetensors, deletes the examples, and returns the queries and their rows from the examples."""
    flag, examples, queries = TASKS[command]
    if command == "predict":
        write_classes(Path(examples), 8), write_classes(Path(queries), 3, seed=9)
    else:
        write_plates(".", normal=8, each=3).joinpath("good").rename(examples)
        options = "--size", 32, *options
    result = dino(command, queries, flag, examples, "-m", weights, "--save", "p.safetensors", *FP32, *options)
    shutil.rmtree(examples)
    rows = json_lines(result.stdout)
    return queries, [row | {"nearest": None} for row in rows] if command == "predict" else rows


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("predict", ""),
        ("predict", "--size 16x24 --pool cls+mean --layer 1 --fit pad --bands 3,1,1 --range 20 200"),
        ("predict", "--tile 16 --tile-overlap 4"),
        ("anomalies", ""),
        ("anomalies", "--tile 32 --layer 1 --bands 1 --false-alarms 0.3"),
    ],
)
def test_a_saved_predictor_answers_as_its_examples_did(dino, weights, command, options):
    queries, rows = learn(dino, command, weights, *options.split())
    assert json_lines(dino(command, queries, "-m", "p.safetensors", *FP32).stdout) == rows
    content = Path("p.safetensors").read_bytes()
    assert b"secret" not in content and weights.parent.name.encode() not in content
    paths = "\r\n".join(dict.fromkeys(row["path"] for row in rows))
    assert json_lines(dino(command, "-", "-m", "p.safetensors", *FP32, input=paths).stdout) == rows


@pytest.mark.parametrize("command", TASKS)
def test_a_predictor_is_a_model_and_an_object(dino, weights, command):
    queries, rows = learn(dino, command, weights, "--precision", "auto")
    predictor, key = dinocli.load_model("p.safetensors"), "label" if command == "predict" else "anomalous"
    for row in rows[0], rows[-1]:
        by_path = predictor.predict(row["path"])
        assert by_path[key] == row[key]
        for image in Image.open(row["path"]), np.array(Image.open(row["path"])):
            assert copy.deepcopy(predictor).predict(image) == by_path | {"path": "0"}
    pixels = torch.randn(1, 3, 16, 16)
    assert torch.equal(predictor(pixels).cls, dinocli.load_model(weights)(pixels).cls)
    assert len(dinocli.embed(queries, predictor).paths) == len(rows)
    described = json.loads(dino("info", "p.safetensors", "--json").stdout)["predictor"]
    expected = "blue, green, red" if command == "predict" else str(described["threshold"]["score"])
    assert expected in dino("info", "p.safetensors").stdout
    other = next(each for each in TASKS if each != command)
    assert f"saved by dino {command}" in dino(other, queries, "-m", "p.safetensors", status=2).stderr
    assert "--size is fixed" in dino(command, queries, "-m", "p.safetensors", "--size", 24, status=2).stderr
    assert "--save" in dino(command, queries, "-m", weights, status=2).stderr


def test_a_classifier_is_saved_from_embeddings_and_answers_for_them(dino, images, weights):
    dino("embed", images, "-m", weights, "-o", "e.npz")
    dino("predict", "--examples", "e.npz", "--save", "p.safetensors")
    dino("embed", write_classes(Path("new"), 2, seed=9), "-m", weights, "-o", "new.npz")
    rows = json_lines(dino("predict", "new.npz", "-m", "p.safetensors").stdout)
    assert rows == [
        pytest.approx(row, abs=0.01) for row in dinocli.predict("new", model="p.safetensors")["predictions"]
    ]
    assert [row["label"] for row in rows] == [Path(row["path"]).parent.name for row in rows]
    dino("embed", images, "-m", weights, "-o", "other.npz", "--layer", 1)
    assert "not embedded alike" in dino("predict", "other.npz", "-m", "p.safetensors", status=2).stderr


def test_deep_images_keep_the_range_of_the_examples(dino, weights):
    for seed in range(8):
        Path("good").mkdir(exist_ok=True)
        tifffile.imwrite(f"good/{seed}.tif", np.array(plate(seed).convert("L"), np.uint16) * 16)
    tifffile.imwrite("dim.tif", np.array(plate(9).convert("L"), np.uint16) * 4)
    first = dino(
        "anomalies", "dim.tif", "--normal", "good", "-m", weights, "--size", 32, "--save", "p.safetensors"
    )
    assert json_lines(first.stdout)[0]["anomalous"]
    assert dino("anomalies", "-", "-m", "p.safetensors", input="dim.tif").stdout == first.stdout


def test_a_saved_detector_takes_another_threshold(dino, weights):
    learn(dino, "anomalies", weights)

    def summary(*words):
        return json.loads(dino("anomalies", *words, "--json").stdout)

    usual, eager = (summary("test", "-m", "p.safetensors", *words) for words in ([], ["--false-alarms", 0.5]))
    assert eager["threshold"] < usual["threshold"] and (usual["false_alarms"], eager["false_alarms"]) == (
        1 / 9,
        4 / 9,
    )
    summary("-m", "p.safetensors", "--threshold", 999, "--save", "q.safetensors")
    assert summary("test", "-m", "q.safetensors")["anomalous"] == 0 < usual["anomalous"]
    again = "-m", "p.safetensors", "--save", "p.safetensors", "--overwrite"
    assert "never replaced" in dino("anomalies", *again, status=2).stderr


def test_a_stream_answers_while_its_pipe_is_open_and_outlives_bad_files(dino, weights):
    learn(dino, "anomalies", weights)
    Path("cut.png").write_bytes(b"")
    command = [sys.executable, "-m", "dinocli", "anomalies", "-", "-m", "p.safetensors", "--maps", "maps"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(path):
            print(path, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        assert ask("cut.png")["error"] == "the file is empty" and ask("missing.png")["anomalous"] is None
        save(plate(0), Path("frame.png"))
        assert not ask("frame.png")["anomalous"] and Path("maps/frame.png").exists()
        save(plate(0, mark_of(0)), Path("frame.png"))
        assert ask("frame.png")["anomalous"] and Path("maps/frame-2.png").exists()
    assert process.returncode == 0


def test_a_stream_follows_the_limits_on_bad_files(dino, weights):
    _, rows = learn(dino, "predict", weights)
    command, paths = ("predict", "-", "-m", "p.safetensors"), "missing.png\n" * 40 + rows[0]["path"]
    assert "--max-bad-share 1" in dino(*command, input=paths, status=2).stderr
    assert "Without --strict" in dino(*command, "--strict", input=paths, status=2).stderr
    found = json_lines(dino(*command, "--max-bad-share", 1, input=paths).stdout)
    assert [row["label"] for row in found] == [None] * 40 + [rows[0]["label"]]
    assert "no images in standard input" in dino(*command, input="", status=2).stderr


def by_the_example(paths, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", "p.onnx", *paths])
    runpy.run_path(str(ROOT / "examples/onnx_predictor.py"))
    return json_lines(capsys.readouterr().out)


@pytest.mark.parametrize("options", ["", "--size 16x24 --pool mean"])
def test_a_classifiers_graph_answers_as_the_command(dino, monkeypatch, capsys, options):
    save_weights(random_model(preprocessing=Preprocessing(16, fit="crop")), Path("m.safetensors"))
    learn(dino, "predict", "m.safetensors", *options.split())
    for seed, size in enumerate([(70, 20), (9, 33), (16, 16)]):
        save(picture(seed, size, (150, 140, 100)), Path(f"new/{seed}.png"))
    dino("export", "p.safetensors", "-f", "onnx", "-o", "p.onnx", "--check-on", "new")
    ours = json_lines(dino("predict", "new", "-m", "p.safetensors", *FP32).stdout)
    for row, theirs in zip(
        ours, by_the_example([row["path"] for row in ours], monkeypatch, capsys), strict=True
    ):
        assert theirs == pytest.approx({key: row[key] for key in theirs}, abs=0.01)
    assert "predictor for onnxruntime" in dino("predict", "new", "-m", "p.onnx", status=2).stderr


@pytest.mark.parametrize("changes", [{"registers": 2}, {"rotary_base": 100.0}])
def test_a_detectors_graph_answers_as_the_command_for_any_shape(dino, monkeypatch, capsys, changes):
    save_weights(random_model(**changes), Path("m.safetensors"))
    learn(dino, "anomalies", "m.safetensors", "--threshold", 3)
    for seed, size in enumerate([(200, 20), (30, 70), (32, 32), (16, 16)]):
        save(plate(seed, (4, 4, 12, 12), size), Path(f"test/{seed}.png"))
    result = json.loads(dino("export", "p.safetensors", "-f", "onnx", "-o", "p.onnx", "--json").stdout)
    assert result["agreement"] == {"images": 32, "same_decisions": 32}
    exec(result["snippet"], {})
    ours = json_lines(dino("anomalies", "test", "-m", "p.safetensors", *FP32).stdout)
    for row, theirs in zip(
        ours, by_the_example([row["path"] for row in ours], monkeypatch, capsys), strict=True
    ):
        assert (theirs["score"], theirs["anomalous"]) == (
            pytest.approx(row["score"], rel=0.03),
            row["anomalous"],
        )
    session = onnxruntime.InferenceSession("p.onnx")
    (distances,) = session.run(["map"], {"image": np.array(plate(0, (70, 8, 82, 20)))[None]})
    _, row, column = np.unravel_index(distances.argmax(), distances.shape)
    assert distances.shape == (1, 48, 96) and 8 <= row < 20 and 70 <= column < 82
    assert float(session.get_modelmeta().custom_metadata_map["threshold"]) == 3


def test_the_threshold_holds_in_int8(dino, weights, monkeypatch, capsys):
    _, rows = learn(dino, "anomalies", weights)
    for seed in range(8):
        save(plate(50 + seed), Path(f"typical/{seed}.png"))
    dino("export", "p.safetensors", "-f", "onnx", "-o", "p.onnx", "--int8", "--calibrate", "typical")
    theirs = by_the_example([row["path"] for row in rows], monkeypatch, capsys)
    assert [row["score"] for row in theirs] == pytest.approx([row["score"] for row in rows], rel=0.08)
    assert b"MatMulInteger" in Path("p.onnx").read_bytes()
    assert (
        "dino export --int8"
        in dino("anomalies", "test", "-m", "p.safetensors", "--precision", "int8", status=2).stderr
    )


def test_an_answer_does_not_depend_on_the_images_before_it(dino, weights):
    learn(dino, "anomalies", weights)
    grey = np.asarray(plate(50).convert("L"), np.uint16)
    for name, values in {"sound": grey * 257, "dark": grey * 16, "bright": grey * 450}.items():
        Image.fromarray(values).save(f"{name}.png")
    last = [
        json_lines(dino("anomalies", "-", "-m", "p.safetensors", input=f"{first}sound.png\n").stdout)[-1]
        for first in ("", "dark.png\n", "bright.png\n")
    ]
    assert last[0] == last[1] == last[2] and last[0]["score"]
    with pytest.raises(UserError, match="--range"):  # it may be dark, or have 12 bits
        dinocli.load_model("p.safetensors").predict("dark.png")


def test_thresholds_lie_between_scores(weights):
    write_plates(".", normal=8, each=3)
    found = dinocli.anomalies("test", "good", weights, size=32, save="p.safetensors")
    held_out = dinocli.load_model("p.safetensors").saved_head.tensors["held_out"].tolist()
    scores = [*held_out, *(row["score"] for row in found["scores"])]
    cuts = [row["threshold"] for row in found["judged"]["thresholds"]]
    assert len(cuts) == 4 and all(abs(cut - score) > 1e-5 for cut in cuts for score in scores)


def test_an_export_is_checked_against_the_default_precision(dino, weights, monkeypatch):
    learn(dino, "anomalies", weights)
    saved_embedder = deploying.saved_embedder

    def rough_by_default(model, options, sets):
        embedder = saved_embedder(model, options, sets)
        if options.precision != "fp32":
            embedder.normalised = lambda pixels: 9 * torch.randn(len(pixels), 3, *pixels.shape[1:3])
        return embedder

    monkeypatch.setattr(deploying, "saved_embedder", rough_by_default)
    agreement = dinocli.export("p.safetensors", "onnx", "p.onnx", check_on="test")["agreement"]
    assert agreement["same_decisions"] < agreement["images"]


@pytest.mark.parametrize("task", ["classes", "anomalies", "masks"])
def test_no_predictor_sends_float64_to_the_device(task, monkeypatch):
    """Apple's GPU has none."""
    moved, to = [], torch.Tensor.to

    def watched(tensor, *given, **named):
        result = to(tensor, *given, **named)
        if any(isinstance(each, torch.device) for each in (*given, *named.values())):
            moved.append(result.dtype)
        return result

    monkeypatch.setattr(torch.Tensor, "to", watched)
    dinocli.load_model(ROOT / f"tests/formats/v1/{task}.safetensors").predict(picture(0))
    assert moved and torch.float64 not in moved


def test_true_masks_that_do_not_fit_the_images_are_named(weights, caplog):
    write_plates(".", normal=8, each=3)
    Path("masks/100.png").rename("masks/100_fault.png")
    assert dinocli.anomalies("test", "good", weights, size=32)["judged"]["pixel_auroc"] is None
    assert "has no mask for" in caplog.text


def test_an_image_with_no_label_is_not_faulty(weights, caplog):
    write_plates(".", normal=8, each=3)
    Path("bad.csv").write_text("path,label\ntest/bad/100.png,scratch\ntest/good/200.png,\n")
    dinocli.anomalies("test", "good", weights, faulty="bad.csv", size=32)
    assert "of the 1 faulty example that set it" in caplog.text
