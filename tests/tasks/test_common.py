"""What holds for every task. A new task adds its examples to `CASES`, and must pass all of these."""

import copy
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import pytest

import dinocli
from dinocli.errors import UserError
from dinocli.tasks import TASKS, task_named
from dinocli.weights.loading import load_model
from dinocli.weights.native import save_predictor
from tests.helpers import ROOT, json_lines, write_classes
from tests.support.discs import write_discs
from tests.support.masks import write_marked
from tests.support.plates import write_plates
from tests.support.runtimes import assert_plain, clothes, run_in_openvino, share_alike
from tests.support.tables import write_numbers, write_tags

FP32 = "--precision", "fp32"


def classes():
    write_classes(Path("secret"), 8)
    write_classes(Path("new"), 2, seed=9)
    return "--examples", "secret"


def numbers():
    write_numbers("new", 6, seed=9)
    return "--examples", write_numbers("secret", 24)


def tags():
    write_tags("new", 6, seed=9)
    return "--examples", write_tags("secret", 24)


def masks():
    write_marked("secret", range(3))
    write_marked("marked", range(10, 16))
    Path("marked/images").rename("new")
    return "--examples", "secret", "--size", 32


def objects():
    write_discs("secret", range(4), "boxes")
    write_discs("marked", range(10, 16))
    Path("marked/images").rename("new")
    return "--examples", "secret"


def anomalies():
    write_plates(".", normal=8, each=3)
    Path("good").rename("secret")
    Path("test").rename("new")
    return "--normal", "secret", "--size", 32


CASES = {each.__name__: each for each in (classes, numbers, tags, masks, objects, anomalies)}


class Saved(NamedTuple):
    name: str
    command: str
    rows: list  # of a stream, straight from the examples
    paths: str


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return tmp_path_factory.mktemp("tasks")


@pytest.fixture(params=TASKS)
def saved(request, folders, dino, weights, short_fit):
    """The working folder gets new/ and p.safetensors, whose examples are gone. Each task is fitted once."""
    name = request.param
    command = task_named(name).command
    if not (kept := folders / name).exists():
        examples = CASES[name]()
        paths = "".join(f"{path}\n" for path in sorted(Path("new").rglob("*.png")))
        first = dino(command, "-", *examples, "-m", weights, "--save", "p.safetensors", *FP32, input=paths)
        shutil.rmtree("secret")
        Path("first.json").write_text(json.dumps([json_lines(first.stdout), paths]))
        shutil.copytree(".", kept)
    shutil.copytree(kept, ".", dirs_exist_ok=True)
    rows, paths = json.loads(Path("first.json").read_text())
    return Saved(name, command, [row | {"nearest": None} if "nearest" in row else row for row in rows], paths)


def out_of(saved):
    return "found" if task_named(saved.name).job.writes_a_folder else "found.jsonl"


def contents(path):
    files = sorted(Path(path).glob("[!.]*")) if Path(path).is_dir() else [Path(path)]
    return [file.read_bytes() for file in files]


def test_the_saved_file_answers_a_stream_as_the_examples_did_and_names_none(saved, dino):
    assert load_model("p.safetensors").saved_head.task == saved.name
    assert b"secret" not in Path("p.safetensors").read_bytes()
    again = dino(saved.command, "-", "-m", "p.safetensors", *FP32, input=saved.paths + "missing.png\n")
    *rows, missing = json_lines(again.stdout)
    assert rows == saved.rows and len(rows) == 6 and not any(row["error"] for row in rows)
    assert missing.keys() == rows[0].keys() and missing["error"]


def test_a_stopped_command_goes_on_to_the_same_output(saved, dino, monkeypatch, caplog):
    words = saved.command, "new", "-m", "p.safetensors", "-o"
    out = out_of(saved)
    dino(*words, out)
    whole = contents(out)
    shutil.move(out, "first")
    seen = []

    def stop_at_the_fourth(job, row):
        if len(seen) == 3:
            raise UserError("stopped")
        seen.append(row)

    with monkeypatch.context() as patch:
        patch.setattr(task_named(saved.name).job, "count", stop_at_the_fourth)
        dino(*words, out, status=2)
    assert not Path(out).exists()
    assert "Resuming" in dino(*words, out).stderr
    assert contents(out) == whole


def test_the_summary_counts_the_images_and_the_bad_files(saved, dino):
    Path("new/cut.png").write_bytes(b"")
    result = dino(saved.command, "new", "-m", "p.safetensors", "-o", out_of(saved), "--json")
    summary = json.loads(result.stdout)
    assert (summary["task"], summary["images"], summary["skipped_files"]) == (saved.name, 6, 1)
    assert (
        "--overwrite"
        in dino(saved.command, "new", "-m", "p.safetensors", "-o", out_of(saved), status=2).stderr
    )


def test_the_python_object_answers_and_can_be_copied(saved):
    predictor = dinocli.load_model("p.safetensors")
    row = predictor.predict(saved.rows[0]["path"])
    assert row["path"] == saved.rows[0]["path"]
    np.testing.assert_equal(copy.deepcopy(predictor).predict(row["path"]), row)


def test_info_describes_it_and_damage_is_named(saved, dino):
    assert f"for dino {saved.command}" in dino("info", "p.safetensors").stdout
    model = load_model("p.safetensors")
    del model.saved_head.tensors[max(model.saved_head.tensors)]
    save_predictor(model, model.saved_head, Path("cut.safetensors"))
    save_predictor(model, replace(model.saved_head, task="depth"), Path("later.safetensors"))
    if saved.name != "classes":  # whose `odds` version 1 lacks too
        assert "damaged" in dino(saved.command, "-", "-m", "cut.safetensors", input="a", status=2).stderr
    for words in (["info"], ["export", "-f", "onnx", "-o", "p.onnx"], [saved.command, "new", "-m"]):
        assert "Upgrade dinocli" in dino(*words, "later.safetensors", status=2).stderr


@pytest.fixture
def exported(saved, folders):
    """The working folder gets p.onnx too. Each task is exported once."""
    if not (kept := folders / f"{saved.name}.onnx").exists():
        result = dinocli.export("p.safetensors", "onnx", "p.onnx", check_on="new")
        kept.with_suffix(".json").write_text(json.dumps(result))
        shutil.copy("p.onnx", kept)
    shutil.copy(kept, "p.onnx")
    return json.loads(kept.with_suffix(".json").read_text())


def test_the_export_agrees_with_the_command_and_its_snippet_runs(exported):
    agreement = exported["agreement"]
    assert exported["max_difference"] < 0.03
    share = agreement.get("same_pixels", agreement.get("same_objects", 0))
    assert share > 0.98 or agreement["same_decisions"] >= agreement["images"] - 1
    exec(exported["snippet"], {})
    assert_plain("p.onnx")


def test_the_export_takes_a_batch(exported):
    session = onnxruntime.InferenceSession("p.onnx")
    images = clothes(3)
    alone = [session.run(None, {"image": image[None]}) for image in images]
    for together, apart in zip(session.run(None, {"image": images}), zip(*alone, strict=True), strict=True):
        assert share_alike(together, np.concatenate(apart)) > 0.999


def test_the_export_answers_alike_in_openvino(exported):
    images = clothes(100)
    ours = onnxruntime.InferenceSession("p.onnx").run(None, {"image": images})
    for expected, found in zip(ours, run_in_openvino("p.onnx", images), strict=True):
        assert share_alike(found, expected) >= 0.99


def test_the_example_runner_reads_a_pipe_and_outlives_a_bad_frame(saved, exported):
    Path("cut.png").write_bytes(Path(saved.rows[0]["path"]).read_bytes()[:60])
    command = [sys.executable, ROOT / "examples/onnx_predictor.py", "p.onnx", "-"]
    printed = subprocess.check_output(command, input="cut.png\n" + saved.paths, text=True)
    bad, *rows = json_lines(printed)
    assert bad["error"] and [row["path"] for row in rows] == [row["path"] for row in saved.rows]
    for ours, theirs in zip(saved.rows, rows, strict=True):
        assert all(ours[key] == theirs[key] for key in {"label", "anomalous", "counts"} & theirs.keys())
        assert bool(theirs.get("boxes")) == (
            saved.name in ("masks", "objects") or theirs.get("anomalous", False)
        )


def test_a_setting_is_followed_or_refused(saved, dino):
    kind = task_named(saved.name)
    others = {
        name for each in map(task_named, TASKS) if each.command == kind.command for name in each.settings
    }
    words = saved.command, "new", "-m", "p.safetensors", "-o", out_of(saved)
    for name in others - kind.settings:
        value = {"unmarked": 0, "threshold": 0.5, "page": "p.html", "counts": "c.csv"}.get(name, "folder")
        flag = "--" + name.replace("_", "-")
        assert f"and this predicts {saved.name}" in dino(*words, flag, value, status=2).stderr
    if "page" in kind.settings:
        dino(*words, "--page", "p.html")
        assert Path("p.html").read_text("utf-8").count("data:image/jpeg") >= 6
